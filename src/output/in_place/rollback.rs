//! Undoing a replacement, so that the folder is as if it had never begun.
//!
//! A file that someone else has put in the folder is never lost. The replacement's own files are
//! dropped only if the folder ends up with every old file. Otherwise they are set aside.

use std::collections::HashSet;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::replacement::{Replacement, Site, is_gone};
use crate::error::{Context, Result};
use crate::format::family::Family;
use crate::storage::{self, PathState, folder_of, local, name_of};
use crate::tensor::content;

/// What one of a replacement's paths holds.
#[derive(Clone, Copy, PartialEq)]
enum Holds {
    Old,
    New,
    /// What seems to be the new file with another time, as in a copy of the folder.
    LikeNew,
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
    /// The first displaced file that is lost: it is not in the store, and no outside file replaced
    /// it.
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
            let holds = match PathState::at(&path)? {
                PathState::Nothing => Holds::Nothing,
                now if now == *old => Holds::Old,
                now if [first, last].iter().any(|&n| now == replacement.steps[n].new) => Holds::New,
                now if has_begun && this.is_like_new(&now, &path, [first, last])? => Holds::LikeNew,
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

    /// Whether `path`, in the state `now`, seems to be the new file with another mtime. `steps` are
    /// the first and the last step for `path`.
    fn is_like_new(&self, now: &PathState, path: &Path, steps: [usize; 2]) -> Result<bool> {
        let all = &self.replacement.steps;
        if !steps.iter().any(|&number| now.is_like(&all[number].new)) {
            return Ok(false);
        }
        if !now.is_like(&all[steps[0]].old) {
            return Ok(true);
        }
        // The fingerprints cannot tell old from new, so compare the bytes.
        let open = |path: &Path| local::at(path).open().map(|file| content::stored(&file));
        Ok(self.is_kept(steps[0])?
            && !open(path)?.has_same_bytes(&*open(&self.kept_file(steps[0]))?)?)
    }

    fn has_foreign_files(&self) -> bool {
        self.holds.iter().any(|it| matches!(it, Holds::Other | Holds::LikeNew))
    }

    /// Whether undoing it takes nothing from the user: no step was taken, or the folder has all its
    /// old files again, or it has been emptied.
    pub fn is_harmless(&self) -> bool {
        let is_restored = self.displaced.is_empty() && !self.has_foreign_files();
        let is_emptied = self.holds.iter().all(|&holds| holds == Holds::Nothing)
            && self.replacement.steps.iter().any(|step| !step.is_removal);
        !self.has_begun || is_restored || is_emptied
    }

    /// Where the file that the step of this number replaces is kept.
    fn kept_file(&self, number: usize) -> PathBuf {
        let kept = self.site.old_file(number);
        // A relative symlink leads to its file only from where it was.
        let home = self.site.folder.join(&self.replacement.steps[number].path);
        kept.read_link().map_or(kept, |target| folder_of(&home).join(target))
    }

    /// Whether a step's old file is still in the store. Its mtime is ignored, since copying the
    /// folder with the store changes that.
    fn is_kept(&self, number: usize) -> Result<bool> {
        Ok(PathState::at(&self.kept_file(number))?.is_like(&self.replacement.steps[number].old))
    }

    /// Whether another model was put here: some folder has neither its old nor its new weights, but
    /// has others.
    pub fn has_another_model(&self) -> Result<bool> {
        let steps = &self.replacement.steps;
        let [mut had_old, mut gets_new, mut has_ours] = [(); 3].map(|()| HashSet::new());
        for ((path, (first, last)), holds) in
            self.replacement.by_path().into_iter().zip(&self.holds)
        {
            let folder = path.parent().filter(|_| may_be_model(&name_of(path)));
            had_old.extend(folder.filter(|_| steps[first].old.is_file()));
            gets_new.extend(folder.filter(|_| steps[last].new.is_file()));
            has_ours.extend(
                folder.filter(|_| matches!(holds, Holds::Old | Holds::New | Holds::LikeNew)),
            );
        }
        // Weights that were there all along, such as a variant, are older than the store. A
        // component's folder can be moved into place with its files, whose times then say nothing.
        let store = self.site.store.metadata().ok().map(|it| (it.mtime(), it.mtime_nsec()));
        let is_recent = |path: &Path| {
            path.parent() != Some(self.site.folder)
                || path
                    .symlink_metadata()
                    .is_ok_and(|it| Some((it.ctime(), it.ctime_nsec())) >= store)
        };
        for relative in had_old.intersection(&gets_new).filter(|it| !has_ours.contains(*it)) {
            let folder = self.site.folder.join(relative);
            let files = if folder.is_dir() { storage::list(&folder)? } else { Vec::new() };
            if files.iter().any(|file| may_be_model(&name_of(file)) && is_recent(file)) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Undoes the steps in reverse, so that loaders see only states that the commit also went
    /// through. It can be repeated until it succeeds. Returns the folder in which files were set
    /// aside, if any.
    pub fn run(&self) -> Result<Option<PathBuf>> {
        let replacement = self.replacement;
        let site = self.site;
        let refills = self.has_begun && self.lost.is_none() && !self.has_another_model()?;
        let ends_whole = if self.has_begun {
            !self.has_foreign_files() && (refills || self.displaced.is_empty())
        } else {
            self.displaced.iter().all(|path| path.exists())
        };
        let aside = (!ends_whole).then(|| self.create_aside()).transpose()?;
        let has_new = self.holds.iter().any(|it| matches!(it, Holds::New | Holds::LikeNew));
        let _marker = has_new.then(|| replacement.mark(site)).transpose()?;
        let ends = replacement.by_path();
        for (number, step) in replacement.steps.iter().enumerate().rev() {
            let path = site.folder.join(&step.path);
            let mut now = PathState::at(&path)?;
            let holds = ends.get_index_of(&*step.path).map(|place| self.holds[place]);
            let is_ours = (now != PathState::Nothing && now == step.new)
                || (holds == Some(Holds::LikeNew) && now.is_like(&step.new));
            if now == step.old || !(is_ours || (refills && now == PathState::Nothing)) {
                continue;
            }
            if let Some(aside) = aside.as_ref().filter(|_| now.is_file())
                && ends[&*step.path].1 == number
            {
                self.set_aside(&path, &aside.join("new").join(&step.path))?;
                now = PathState::Nothing;
            }
            if self.is_kept(number)? {
                self.create_folders(folder_of(&path))?;
                site.disk.rename(&site.old_file(number), &path).context("restore", &path)?;
            } else if step.old == PathState::Folder {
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

    /// Moves from the store to `aside` every old or new file that the folder lacks.
    fn set_the_rest_aside(&self, aside: &Path) -> Result<()> {
        let steps = &self.replacement.steps;
        let site = self.site;
        for (path, (first, last)) in self.replacement.by_path() {
            if PathState::at(&site.folder.join(path))? != steps[first].old
                && !is_gone(&site.old_file(first))?
            {
                self.set_aside(&site.old_file(first), &aside.join("old").join(path))?;
            }
            if site.new_file(last).is_file() {
                self.set_aside(&site.new_file(last), &aside.join("new").join(path))?;
            }
        }
        for path in &self.replacement.hidden {
            let hidden = site.folder.join(path);
            let found = PathState::at(&hidden)?;
            let shard =
                steps.iter().find(|step| step.new.is_like(&found)).map_or(path, |step| &step.path);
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

/// Whether `name` is that of a model's weights or index. A trainer's other files do not count.
fn may_be_model(name: &str) -> bool {
    let families = [Family::Safetensors, Family::Torch, Family::Gguf];
    !name.starts_with('.') && families.iter().any(|family| family.translate(name).is_some())
}
