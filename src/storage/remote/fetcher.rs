//! The process-wide pool of download threads, and its memory budget.
//!
//! A download that a reader is waiting for is *urgent*, and starts at once. The others are
//! read-ahead, and start in order, when there is a thread and memory to spare.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex, PoisonError, Weak};
use std::time::{Duration, Instant};

use super::download::Download;
use super::file::RemoteFile;
use super::reply::failure;
use crate::storage::cache::BLOCK;
use crate::storage::per_process::{PerProcess, lock};
use crate::storage::store::Prefetch;

/// Read-ahead uses up to this many connections, and urgent downloads as many again.
const CONNECTIONS: usize = 32;
/// The bounds on the size of a request. Small ones spread a small job over many connections.
const SMALLEST_SHARE: u64 = 512 << 10;
const LARGEST_SHARE: u64 = 4 << 20;
/// Read-ahead waits while downloads take this much memory.
const MEMORY_FOR_READ_AHEAD: u64 = 128 << 20;
/// When downloads take this much memory, the oldest finished ones are freed, read or not.
const MEMORY_LIMIT: u64 = 160 << 20;
/// Finished downloads older than this are also freed if their memory is blocking read-ahead.
const SHELF_LIFE: Duration = Duration::from_secs(3);
/// How many bytes of recently read downloads stay in memory, for nearby small reads.
const RECENT: u64 = 16 << 20;
const IDLE_THREAD_LIFE: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(super) struct Fetcher {
    memory: AtomicU64,
    state: Mutex<State>,
    has_work: Condvar,
}

#[derive(Default)]
struct State {
    /// The downloads by file number and start offset. Usable ones never overlap.
    downloads: BTreeMap<(u64, u64), Weak<Download>>,
    /// The size of `downloads` at which dropped downloads are next purged.
    next_sweep: usize,
    urgent: VecDeque<Weak<Download>>,
    ahead: VecDeque<Weak<Download>>,
    /// The finished downloads that have blocks in memory, each with its finish time.
    finished: VecDeque<(Instant, Weak<Download>)>,
    recent: VecDeque<(u64, Arc<Download>)>,
    threads: usize,
    /// How many of the threads are fetching.
    busy: usize,
}

