//! Content: anything with a length and a `read_at`.

use std::sync::Arc;

use indexmap::IndexMap;

use super::channel::Channel;
use super::checksum::Checksum;
use super::overflow::Overflow;
use crate::error::{Defect, Error, Kind, Result, Unusable};
use crate::format::json;
use crate::storage::BlobRef;
use crate::storage::local::FILE_REQUEST;

pub(crate) type ContentRef = Arc<dyn Content>;

/// A progress callback, given the bytes done and the total. An error from it stops the work.
pub(crate) type Progress<'a> = &'a mut dyn FnMut(u64, u64) -> Result<()>;

/// The fixed cost of one read from memory. Costs are counted in bytes read and copied.
pub(crate) const MEMORY_REQUEST: u64 = 128;
/// The target cost of one step of a long job, which bounds how long an interruption takes.
pub(crate) const STEP_COST: u64 = 16 << 20;

/// A visitor over the inputs of a content. `visit` is called with each stored run.
pub(crate) trait Visitor {
    fn visit(&mut self, run: Extent);

    /// Whether to report the exact runs that would be read, though there may be millions. Otherwise
    /// one covering run may stand for many.
    fn wants_each_read(&self) -> bool {
        false
    }

    /// Whether to report checksummed content to `visit_checked`, instead of the runs under it.
    fn wants_checksums(&self) -> bool {
        false
    }

    /// Called when checksummed `bytes` are read from `offset` on.
    fn visit_checked(&mut self, _bytes: &ContentRef, _checksum: &Arc<Checksum>, _offset: u64) {}

    /// Whether to report pending passes to `visit_pass`, and skip the inputs of finished ones.
    fn wants_passes(&self) -> bool {
        false
    }

    fn visit_pass(&mut self, _pass: &dyn PendingPass) {}

    /// Called when a user's function makes the bytes.
    fn visit_function(&mut self) {}

    /// Called when the bytes are those of a transpose.
    fn visit_transpose(&mut self) {}

    /// Called with what is told if a step makes a finite value infinite.
    fn visit_overflow(&mut self, _overflow: &Arc<Overflow>) {}

    /// Whether to descend into the inputs of an edit or a slice.
    fn enters(&mut self, _step: EditStep) -> bool {
        true
    }
}

/// A [pass](super::pass) over a tensor that a read needs, and that has not run yet.
pub(crate) trait PendingPass {
    fn run(&self, progress: Progress<'_>) -> Result<()>;
}

/// An edit or a slice of a tensor.
#[derive(Clone, Copy)]
pub(crate) struct EditStep {
    /// The number of steps behind the result, including this one.
    pub count: u64,
    /// Whether it takes only a part of the tensor.
    pub is_slice: bool,
}

impl<F: FnMut(Extent)> Visitor for F {
    fn visit(&mut self, run: Extent) {
        self(run);
    }
}

pub(crate) trait Content: Send + Sync {
    fn len(&self) -> u64;

    /// Fills all of `buffer`. The caller keeps the range within [`Content::len`].
    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()>;

    /// Estimates the cost of a read, from the underlying bytes and requests that it needs.
    fn cost(&self, _offset: u64, length: u64) -> u64 {
        FILE_REQUEST + length
    }

    /// Reports to `visitor` each stored run that a read of this range may depend on.
    fn visit_inputs(&self, offset: u64, length: u64, visitor: &mut dyn Visitor);

    /// Where the bytes from `offset` on are stored, if they are stored verbatim.
    fn extent(&self, _offset: u64) -> Option<Extent> {
        None
    }

    /// The parts of this content that are each one stored run, in order, with their start offsets.
    fn stored_runs(&self) -> Vec<(u64, Extent)> {
        let whole = self.extent(0).filter(|run| run.length == self.len());
        whole.map(|run| (0, run)).into_iter().collect()
    }

    /// The parts of this content that are transposes, in order, with their start offsets. A writer
    /// can copy those far faster in tiles.
    fn transposes(&self) -> Vec<(u64, Transpose)> {
        Vec::new()
    }

