//! Writing the files that a checkpoint becomes: one of them, or a model's folder.

use std::path::{Path, PathBuf};

use super::revision::Revision;
use super::target::Target;
use super::{copy, room};
use crate::error::{Context, Result};
use crate::storage::folder_of;
use crate::tensor::content::{ContentRef, Progress};

pub(crate) enum Output {
    File(ContentRef),
    /// By relative path, each folder (`None`) before its files.
    Folder(Vec<(PathBuf, Option<ContentRef>)>),
}

impl Output {
    pub fn of(revision: &Revision<'_>, target: &Target) -> Result<Self> {
        revision.checkpoint.check_can_be_written()?;
        if !target.is_folder() {
            return revision.single_file().map(Self::File);
        }
        let mut files = Vec::new();
        for companion in &revision.checkpoint.companions.entries {
            files.push((companion.relative.clone(), companion.reopen()?));
        }
        files.extend(revision.checkpoint.unlisted_folders().map(|path| (path.to_owned(), None)));
        let weights = revision.weights(target.max_shard_size)?;
        files.extend(weights.into_iter().map(|(path, file)| (path, Some(file))));
        Ok(Self::Folder(files))
    }

    /// Each by its path in the folder, which is empty for an output that is one file.
    pub fn files(&self) -> Vec<(&Path, &ContentRef)> {
        match self {
            Self::File(content) => vec![(Path::new(""), content)],
            Self::Folder(all) => {
                all.iter().filter_map(|(path, file)| Some((&**path, file.as_ref()?))).collect()
            }
        }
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
        let files = match self {
            Self::File(content) => vec![(path.to_owned(), Some(content))],
            Self::Folder(files) => {
                let inside =
                    files.iter().map(|(relative, content)| (path.join(relative), content.as_ref()));
                [(path.to_owned(), None)].into_iter().chain(inside).collect()
            }
        };
        let contents: Vec<_> = files.iter().filter_map(|(_, content)| *content).collect();
        target.check_writable()?;
        room::check(&contents, &target.path)?;
        let (disk, total) = (&*target.disk, contents.iter().map(|content| content.len()).sum());
        let mut before = 0;
        for (each, content) in &files {
            let Some(content) = content else {
                disk.create_folder(each, 0o777).context("create", each)?;
                continue;
            };
            let file = disk.create_new(each).context("write", &target.path)?;
            copy::copy(disk, content, &file, &target.path, &mut |done, _| {
                progress(before + done, total)
            })?;
            before += content.len();
            if each == path {
                target.pass_on_permissions(path)?;
            }
            disk.sync_all(&file).context("write", &target.path)?;
        }
        if let Self::Folder(_) = self {
            target.pass_on_permissions(path)?;
        }
        let mut folders = files.iter().rev().filter(|(_, content)| content.is_none());
        folders.try_for_each(|(folder, _)| disk.sync_folder(folder))
    }
}
