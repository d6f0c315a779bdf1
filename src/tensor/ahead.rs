//! Read-ahead (prefetching) for content that comes over a network.
//!
//! A reader says how far it will read. The stored ranges behind those bytes are announced to their
//! blobs one step at a time, and fetched on many connections. Read-ahead works on content rather
//! than on files, so it follows a slice's strides and continues from one shard into the next.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use rangemap::RangeSet;

use super::content::{Content, Extent, Visitor};
use crate::error::Result;
use crate::storage::per_process::lock;
use crate::storage::{BlobRef, Prefetch};

/// The most stored bytes that are announced ahead of one reader.
pub(crate) const WINDOW: u64 = 96 << 20;
/// About how many stored bytes make a step.
const STEP: u64 = 4 << 20;
/// A prefetched step is dropped once this many reads and this much time have passed without a read
/// wanting it. Its reader has gone elsewhere, or found part of it in the kernel's cache.
const STALE: (u64, Duration) = (64, Duration::from_millis(500));
/// Above this many steps, stale ones are dropped by read count alone. This bounds the steps of a
/// reader that seeks quickly.
const MAX_STEPS: usize = 512;
/// Runs this close are prefetched as one range, since they lie in the same or adjacent blocks.
const NEAR: u64 = 128 << 10;

/// A callback that runs periodically during a wait. An error from it stops the wait.
pub(crate) type Pulse<'a> = &'a mut dyn FnMut() -> Result<()>;

/// The read-ahead state of one content. Every method must be given that same content.
#[derive(Default)]
pub(crate) struct ReadAhead(Mutex<PrefetchSteps>);

#[derive(Default)]
struct PrefetchSteps {
    /// The announced steps, keyed by start offset. They never overlap.
    all: BTreeMap<u64, PrefetchStep>,
    reads: u64,
}

struct PrefetchStep {
    end: u64,
    /// The ranges that have not been read yet. The step is removed when none is left.
    unread: RangeSet<u64>,
    /// How many bytes the step counts for against `WINDOW`.
    weight: u64,
    /// The sequence number and time of the last read whose window included this step.
    wanted: (u64, Instant),
    arrivals: Vec<Arc<dyn Prefetch>>,
}

impl ReadAhead {
    /// Creates read-ahead state for `content`, or `None` if all of it is local.
    pub fn of(content: &dyn Content) -> Option<Self> {
        content.is_fetched().then(Self::default)
    }

    /// Announces that `now` is about to be read, and then the bytes up to `until`.
    pub fn expect(&self, content: &dyn Content, now: &Range<u64>, until: u64) {
        let mut steps = lock(&self.0);
        let until = until.max(now.end).min(content.len());
        steps.reads += 1;
        let mut offset = now.start;
        let mut weight = 0;
        let wanted = (steps.reads, Instant::now());
        while offset < until && weight < WINDOW {
            let known =
                steps.all.range_mut(..=offset).next_back().filter(|(_, step)| step.end > offset);
            if let Some((_, step)) = known {
                (offset, weight, step.wanted) = (step.end, weight + step.weight, wanted);
                continue;
            }
            let next = steps.all.range(offset..until).next().map(|(&start, _)| start);
            // A window that slides by a little at a time must not leave a trail of tiny steps.
            let is_sliver = until - offset < STEP.min((until - now.start) / 2);
            if is_sliver && offset >= now.end && next.is_none() && until < content.len() {
                break;
            }
            steps.add(content, offset..next.unwrap_or(until), until - now.start);
        }
        let is_crowded = steps.all.len() > MAX_STEPS;
        steps.all.retain(|_, PrefetchStep { wanted: (read, time), .. }| {
            wanted.0 - *read <= STALE.0 || (!is_crowded && wanted.1 - *time <= STALE.1)
        });
    }

    /// Waits for what has been announced of `range`.
    pub fn wait(&self, range: &Range<u64>, pulse: Pulse<'_>) -> Result<()> {
        let arrivals: Vec<_> =
            lock(&self.0).within(range).flat_map(|(_, step)| step.arrivals.clone()).collect();
        // The first round does not block: it marks every fetch as urgent before any is waited for.
        for limit in [Duration::ZERO, Duration::from_millis(50)] {
            for arrival in &arrivals {
                while !arrival.clone().wait(limit) && !limit.is_zero() {
                    pulse()?;
                }
            }
        }
        Ok(())
    }

    /// Marks `range` as read, and releases the steps that are now fully read.
    pub fn finish(&self, range: &Range<u64>) {
        let mut steps = lock(&self.0);
        let starts: Vec<_> = steps.within(range).map(|(&start, _)| start).collect();
        for start in starts {
            let is_read = steps.all.get_mut(&start).is_some_and(|step| {
                step.unread.remove(range.clone());
                step.unread.is_empty()
            });
            if is_read {
                steps.all.remove(&start);
            }
        }
    }

    /// Fills `buffer`, for a reader that will go on to `until`.
    pub fn read(
        &self,
        content: &dyn Content,
        mut offset: u64,
        mut buffer: &mut [u8],
        until: u64,
    ) -> Result<()> {
        let until = until.max(offset + buffer.len() as u64);
        while !buffer.is_empty() {
            let length = content.step(offset, STEP.min(buffer.len() as u64));
            let now = offset..offset + length;
            let part = std::mem::take(&mut buffer);
            let (part, rest) = part.split_at_mut(length as usize);
            self.expect(content, &now, until);
            let read = content.read_at(offset, part);
            self.finish(&now);
            read?;
            (offset, buffer) = (now.end, rest);
        }
        Ok(())
    }
}

