//! Writing the new files of a change in place into the store, and checking that they read back.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use super::future_folder::FutureFolder;
use super::replacement::{Replacement, ReplacementStep, Site};
use super::{FileChange, FolderEdit, New};
use crate::checkpoint::{Checkpoint, Companion, Companions, Origin};
use crate::error::{Context, Error, Result};
use crate::output::disk::modes::{ModeLimit, pass_on_permissions};
use crate::output::disk::{copy, room};
use crate::storage::{BlobRef, PathState, folder_of, local};
use crate::tensor::content::{self, Progress};
use crate::text::shown;

impl FolderEdit<'_> {
    /// Writes the new files durably in the store, and changes nothing else. Returns the steps that
    /// put them in place, and the checkpoint that the folder will then have.
    pub fn write(
        &self,
        site: &Site<'_>,
        progress: Progress<'_>,
    ) -> Result<(Replacement, Checkpoint)> {
        let contents: Vec<_> = self.changes.iter().filter_map(FileChange::content).collect();
        room::check_in(&contents, self.folder, self.folder)?;
        let total = contents.iter().map(|content| content.len()).sum();
        let mut before = 0;
        site.disk.create_folder(&site.store, 0o777).context("create", &site.store)?;
        let mut replacement = Replacement::default();
        let mut written = HashMap::<_, BlobRef>::new();
        let strictest = self.revision.checkpoint.files_used().map(ModeLimit::of_blob).collect();
        let limit = |number| (number < self.resharded).then_some(strictest);
        let mut last_steps = HashMap::<_, usize>::new();
        for (number, change) in self.changes.iter().enumerate() {
            let file = site.new_file(number);
            let path = change.path.as_path();
            change
                .write(site, &file, limit(number), &mut |done, _| progress(before + done, total))?;
            if let Some(content) = change.content() {
                before += content.len();
                let opened = local::open_to_keep(File::options().read(true), &file);
                written.insert(path, local::adopt(opened.context("open", &file)?, path)?);
            }
            let (old, old_file) = match last_steps.insert(path, number) {
                Some(earlier) => (replacement.steps[earlier].new.clone(), site.new_file(earlier)),
                None => (change.old.clone(), path.to_owned()),
            };
            if old.is_file() {
                // Without the link, a commit that has replaced this file can only be finished.
                let _ = site.disk.link(&old_file, &site.old_file(number));
            }
            let new = PathState::at(&file)?;
            let is_removal = matches!(change.new, New::Nothing);
            replacement.steps.push(ReplacementStep {
                path: self.relative(path),
                old,
                new,
                is_removal,
            });
        }
        for (number, (path, shard)) in self.hidden.iter().enumerate() {
            let hidden = site.hidden_file(number);
            let change = &self.changes[*shard];
            // File systems without hard links refuse with all kinds of errors.
            if site.disk.link(&site.new_file(*shard), &hidden).is_err() {
                room::check_in(change.content().as_slice(), self.folder, self.folder)?;
                change.write(site, &hidden, limit(*shard), &mut |_, _| progress(total, total))?;
            }
            replacement.hidden.push(self.relative(path));
        }
        site.disk.sync_folder(&site.store)?;
        // A store that a crash had lost would look as if every step had been taken.
        site.disk.sync_folder(folder_of(&site.store))?;
        Ok((replacement, self.read_back(&written)?))
    }

    fn relative(&self, path: &Path) -> PathBuf {
        path.strip_prefix(self.folder).unwrap_or(path).to_owned()
    }

    /// Opens the new checkpoint as the next mount will, and checks that it is the revision.
    fn read_back(&self, written: &HashMap<&Path, BlobRef>) -> Result<Checkpoint> {
        let source = self.revision.source;
        let wanted = self.revision.checkpoint;
        let mut files = BTreeMap::new();
        files.extend(source.own_files().map(|file| (file.location().path.clone(), file.clone())));
        for change in &self.changes {
            files.remove(&change.path);
        }
        files.extend(written.iter().map(|(&path, file)| (path.to_owned(), file.clone())));
        let entries = wanted.companions.entries.iter().map(|companion| {
            let path = self.folder.join(&companion.relative);
            let mut companion = Companion { location: Some(local::at(&path)), ..companion.clone() };
            if let Some(file) = written.get(path.as_path()) {
                companion.content = Some(Ok(content::stored(file)));
                companion.modified = file.version().modified();
            }
            companion
        });
        let companions = Companions { entries: entries.collect(), ..(*wanted.companions).clone() };
        // Add the companions, since some of them determine which files are the weights.
        for companion in companions.entries.iter().filter(|each| each.content.is_some()) {
            let path = self.folder.join(&companion.relative);
            if !files.contains_key(&path) {
                files.extend(local::at(&path).open_without_holding().ok().map(|file| (path, file)));
            }
        }
        // The files of a component whose folder is a symlink are known by where that leads.
        for component in
            source.origin.layout.components.iter().map(|each| self.folder.join(&each.name))
        {
            let Ok(real) = component.canonicalize() else { continue };
            let inside = files.iter().filter_map(|(path, file)| {
                Some((component.join(path.strip_prefix(&real).ok()?), file.clone()))
            });
            files.extend(inside.collect::<Vec<_>>());
        }
        let folder = FutureFolder(files).at(self.folder);
        // Also try the index itself, since opening a folder finds only the usual index names.
        let index = source.origin.index().map(|index| folder.at(&index.location().path));
        let mut cause = None;
        for start in [folder].into_iter().chain(index) {
            match Checkpoint::open_at(&start) {
                Ok(opened) if has_same_tensors(&opened, wanted) => {
                    let origin = Origin { folder: source.origin.folder.clone(), ..opened.origin };
                    return Ok(Checkpoint { origin, companions: companions.into(), ..opened });
                }
                opened => cause = cause.or(opened.err()),
            }
        }
        let cause = cause.unwrap_or_else(|| Error::invalid("it would have other tensors"));
        Err(cause
            .during(format_args!("{} would not read back as it is staged", shown(self.folder)))
            .with_hint("undo the changes that decide which files hold its weights"))
    }
}

fn has_same_tensors(left: &Checkpoint, right: &Checkpoint) -> bool {
    left.tensors.len() == right.tensors.len()
        && left.tensors().all(|(name, tensor)| {
            right.tensors.get(name).is_some_and(|other| other.spec == tensor.spec)
        })
}

impl FileChange {
    fn write(
        &self,
        site: &Site<'_>,
        at: &Path,
        limit: Option<ModeLimit>,
        progress: Progress<'_>,
    ) -> Result<()> {
        match &self.new {
            New::Nothing => Ok(()),
            New::Folder => site.disk.create_folder(at, 0o777).context("create", &self.path),
            New::File(content, like, mode) => {
                let mut options = File::options();
                options.write(true).create_new(true).mode(mode.map_or(0o666, u32::from));
                let file = site.disk.open(at, &options).context("write", &self.path)?;
                copy::copy(site.disk, content, &file, &self.path, progress)?;
                if like.is_file() {
                    pass_on_permissions(like, at)?;
                }
                if let Some(limit) = limit {
                    limit.restrict(&file);
                }
                site.disk.sync_all(&file).context("write", &self.path)
            }
        }
    }
}
