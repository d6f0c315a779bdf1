//! Comparing two checkpoints, as `safetfs diff` does.

use pyo3::prelude::*;

use super::call::{from_json, interruptibly};
use super::source::Source;
use crate::check::Allow;
use crate::compare::run::compare;
use crate::compare::values::Tolerance;
use crate::edit::gguf::comparable;
use crate::error::Error;

/// Gives the JSON of the report, and the warnings. `filter` is the JSON of a `NameFilter`.
#[pyfunction]
#[expect(clippy::needless_pass_by_value, reason = "PyO3 extracts owned values")]
pub(super) fn diff(
    py: Python<'_>,
    old: &Source,
    new: &Source,
    filter: &str,
    tolerance: Option<(f64, f64)>,
    allow: Vec<String>,
) -> PyResult<(String, Vec<String>)> {
    let filter = from_json(filter)?;
    let tolerance = tolerance.map(|(absolute, relative)| Tolerance { absolute, relative });
    let allow = Allow::parse(&allow)?;
    let mut warnings = Vec::new();
    let sides = [&old.0, &new.0];
    let [old, new] = py.detach(|| comparable(sides, &mut warnings));
    let sides = [&*old, &*new];
    let _permits = sides.map(|side| allow.permit(side));
    interruptibly(py, |progress| {
        let report = compare(sides, &filter, tolerance, progress)?;
        let json =
            serde_json::to_string(&report).map_err(|cause| Error::invalid(cause.to_string()))?;
        Ok((json, [warnings, report.companions.warnings].concat()))
    })
}
