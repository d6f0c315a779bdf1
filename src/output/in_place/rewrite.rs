//! What a revision makes of the files of one component, when they keep their names.

use std::collections::HashMap;
use std::path::Path;

use crate::checkpoint::Component;
use crate::error::Result;
use crate::output::format::safetensors::revision::{RevisedFile, Revision};
use crate::storage::{BlobRef, folder_of};
use crate::tensor::content::ContentRef;

pub(super) struct Rewrite<'a> {
    component: &'a Component,
    pub files: Vec<RevisedFile<'a>>,
    /// The shards to remove, having lost all their tensors. Without an index none is removed, since
    /// a loader would find a gap in the numbering.
    pub dropped: Vec<RevisedFile<'a>>,
    /// Whether the index has to be regenerated. If not, it keeps its exact text.
    pub changes_index: bool,
}

impl<'a> Rewrite<'a> {
    pub fn of(revision: &'a Revision<'a>) -> Result<Vec<Self>> {
        let mut all = Vec::new();
        let mut old = revision.source.tensors();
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
            let (dropped, mut files): (Vec<_>, Vec<_>) =
                files.into_iter().partition(|file| may_drop && file.members.is_empty());
            revision.keep_metadata(&mut files, &dropped)?;
            all.push(Self { component, files, dropped, changes_index });
        }
        Ok(all)
    }

    pub fn old_index(&self) -> Option<&'a BlobRef> {
        self.component.index.as_ref().map(|index| &index.blob)
    }

    /// Builds the index to put at `path`. `moved` maps shards to the paths that it lists instead.
    pub fn new_index(&self, path: &Path, moved: &HashMap<&Path, &Path>) -> ContentRef {
        self.component.index_of(self.files.iter().map(|file| {
            let shard = file.old.blob.location().path.as_path();
            let shard = moved.get(shard).copied().unwrap_or(shard);
            let name = shard.strip_prefix(folder_of(path)).unwrap_or(shard);
            (name.to_string_lossy().into_owned(), &file.members[..])
        }))
    }
}
