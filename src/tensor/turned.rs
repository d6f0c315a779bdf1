//! Transposes that a computation goes through in order, a little at a time.
//!
//! Any row of a transpose takes a read for each column. So many rows are turned at once, as a band,
//! and kept for the reads that follow.

use std::sync::Arc;

use super::content::{Content, ContentRef, Found};
use super::kept::Kept;
use super::{Tensor, array};
use crate::error::Result;
use crate::storage::local::FILE_REQUEST;

const BAND: u64 = 4 << 20;
/// A part of a row that is shorter than this is read by itself.
const SHORT: u64 = 256;

impl Tensor {
    /// With its last two axes swapped. It has that many, and its elements are whole bytes.
    pub(crate) fn turned(&self) -> Self {
        let (mut spec, last) = (self.spec.clone(), self.shape().len() - 1);
        let mut strides = array::dense_strides(spec.dtype, spec.shape.iter().copied().rev());
        strides.reverse();
        strides.swap(last - 1, last);
        spec.shape.swap(last - 1, last);
        let row = spec.shape[last].saturating_mul(spec.dtype.width());
        let Self { spec, content } = array::tensor(&self.content, spec, 0, &strides, false);
        Self { spec, content: Arc::new(Banded { content, row, bands: Kept::new() }) }
    }
}

struct Banded {
    content: ContentRef,
    /// The bytes in a row.
    row: u64,
    bands: Kept,
}

impl Content for Banded {
    fn len(&self) -> u64 {
        self.content.len()
    }

    fn read_at(&self, mut offset: u64, mut buffer: &mut [u8]) -> Result<()> {
        if (buffer.len() as u64) < SHORT.min(self.row) && !self.bands.has(offset / BAND) {
            return self.content.read_at(offset, buffer);
        }
        while !buffer.is_empty() {
            let (start, skip) = (offset / BAND * BAND, (offset % BAND) as usize);
            let length = BAND.min(self.len() - start);
            let band =
                self.bands.get(offset / BAND, length, || self.content.read_vec(start, length))?;
            let part;
            (part, buffer) = buffer.split_at_mut(buffer.len().min(band.len() - skip));
            part.copy_from_slice(&band[skip..][..part.len()]);
            offset += part.len() as u64;
        }
        Ok(())
    }

    // A band is paid for once, however its reads are cut up.
    fn cost(&self, _: u64, length: u64) -> u64 {
        FILE_REQUEST + length
    }

    fn visit_inputs(&self, offset: u64, length: u64, found: Found<'_>) {
        let (start, end) = (offset / BAND * BAND, (offset + length).next_multiple_of(BAND));
        self.content.visit_inputs(start, end.min(self.len()) - start, found);
    }
}
