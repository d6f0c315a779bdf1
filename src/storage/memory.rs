//! A store in memory. Tests use it to show that nothing above depends on local files.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;

use super::store::{Blob, BlobRef, FileKind, Location, Status, Store};
use super::version::Version;
use crate::error::{Error, Result};
use crate::format::names;

#[derive(Default)]
pub(crate) struct MemoryStore {
    files: Mutex<BTreeMap<PathBuf, Arc<[u8]>>>,
    reads: Arc<Mutex<Vec<Read>>>,
}

type Read = (PathBuf, Range<u64>);

fn version_of(bytes: &[u8]) -> Version {
    Version { size: bytes.len() as u64, mtime: (0, 0), sample: Some(names::digest(bytes)) }
}

impl MemoryStore {
    pub fn put(&self, path: &Path, bytes: &[u8]) {
        self.files.lock().insert(path.to_owned(), bytes.into());
    }

    /// The reads since the last call.
    pub fn take_reads(&self) -> Vec<Read> {
        std::mem::take(&mut self.reads.lock())
    }
}

impl Store for MemoryStore {
    fn open(&self, at: &Location) -> Result<BlobRef> {
        let bytes = self.files.lock().get(&at.path).cloned().ok_or(Error::errno(libc::ENOENT))?;
        let version = version_of(&bytes);
        Ok(Arc::new(Object { location: at.clone(), version, bytes, reads: self.reads.clone() }))
    }

    fn list(&self, folder: &Path) -> Result<Vec<PathBuf>> {
        let child =
            |path: &PathBuf| Some(folder.join(path.strip_prefix(folder).ok()?.iter().next()?));
        Ok(self
            .files
            .lock()
            .keys()
            .filter_map(child)
            .collect::<BTreeSet<_>>()
            .into_iter()
            .collect())
    }

    fn status(&self, path: &Path) -> Result<Status> {
        let bytes = self.files.lock().get(path).cloned();
        let kind = match bytes {
            Some(_) => FileKind::File,
            None if self.list(path)?.is_empty() => return Err(Error::errno(libc::ENOENT)),
            None => FileKind::Folder,
        };
        Ok(Status { kind, version: version_of(&bytes.unwrap_or_default()), place: None })
    }
}

#[derive(Debug)]
struct Object {
    location: Location,
    version: Version,
    bytes: Arc<[u8]>,
    reads: Arc<Mutex<Vec<Read>>>,
}

impl Blob for Object {
    fn location(&self) -> &Location {
        &self.location
    }

    fn version(&self) -> &Version {
        &self.version
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        self.check_unchanged()?;
        self.reads.lock().push((self.location.path.clone(), offset..offset + buffer.len() as u64));
        buffer.copy_from_slice(&self.bytes[offset as usize..][..buffer.len()]);
        Ok(())
    }

    fn check_unchanged(&self) -> Result<()> {
        let is_same = self.location.status()?.version == self.version;
        if is_same { Ok(()) } else { Err(Error::errno(libc::EIO)) }
    }

    // As costly as a network request, so that strided reads are split differently than for a file.
    fn request_cost(&self) -> u64 {
        1 << 20
    }
}
