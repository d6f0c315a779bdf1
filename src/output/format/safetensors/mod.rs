//! Safetensors files, their shards and their indexes.

mod file_names;
mod merged;
pub(crate) mod revision;
pub(crate) mod serialize;
mod stale_index;
pub(crate) mod weights;

use std::path::{Path, PathBuf};

pub(crate) use self::merged::merged_weights;
use self::revision::Revision;
use super::Format;
use crate::checkpoint::Checkpoint;
use crate::error::{Error, Result};
use crate::format::layout;
use crate::format::shard_index::extension_of;
use crate::storage::Location;
use crate::storage::scheme_of;
use crate::tensor::content::ContentRef;

pub(super) struct Safetensors;

impl Format for Safetensors {
    fn is_file_name(&self, name: &str) -> bool {
        extension_of(name).is_some()
    }

    fn check(&self, checkpoint: &Checkpoint) -> Result<()> {
        if checkpoint.history.is_gguf == Some(true) || checkpoint.history.imatrix.is_some() {
            return Err(Error::usage("that type of --quantize, and --imatrix, are for a GGUF")
                .with_hint("give `safetfs convert` an output that ends in .gguf, or choose a scheme such as fp8"));
        }
        let blocks = checkpoint.block_tensors();
        if blocks.is_empty() { Ok(()) } else { Err(layout::holds_no_blocks(blocks)) }
    }

    fn unloadable(
        &self,
        checkpoint: &Checkpoint,
        max_shard_size: Option<u64>,
        in_place: Option<&Path>,
    ) -> Option<Error> {
        match max_shard_size {
            Some(limit) => file_names::unwanted_shards(checkpoint, limit, in_place.is_some()),
            None => stale_index::problem(
                in_place.filter(|out| {
                    scheme_of(out).is_none()
                        && checkpoint.origin.folder.as_ref().and_then(Location::local_path)
                            != in_place
                })?,
                checkpoint,
            ),
        }
    }

    fn broken_set(&self, file: &Path, checkpoint: &Checkpoint) -> Option<Error> {
        stale_index::other_names(file, checkpoint)
    }

    fn file(&self, checkpoint: &Checkpoint) -> Result<ContentRef> {
        Revision::of(checkpoint).single_file()
    }
}

/// The weights files of a model's folder, each with its path in that. Shards are numbered with
/// `digits` digits.
pub(crate) fn folder(
    checkpoint: &Checkpoint,
    max_shard_size: Option<u64>,
    digits: usize,
) -> Result<Vec<(PathBuf, ContentRef)>> {
    let renamed = file_names::for_loaders(checkpoint, true)?;
    Revision::of(renamed.as_ref().unwrap_or(checkpoint)).weights(max_shard_size, digits)
}
