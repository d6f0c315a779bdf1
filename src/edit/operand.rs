//! What an edit takes besides the checkpoint that it changes.

use std::path::Path;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::filter::NameFilter;
use crate::checkpoint::Checkpoint;
use crate::error::{Error, Result};
use crate::source::OpenSettings;
use crate::storage;
use crate::tensor::Tensor;
use crate::tensor::mapped::FunctionRef;
use crate::text::shown;

/// An adapter, or another checkpoint, that an edit mixes in.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Operand {
    /// Its path or URL. Python gives a checkpoint that is already open, and leaves this empty.
    #[serde(default)]
    pub source: String,
    /// How strongly it counts. With none, an adapter counts fully and a blend is the plain mean.
    pub weight: Option<f64>,
    /// An adapter's alpha, where it has no config to give one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub alpha: Option<f64>,
    /// The share of its differences that TIES or DARE keeps. With none, that is all of them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub density: Option<f64>,
    /// The tensors that it may change.
    pub filter: NameFilter,
}

/// What a checkpoint is opened as.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Role {
    /// A checkpoint to read or edit.
    Base,
    Adapter,
    /// A checkpoint to blend with, or to take tensors from.
    Blend,
    /// A model to be like, with its companions.
    Model,
    Imatrix,
}

/// An operand once it is open, a tensor to assign, or a function to map with.
#[derive(Clone)]
pub(crate) enum Input {
    Checkpoint(Arc<Checkpoint>),
    Tensor(Tensor),
    Function(FunctionRef),
}

pub(super) struct OpenOperand<'a> {
    /// The operand's name in messages.
    pub name: String,
    pub checkpoint: &'a Checkpoint,
    pub weight: Option<f64>,
    pub alpha: Option<f64>,
    pub filter: &'a NameFilter,
}

impl Operand {
    /// An operand with no weight, which may change any tensor.
    pub fn new(source: impl Into<String>) -> Self {
        Self {
            source: source.into(),
            weight: None,
            alpha: None,
            density: None,
            filter: NameFilter::default(),
        }
    }

    pub(super) fn open(&self, role: Role, opening: &OpenSettings) -> Result<Input> {
        role.open(&[&self.source], opening).map(|opened| Input::Checkpoint(opened.into()))
    }

    pub(super) fn opened_as<'a>(&'a self, input: &'a Input) -> Result<OpenOperand<'a>> {
        if let Some(weight) = self.weight.filter(|weight| !weight.is_finite()) {
            return Err(Error::usage(format!("a weight has to be a finite number, not {weight}")));
        }
        let checkpoint = input.checkpoint()?;
        let first_file = checkpoint.origin.files().first().map(|file| file.location());
        let name = match checkpoint.origin.folder.as_ref().or(first_file) {
            _ if !self.source.is_empty() => shown(&storage::without_secrets(self.source.as_ref())),
            Some(location) => location.to_string(),
            None => "the other checkpoint".to_owned(),
        };
        Ok(OpenOperand {
            name,
            checkpoint,
            weight: self.weight,
            alpha: self.alpha,
            filter: &self.filter,
        })
    }
}

impl Role {
    pub fn open(self, sources: &[impl AsRef<Path>], opening: &OpenSettings) -> Result<Checkpoint> {
        match (self, sources) {
            (Self::Adapter, [source]) => Checkpoint::open_adapter(source.as_ref(), &opening.remote),
            (Self::Imatrix, [source]) => Checkpoint::open_imatrix(source.as_ref(), &opening.remote),
            (Self::Blend, [source]) => Checkpoint::open_to_blend(source.as_ref(), opening),
            (Self::Model, [source]) => {
                Checkpoint::open_to_blend(source.as_ref(), opening)?.with_companions(&[])
            }
            _ => Checkpoint::open_with(sources, opening),
        }
    }
}

impl Input {
    pub fn checkpoint(&self) -> Result<&Arc<Checkpoint>> {
        match self {
            Self::Checkpoint(checkpoint) => Ok(checkpoint),
            _ => Err(Error::invalid("a step was given something else in place of a checkpoint")),
        }
    }

    pub fn tensor(&self) -> Result<&Tensor> {
        match self {
            Self::Tensor(tensor) => Ok(tensor),
            _ => Err(Error::invalid("a step was given something else in place of a tensor")),
        }
    }

    pub fn function(&self) -> Result<&FunctionRef> {
        match self {
            Self::Function(function) => Ok(function),
            _ => Err(Error::invalid("a step was given something else in place of a function")),
        }
    }
}
