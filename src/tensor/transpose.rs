//! Transposes: tensors whose axes are stored in another order.
//!
//! A slice, cast or transpose of a transpose is still a transpose, so that a writer can copy it in
//! tiles. Other readers go in order, where each row would take one read for each column. So many
//! rows are transposed at once, as a band, and cached for the reads that follow.

use std::ops::Range;
use std::sync::Arc;

use super::Tensor;
use super::content::{Content, ContentRef, Transpose, Visitor};
use super::lru::LruCache;
use super::tiles::position;
use crate::error::Result;
use crate::format::dtype::Spec;

/// The bounds on a band's size in bytes.
pub(super) const BAND: Range<u64> = 4 << 20..16 << 20;
/// Within those bounds, a band is sized so that its stored runs are this many bytes long.
const RUN: u64 = 4096;
/// A partial row of fewer bytes than this is read directly, without making a band.
const SHORT: u64 = 256;

/// These methods need a dtype whose elements are whole bytes.
impl Tensor {
    /// Reverses the axes, like NumPy's `.T`.
    pub(crate) fn transposed(&self) -> Self {
        self.permuted(&(0..self.shape().len()).rev().collect::<Vec<_>>())
    }

    /// Swaps the last two axes, like NumPy's `.mT`. The tensor must have at least two.
    pub(crate) fn matrix_transposed(&self) -> Self {
        let rank = self.shape().len();
        let mut order: Vec<_> = (0..rank).collect();
        order.swap(rank - 2, rank - 1);
        self.permuted(&order)
    }

    /// The tensor whose axis `i` is this one's axis `order[i]`.
    pub(crate) fn permuted(&self, order: &[usize]) -> Self {
        let shape: Vec<_> = order.iter().map(|&axis| self.shape()[axis]).collect();
        // Axes of size 1 move no data, so the rest are numbered without them.
        let long_axes: Vec<_> = (0..order.len()).filter(|&axis| self.shape()[axis] > 1).collect();
        let order = order.iter().filter_map(|axis| long_axes.binary_search(axis).ok());
        let (stored, order): (_, Box<[_]>) = match self.as_transpose() {
            Some((stored, first)) => (stored.content, order.map(|axis| first[axis]).collect()),
            None => (self.content.clone(), order.collect()),
        };
        let content = if self.nbytes() == 0 || order.is_sorted() {
            stored
        } else {
            Arc::new(Banded::new(Transpose { stored, shape: long_sizes(&shape), order }))
        };
        Self { spec: Spec::new(self.dtype(), shape), content }
    }

    /// If this tensor is a transpose, returns the tensor as stored and the permutation that gives
    /// this one. Both leave out axes of size 1.
    pub(super) fn as_transpose(&self) -> Option<(Self, Box<[usize]>)> {
        let (_, Transpose { stored, shape, order }) = self.content.transposes().pop()?;
        if stored.len() != self.nbytes() || shape != long_sizes(self.shape()) {
            return None;
        }
        let mut stored_shape = vec![0; shape.len()];
        for (&axis, &size) in order.iter().zip(&shape) {
            stored_shape[axis] = size;
        }
        Some((Self { spec: Spec::new(self.dtype(), stored_shape), content: stored }, order))
    }

    /// Applies the elementwise function `compute` to `inputs` of one shape. If all are transposes
    /// with the same permutation, it runs on their stored forms, and the result is a transpose too.
    pub(crate) fn elementwise(inputs: Vec<Self>, compute: impl FnOnce(Vec<Self>) -> Self) -> Self {
        let transposes: Option<Vec<_>> = inputs.iter().map(Self::as_transpose).collect();
        let (stored, orders): (Vec<_>, Vec<_>) = transposes.into_iter().flatten().unzip();
        match orders.first() {
            Some(order) if orders.iter().all(|other| other == order) => {
                let result = compute(stored).permuted(order);
                result.viewed(result.dtype(), inputs[0].shape())
            }
            _ => compute(inputs),
        }
    }
}

fn long_sizes(shape: &[u64]) -> Box<[u64]> {
    shape.iter().copied().filter(|&size| size != 1).collect()
}

