//! The files that a checkpoint becomes: one of them, or a model's folder.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use super::disk::modes::ModeLimit;
use super::format::safetensors;
use super::packaging::Packaging;
use super::sink::{OutputEntry, Sink};
use crate::checkpoint::Checkpoint;
use crate::error::Result;
use crate::tensor::content::{ContentRef, Progress};

/// The output itself, and then all that it holds, each folder before its files.
pub(crate) struct Output(Vec<OutputEntry>);

impl Output {
    pub fn of(checkpoint: &Checkpoint, packaging: &Packaging) -> Result<Self> {
        let Packaging { format, is_folder, max_shard_size, shard_digits } = *packaging;
        format.check(checkpoint)?;
        let limit = checkpoint.files_used().map(ModeLimit::of_blob).collect();
        let weights = |(relative, file)| OutputEntry { relative, content: Some(file), limit };
        if !is_folder {
            return Ok(Self(vec![weights((PathBuf::new(), format.file(checkpoint)?))]));
        }
        let folder = |relative: &Path| OutputEntry {
            relative: relative.to_owned(),
            content: None,
            limit: checkpoint
                .origin
                .folder
                .iter()
                .map(|it| ModeLimit::of_location(&it.join(relative)))
                .collect(),
        };
        let mut entries = vec![folder(Path::new(""))];
        entries.extend(companions_of(checkpoint)?);
        entries.extend(checkpoint.unlisted_folders().map(folder));
        entries.extend(
            safetensors::folder(checkpoint, max_shard_size, shard_digits)?.into_iter().map(weights),
        );
        Ok(Self(entries))
    }

    /// Files that need no folder of their own, each with its name.
    #[cfg(feature = "remote")]
    pub fn of_set(files: Vec<(String, ContentRef)>) -> Self {
        let entry = |(name, content): (String, ContentRef)| {
            let limit = ModeLimit::of_content(&content);
            OutputEntry { relative: name.into(), content: Some(content), limit }
        };
        Self(files.into_iter().map(entry).collect())
    }

    /// One file that comes from no checkpoint.
    #[cfg(feature = "python")]
    pub fn of_file(content: ContentRef) -> Self {
        let limit = ModeLimit::of_content(&content);
        Self(vec![OutputEntry { relative: PathBuf::new(), content: Some(content), limit }])
    }

    /// The files with their relative paths. A single-file output has the empty path.
    pub fn files(&self) -> Vec<(&Path, &ContentRef)> {
        self.0.iter().filter_map(|it| Some((&*it.relative, it.content.as_ref()?))).collect()
    }

    /// Checks that `sink` can take it, and gives it every file and folder.
    pub fn put_in(&self, sink: &mut dyn Sink, progress: Progress<'_>) -> Result<()> {
        let contents: Vec<_> = self.0.iter().filter_map(|it| it.content.as_ref()).collect();
        sink.check(&contents)?;
        sink.put(&self.0, progress)
    }

    /// Writes all of it, or leaves nothing.
    pub fn write_to(&self, sink: &mut dyn Sink, progress: Progress<'_>) -> Result<()> {
        self.put_in(sink, progress).and_then(|()| sink.commit()).map_err(|error| {
            match sink.abort() {
                Ok(()) => error,
                Err(left) => error.and_hint(&left.report()),
            }
        })
    }
}

/// The output entries for the companions. An edited or staged one is no more readable than the
/// source's file of that name.
fn companions_of(checkpoint: &Checkpoint) -> Result<Vec<OutputEntry>> {
    let originals = checkpoint.opened().companions.entries.iter();
    let originals: HashMap<_, _> =
        originals.filter_map(|it| Some((&it.relative, it.location.as_ref()?))).collect();
    let entries = checkpoint.companions.entries.iter().map(|companion| {
        let original = originals.get(&companion.relative).map(|at| ModeLimit::of_location(at));
        let staged = companion.mode.map(|mode| ModeLimit::of_mode(mode.into()));
        Ok(OutputEntry {
            relative: companion.relative.clone(),
            content: checkpoint.companion_content(companion)?,
            limit: original.into_iter().chain(staged).collect(),
        })
    });
    entries.collect()
}
