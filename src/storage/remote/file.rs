//! One version of a remote file, with the means to fetch and to cache it.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use super::ranges::{self, Receiver};
use super::service::{ObjectInfo, Service};
use crate::error::{Error, Kind, Result};
use crate::storage::cache::{self, Cache, CacheItem};

/// The smallest cache that is trusted to keep a block until it is read.
const ROOMY_CACHE: u64 = 1_000_000_000;

pub(super) struct RemoteFile {
    /// An id that is unique among the remote files that this process has opened.
    pub number: u64,
    pub item: CacheItem,
    pub cache: Option<Arc<Cache>>,
    /// What messages call it.
    name: String,
    service: Arc<dyn Service>,
    key: String,
    entry: ObjectInfo,
    has_changed: AtomicBool,
}

impl RemoteFile {
    pub fn new(
        name: String,
        service: Arc<dyn Service>,
        cache: Option<Arc<Cache>>,
        (key, entry): (String, ObjectInfo),
    ) -> Self {
        static OPENED: AtomicU64 = AtomicU64::new(0);
        let final_path = entry.final_path.as_deref().unwrap_or_default();
        let identity = [&*service.identity(&key), final_path, &entry.tag, &entry.size.to_string()];
        let item = CacheItem { key: cache::key_of(&identity), size: entry.size };
        let number = OPENED.fetch_add(1, Relaxed);
        let has_changed = AtomicBool::new(false);
        Self { number, item, cache, name, service, key, entry, has_changed }
    }

    /// The cache, if readers can rely on it. A smaller one may evict a block at any moment, so its
    /// blocks reach readers through the memory of a download, as they do with no cache.
    pub fn roomy_cache(&self) -> Option<&Cache> {
        self.cache.as_deref().filter(|cache| cache.limit >= ROOMY_CACHE)
    }

    pub fn fetch(&self, range: Range<u64>, receiver: &mut dyn Receiver) -> Result<()> {
        self.check_unchanged()?;
        match ranges::fetch(&*self.service, (&self.key, &self.entry), range, receiver) {
            Err(error) if ranges::is_change(&error) => {
                self.has_changed.store(true, Relaxed);
                self.check_unchanged()
            }
            fetched => fetched.map_err(|error| self.named(error)),
        }
    }

    /// Fails if any reply so far has shown that the file changed. It sends no request.
    pub fn check_unchanged(&self) -> Result<()> {
        if !self.has_changed.load(Relaxed) {
            return Ok(());
        }
        let mut error = self.named(ranges::changed());
        // `EIO`, as for a local file. `ESTALE` would make the kernel retry.
        error.kind = Kind::Os(libc::EIO);
        Err(error)
    }

    /// Whether another file could have its size and tag.
    pub fn has_weak_tag(&self) -> bool {
        self.entry.final_path.is_some()
    }

    pub fn named(&self, error: Error) -> Error {
        error.during(format_args!("cannot read {}", self.name))
    }
}
