//! Replacing some of a folder's files, in steps that a later process can finish.
//!
//! Every new file is durable in a `store` on the same file system before the first step. A step is
//! then only a rename or a removal, and the folder and the store show which steps were taken.

use std::collections::HashSet;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::disk::Disk;
use crate::error::{Context, Error, Result, shown};
use crate::storage::{self, Version, folder_of, local};

/// Its paths are relative to the folder.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Replacement {
    /// Second names of new shards, to which an index points while their real names change.
    pub hidden: Vec<PathBuf>,
    pub steps: Vec<Step>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Step {
    pub path: PathBuf,
    /// What it may replace or remove.
    pub old: Found,
    pub is_removal: bool,
}

/// What a path leads to.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Found {
    Nothing,
    Folder,
    File(Version),
}

impl Found {
    pub fn at(path: &Path) -> Result<Self> {
        match path.metadata() {
            Err(cause) if is_absence(&cause) => Ok(Self::Nothing),
            Err(cause) => Err(Error::io("inspect", path, &cause)),
            Ok(status) if status.is_dir() => Ok(Self::Folder),
            Ok(_) => local::at(path).open()?.lasting_version().map(Self::File),
        }
    }

    /// Gives what is at `path` now, which must be this or nothing.
    pub fn check(&self, path: &Path) -> Result<Self> {
        let now = Self::at(path)?;
        if now == *self || now == Self::Nothing { Ok(now) } else { Err(changed(path)) }
    }
}

pub(super) fn changed(path: &Path) -> Error {
    Error::invalid(format!("{} was changed by something else during this staging", shown(path)))
        .with_hint("move it away")
}

fn is_absence(cause: &std::io::Error) -> bool {
    matches!(cause.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory)
}

fn is_gone(path: &Path) -> Result<bool> {
    match path.symlink_metadata() {
        Err(cause) if is_absence(&cause) => Ok(true),
        result => result.map(|_| false).context("inspect", path),
    }
}

/// Where a replacement happens.
pub(crate) struct Site<'a> {
    pub disk: &'a dyn Disk,
    pub folder: &'a Path,
    /// Where the new files wait.
    pub store: PathBuf,
}

impl Site<'_> {
    /// What the step of this number puts in the folder.
    pub(super) fn new_file(&self, step: usize) -> PathBuf {
        self.store.join(step.to_string())
    }

    pub(super) fn hidden_file(&self, number: usize) -> PathBuf {
        self.store.join(format!("hidden-{number}"))
    }

    /// Makes durable whatever has become of `path`.
    fn sync_name(&self, path: &Path) -> Result<()> {
        let mut above = path.ancestors().skip(1);
        self.disk.sync_folder(above.find(|folder| folder.is_dir()).unwrap_or(self.folder))
    }
}

impl Replacement {
    /// Puts the hidden files in the folder, where no loader looks at them yet.
    pub fn add_hidden(&self, site: &Site<'_>) -> Result<()> {
        for (number, path) in self.hidden.iter().enumerate() {
            let path = site.folder.join(path);
            site.disk.rename(&site.hidden_file(number), &path).context("create", &path)?;
        }
        self.sync_hidden(site)
    }

    /// Only before the first step or after the last.
    pub fn remove_hidden(&self, site: &Site<'_>) -> Result<()> {
        for path in &self.hidden {
            site.disk.remove_if_there(&site.folder.join(path))?;
        }
        self.sync_hidden(site)
    }

    fn sync_hidden(&self, site: &Site<'_>) -> Result<()> {
        let mut folders = HashSet::new();
        let mut firsts = self.hidden.iter().filter(|path| folders.insert(folder_of(path)));
        firsts.try_for_each(|path| site.sync_name(&site.folder.join(path)))
    }

    /// Whether the folder has begun to change, after which the only way is forward.
    pub fn has_begun(&self, site: &Site<'_>) -> Result<bool> {
        for (number, step) in self.steps.iter().enumerate() {
            let moved =
                if step.is_removal { site.folder.join(&step.path) } else { site.new_file(number) };
            if is_gone(&moved)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Takes the steps that are left, each durable before the next. It can be repeated until it
    /// succeeds.
    pub fn finish(&self, site: &Site<'_>) -> Result<()> {
        let mut taken = 0;
        for (number, step) in self.steps.iter().enumerate().rev() {
            if !step.is_removal && is_gone(&site.new_file(number))? {
                site.sync_name(&site.folder.join(&step.path))?;
                taken = number + 1;
                break;
            }
        }
        let mut seen = HashSet::new();
        for step in self.steps[taken..].iter().filter(|step| seen.insert(&step.path)) {
            step.old.check(&site.folder.join(&step.path))?;
        }
        for (number, step) in self.steps.iter().enumerate().skip(taken) {
            let path = site.folder.join(&step.path);
            match (step.old.check(&path)?, step.is_removal) {
                (_, false) => {
                    site.disk.rename(&site.new_file(number), &path).context("replace", &path)?;
                }
                (Found::Nothing, true) => {}
                // It holds files that are not ours to remove, such as hidden ones.
                (Found::Folder, true) if !storage::list(&path)?.is_empty() => {}
                (_, true) => site.disk.remove_if_there(&path)?,
            }
            site.sync_name(&path)?;
        }
        // Were a new file to come back to the store, its step would seem not to have been taken.
        site.disk.sync_folder(&site.store)?;
        self.remove_hidden(site)
    }
}
