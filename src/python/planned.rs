//! Taking a step of a plan.

use std::sync::Arc;

use crate::checkpoint::Checkpoint;
use crate::edit::Input;
use crate::error::Result;
use crate::plan::{Operation, Plan};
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
}