/// A transpose that is read in order, a band at a time.
struct Banded {
    transpose: Transpose,
    /// The same bytes, read without bands.
    direct: ContentRef,
    /// The axis along which bands are cut. A band has one index of each earlier axis, a range of
    /// this axis, and all of each later one.
    cut: usize,
    /// The bytes in one index of the axis `cut`.
    row: u64,
    /// The rows in a band. Zero if bands would not make the stored runs any longer.
    rows_in_band: u64,
    /// The cached bands, keyed by start offset.
    bands: LruCache,
}

impl Banded {
    fn new(transpose: Transpose) -> Self {
        let Transpose { shape, order, .. } = &transpose;
        let width = transpose.width();
        let elements_after = |axis: usize| shape[axis + 1..].iter().product::<u64>();
        let last = shape.len() - 1;
        let fastest = order.iter().position(|&axis| axis == last).unwrap_or(last);
        let band = elements_after(fastest).saturating_mul(RUN).clamp(BAND.start, BAND.end);
        let cut = (0..last).find(|&axis| elements_after(axis) * width <= band).unwrap_or(last);
        let row = elements_after(cut) * width;
        let rows_in_band = if cut <= fastest { band / row } else { 0 };
        let direct = transpose.part(&vec![0; shape.len()], shape);
        Self { transpose, direct, cut, row, rows_in_band, bands: LruCache::new() }
    }

    /// The byte range of the band that contains `offset`.
    fn band_at(&self, offset: u64) -> Range<u64> {
        let block = self.transpose.shape[self.cut] * self.row;
        let length = self.rows_in_band * self.row;
        let block_start = offset / block * block;
        let start = offset % block / length * length;
        block_start + start..block_start + block.min(start + length)
    }

    fn read_band(&self, band: &Range<u64>) -> Result<Vec<u8>> {
        let shape = &self.transpose.shape;
        let corner = position(band.start / self.transpose.width(), shape);
        let mut extents = shape.to_vec();
        extents[..self.cut].fill(1);
        extents[self.cut] = (band.end - band.start) / self.row;
        let mut bytes = vec![0; (band.end - band.start) as usize];
        self.transpose.read_tile(&corner, &extents, &mut bytes)?;
        Ok(bytes)
    }

    /// Whether a read of `length` bytes justifies computing a band that is not cached.
    fn is_worth_a_band(&self, length: u64) -> bool {
        self.rows_in_band > 0 && length >= SHORT.min(self.row)
    }
}

impl Content for Banded {
    fn len(&self) -> u64 {
        self.direct.len()
    }

    fn read_at(&self, mut offset: u64, mut buffer: &mut [u8]) -> Result<()> {
        let is_cached = || self.rows_in_band > 0 && self.bands.has(self.band_at(offset).start);
        if !self.is_worth_a_band(buffer.len() as u64) && !is_cached() {
            return self.direct.read_at(offset, buffer);
        }
        while !buffer.is_empty() {
            let band = self.band_at(offset);
            let bytes =
                self.bands.get(band.start, band.end - band.start, || self.read_band(&band))?;
            let part;
            (part, buffer) = buffer.split_at_mut(buffer.len().min((band.end - offset) as usize));
            part.copy_from_slice(&bytes[(offset - band.start) as usize..][..part.len()]);
            offset += part.len() as u64;
        }
        Ok(())
    }

    // A band is paid for once, however its reads are cut up.
    fn cost(&self, offset: u64, length: u64) -> u64 {
        let reader = if self.rows_in_band > 0 { &self.transpose.stored } else { &self.direct };
        reader.cost(offset, length)
    }

    fn visit_inputs(&self, offset: u64, length: u64, visitor: &mut dyn Visitor) {
        visitor.visit_transpose();
        if !self.is_worth_a_band(length) {
            return self.direct.visit_inputs(offset, length, visitor);
        }
        let start = self.band_at(offset).start;
        let end = self.band_at(offset + length - 1).end;
        self.direct.visit_inputs(start, end - start, visitor);
    }

