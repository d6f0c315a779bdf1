//! Local files as a store.

use std::collections::HashMap;
use std::fs::{File, Metadata, OpenOptions};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::process::{Resource, getrlimit, setrlimit};

use super::paths::{self, absolute, folder_of};
use super::store::{Blob, BlobRef, FileKind, Location, Status, Store};
use super::version::Version;
use crate::error::{Context, Error, Kind, Result};
use crate::text::shown;

/// The cost of a `pread` from the page cache, as the number of bytes that take as long to copy.
pub(crate) const FILE_REQUEST: u64 = 8 << 10;

pub(crate) fn at(path: impl Into<PathBuf>) -> Location {
    Location { store: Arc::new(LocalStore), path: path.into() }
}

/// Wraps an open file as a blob whose location is `path`.
pub(crate) fn adopt(handle: File, path: &Path) -> Result<BlobRef> {
    let status = regular_status(&handle, path)?;
    Ok(HeldFile::blob(handle, &status, at(absolute(path).unwrap_or_else(|_| path.to_owned()))))
}

/// A blob that opens `path` only when read, and fails unless the file then has this `version`.
pub(crate) fn expect(path: PathBuf, version: Version) -> BlobRef {
    Arc::new(ReopenedFile { location: at(path), version, identity: None })
}

struct LocalStore;

impl Store for LocalStore {
    fn open(&self, at: &Location) -> Result<BlobRef> {
        adopt(open_to_read(&at.path)?, &at.path)
    }

    // Resolving a folder takes a system call for each one above it, so each is resolved only once.
    fn open_all(&self, all: &[Location]) -> Result<Vec<BlobRef>> {
        let mut folders = HashMap::new();
        let mut blobs = Vec::with_capacity(all.len());
        for at in all {
            let handle = open_to_read(&at.path)?;
            let status = regular_status(&handle, &at.path)?;
            let folder = folders
                .entry(folder_of(&at.path))
                .or_insert_with_key(|folder| folder.canonicalize().unwrap_or(folder.into()));
            let location = at.at(folder.join(at.path.file_name().unwrap_or_default()));
            blobs.push(HeldFile::blob(handle, &status, location));
        }
        Ok(blobs)
    }

    fn open_without_holding(&self, at: &Location) -> Result<BlobRef> {
        let status = regular_status(&open_to_read(&at.path)?, &at.path)?;
        let location = if at.path.is_absolute() { at.clone() } else { at.at(absolute(&at.path)?) };
        let identity = Some((status.ino(), change_time(&status)));
        Ok(Arc::new(ReopenedFile { location, version: Version::from(&status), identity }))
    }

    fn list(&self, folder: &Path) -> Result<Vec<PathBuf>> {
        paths::list(folder)
    }

    fn status(&self, path: &Path) -> Result<Status> {
        let status = path.metadata().context("inspect", path)?;
        let kind = match status.file_type() {
            kind if kind.is_file() => FileKind::File,
            kind if kind.is_dir() => FileKind::Folder,
            _ => FileKind::Other,
        };
        let place = Some((status.dev(), status.ino()));
        Ok(Status { kind, version: Version::from(&status), place })
    }

    fn resolve(&self, path: &Path) -> Result<PathBuf> {
        path.canonicalize().context("find", path)
    }

    fn is_local(&self) -> bool {
        true
    }
}

/// A file held open, so that it outlives being renamed over or deleted.
#[derive(Debug)]
struct HeldFile {
    location: Location,
    handle: File,
    version: Version,
    inode: u64,
}

impl HeldFile {
    fn blob(handle: File, status: &Metadata, location: Location) -> BlobRef {
        Arc::new(Self { location, handle, version: status.into(), inode: status.ino() })
    }
}

impl Blob for HeldFile {
    fn location(&self) -> &Location {
        &self.location
    }

    fn version(&self) -> &Version {
        &self.version
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        read_checked(self, &self.handle, offset, buffer)
    }

    fn check_unchanged(&self) -> Result<()> {
        check_version(self, &self.handle).map(drop)
    }

    fn request_cost(&self) -> u64 {
        FILE_REQUEST
    }

    #[cfg(target_os = "linux")]
    fn expect_reads_in_order(&self) {
        let _ = rustix::fs::fadvise(&self.handle, 0, None, rustix::fs::Advice::Sequential);
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.handle.as_fd())
    }

    fn inode(&self) -> Option<u64> {
        Some(self.inode)
    }
}

/// A file that is opened again for each read.
#[derive(Debug)]
struct ReopenedFile {
    location: Location,
    version: Version,
    /// Its inode number and [`change_time`], if they are known.
    identity: Option<(u64, (i64, i64))>,
}

impl ReopenedFile {
    fn reopen(&self) -> Result<File> {
        let handle = open_to_read(&self.location.path)?;
        let status = check_version(self, &handle)?;
        let is_same = self.identity.is_none_or(|(inode, changed)| {
            status.ino() == inode || (change_time(&status) == changed && renumbers_inodes(&handle))
        });
        if is_same { Ok(handle) } else { Err(changed(&self.location.path, "replaced")) }
    }
}

