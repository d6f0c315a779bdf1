//! Content made of equal-sized records that are computed on demand.

use std::sync::Arc;

use super::content::{Content, ContentRef, Found};
use crate::error::Result;

/// How many records are made at a time: few enough that their inputs stay in a core's cache.
const BATCH: usize = 1 << 15;

/// `count` records of `width` bytes, each made from an equal share of `source`. `fill` writes whole
/// records, from the one it is given.
pub(crate) fn records(
    source: ContentRef,
    count: u64,
    width: usize,
    fill: impl Fn(u64, &mut [u8]) -> Result<()> + Send + Sync + 'static,
) -> ContentRef {
    Arc::new(Records { source, count, width, fill })
}

struct Records<F> {
    source: ContentRef,
    count: u64,
    width: usize,
    fill: F,
}

impl<F> Records<F> {
    /// About which offset and length of the source a range is made from.
    fn share_of_source(&self, offset: u64, length: u64) -> (u64, u64) {
        let whole = (self.count * self.width as u64).max(1);
        let scaled =
            |at| (u128::from(at) * u128::from(self.source.len()) / u128::from(whole)) as u64;
        (scaled(offset), scaled(offset + length) - scaled(offset))
    }
}

impl<F: Fn(u64, &mut [u8]) -> Result<()> + Send + Sync> Content for Records<F> {
    fn len(&self) -> u64 {
        self.count * self.width as u64
    }

    fn cost(&self, offset: u64, length: u64) -> u64 {
        let (start, in_source) = self.share_of_source(offset, length);
        self.source.cost(start, in_source).max(length)
    }

    fn visit_inputs(&self, offset: u64, length: u64, found: Found<'_>) {
        let (start, length) = self.share_of_source(offset, length);
        self.source.visit_inputs(start, length, found);
    }

    fn read_at(&self, mut offset: u64, mut buffer: &mut [u8]) -> Result<()> {
        while !buffer.is_empty() {
            let (first, skip) = (offset / self.width as u64, offset as usize % self.width);
            let mut length = (buffer.len() / self.width).min(BATCH) * self.width;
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
