//! The folder in which an output is prepared: its lock, its journal, and what a crash leaves in it.
//!
//! docs/stored-formats.md has its format.

pub(crate) mod conversion_record;
pub(crate) mod head;
pub(crate) mod journal;
pub(crate) mod leftover;
pub(crate) mod record;
pub(crate) mod recovery;
pub(crate) mod registry;
pub(crate) mod unsaved;

use std::fs::{File, TryLockError};
use std::io::ErrorKind;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::disk::Disk;
use super::outcome::Outcome;
use super::target::Target;
use crate::error::{Context, Error, Failure, Kind, Result};
use crate::format::names;
use crate::storage::{self, folder_of};
use crate::text::shown;

pub(crate) const JOURNAL: &str = "journal";
pub(crate) const OUTPUT: &str = "output";
pub(crate) const NEXT_JOURNAL: &str = "journal.next";

/// What the daemon is doing, kept in the lock file for whoever waits on it.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Report {
    Mounted,
    Committing { done: u64, total: u64 },
    Ended(Result<Outcome, Failure>),
}

pub(crate) struct Spool {
    pub path: PathBuf,
    lock: File,
    disk: Arc<dyn Disk>,
}

/// The spool's path for a folder that is changed in place. It is inside because the folder may be a
/// mount point, and in a Hugging Face cache anything beside it is taken for a snapshot.
fn path_inside(out: &Path) -> PathBuf {
    out.join(".safetfs.spool")
}

fn path_beside(out: &Path) -> PathBuf {
    let name = storage::name_of(out);
    let name = if name.len() > 200 { names::digest(name.as_bytes()).into() } else { name };
    out.with_file_name(format!(".{name}.spool"))
}

/// Where the spool of `out` can be.
pub(crate) fn places(out: &Path) -> [PathBuf; 2] {
    [path_inside(out), path_beside(out)]
}

/// The spools that lie in `folder` beside their outputs, each with that output.
pub(crate) fn all_in(folder: &Path) -> Vec<(PathBuf, PathBuf)> {
    let with_output = |entry: std::fs::DirEntry| {
        let name = entry.file_name().into_string().ok()?;
        let out = folder.join(name.strip_prefix('.')?.strip_suffix(".spool")?);
        (entry.path() != path_inside(folder)).then(|| (entry.path(), out))
    };
    folder.read_dir().into_iter().flatten().flatten().filter_map(with_output).collect()
}

fn is_at(file: &File, path: &Path) -> bool {
    matches!((file.metadata(), path.metadata()), (Ok(held), Ok(named)) if held.ino() == named.ino())
}

pub(crate) fn busy(out: &Path) -> Error {
    let out = shown(out);
    Error::new(Kind::Os(libc::EBUSY), format!("another safetfs is staging {out}")).with_hint(
        format!("`safetfs status` shows its mount; if it is committing, `safetfs wait {out}`"),
    )
}

impl Spool {
    /// Creates the spool of `target` if there is none, and locks it.
    pub(crate) fn lock(target: &Target, is_inside: bool) -> Result<Self> {
        let out = &target.path;
        let disk = target.disk.clone();
        let inside = path_inside(out);
        let beside = path_beside(out);
        let (path, other) = if is_inside { (inside, beside) } else { (beside, inside) };
        if Watcher::at(&other).is_ok_and(|other| other.is_some_and(|other| !other.has_ended())) {
            return Err(busy(out));
        }
        let lock_path = path.join("lock");
        // A waiter holds the lock for an instant, and an ending daemon removes the file.
        for _ in 0..25 {
            match disk.create_folder(&path, 0o700) {
                Err(cause) if cause.kind() == ErrorKind::AlreadyExists => {}
                result => result.context("create", &path)?,
            }
            if path.is_symlink() {
                return Err(Error::invalid(format!(
                    "the working folder {} is a symlink",
                    shown(&path)
                ))
                .with_hint("remove it, or put the folder itself there"));
            }
            let lock =
                match File::options().write(true).create(true).truncate(false).open(&lock_path) {
                    Err(cause) if cause.kind() == ErrorKind::NotFound => continue,
                    result => result.context("open", &lock_path)?,
                };
            match lock.try_lock() {
                Ok(()) if is_at(&lock, &lock_path) => return Ok(Self { path, lock, disk }),
                Err(TryLockError::Error(cause)) => {
                    return Err(Error::io("lock", &lock_path, &cause));
                }
                _ => std::thread::sleep(Duration::from_millis(20)),
            }
        }
        Err(busy(out))
    }

    /// As [`Spool::lock`], without creating one.
    pub(crate) fn lock_if_there(target: &Target, is_inside: bool) -> Result<Option<Self>> {
        let path = if is_inside { path_inside(&target.path) } else { path_beside(&target.path) };
        path.exists().then(|| Self::lock(target, is_inside)).transpose()
    }

