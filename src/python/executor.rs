//! Saving with the workers of a Python executor.

use pyo3::prelude::*;

use super::call::raised;
use crate::error::Result;
use crate::output::workers::{Receipts, Workers};

/// A generator function that takes the tasks, and keeps yielding the receipts that have come.
pub(super) struct Executor(pub Py<PyAny>);

const NOTE: &str = "while workers were writing the shards";

impl Workers for Executor {
    fn start(&self, tasks: Vec<String>) -> Result<Receipts> {
        let generator =
            Python::attach(|py| self.0.call1(py, (tasks,)).map_err(|it| raised(py, it, NOTE)))?;
        Ok(Box::new(move || {
            Python::attach(|py| {
                let receipts = generator.call_method0(py, "__next__").and_then(|it| it.extract(py));
                receipts.map_err(|error| raised(py, error, NOTE))
            })
        }))
    }
}

/// Writes one shard of `source`, as a worker, and gives its receipt.
#[cfg(feature = "remote")]
#[pyfunction]
pub(super) fn do_task(
    py: Python<'_>,
    source: &super::source::Source,
    task: &str,
) -> PyResult<String> {
    super::call::interruptibly(py, |progress| crate::output::do_task(&source.0, task, progress))
}
