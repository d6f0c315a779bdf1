//! Making a source into the checkpoint that is written.

use std::path::Path;
use std::sync::Arc;

use crate::checkpoint::Checkpoint;
use crate::edit::{Edit, Edits, Findings};
use crate::error::{Error, Result};
use crate::output::packaging::Packaging;
use crate::source::OpenSettings;

/// Applies the edits, and gives the result the names that it has in the output's format. Nothing at
/// `out` is taken for a companion.
pub(super) fn edited(
    mut source: Checkpoint,
    edits: &[Edit],
    opening: &OpenSettings,
    packaging: &Packaging,
    out: &Path,
) -> Result<(Arc<Checkpoint>, Findings)> {
    if packaging.takes_companions() {
        source = source.with_companions(&[out])?;
    }
    let mut findings = Findings::default();
    let mut checkpoint = Edits::open(edits, opening).apply_noting(source, &mut findings);
    if packaging.format.holds_a_model() {
        // After a mistake it would only fail in other words.
        Error::all(std::mem::take(&mut findings.mistakes))?;
        checkpoint = packaging.format.prepare(&checkpoint, &mut findings)?;
    }
    Ok((checkpoint, findings))
}

/// The reasons why no such files can be made of `checkpoint`.
pub(super) fn unwritable(checkpoint: &Checkpoint, packaging: &Packaging) -> Vec<Error> {
    let is_emptied = checkpoint.tensors.is_empty() && !checkpoint.opened().tensors.is_empty();
    let emptied = Error::invalid("no tensor is left").with_hint("select more, or drop fewer");
    is_emptied
        .then_some(emptied)
        .into_iter()
        .chain(packaging.format.check(checkpoint).err())
        .collect()
}
