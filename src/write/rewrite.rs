//! What a revision makes of the files of one component, when they keep their names.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use super::revision::{RevisedFile, Revision};
use super::serialize;
use super::weights::named;
use crate::checkpoint::Component;
use crate::error::Result;
use crate::storage::{BlobRef, folder_of};
use crate::tensor::content::ContentRef;

pub(super) struct Rewrite<'a> {
    component: &'a Component,
    pub files: Vec<RevisedFile<'a>>,
    /// The shards that have lost all their tensors. Without an index they stay, since a loader
    /// would miss a number.
    pub dropped: Vec<RevisedFile<'a>>,
    /// If not, the old index is as good as a new one, and keeps its text.
    pub changes_index: bool,
}

impl<'a> Rewrite<'a> {
    pub fn of(revision: &'a Revision<'a>) -> Result<Vec<Self>> {
        let (mut all, mut old) = (Vec::new(), revision.source.tensors());
        for (component, files) in revision.source_files()? {
            let is_faulty = component.index.as_ref().is_some_and(|index| !index.conforms);
            let mut changes_index = revision.repairs && is_faulty;
            for file in &files {
                let new = file.members.iter().map(|each| each.number);
                let new = new.filter_map(|number| revision.checkpoint.tensors.get_index(number));
                let new = new.map(|(name, tensor)| (name.as_str(), &tensor.spec));
                let old = old.by_ref().take(file.old.tensors).map(|(name, old)| (name, &old.spec));
                changes_index |= old.collect::<HashMap<_, _>>() != new.collect();
            }
            let may_drop = changes_index
                && component.index.is_some()
                && files.iter().any(|file| !file.members.is_empty());
            let (dropped, files) =
                files.into_iter().partition(|file| may_drop && file.members.is_empty());
            let mut rewrite = Self { component, files, dropped, changes_index };
            rewrite.keep_metadata(revision)?;
            all.push(rewrite);
        }
        Ok(all)
    }

    /// Keys that only dropped shards have go to the first that stays.
    fn keep_metadata(&mut self, revision: &Revision<'_>) -> Result<()> {
        let change = revision.checkpoint.metadata_change();
        let of = |file: &RevisedFile<'_>| change.apply(file.old.metadata.as_ref());
        let kept: Vec<_> = self.files.iter().filter_map(of).collect();
        let dropped: Vec<_> = self.dropped.iter().filter_map(of).collect();
        let lost = dropped.iter().flat_map(|metadata| metadata.iter());
        let mut lost =
            lost.filter(|(key, _)| kept.iter().all(|each| each.get(key).is_none())).peekable();
        if let (Some(_), Some(heir)) = (lost.peek(), self.files.first_mut()) {
            let mut metadata = Arc::unwrap_or_clone(of(heir).unwrap_or_default());
            for (key, value) in lost {
                if metadata.get(key).is_none() {
                    metadata.insert(key, value);
                }
            }
            heir.content = serialize::canonical(Some(&metadata), named(&heir.members))?;
            heir.is_changed = true;
        }
        Ok(())
    }

    pub fn old_index(&self) -> Option<&'a BlobRef> {
        self.component.index.as_ref().map(|index| &index.blob)
    }

    /// The index to put at `path`. It finds the shards that `moved` lists at other paths.
    pub fn new_index(&self, path: &Path, moved: &HashMap<&Path, &Path>) -> ContentRef {
        self.component.index_of(self.files.iter().map(|file| {
            let shard = file.old.blob.location().path.as_path();
            let shard = moved.get(shard).copied().unwrap_or(shard);
            let name = shard.strip_prefix(folder_of(path)).unwrap_or(shard);
            (name.to_string_lossy().into_owned(), &file.members[..])
        }))
    }
}
