//! What every storage gives: blobs, and folders of them.

use std::borrow::Cow;
use std::fmt;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use super::paths::{folder_of, name_of};
use super::version::Version;
use crate::error::Result;
use crate::format::names;
use crate::text::shown;

pub(crate) type BlobRef = Arc<dyn Blob>;

/// One version of a file or an object.
pub(crate) trait Blob: fmt::Debug + Send + Sync {
    /// Absolute. Its last part is not resolved: in a Hugging Face cache it names the symlink.
    fn location(&self) -> &Location;

    /// As it was when opened.
    fn version(&self) -> &Version;

    /// Fills all of `buffer` with bytes of that version, or fails.
    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()>;

    /// Fails if that version can no longer be read.
    fn check_unchanged(&self) -> Result<()>;

    /// What one read costs besides its bytes, as the number of bytes that take as long.
    fn request_cost(&self) -> u64;

    /// Advice that it will be read mostly from start to end.
    fn expect_reads_in_order(&self) {}

    /// Whether its reads wait for a network, and so are worth announcing with [`Blob::expect`].
    fn is_fetched(&self) -> bool {
        false
    }

    /// Starts on a range that will soon be read, as one of `total` bytes that will. It never waits.
    fn expect(&self, _range: Range<u64>, _total: u64) -> Vec<Arc<dyn Arrival>> {
        Vec::new()
    }

    /// Whether the tag in its version tells it only from other versions at the same address.
    fn has_weak_tag(&self) -> bool {
        false
    }

    /// Where other programs can fetch it. That holds no secret.
    fn url(&self) -> Option<String> {
        None
    }

    /// What the cache calls its blocks.
    fn cache_key(&self) -> Option<&str> {
        None
    }

    /// How much the cache that keeps them can hold.
    fn cache_size(&self) -> u64 {
        0
    }

    /// For a local file that is held open, so that the kernel can map or copy it.
    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    /// The inode number of that file when it was opened.
    fn inode(&self) -> Option<u64> {
        None
    }
}

/// Bytes that are on their way. They are given up once nobody holds this.
pub(crate) trait Arrival: Send + Sync {
    /// Hurries them, and returns false if they are still on their way after `limit`. A failure is
    /// left for the read to report.
    fn wait(self: Arc<Self>, limit: Duration) -> bool;
}

impl dyn Blob {
    /// A version by which it can be recognised later, even after a move.
    pub fn lasting_version(&self) -> Result<Version> {
        const SAMPLES: usize = 16;
        let version = self.version();
        if version.sample.is_some() && !self.has_weak_tag() {
            // The tag says it all. A repository's time moves with each change to its README.
            return Ok(Version { mtime: (0, 0), ..version.clone() });
        }
        let length = version.size.min(256);
        let mut bytes = Vec::new();
        bytes.extend(version.sample.iter().flat_map(|tag| tag.bytes()));
        let starts =
            (0..SAMPLES as u64).map(|n| (version.size - length) / (SAMPLES as u64 - 1) * n);
        let _on_their_way: Vec<_> =
            starts.clone().map(|at| self.expect(at..at + length, 0)).collect();
        for start in starts {
            let mut sample = vec![0; length as usize];
            self.read_at(start, &mut sample)?;
            bytes.extend(sample);
        }
        Ok(Version { sample: Some(names::digest(&bytes)), ..version.clone() })
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum FileKind {
    File,
    Folder,
    /// A pipe or a device, say.
    Other,
}

/// What a path leads to.
pub(crate) struct Status {
    pub kind: FileKind,
    pub version: Version,
    /// Its device and inode numbers, in a store where two paths can lead to one folder.
    pub place: Option<(u64, u64)>,
}

pub(crate) trait Store: Send + Sync {
    /// The blob outlives being renamed over or deleted, if the store can see to that.
    fn open(&self, at: &Location) -> Result<BlobRef>;

    /// The same for many, which a store may do at once or with shared work.
    fn open_all(&self, all: &[Location]) -> Result<Vec<BlobRef>> {
        all.iter().map(|at| self.open(at)).collect()
    }

    /// For when there can be more blobs than a process may hold open.
    fn open_without_holding(&self, at: &Location) -> Result<BlobRef> {
        self.open(at)
    }

    /// The paths in a folder, sorted.
    fn list(&self, folder: &Path) -> Result<Vec<PathBuf>>;

    /// Follows symlinks. Fails with `ENOENT` if there is nothing.
    fn status(&self, path: &Path) -> Result<Status>;

    /// The one absolute path of what `path` leads to.
    fn resolve(&self, path: &Path) -> Result<PathBuf> {
        Ok(path.to_owned())
    }

    /// Whether its paths are those of this machine.
    fn is_local(&self) -> bool {
        false
    }

    /// For a store that is not local, whether it is read without any credentials.
    fn is_public(&self) -> bool {
        false
    }
}

/// A path in a store.
#[derive(Clone)]
pub(crate) struct Location {
    pub store: Arc<dyn Store>,
    pub path: PathBuf,
}

impl Location {
    /// Another path of the same store.
    pub fn at(&self, path: impl Into<PathBuf>) -> Self {
        Self { store: self.store.clone(), path: path.into() }
    }

    pub fn join(&self, relative: impl AsRef<Path>) -> Self {
        self.at(self.path.join(relative))
    }

    pub fn beside(&self, relative: impl AsRef<Path>) -> Self {
        self.at(self.path.with_file_name(relative.as_ref()))
    }

    pub fn folder(&self) -> Self {
        self.at(folder_of(&self.path))
    }

    pub fn name(&self) -> Cow<'_, str> {
        name_of(&self.path)
    }

    pub fn local_path(&self) -> Option<&Path> {
        self.store.is_local().then_some(&self.path)
    }

    pub fn is_remote(&self) -> bool {
        !self.store.is_local()
    }

    pub fn open(&self) -> Result<BlobRef> {
        self.store.open(self)
    }

    pub fn open_without_holding(&self) -> Result<BlobRef> {
        self.store.open_without_holding(self)
    }

    pub fn list(&self) -> Result<Vec<Self>> {
        Ok(self.store.list(&self.path)?.into_iter().map(|path| self.at(path)).collect())
    }

    pub fn status(&self) -> Result<Status> {
        self.store.status(&self.path)
    }

    pub fn resolved(&self) -> Result<Self> {
        Ok(self.at(self.store.resolve(&self.path)?))
    }

    pub fn is_folder(&self) -> bool {
        self.status().is_ok_and(|status| status.kind == FileKind::Folder)
    }

    /// Fails if that cannot be told. A symlink that leads nowhere is there, and fails when opened.
    pub fn exists(&self) -> Result<bool> {
        match self.status().map_err(|error| (error.raw_os_error(), error)) {
            Ok(_) => Ok(true),
            Err((Some(libc::ENOENT), _)) => Ok(self.local_path().is_some_and(Path::is_symlink)),
            // A server that keeps its listing private refuses a missing file as it does any other.
            Err((Some(libc::EACCES), _)) if self.is_remote() => Ok(false),
            Err((_, error)) => Err(error),
        }
    }

    /// True only if it is known not to be there.
    pub fn is_missing(&self) -> bool {
        self.status().is_err_and(|error| error.raw_os_error() == Some(libc::ENOENT))
    }
}

impl fmt::Display for Location {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&shown(&self.path))
    }
}

impl fmt::Debug for Location {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.path.fmt(formatter)
    }
}
