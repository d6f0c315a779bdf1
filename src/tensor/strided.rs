//! Content gathered from other content by strides: slices, transposes and byte swaps.
//!
//! A read is split into a few rectangular parts, such as the end of one row, some whole rows, and the
//! start of another. Each part is fetched in the source's own order. Runs of bytes that are close
//! together share one read that covers them, and runs that are far apart get a read each.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::content::{self, Content, ContentRef, Visitor};
use crate::error::Result;
use crate::format::dtype::Dtype;

/// The most that one covering read fetches: it stays in a core's cache while it is picked over.
const BLOCK: u64 = 256 << 10;
/// About how much of a file the kernel fetches for a small read.
const READ_AHEAD: u64 = 64 << 10;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Axis {
    pub count: u64,
    pub stride: i64,
}

/// The elements at `first` plus multiples of the strides, all counted in elements and none empty,
/// in row-major order of `axes`. `None` if that would split a byte.
pub(crate) fn elements(
    source: &ContentRef,
    dtype: Dtype,
    first: u64,
    mut axes: Vec<Axis>,
) -> Option<ContentRef> {
    let run = take_run(&mut axes);
    for axis in &mut axes {
        axis.stride = dtype.bytes_of(axis.stride.unsigned_abs())? as i64 * axis.stride.signum();
    }
    axes.push(Axis { count: dtype.bytes_of(run)?, stride: 1 });
    Some(bytes(source, dtype.bytes_of(first)?, axes))
}

/// Removes the innermost axes that are contiguous in the source, and returns their total length.
pub(crate) fn take_run(axes: &mut Vec<Axis>) -> u64 {
    axes.retain(|axis| axis.count > 1);
    let mut run = 1;
    while let Some(axis) = axes.pop_if(|axis| axis.stride == run as i64) {
        run *= axis.count;
    }
    run
}

/// As [`elements`], counted in bytes.
pub(crate) fn bytes(source: &ContentRef, start: u64, mut axes: Vec<Axis>) -> ContentRef {
    let run = take_run(&mut axes);
    if axes.is_empty() {
        return content::range(source, start, run);
    }
    let mut length = run;
    let mut steps = Vec::with_capacity(axes.len());
    for axis in axes.iter().rev() {
        steps.push(StridedAxis { count: axis.count, from: axis.stride, to: length as i64 });
        length *= axis.count;
    }
    steps.reverse();
    let far = source.cost(start, 1);
    Arc::new(Strided { source: source.clone(), far, start, run, steps, length })
}

/// An axis with its strides in bytes, in the source and in the result.
#[derive(Clone, Copy)]
struct StridedAxis {
    count: u64,
    from: i64,
    to: i64,
}

struct Strided {
    source: ContentRef,
    /// The gap in bytes beyond which another request is cheaper than reading through.
    far: u64,
    start: u64,
    /// The length in bytes of a run, which is contiguous in both source and result.
    run: u64,
    steps: Vec<StridedAxis>,
    length: u64,
}

impl Content for Strided {
    fn len(&self) -> u64 {
        self.length
    }

    fn visit_inputs(&self, offset: u64, length: u64, visitor: &mut dyn Visitor) {
        if visitor.wants_each_read() {
            for Region { from, steps, length, .. } in self.parts(offset, length) {
                self.visit_reads(from, &steps, self.run.min(length), visitor);
            }
            return;
        }
        let reach = |step: &StridedAxis| step.from * (step.count - 1) as i64;
        let below: u64 = self.steps.iter().map(|step| reach(step).min(0).unsigned_abs()).sum();
        let span: u64 = self.steps.iter().map(|step| reach(step).unsigned_abs()).sum();
        self.source.visit_inputs(self.start - below, span + self.run, visitor);
    }

    fn read_at(&self, offset: u64, mut buffer: &mut [u8]) -> Result<()> {
        let mut block = Vec::new();
        for Region { from, to, steps, length } in self.parts(offset, buffer.len() as u64) {
            let out;
            (out, buffer) = buffer.split_at_mut(length as usize);
            self.gather(from, to, &steps, out, &mut block)?;
        }
        Ok(())
    }

    fn cost(&self, offset: u64, length: u64) -> u64 {
        let costs = self.parts(offset, length).map(|Region { from, steps, length, .. }| {
            let dense = |outer| Some((outer, self.dense_span(&steps[outer..])?));
            let (outer, span) =
                (0..steps.len()).find_map(dense).unwrap_or((steps.len(), self.run.min(length)));
            let requests: u64 = steps[..outer].iter().map(|step| step.count).product();
            // From a file that is not cached, the kernel also reads ahead into each gap.
            let stride =
                steps[..outer].last().filter(|_| self.source.extent(from as u64).is_some());
            let fetched = stride.map_or(0, |step| READ_AHEAD.min(step.from as u64));
            requests.saturating_mul(self.source.cost(from as u64, span).max(fetched)).max(length)
        });
        costs.fold(0, u64::saturating_add)
    }
}

