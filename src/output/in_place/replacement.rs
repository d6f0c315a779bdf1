//! Replacing some of a folder's files, in steps that a later process can finish or undo.
//!
//! Every new file is durable in a `store` on the same file system before the first step, and so is
//! a hard link to every old one. A step is then only a rename or a removal. Anything may happen to
//! the folder between a crash and the next run, so no step is trusted until its result is seen.

use std::collections::HashSet;
use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};

use crate::error::{Context, Error, Kind, Result};
use crate::output::disk::Disk;
use crate::output::disk::modes::ModeLimit;
use crate::source::{CommitMarker, MarkedFile};
use crate::storage::{self, PathState, Version, folder_of, is_absence};
use crate::text::shown;

/// The steps of a commit to a folder in place, with paths relative to that folder.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Replacement {
    /// Hidden links to the new shards, to which the index points while their real names change.
    pub hidden: Vec<PathBuf>,
    pub steps: Vec<ReplacementStep>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct ReplacementStep {
    pub path: PathBuf,
    /// The state that the step expects to replace or remove.
    pub old: PathState,
    /// The state that the step leaves at `path`.
    #[serde(default)]
    pub new: PathState,
    pub is_removal: bool,
}

impl ReplacementStep {
    /// Whether `now` is what this step leaves. A folder with other files in it is not removed.
    fn is_result(&self, now: &PathState) -> bool {
        match now {
            PathState::Nothing => self.is_removal,
            PathState::Folder if self.is_removal => self.old == PathState::Folder,
            _ => *now == self.new,
        }
    }
}

/// Gives what is at `path` now, which must be `expected` or nothing.
pub(crate) fn check_unchanged(expected: &PathState, path: &Path) -> Result<PathState> {
    let now = PathState::at(path)?;
    if now == *expected || now == PathState::Nothing { Ok(now) } else { Err(changed(path)) }
}

pub(crate) fn changed(path: &Path) -> Error {
    let message = format!("{} was changed by something else", shown(path));
    Error::new(Kind::Os(libc::ESTALE), message).with_hint("move it away")
}

pub(crate) fn is_gone(path: &Path) -> Result<bool> {
    match path.symlink_metadata() {
        Err(cause) if is_absence(&cause) => Ok(true),
        result => result.map(|_| false).context("inspect", path),
    }
}

/// The folder that a replacement changes, and the store of its new and old files.
pub(crate) struct Site<'a> {
    pub disk: &'a dyn Disk,
    pub folder: &'a Path,
    /// Where the new files wait, and the old ones are kept.
    pub store: PathBuf,
}

