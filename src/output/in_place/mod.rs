//! Committing to the source's own folder: which files change, and in what order.
//!
//! A loader that follows an index must see wholly old or wholly new tensors. So where more than one
//! of its files changes, the index first points to hidden links to the new shards.

mod future_folder;
pub(crate) mod replacement;
mod rewrite;
pub(crate) mod rollback;
mod writing;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use indexmap::IndexMap;
use rustix::fs::Access;

use self::replacement::check_unchanged;
use self::rewrite::Rewrite;
use super::format::safetensors::revision::{Division, Revision};
use super::target::Target;
use crate::checkpoint::{Checkpoint, Companion, Companions, Component};
use crate::error::{Context, Error, Result};
use crate::format::shard_index::EXTENSION;
use crate::format::weights_name::SHARD_DIGITS;
use crate::source::HIDDEN_PREFIX;
use crate::storage::{self, BlobRef, PathState, folder_of, hops};
use crate::tensor::content::{self, ContentRef};
use crate::text::shown;

/// The changes that make a folder hold a revision of its checkpoint.
pub(crate) struct FolderEdit<'a> {
    revision: &'a Revision<'a>,
    folder: &'a Path,
    /// The changes, in the order in which they are made.
    changes: Vec<FileChange>,
    /// Each hidden name, with the place in `changes` of the shard that it is for.
    hidden: Vec<(PathBuf, usize)>,
    /// How many of the first changes come from resharding, where tensors may come from any file.
    resharded: usize,
}

struct FileChange {
    /// The absolute path.
    path: PathBuf,
    old: PathState,
    new: New,
}

enum New {
    Nothing,
    Folder,
    /// A file's content, the file whose permissions it takes, and its mode if that file is missing.
    File(ContentRef, PathBuf, Option<u16>),
}

/// The path of the first of a checkpoint's files that was changed, replaced or removed since it was
/// opened.
pub(crate) fn first_replaced(source: &Checkpoint) -> Result<Option<&Path>> {
    for file in source.own_files() {
        let path = &file.location().path;
        match PathState::at(path)? {
            PathState::File(now)
                if file.check_unchanged().is_ok() && now == file.lasting_version()? => {}
            _ => return Ok(Some(path)),
        }
    }
    Ok(None)
}

/// Fails if something else stands in the place of one of a checkpoint's files.
pub(crate) fn check_files(source: &Checkpoint) -> Result<()> {
    source.own_files().try_for_each(|file| check_file(file).map(drop))
}

fn check_file(file: &BlobRef) -> Result<PathState> {
    check_unchanged(&PathState::File(file.lasting_version()?), &file.location().path)
}

impl<'a> FolderEdit<'a> {
    /// Plans the changes. Fails if they would replace something that is not the source's.
    pub fn of(revision: &'a Revision<'a>, target: &'a Target) -> Result<Self> {
        let folder = &target.path;
        let mut edit =
            Self { revision, folder, changes: Vec::new(), hidden: Vec::new(), resharded: 0 };
        if target.packaging.max_shard_size.is_some() {
            for (component, division) in revision.divide(target.packaging.max_shard_size)? {
                edit.add_resharded(component, division)?;
            }
            edit.resharded = edit.changes.len();
        } else {
            for rewrite in Rewrite::of(revision)? {
                edit.add_weights(&rewrite)?;
            }
        }
        edit.add_companions()?;
        let mut users = HashMap::<_, usize>::new();
        for hop in revision.source.own_files().flat_map(|file| hops(&file.location().path)) {
            *users.entry(hop).or_default() += 1;
        }
        let linked = edit.link_targets();
        for FileChange { path, .. } in &edit.changes {
            edit.check_reachable(path)?;
            if users.get(path).is_some_and(|&count| count > 1) {
                return Err(refusal(path, "a symlink makes it hold other tensors too"));
            }
            if let Some(link) = linked.get(path) {
                return Err(refusal(path, &format!("{} leads to it by a symlink", shown(link))));
            }
        }
        Ok(edit)
    }

