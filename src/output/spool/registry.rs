//! This user's list of the spools that read files outside their output.
//!
//! Such a spool lies beside its output, so nothing near the source shows that changes are staged
//! over it. The list only says where to look: the spool itself says whether it still counts.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use indexmap::IndexSet;
use serde::{Deserialize, Serialize};

use super::journal::LeftJournal;
use super::leftover::has_uncommitted;
use super::{JOURNAL, Watcher};
use crate::checkpoint::Checkpoint;
use crate::error::{Context, Result};
use crate::format::names;
use crate::storage::{self, PathState, existing_state_folders, state_folder};

const VERSION: u32 = 1;
const FOLDER: &str = "spools";

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Registration {
    version: u32,
    pub spool: PathBuf,
    pub output: PathBuf,
    /// The local files that it reads, and every symlink on the way to them.
    files: IndexSet<PathBuf>,
}

impl Registration {
    /// Whether it is mounted, or has uncommitted changes that were made to `file` as it is now.
    pub fn needs(&self, file: &Path) -> Result<bool> {
        let Some(left) = LeftJournal::read(&self.spool.join(JOURNAL))? else { return Ok(false) };
        if !matches!(PathState::at(file)?, PathState::File(now) if left.head.sources.contains(&now))
        {
            return Ok(false);
        }
        let is_mounted = Watcher::at(&self.spool)?.is_some_and(|it| !it.has_ended());
        Ok(is_mounted || has_uncommitted(&left, &self.output)?)
    }
}

fn existing_folders() -> impl Iterator<Item = PathBuf> {
    existing_state_folders().map(|state| state.join(FOLDER))
}

fn file_name(spool: &Path) -> String {
    names::digest(spool.as_os_str().as_bytes())
}

/// Notes that `spool` holds changes to the files of `source`.
pub(crate) fn add(spool: &Path, output: &Path, source: &Checkpoint) -> Result<()> {
    let local = source.files_used().filter_map(|file| file.location().local_path());
    let files: IndexSet<_> = local.flat_map(storage::hops).collect();
    if files.is_empty() {
        return Ok(());
    }
    let Some(folder) = state_folder().map(|state| state.join(FOLDER)) else { return Ok(()) };
    let path = folder.join(file_name(spool));
    let entry =
        Registration { version: VERSION, spool: spool.into(), output: output.into(), files };
    let write = || {
        std::fs::create_dir_all(&folder)?;
        let file = tempfile::NamedTempFile::new_in(&folder)?;
        std::fs::write(&file, serde_json::to_vec(&entry)?)?;
        file.as_file().sync_all()?;
        file.persist(&path).map(drop).map_err(|failure| failure.error)
    };
    write().context("write", &path)
}

/// Whether `spool` is registered, and its source files have not moved since.
pub(crate) fn has(spool: &Path) -> bool {
    let mut entries = existing_folders().filter_map(|folder| read(&folder.join(file_name(spool))));
    entries.any(|entry| entry.files.iter().all(|file| file.exists()))
}

fn read(path: &Path) -> Option<Registration> {
    serde_json::from_slice(&std::fs::read(path).ok()?).ok()
}

/// Unregisters `spool`. Errors are ignored, since a stale entry does no harm.
pub(crate) fn remove(spool: &Path) {
    for folder in existing_folders() {
        let _ = std::fs::remove_file(folder.join(file_name(spool)));
    }
}

/// The spools that were listed as reading a file that `is_replaced`, each with one such file.
pub(crate) fn reading(is_replaced: impl Fn(&Path) -> bool) -> Vec<(PathBuf, Registration)> {
    let paths = existing_folders().flat_map(|folder| storage::list(&folder).unwrap_or_default());
    let all = paths.filter_map(|path| read(&path));
    all.filter_map(|it| Some((it.files.iter().find(|file| is_replaced(file))?.clone(), it)))
        .collect()
}
