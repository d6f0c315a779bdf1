//! Local files: the only code that knows where a source's bytes are kept.

pub(crate) mod mount_table;

use std::collections::HashMap;
use std::fs::{File, Metadata, OpenOptions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use rustix::process::{Resource, getrlimit, setrlimit};
use serde::{Deserialize, Serialize};

use crate::error::{Context, Error, Kind, Result, shown};
use crate::tensor::content::{Content, ContentRef, Extent};

/// Tells whether a path is still the same file, unchanged.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Identity {
    pub size: u64,
    /// Whole seconds, which any JSON reader keeps exact; `mtime_nsec` has the rest.
    pub mtime: i64,
    pub mtime_nsec: i64,
    pub inode: u64,
}

impl Identity {
    /// Fails if the file has been written to. Its inode number has no say in that.
    fn check_unchanged(self, now: Self, path: &Path) -> Result<()> {
        if now == (Self { inode: now.inode, ..self }) {
            return Ok(());
        }
        Err(changed(path, if now.size < self.size { "truncated" } else { "changed" }))
    }
}

impl From<&Metadata> for Identity {
    fn from(status: &Metadata) -> Self {
        Self {
            size: status.size(),
            mtime: status.mtime(),
            mtime_nsec: status.mtime_nsec(),
            inode: status.ino(),
        }
    }
}

/// A file held open, so that it outlives being renamed over or deleted.
#[derive(Debug)]
pub(crate) struct StoredFile {
    /// Absolute. Its last part is not resolved: in a Hugging Face cache it names the symlink.
    pub path: PathBuf,
    pub handle: File,
    /// As it was when opened.
    pub status: Metadata,
}

impl StoredFile {
    pub fn open(path: &Path) -> Result<Arc<Self>> {
        Self::adopt(open_to_read(path)?, path)
    }

    pub fn adopt(handle: File, path: &Path) -> Result<Arc<Self>> {
        let status = regular_status(&handle, path)?;
        let path = absolute(path).unwrap_or_else(|_| path.to_owned());
        Ok(Arc::new(Self { path, handle, status }))
    }

    pub fn identity(&self) -> Identity {
        Identity::from(&self.status)
    }

    pub fn modified(&self) -> SystemTime {
        self.status.modified().unwrap_or(SystemTime::UNIX_EPOCH)
    }

    /// Fails if the file has been written to since it was opened.
    pub fn check_unchanged(&self) -> Result<()> {
        let now = Identity::from(&self.handle.metadata().context("inspect", &self.path)?);
        self.identity().check_unchanged(now, &self.path)
    }

    pub fn content(self: &Arc<Self>) -> ContentRef {
        Arc::new(Whole(self.clone()))
    }
}

/// Opens many files. Resolving a folder takes a system call for each one above it, so this
/// resolves each only once.
#[derive(Default)]
pub(crate) struct Opener(HashMap<PathBuf, PathBuf>);

impl Opener {
    pub fn open(&mut self, path: &Path) -> Result<Arc<StoredFile>> {
        let handle = open_to_read(path)?;
        let status = regular_status(&handle, path)?;
        let folder = (self.0.entry(folder_of(path).to_owned()))
            .or_insert_with_key(|folder| folder.canonicalize().unwrap_or_else(|_| folder.clone()));
        let path = folder.join(path.file_name().unwrap_or_default());
        Ok(Arc::new(StoredFile { path, handle, status }))
    }
}

struct Whole(Arc<StoredFile>);

impl Content for Whole {
    fn len(&self) -> u64 {
        self.0.status.size()
    }

    // Not mmap, which gives zeros or SIGBUS once a file is truncated. A writer moves the mtime
    // before it changes a byte, so checking after the read vouches for what was read. Only a store
    // to a page that is already writable in a shared mapping leaves no trace.
    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        let read = self.0.handle.read_exact_at(buffer, offset);
        self.0.check_unchanged()?;
        read.context("read", &self.0.path)
    }

    fn extent(&self, offset: u64) -> Option<Extent> {
        Some(Extent { file: self.0.clone(), offset, length: self.len() - offset })
    }
}

