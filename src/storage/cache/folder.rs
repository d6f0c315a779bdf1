//! The files of a cache.

use std::fs::{DirBuilder, File, Metadata};
use std::io::ErrorKind;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use rustix::process::geteuid;

use crate::error::{Context, Error, Result};
use crate::text::shown;

/// The version of the cache's layout and file formats. Each version has its own folder.
const VERSION: u32 = 1;
const RECORD: &str = "record";
/// The size counter. Like the lock file below, it holds no cached data and is never removed.
pub(super) const TALLY: &str = "tally";
pub(super) const LOCKS: &str = "locks";

/// One user's subfolder of the cache folder. The parent may hold unrelated files, so only this
/// subfolder is ever listed or emptied.
pub(crate) struct Folder {
    pub(super) path: PathBuf,
}

pub(super) struct Stored {
    pub path: PathBuf,
    pub bytes: u64,
    pub is_record: bool,
    pub used: SystemTime,
}

impl Folder {
    pub fn under(chosen: &Path) -> Self {
        Self { path: chosen.join(format!("v{VERSION}-{}", geteuid().as_raw())) }
    }

    pub(super) fn segment(&self, key: &str, number: u64) -> PathBuf {
        self.path.join(format!("{key}.{number}"))
    }

    pub(super) fn record(&self, key: &str) -> PathBuf {
        self.path.join(format!("{key}.{RECORD}"))
    }

    /// Creates the folder if it is missing. Call it before each burst of writing, since a cache may
    /// be deleted at any time.
    pub(super) fn prepare(&self) -> Result<()> {
        if !self.exists()? {
            let created = DirBuilder::new().recursive(true).mode(0o700).create(&self.path);
            created.context("create", &self.path)?;
        }
        self.exists().map(drop)
    }

    /// Whether the folder exists. Fails if the path is anything but a folder owned by this user,
    /// since in a shared location anyone could have created it.
    fn exists(&self) -> Result<bool> {
        match self.path.symlink_metadata() {
            Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(false),
            Err(cause) => Err(cause).context("inspect", &self.path),
            Ok(status) if status.is_dir() && is_ours(&status) => Ok(true),
            Ok(_) => Err(Error::invalid(format!("{} is not a folder of yours", shown(&self.path)))),
        }
    }

    /// Opens a file in the cache for reading and writing, creating it if it is missing.
    pub(super) fn create(&self, name: impl AsRef<Path>, appends: bool) -> Result<File> {
        let path = self.path.join(name);
        let mut options = File::options();
        options.read(true).write(true).append(appends).create(true).mode(0o600);
        options.open(&path).context("write", &path)
    }

    pub(super) fn contents(&self) -> Result<Vec<Stored>> {
        if !self.exists()? {
            return Ok(Vec::new());
        }
        let entries = self.path.read_dir().context("list", &self.path)?.flatten();
        let data = entries.filter(|entry| entry.file_name() != TALLY && entry.file_name() != LOCKS);
        // Another process may remove a file at any moment.
        let describe = |entry: std::fs::DirEntry| {
            let path = entry.path();
            let status = entry.metadata().ok()?;
            let is_record = path.extension().is_some_and(|extension| extension == RECORD);
            let bytes = status.blocks() * 512;
            let used = status.modified().ok()?;
            status.is_file().then_some(Stored { path, bytes, is_record, used })
        };
        Ok(data.filter_map(describe).collect())
    }

    /// The bytes of disk taken by the files whose keys are `wanted`.
    pub fn usage(&self, wanted: impl Fn(&str) -> bool) -> Result<u64> {
        let mut all = self.contents()?;
        all.retain(|each| each.path.file_stem().is_some_and(|key| wanted(&key.to_string_lossy())));
        Ok(all.iter().map(|each| each.bytes).sum())
    }

    /// Removes all cached data, and returns the number of bytes freed.
    pub fn clear(&self) -> Result<u64> {
        let mut removed = 0;
        for each in self.contents()? {
            remove(&each.path)?;
            removed += each.bytes;
        }
        if self.exists()? {
            self.create(TALLY, true)?.set_len(0).context("write", &self.path.join(TALLY))?;
        }
        Ok(removed)
    }
}

/// Opens a file to read it, unless it is someone else's.
pub(super) fn open_own(path: &Path) -> Option<(File, Metadata)> {
    let flags = libc::O_NOFOLLOW | libc::O_NONBLOCK;
    let file = File::options().read(true).custom_flags(flags).open(path).ok()?;
    let status = file.metadata().ok().filter(|status| status.is_file() && is_ours(status))?;
    Some((file, status))
}

/// Removes a file, and frees its blocks even if a fetch that has stalled still has it open.
pub(super) fn remove(path: &Path) -> Result<()> {
    let flags = libc::O_NOFOLLOW | libc::O_NONBLOCK;
    let file = File::options().write(true).custom_flags(flags).open(path);
    match std::fs::remove_file(path) {
        Err(cause) if cause.kind() == ErrorKind::NotFound => return Ok(()),
        removed => removed.context("remove", path)?,
    }
    // Do not truncate a file that has another hard link, such as one in a backup.
    if let Ok(file) = file
        && file.metadata().is_ok_and(|status| status.nlink() == 0)
    {
        let _ = file.set_len(0);
    }
    Ok(())
}

fn is_ours(status: &Metadata) -> bool {
    status.uid() == geteuid().as_raw()
}
