//! Gathering by a list of indices: Python's advanced indexing with lists and masks.
//!
//! Source offsets (places) are computed for many runs at a time. Runs that lie close together are
//! fetched by one covering read, and the rest by a read each.

use std::ops::Range;
use std::sync::Arc;

use super::Tensor;
use super::content::{self, Content, ContentRef, Visitor};
use super::strided::{Axis, take_run};
use crate::error::Result;
use crate::format::dtype::Spec;

/// How many source offsets are computed at a time.
const WINDOW: u64 = 1 << 15;
/// The most that one covering read fetches: a whole row of most matrices, since a list of columns
/// can be in any order.
const COVER: u64 = 4 << 20;
/// The cost of computing one source offset and copying from it.
const COST_OF_PLACE: u64 = 32;
/// The most windows that the cost is estimated from.
const SAMPLES: u64 = 16;

impl Tensor {
    /// The elements at each of `picks` plus multiples of the strides, all counted in elements and
    /// within this tensor, whose elements are whole bytes. They come in row-major order of
    /// `before`, `picks` and `after`, and make up `shape`.
    pub(crate) fn gather(
        &self,
        shape: &[u64],
        before: &[Axis],
        picks: Arc<[i64]>,
        after: &[Axis],
    ) -> Self {
        let spec = Spec::new(self.dtype(), shape);
        if spec.shape.contains(&0) {
            return Self { spec, content: content::bytes([]) };
        }
        let width = self.dtype().width();
        let mut after = after.to_vec();
        let run = take_run(&mut after) * width;
        let even = |axes: Vec<Axis>| axes.into_iter().map(Level::Even);
        let levels: Vec<_> =
            even(before.to_vec()).chain([Level::Listed(picks)]).chain(even(after)).collect();
        let runs = levels.iter().map(Level::count).product();
        let source = self.content.clone();
        let far = self.content.cost(0, 1);
        let mut gathered = Gathered { source, far, width, levels, run, runs, cost_of_run: 0 };
        gathered.cost_of_run = gathered.estimate_cost_of_run();
        Self { spec, content: Arc::new(gathered) }
    }
}

/// An axis of the result: evenly strided, or an explicit list of offsets.
enum Level {
    Even(Axis),
    Listed(Arc<[i64]>),
}

impl Level {
    fn count(&self) -> u64 {
        match self {
            Self::Even(axis) => axis.count,
            Self::Listed(picks) => picks.len() as u64,
        }
    }

    fn at(&self, index: u64) -> i64 {
        match self {
            Self::Even(axis) => index as i64 * axis.stride,
            Self::Listed(picks) => picks[index as usize],
        }
    }
}

struct Gathered {
    source: ContentRef,
    /// The gap in bytes beyond which another request is cheaper than reading through.
    far: u64,
    width: u64,
    levels: Vec<Level>,
    /// The length in bytes of a run, which is contiguous in both source and result.
    run: u64,
    runs: u64,
    cost_of_run: u64,
}

/// One read of the source, and the range of the `places` list that it covers.
struct Request {
    bytes: Range<u64>,
    places: Range<usize>,
}

impl Gathered {
    /// The source byte offset at which each of `runs` starts.
    fn places(&self, runs: Range<u64>) -> Vec<u64> {
        let count = (runs.end - runs.start) as usize;
        let mut places = Vec::with_capacity(count);
        let mut indices = vec![0; self.levels.len()];
        let mut rest = runs.start;
        for (index, level) in indices.iter_mut().zip(&self.levels).rev() {
            (*index, rest) = (rest % level.count(), rest / level.count());
        }
        let last = self.levels.len() - 1;
        let inner = &self.levels[last];
        while places.len() < count {
            let outer = self.levels[..last].iter().zip(&indices);
            let base: i64 = outer.map(|(level, &index)| level.at(index)).sum();
            let end = inner.count().min(indices[last] + (count - places.len()) as u64);
            let place = |index| (base + inner.at(index)) as u64 * self.width;
            places.extend((indices[last]..end).map(place));
            indices[last] = 0;
            for (index, level) in indices[..last].iter_mut().zip(&self.levels[..last]).rev() {
                *index += 1;
                if *index < level.count() {
                    break;
                }
                *index = 0;
            }
        }
        places
    }

    /// Groups consecutive `places` that lie close together into one request each.
    fn stretches(&self, places: &[u64]) -> Vec<Request> {
        let mut stretches = Vec::new();
        let mut first = 0;
        while first < places.len() {
            let mut low = places[first];
            let mut high = places[first];
            let mut end = first + 1;
            for &at in &places[end..] {
                let span = high.max(at) - low.min(at);
                if span > high - low + self.run + self.far || span + self.run > COVER {
                    break;
                }
                (low, high, end) = (low.min(at), high.max(at), end + 1);
            }
            stretches.push(Request { bytes: low..high + self.run, places: first..end });
            first = end;
        }
        stretches
    }

