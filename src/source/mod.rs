//! What a SOURCE means: a file, an index, a folder, or several of them.

mod adapter;
mod candidates;
mod commit_marker;
mod companions;
mod config;
mod discover;
mod distributed;
mod gguf_set;
mod gguf_tensors;
mod hub_cache;
mod imatrix;
mod locate;
mod merged_metadata;
mod one_version;
mod other_weights;
mod pipeline;
mod ranks;
mod scale_map;
mod settings;
mod shard_set;
mod shards;

use std::path::Path;

pub(crate) use self::commit_marker::{CommitMarker, HIDDEN_PREFIX, MarkedFile};
pub(crate) use self::other_weights::is_weights;
use crate::checkpoint::Checkpoint;
use crate::error::{Error, Kind, Result};
use crate::storage::{self, RemoteOptions};
use crate::text::shown;

/// The options for opening a SOURCE.
#[derive(Clone, Default)]
pub(crate) struct OpenSettings {
    /// The variant of the weights to take from each model's folder, such as `fp16`.
    pub variant: Option<String>,
    /// How many ranks saved it, for the one form that does not record that.
    pub ranks: Option<u32>,
    pub remote: RemoteOptions,
}

/// Adds a hint if a missing path is written as the name of a model on the Hub is.
fn suggest_hub(source: &Path, error: Error) -> Error {
    let name = source.to_string_lossy();
    let is_word =
        |part: &str| part.starts_with(char::is_alphanumeric) && !part.contains([':', ' ']);
    let is_name = name.split_once('/').is_some_and(|(owner, model)| {
        is_word(owner) && is_word(model) && !model.contains('/') && !Path::new(owner).exists()
    });
    if is_name && error.kind == Kind::Os(libc::ENOENT) {
        return error.with_hint(format!(
            "check the path; for the model on the Hub, write hf://{}",
            shown(source)
        ));
    }
    error
}

impl Checkpoint {
    /// Opens a safetensors, PyTorch, GGUF or NumPy file, a shard index, a model's folder, a
    /// distributed checkpoint, a mount, or a copy of a mount's `tensors/` folder. It may be remote,
    /// such as `hf://org/model` or `s3://bucket/key`.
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
        Self::open_with(sources, &OpenSettings::default())
    }

    pub(crate) fn open_with(sources: &[impl AsRef<Path>], opening: &OpenSettings) -> Result<Self> {
        let sources: Vec<_> = sources.iter().map(AsRef::as_ref).collect();
        one_version::open(&sources, || Self::open_once(&sources, opening))
    }

    fn open_once(sources: &[&Path], opening: &OpenSettings) -> Result<Self> {
        let open = |source: &&Path| {
            let opened = discover::open(
                &storage::locate(source, &opening.remote)?,
                opening.variant.as_deref(),
            );
            opened.map_err(|error| suggest_hub(source, error))
        };
        let are_remote = sources.iter().all(|source| storage::scheme_of(source).is_some());
        let is_map_of = |map: &Path, weights: &Path| {
            scale_map::map_name(&weights.to_string_lossy()).is_some_and(|it| Path::new(&it) == map)
        };
        let checkpoint = match sources {
            [] => return Err(Error::usage("no checkpoint was given: the list of paths is empty")),
            [source] => {
                let whole = discover::with_rest_of_set(open(source)?)?;
                scale_map::with_its_map(ranks::check_alone(whole)?)?
            }
            [weights, map] | [map, weights] if is_map_of(map, weights) => {
                let found = scale_map::with_its_map(ranks::check_alone(open(weights)?)?)?;
                let has_taken_it = found.origin.files().len() > 1;
                if has_taken_it { found } else { shards::merge(vec![found, open(map)?])? }
            }
            _ => shards::merge(storage::map_overlapping(sources, are_remote, open)?)?,
        };
        gguf_set::check_whole(&checkpoint)?;
        let checkpoint = gguf_tensors::completed(checkpoint)?;
        match opening.ranks {
            Some(count) => ranks::with_count(checkpoint, count),
            None => Ok(checkpoint),
        }
    }

    /// Opens a checkpoint to blend with. If it lacks the requested variant, as a fine-tune usually
    /// does, its plain weights are used.
    pub(crate) fn open_to_blend(source: &Path, opening: &OpenSettings) -> Result<Self> {
        let open =
            |variant| Self::open_with(&[source], &OpenSettings { variant, ..opening.clone() });
        match open(opening.variant.clone()) {
            Err(error) if opening.variant.is_some() && error.kind == Kind::NotFound => open(None),
            opened => opened,
        }
    }

    pub(crate) fn open_at(source: &storage::Location) -> Result<Self> {
        discover::open(source, None)
    }
}
