//! Writing the files that a checkpoint becomes: one of them, or a model's folder.

use std::collections::HashMap;
use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use super::modes::ModeLimit;
use super::revision::Revision;
use super::target::Target;
use super::{copy, room};
use crate::checkpoint::Checkpoint;
use crate::error::{Context, Result};
use crate::storage::folder_of;
use crate::tensor::content::{ContentRef, Progress};

/// The output itself, and then all that it holds, each folder before its files.
pub(crate) struct Output(Vec<OutputEntry>);

struct OutputEntry {
    /// Empty for the output itself.
    relative: PathBuf,
    /// `None` for a folder.
    content: Option<ContentRef>,
    /// What its sources allow, apart from those that `content` is read from.
    limit: ModeLimit,
}

impl Output {
    pub fn of(revision: &Revision<'_>, target: &Target) -> Result<Self> {
        let checkpoint = revision.checkpoint;
        checkpoint.check_can_be_written()?;
        let limit = checkpoint.files_used().map(ModeLimit::of_blob).collect();
        let weights = |(relative, file)| OutputEntry { relative, content: Some(file), limit };
        if !target.is_folder() {
            return Ok(Self(vec![weights((PathBuf::new(), revision.single_file()?))]));
        }
        let folder = |relative: &Path| OutputEntry {
            relative: relative.to_owned(),
            content: None,
            limit: checkpoint
                .folder
                .iter()
                .map(|it| ModeLimit::of_location(&it.join(relative)))
                .collect(),
        };
        let mut entries = vec![folder(Path::new(""))];
        entries.extend(companions_of(checkpoint)?);
        entries.extend(checkpoint.unlisted_folders().map(folder));
        entries.extend(revision.weights(target.max_shard_size)?.into_iter().map(weights));
        Ok(Self(entries))
    }

    /// One file that comes from no checkpoint.
    #[cfg(feature = "python")]
    pub fn of_file(content: ContentRef) -> Self {
        let limit = ModeLimit::of_content(&content);
        Self(vec![OutputEntry { relative: PathBuf::new(), content: Some(content), limit }])
    }

    /// Each by its path in the folder, which is empty for an output that is one file.
    pub fn files(&self) -> Vec<(&Path, &ContentRef)> {
        self.0.iter().filter_map(|it| Some((&*it.relative, it.content.as_ref()?))).collect()
    }

    /// A whole commit, where there is no staging to keep.
    pub fn commit(&self, target: &Target, progress: Progress<'_>) -> Result<()> {
        target.check(None)?;
        let (folder, new) = (folder_of(&target.path), target.temporary_path());
        let written = self
            .write(&new, target, progress)
            .and_then(|()| target.replace(&new, target.check(None)?));
        written.inspect_err(|_| drop(target.disk.remove(&new)))?;
        target.disk.sync_folder(folder)
    }

    /// Writes it durably at `path`, which is new, with the permissions that `target` should get.
    pub fn write(&self, path: &Path, target: &Target, progress: Progress<'_>) -> Result<()> {
        let contents: Vec<_> = self.0.iter().filter_map(|it| it.content.as_ref()).collect();
        target.check_writable()?;
        room::check(&contents, &target.path)?;
        let (disk, total) = (&*target.disk, contents.iter().map(|content| content.len()).sum());
        let mut before = 0;
        let mut folders = Vec::new();
        for OutputEntry { relative, content, limit } in &self.0 {
            let each: PathBuf = path.iter().chain(relative).collect();
            let replaced: PathBuf = target.path.iter().chain(relative).collect();
            let limit = limit.and(ModeLimit::of_path(&replaced));
            let Some(content) = content else {
                disk.create_folder(&each, limit.folder_mode()).context("create", &each)?;
                folders.push(each);
                continue;
            };
            let mode = limit.and(ModeLimit::of_content(content)).file_mode();
            let file = disk.open(&each, File::options().write(true).create_new(true).mode(mode));
            let file = file.context("write", &target.path)?;
            copy::copy(disk, content, &file, &target.path, &mut |done, _| {
                progress(before + done, total)
            })?;
            before += content.len();
            if each == path {
                target.pass_on_permissions(path)?;
            }
            disk.sync_all(&file).context("write", &target.path)?;
        }
        if !folders.is_empty() {
            target.pass_on_permissions(path)?;
        }
        folders.iter().rev().try_for_each(|folder| disk.sync_folder(folder))
    }
}

/// One that was edited or staged is still no more readable than the source's file of that name.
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