    /// Plans the reads for `places`. Unsorted offsets give many short stretches, so those are
    /// merged wherever one read costs less: first all together, then recursively by halves.
    fn requests(&self, places: &[u64]) -> Vec<Request> {
        let stretches = self.stretches(places);
        let mut requests = Vec::new();
        let mut waiting = vec![&stretches[..]];
        while let Some(part) = waiting.pop() {
            let mut start = u64::MAX;
            let mut end = 0;
            let mut separately = 0;
            for Request { bytes, .. } in part {
                (start, end) = (start.min(bytes.start), end.max(bytes.end));
                separately += bytes.end - bytes.start + self.far;
            }
            if part.len() == 1 || end - start <= COVER.min(separately - self.far) {
                let places = part[0].places.start..part[part.len() - 1].places.end;
                requests.push(Request { bytes: start..end, places });
            } else {
                let (earlier, later) = part.split_at(part.len() / 2);
                waiting.extend([later, earlier]);
            }
        }
        requests
    }

    fn estimate_cost_of_run(&self) -> u64 {
        let window = WINDOW.min(self.runs);
        let samples =
            if window == self.runs { 1 } else { (self.runs / WINDOW / 8).clamp(2, SAMPLES) };
        let costs = (0..samples).map(|sample| {
            let first = (self.runs - window) / (samples - 1).max(1) * sample;
            let places = self.places(first..first + window);
            let cost =
                |Request { bytes, .. }| self.source.cost(bytes.start, bytes.end - bytes.start);
            self.requests(&places).into_iter().map(cost).sum::<u64>()
        });
        costs.sum::<u64>().div_ceil(samples * window).max(self.run) + COST_OF_PLACE
    }

    fn read_runs(&self, first: u64, out: &mut [u8], block: &mut Vec<u8>) -> Result<()> {
        let run = self.run as usize;
        let all = self.places(first..first + (out.len() / run) as u64);
        for Request { bytes, places } in self.requests(&all) {
            let out = &mut out[places.start * run..places.end * run];
            if places.len() == 1 {
                self.source.read_at(bytes.start, out)?;
                continue;
            }
            let span = (bytes.end - bytes.start) as usize;
            if block.len() < span {
                block.resize(span, 0);
            }
            self.source.read_at(bytes.start, &mut block[..span])?;
            pick(block, bytes.start, &all[places], out, run);
        }
        Ok(())
    }
}

/// Copies the run at each of `places` to `out`. `block` holds the source from byte `start` on.
fn pick(block: &[u8], start: u64, places: &[u64], out: &mut [u8], run: usize) {
    // Inlined with a constant length, each copy is a single move instead of a call.
    #[inline]
    fn copy(block: &[u8], start: u64, places: &[u64], out: &mut [u8], run: usize) {
        for (number, place) in places.iter().enumerate() {
            out[number * run..][..run].copy_from_slice(&block[(place - start) as usize..][..run]);
        }
    }
    match run {
        1 => copy(block, start, places, out, 1),
        2 => copy(block, start, places, out, 2),
        4 => copy(block, start, places, out, 4),
        8 => copy(block, start, places, out, 8),
        _ => copy(block, start, places, out, run),
    }
}

impl Content for Gathered {
    fn len(&self) -> u64 {
        self.runs * self.run
    }

    fn visit_inputs(&self, offset: u64, length: u64, visitor: &mut dyn Visitor) {
        if !visitor.wants_each_read() {
            return self.source.visit_inputs(0, self.source.len(), visitor);
        }
        let first = offset / self.run;
        let end = (offset + length).div_ceil(self.run);
        if end - first == 1 {
            let start = self.places(first..end)[0] + offset % self.run;
            return self.source.visit_inputs(start, length, visitor);
        }
        for first in (first..end).step_by(WINDOW as usize) {
            for Request { bytes, .. } in self.requests(&self.places(first..end.min(first + WINDOW)))
            {
                self.source.visit_inputs(bytes.start, bytes.end - bytes.start, visitor);
            }
        }
    }

    fn read_at(&self, mut offset: u64, mut buffer: &mut [u8]) -> Result<()> {
        let mut block = Vec::new();
        while !buffer.is_empty() {
            let first = offset / self.run;
            let skip = offset % self.run;
            let left = buffer.len() as u64;
            let out;
            if skip == 0 && left >= self.run {
                let length = WINDOW.min(left / self.run) * self.run;
                (out, buffer) = buffer.split_at_mut(length as usize);
                self.read_runs(first, out, &mut block)?;
            } else {
                (out, buffer) = buffer.split_at_mut(left.min(self.run - skip) as usize);
                self.source.read_at(self.places(first..first + 1)[0] + skip, out)?;
            }
            offset += out.len() as u64;
        }
        Ok(())
    }

    fn cost(&self, _: u64, length: u64) -> u64 {
        (u128::from(length) * u128::from(self.cost_of_run) / u128::from(self.run)) as u64
    }
}
