//! The formats that safetfs writes. A format only makes content, and knows nothing of where it
//! goes.

pub(crate) mod gguf;
pub(crate) mod safetensors;

use std::path::Path;
use std::sync::Arc;

use self::gguf::Gguf;
use self::safetensors::Safetensors;
use crate::checkpoint::Checkpoint;
use crate::edit::Findings;
use crate::error::{Error, Result};
use crate::tensor::content::ContentRef;

pub(crate) trait Format: Sync {
    /// Whether an output of this name is one file in this format.
    fn is_file_name(&self, name: &str) -> bool;

    /// Whether a file has the model's config and tokenizer too, so that only a conversion can make one.
    fn holds_a_model(&self) -> bool {
        false
    }

    /// The checkpoint with the names and metadata that it has in this format.
    fn prepare(&self, checkpoint: &Arc<Checkpoint>, _: &mut Findings) -> Result<Arc<Checkpoint>> {
        Ok(checkpoint.clone())
    }

    /// Fails if it cannot hold all of the checkpoint.
    fn check(&self, checkpoint: &Checkpoint) -> Result<()>;

    /// Why a loader would not find the weights in such files. `in_place` is the output, if it
    /// replaces the source.
    fn unloadable(
        &self,
        checkpoint: &Checkpoint,
        max_shard_size: Option<u64>,
        in_place: Option<&Path>,
    ) -> Option<Error>;

    /// Why a set of shards would no longer be a model, if `checkpoint` replaced this local file.
    fn broken_set(&self, file: &Path, checkpoint: &Checkpoint) -> Option<Error>;

    /// The checkpoint as one file.
    fn file(&self, checkpoint: &Checkpoint) -> Result<ContentRef>;

    /// The checkpoint as files of at most `limit` bytes that need no folder, if the format has such.
    fn shards(&self, checkpoint: &Checkpoint, _limit: u64) -> Result<Vec<ContentRef>> {
        Ok(vec![self.file(checkpoint)?])
    }
}

const FORMATS: &[&dyn Format] = &[&Safetensors, &Gguf];

/// The format of a folder, and of a file that a program saves under any name.
pub(crate) const DEFAULT: &dyn Format = &Safetensors;

/// The format of an output of this name, if that is one file.
pub(crate) fn of_file(name: &str) -> Option<&'static dyn Format> {
    FORMATS.iter().copied().find(|format| format.is_file_name(name))
}