impl Fetcher {
    pub fn of_this_process() -> &'static Self {
        static FETCHER: PerProcess<Fetcher> = PerProcess::new();
        FETCHER.get()
    }

    /// Returns the downloads that cover `range`, in order, queueing new ones for any gaps. `total`
    /// is the size of the whole job, which sets the request size.
    pub fn cover(
        &'static self,
        file: &Arc<RemoteFile>,
        range: &Range<u64>,
        total: u64,
    ) -> Vec<Arc<Download>> {
        let share = (total / 16).clamp(SMALLEST_SHARE, LARGEST_SHARE).next_multiple_of(BLOCK);
        let Range { mut start, end } = whole_blocks(file, range);
        let mut state = lock(&self.state);
        let mut downloads = Vec::new();
        while start < end {
            let download = state.download_at(file, start).unwrap_or_else(|| {
                let free = state.next_download(file, start..end).unwrap_or(end) - start;
                // Equal shares, so that none is left with a request for a single block.
                let length = free.div_ceil((free / share).max(1)).next_multiple_of(BLOCK);
                let range = start..start + length.min(free);
                let download = Arc::new(Download::new(file.clone(), range, false, &self.memory));
                state.downloads.insert((file.number, start), Arc::downgrade(&download));
                state.ahead.push_back(Arc::downgrade(&download));
                self.find_thread(&mut state, CONNECTIONS, &download);
                download
            });
            start = download.range.end;
            downloads.push(download);
        }
        if state.downloads.len() > state.next_sweep {
            state.downloads.retain(|_, download| download.strong_count() > 0);
            state.ahead.retain(|download| download.strong_count() > 0);
            state.next_sweep = 2 * state.downloads.len() + 256;
        }
        downloads
    }

    /// Creates a private download that skips cache reads, and whose blocks cannot be evicted.
    pub fn force(&'static self, file: &Arc<RemoteFile>, range: &Range<u64>) -> Arc<Download> {
        Arc::new(Download::new(file.clone(), whole_blocks(file, range), true, &self.memory))
    }

    pub fn prioritize(&'static self, download: &Arc<Download>) {
        if !download.has_started.load(Relaxed) && !download.is_urgent.swap(true, Relaxed) {
            let mut state = lock(&self.state);
            state.urgent.push_back(Arc::downgrade(download));
            self.find_thread(&mut state, 2 * CONNECTIONS, download);
        }
    }

    /// Keeps a download that has just been read from for a while.
    pub fn keep_recent(&self, download: &Arc<Download>) {
        let recent = &mut lock(&self.state).recent;
        if !recent.iter().any(|(_, each)| Arc::ptr_eq(each, download)) {
            recent.push_back((
                (download.range.end - download.range.start).max(BLOCK),
                download.clone(),
            ));
            while recent.iter().map(|(bytes, _)| bytes).sum::<u64>() > RECENT {
                recent.pop_front();
            }
        }
    }

    fn find_thread(&'static self, state: &mut State, most: usize, download: &Download) {
        let waiting = state.urgent.len() + state.ahead.len();
        if state.threads - state.busy < waiting && state.threads < most {
            match std::thread::Builder::new().name("fetch".into()).spawn(|| self.work()) {
                Ok(_) => state.threads += 1,
                Err(cause) if state.threads == 0 => download.fail(
                    failure(format!("cannot start a thread: {cause}"))
                        .with_hint("raise the limits on threads and memory (`ulimit -u -v`)"),
                ),
                Err(_) => {}
            }
        }
        self.has_work.notify_one();
    }

    fn work(&self) {
        let mut state = lock(&self.state);
        let mut idle_since = Instant::now();
        while idle_since.elapsed() < IDLE_THREAD_LIFE || !state.ahead.is_empty() {
            let Some(download) = self.next(&mut state) else {
                // Poll, since there is no notification when memory is freed.
                let pause = Duration::from_millis(if state.ahead.is_empty() { 2000 } else { 20 });
                let waited = self.has_work.wait_timeout(state, pause);
                state = waited.unwrap_or_else(PoisonError::into_inner).0;
                idle_since = if state.urgent.is_empty() { idle_since } else { Instant::now() };
                continue;
            };
            state.busy += 1;
            drop(state);
            let finished = Download::run(download).filter(|download| download.kept_bytes() > 0);
            (state, idle_since) = (lock(&self.state), Instant::now());
            state.busy -= 1;
            state.finished.retain(|(_, download)| download.strong_count() > 0);
            state.finished.extend(finished.map(|download| (idle_since, Arc::downgrade(&download))));
        }
        state.threads -= 1;
    }

    fn next(&self, state: &mut State) -> Option<Arc<Download>> {
        let is_over = |limit| self.memory.load(Relaxed) >= limit;
        let is_held_up = !state.ahead.is_empty();
        while let Some((_, download)) = state.finished.pop_front_if(|(since, _)| {
            is_over(MEMORY_LIMIT)
                || (is_held_up && is_over(MEMORY_FOR_READ_AHEAD) && since.elapsed() > SHELF_LIFE)
        }) {
            download.upgrade().inspect(|download| download.spend());
        }
        let download = next_of(&mut state.urgent).or_else(|| {
            let has_room = state.busy < CONNECTIONS && !is_over(MEMORY_FOR_READ_AHEAD);
            has_room.then(|| next_of(&mut state.ahead))?
        })?;
        download.reserve();
        Some(download)
    }
}

impl State {
    fn download_at(&self, file: &RemoteFile, offset: u64) -> Option<Arc<Download>> {
        // No download is as long as two of the largest shares.
        let earliest = offset.saturating_sub(2 * LARGEST_SHARE);
        let before = self.downloads.range((file.number, earliest)..=(file.number, offset));
        let nearest = before.rev().find_map(|(_, download)| usable(download));
        nearest.filter(|download| download.range.contains(&offset))
    }

    /// The start of the first usable download that begins within `range`.
    fn next_download(&self, file: &RemoteFile, range: Range<u64>) -> Option<u64> {
        let mut within = self.downloads.range((file.number, range.start)..(file.number, range.end));
        within.find_map(|(_, download)| usable(download)).map(|download| download.range.start)
    }
}

fn usable(download: &Weak<Download>) -> Option<Arc<Download>> {
    download.upgrade().filter(|download| download.is_usable())
}

/// Pops the first download that is still referenced and not yet started, and marks it started. An
/// urgent download can be in both queues.
fn next_of(queue: &mut VecDeque<Weak<Download>>) -> Option<Arc<Download>> {
    let mut wanted = std::iter::from_fn(|| queue.pop_front()).filter_map(|each| each.upgrade());
    wanted.find(|download| !download.has_started.swap(true, Relaxed))
}

fn whole_blocks(file: &RemoteFile, range: &Range<u64>) -> Range<u64> {
    range.start / BLOCK * BLOCK..range.end.next_multiple_of(BLOCK).min(file.item.size)
}

impl Prefetch for Download {
    fn wait(self: Arc<Self>, limit: Duration) -> bool {
        if self.is_inherited() {
            // The read itself starts a download of this process.
            return true;
        }
        Fetcher::of_this_process().prioritize(&self);
        self.await_arrival(self.range.end, limit).unwrap_or(true)
    }
}
