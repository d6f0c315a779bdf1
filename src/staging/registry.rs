//! This user's list of the spools whose source is not their output.
//!
//! Such a spool lies beside its output, so nothing near the source shows that changes are staged
//! over it. The list only says where to look: the spool itself says whether it still counts.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use indexmap::IndexSet;
use serde::{Deserialize, Serialize};

use super::journal::{LeftJournal, Record};
use super::resume::is_all_committed;
use super::spool::{JOURNAL, Watcher};
use crate::checkpoint::Checkpoint;
use crate::error::{Context, Result};
use crate::format::names;
use crate::storage::{self, Found, state_folder};

const VERSION: u32 = 1;

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Registration {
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
        if !matches!(Found::at(file)?, Found::File(now) if left.head.sources.contains(&now)) {
            return Ok(false);
        }
        let is_mounted = Watcher::at(&self.spool)?.is_some_and(|it| !it.has_ended());
        let has_changes = left.records.iter().any(Record::is_change);
        Ok(is_mounted || (has_changes && !is_all_committed(&left, &self.output)?))
    }
}

fn folder() -> Option<PathBuf> {
    Some(state_folder()?.join("spools"))
}

fn file_of(spool: &Path) -> Option<PathBuf> {
    Some(folder()?.join(names::digest(spool.as_os_str().as_bytes())))
}

/// Notes that `spool` holds changes to the files of `source`.
pub(super) fn add(spool: &Path, output: &Path, source: &Checkpoint) -> Result<()> {
    let local = source.files_used().filter_map(|file| file.location().local_path());
    let files: IndexSet<_> = local.flat_map(storage::hops).collect();
    let (Some(folder), Some(path), false) = (folder(), file_of(spool), files.is_empty()) else {
        return Ok(());
    };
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

/// One that is left behind does no harm.
pub(super) fn remove(spool: &Path) {
    let _ = file_of(spool).map(std::fs::remove_file);
}

/// The spools that were listed as reading a file that `is_replaced`, each with one such file.
pub(super) fn reading(is_replaced: impl Fn(&Path) -> bool) -> Vec<(PathBuf, Registration)> {
    let paths = folder().and_then(|folder| storage::list(&folder).ok()).unwrap_or_default();
    let read = |path| serde_json::from_slice::<Registration>(&std::fs::read(path).ok()?).ok();
    let all = paths.into_iter().filter_map(read);
    all.filter_map(|it| Some((it.files.iter().find(|file| is_replaced(file))?.clone(), it)))
        .collect()
}
