//! Making the uploads in a bucket into objects, where there is no transaction over several.
//!
//! docs/design.md has the order of the steps, and the reasons for it.

use std::collections::HashSet;
use std::sync::Arc;

use super::marker::Marker;
use super::replacement::{Folder, Replacement};
use super::uploader::File;
use crate::error::{Error, Kind, Result};
use crate::model::files::{is_entry_point, is_index, split};
use crate::storage::map_overlapping;
use crate::storage::remote::{BucketWriter, StoredFiles, UPLOAD_MARKER, Upload, overtaken};
use crate::text::printable;

pub(super) struct Publisher {
    bucket: Arc<BucketWriter>,
    /// This run's uploads.
    pub uploads: Vec<Upload>,
    /// Those that other runs had begun before it.
    stale: Vec<Upload>,
    /// The keys that this run may have written.
    attempted: Vec<String>,
    /// Whether this run may hold the folder's marker.
    has_marked: bool,
    /// Whether it may have changed the folder since.
    has_begun: bool,
}

/// Whether a file is sent only as it is published, so that its receipt is its bytes. An empty one has
/// no parts, and Azure drops a config's parts when the old config is removed.
pub(super) fn is_put_whole(file: &File) -> bool {
    file.content.len() == 0 || is_entry_point(&file.key)
}

fn marker_key(folder: &Folder) -> String {
    format!("{}{UPLOAD_MARKER}", folder.prefix)
}

impl Publisher {
    pub fn new(bucket: Arc<BucketWriter>) -> Self {
        let (uploads, stale, attempted, has_marked, has_begun) = Default::default();
        Self { bucket, uploads, stale, attempted, has_marked, has_begun }
    }

    /// Checks what publishing needs besides the permission to write, and finds what killed runs left.
    pub fn look_ahead(&mut self, files: &[File], replacement: &Replacement) -> Result<()> {
        let keys: HashSet<_> = files.iter().map(|file| &file.key).collect();
        let folder = replacement.folder.as_ref();
        if let Some(folder) = folder {
            self.bucket.delete(&format!("{}.{}", marker_key(folder), self.bucket.name))?;
        }
        let (first, last) = (&files[0].key, &files[files.len() - 1].key);
        let shared = first.char_indices().zip(last.chars()).find(|((_, a), b)| a != b);
        let shared = shared.map_or(&**first, |((end, _), _)| &first[..end]);
        // Not every store lists them, or lets every writer do so.
        self.stale =
            self.bucket.unfinished(folder.map_or(shared, |it| &it.prefix)).unwrap_or_default();
        self.stale.retain(|it| {
            keys.contains(&it.key) || folder.is_some_and(|folder| folder.concerns(&it.key))
        });
        Ok(())
    }

    pub fn publish(&mut self, files: &[File], replacement: &Replacement) -> Result<()> {
        match &replacement.folder {
            Some(folder) => self.publish_folder(files, replacement, folder),
            None => self.publish_set(files, &replacement.seen),
        }
    }

    /// The last file comes first, so that of two writers only one goes on. The first, which readers
    /// open, comes last.
    fn publish_set(&mut self, files: &[File], seen: &StoredFiles) -> Result<()> {
        map_overlapping(files, true, |file| match self.bucket.head(&file.key) {
            Ok(now) if now.as_ref().map(|it| &it.stored) != seen.get(&file.key) => Err(overtaken()),
            Err(error) if error.kind != Kind::Os(libc::EACCES) => Err(error),
            _ => Ok(()),
        })?;
        let mut rest: Vec<_> = files.iter().collect();
        let last = rest.pop();
        let (first, middle) = rest.split_at(rest.len().min(1));
        for step in [last.as_slice(), middle, first] {
            self.complete(step, seen)?;
        }
        self.abort_stale();
        Ok(())
    }

    fn publish_folder(
        &mut self,
        files: &[File],
        replacement: &Replacement,
        folder: &Folder,
    ) -> Result<()> {
        let Replacement { seen, removed, .. } = replacement;
        let marker = self.mark(replacement, folder)?;
        // This also stops a run that holds the old marker and is only slow.
        self.abort_stale();
        self.check_unchanged(files, replacement, folder)?;

        self.has_begun = true;
        let mut configs: Vec<_> = folder.configs.keys().collect();
        configs.sort_by_key(|key| key.matches('/').count());
        configs.iter().try_for_each(|key| self.bucket.delete(key))?;
        let mut left = seen.clone();
        left.retain(|key, _| !folder.configs.contains_key(key));

        let (mut entry_points, others): (Vec<_>, Vec<_>) =
            files.iter().partition(|it| is_entry_point(&it.key));
        let (indexes, others): (Vec<_>, Vec<_>) =
            others.into_iter().partition(|it| is_index(&it.key));
        let (replacing, added): (Vec<_>, Vec<_>) =
            others.into_iter().partition(|it| left.contains_key(&it.key));
        for step in [added, replacing, indexes] {
            self.complete(&step, &left)?;
        }
        let (old_indexes, rest) = removed.split_at(removed.partition_point(|key| is_index(key)));
        for step in [old_indexes, rest] {
            map_overlapping(step, true, |key| self.bucket.delete(key))?;
        }
        entry_points.sort_by_key(|it| std::cmp::Reverse(it.key.matches('/').count()));
        for file in entry_points {
            self.check_marked(folder)?;
            self.complete(&[file], &left)?;
        }
        self.check_marked(folder)?;
        // Weights that bring no config keep the one that was there.
        let is_back =
            |key: &String| left.contains_key(key) || files.iter().any(|file| file.key == *key);
        for (key, text) in
            marker.configs.iter().filter(|(key, _)| !is_back(key) && !removed.contains(key))
        {
            self.attempted.push(key.clone());
            self.bucket.put(key, text.as_bytes(), None)?;
        }
        self.bucket.delete(&marker_key(folder))
    }