    /// Locks the spool inside `target`, if a commit to that folder may have been cut short.
    pub(crate) fn lock_if_interrupted(target: &Target) -> Result<Option<Self>> {
        let is_interrupted = path_inside(&target.path).join(NEXT_JOURNAL).exists();
        is_interrupted.then(|| Self::lock(target, true)).transpose()
    }

    pub(crate) fn journal(&self) -> PathBuf {
        self.path.join(JOURNAL)
    }

    /// The path of `journal.next`, which takes effect the moment that a commit replaces OUT.
    pub(crate) fn next_journal(&self) -> PathBuf {
        self.path.join(NEXT_JOURNAL)
    }

    /// Where a commit builds the new OUT.
    pub(crate) fn output(&self) -> PathBuf {
        self.path.join(OUTPUT)
    }

    pub(crate) fn data_folder(&self) -> PathBuf {
        self.path.join("data")
    }

    pub(crate) fn data(&self, number: u64) -> PathBuf {
        self.data_folder().join(number.to_string())
    }

    pub(crate) fn open_data(&self, number: u64) -> Result<File> {
        let mut options = File::options();
        options.read(true).write(true).create(true);
        self.disk.open(&self.data(number), &options).context("open", &self.data(number))
    }

    /// The numbers of the data files. NFS adds files of its own, which are left alone.
    pub(crate) fn list_data(&self) -> Result<Vec<u64>> {
        let paths = storage::list(&self.data_folder())?;
        Ok(paths.iter().filter_map(|path| storage::name_of(path).parse().ok()).collect())
    }

    /// Where the staged data is linked under its names, when its source is gone.
    pub(crate) fn links(&self) -> PathBuf {
        self.path.join("files")
    }

    /// Writes a status report into the lock file for waiters. It is advisory, so errors are
    /// ignored.
    pub fn report(&self, report: &Report) {
        let mut line = serde_json::to_vec(report).unwrap_or_default();
        line.push(b'\n');
        // The padding reserves space now, so that a full disk can be reported later.
        line.resize(line.len().max(4096), b' ');
        let _ = self.lock.write_all_at(&line, 0);
        // Unlock now, since closing a stalled source could delay the process's exit.
        if matches!(report, Report::Ended(_)) {
            let _ = self.lock.unlock();
        }
    }

    /// Removes all but the lock. The journals go first, so that a crash leaves no journal without
    /// its data.
    pub(crate) fn clear(&self) -> Result<()> {
        self.disk.remove_if_there(&self.journal())?;
        self.disk.remove_if_there(&self.next_journal())?;
        self.disk.sync_folder(&self.path)?;
        let rest = storage::list(&self.path)?;
        let mut rest = rest.iter().filter(|path| !path.ends_with("lock"));
        rest.try_for_each(|path| self.disk.remove_if_there(path))
    }

    pub(crate) fn remove(&self) -> Result<()> {
        self.clear()?;
        // Waiters hold the lock file open, and NFS keeps a removed file in its folder until it is
        // closed. So it leaves the spool first.
        let (lock, aside) = (self.path.join("lock"), self.path.with_added_extension("lock"));
        std::fs::rename(&lock, &aside).context("remove", &lock)?;
        // These fail if the next daemon has already moved in.
        let _ = std::fs::remove_file(&aside);
        let _ = std::fs::remove_dir(&self.path);
        self.disk.sync_folder(folder_of(&self.path))
    }
}

/// Follows the daemon that stages an OUT. The lock file stays readable after its spool is gone.
pub(crate) struct Watcher(File);

impl Watcher {
    /// Watches the spool of `out`, preferring one that is in use. `None` if there is none.
    pub fn of(out: &Path) -> Result<Option<Self>> {
        let out = storage::absolute(out)?;
        let inside = if out.is_dir() { Self::at(&path_inside(&out))? } else { None };
        match inside {
            Some(inside) if !inside.has_ended() => Ok(Some(inside)),
            inside => match Self::at(&path_beside(&out))? {
                Some(beside) if !beside.has_ended() => Ok(Some(beside)),
                beside => Ok(inside.or(beside)),
            },
        }
    }

    pub(crate) fn at(spool: &Path) -> Result<Option<Self>> {
        let path = spool.join("lock");
        match File::open(&path) {
            Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(None),
            result => result.map(|file| Some(Self(file))).context("open", &path),
        }
    }

    pub fn has_ended(&self) -> bool {
        let is_held = matches!(self.0.try_lock_shared(), Err(TryLockError::WouldBlock));
        let _ = self.0.unlock();
        !is_held
    }

    /// The daemon's latest report. `None` if it was read while half written.
    pub fn report(&self) -> Option<Report> {
        let mut bytes = vec![0; self.0.metadata().ok()?.len() as usize];
        self.0.read_exact_at(&mut bytes, 0).ok()?;
        serde_json::from_slice(bytes.split(|&byte| byte == b'\n').next()?).ok()
    }
}
