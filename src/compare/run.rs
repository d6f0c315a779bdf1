//! A whole comparison, as the command and Python both make it.

use super::report::Report;
use super::values::Tolerance;
use crate::checkpoint::Checkpoint;
use crate::edit::NameFilter;
use crate::error::{Error, Result};
use crate::quantized::Survey;
use crate::tensor::checked::{Slices, verify};
use crate::tensor::content::Progress;
use crate::text::NameList;

/// Compares the tensors that `filter` includes, and verifies their checksums.
pub(crate) fn compare<'a>(
    [old, new]: [&'a Checkpoint; 2],
    filter: &NameFilter,
    tolerance: Option<Tolerance>,
    progress: Progress<'_>,
) -> Result<Report<'a>> {
    let unsupported = old.unsupported.keys().chain(new.unsupported.keys()).map(String::as_str);
    Error::all(filter.mistakes(&old.names().chain(new.names()).chain(unsupported.clone())))?;
    let unsupported: NameList = unsupported.filter(|name| filter.includes(name)).collect();
    if !unsupported.is_empty() {
        return Err(Error::invalid(format!(
            "some tensors cannot be read to compare: {unsupported}"
        ))
        .with_hint("leave them out with --drop"));
    }
    let mut report = Report::of(old, new, filter, tolerance, progress)?;
    let pairs = old.tensors().filter(|(name, _)| filter.includes(name));
    let pairs = pairs.filter_map(|(name, tensor)| Some([tensor, new.tensors.get(name)?]));
    let compared = pairs.filter(|[old, new]| old.shape() == new.shape()).flatten();
    verify(compared.map(|tensor| &tensor.content), Slices::Verified, progress)?;
    if !report.same {
        report.companions.warnings.extend(quantization_warning([("A", old), ("B", new)]));
    }
    Ok(report)
}

fn quantization_warning(sides: [(&str, &Checkpoint); 2]) -> Option<String> {
    sides.into_iter().find_map(|(side, checkpoint)| {
        let survey = Survey::of(checkpoint);
        let scheme = *survey.schemes().first().filter(|_| !survey.consumed.is_empty())?;
        Some(format!(
            "{side} is quantized ({scheme}), and its codes were compared as they are stored: give \
             --dequantize f32 to compare the weights that they stand for"
        ))
    })
}
