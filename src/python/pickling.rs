//! Saving the plan of a checkpoint or a tensor, and replaying it.

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use super::call::{abandonably, bytes_of};
use super::editing::AnyInput;
use super::function;
use super::lazy::Lazy;
use super::planned::Planned;
use super::source::Source;
use crate::edit::Input;
use crate::plan::{SavedPlan, Secrets};

/// `base` is the checkpoint that a tensor is from, whose own steps are left out. It also gives the
/// functions that the plan maps with, for Python to pickle.
#[pyfunction]
#[expect(clippy::needless_pass_by_value, reason = "PyO3 extracts owned values")]
pub(super) fn save_plan<'py>(
    py: Python<'py>,
    value: AnyInput<'_>,
    base: Option<&Source>,
    keeps_secrets: bool,
) -> PyResult<(Bound<'py, PyBytes>, Vec<Py<PyAny>>)> {
    let Planned { value, plan } = value.planned();
    let base = base.map(|base| base.planned().plan).unwrap_or_default();
    let secrets = if keeps_secrets { Secrets::Kept } else { Secrets::Removed };
    let (saved, functions) = abandonably(py, move || plan.save(&value, &base, secrets))?;
    let functions = functions.iter().filter_map(|it| function::to_python(py, it));
    Ok((bytes_of(py, &saved)?, functions.collect()))
}

#[pyfunction]
pub(super) fn replay_plan(
    py: Python<'_>,
    saved: &[u8],
    base: Option<&Source>,
    functions: Vec<Py<PyAny>>,
) -> PyResult<Py<PyAny>> {
    let functions = functions.into_iter().map(function::from_python).collect();
    let saved = saved.to_vec();
    let base = base.map(Source::planned).map(|base| (base.value, base.plan));
    let (value, plan) =
        abandonably(py, move || SavedPlan::parse(saved)?.replay(base.as_ref(), functions))?;
    match value {
        Input::Checkpoint(_) => Source::of(Planned { value, plan })?.into_py_any(py),
        _ => Lazy::of(Planned { value, plan })?.into_py_any(py),
    }
}
