//! Reading an open file.
//!
//! Under direct I/O the kernel sends one request at a time, so fetching the bytes and handing them
//! over would take turns. A thread that has answered a steady reader therefore goes on to fetch a
//! later request's bytes, while another thread answers the next.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use parking_lot::Mutex;

use crate::checkpoint::content::Shared;
use crate::error::Result;

const PAGE: usize = 4096;
/// How many requests ahead of a reader we get.
const DEPTH: usize = 2;
/// Below this size, a request's time is the round trip and not the bytes.
const WORTHWHILE: usize = 64 << 10;
/// Reading ahead stops while this many buffers are in use, however many files are open.
const MAX_BUFFERS: usize = 20;

/// The last one returned is the next one taken, while it is still in the processor's cache.
static SPARE: Mutex<Vec<Vec<u8>>> = Mutex::new(Vec::new());
static IN_USE: AtomicUsize = AtomicUsize::new(0);

pub(super) struct Buffer {
    bytes: Vec<u8>,
    /// Starts on a page, so that the kernel copies each page in one aligned piece.
    used: Range<usize>,
}

impl Buffer {
    pub fn bytes(&self) -> &[u8] {
        &self.bytes[self.used.clone()]
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        SPARE.lock().push(std::mem::take(&mut self.bytes));
        IN_USE.fetch_sub(1, Relaxed);
    }
}

/// Reads `size` bytes; fewer only at the end of the content.
pub(super) fn fetch(content: &Shared, offset: u64, size: usize) -> Result<Buffer> {
    let length = content.len().saturating_sub(offset).min(size as u64) as usize;
    IN_USE.fetch_add(1, Relaxed);
    let mut bytes = SPARE.lock().pop().unwrap_or_default();
    if bytes.len() < length + PAGE {
        bytes = vec![0; length + PAGE];
    }
    let start = bytes.as_ptr().align_offset(PAGE);
    let mut buffer = Buffer { bytes, used: start..start + length };
    if length > 0 {
        content.read_at(offset, &mut buffer.bytes[start..][..length])?;
    }
    Ok(buffer)
}

pub(super) struct Reader {
    pub content: Shared,
    ahead: Option<Mutex<Ahead>>,
}

#[derive(Default)]
struct Ahead {
    /// The offset and size of the request that would continue the last.
    expected: (u64, usize),
    is_steady: bool,
    /// For the requests from `expected` on. Each is locked while it is being filled.
    fetched: VecDeque<Arc<Mutex<Option<Buffer>>>>,
}

impl Reader {
    pub fn new(content: Shared, reads_ahead: bool) -> Self {
        Self { content, ahead: reads_ahead.then(Mutex::default) }
    }

    pub fn read(&self, offset: u64, size: usize) -> Result<Buffer> {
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
            .map_or_else(|| fetch(&self.content, offset, size), Ok)
    }

    /// To be called once a read has been answered.
    pub fn read_ahead(&self) {
        while let Some(mut ahead) = self.ahead.as_ref().map(Mutex::lock) {
            let (next, size) = ahead.expected;
            let offset = next + (ahead.fetched.len() * size) as u64;
            let has_room = ahead.fetched.len() < DEPTH && IN_USE.load(Relaxed) < MAX_BUFFERS;
            if !(ahead.is_steady && has_room && offset < self.content.len()) {
                return;
            }
            let slot = Arc::new(Mutex::new(None));
            let mut filling = slot.lock();
            ahead.fetched.push_back(slot.clone());
            drop(ahead);
            // A failure is reported by the request itself, which tries again.
            *filling = fetch(&self.content, offset, size).ok();
        }
    }
}