    /// Maps each symlink target of the weights and the unchanged companions to the path that links
    /// to it. Changing such a target would change a second file too.
    fn link_targets(&self) -> HashMap<PathBuf, &'a Path> {
        let changed: HashSet<_> = self.changes.iter().map(|change| &change.path).collect();
        let source = self.revision.source;
        let companions = source.companions.entries.iter().filter_map(|each| each.location.as_ref());
        let staying = companions.filter(|at| !changed.contains(&at.path));
        let mut targets = HashMap::new();
        for at in source.own_files().map(|file| file.location()).chain(staying) {
            let reached = hops(&at.path).chain(at.path.canonicalize());
            targets.extend(reached.filter(|to| *to != at.path).map(|to| (to, at.path.as_path())));
        }
        targets
    }

    /// Whether a folder has anything that is not going to be removed.
    fn keeps_files(&self, folder: &Path) -> Result<bool> {
        for path in storage::list(folder)? {
            let is_removed = self.changes.iter().any(|change| change.path == path);
            if !is_removed || (path.is_dir() && self.keeps_files(&path)?) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn put(&mut self, path: &Path, old: PathState, content: ContentRef) {
        self.changes.push(FileChange {
            path: path.into(),
            old,
            new: New::File(content, path.into(), None),
        });
    }

    fn remove(&mut self, path: &Path, old: PathState) {
        if old != PathState::Nothing {
            self.changes.push(FileChange { path: path.into(), old, new: New::Nothing });
        }
    }

    /// Plans the changes to one component's shards and index. A file that was moved away is written
    /// again, even if it is unchanged.
    fn add_weights(&mut self, rewrite: &Rewrite<'_>) -> Result<()> {
        let mut puts = Vec::new();
        for file in &rewrite.files {
            let blob = &file.old.blob;
            let old = check_file(&file.old.blob)?;
            if file.is_changed || old == PathState::Nothing {
                let new =
                    if file.is_changed { file.content.clone() } else { content::stored(blob) };
                puts.push((blob.location().path.as_path(), old, new));
            }
        }
        if let Some(index) = rewrite.old_index() {
            let path = index.location().path.as_path();
            let old = check_file(index)?;
            let new = if rewrite.changes_index {
                rewrite.new_index(path, &HashMap::new())
            } else {
                content::stored(index)
            };
            let is_written = rewrite.changes_index || old == PathState::Nothing;
            if puts.len() + usize::from(is_written) > 1 {
                let shards: Vec<_> = puts.iter().map(|&(shard, ..)| shard).collect();
                let hidden: Vec<_> = shards.iter().copied().map(hidden_name).collect();
                let moved = shards.into_iter().zip(hidden.iter().map(PathBuf::as_path)).collect();
                self.put(path, old, rewrite.new_index(path, &moved));
                self.hidden.extend(hidden.into_iter().zip(self.changes.len()..));
                // The final index replaces the temporary one, whose state is known only once
                // written.
                puts.push((path, PathState::Nothing, new));
            } else if is_written {
                puts.push((path, old, new));
            }
        }
        for (path, old, new) in puts {
            self.put(path, old, new);
        }
        for file in &rewrite.dropped {
            self.remove(&file.old.blob.location().path, check_file(&file.old.blob)?);
        }
        Ok(())
    }

    /// Replaces all the files of a component by others, which may have other names.
    fn add_resharded(&mut self, component: &Component, division: Division<'_>) -> Result<()> {
        // List the index first, so that it is removed before the shards that it refers to.
        let index = component.index.iter().map(|index| &index.blob);
        let mut old = IndexMap::new();
        for file in index.chain(component.files.iter().map(|file| &file.blob)) {
            old.insert(file.location().path.clone(), check_file(file)?);
        }
        let folder = self.folder;
        let has_index = component.index.is_some();
        let first_change = self.changes.len();
        let mut displaced = |relative: &Path| {
            let path = folder.join(relative);
            let found = old.shift_remove(&path).map_or_else(|| check_vacant(&path), Ok)?;
            Ok::<_, Error>((path, found))
        };
        let shards = match division {
            Division::Shards(shards) => shards,
            Division::Whole(shard) if component.required_index().is_some() => vec![shard],
            Division::Whole((file, _)) => {
                let (path, found) = displaced(&component.path(component.naming().file()))?;
                if has_index && found != PathState::Nothing {
                    return Err(refusal(&path, "it is one of the shards that it would replace"));
                }
                self.put(&path, found, file);
                Vec::new()
            }
        };
        let mut files =
            if shards.is_empty() { Vec::new() } else { component.as_shards(&shards, SHARD_DIGITS) };
        if let Some((index_path, index)) = files.pop() {
            let (index_path, found) = displaced(&index_path)?;
            let hidden: Vec<_> =
                files.iter().map(|(path, _)| hidden_name(&folder.join(path))).collect();
            let names = hidden.iter().map(|path| storage::name_of(path).into_owned());
            let members = shards.iter().map(|(_, members)| &members[..]);
            self.put(&index_path, found, component.index_of(names.zip(members)));
            let puts = files.into_iter().map(|(path, file)| Ok((displaced(&path)?, file)));
            let puts = puts.collect::<Result<Vec<_>>>()?;
            // Remove an old index of another name first: it may list shards that are about to
            // change.
            let index_before = component.index.as_ref().map(|index| &index.blob.location().path);
            if let Some((path, found)) = index_before.and_then(|path| old.shift_remove_entry(path))
            {
                self.remove(&path, found);
            }
            self.hidden.extend(hidden.into_iter().zip(self.changes.len()..));
            for ((path, found), file) in puts {
                self.put(&path, found, file);
            }
            self.put(&index_path, PathState::Nothing, index);
        }
        for (path, found) in old {
            self.remove(&path, found);
        }
        // A file with a new name takes the owner and mode of the component's first old file.
        for FileChange { old, new, .. } in &mut self.changes[first_change..] {
            if let (PathState::Nothing, New::File(_, like, _), Some(file)) =
                (old, new, component.files.first())
                && !like.exists()
            {
                like.clone_from(&file.blob.location().path);
            }
        }
        Ok(())
    }

    /// Each file that is written, by its path in the folder.
    pub fn files(&self) -> Vec<(&Path, &ContentRef)> {
        let written = self.changes.iter().filter_map(|change| {
            Some((change.path.strip_prefix(self.folder).ok()?, change.content()?))
        });
        // An index may be written twice.
        written.collect::<IndexMap<_, _>>().into_iter().collect()
    }

    /// Each file or folder that is removed, by its path in the folder.
    pub fn removals(&self) -> impl Iterator<Item = &Path> {
        let removed = self.changes.iter().filter(|change| matches!(change.new, New::Nothing));
        removed.filter_map(|change| change.path.strip_prefix(self.folder).ok())
    }

    /// Plans the changes to companions. One that an edit merely leaves out of the model stays in
    /// the folder. A renamed file is copied, since a relative symlink would break if it moved.
    fn add_companions(&mut self) -> Result<()> {
        let by_path = |companions: &'a Companions| -> BTreeMap<_, _> {
            companions.entries.iter().map(|each| (&each.relative, each)).collect()
        };
        let mut before = by_path(&self.revision.source.companions);
        let after = by_path(&self.revision.checkpoint.companions);
        let Companions { removed: asked, superseded, .. } = &*self.revision.checkpoint.companions;
        let mut removed = Vec::new();
        for (&relative, old) in before.iter().rev() {
            let path = self.folder.join(relative);
            let goes = match after.get(relative) {
                Some(new) => new.content.is_some() != old.content.is_some(),
                None if superseded.contains(relative) => self.back_up(old, &path).map(|()| true)?,
                None => asked.contains(relative),
            };
            if goes {
                self.remove(&path, check_companion(old, &path)?);
                removed.push(relative);
            }
        }
        for relative in &removed {
            before.remove(relative);
        }
        for (relative, companion) in after {
            let path = self.folder.join(relative);
            let origin = companion.location.as_ref().map(|at| at.path.clone());
            if origin.as_ref() == Some(&path) {
                continue;
            }
            let new = match companion.reopen()? {
                None if path.is_dir() => continue,
                None => New::Folder,
                Some(content) => {
                    New::File(content, origin.unwrap_or_else(|| path.clone()), companion.mode)
                }
            };
            let old = match before.get(relative) {
                Some(old) => check_companion(old, &path)?,
                None if removed.contains(&relative) => {
                    if path.is_dir() && self.keeps_files(&path)? {
                        return Err(refusal(&path, "it is a folder with hidden files or weights"));
                    }
                    PathState::Nothing
                }
                None => check_unchanged(&PathState::Nothing, &path)?,
            };
            self.changes.push(FileChange { path, old, new });
        }
        Ok(())
    }

    /// Copies a companion to a name under which no loader reads it.
    fn back_up(&mut self, companion: &Companion, path: &Path) -> Result<()> {
        let Some(content) = companion.reopen()? else { return Ok(()) };
        let copy = path.with_added_extension("bak");
        let old = check_vacant(&copy)?;
        self.changes.push(FileChange {
            path: copy,
            old,
            new: New::File(content, path.into(), None),
        });
        Ok(())
    }

    /// Checks in advance that `path` can be changed, and does not lead out of the folder.
    fn check_reachable(&self, path: &Path) -> Result<()> {
        if path.strip_prefix(self.folder).ok().and_then(Path::to_str).is_none() {
            return Err(refusal(path, "it is outside the folder, or its name is not UTF-8"));
        }
        let device = self.folder.metadata().context("inspect", self.folder)?.dev();
        for part in path.ancestors().take_while(|part| *part != self.folder) {
            match part.symlink_metadata() {
                Ok(status) if status.is_symlink() && part != path => {
                    return Err(refusal(path, &format!("{} is a symlink", shown(part))));
                }
                Ok(status) if status.is_dir() && status.dev() != device => {
                    return Err(refusal(path, &format!("{} is a mount point", shown(part))));
                }
                _ => {}
            }
        }
        let parent = folder_of(path);
        if parent.is_dir() {
            rustix::fs::access(parent, Access::WRITE_OK).context("write in", parent)?;
        }
        Ok(())
    }
}

