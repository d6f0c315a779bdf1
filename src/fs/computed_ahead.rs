//! Computing a file ahead of its reader, on every core.
//!
//! The kernel asks for a mapped file a few requests at a time, which would keep one core busy.

use std::collections::VecDeque;
use std::sync::Arc;
use std::thread;

use parking_lot::Mutex;

use crate::error::{Result, catching_panics};
use crate::load::parallel::cores;
use crate::tensor::content::{Content, ContentRef, Visitor};
use crate::tensor::lru::LruCache;

const CHUNK: u64 = 256 << 10;
/// The most threads for one file. Their chunks have to fit in the cache.
const MOST_WORKERS: usize = 32;
const CHUNKS_PER_WORKER: u64 = 2;

pub(super) fn computed_ahead(content: ContentRef) -> ContentRef {
    let workers = cores().min(MOST_WORKERS);
    let shared = Shared { content, chunks: LruCache::new(), workers, queue: Mutex::default() };
    Arc::new(ComputedAhead(Arc::new(shared)))
}

struct ComputedAhead(Arc<Shared>);

struct Shared {
    content: ContentRef,
    chunks: LruCache,
    workers: usize,
    queue: Mutex<Queue>,
}

#[derive(Default)]
struct Queue {
    /// The chunks that the last read will probably be followed by.
    wanted: VecDeque<u64>,
    running: usize,
}

impl Shared {
    fn chunk(&self, number: u64) -> Result<Arc<Vec<u8>>> {
        let start = number * CHUNK;
        self.chunks.get(number, CHUNK, || {
            self.content.read_vec(start, CHUNK.min(self.content.len() - start))
        })
    }

    /// Has the chunks from `first` on computed, to some way past `last`.
    fn want(self: &Arc<Self>, first: u64, last: u64) {
        let end = (last + 1 + CHUNKS_PER_WORKER * self.workers as u64)
            .min(self.content.len().div_ceil(CHUNK));
        let mut queue = self.queue.lock();
        queue.wanted = (first..end).filter(|&number| !self.chunks.has(number)).collect();
        while queue.running < self.workers.min(queue.wanted.len()) {
            let shared = self.clone();
            if thread::Builder::new().spawn(move || shared.work()).is_err() {
                break;
            }
            queue.running += 1;
        }
    }

    fn work(&self) {
        loop {
            let mut queue = self.queue.lock();
            let Some(number) = queue.wanted.pop_front() else { return queue.running -= 1 };
            drop(queue);
            // A failure is reported by the read that needs the chunk, which tries again.
            if !self.chunks.has(number) {
                let _ = catching_panics(|| self.chunk(number));
            }
        }
    }
}

impl Content for ComputedAhead {
    fn len(&self) -> u64 {
        self.0.content.len()
    }

    fn read_at(&self, mut offset: u64, mut buffer: &mut [u8]) -> Result<()> {
        self.0.want(offset / CHUNK + 1, (offset + buffer.len() as u64) / CHUNK);
        while !buffer.is_empty() {
            let chunk = self.0.chunk(offset / CHUNK)?;
            let rest = &chunk[(offset % CHUNK) as usize..];
            let now;
            (now, buffer) = buffer.split_at_mut(rest.len().min(buffer.len()));
            now.copy_from_slice(&rest[..now.len()]);
            offset += now.len() as u64;
        }
        Ok(())
    }

    fn cost(&self, offset: u64, length: u64) -> u64 {
        self.0.content.cost(offset, length)
    }

    fn visit_inputs(&self, offset: u64, length: u64, visitor: &mut dyn Visitor) {
        self.0.content.visit_inputs(offset, length, visitor);
    }
}
