//! Content made of equal-sized records that are computed on demand.

use std::sync::Arc;

use super::content::{Content, ContentRef, Visitor};
use crate::error::Result;

/// How many records are made at a time: few enough that their inputs stay in a core's cache.
pub(super) const BATCH: usize = 1 << 15;

/// Content that reads as `main`, and declares `other` as a second input. A read needs the
/// proportional range of `other` if `is_in_step`, and otherwise all of it.
pub(crate) fn alongside(main: &ContentRef, other: &ContentRef, is_in_step: bool) -> ContentRef {
    Arc::new(Alongside { main: main.clone(), other: other.clone(), is_in_step })
}

struct Alongside {
    main: ContentRef,
    other: ContentRef,
    is_in_step: bool,
}

impl Content for Alongside {
    fn len(&self) -> u64 {
        self.main.len()
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        self.main.read_at(offset, buffer)
    }

    fn cost(&self, offset: u64, length: u64) -> u64 {
        let main = self.main.cost(offset, length);
        // An input that is needed whole is read once, so a shorter read would not save its cost.
        if !self.is_in_step {
            return main;
        }
        let (start, length) = share_of(&*self.other, self.len(), offset, length);
        main.max(self.other.cost(start, length))
    }

    fn visit_inputs(&self, offset: u64, length: u64, visitor: &mut dyn Visitor) {
        self.main.visit_inputs(offset, length, visitor);
        let (offset, length) = if self.is_in_step { (offset, length) } else { (0, self.len()) };
        let (start, length) = share_of(&*self.other, self.len(), offset, length);
        self.other.visit_inputs(start, length, visitor);
    }
}

/// Maps a range of `whole` bytes proportionally onto `source`, as an offset and a length.
pub(super) fn share_of(source: &dyn Content, whole: u64, offset: u64, length: u64) -> (u64, u64) {
    let scaled = |at| (u128::from(at) * u128::from(source.len()) / u128::from(whole.max(1))) as u64;
    (scaled(offset), scaled(offset + length) - scaled(offset))
}

/// Content of `count` records of `width` bytes, each computed from an equal share of `source`.
/// `fill` writes whole records, starting at the index that it is given.
pub(crate) fn records(
    source: ContentRef,
    count: u64,
    width: usize,
    fill: impl Fn(u64, &mut [u8]) -> Result<()> + Send + Sync + 'static,
) -> ContentRef {
    in_batches(source, count, width, BATCH, fill)
}

/// As [`records`], but no call of `fill` crosses a multiple of `batch` records.
pub(crate) fn in_batches(
    source: ContentRef,
    count: u64,
    width: usize,
    batch: usize,
    fill: impl Fn(u64, &mut [u8]) -> Result<()> + Send + Sync + 'static,
) -> ContentRef {
    Arc::new(Records { source, count, width, batch, fill })
}

struct Records<F> {
    source: ContentRef,
    count: u64,
    width: usize,
    batch: usize,
    fill: F,
}

impl<F: Fn(u64, &mut [u8]) -> Result<()> + Send + Sync> Content for Records<F> {
    fn len(&self) -> u64 {
        self.count * self.width as u64
    }

    fn cost(&self, offset: u64, length: u64) -> u64 {
        let (start, in_source) = share_of(&*self.source, self.len(), offset, length);
        self.source.cost(start, in_source).max(length)
    }

    fn visit_inputs(&self, offset: u64, length: u64, visitor: &mut dyn Visitor) {
        let (start, length) = share_of(&*self.source, self.len(), offset, length);
        self.source.visit_inputs(start, length, visitor);
    }

    fn read_at(&self, mut offset: u64, mut buffer: &mut [u8]) -> Result<()> {
        while !buffer.is_empty() {
            let first = offset / self.width as u64;
            let skip = offset as usize % self.width;
            let rest_of_batch = self.batch - first as usize % self.batch;
            let mut length = (buffer.len() / self.width).min(rest_of_batch) * self.width;
            if skip == 0 && length > 0 {
                (self.fill)(first, &mut buffer[..length])?;
            } else {
                let mut record = vec![0; self.width];
                (self.fill)(first, &mut record)?;
                length = buffer.len().min(self.width - skip);
                buffer[..length].copy_from_slice(&record[skip..][..length]);
            }
            offset += length as u64;
            buffer = &mut buffer[length..];
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tensor::content;
    use crate::tensor::strided::{self, Axis};

    #[test]
    fn reading_two_in_step_costs_as_much_as_the_dearer() {
        let cheap = content::bytes(vec![0; 100]);
        let scattered = vec![Axis { count: 100, stride: 1000 }];
        let dear = strided::bytes(&content::bytes(vec![0; 100_000]), 0, scattered);
        assert!(dear.cost(0, 100) > cheap.cost(0, 100));
        for [main, other] in [[&cheap, &dear], [&dear, &cheap]] {
            assert_eq!(alongside(main, other, true).cost(0, 100), dear.cost(0, 100));
        }
    }
}