fn check_vacant(path: &Path) -> Result<PathState> {
    match PathState::at(path)? {
        PathState::Nothing => Ok(PathState::Nothing),
        _ => Err(refusal(path, "a file that is not one of the source's has that name")),
    }
}

fn refusal(path: &Path, why: &str) -> Error {
    Error::invalid(format!("cannot change {} in place: {why}", shown(path)))
        .with_hint("undo that change, or give a new folder as the output")
}

/// A random hidden name for a new shard. It keeps the extension, by which loaders choose their
/// reader.
fn hidden_name(shard: &Path) -> PathBuf {
    let tag = crate::storage::per_process::random();
    shard.with_file_name(format!("{HIDDEN_PREFIX}{tag:016x}{EXTENSION}"))
}

impl FileChange {
    fn content(&self) -> Option<&ContentRef> {
        match &self.new {
            New::File(content, ..) => Some(content),
            New::Nothing | New::Folder => None,
        }
    }
}

/// Gives what is at `path` now, which must be nothing or the companion as it was listed.
fn check_companion(listed: &Companion, path: &Path) -> Result<PathState> {
    let now = PathState::at(path)?;
    let is_same = match (&now, listed.content.clone().transpose()?) {
        (PathState::Nothing, _) | (PathState::Folder, None) => true,
        (PathState::File(version), Some(content)) => {
            (version.size, version.modified()) == (content.len(), listed.modified)
        }
        _ => false,
    };
    if is_same { Ok(now) } else { Err(replacement::changed(path)) }
}
