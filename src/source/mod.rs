//! What a SOURCE means: a file, an index, a folder, or several of them.

mod companions;
mod discover;
mod locate;
mod merged_metadata;
mod shard_set;
mod shards;

use std::path::Path;

use crate::checkpoint::Checkpoint;
use crate::error::{Error, Result};
use crate::storage::{self, Location};

impl Checkpoint {
    /// Opens a `.safetensors` file, a shard index, a model's folder, a mount, or a copy of
    /// a mount's `tensors/` folder.
    ///
    /// # Errors
    /// If it cannot be read, or its bytes cannot be trusted. The error says why.
    pub fn open(source: impl AsRef<Path>) -> Result<Self> {
        Self::open_all(&[source])
    }

    /// Opens several sources as one namespace.
    ///
    /// # Errors
    /// As [`Checkpoint::open`], if there are none, and if two have a tensor of the same name.
    pub fn open_all(sources: &[impl AsRef<Path>]) -> Result<Self> {
        match sources {
            [] => Err(Error::usage("no checkpoint was given: the list of paths is empty")),
            [source] => Self::open_at(&storage::locate(source.as_ref())?),
            _ => {
                let parts =
                    sources.iter().map(|source| Self::open_at(&storage::locate(source.as_ref())?));
                shards::merge(parts.collect::<Result<_>>()?)
            }
        }
    }

    pub(crate) fn open_at(source: &Location) -> Result<Self> {
        discover::open(source)
    }
}
