//! What one step of a plan does.

use std::ffi::OsString;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::checkpoint::Checkpoint;
use crate::edit::{Edit, Findings, Input, Role};
use crate::error::{Error, Result};
use crate::format::dtype::{Dtype, Spec};
use crate::source::OpenSettings;
use crate::storage::RemoteOptions;
use crate::tensor::Tensor;
use crate::tensor::arithmetic::Operator;
use crate::tensor::index::Item;
use crate::tensor::strided::Axis;

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Operation {
    /// Gives a checkpoint with nothing in it.
    Empty,
    /// Stands for the checkpoint that a tensor is from, which is saved apart from it.
    Base,
    ListCompanions,
    /// Opens a checkpoint. The sources are absolute paths or URLs.
    Open {
        sources: Vec<OsString>,
        role: Role,
        variant: Option<String>,
        ranks: Option<u32>,
        anonymous: bool,
    },
    /// Applies an edit. The inputs are the checkpoint to edit, and then the edit's own.
    Edit(Edit),
    /// Gives a tensor that was in memory. Its bytes are saved with the plan.
    Literal(Spec),
    /// Takes the tensor of this name from a checkpoint, with any block type decoded.
    Tensor(String),
    Slice(Vec<Item>),
    Gather {
        shape: Vec<u64>,
        before: Vec<Axis>,
        picks: Arc<[i64]>,
        after: Vec<Axis>,
    },
    Zeros(Spec),
    Reshape(Vec<u64>),
    Permute(Vec<usize>),
    /// Joins its inputs along this axis.
    Concat(usize),
    Astype(Dtype),
    Arithmetic(Operator, Dtype),
    /// Gives a user's function, which is saved apart from the plan.
    Function,
    /// Gives each 4-bit value a byte.
    Unpack,
    Pack,
}

impl Operation {
    /// Runs the operation, and returns its result with any warnings of an edit.
    pub fn run(&self, inputs: &[Input]) -> Result<(Input, Vec<String>)> {
        let missing = || Error::invalid("a step of the plan lacks its input");
        let first = || inputs.first().ok_or_else(missing);
        let tensor = || first()?.tensor();
        let mut findings = Findings::default();
        let result = match self {
            Self::Empty => Input::Checkpoint(Checkpoint::empty().into()),
            Self::Open { sources, role, variant, ranks, anonymous } => {
                let remote = RemoteOptions { anonymous: *anonymous, ..RemoteOptions::default() };
                let settings = OpenSettings { variant: variant.clone(), ranks: *ranks, remote };
                Input::Checkpoint(role.open(sources, &settings)?.into())
            }
            Self::ListCompanions => {
                let unlisted = Checkpoint::clone(first()?.checkpoint()?);
                Input::Checkpoint(unlisted.with_companions(&[])?.into())
            }
            Self::Edit(edit) => {
                Input::Checkpoint(edit.apply(first()?.checkpoint()?, &inputs[1..], &mut findings))
            }
            Self::Literal(_) | Self::Function | Self::Base => first()?.clone(),
            Self::Tensor(name) => Input::Tensor(first()?.checkpoint()?.tensor(name)?.decoded()),
            Self::Slice(items) => Input::Tensor(tensor()?.select(items)?.sliced_from(tensor()?)?),
            Self::Gather { shape, before, picks, after } => {
                let picked = tensor()?.gather(shape, before, picks.clone(), after);
                Input::Tensor(picked.sliced_from(tensor()?)?)
            }
            Self::Zeros(spec) => Input::Tensor(Tensor::zeros(spec.clone())?),
            Self::Reshape(shape) => Input::Tensor(tensor()?.reshape(shape)?),
            Self::Permute(order) => Input::Tensor(tensor()?.permute(order)?),
            Self::Concat(axis) => {
                let parts = inputs.iter().map(Input::tensor).collect::<Result<Vec<_>>>()?;
                Input::Tensor(Tensor::concat(&parts, *axis)?)
            }
            Self::Astype(dtype) => Input::Tensor(tensor()?.astype(*dtype)?),
            Self::Arithmetic(operator, dtype) => {
                let right = inputs.get(1).ok_or_else(missing)?.tensor()?;
                Input::Tensor(operator.apply(tensor()?, right, *dtype)?)
            }
            Self::Unpack => Input::Tensor(tensor()?.unpacked()?),
            Self::Pack => Input::Tensor(tensor()?.packed()?),
        };
        Ok((result, findings.into_result()?))
    }
}
