//! Safetensors files, their shards and their indexes.

mod merged;
pub(crate) mod revision;
pub(crate) mod serialize;
pub(crate) mod stale_index;
mod unloadable;
pub(crate) mod weights;

use std::path::PathBuf;

pub(crate) use self::merged::merged_weights;
use self::revision::Revision;
use super::Format;
use crate::checkpoint::Checkpoint;
use crate::error::{Error, Result};
use crate::format::layout;
use crate::format::shard_index::extension_of;
use crate::tensor::content::ContentRef;
use crate::text::NameList;

pub(super) struct Safetensors;

impl Format for Safetensors {
    fn is_file_name(&self, name: &str) -> bool {
        extension_of(name).is_some()
    }

    fn check(&self, checkpoint: &Checkpoint) -> Result<()> {
        let names: NameList = checkpoint.unsupported.keys().collect();
        let left_out = (!names.is_empty()).then(|| {
            Error::invalid(format!("an output would lack tensors that cannot be read: {names}"))
                .with_hint("leave them out with --drop, or make them plain tensors and save again")
        });
        let blocks = checkpoint.block_tensors();
        let blocks = (!blocks.is_empty()).then(|| layout::holds_no_blocks(blocks));
        Error::all(left_out.into_iter().chain(blocks).collect())
    }

    fn warnings(&self, checkpoint: &Checkpoint, max_shard_size: Option<u64>) -> Vec<String> {
        unloadable::warnings(&Revision::of(checkpoint), max_shard_size)
    }

    fn file(&self, checkpoint: &Checkpoint) -> Result<ContentRef> {
        Revision::of(checkpoint).single_file()
    }

    fn folder(
        &self,
        checkpoint: &Checkpoint,
        max_shard_size: Option<u64>,
    ) -> Result<Vec<(PathBuf, ContentRef)>> {
        Revision::of(checkpoint).weights(max_shard_size)
    }
}