/// A rectangular part of a read, with its axes flipped and sorted to walk the source forwards. With
/// no steps, it is one run or less.
struct Region {
    from: i64,
    to: i64,
    steps: Vec<StridedAxis>,
    length: u64,
}

impl Strided {
    /// The parts that make up a range, in order.
    fn parts(&self, mut offset: u64, length: u64) -> impl Iterator<Item = Region> {
        let end = offset + length;
        std::iter::from_fn(move || {
            let part = (offset < end).then(|| self.largest_part(offset, end - offset))?;
            offset += part.length;
            Some(part)
        })
    }

    fn largest_part(&self, offset: u64, most: u64) -> Region {
        let position = |step: &StridedAxis| offset / step.to as u64 % step.count;
        let mut from = self.steps.iter().map(|step| position(step) as i64 * step.from).sum::<i64>()
            + (self.start + offset % self.run) as i64;
        let fits =
            |step: &StridedAxis| offset.is_multiple_of(step.to as u64) && step.to as u64 <= most;
        let Some(outer) = self.steps.iter().position(fits) else {
            let length = most.min(self.run - offset % self.run);
            return Region { from, to: 0, steps: Vec::new(), length };
        };
        let mut steps = self.steps[outer..].to_vec();
        let size = steps[0].to as u64;
        steps[0].count = (steps[0].count - position(&steps[0])).min(most / size);
        let mut to = 0;
        let length = steps[0].count * size;
        steps.retain(|step| step.count > 1);
        for step in steps.iter_mut().filter(|step| step.from < 0) {
            from += step.from * (step.count - 1) as i64;
            to += step.to * (step.count - 1) as i64;
            (step.from, step.to) = (-step.from, -step.to);
        }
        steps.sort_by_key(|step| -step.from);
        Region { from, to, steps, length }
    }

    /// The length of source that `steps` span, or `None` if a gap is too large to read through.
    fn dense_span(&self, steps: &[StridedAxis]) -> Option<u64> {
        steps.iter().rev().try_fold(self.run, |span, step| {
            (step.from as u64 <= span + self.far)
                .then(|| span + step.from as u64 * (step.count - 1))
        })
    }

    fn visit_reads(&self, from: i64, steps: &[StridedAxis], run: u64, visitor: &mut dyn Visitor) {
        match (steps.split_first(), self.dense_span(steps)) {
            (None, _) => self.source.visit_inputs(from as u64, run, visitor),
            (_, Some(span)) => self.source.visit_inputs(from as u64, span, visitor),
            (Some((outer, inner)), None) => (0..outer.count as i64)
                .for_each(|index| self.visit_reads(from + outer.from * index, inner, run, visitor)),
        }
    }

    fn gather(
        &self,
        from: i64,
        to: i64,
        steps: &[StridedAxis],
        out: &mut [u8],
        block: &mut Vec<u8>,
    ) -> Result<()> {
        let Some((outer, inner)) = steps.split_first() else {
            let length = out.len().min(self.run as usize);
            return self.source.read_at(from as u64, &mut out[to as usize..][..length]);
        };
        let at = |index: u64| (from + outer.from * index as i64, to + outer.to * index as i64);
        let inner_span = self.dense_span(steps).and(self.dense_span(inner));
        let Some(inner_span) = inner_span.filter(|&span| span <= BLOCK / 2) else {
            return (0..outer.count)
                .map(at)
                .try_for_each(|(from, to)| self.gather(from, to, inner, out, block));
        };
        let group = (BLOCK - inner_span) / outer.from.max(1) as u64 + 1;
        for index in (0..outer.count).step_by(group as usize) {
            let part = StridedAxis { count: group.min(outer.count - index), ..*outer };
            let span = (inner_span + part.from as u64 * (part.count - 1)) as usize;
            if block.len() < span {
                block.resize(span, 0);
            }
            let (from, to) = at(index);
            self.source.read_at(from as u64, &mut block[..span])?;
            scatter(block, out, to, part, inner, self.run as usize);
        }
        Ok(())
    }
}

fn scatter(
    block: &[u8],
    out: &mut [u8],
    to: i64,
    outer: StridedAxis,
    inner: &[StridedAxis],
    run: usize,
) {
    // Inlined with a constant length, each copy is a single move instead of a call.
    #[inline]
    fn copy(block: &[u8], out: &mut [u8], to: i64, step: StridedAxis, run: usize) {
        for index in 0..step.count as i64 {
            out[(to + index * step.to) as usize..][..run]
                .copy_from_slice(&block[(index * step.from) as usize..][..run]);
        }
    }
    match (inner.split_first(), run) {
        (Some((&next, rest)), _) => {
            for index in 0..outer.count as i64 {
                let block = &block[(index * outer.from) as usize..];
                scatter(block, out, to + index * outer.to, next, rest, run);
            }
        }
        (None, 1) => copy(block, out, to, outer, 1),
        (None, 2) => copy(block, out, to, outer, 2),
        (None, 4) => copy(block, out, to, outer, 4),
        (None, 8) => copy(block, out, to, outer, 8),
        (None, _) => copy(block, out, to, outer, run),
    }
}
