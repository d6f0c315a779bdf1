//! The file system calls by which a spool or an output is changed, behind the trait [`Disk`].
//!
//! Tests put a simulated disk here, which loses whatever was not synced.

pub(crate) mod copy;
pub(crate) mod fingerprints;
pub(crate) mod headroom;
pub(crate) mod modes;
pub(crate) mod room;
mod tiles_ahead;

use std::fs::{DirBuilder, File, OpenOptions, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::Path;

use rustix::fs::{CWD, RenameFlags};

use crate::error::{Context, Result};
use crate::storage::local::open_to_keep;
use crate::tensor::content::Extent;

pub(crate) trait Disk: Send + Sync {
    fn open(&self, path: &Path, options: &OpenOptions) -> io::Result<File>;
    fn write(&self, file: &File, offset: u64, bytes: &[u8]) -> io::Result<()>;
    fn set_length(&self, file: &File, length: u64) -> io::Result<()>;
    /// Has the kernel copy some of `from`, sharing its blocks if it can, and says how much.
    fn copy(&self, from: &Extent, to: &File, offset: u64) -> io::Result<u64>;
    /// Makes a file's bytes and length durable.
    fn sync_data(&self, file: &File) -> io::Result<()>;
    /// Makes a file's data, times and mode durable, or a folder's entries.
    fn sync_all(&self, file: &File) -> io::Result<()>;
    fn create_folder(&self, path: &Path, mode: u32) -> io::Result<()>;
    fn rename(&self, from: &Path, to: &Path) -> io::Result<()>;
    fn rename_with(&self, from: &Path, to: &Path, flags: RenameFlags) -> io::Result<()>;
    /// Makes a hard link. Not every file system can.
    fn link(&self, from: &Path, to: &Path) -> io::Result<()>;
    /// Removes a file, or a folder with all that is in it.
    fn remove(&self, path: &Path) -> io::Result<()>;
    /// An id for the page cache that holds unsynced writes under `folder`. While it stays the same,
    /// none of them was lost. It is empty where that cannot be known.
    fn page_cache_id(&self, folder: &Path) -> String;
}

impl dyn Disk + '_ {
    pub fn create_new(&self, path: &Path) -> io::Result<File> {
        self.open(path, File::options().write(true).create_new(true))
    }

    pub fn sync_folder(&self, path: &Path) -> Result<()> {
        match File::open(path).and_then(|folder| self.sync_all(&folder)) {
            // Some network file systems have no such call.
            Err(cause) if cause.raw_os_error() == Some(libc::EINVAL) => Ok(()),
            result => result.context("sync", path),
        }
    }

    pub fn remove_if_there(&self, path: &Path) -> Result<()> {
        match self.remove(path) {
            Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(()),
            result => result.context("remove", path),
        }
    }
}

/// The machine's own file systems.
pub(crate) struct RealDisk;

impl Disk for RealDisk {
    fn open(&self, path: &Path, options: &OpenOptions) -> io::Result<File> {
        open_to_keep(options, path)
    }

    fn write(&self, file: &File, offset: u64, bytes: &[u8]) -> io::Result<()> {
        headroom::write_at(file, offset, bytes)
    }

    fn set_length(&self, file: &File, length: u64) -> io::Result<()> {
        file.set_len(length)
    }

    #[cfg(target_os = "linux")]
    fn copy(&self, from: &Extent, to: &File, mut offset: u64) -> io::Result<u64> {
        let source = from.blob.descriptor().ok_or(ErrorKind::Unsupported)?;
        let mut start = from.offset;
        let length = from.length as usize;
        let copied =
            rustix::fs::copy_file_range(source, Some(&mut start), to, Some(&mut offset), length);
        Ok(copied? as u64)
    }

    #[cfg(not(target_os = "linux"))]
    fn copy(&self, _: &Extent, _: &File, _: u64) -> io::Result<u64> {
        Err(ErrorKind::Unsupported.into())
    }

    fn sync_data(&self, file: &File) -> io::Result<()> {
        file.sync_data().or_else(|cause| plain_fsync(file, cause))
    }

    fn sync_all(&self, file: &File) -> io::Result<()> {
        file.sync_all().or_else(|cause| plain_fsync(file, cause))
    }

    fn create_folder(&self, path: &Path, mode: u32) -> io::Result<()> {
        DirBuilder::new().mode(mode).create(path)
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        std::fs::rename(from, to)
    }

    fn rename_with(&self, from: &Path, to: &Path, flags: RenameFlags) -> io::Result<()> {
        Ok(rustix::fs::renameat_with(CWD, from, CWD, to, flags)?)
    }

    fn link(&self, from: &Path, to: &Path) -> io::Result<()> {
        std::fs::hard_link(from, to)
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        if !path.symlink_metadata()?.is_dir() {
            return std::fs::remove_file(path);
        }
        make_folders_writable(path)?;
        std::fs::remove_dir_all(path)
    }

    // A reboot empties the cache, and so does a disk that drops out and is mounted again.
    #[cfg(target_os = "linux")]
    fn page_cache_id(&self, folder: &Path) -> String {
        use rustix::fs::{AtFlags, StatxFlags};
        // Unique mount ids need Linux 6.8. The older kind is reused by the next mount.
        let unique = StatxFlags::from_bits_retain(libc::STATX_MNT_ID_UNIQUE);
        let mount = rustix::fs::statx(CWD, folder, AtFlags::empty(), unique);
        match (std::fs::read_to_string("/proc/sys/kernel/random/boot_id"), mount) {
            (Ok(boot), Ok(mount)) if mount.stx_mask & unique.bits() != 0 => {
                format!("{}/{}", boot.trim(), mount.stx_mnt_id)
            }
            _ => String::new(),
        }
    }

    #[cfg(not(target_os = "linux"))]
    fn page_cache_id(&self, _: &Path) -> String {
        String::new()
    }
}

/// Retries with a plain `fsync` if the sync was unsupported: on macOS the standard library uses
/// `F_FULLFSYNC`, which network file systems lack. Any other failure is returned, since a second
/// sync can succeed though the data is gone.
fn plain_fsync(file: &File, cause: io::Error) -> io::Result<()> {
    match cause.raw_os_error() {
        Some(libc::ENOTSUP | libc::ENOTTY | libc::EINVAL) => Ok(rustix::fs::fsync(file)?),
        _ => Err(cause),
    }
}

/// Makes a tree's folders writable, so that it can be removed. A new output takes the mode of the
/// old one, which may be read-only.
fn make_folders_writable(folder: &Path) -> io::Result<()> {
    if folder.metadata()?.permissions().mode() & 0o700 != 0o700 {
        std::fs::set_permissions(folder, Permissions::from_mode(0o700))?;
    }
    for entry in folder.read_dir()? {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            make_folders_writable(&entry.path())?;
        }
    }
    Ok(())
}
