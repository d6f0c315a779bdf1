//! What a SOURCE means: a file, an index, a folder, or several of them.

mod candidates;
mod companions;
mod discover;
mod hub_cache;
mod locate;
mod merged_metadata;
mod pipeline;
mod settings;
mod shard_set;
mod shards;

use std::path::Path;

use crate::checkpoint::Checkpoint;
use crate::error::{Error, Result};
use crate::storage;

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
        Self::open_variant(sources, None)
    }

    /// As [`Checkpoint::open_all`], with that variant of the weights in each model's folder.
    pub(crate) fn open_variant(
        sources: &[impl AsRef<Path>],
        variant: Option<&str>,
    ) -> Result<Self> {
        let open = |source: &Path| discover::open(&storage::locate(source)?, variant);
        match sources {
            [] => Err(Error::usage("no checkpoint was given: the list of paths is empty")),
            [source] => open(source.as_ref()),
            _ => shards::merge(
                sources.iter().map(|each| open(each.as_ref())).collect::<Result<_>>()?,
            ),
        }
    }

    pub(crate) fn open_at(source: &storage::Location) -> Result<Self> {
        discover::open(source, None)
    }
}
