//! The files that a checkpoint gives, as it is or with its floats cast. Getting one, or its
//! length, reads no tensor data.

use std::sync::{Arc, OnceLock};

use super::index_json;
use crate::checkpoint::Checkpoint;
use crate::error::{Error, Result, quoted};
use crate::format::dtype::Dtype;
use crate::format::{metadata, sidecar};
use crate::render;
use crate::tensor::Tensor;
use crate::tensor::content::{self, ContentRef};
use crate::write::serialize;

/// The folders of `as/`, which are the renditions after the source's own.
pub(super) const CASTS: [(&str, Dtype); 3] =
    [("f32", Dtype::F32), ("f16", Dtype::F16), ("bf16", Dtype::BF16)];

/// A checkpoint's tensors, cast as they are asked for.
#[derive(Clone)]
pub(super) struct Tensors {
    pub checkpoint: Arc<Checkpoint>,
    cast: Option<Dtype>,
}

impl Tensors {
    pub fn get(&self, number: usize) -> Result<(&str, Tensor)> {
        let found = self.checkpoint.tensors.get_index(number);
        let (name, tensor) = found.ok_or_else(|| Error::errno(libc::ESTALE))?;
        Ok((name, tensor.cast(self.cast.unwrap_or(tensor.dtype()))))
    }

    pub fn from(&self, first: usize) -> impl Iterator<Item = (&str, Tensor)> {
        (first..self.checkpoint.tensors.len()).flat_map(|number| self.get(number))
    }
}

pub(super) struct Rendition {
    pub tensors: Tensors,
    index: OnceLock<ContentRef>,
    metadata: OnceLock<ContentRef>,
    model: OnceLock<Result<ContentRef>>,
}

impl Rendition {
    pub fn all(checkpoint: &Arc<Checkpoint>) -> Vec<Self> {
        let rendition = |cast| {
            let (index, metadata, model) = Default::default();
            Self {
                tensors: Tensors { checkpoint: checkpoint.clone(), cast },
                index,
                metadata,
                model,
            }
        };
        [None].into_iter().chain(CASTS.map(|(_, dtype)| Some(dtype))).map(rendition).collect()
    }

    pub fn index(&self) -> ContentRef {
        self.index.get_or_init(|| index_json::content(&self.tensors)).clone()
    }

    pub fn metadata(&self) -> ContentRef {
        let text = || content::bytes(metadata::to_file(self.tensors.checkpoint.metadata.as_ref()));
        self.metadata.get_or_init(text).clone()
    }

    pub fn model(&self) -> Result<ContentRef> {
        let Tensors { checkpoint, cast } = &self.tensors;
        let is_cast = |tensor: &Tensor| {
            tensor.dtype().is_castable() && cast.is_some_and(|to| to != tensor.dtype())
        };
        let file = || {
            if !checkpoint.tensors.values().any(is_cast) {
                return checkpoint.as_file();
            }
            let tensors: Vec<_> = self.tensors.from(0).collect();
            serialize::canonical(
                checkpoint.metadata.as_ref(),
                tensors.iter().map(|(name, tensor)| (*name, tensor)),
            )
        };
        self.model.get_or_init(file).clone()
    }

    pub fn sidecar(&self, number: usize) -> Result<ContentRef> {
        let (name, tensor) = self.tensors.get(number)?;
        Ok(content::bytes(sidecar::to_file(&tensor.spec, Some(name))))
    }

    pub fn slice_file(&self, number: usize, file_name: &str) -> Result<ContentRef> {
        let (name, tensor) = self.tensors.get(number)?;
        render::slice_file(&tensor, file_name).map_err(|error| {
            error.during(format!(
                "no slice {} of {} ({})",
                quoted(file_name),
                quoted(name),
                tensor.spec
            ))
        })
    }
}