    /// The parts of this content that are [byproducts](super::byproduct), in order.
    fn byproducts(&self) -> Vec<(std::ops::Range<u64>, Arc<Channel>)> {
        Vec::new()
    }

    /// Itself, if its type matters to what is computed from it.
    fn as_any(&self) -> Option<&dyn std::any::Any> {
        None
    }

    /// Whether reading needs no pass first. False only for a small file, such as statistics, whose
    /// pass has not run yet.
    fn is_ready(&self) -> bool {
        true
    }
}

/// A contiguous byte range of a blob.
#[derive(Clone)]
pub(crate) struct Extent {
    pub blob: BlobRef,
    pub offset: u64,
    pub length: u64,
}

/// A row-major array that is stored with its axes in another order.
#[derive(Clone)]
pub(crate) struct Transpose {
    pub stored: ContentRef,
    /// The shape of the result. It has at least two sizes, and none is zero.
    pub shape: Box<[u64]>,
    /// For each axis of the result, its position in `stored`, which is row-major too.
    pub order: Box<[usize]>,
}

impl dyn Content + '_ {
    /// The extent that holds all of this content verbatim, if there is one.
    pub fn plain(&self) -> Option<Extent> {
        self.extent(0).filter(|extent| extent.length == self.len())
    }

    /// As [`Content::extent`], with those that follow it in the same blob, up to `most` bytes.
    pub fn joined_extent(&self, offset: u64, most: u64) -> Option<Extent> {
        let most = most.min(self.len() - offset);
        let mut run = self.extent(offset)?;
        while run.length < most
            && let Some(next) = self.extent(offset + run.length)
            && Arc::ptr_eq(&next.blob, &run.blob)
            && next.offset == run.offset + run.length
        {
            run.length += next.length;
        }
        Some(Extent { length: run.length.min(most), ..run })
    }

    /// The blobs that this content reads, each listed once with the first run that is used.
    pub fn inputs(&self) -> Vec<Extent> {
        let mut inputs = IndexMap::new();
        self.visit_inputs(0, self.len(), &mut |extent: Extent| {
            inputs.entry(Arc::as_ptr(&extent.blob).addr()).or_insert(extent);
        });
        inputs.into_values().collect()
    }

    /// Whether any of it comes over a network.
    pub fn is_fetched(&self) -> bool {
        let mut is_fetched = false;
        self.visit_inputs(0, self.len(), &mut |run: Extent| is_fetched |= run.blob.is_fetched());
        is_fetched
    }

    /// Fails if a blob that it comes from has changed.
    pub fn check_unchanged(&self) -> Result<()> {
        self.inputs().iter().try_for_each(|input| input.blob.check_unchanged())
    }

    /// The length of the next step of work from `offset`, at most `most` bytes. A step that is
    /// shortened for its cost is a whole number of elements of any dtype.
    pub fn step(&self, offset: u64, most: u64) -> u64 {
        const GRAIN: u64 = 96;
        let mut length = most.min(self.len() - offset);
        let mut cost = self.cost(offset, length);
        while cost > STEP_COST && length > GRAIN {
            let half = (length / 2).next_multiple_of(GRAIN);
            let half_cost = self.cost(offset, half);
            // A few rows of a transpose cost as much as many, so cutting them only adds work.
            if half_cost > cost / 4 * 3 && cost <= 8 * STEP_COST {
                break;
            }
            (length, cost) = (half, half_cost);
        }
        length
    }

    /// Checks that a range from outside the crate is within bounds.
    pub fn check_range(&self, offset: u64, length: usize) -> Result<()> {
        if offset.checked_add(length as u64).is_none_or(|end| end > self.len()) {
            return Err(Error::invalid(format!(
                "cannot read {length} bytes at offset {offset} of {}",
                self.len()
            )));
        }
        Ok(())
    }