/// A file that is opened for each read, where there can be more of them than descriptors.
pub(crate) struct LazyFile {
    path: PathBuf,
    identity: Identity,
    /// Its [`change_time`]. `None` if neither that nor its inode number is known.
    changed: Option<(i64, i64)>,
}

impl LazyFile {
    pub fn content(path: &Path) -> Result<ContentRef> {
        let status = regular_status(&open_to_read(path)?, path)?;
        let path = if path.is_absolute() { path.to_owned() } else { absolute(path)? };
        Ok(Arc::new(Self {
            path,
            identity: Identity::from(&status),
            changed: Some(change_time(&status)),
        }))
    }

    /// A file of a mount, not looked at until it is read. All files of a tree have the time of
    /// `sibling`, so another checkpoint mounted on the same folder is noticed.
    pub fn in_mount(path: PathBuf, size: u64, sibling: Identity) -> ContentRef {
        Arc::new(Self { path, identity: Identity { size, ..sibling }, changed: None })
    }

    /// Whether `file`, which has the same size and modification time, is this one.
    fn is(&self, file: &StoredFile) -> bool {
        self.changed.is_none_or(|changed| {
            file.status.ino() == self.identity.inode
                || (change_time(&file.status) == changed && renumbers_inodes(&file.handle))
        })
    }
}

impl Content for LazyFile {
    fn len(&self) -> u64 {
        self.identity.size
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        let handle = open_to_read(&self.path)?;
        let status = handle.metadata().context("inspect", &self.path)?;
        let file = Arc::new(StoredFile { path: self.path.clone(), handle, status });
        self.identity.check_unchanged(file.identity(), &self.path)?;
        if !self.is(&file) {
            return Err(changed(&self.path, "replaced"));
        }
        Whole(file).read_at(offset, buffer)
    }
}

/// The time of a file's last change of any kind, which `cp -p` and `touch` cannot carry over.
fn change_time(status: &Metadata) -> (i64, i64) {
    (status.ctime(), status.ctime_nsec())
}

/// Whether a file's file system may give it a new inode number once the kernel has forgotten it.
fn renumbers_inodes(handle: &File) -> bool {
    const FUSE: i128 = 0x6573_5546;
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
    // macOS reports no maximum, and refuses to be given none.
    limit.current = limit.maximum.or(Some(soft.saturating_mul(4)));
    if is_near && setrlimit(Resource::Nofile, limit).is_ok() {
        return opened.or_else(|_| options.open(path));
    }
    opened
}

/// `path` with its folder resolved. The last part need not exist, and is not followed.
pub(crate) fn absolute(path: &Path) -> Result<PathBuf> {
    let Some(name) = path.file_name() else {
        return path.canonicalize().context("find", path);
    };
    let folder = folder_of(path);
    Ok(folder.canonicalize().context("find the folder", folder)?.join(name))
}

/// An absolute path, then each path that its symlinks lead to.
pub(crate) fn hops(path: &Path) -> impl Iterator<Item = PathBuf> {
    let follow = |path: &PathBuf| absolute(&folder_of(path).join(path.read_link().ok()?)).ok();
    std::iter::successors(Some(path.to_owned()), follow).take(40)
}

pub(crate) fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// The paths in a folder, sorted.
pub(crate) fn list(folder: &Path) -> Result<Vec<PathBuf>> {
    let entries = folder.read_dir().context("list", folder)?;
    let paths: io::Result<Vec<_>> = entries.map(|entry| Ok(entry?.path())).collect();
    let mut paths = paths.context("list", folder)?;
    paths.sort();
    Ok(paths)
}

/// The last part of a path, as text.
pub(crate) fn name_of(path: &Path) -> std::borrow::Cow<'_, str> {
    path.file_name().unwrap_or_default().to_string_lossy()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_open_file_may_get_a_new_inode_number() {
        let [then, now] = [(); 2].map(|()| tempfile::tempfile().unwrap());
        for file in [&then, &now] {
            file.set_modified(SystemTime::UNIX_EPOCH).unwrap();
        }
        let file = StoredFile { path: "m".into(), handle: now, status: then.metadata().unwrap() };
        file.check_unchanged().unwrap();
        file.handle.set_modified(SystemTime::now()).unwrap();
        file.check_unchanged().unwrap_err();
    }
}
