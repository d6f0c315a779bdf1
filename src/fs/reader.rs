//! Reading an open file.
//!
//! Under direct I/O the kernel sends one request at a time, so fetching the bytes and handing them
//! over would take turns. A thread that has answered a steady reader therefore goes on to fetch a
//! later request's bytes, while another thread answers the next.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;

use super::buffer::Buffer;
use super::pattern::Pattern;
use crate::error::Result;
use crate::staging::Staging;
use crate::tensor::content::ContentRef;

/// How many requests are read ahead.
const DEPTH: usize = 2;
/// The smallest request worth reading ahead. Below it, the round trip dominates.
const WORTHWHILE: usize = 64 << 10;
/// Reading ahead stops while this many buffers are in use, however many files are open.
const MAX_BUFFERS: usize = 20;

/// What reading a file can have to wait for.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Latency {
    Memory,
    /// The source, and for a staged file the spool too.
    Source,
    /// One pass through the source, after which it is in memory.
    Scan,
    Spool,
}

impl Latency {
    pub fn of(content: &ContentRef) -> Self {
        if !content.is_ready() {
            Self::Scan
        } else if content.inputs().is_empty() {
            Self::Memory
        } else {
            Self::Source
        }
    }
}

pub(super) struct Reader {
    pub content: ContentRef,
    pub latency: Latency,
    ahead: Option<Mutex<Ahead>>,
    /// The read-ahead predictor, for content that comes over a network.
    pattern: Option<Arc<Pattern>>,
    /// The staging and file number of a staged file, whose `content` may be stale when it is read.
    staged: Option<(Arc<Staging>, u64)>,
}

#[derive(Default)]
struct Ahead {
    /// The offset and size of the request that would continue the last.
    expected: (u64, usize),
    is_steady: bool,
    /// Prefetched buffers for the requests from `expected` on. Each is locked while being filled.
    fetched: VecDeque<Arc<Mutex<Option<Buffer>>>>,
}

impl Reader {
    pub fn new(content: ContentRef, latency: Latency, reads_ahead: bool, is_weights: bool) -> Self {
        let pattern =
            || if is_weights { Pattern::of_weights(&content) } else { Pattern::default() };
        let pattern =
            (latency == Latency::Source && content.is_fetched()).then(|| pattern().into());
        Self { content, latency, ahead: reads_ahead.then(Mutex::default), pattern, staged: None }
    }

    pub fn of_staged(
        staging: &Arc<Staging>,
        number: u64,
        pattern: Option<Arc<Pattern>>,
    ) -> Result<Self> {
        let content = staging.content(number)?;
        let latency = if content.inputs().is_empty() { Latency::Spool } else { Latency::Source };
        Ok(Self { content, latency, ahead: None, pattern, staged: Some((staging.clone(), number)) })
    }

    pub fn is_staged(&self) -> bool {
        self.staged.is_some()
    }

    /// Starts fetching a read's remote bytes, and those likely to follow. It never blocks, so a
    /// read that has to queue for a thread loses no time.
    pub fn announce(&self, offset: u64, size: usize) {
        if let Some(pattern) = &self.pattern {
            let read = offset..(offset + size as u64).min(self.content.len());
            pattern.ahead.expect(&*self.content, &read, pattern.note(&read));
        }
    }

    fn fetch(&self, content: &ContentRef, offset: u64, size: usize) -> Result<Buffer> {
        Buffer::fetch(content, offset, size, self.pattern.as_ref().map(|pattern| &pattern.ahead))
    }

    pub fn read(&self, offset: u64, size: usize) -> Result<Buffer> {
        if let Some((staging, number)) = &self.staged {
            return staging.read(*number, |content| self.fetch(content, offset, size));
        }
        let early = self.ahead.as_ref().and_then(|ahead| {
            let mut ahead = ahead.lock();
            ahead.is_steady = ahead.expected == (offset, size) && size >= WORTHWHILE;
            ahead.expected = (offset + size as u64, size);
            if !ahead.is_steady {
                ahead.fetched.clear();
            }
            ahead.fetched.pop_front()
        });
        early
            .and_then(|slot| slot.lock().take())
            .map_or_else(|| self.fetch(&self.content, offset, size), Ok)
    }

    /// Prefetches the next requests of a sequential reader. Call it after answering a read.
    pub fn read_ahead(&self) {
        while let Some(mut ahead) = self.ahead.as_ref().map(Mutex::lock) {
            let (next, size) = ahead.expected;
            let offset = next + (ahead.fetched.len() * size) as u64;
            let has_room = ahead.fetched.len() < DEPTH && Buffer::in_use() < MAX_BUFFERS;
            if !(ahead.is_steady && has_room && offset < self.content.len()) {
                return;
            }
            let slot = Arc::new(Mutex::new(None));
            let mut filling = slot.lock();
            ahead.fetched.push_back(slot.clone());
            drop(ahead);
            // A failure is reported by the request itself, which tries again.
            *filling = self.fetch(&self.content, offset, size).ok();
        }
    }
}
