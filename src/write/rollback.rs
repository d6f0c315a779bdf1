//! Undoing a replacement, so that the folder is as if it had never begun.
//!
//! A file that someone else has put in the folder is never touched. The replacement's own files are
//! dropped only if the folder ends up with every old file. Otherwise they are set aside.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use super::replacement::{Replacement, Site, is_gone};
use crate::error::{Context, Result};
use crate::source;
use crate::storage::{Found, folder_of, local};

/// What one of a replacement's paths holds.
#[derive(Clone, Copy, PartialEq)]
enum Holds {
    Old,
    New,
    Nothing,
    Other,
}

/// A replacement's paths as they are now.
pub(crate) struct Rollback<'a> {
    replacement: &'a Replacement,
    site: &'a Site<'a>,
    has_begun: bool,
    holds: Vec<Holds>,
    /// The paths of the old files that are not in the folder.
    displaced: Vec<PathBuf>,
    /// The first of those that is not in the store either, and that nothing has been put in place of.
    pub lost: Option<PathBuf>,
}

impl<'a> Rollback<'a> {
    pub fn of(replacement: &'a Replacement, site: &'a Site<'a>) -> Result<Self> {
        let has_begun = replacement.has_begun(site)?;
        let mut this =
            Self { replacement, site, has_begun, holds: vec![], displaced: vec![], lost: None };
        for (relative, (first, last)) in replacement.by_path() {
            let path = site.folder.join(relative);
            let old = &replacement.steps[first].old;
            let holds = match Found::at(&path)? {
                Found::Nothing => Holds::Nothing,
                now if now == *old => Holds::Old,
                now if [first, last].iter().any(|&n| now == replacement.steps[n].new) => Holds::New,
                _ => Holds::Other,
            };
            if old.is_file() && holds != Holds::Old {
                if holds != Holds::Other && !this.is_kept(first)? {
                    this.lost.get_or_insert_with(|| path.clone());
                }
                this.displaced.push(path);
            }
            this.holds.push(holds);
        }
        Ok(this)
    }

    /// Whether undoing it takes nothing from the user: no step was taken, or the folder has all its
    /// old files again, or it has been emptied.
    pub fn is_harmless(&self) -> bool {
        let is_restored = self.displaced.is_empty() && !self.holds.contains(&Holds::Other);
        let is_emptied = self.holds.iter().all(|&holds| holds == Holds::Nothing)
            && self.replacement.steps.iter().any(|step| !step.is_removal);
        !self.has_begun || is_restored || is_emptied
    }

    /// Whether the store has the file that the step of this number replaces.
    fn is_kept(&self, number: usize) -> Result<bool> {
        let step = &self.replacement.steps[number];
        let kept = self.site.old_file(number);
        // A relative symlink leads to its file only from where it was.
        let home = self.site.folder.join(&step.path);
        let file = kept.read_link().map_or(kept, |target| folder_of(&home).join(target));
        Ok(step.old.is_file() && Found::at(&file)? == step.old)
    }

    /// Whether nothing of either version is left, and the user has put other weights in their place.
    fn has_another_model(&self) -> Result<bool> {
        let steps = &self.replacement.steps;
        if self.holds.iter().any(|it| matches!(it, Holds::Old | Holds::New))
            || steps.iter().all(|step| step.is_removal)
        {
            return Ok(false);
        }
        let folders: HashSet<_> = steps.iter().filter_map(|step| step.path.parent()).collect();
        for folder in folders.into_iter().map(|folder| self.site.folder.join(folder)) {
            if folder.is_dir() && source::has_weights(&local::at(folder))? {
                return Ok(true);
            }
        }
        Ok(self.holds.contains(&Holds::Other))
    }

    /// Undoes the steps, last first, so that a loader sees what it saw while they were taken. It can
    /// be repeated until it succeeds. Gives the folder in which files were set aside, if any were.
    pub fn run(&self) -> Result<Option<PathBuf>> {
        let (replacement, site) = (self.replacement, self.site);
        let refills = self.has_begun && self.lost.is_none() && !self.has_another_model()?;
        let ends_whole = if self.has_begun {
            !self.holds.contains(&Holds::Other) && (refills || self.displaced.is_empty())
        } else {
            self.displaced.iter().all(|path| path.exists())
        };
        let aside = (!ends_whole).then(|| self.create_aside()).transpose()?;
        let _marker =
            self.holds.contains(&Holds::New).then(|| replacement.mark(site)).transpose()?;
        let ends = replacement.by_path();
        for (number, step) in replacement.steps.iter().enumerate().rev() {
            let path = site.folder.join(&step.path);
            let mut now = Found::at(&path)?;
            let is_ours = now != Found::Nothing && now == step.new;
            if now == step.old || !(is_ours || (refills && now == Found::Nothing)) {
                continue;
            }
            if let Some(aside) = aside.as_ref().filter(|_| now.is_file())
                && ends[&*step.path].1 == number
            {
                self.set_aside(&path, &aside.join("new").join(&step.path))?;
                now = Found::Nothing;
            }
            if self.is_kept(number)? {
                self.create_folders(folder_of(&path))?;
                site.disk.rename(&site.old_file(number), &path).context("restore", &path)?;
            } else if step.old == Found::Folder {
                self.create_folders(&path)?;
            } else {
                site.remove(&path, &now)?;
            }
            site.sync_name(&path)?;
        }
        if let Some(aside) = &aside {
            self.set_the_rest_aside(aside)?;
        }
        replacement.clean_up(site)?;
        Ok(aside.filter(|aside| std::fs::remove_dir(aside).is_err()))
    }

    fn create_aside(&self) -> Result<PathBuf> {
        let mut number = 1;
        loop {
            let path = self.site.folder.join(format!(".safetfs.abandoned-{number}"));
            if is_gone(&path)? {
                self.site.disk.create_folder(&path, 0o700).context("create", &path)?;
                return self.site.sync_name(&path).map(|()| path);
            }
            number += 1;
        }
    }

    /// Moves every version of a file that the folder does not have out of the store.
    fn set_the_rest_aside(&self, aside: &Path) -> Result<()> {
        let (steps, site) = (&self.replacement.steps, self.site);
        for (path, (first, last)) in self.replacement.by_path() {
            if Found::at(&site.folder.join(path))? != steps[first].old && self.is_kept(first)? {
                self.set_aside(&site.old_file(first), &aside.join("old").join(path))?;
            }
            if site.new_file(last).is_file() {
                self.set_aside(&site.new_file(last), &aside.join("new").join(path))?;
            }
        }
        for path in &self.replacement.hidden {
            let hidden = site.folder.join(path);
            let found = Found::at(&hidden)?;
            let shard = steps.iter().find(|step| step.new == found).map_or(path, |step| &step.path);
            let to = aside.join("new").join(shard);
            if found.is_file() && is_gone(&to)? {
                self.set_aside(&hidden, &to)?;
            }
        }
        Ok(())
    }

    fn set_aside(&self, from: &Path, to: &Path) -> Result<()> {
        self.create_folders(folder_of(to))?;
        self.site.disk.rename(from, to).context("move", from)?;
        self.site.sync_name(to)
    }

    fn create_folders(&self, path: &Path) -> Result<()> {
        let missing: Vec<_> = path.ancestors().take_while(|folder| !folder.exists()).collect();
        for folder in missing.into_iter().rev() {
            self.site.disk.create_folder(folder, 0o777).context("create", folder)?;
            self.site.sync_name(folder)?;
        }
        Ok(())
    }
}
