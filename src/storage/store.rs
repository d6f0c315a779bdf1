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
    /// The blob's absolute location. Its last component is not resolved, so in a Hugging Face cache
    /// it names the symlink.
    fn location(&self) -> &Location;

    /// The file's version when it was opened.
    fn version(&self) -> &Version;

    /// Fills all of `buffer` with bytes of that version, or fails.
    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()>;

    /// Fails if that version can no longer be read.
    fn check_unchanged(&self) -> Result<()>;

    /// What one read costs besides its bytes, as the number of bytes that take as long.
    fn request_cost(&self) -> u64;

    /// Hints that the blob will be read mostly sequentially.
    fn expect_reads_in_order(&self) {}

    /// Whether its reads wait for a network, and so are worth announcing with [`Blob::expect`].
    fn is_fetched(&self) -> bool {
        false
    }

    /// Starts prefetching `range`, as part of a job of `total` bytes. It never blocks.
    fn expect(&self, _range: Range<u64>, _total: u64) -> Vec<Arc<dyn Prefetch>> {
        Vec::new()
    }

    /// Whether its version tag is unique only among files at the same URL.
    fn has_weak_tag(&self) -> bool {
        false
    }

    /// The URL at which other programs can fetch it. It holds no secret.
    fn url(&self) -> Option<String> {
        None
    }

    /// The output that would replace it. On the Hub that names a branch, and its location a commit.
    fn home(&self) -> &Path {
        &self.location().path
    }

    /// The key of its blocks in the cache.
    fn cache_key(&self) -> Option<&str> {
        None
    }

    /// The size limit of the cache that holds its blocks.
    fn cache_size(&self) -> u64 {
        0
    }

    /// The descriptor of a local file that is held open, so that the kernel can map or copy it.
    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    /// The inode number of a held local file, as it was when opened.
    fn inode(&self) -> Option<u64> {
        None
    }
}

/// A handle to a prefetch in progress. Dropping the last handle cancels it.
pub(crate) trait Prefetch: Send + Sync {
    /// Makes the prefetch urgent and waits for it. Returns false if it has not finished within
    /// `limit`. A failure is left for the read to report.
    fn wait(self: Arc<Self>, limit: Duration) -> bool;
}

impl dyn Blob {
    /// A fingerprint by which the file can be recognised in a later run, even after a move.
    pub fn lasting_version(&self) -> Result<Version> {
        const SAMPLES: usize = 16;
        let version = self.version();
        if version.sample.is_some() && !self.has_weak_tag() {
            // A strong tag is enough. Drop the mtime, which any commit to a repository changes.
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

/// The kind and version of what is at a path, as from `stat`.
pub(crate) struct Status {
    pub kind: FileKind,
    pub version: Version,
    /// Its device and inode numbers, in a store where two paths can lead to one folder.
    pub place: Option<(u64, u64)>,
}

pub(crate) trait Store: Send + Sync {
    /// Opens a file. Where the store allows, the blob survives being renamed over or deleted.
    fn open(&self, at: &Location) -> Result<BlobRef>;

    /// Opens several files, which a store may do in parallel or with shared work.
    fn open_all(&self, all: &[Location]) -> Result<Vec<BlobRef>> {
        all.iter().map(|at| self.open(at)).collect()
    }

    /// Opens a file without keeping a descriptor, for when blobs could exceed the open-file limit.
    fn open_without_holding(&self, at: &Location) -> Result<BlobRef> {
        self.open(at)
    }

    /// The paths in a folder, sorted.
    fn list(&self, folder: &Path) -> Result<Vec<PathBuf>>;

    /// Inspects `path`, following symlinks. Fails with `ENOENT` if nothing is there.
    fn status(&self, path: &Path) -> Result<Status>;

    /// The canonical absolute form of `path`.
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

    /// Whether anything is at this path. Fails if that cannot be determined. A dangling symlink
    /// exists, and fails when opened.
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
