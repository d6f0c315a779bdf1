//! Arrays that are not stored as a checkpoint would store them.

use super::Tensor;
use super::content::{self, ContentRef};
use super::strided::{self, Axis};
use crate::format::dtype::{Dtype, Spec};

/// The strides in bytes of a dense array, for `sizes` given from the fastest axis to the slowest.
pub(crate) fn dense_strides(dtype: Dtype, sizes: impl Iterator<Item = u64>) -> Vec<i64> {
    let next = |stride: &mut i64, size: u64| {
        Some(std::mem::replace(stride, stride.wrapping_mul(size as i64)))
    };
    sizes.scan(dtype.width() as i64, next).collect()
}

/// The array whose first element is at byte `first` of `source`, with `strides` in bytes, as a
/// little-endian and row-major tensor. Its elements are whole bytes.
pub(crate) fn tensor(
    source: &ContentRef,
    spec: Spec,
    first: u64,
    strides: &[i64],
    is_big_endian: bool,
) -> Tensor {
    if spec.shape.contains(&0) {
        return Tensor { spec, content: content::bytes([]) };
    }
    // Each half of a complex number is swapped by itself.
    let parts = if spec.dtype == Dtype::C64 { 2 } else { 1 };
    let width = spec.dtype.width() / parts;
    let (first, step) = if is_big_endian { (first + width - 1, -1) } else { (first, 1) };
    let axes = spec.shape.iter().copied().zip(strides.iter().copied());
    let axes = axes
        .chain([(parts, width as i64), (width, step)])
        .map(|(count, stride)| Axis { count, stride });
    Tensor { content: strided::bytes(source, first, axes.collect()), spec }
}