impl Blob for ReopenedFile {
    fn location(&self) -> &Location {
        &self.location
    }

    fn version(&self) -> &Version {
        &self.version
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        read_checked(self, &self.reopen()?, offset, buffer)
    }

    fn check_unchanged(&self) -> Result<()> {
        self.reopen().map(drop)
    }

    fn request_cost(&self) -> u64 {
        FILE_REQUEST
    }
}

/// Reads with `pread`, then checks that the file is unchanged. (mmap would give zeros or SIGBUS
/// after a truncation.) A writer updates the mtime before it changes a byte, so checking afterwards
/// validates the read. Only a store to an already writable page of a shared mapping goes unnoticed.
fn read_checked(blob: &dyn Blob, handle: &File, offset: u64, buffer: &mut [u8]) -> Result<()> {
    let read = handle.read_exact_at(buffer, offset);
    check_version(blob, handle)?;
    read.context("read", &blob.location().path)
}

fn check_version(blob: &dyn Blob, handle: &File) -> Result<Metadata> {
    let path = &blob.location().path;
    let then = blob.version();
    let status = handle.metadata().context("inspect", path)?;
    match Version::from(&status) {
        now if now == *then => Ok(status),
        now => Err(changed(path, if now.size < then.size { "truncated" } else { "changed" })),
    }
}

/// The time of a file's last change of any kind, which `cp -p` and `touch` cannot carry over.
fn change_time(status: &Metadata) -> (i64, i64) {
    (status.ctime(), status.ctime_nsec())
}

/// The type that `statfs` gives a FUSE file system.
pub(super) const FUSE: i128 = 0x6573_5546;

/// Whether a file's file system may give it a new inode number once the kernel has forgotten it.
fn renumbers_inodes(handle: &File) -> bool {
    const NFS: i128 = 0x6969;
    const CIFS: i128 = 0xFF53_4D42;
    const SMB2: i128 = 0xFE53_4D42;
    const PLAN_9: i128 = 0x0102_1997;
    const FAT: i128 = 0x4D44;
    const EXFAT: i128 = 0x2011_BAB0;
    rustix::fs::fstatfs(handle).is_ok_and(|system| {
        [FUSE, NFS, CIFS, SMB2, PLAN_9, FAT, EXFAT].contains(&system.f_type.into())
    })
}

fn changed(path: &Path, how: &str) -> Error {
    Error::new(Kind::Os(libc::EIO), format!("{} was {how} after it was opened", shown(path)))
        .with_hint("once its writer has finished, mount or open it again")
}

fn regular_status(handle: &File, path: &Path) -> Result<Metadata> {
    let status = handle.metadata().context("inspect", path)?;
    if !status.is_file() {
        return Err(Error::invalid(format!("{} is not a regular file", shown(path)))
            .with_hint("tensors are read at random, so a pipe or device must be saved first"));
    }
    Ok(status)
}

fn open_to_read(path: &Path) -> Result<File> {
    // Without O_NONBLOCK, opening a FIFO would wait for a writer.
    match open_to_keep(File::options().read(true).custom_flags(libc::O_NONBLOCK), path) {
        // Another process has a lease on it, and has just been told to give that up.
        Err(cause) if cause.kind() == io::ErrorKind::WouldBlock && path.is_file() => {
            open_to_keep(File::options().read(true), path)
        }
        opened => opened,
    }
    .context("open", path)
}

/// Opens a file that will be kept open. Shards can outnumber the usual soft limit on open files,
/// so it is raised once they come near it, while other code still has room.
pub(crate) fn open_to_keep(options: &OpenOptions, path: &Path) -> io::Result<File> {
    let mut limit = getrlimit(Resource::Nofile);
    let soft = limit.current.unwrap_or(u64::MAX);
    let opened = options.open(path);
    let is_near = match &opened {
        Ok(file) => file.as_raw_fd() as u64 > soft / 2,
        Err(cause) => cause.raw_os_error() == Some(libc::EMFILE),
    };
    // macOS reports no hard limit, but rejects an unlimited soft limit.
    limit.current = limit.maximum.or(Some(soft.saturating_mul(4)));
    if is_near && setrlimit(Resource::Nofile, limit).is_ok() {
        return opened.or_else(|_| options.open(path));
    }
    opened
}

#[cfg(test)]
mod tests {
    use std::time::SystemTime;

    use super::*;

    #[test]
    fn an_open_file_may_get_a_new_inode_number() {
        let [then, now] = [(); 2].map(|()| tempfile::tempfile().unwrap());
        for file in [&then, &now] {
            file.set_modified(SystemTime::UNIX_EPOCH).unwrap();
        }
        let blob = HeldFile::blob(now.try_clone().unwrap(), &then.metadata().unwrap(), at("m"));
        blob.check_unchanged().unwrap();
        now.set_modified(SystemTime::now()).unwrap();
        blob.check_unchanged().unwrap_err();
    }
}
