//! Transposes that a computation goes through in order, a little at a time.
//!
//! Any row of a transpose takes a read for each column. So many rows are turned at once, as a band,
//! and kept for the reads that follow.

use std::ops::Range;
use std::sync::Arc;

use super::content::{self, Content, ContentRef, Found, Transpose};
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
        let turned = array::tensor(&self.content, spec, 0, &strides, false);
        let (rows, columns) = (turned.shape()[last - 1], turned.shape()[last]);
        let row = columns.saturating_mul(self.dtype().width());
        if self.nbytes() == 0 || row > BAND {
            return turned;
        }
        let (stored, in_order, bands) = (self.content.clone(), turned.content, Kept::new());
        let banded = Banded { stored, in_order, rows, columns, row, bands };
        Self { spec: turned.spec, content: Arc::new(banded) }
    }
}

struct Banded {
    stored: ContentRef,
    in_order: ContentRef,
    /// Of each matrix, once it is turned.
    rows: u64,
    columns: u64,
    /// The bytes in a row.
    row: u64,
    /// By the offset at which each starts.
    bands: Kept,
}

impl Banded {
    /// The bytes of the band that has `offset`. A band is whole rows of one matrix.
    fn band_at(&self, offset: u64) -> Range<u64> {
        let (matrix, most) = (self.rows * self.row, BAND / self.row * self.row);
        let (matrix_start, start) = (offset / matrix * matrix, offset % matrix / most * most);
        matrix_start + start..matrix_start + matrix.min(start + most)
    }

    fn turn(&self, band: &Range<u64>) -> Result<Vec<u8>> {
        let (matrix, length) = (self.rows * self.row, band.end - band.start);
        let stored = content::range(&self.stored, band.start / matrix * matrix, matrix);
        let transpose = Transpose { stored, shape: [self.rows, self.columns].into() };
        let (top, mut bytes) = (band.start % matrix / self.row, vec![0; length as usize]);
        transpose.read_tile(&[top, 0], &[length / self.row, self.columns], &mut bytes)?;
        Ok(bytes)
    }
}

impl Content for Banded {
    fn len(&self) -> u64 {
        self.in_order.len()
    }

    fn read_at(&self, mut offset: u64, mut buffer: &mut [u8]) -> Result<()> {
        let is_short = (buffer.len() as u64) < SHORT.min(self.row);
        if is_short && !self.bands.has(self.band_at(offset).start) {
            return self.in_order.read_at(offset, buffer);
        }
        while !buffer.is_empty() {
            let band = self.band_at(offset);
            let bytes = self.bands.get(band.start, band.end - band.start, || self.turn(&band))?;
            let part;
            (part, buffer) = buffer.split_at_mut(buffer.len().min((band.end - offset) as usize));
            part.copy_from_slice(&bytes[(offset - band.start) as usize..][..part.len()]);
            offset += part.len() as u64;
        }
        Ok(())
    }

    // A band is paid for once, however its reads are cut up.
    fn cost(&self, _: u64, length: u64) -> u64 {
        FILE_REQUEST + length
    }

    fn visit_inputs(&self, offset: u64, length: u64, found: Found<'_>) {
        if length > 0 {
            let (start, end) = (self.band_at(offset).start, self.band_at(offset + length - 1).end);
            self.in_order.visit_inputs(start, end - start, found);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::format::dtype::{Dtype, Spec};

    #[test]
    fn matrices_of_several_bands() {
        let (rows, columns) = (1100, 1001);
        let stored: Vec<u32> = (0..2 * rows * columns).collect();
        let content = content::bytes(bytemuck::cast_slice(&stored).to_vec());
        let shape = [2, columns, rows].map(u64::from);
        let turned = Tensor { spec: Spec::new(Dtype::U32, shape), content }.turned();
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..40 {
            let first = random.u32(..stored.len() as u32);
            let most = 1 << random.u32(1..21);
            let count = random.u32(1..most).min(stored.len() as u32 - first);
            let expected = (first..first + count).map(|place| {
                let (matrix, row) = (place / columns / rows, place / columns % rows);
                (matrix * columns + place % columns) * rows + row
            });
            let found = turned.stored::<u32>(first.into(), count as usize).unwrap();
            assert!(found.into_iter().eq(expected));
        }
    }
}
