//! The files that one checkpoint gives. Getting one, or its length, reads no tensor data.

use std::sync::{Arc, OnceLock};

use super::index_json;
use crate::checkpoint::content::{self, Shared};
use crate::checkpoint::{Checkpoint, Tensor};
use crate::error::{Error, Result, quoted};
use crate::format::{metadata, sidecar};

pub(super) struct Rendition {
    pub checkpoint: Arc<Checkpoint>,
    index: OnceLock<Shared>,
    metadata: OnceLock<Shared>,
    model: OnceLock<Result<Shared>>,
}

impl Rendition {
    pub fn new(checkpoint: Arc<Checkpoint>) -> Self {
        let (index, metadata, model) = Default::default();
        Self { checkpoint, index, metadata, model }
    }

    pub fn index(&self) -> Shared {
        self.index.get_or_init(|| index_json::content(&self.checkpoint)).clone()
    }

    pub fn metadata(&self) -> Shared {
        let text = || content::bytes(metadata::to_file(self.checkpoint.metadata.as_ref()));
        self.metadata.get_or_init(text).clone()
    }

    pub fn model(&self) -> Result<Shared> {
        self.model.get_or_init(|| self.checkpoint.as_file()).clone()
    }

    pub fn tensor(&self, number: usize) -> Result<(&str, Tensor)> {
        let found = self.checkpoint.tensors.get_index(number);
        let (name, tensor) = found.ok_or_else(|| Error::errno(libc::ESTALE))?;
        Ok((name, tensor.clone()))
    }

    pub fn sidecar(&self, number: usize) -> Result<Shared> {
        let (name, tensor) = self.tensor(number)?;
        Ok(content::bytes(sidecar::to_file(&tensor.spec, Some(name))))
    }

    pub fn slice_file(&self, number: usize, file_name: &str) -> Result<Shared> {
        let (name, tensor) = self.tensor(number)?;
        let file = match file_name.strip_suffix(".json") {
            Some(index) => {
                tensor.slice(index).map(|slice| content::bytes(sidecar::to_file(&slice.spec, None)))
            }
            None => tensor.slice(file_name).map(|slice| slice.content),
        };
        file.map_err(|error| {
            error.about(format!(
                "no slice {} of {} ({}):",
                quoted(file_name),
                quoted(name),
                tensor.spec
            ))
        })
    }
}
