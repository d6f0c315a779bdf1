//! The file that tells readers that a commit is changing a folder in place.
//!
//! It is there from before the commit's first step until after its last. The committing process
//! holds a lock on it, so one that is not locked was left by a crash.

use std::fs::{File, TryLockError};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::error::{Context, Error, Result};
use crate::storage::{PathState, is_absence};
use crate::text::shown;

const FILE_NAME: &str = ".safetfs.commit";
const VERSION: u32 = 1;
/// The prefix of the temporary names of a commit's new shards. They are opened only through an
/// index.
pub(crate) const HIDDEN_PREFIX: &str = ".safetfs-";

#[derive(PartialEq, Serialize, Deserialize)]
pub(crate) struct CommitMarker {
    version: u32,
    files: Vec<MarkedFile>,
}

/// A file that the commit adds, replaces or removes.
#[derive(PartialEq, Serialize, Deserialize)]
pub(crate) struct MarkedFile {
    /// The path, relative to the folder.
    pub path: PathBuf,
    pub old: PathState,
    pub new: PathState,
}

impl CommitMarker {
    pub fn new(files: Vec<MarkedFile>) -> Self {
        Self { version: VERSION, files }
    }

    pub fn path_in(folder: &Path) -> PathBuf {
        folder.join(FILE_NAME)
    }

    /// Reads the folder's marker, if it has one. A truncated marker counts as none, because a
    /// marker is synced before the first step.
    pub fn read(folder: &Path) -> Result<Option<Self>> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        let path = Self::path_in(folder);
        let bytes = match std::fs::read(&path) {
            Err(cause) if is_absence(&cause) => return Ok(None),
            result => result.context("read", &path)?,
        };
        if serde_json::from_slice(&bytes).is_ok_and(|it: Versioned| it.version > VERSION) {
            let message = format!("a newer safetfs has an unfinished commit to {}", shown(folder));
            return Err(Error::invalid(message).with_hint("finish it with that one"));
        }
        Ok(serde_json::from_slice(&bytes).ok())
    }

    /// Whether a process is taking the commit's steps right now.
    pub fn is_locked(folder: &Path) -> bool {
        File::open(Self::path_in(folder))
            .is_ok_and(|file| matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock)))
    }

    pub fn lists(&self, folder: &Path, file: &Path) -> bool {
        file.strip_prefix(folder).is_ok_and(|path| self.files.iter().any(|it| it.path == path))
    }

    /// Whether the marked files under `scope` may mix two versions. They do not if all are old, all
    /// are new, or all are gone.
    pub fn is_mixed(&self, folder: &Path, scope: &Path) -> Result<bool> {
        let [mut all_old, mut all_new, mut all_gone] = [true; 3];
        for file in &self.files {
            let path = folder.join(&file.path);
            if path.starts_with(scope) {
                let now = PathState::at(&path)?;
                all_old &= now == file.old;
                all_new &= now == file.new;
                all_gone &= now == PathState::Nothing;
            }
        }
        Ok(!(all_old || all_new || all_gone))
    }
}