    fn mark(&mut self, replacement: &Replacement, folder: &Folder) -> Result<Marker> {
        let mut marker = folder.marker.clone().unwrap_or_default();
        marker.is_replacing |= !folder.was_vacant;
        marker.writers.push(self.bucket.name.clone());
        marker.removed.extend(replacement.removed.iter().cloned());
        for (key, text) in &folder.configs {
            marker.configs.entry(key.clone()).or_insert_with(|| text.clone());
        }
        let key = marker_key(folder);
        self.has_marked = true;
        self.bucket.put(&key, &marker.to_bytes(), replacement.seen.get(&key)).map(|()| marker)
    }

    fn check_marked(&self, folder: &Folder) -> Result<()> {
        if self.bucket.has_written(&marker_key(folder))? { Ok(()) } else { Err(overtaken()) }
    }

    /// Fails if a file has changed that this run would write or remove, or that a loader would read.
    fn check_unchanged(
        &self,
        files: &[File],
        replacement: &Replacement,
        folder: &Folder,
    ) -> Result<()> {
        let touched: HashSet<_> =
            files.iter().map(|file| &file.key).chain(&replacement.removed).collect();
        let matters = |(key, _): &(&String, _)| touched.contains(key) || folder.concerns(key);
        let now = self.bucket.list(&folder.prefix)?;
        if now.iter().filter(matters).eq(replacement.seen.iter().filter(matters)) {
            Ok(())
        } else {
            Err(overtaken())
        }
    }

    fn complete(&mut self, files: &[&File], old: &StoredFiles) -> Result<()> {
        self.attempted.extend(files.iter().map(|file| file.key.clone()));
        let complete = |file: &&File| {
            let File { key, content, ticket, .. } = file;
            if is_put_whole(file) {
                return self.bucket.put(key, &file.parsed_receipt::<Vec<u8>>()?, old.get(key));
            }
            let upload = Upload { key: key.clone(), id: ticket.clone() };
            let parts: Vec<String> = file.parsed_receipt()?;
            self.bucket.complete(&upload, (&parts, content.len()), old.get(key))
        };
        let named = |file: &&File| {
            complete(file).map_err(|error| error.during(printable(split(&file.key).1)))
        };
        map_overlapping(files, true, named).map(drop)
    }

    fn abort_stale(&self) {
        // They do no harm but for their cost, and may be another user's.
        let _ = map_overlapping(&self.stale, true, |upload| self.bucket.abort(upload));
    }

    /// Removes this run's parts, and puts back the old state if none of it has been destroyed.
    pub fn undo(&mut self, replacement: &Replacement) -> Result<()> {
        let aborted = map_overlapping(&self.uploads, true, |upload| self.bucket.abort(upload));
        let folder = replacement.folder.as_ref();
        if folder.is_some_and(|it| {
            self.has_marked && !self.undo_folder(replacement, it).unwrap_or(false)
        }) {
            return Err(Error::invalid(
                "the folder is left half changed, and marked so: run the same command again",
            ));
        }
        if folder.is_none()
            && self.uploads.len() > 1
            && self.delete_added(&replacement.seen).is_err()
        {
            return Err(Error::invalid(
                "some shards are left: run the same command again, with --force",
            ));
        }
        aborted.map(drop).map_err(|error| {
            Error::invalid(format!(
                "the parts that were sent are left, until the next run removes them: {error}"
            ))
        })
    }

    fn delete_added(&self, seen: &StoredFiles) -> Result<()> {
        let added: Vec<_> = self.attempted.iter().filter(|key| !seen.contains_key(*key)).collect();
        // What names other files goes before they do.
        let (naming, others): (Vec<_>, Vec<_>) =
            added.into_iter().partition(|key| is_entry_point(key) || is_index(key));
        let delete = |key: &&String| {
            if self.bucket.has_written(key)? { self.bucket.delete(key) } else { Ok(()) }
        };
        naming.iter().rev().try_for_each(delete)?;
        map_overlapping(&others, true, delete).map(drop)
    }

    /// Returns whether the folder is as this run found it, or is another run's by now.
    fn undo_folder(&self, replacement: &Replacement, folder: &Folder) -> Result<bool> {
        let key = marker_key(folder);
        if !self.bucket.has_written(&key)? {
            return Ok(true);
        }
        if self.has_begun {
            let now = self.bucket.list(&folder.prefix)?;
            let touched = self.attempted.iter().chain(&replacement.removed);
            let mut old = touched.filter(|it| {
                replacement.seen.contains_key(*it) && !folder.configs.contains_key(*it)
            });
            let has_new_config = self.attempted.iter().any(|it| folder.configs.contains_key(it));
            if has_new_config || old.any(|it| now.get(it) != replacement.seen.get(it)) {
                return Ok(false);
            }
            self.delete_added(&replacement.seen)?;
            for (key, text) in folder.configs.iter().filter(|(key, _)| !now.contains_key(*key)) {
                self.bucket.put(key, text.as_bytes(), None)?;
            }
        }
        if folder.marker.is_some() {
            return Ok(false);
        }
        self.bucket.delete(&key).map(|()| true)
    }
}
