//! A *download* fetches a run of blocks from a server into the cache, or else into memory.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex, PoisonError, Weak};
use std::time::Duration;

use memmap2::{MmapMut, MmapOptions};
use rangemap::RangeSet;

use super::file::RemoteFile;
use super::ranges::Receiver;
use crate::error::{Error, Result, catching_panics};
use crate::storage::cache::{BLOCK, Cache, CacheItem, Writer};
use crate::storage::per_process::lock;

pub(super) struct Download {
    pub file: Arc<RemoteFile>,
    /// The bytes to fetch, aligned to blocks.
    pub range: Range<u64>,
    /// Whether it fetches even what the cache claims to have, and keeps all of it in memory.
    is_forced: bool,
    /// The process whose threads run it.
    process: u32,
    pub has_started: AtomicBool,
    /// Whether a reader is waiting for it.
    pub is_urgent: AtomicBool,
    /// The memory used or reserved by all downloads. This one's share is `State::charged`.
    memory: &'static AtomicU64,
    state: Mutex<State>,
    moved: Condvar,
}

#[derive(Default)]
struct State {
    /// Every block before this offset is in `kept`, or was in the cache.
    arrived: u64,
    kept: BTreeMap<u64, Arc<MmapMut>>,
    charged: u64,
    failure: Option<Error>,
    /// Whether its blocks have been freed, so that no new reader can use it.
    is_spent: bool,
}

impl Download {
    pub fn new(
        file: Arc<RemoteFile>,
        range: Range<u64>,
        is_forced: bool,
        memory: &'static AtomicU64,
    ) -> Self {
        let (has_started, is_urgent, state, moved) = Default::default();
        let process = std::process::id();
        Self { file, range, is_forced, process, has_started, is_urgent, memory, state, moved }
    }

    /// Whether it was inherited through a `fork`. If so it never finishes, and its lock may be held
    /// for ever.
    pub fn is_inherited(&self) -> bool {
        self.process != std::process::id()
    }

    /// Whether a new reader should join it.
    pub fn is_usable(&self) -> bool {
        let state = lock(&self.state);
        state.failure.is_none() && !state.is_spent
    }

    /// Waits for the blocks before `end`. Returns false if they have not arrived within `limit`.
    pub fn await_arrival(&self, end: u64, limit: Duration) -> Result<bool> {
        let end = end.min(self.range.end);
        let is_under_way = |state: &mut State| state.arrived < end && state.failure.is_none();
        let waited = self.moved.wait_timeout_while(lock(&self.state), limit, is_under_way);
        let (state, _) = waited.unwrap_or_else(PoisonError::into_inner);
        match &state.failure {
            Some(error) if state.arrived < end => Err(error.clone()),
            _ => Ok(state.arrived >= end),
        }
    }

    /// The block that starts at `offset`, if it is in memory.
    pub fn block(&self, offset: u64) -> Option<Arc<MmapMut>> {
        lock(&self.state).kept.get(&offset).cloned()
    }

    pub fn kept_bytes(&self) -> u64 {
        lock(&self.state).kept.values().map(|block| block.len() as u64).sum()
    }

    /// Reserves memory for its whole range, the most that it could need.
    pub fn reserve(&self) {
        self.charge(&mut lock(&self.state), self.range.end - self.range.start);
    }

    /// Frees a finished download's blocks. A forced download keeps them, as a reader's last resort.
    pub fn spend(&self) {
        let mut state = lock(&self.state);
        let has_finished = state.arrived == self.range.end || state.failure.is_some();
        if has_finished && !self.is_forced {
            (state.is_spent, state.kept) = (true, BTreeMap::new());
            self.charge(&mut state, 0);
        }
    }

    fn charge(&self, state: &mut State, bytes: u64) {
        self.memory.fetch_add(bytes, Relaxed);
        self.memory.fetch_sub(std::mem::replace(&mut state.charged, bytes), Relaxed);
    }

    fn update(&self, change: impl FnOnce(&mut State)) {
        change(&mut lock(&self.state));
        self.moved.notify_all();
    }