    fn transposes(&self) -> Vec<(u64, Transpose)> {
        vec![(0, self.transpose.clone())]
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;
    use crate::format::dtype::Dtype;
    use crate::tensor::content;

    /// Each element holds its own row-major number.
    fn numbered(shape: &[u64]) -> Tensor {
        let values: Vec<_> = (0..shape.iter().product::<u64>()).map(|n| n as f32).collect();
        let content = content::bytes(bytemuck::cast_slice(&values).to_vec());
        Tensor { spec: Spec::new(Dtype::F32, shape), content }
    }

    /// The same values, in a tensor that is no transpose.
    fn copied(tensor: &Tensor) -> Tensor {
        let content = content::bytes(tensor.content.read_vec(0, tensor.nbytes()).unwrap());
        Tensor { spec: tensor.spec.clone(), content }
    }

    /// The number that `numbered(shape).permuted(order)` has at a row-major `place`.
    fn number_at(place: u64, shape: &[u64], order: &[usize]) -> f32 {
        let permuted: Vec<_> = order.iter().map(|&axis| shape[axis]).collect();
        let stride = |axis: usize| shape[axis + 1..].iter().product::<u64>();
        let indices = position(place, &permuted).into_iter().zip(order);
        indices.map(|(index, &axis)| index * stride(axis)).sum::<u64>() as f32
    }

    #[test]
    fn any_range_of_several_bands() {
        let mut random = fastrand::Rng::with_seed(1);
        let shape = [2, 1001, 1100];
        let stored = numbered(&shape);
        for order in [[0, 2, 1], [2, 1, 0], [1, 0, 2], [1, 2, 0], [2, 0, 1]] {
            let permuted = stored.permuted(&order);
            for _ in 0..12 {
                let first = random.u64(..stored.elements());
                let most = 1 << random.u64(1..20);
                let count = random.u64(1..most).min(stored.elements() - first);
                let expected = (first..first + count).map(|at| number_at(at, &shape, &order));
                let found = permuted.stored::<f32>(first, count as usize).unwrap();
                assert!(found.into_iter().eq(expected));
            }
        }
    }

    proptest! {
        #![proptest_config(crate::testing::seeded(500))]

        #[test]
        fn transposes_slices_and_casts_compose(shape in vec(1_u64..6, 1..5), seed: u64) {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut tensor = numbered(&shape);
            for _ in 0..5 {
                let plain = copied(&tensor);
                let mut order: Vec<_> = (0..plain.shape().len()).collect();
                random.shuffle(&mut order);
                let expected: Vec<_> = match random.u8(..3) {
                    0 if !order.is_empty() => {
                        let items = order.iter().map(|_| ["::-1", ":", "::2", "-1"][random.usize(..4)]);
                        let index = items.collect::<Vec<_>>().join(",");
                        tensor = tensor.slice(&index).unwrap();
                        let slice = plain.slice(&index).unwrap();
                        prop_assert_eq!(tensor.shape(), slice.shape());
                        slice.read_f64(0, slice.elements() as usize).unwrap()
                    }
                    1 => {
                        tensor = tensor.cast([Dtype::F32, Dtype::F64, Dtype::F16][random.usize(..3)], None);
                        plain.read_f64(0, plain.elements() as usize).unwrap()
                    }
                    _ => {
                        tensor = tensor.permuted(&order);
                        let values = plain.read_f64(0, plain.elements() as usize).unwrap();
                        let places = (0..plain.elements()).map(|at| number_at(at, plain.shape(), &order));
                        places.map(|place| values[place as usize]).collect()
                    }
                };
                prop_assert_eq!(tensor.read_f64(0, expected.len()).unwrap(), expected);
                if let Some((stored, _)) = tensor.as_transpose() {
                    prop_assert!(stored.as_transpose().is_none());
                }
            }
        }
    }

    #[test]
    fn a_slice_of_a_transpose_is_still_taken_in_tiles() {
        let stored = numbered(&[5, 7]);
        assert!(stored.transposed().slice("1:,::-2").unwrap().as_transpose().is_some());
        assert!(Arc::ptr_eq(&stored.transposed().transposed().content, &stored.content));
    }
}