impl PrefetchSteps {
    fn within(&self, range: &Range<u64>) -> impl Iterator<Item = (&u64, &PrefetchStep)> {
        let first = self.all.range(..=range.start).next_back().map_or(0, |(&start, _)| start);
        let near = self.all.range(first..range.end.max(first));
        near.filter(|(_, step)| step.end > range.start && !range.is_empty())
    }

    /// Adds and announces one step at the start of `free`, for a job of `total` bytes.
    fn add(&mut self, content: &dyn Content, free: Range<u64>, total: u64) {
        let mut runs = Runs::default();
        let mut end = free.start;
        // Tiny tensors are expensive to read, so `Content::step` covers only a few. Join several of
        // its steps into one prefetch.
        for _ in 0..256 {
            let length = content.step(end, STEP.min(free.end - end));
            content.visit_inputs(end, length, &mut runs);
            end += length;
            if end == free.end || runs.bytes.max(end - free.start) >= STEP {
                break;
            }
        }
        let bytes = runs.bytes;
        let length = end - free.start;
        let total = total.saturating_mul((bytes / length).max(1));
        let step = PrefetchStep {
            end,
            unread: std::iter::once(free.start..end).collect(),
            weight: bytes.max(length).max(STEP / 4),
            wanted: (self.reads, Instant::now()),
            arrivals: runs.announce(total),
        };
        self.all.insert(free.start, step);
    }
}

/// Collects the remote byte ranges that some reads need.
#[derive(Default)]
struct Runs {
    /// The ranges of each blob, each padded by [`NEAR`] so that nearby ones merge.
    by_blob: indexmap::IndexMap<usize, (BlobRef, RangeSet<u64>)>,
    bytes: u64,
}

impl Visitor for Runs {
    fn visit(&mut self, Extent { blob, offset, length }: Extent) {
        if blob.is_fetched() && length > 0 {
            let entry = self.by_blob.entry(Arc::as_ptr(&blob).addr());
            let (_, ranges) = entry.or_insert_with(|| (blob, RangeSet::new()));
            let padded = offset..offset + length + NEAR;
            self.bytes += ranges.gaps(&padded).map(|gap| gap.end - gap.start).sum::<u64>();
            ranges.insert(padded);
        }
    }

    fn wants_each_read(&self) -> bool {
        true
    }
}

impl Runs {
    fn announce(self, total: u64) -> Vec<Arc<dyn Prefetch>> {
        let mut arrivals = Vec::new();
        for (blob, ranges) in self.by_blob.into_values() {
            for range in ranges {
                arrivals.extend(blob.expect(range.start..range.end - NEAR, total));
            }
        }
        arrivals
    }
}

impl dyn Content + '_ {
    /// Reads like [`Content::read_at`], with read-ahead if the content is remote.
    pub fn read_long(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        match ReadAhead::of(self) {
            Some(ahead) => ahead.read(self, offset, buffer, 0),
            None => self.read_at(offset, buffer),
        }
    }

    /// Passes all of the content to `consume`, in order and in constant memory.
    pub fn stream(&self, mut consume: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
        const CHUNK: u64 = 1 << 20;
        let mut buffer = vec![0; CHUNK.min(self.len()) as usize];
        let ahead = ReadAhead::of(self);
        let mut offset = 0;
        while offset < self.len() {
            let chunk = &mut buffer[..self.step(offset, CHUNK) as usize];
            match &ahead {
                Some(ahead) => ahead.read(self, offset, chunk, self.len())?,
                None => self.read_at(offset, chunk)?,
            }
            consume(chunk)?;
            offset += chunk.len() as u64;
        }
        Ok(())
    }
}

#[cfg(all(test, feature = "remote"))]
mod tests {
    use crate::format::dtype::{Dtype, Spec};
    use crate::storage::remote::testing::Server;
    use crate::tensor::{Tensor, content};

    /// How many requests and bytes a whole read of a slice takes, with no cache.
    fn traffic(shape: [u64; 2], index: &str) -> (usize, u64) {
        let server = Server::new();
        let mut bytes = vec![0; (shape[0] * shape[1]) as usize];
        fastrand::Rng::with_seed(1).fill(&mut bytes);
        server.put("file", &bytes);
        let blob = server.root(None).join("file").open().unwrap();
        let slices = [content::stored(&blob), content::bytes(bytes)].map(|content| {
            Tensor { spec: Spec::new(Dtype::U8, shape), content }.slice(index).unwrap()
        });
        server.requests();
        let [remote, local] = slices.map(|slice| {
            let mut read = vec![0; slice.nbytes() as usize];
            slice.read_at(0, &mut read).unwrap();
            read
        });
        assert!(remote == local);
        let requests = server.requests();
        (requests.len(), requests.iter().map(|range| range.end - range.start).sum())
    }

    #[test]
    fn only_what_a_slice_needs_is_fetched_and_only_once() {
        let square = [8192, 8192];
        assert_eq!(traffic(square, "4096:4100"), (1, 128 << 10));
        assert_eq!(traffic(square, ":4096").1, 32 << 20);
        assert_eq!(traffic(square, "::2048"), (4, 4 * (128 << 10)));
        for index in [":,5", "::-1,::-7", ":"] {
            let (requests, bytes) = traffic(square, index);
            assert!(requests <= 32 && bytes == 64 << 20, "{index}: {requests}, {bytes}");
        }
    }
}