    /// Fetches the blocks. It holds only a weak reference meanwhile, so dropping the download
    /// cancels it.
    pub fn run(this: Arc<Self>) -> Option<Arc<Self>> {
        let file = this.file.clone();
        let range = this.range.clone();
        let is_forced = this.is_forced;
        let download = Arc::downgrade(&this);
        drop(this);
        let result = catching_panics(|| fetch_missing(&download, &file, &range, is_forced));
        let this = download.upgrade()?;
        let kept = this.kept_bytes();
        this.update(|state| {
            this.charge(state, kept);
            match result {
                Ok(()) => state.arrived = range.end,
                Err(error) => state.failure = Some(error),
            }
        });
        Some(this)
    }

    /// Marks the download as failed when it cannot be started.
    pub fn fail(&self, error: Error) {
        self.update(|state| state.failure = Some(self.file.named(error)));
    }
}

impl Drop for Download {
    fn drop(&mut self) {
        self.charge(&mut lock(&self.state), 0);
    }
}

fn fetch_missing(
    download: &Weak<Download>,
    file: &RemoteFile,
    range: &Range<u64>,
    is_forced: bool,
) -> Result<()> {
    let cache = file.cache.as_deref();
    let item = &file.item;
    let trusted = cache.filter(|_| !is_forced);
    let storing = cache.filter(|cache| cache.is_storing());
    let _claim = storing.and(trusted).and_then(|cache| cache.claim(item, range));
    let keeps_all = is_forced || file.roomy_cache().is_none();
    let missing = match trusted {
        Some(cache) if keeps_all => load_cached(download, cache, item, range),
        Some(cache) => cache.missing(item, range.clone()),
        None => RangeSet::from([range.clone()]),
    };
    let mut sink =
        DownloadSink { download, writer: storing.map(|cache| cache.writer(item)), keeps_all };
    missing.into_iter().try_for_each(|gap| file.fetch(gap, &mut sink))
}

/// Copies the cached blocks of `range` into the download's memory, and returns the rest of `range`.
fn load_cached(
    download: &Weak<Download>,
    cache: &Cache,
    item: &CacheItem,
    range: &Range<u64>,
) -> RangeSet<u64> {
    let mut missing = cache.missing(item, range.clone());
    let mut buffer = vec![0; BLOCK as usize];
    for start in range.clone().step_by(BLOCK as usize) {
        let end = range.end.min(start + BLOCK);
        let block = &mut buffer[..(end - start) as usize];
        let is_cached = !missing.contains(&start) && cache.read(item, start, block);
        match is_cached.then(|| copy_of(block)).flatten().zip(download.upgrade()) {
            Some((copy, download)) => drop(lock(&download.state).kept.insert(start, copy)),
            None => missing.insert(start..end),
        }
    }
    missing
}

/// Copies a block into its own anonymous mapping. The allocator would retain freed blocks in
/// per-thread arenas.
fn copy_of(block: &[u8]) -> Option<Arc<MmapMut>> {
    let mut copy = MmapOptions::new().len(block.len()).populate().map_anon().ok()?;
    copy.copy_from_slice(block);
    Some(copy.into())
}

struct DownloadSink<'a> {
    download: &'a Weak<Download>,
    writer: Option<Writer<'a>>,
    keeps_all: bool,
}

impl Receiver for DownloadSink<'_> {
    fn is_waiting(&self) -> bool {
        self.download.strong_count() > 0
    }

    fn take(&mut self, offset: u64, block: &[u8]) {
        let is_stored = self.writer.as_mut().is_some_and(|writer| writer.store(offset, block));
        let kept =
            (self.keeps_all || !is_stored).then(|| Some((offset, copy_of(block)?))).flatten();
        if let Some(download) = self.download.upgrade() {
            download.update(|state| {
                state.kept.extend(kept);
                state.arrived = offset + block.len() as u64;
            });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::storage::Prefetch;
    use crate::storage::per_process::holds_in_a_child;
    use crate::storage::remote::service::{ObjectInfo, Validator};
    use crate::storage::remote::testing::Server;

    #[test]
    fn a_forked_child_does_not_wait_for_its_parents_download() {
        static MEMORY: AtomicU64 = AtomicU64::new(0);
        let listed = ("a".to_owned(), ObjectInfo::listed(1, 0, "tag", Validator::ETag));
        let file = RemoteFile::new("a".into(), Server::new(), None, listed);
        let download = Arc::new(Download::new(file.into(), 0..1, false, &MEMORY));
        let _held = lock(&download.state);
        assert!(holds_in_a_child(|| download.clone().wait(Duration::ZERO)));
    }
}