    /// Compares all of it with `other`, in constant memory.
    pub fn has_same_bytes(&self, other: &dyn Content) -> Result<bool> {
        const CHUNK: u64 = 1 << 20;
        if self.len() != other.len() {
            return Ok(false);
        }
        for offset in (0..self.len()).step_by(CHUNK as usize) {
            let length = CHUNK.min(self.len() - offset);
            if self.read_vec(offset, length)? != other.read_vec(offset, length)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Parses a whole JSON file, unless it is over the limit.
    pub fn read_json<T>(&self, parse: fn(&[u8]) -> Result<T, Defect>) -> Result<T, Unusable> {
        json::check_length(self.len())?;
        Ok(parse(&self.read_vec(0, self.len())?)?)
    }

    /// The first `most` bytes, or all if there are fewer.
    pub fn read_start(&self, most: u64) -> Result<Vec<u8>> {
        self.read_vec(0, most.min(self.len()))
    }

    pub fn read_vec(&self, offset: u64, length: u64) -> Result<Vec<u8>> {
        let mut bytes = bytemuck::allocation::try_zeroed_vec(length as usize).map_err(|()| {
            Error::new(Kind::OutOfMemory, format!("cannot allocate {length} bytes"))
        })?;
        self.read_at(offset, &mut bytes)?;
        Ok(bytes)
    }
}

/// All of a blob.
pub(crate) fn stored(blob: &BlobRef) -> ContentRef {
    Arc::new(Stored(blob.clone()))
}

struct Stored(BlobRef);

impl Content for Stored {
    fn len(&self) -> u64 {
        self.0.version().size
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        self.0.read_at(offset, buffer)
    }

    fn cost(&self, _: u64, length: u64) -> u64 {
        self.0.request_cost() + length
    }

    fn visit_inputs(&self, offset: u64, length: u64, visitor: &mut dyn Visitor) {
        visitor.visit(Extent { blob: self.0.clone(), offset, length });
    }

    fn extent(&self, offset: u64) -> Option<Extent> {
        Some(Extent { blob: self.0.clone(), offset, length: self.len() - offset })
    }
}

/// Content held in memory.
pub(crate) fn bytes(bytes: impl Into<Vec<u8>>) -> ContentRef {
    Arc::new(Bytes(bytes.into()))
}

struct Bytes(Vec<u8>);

impl Content for Bytes {
    fn len(&self) -> u64 {
        self.0.len() as u64
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        buffer.copy_from_slice(&self.0[offset as usize..][..buffer.len()]);
        Ok(())
    }

    fn cost(&self, _: u64, length: u64) -> u64 {
        MEMORY_REQUEST + length
    }

    fn visit_inputs(&self, _: u64, _: u64, _: &mut dyn Visitor) {}
}

/// `length` bytes of `whole`, from `start`.
pub(crate) fn range(whole: &ContentRef, start: u64, length: u64) -> ContentRef {
    Arc::new(Range { whole: whole.clone(), start, length })
}

struct Range {
    whole: ContentRef,
    start: u64,
    length: u64,
}

impl Content for Range {
    fn len(&self) -> u64 {
        self.length
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        self.whole.read_at(self.start + offset, buffer)
    }

    fn cost(&self, offset: u64, length: u64) -> u64 {
        self.whole.cost(self.start + offset, length)
    }

    fn visit_inputs(&self, offset: u64, length: u64, visitor: &mut dyn Visitor) {
        self.whole.visit_inputs(self.start + offset, length, visitor);
    }

    fn extent(&self, offset: u64) -> Option<Extent> {
        let extent = self.whole.extent(self.start + offset)?;
        Some(Extent { length: extent.length.min(self.length - offset), ..extent })
    }
}

/// `parts`, one after another.
pub(crate) fn concat(parts: impl IntoIterator<Item = ContentRef>) -> ContentRef {
    let mut joined = Concat { parts: Vec::new(), length: 0 };
    for part in parts.into_iter().filter(|part| part.len() > 0) {
        let start = joined.length;
        joined.length += part.len();
        joined.parts.push((start, part));
    }
    Arc::new(joined)
}

struct Concat {
    /// The parts with their start offsets. No part is empty.
    parts: Vec<(u64, ContentRef)>,
    length: u64,
}

impl Concat {
    /// The parts from the one that holds `offset` on.
    fn from(&self, offset: u64) -> &[(u64, ContentRef)] {
        &self.parts[self.parts.partition_point(|(start, _)| *start <= offset).saturating_sub(1)..]
    }

    /// The parts that a range touches, each with the offset and length of its share.
    fn within(
        &self,
        offset: u64,
        length: u64,
    ) -> impl ExactSizeIterator<Item = (&ContentRef, u64, u64)> {
        let parts = self.from(offset);
        let end = offset + length;
        parts[..parts.partition_point(|(start, _)| *start < end)].iter().map(
            move |(start, part)| {
                let skip = offset.saturating_sub(*start);
                (part, skip, part.len().min(end - start) - skip)
            },
        )
    }
}

impl Content for Concat {
    fn len(&self) -> u64 {
        self.length
    }

    fn read_at(&self, mut offset: u64, mut buffer: &mut [u8]) -> Result<()> {
        for (start, part) in self.from(offset) {
            if buffer.is_empty() {
                break;
            }
            let count = (start + part.len() - offset).min(buffer.len() as u64);
            let (now, rest) = buffer.split_at_mut(count as usize);
            part.read_at(offset - start, now)?;
            (offset, buffer) = (offset + count, rest);
        }
        Ok(())
    }

    // A range with too many parts gets the maximum cost, so that cutting a million tiny parts into
    // steps does not sum them all each time.
    fn cost(&self, offset: u64, length: u64) -> u64 {
        let parts = self.within(offset, length);
        if parts.len() as u64 > STEP_COST / FILE_REQUEST {
            return u64::MAX;
        }
        parts.map(|(part, offset, length)| part.cost(offset, length)).fold(0, u64::saturating_add)
    }

    fn visit_inputs(&self, offset: u64, length: u64, visitor: &mut dyn Visitor) {
        for (part, offset, length) in self.within(offset, length) {
            part.visit_inputs(offset, length, visitor);
        }
    }

    fn extent(&self, offset: u64) -> Option<Extent> {
        let (start, part) = self.from(offset).first()?;
        part.extent(offset - start)
    }

    fn stored_runs(&self) -> Vec<(u64, Extent)> {
        self.parts.iter().filter_map(|(start, part)| Some((*start, part.plain()?))).collect()
    }

    fn transposes(&self) -> Vec<(u64, Transpose)> {
        let of_part = |(start, part): &(u64, ContentRef)| {
            let start = *start;
            part.transposes().into_iter().map(move |(at, transpose)| (start + at, transpose))
        };
        self.parts.iter().flat_map(of_part).collect()
    }

    fn byproducts(&self) -> Vec<(std::ops::Range<u64>, Arc<Channel>)> {
        let mut found = Vec::new();
        for (start, part) in &self.parts {
            let own = part.byproducts().into_iter();
            found.extend(own.map(|(at, channel)| (start + at.start..start + at.end, channel)));
        }
        found
    }
}

/// Text that `render` makes again for each read, so that only its length stays in memory.
pub(crate) fn rendered(render: impl Fn() -> String + Send + Sync + 'static) -> ContentRef {
    Arc::new(Rendered { length: render().len() as u64, render })
}

struct Rendered<F> {
    length: u64,
    render: F,
}

impl<F: Fn() -> String + Send + Sync> Content for Rendered<F> {
    fn len(&self) -> u64 {
        self.length
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        Bytes((self.render)().into_bytes()).read_at(offset, buffer)
    }

    fn visit_inputs(&self, _: u64, _: u64, _: &mut dyn Visitor) {}
}

impl std::fmt::Debug for dyn Content {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "Content({} bytes)", self.len())
    }
}