impl Site<'_> {
    /// What the step of this number puts in the folder.
    pub(crate) fn new_file(&self, step: usize) -> PathBuf {
        self.store.join(step.to_string())
    }

    /// A hard link to what the step of this number replaces or removes, if one could be made.
    pub(crate) fn old_file(&self, step: usize) -> PathBuf {
        self.store.join(format!("old-{step}"))
    }

    pub(crate) fn hidden_file(&self, number: usize) -> PathBuf {
        self.store.join(format!("hidden-{number}"))
    }

    /// Makes a rename or removal of `path` durable, by syncing its nearest existing parent folder.
    pub(crate) fn sync_name(&self, path: &Path) -> Result<()> {
        let mut above = path.ancestors().skip(1);
        self.disk.sync_folder(above.find(|folder| folder.is_dir()).unwrap_or(self.folder))
    }

    /// Removes a file, or a folder unless it holds files that are not ours, such as hidden ones.
    pub(crate) fn remove(&self, path: &Path, found: &PathState) -> Result<()> {
        match found {
            PathState::Nothing => Ok(()),
            PathState::Folder if !storage::list(path)?.is_empty() => Ok(()),
            _ => self.disk.remove_if_there(path),
        }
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

    /// Takes the marker and the hidden files out of the folder. Only before the first step, or
    /// after the last.
    pub fn clean_up(&self, site: &Site<'_>) -> Result<()> {
        site.disk.remove_if_there(&CommitMarker::path_in(site.folder))?;
        site.disk.sync_folder(site.folder)?;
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

    /// The numbers of the first and the last step for each path. Only an index is written twice.
    pub(crate) fn by_path(&self) -> IndexMap<&Path, (usize, usize)> {
        let mut paths = IndexMap::new();
        for (number, step) in self.steps.iter().enumerate() {
            paths.entry(&*step.path).or_insert((number, number)).1 = number;
        }
        paths
    }

    /// Durably writes and locks the commit marker. Readers wait while the returned file is held
    /// open.
    pub(crate) fn mark(&self, site: &Site<'_>) -> Result<File> {
        let files = self.by_path().into_iter().map(|(path, (first, last))| MarkedFile {
            path: path.to_owned(),
            old: self.steps[first].old.clone(),
            new: self.steps[last].new.clone(),
        });
        let files: Vec<_> = files.filter(|it| it.old.is_file() || it.new.is_file()).collect();
        // It has digests of those files, so it is no more readable than they are.
        let limit: ModeLimit =
            files.iter().map(|it| ModeLimit::of_path(&site.folder.join(&it.path))).collect();
        let marker = CommitMarker::new(files);
        let path = CommitMarker::path_in(site.folder);
        let is_there = CommitMarker::read(site.folder)?.as_ref() == Some(&marker);
        if !is_there {
            site.disk.remove_if_there(&path)?;
        }
        let mut options = File::options();
        options.write(true).create_new(!is_there).mode(limit.file_mode());
        let file = site.disk.open(&path, &options).context("write", &path)?;
        // If locking fails, readers see an interrupted commit, and still never mix old and new
        // files.
        let _ = file.lock();
        let text = serde_json::to_vec(&marker).unwrap_or_default();
        site.disk.write(&file, 0, &text).context("write", &path)?;
        site.disk.sync_all(&file).context("write", &path)?;
        site.disk.sync_folder(site.folder)?;
        Ok(file)
    }

    /// Whether the folder has begun to change.
    pub fn has_begun(&self, site: &Site<'_>) -> Result<bool> {
        match self.steps.first() {
            Some(first) if first.is_removal && is_gone(&site.folder.join(&first.path))? => Ok(true),
            _ => Ok(self.taken(site)? > 0),
        }
    }

    /// The number of steps known to be taken: all up to the last whose new file has left the store.
    fn taken(&self, site: &Site<'_>) -> Result<usize> {
        for (number, step) in self.steps.iter().enumerate().rev() {
            if !step.is_removal && is_gone(&site.new_file(number))? {
                return Ok(number + 1);
            }
        }
        Ok(0)
    }

    /// Fails unless the folder shows the results of the first `count` steps.
    fn check_results(&self, site: &Site<'_>, count: usize) -> Result<()> {
        let last: IndexMap<_, _> = self.steps[..count].iter().map(|it| (&it.path, it)).collect();
        for step in last.values() {
            let path = site.folder.join(&step.path);
            match PathState::at(&path)? {
                now if step.is_result(&now) => {}
                PathState::Nothing => {
                    return Err(Error::invalid(format!("the new {} is gone", shown(&path))));
                }
                _ => return Err(Error::invalid(format!("{} was changed since", shown(&path)))),
            }
        }
        Ok(())
    }

    /// Fails unless every new file is in the folder or in the store, and the steps that are left
    /// would replace only what they were meant to.
    pub fn check_can_finish(&self, site: &Site<'_>) -> Result<()> {
        let taken = self.taken(site)?;
        self.check_results(site, taken)?;
        for (number, step) in self.steps.iter().enumerate().skip(taken) {
            let new = site.new_file(number);
            if !step.is_removal && PathState::at(&new)? != step.new {
                return Err(Error::invalid(format!("{} was changed since", shown(&new))));
            }
        }
        for (path, (first, _)) in self.by_path() {
            if first >= taken {
                check_unchanged(&self.steps[first].old, &site.folder.join(path))?;
            }
        }
        Ok(())
    }

    /// Takes the steps that are left, each durable before the next. It can be repeated until it
    /// succeeds. Only then may the store be removed, and the old files with it.
    pub fn finish(&self, site: &Site<'_>) -> Result<()> {
        self.check_can_finish(site)?;
        let taken = self.taken(site)?;
        let is_complete = self.check_results(site, self.steps.len()).is_ok();
        let _marker = (!is_complete).then(|| self.mark(site)).transpose()?;
        if let Some(step) = self.steps[..taken].last() {
            site.sync_name(&site.folder.join(&step.path))?;
        }
        for (number, step) in self.steps.iter().enumerate().skip(taken) {
            let path = site.folder.join(&step.path);
            let found = check_unchanged(&step.old, &path)?;
            if step.is_removal {
                site.remove(&path, &found)?;
            } else {
                site.disk.rename(&site.new_file(number), &path).context("replace", &path)?;
            }
            site.sync_name(&path)?;
        }
        // Sync the store: if a crash brought a new file back there, its step would seem not taken.
        site.sync_name(&site.new_file(0))?;
        self.check_results(site, self.steps.len())?;
        self.clean_up(site)
    }

    /// Works out what each step leaves, which version 2 of the spool did not record. `weights` are
    /// the weights files of the result.
    pub fn infer_results(&mut self, site: &Site<'_>, weights: &[Version]) -> Result<()> {
        for number in 0..self.steps.len() {
            let step = &self.steps[number];
            if step.is_removal {
                continue;
            }
            let later = self.steps[number + 1..].iter().find(|it| it.path == step.path);
            let first = self.steps.iter().find(|it| it.path == step.path).unwrap_or(step);
            let holds_weights = step.path.extension().is_some_and(|it| it == "safetensors");
            let new = match (PathState::at(&site.new_file(number))?, later) {
                (PathState::Nothing, Some(later)) => later.old.clone(),
                (PathState::Nothing, None) => match PathState::at(&site.folder.join(&step.path))? {
                    PathState::File(now) if holds_weights && !weights.contains(&now) => {
                        PathState::Nothing
                    }
                    now if now == first.old => PathState::Nothing,
                    now => now,
                },
                (waiting, _) => waiting,
            };
            self.steps[number].new = new;
        }
        Ok(())
    }
}
