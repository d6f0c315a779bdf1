//! Editing a checkpoint and saving the result, as `safetfs convert` does.

use std::path::PathBuf;

use pyo3::prelude::*;

use super::call::{from_json, interruptibly};
use super::executor::Executor;
use super::function;
use super::lazy::Lazy;
use super::planned::Planned;
use super::source::Source;
use crate::check::Allow;
use crate::edit::Input;
use crate::format::size::parse_size;
use crate::output::spool::recovery;
use crate::output::target::Target;
use crate::output::workers::Workers;
use crate::output::{SaveOptions, conversion_to};
use crate::plan::{Operation, Plan};

#[derive(FromPyObject)]
pub(super) enum AnyInput<'py> {
    Checkpoint(PyRef<'py, Source>),
    Tensor(PyRef<'py, Lazy>),
    Function(Bound<'py, PyAny>),
}

impl AnyInput<'_> {
    pub fn planned(&self) -> Planned {
        match self {
            Self::Checkpoint(source) => source.planned(),
            Self::Tensor(tensor) => tensor.planned(),
            Self::Function(callable) => {
                let value = Input::Function(function::from_python(callable.clone().unbind()));
                Planned { plan: Plan::of(&value, Operation::Function, []), value }
            }
        }
    }
}

/// Applies the edit that `json` describes. Gives the result, and the warnings.
#[pyfunction]
pub(super) fn edit(
    py: Python<'_>,
    source: &Source,
    json: &str,
    inputs: Vec<AnyInput<'_>>,
) -> PyResult<(Source, Vec<String>)> {
    let edit = from_json(json)?;
    let inputs = inputs.into_iter().map(|input| input.planned());
    let inputs: Vec<_> = [source.planned()].into_iter().chain(inputs).collect();
    let (edited, warnings) = py.detach(|| Planned::by(Operation::Edit(edit), &inputs))?;
    Ok((Source::of(edited)?, warnings))
}

/// Saves `source` to `out`, and returns the warnings. `spread` is as in [`Executor`].
#[pyfunction]
#[expect(clippy::needless_pass_by_value, reason = "PyO3 extracts owned values")]
pub(super) fn save(
    py: Python<'_>,
    source: &Source,
    out: PathBuf,
    max_shard_size: Option<&str>,
    force: bool,
    allow: Vec<String>,
    spread: Option<Py<PyAny>>,
) -> PyResult<Vec<String>> {
    let options = SaveOptions {
        max_shard_size: max_shard_size.map(parse_size).transpose()?,
        force,
        allow: Allow::parse(&allow)?,
    };
    let done = interruptibly(py, move |progress| {
        let executor = spread.map(Executor);
        let workers = executor.as_ref().map(|it| it as &dyn Workers);
        conversion_to(&out, &options)?.save(&source.0, workers, progress)
    })?;
    let check_signals = || {
        py.check_signals().inspect_err(|error| {
            let _ = error.add_note(py, "The checkpoint was saved before this.");
        })
    };
    // Ctrl-C during the last steps shows only now. The record then stays, to stop a second save.
    if done.is_in_place {
        check_signals()?;
    }
    let mut warnings = done.outcome.warnings.clone();
    warnings.extend(py.detach(|| done.conclude()));
    check_signals().map(|()| warnings)
}

/// Removes the record that a mount's commit in place has left.
#[pyfunction]
pub(super) fn accept_commit(py: Python<'_>, out: PathBuf) -> PyResult<()> {
    Ok(py.detach(move || {
        recovery::recover(&Target::of_tensors(&out, None, false)?, false, &|_| {})
    })?)
}
