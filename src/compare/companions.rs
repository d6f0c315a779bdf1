//! Warnings about what a tensor comparison does not cover: companion files and other weights.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use crate::checkpoint::{Checkpoint, Companion};
use crate::error::Result;
use crate::text::{NameList, some_of};

pub(crate) fn warnings(old: &Checkpoint, new: &Checkpoint) -> Vec<String> {
    let mut warnings = Vec::new();
    if old.origin.folder.is_some() && new.origin.folder.is_some() {
        let old = files_of(old);
        let new = files_of(new);
        let paths: BTreeSet<_> = old.keys().chain(new.keys()).collect();
        let differ = paths.into_iter().filter(|&path| {
            let both = old.get(path).zip(new.get(path));
            !both.is_some_and(|(old, new)| have_same_bytes(old, new).unwrap_or(false))
        });
        let differ: NameList = differ.map(|path| path.to_string_lossy()).collect();
        if !differ.is_empty() {
            warnings.push(format!("companion files differ, or cannot be read: {differ}"));
        }
    }
    for side in [old, new].into_iter().filter(|side| !side.companions.other_weights.is_empty()) {
        let names = some_of(&side.companions.other_weights);
        let folder = side.origin.folder.iter();
        warnings
            .extend(folder.map(|at| format!("other weights in {at} were not compared: {names}")));
    }
    warnings.dedup();
    warnings
}

fn files_of(checkpoint: &Checkpoint) -> BTreeMap<&Path, &Companion> {
    let files = checkpoint.companions.entries.iter().filter(|each| each.content.is_some());
    files.map(|each| (&*each.relative, each)).collect()
}

fn have_same_bytes(old: &Companion, new: &Companion) -> Result<bool> {
    let (Some(old), Some(new)) = (old.reopen()?, new.reopen()?) else { return Ok(false) };
    old.has_same_bytes(&*new)
}
