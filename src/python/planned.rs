//! Taking a step of a plan, and pickling one.

use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::types::PyBytes;

use super::call::{abandonably, bytes_of};
use crate::checkpoint::Checkpoint;
use crate::edit::Input;
use crate::error::Result;
use crate::plan::{Operation, Plan, SavedPlan, Secrets};
use crate::tensor::Tensor;

/// A value, and how it was made.
#[derive(Clone)]
pub(super) struct Planned {
    pub value: Input,
    pub plan: Plan,
}

impl Planned {
    pub fn of_checkpoint(checkpoint: &Arc<Checkpoint>, plan: &Plan) -> Self {
        Self { value: Input::Checkpoint(checkpoint.clone()), plan: plan.clone() }
    }

    pub fn of_tensor(tensor: &Tensor, plan: &Plan) -> Self {
        Self { value: Input::Tensor(tensor.clone()), plan: plan.clone() }
    }

    /// Runs `operation` and records it in the plan. Returns the result and any warnings of an edit.
    pub fn by(operation: Operation, inputs: &[Self]) -> Result<(Self, Vec<String>)> {
        let values: Vec<_> = inputs.iter().map(|input| input.value.clone()).collect();
        let (value, warnings) = operation.run(&values)?;
        let plan = Plan::of(&value, operation, inputs.iter().map(|input| &input.plan));
        Ok((Self { value, plan }, warnings))
    }

    pub fn save(self, py: Python<'_>, secrets: Secrets) -> PyResult<Bound<'_, PyBytes>> {
        bytes_of(py, &abandonably(py, move || self.plan.save(&self.value, secrets))?)
    }

    pub fn restore(py: Python<'_>, saved: &[u8]) -> PyResult<Self> {
        let saved = saved.to_vec();
        let (value, plan) = abandonably(py, move || SavedPlan::parse(saved)?.replay())?;
        Ok(Self { value, plan })
    }

    /// What `__reduce__` gives, for a class that has `_restore`.
    pub fn reduce<'py>(self, object: &Bound<'py, PyAny>) -> PyResult<Reduced<'py>> {
        Ok((object.get_type().getattr("_restore")?, (self.save(object.py(), Secrets::Removed)?,)))
    }
}

pub(super) type Reduced<'py> = (Bound<'py, PyAny>, (Bound<'py, PyBytes>,));
