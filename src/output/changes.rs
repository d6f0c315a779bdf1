//! How a checkpoint differs from its source, for people and for scripts.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use serde::{Deserialize, Serialize};

use crate::checkpoint::{Checkpoint, Companions};
use crate::tensor::Tensor;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Changes {
    pub added: Vec<String>,
    pub removed: Vec<String>,
    /// New names by old.
    pub renamed: BTreeMap<String, String>,
    /// The new names of the tensors that were written, reshaped, retyped or replaced.
    pub changed: Vec<String>,
    pub metadata: bool,
    /// The companions that were written, added or removed, by their paths in the folder.
    pub companions: Vec<String>,
}

impl Changes {
    /// What edits have made of a checkpoint since it was opened.
    pub fn of(checkpoint: &Checkpoint) -> Self {
        let source = checkpoint.opened();
        let mut changes = Self::default();
        let mut is_kept = vec![false; source.tensors.len()];
        for (place, (name, tensor)) in checkpoint.tensors().enumerate() {
            let place = checkpoint.predecessor_of(place).inspect(|&old| is_kept[old] = true);
            let old = place.and_then(|place| source.tensors.get_index(place));
            changes.note(old.map(|(name, old)| (name.as_str(), old)), name, tensor);
        }
        let removed = source.tensors.keys().zip(is_kept).filter(|(_, is_kept)| !is_kept);
        changes.removed = removed.map(|(name, _)| name.clone()).collect();
        changes.metadata = !checkpoint.metadata().eq(source.metadata());
        changes.companions = companion_changes(&source.companions, &checkpoint.companions);
        changes
    }

    /// Records one tensor as added, renamed or changed. `old` is its predecessor's name and value.
    pub fn note(&mut self, old: Option<(&str, &Tensor)>, name: &str, new: &Tensor) {
        let Some((old_name, old)) = old else { return self.added.push(name.to_owned()) };
        if old_name != name {
            self.renamed.insert(old_name.to_owned(), name.to_owned());
        }
        if !new.is_same_as(old) {
            self.changed.push(name.to_owned());
        }
    }
}

/// The relative paths at which `new` differs from `old`.
pub(crate) fn companion_changes(old: &Companions, new: &Companions) -> Vec<String> {
    let kept: HashSet<_> = new.entries.iter().map(|each| &each.relative).collect();
    let removed = old.entries.iter().filter(|each| !kept.contains(&each.relative));
    // A companion that an edit of the source generated is not a staged change.
    let made = old.entries.iter().filter(|each| each.location.is_none());
    let made: HashSet<_> = made.map(|each| (&each.relative, each.modified)).collect();
    let staged = new
        .entries
        .iter()
        .filter(|each| each.location.is_none() && !made.contains(&(&each.relative, each.modified)));
    let paths = removed.chain(staged).map(|each| each.relative.to_string_lossy().into_owned());
    paths.collect::<BTreeSet<_>>().into_iter().collect()
}
