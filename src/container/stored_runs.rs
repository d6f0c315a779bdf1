//! Run lists: which byte ranges of a file in a mount's `model/` are stored as is in local files.
//!
//! The daemon serves an unlisted run list beside each file. It is named after the inode, so it
//! describes the very file that a reader has open, whatever has happened to its path since.

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};

use super::listed::{listed_file, listed_path};
use crate::format::tree_index::ListedFile;
use crate::tensor::content::Extent;

/// The prefix of a run list's file name. The inode number follows it.
pub(crate) const RUNS_PREFIX: &str = ".safetfs-runs-";
pub(super) const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
pub(super) struct List {
    pub version: u32,
    pub files: IndexMap<String, ListedFile>,
    /// The runs, sorted by offset.
    pub runs: Vec<Run>,
}

/// One byte range: its offset, its length, its source's index in `files`, and its offset there.
#[derive(Serialize, Deserialize)]
pub(super) struct Run(pub u64, pub u64, pub usize, pub u64);

/// Serializes a run list. `extents` come with their offsets in the mounted file, in ascending
/// order.
pub(crate) fn list_runs(extents: impl IntoIterator<Item = (u64, Extent)>) -> Vec<u8> {
    let mut files = IndexMap::new();
    let mut runs = Vec::new();
    for (start, Extent { blob, offset, length }) in extents {
        let Some((path, listed)) = listed_path(&blob).zip(listed_file(&blob)) else { continue };
        let file = files.get_index_of(path).unwrap_or(files.len());
        // One path can have been opened twice, with another file there the second time.
        if files.get(path).is_some_and(|earlier| *earlier != listed) {
            continue;
        }
        files.insert(path.to_owned(), listed);
        match runs.last_mut() {
            Some(Run(at, size, same, from))
                if (*at + *size, *same, *from + *size) == (start, file, offset) =>
            {
                *size += length;
            }
            _ => runs.push(Run(start, length, file, offset)),
        }
    }
    serde_json::to_vec(&List { version: VERSION, files, runs }).expect("its keys are strings")
}
