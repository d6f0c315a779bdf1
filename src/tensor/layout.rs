//! Changing how a tensor's elements are laid out, as NumPy does, with the arguments checked.

use std::ops::Range;

use super::assembled::interleaved;
use super::content::ContentRef;
use super::index::Item;
use super::records::records;
use super::transpose::BAND;
use super::{Tensor, array, content};
use crate::error::{Error, Result};
use crate::format::MAX_DIMENSIONS;
use crate::format::dtype::{Dtype, Spec};

/// The most bytes in a new tensor, which keeps every offset well within an `i64`.
const LARGEST: u64 = 1 << 56;

/// The length of a tensor's data. Fails if there can be no such tensor.
pub(super) fn length_of(spec: &Spec) -> Result<u64> {
    if spec.shape.len() > MAX_DIMENSIONS {
        return Err(Error::invalid(format!("a tensor has at most {MAX_DIMENSIONS} axes")));
    }
    let has_sizes = spec.shape.iter().all(|&size| size <= LARGEST);
    spec.nbytes().filter(|&length| length <= LARGEST && has_sizes).ok_or_else(|| {
        Error::invalid(format!("{spec} is larger than any file, or not a whole number of bytes"))
    })
}

impl Tensor {
    pub(crate) fn zeros(spec: Spec) -> Result<Self> {
        let length = length_of(&spec)?;
        if spec.dtype == Dtype::F8E8M0 {
            return Err(Error::invalid(format!("{} has no zero", spec.dtype)));
        }
        let content = records(content::bytes([]), length, 1, |_, out| {
            out.fill(0);
            Ok(())
        });
        Ok(Self { spec, content })
    }

    /// The same elements in the same order, in another shape.
    pub(crate) fn reshape(&self, shape: &[u64]) -> Result<Self> {
        let spec = Spec::new(self.dtype(), shape);
        if spec.elements() != Some(self.elements()) {
            return Err(Error::invalid(format!("{} cannot be reshaped to {shape:?}", self.spec))
                .with_hint(format!("give sizes whose product is {}", self.elements())));
        }
        length_of(&spec).map(|_| self.viewed(self.dtype(), shape))
    }

    /// These of its elements, in row-major order, as a vector.
    pub(crate) fn flat_part(&self, elements: Range<u64>) -> Result<Self> {
        let [start, stop] = [elements.start, elements.end].map(|at| Some(at as i64));
        self.viewed(self.dtype(), &[self.elements()]).select(&[Item::Range {
            start,
            stop,
            step: None,
        }])
    }

    /// The tensor whose axis `i` is this one's axis `order[i]`.
    pub(crate) fn permute(&self, order: &[usize]) -> Result<Self> {
        let mut sorted = order.to_vec();
        sorted.sort_unstable();
        if !sorted.into_iter().eq(0..self.shape().len()) {
            return Err(Error::invalid(format!(
                "{order:?} is no order of the axes of {}",
                self.spec
            ))
            .with_hint("give each axis once"));
        }
        if self.dtype().bits() < 8 {
            return self.unpacked()?.permuted(order).packed()?.rearranged([self]);
        }
        // Each band of a transpose needs every band of one under it, unless the two merge into one.
        let moves_columns = order.last().is_some_and(|&last| last + 1 != order.len());
        let is_nested = self.as_transpose().is_none() && self.has_transpose();
        if moves_columns && is_nested && self.nbytes() > BAND.end {
            return self.held().permuted(order).rearranged([self]);
        }
        self.permuted(order).rearranged([self])
    }

    /// Joins `parts` along an axis that they have.
    pub(crate) fn concat(parts: &[&Self], axis: usize) -> Result<Self> {
        let first = parts.first().ok_or_else(|| Error::invalid("there are no tensors to join"))?;
        if axis >= first.shape().len() {
            return Err(Error::invalid(format!("{} has no axis {axis} to join along", first.spec)));
        }
        let with_size = |tensor: &Self, size| {
            let mut spec = tensor.spec.clone();
            spec.shape.iter_mut().skip(axis).take(1).for_each(|own| *own = size);
            spec
        };
        if let Some(odd) = parts.iter().find(|it| with_size(it, 0) != with_size(first, 0)) {
            let cure = if odd.dtype() == first.dtype() {
                "their other axes have to be equal"
            } else {
                "give them one dtype with astype"
            };
            let message =
                format!("{} and {} cannot be joined along axis {axis}", first.spec, odd.spec);
            return Err(Error::invalid(message).with_hint(cure));
        }
        let spec =
            with_size(first, parts.iter().map(|it| it.shape()[axis]).fold(0, u64::saturating_add));
        if length_of(&spec)? == 0 {
            return Ok(Self { spec, content: content::bytes([]) });
        }
        let rows: u64 = spec.shape[..axis].iter().product();
        if parts.iter().any(|it| it.nbytes() % rows != 0) {
            let unpacked = parts.iter().map(|it| it.unpacked()).collect::<Result<Vec<_>>>()?;
            return Self::concat(&unpacked.iter().collect::<Vec<_>>(), axis)?.packed();
        }
        let contents = parts.iter().filter(|it| it.nbytes() > 0).map(|it| it.content.clone());
        let content = interleaved(contents.collect::<Vec<ContentRef>>(), rows);
        Self { spec, content }.rearranged(parts.iter().copied())
    }

    /// Repeats axes of size 1, and adds axes in front, to give `shape`, which must allow that.
    pub(super) fn broadcast(&self, shape: &[u64]) -> Self {
        let spec = Spec::new(self.dtype(), shape);
        if spec.elements() == Some(self.elements()) {
            return self.viewed(self.dtype(), shape);
        }
        let own = || self.shape().iter().copied().rev();
        let dense = array::dense_strides(self.dtype(), own());
        let strides =
            dense.into_iter().zip(own()).map(|(stride, size)| if size == 1 { 0 } else { stride });
        let mut strides: Vec<_> = strides.collect();
        strides.resize(shape.len(), 0);
        strides.reverse();
        array::tensor(&self.content, spec, 0, &strides, false)
    }
}
