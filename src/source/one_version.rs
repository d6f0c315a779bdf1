//! Opening a checkpoint of several files so that all of them are of one version.
//!
//! The files are opened first. If no commit is marked after that, and each file is still at its
//! path, then the folder held exactly those files at a moment when nothing was changing it.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use indexmap::IndexSet;

use super::commit_marker::CommitMarker;
use crate::checkpoint::Checkpoint;
use crate::error::{Error, Kind, Result};
use crate::storage::{self, BlobRef, Location, folder_of};
use crate::text::shown;

const ATTEMPTS: usize = 10;
/// How long a reader waits for a running commit, whose steps are only renames and syncs.
const TIMEOUT: Duration = Duration::from_secs(10);
/// How many parent folders are searched for a marker. A component's is in its pipeline's folder.
const LEVELS: usize = 2;

/// Calls `open` on `sources`, and retries if a concurrent commit changed the files meanwhile.
pub(super) fn open(sources: &[&Path], open: impl Fn() -> Result<Checkpoint>) -> Result<Checkpoint> {
    let deadline = Instant::now() + TIMEOUT;
    let local = sources.iter().filter(|source| storage::scheme_of(source).is_none());
    let given: IndexSet<_> = local.map(|it| if it.is_dir() { it } else { folder_of(it) }).collect();
    let given: IndexSet<_> = given.iter().filter_map(|it| it.canonicalize().ok()).collect();
    let mut attempts = 0;
    loop {
        attempts += 1;
        let is_last = attempts == ATTEMPTS;
        let times = modification_times(&given);
        let opened = open();
        let mut folders = given.clone();
        folders.extend(opened.iter().flat_map(local_folders));
        let mut settled = Ok(());
        for folder in &folders {
            settled =
                settled.and_then(|()| check_no_commit(folder, opened.as_ref().ok(), deadline));
        }
        match settled.and_then(|()| opened?.checked_to_be_current()) {
            Ok(checkpoint) => return Ok(checkpoint),
            Err(error) if is_last || Instant::now() > deadline => return Err(error),
            Err(error) if error.kind == Kind::Os(libc::ESTALE) => {}
            // A commit that has just ended may be what made a shard seem to be missing.
            Err(_) if attempts == 1 && times != modification_times(&given) => {}
            Err(error) => return Err(error),
        }
    }
}

/// The model's folder, and each folder that holds one of its files or symlink targets. A commit can
/// change any one of them alone.
fn local_folders(checkpoint: &Checkpoint) -> IndexSet<PathBuf> {
    let folder = checkpoint.origin.folder.as_ref().and_then(Location::local_path);
    let files = checkpoint.own_files().filter_map(|file| file.location().local_path());
    let others = files.flat_map(storage::hops).map(|file| folder_of(&file).to_owned());
    folder.map(Path::to_owned).into_iter().chain(others).collect()
}

fn modification_times(folders: &IndexSet<PathBuf>) -> Vec<Option<SystemTime>> {
    folders.iter().map(|folder| folder.metadata().ok()?.modified().ok()).collect()
}

/// Fails if a commit has left `scope` half changed, and with `ESTALE` if one was running.
fn check_no_commit(scope: &Path, opened: Option<&Checkpoint>, deadline: Instant) -> Result<()> {
    for folder in scope.ancestors().take(1 + LEVELS) {
        let Some(marker) = CommitMarker::read(folder)? else { continue };
        let is_unrelated = opened.is_some_and(|it| {
            let mut files = it.own_files().flat_map(|file| storage::hops(&file.location().path));
            it.origin.folder.is_none() && !files.any(|file| marker.lists(folder, &file))
        });
        if is_unrelated {
            continue;
        }
        let is_mixed = marker.is_mixed(folder, scope);
        let was_running = CommitMarker::is_locked(folder);
        while CommitMarker::is_locked(folder) && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(5));
        }
        let name = shown(folder);
        if was_running || CommitMarker::read(folder)?.as_ref() != Some(&marker) {
            let message = format!("a commit is changing {name}");
            return Err(Error::new(Kind::Os(libc::ESTALE), message)
                .with_hint("open it again once that has ended"));
        }
        if is_mixed? {
            return Err(Error::invalid(format!(
                "a commit to {name} was interrupted, so it may hold files of two versions"
            ))
            .with_hint(format!(
                "`safetfs recover {name}` finishes the commit, as does the command that began it; \
                 with --abandon, it puts the old files back"
            )));
        }
    }
    Ok(())
}

impl Checkpoint {
    /// The checkpoint's weights files and shard indexes.
    pub(crate) fn own_files(&self) -> impl Iterator<Item = &BlobRef> {
        self.origin.files().iter().chain(self.origin.layout.indexes().map(|index| &index.blob))
    }

    /// Fails with `ESTALE` unless the path of each of its local files still leads to that file.
    pub(crate) fn check_current(&self) -> Result<()> {
        let is_replaced = |file: &&BlobRef| {
            let at: &Location = file.location();
            !at.is_remote() && !at.status().is_ok_and(|now| now.version == *file.version())
        };
        let Some(file) = self.own_files().find(is_replaced) else { return Ok(()) };
        Err(Error::replaced(file.location()))
    }

    /// Checks that no file of a multi-file checkpoint was replaced. A lone file is always
    /// consistent.
    fn checked_to_be_current(self) -> Result<Self> {
        if self.origin.folder.is_some() || self.origin.is_sharded() {
            self.check_current()?;
        }
        Ok(self)
    }
}
