//! Content gathered from other content by strides: slices, transposes and byte swaps.
//!
//! A read is cut into a few boxes. Each box is fetched in the source's own order: near runs with
//! one covering read, far runs with a read each.

use std::sync::Arc;

use crate::checkpoint::content::{self, Content, Shared};
use crate::error::Result;
use crate::format::dtype::Dtype;

/// The most that one covering read fetches: it stays in a core's cache while it is picked over.
const BLOCK: u64 = 256 << 10;
/// From a gap of this many bytes, another pread costs less than reading through.
const FAR: u64 = 8 << 10;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Axis {
    pub count: u64,
    pub stride: i64,
}

/// The elements at `first` plus multiples of the strides, all counted in elements and none empty,
/// in row-major order of `axes`. `None` if that would split a byte.
pub(crate) fn elements(
    source: &Shared,
    dtype: Dtype,
    first: u64,
    mut axes: Vec<Axis>,
) -> Option<Shared> {
    let run = take_run(&mut axes);
    for axis in &mut axes {
        axis.stride = dtype.bytes_of(axis.stride.unsigned_abs())? as i64 * axis.stride.signum();
    }
    axes.push(Axis { count: dtype.bytes_of(run)?, stride: 1 });
    Some(bytes(source, dtype.bytes_of(first)?, axes))
}

/// Takes off the innermost axes that are adjacent in the source, and gives their length.
fn take_run(axes: &mut Vec<Axis>) -> u64 {
    axes.retain(|axis| axis.count > 1);
    let mut run = 1;
    while let Some(axis) = axes.pop_if(|axis| axis.stride == run as i64) {
        run *= axis.count;
    }
    run
}

/// As [`elements`], counted in bytes.
pub(crate) fn bytes(source: &Shared, start: u64, mut axes: Vec<Axis>) -> Shared {
    let run = take_run(&mut axes);
    if axes.is_empty() {
        return content::range(source, start, run);
    }
    let mut length = run;
    let mut steps = Vec::with_capacity(axes.len());
    for axis in axes.iter().rev() {
        steps.push(Step { count: axis.count, from: axis.stride, to: length as i64 });
        length *= axis.count;
    }
    steps.reverse();
    Arc::new(Strided { source: source.clone(), start, run, steps, length })
}

/// An axis with its strides in bytes, in the source and in the result.
#[derive(Clone, Copy)]
struct Step {
    count: u64,
    from: i64,
    to: i64,
}

struct Strided {
    source: Shared,
    start: u64,
    /// The bytes that are adjacent in both source and result.
    run: u64,
    steps: Vec<Step>,
    length: u64,
}

impl Content for Strided {
    fn len(&self) -> u64 {
        self.length
    }

    fn read_at(&self, mut offset: u64, mut buffer: &mut [u8]) -> Result<()> {
        let mut block = Vec::new();
        while !buffer.is_empty() {
            let position = |step: &Step| offset / step.to as u64 % step.count;
            let from = self.steps.iter().map(|step| position(step) as i64 * step.from).sum::<i64>()
                + (self.start + offset % self.run) as i64;
            // The largest box that starts here and fits; failing that, a part of one run.
            let left = buffer.len() as u64;
            let fits =
                |step: &Step| offset.is_multiple_of(step.to as u64) && step.to as u64 <= left;
            let length = if let Some(outer) = self.steps.iter().position(fits) {
                let mut steps = self.steps[outer..].to_vec();
                let size = steps[0].to as u64;
                steps[0].count = (steps[0].count - position(&steps[0])).min(left / size);
                let length = steps[0].count * size;
                self.read_box(from, steps, buffer, &mut block)?;
                length
            } else {
                let length = left.min(self.run - offset % self.run);
                self.source.read_at(from as u64, &mut buffer[..length as usize])?;
                length
            };
            offset += length;
            buffer = &mut buffer[length as usize..];
        }
        Ok(())
    }
}

impl Strided {
    /// Turns the box so that it walks the source forwards, then gathers it.
    fn read_box(
        &self,
        mut from: i64,
        mut steps: Vec<Step>,
        out: &mut [u8],
        block: &mut Vec<u8>,
    ) -> Result<()> {
        let mut to = 0;
        steps.retain(|step| step.count > 1);
        for step in steps.iter_mut().filter(|step| step.from < 0) {
            from += step.from * (step.count - 1) as i64;
            to += step.to * (step.count - 1) as i64;
            (step.from, step.to) = (-step.from, -step.to);
        }
        steps.sort_by_key(|step| -step.from);
        self.gather(from, to, &steps, out, block)
    }

    /// The bytes of source that `steps` cover, if no gap in them is far.
    fn dense_span(&self, steps: &[Step]) -> Option<u64> {
        steps.iter().rev().try_fold(self.run, |span, step| {
            (step.from as u64 <= span + FAR).then(|| span + step.from as u64 * (step.count - 1))
        })
    }

    fn gather(
        &self,
        from: i64,
        to: i64,
        steps: &[Step],
        out: &mut [u8],
        block: &mut Vec<u8>,
    ) -> Result<()> {
        let Some((outer, inner)) = steps.split_first() else {
            return self.source.read_at(from as u64, &mut out[to as usize..][..self.run as usize]);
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
            let part = Step { count: group.min(outer.count - index), ..*outer };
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

fn scatter(block: &[u8], out: &mut [u8], to: i64, outer: Step, inner: &[Step], run: usize) {
    // Inlined with a constant length, each copy is a single move instead of a call.
    #[inline]
    fn copy(block: &[u8], out: &mut [u8], to: i64, step: Step, run: usize) {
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
