//! A remote file as a blob.

use std::fmt;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use super::download::Download;
use super::fetcher::Fetcher;
use super::file::RemoteFile;
use super::reply::failure;
use crate::error::{Error, Kind, Result};
use crate::storage::cache::BLOCK;
use crate::storage::store::{Blob, BlobRef, Location, Prefetch};
use crate::storage::version::Version;

/// A request takes about as long as receiving this many bytes.
const REQUEST_COST: u64 = 1 << 20;
/// The most bytes that one read has in flight at a time.
const STRETCH: usize = 8 << 20;

pub(super) struct Object {
    pub location: Location,
    pub version: Version,
    pub url: String,
    pub home: PathBuf,
    pub bytes: Bytes,
}

pub(super) enum Bytes {
    Fetched(Arc<RemoteFile>),
    /// A whole copy that the service's own client has made.
    Downloaded(BlobRef),
}

impl Object {
    fn fetched(&self) -> Option<&Arc<RemoteFile>> {
        match &self.bytes {
            Bytes::Fetched(file) => Some(file),
            Bytes::Downloaded(_) => None,
        }
    }
}

impl Blob for Object {
    fn location(&self) -> &Location {
        &self.location
    }

    fn version(&self) -> &Version {
        &self.version
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        match &self.bytes {
            Bytes::Downloaded(copy) => copy.read_at(offset, buffer),
            Bytes::Fetched(file) => {
                let mut stretches = buffer.chunks_mut(STRETCH).zip((offset..).step_by(STRETCH));
                stretches.try_for_each(|(stretch, offset)| read(file, offset, stretch))
            }
        }
    }

    fn check_unchanged(&self) -> Result<()> {
        match &self.bytes {
            Bytes::Downloaded(copy) => copy.check_unchanged(),
            Bytes::Fetched(file) => file.check_unchanged(),
        }
    }

    fn request_cost(&self) -> u64 {
        match &self.bytes {
            Bytes::Downloaded(copy) => copy.request_cost(),
            Bytes::Fetched(_) => REQUEST_COST,
        }
    }

    fn is_fetched(&self) -> bool {
        self.fetched().is_some()
    }

    fn expect(&self, range: Range<u64>, total: u64) -> Vec<Arc<dyn Prefetch>> {
        let cover = |file| Fetcher::of_this_process().cover(file, &range, total);
        self.fetched().into_iter().flat_map(cover).map(|download| download as _).collect()
    }

    fn has_weak_tag(&self) -> bool {
        self.fetched().is_some_and(|file| file.has_weak_tag())
    }

    fn url(&self) -> Option<String> {
        Some(self.url.clone())
    }

    fn home(&self) -> &Path {
        &self.home
    }

    fn cache_key(&self) -> Option<&str> {
        self.fetched().map(|file| &*file.item.key)
    }

    fn cache_size(&self) -> u64 {
        self.fetched().and_then(|file| file.cache.as_ref()).map_or(0, |cache| cache.limit)
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        match &self.bytes {
            Bytes::Downloaded(copy) => copy.descriptor(),
            Bytes::Fetched(_) => None,
        }
    }
}

impl fmt::Debug for Object {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.location.fmt(formatter)
    }
}

fn read(file: &Arc<RemoteFile>, offset: u64, buffer: &mut [u8]) -> Result<()> {
    file.check_unchanged()?;
    let range = offset..offset + buffer.len() as u64;
    if range.end > file.item.size {
        return Err(file.named(failure("the read goes past its end")));
    }
    if read_cached(file, offset, buffer) {
        return Ok(());
    }
    let fetcher = Fetcher::of_this_process();
    let downloads = fetcher.cover(file, &range, buffer.len() as u64);
    for download in &downloads {
        fetcher.prioritize(download);
    }
    for download in downloads {
        let start = download.range.start.max(offset);
        let end = download.range.end.min(range.end);
        let part = &mut buffer[(start - offset) as usize..(end - offset) as usize];
        if !read_arrived(&download, start, part)? {
            // The cache has lost what the download left there, or memory ran short.
            download.spend();
            let forced = fetcher.force(file, &(start..end));
            fetcher.prioritize(&forced);
            if !read_arrived(&forced, start, part)? {
                return Err(file.named(Error::new(Kind::OutOfMemory, "there is no memory for it")));
            }
        }
    }
    Ok(())
}

fn read_cached(file: &RemoteFile, offset: u64, buffer: &mut [u8]) -> bool {
    file.roomy_cache().is_some_and(|cache| cache.read(&file.item, offset, buffer))
}

/// Waits for part of a download and copies it into `buffer`. Returns false if those blocks are
/// neither in memory nor in the cache.
fn read_arrived(download: &Arc<Download>, mut offset: u64, mut buffer: &mut [u8]) -> Result<bool> {
    while !download.await_arrival(offset + buffer.len() as u64, Duration::from_mins(1))? {}
    if download.kept_bytes() == 0 {
        return Ok(read_cached(&download.file, offset, buffer));
    }
    Fetcher::of_this_process().keep_recent(download);
    while !buffer.is_empty() {
        let skip = offset % BLOCK;
        let part = std::mem::take(&mut buffer);
        let (part, rest) = part.split_at_mut(part.len().min((BLOCK - skip) as usize));
        match download.block(offset - skip) {
            Some(block) => part.copy_from_slice(&block[skip as usize..][..part.len()]),
            None if read_cached(&download.file, offset, part) => {}
            None => return Ok(false),
        }
        (offset, buffer) = (offset + part.len() as u64, rest);
    }
    Ok(true)
}
