//! Strided, Fortran-order and big-endian arrays, presented as row-major little-endian tensors.

use super::Tensor;
use super::content::{self, ContentRef};
use super::records::records;
use super::strided::{self, Axis};
use crate::format::dtype::{Dtype, Spec};

/// A view of fewer bytes than this is cheap to read in any order.
const LARGE: u64 = 1 << 20;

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

/// A tensor from a contiguous array that starts at byte `first` of `source`. The array must fit
/// within `source`.
pub(crate) fn dense(
    source: &ContentRef,
    mut spec: Spec,
    first: u64,
    is_fortran_order: bool,
    is_big_endian: bool,
) -> Tensor {
    if is_fortran_order {
        spec.shape.reverse();
    }
    let mut strides = dense_strides(spec.dtype, spec.shape.iter().copied().rev());
    strides.reverse();
    let stored = tensor(source, spec, first, &strides, is_big_endian);
    if is_fortran_order { stored.transposed() } else { stored }
}

/// A tensor from a torch-style strided view, with `first` and `strides` in elements. `None` if the
/// view reaches past the end of `source`.
pub(crate) fn view(
    source: &ContentRef,
    spec: Spec,
    first: u64,
    strides: &[u64],
    is_big_endian: bool,
) -> Option<Tensor> {
    if spec.nbytes()? == 0 {
        return Some(Tensor { spec, content: content::bytes([]) });
    }
    let axes = spec.shape.iter().copied().zip(strides.iter().copied());
    let axes: Vec<_> = axes.filter(|&(size, _)| size > 1).collect();
    let reach =
        |last: u64, &(size, stride): &(u64, u64)| last.checked_add(stride.checked_mul(size - 1)?);
    let last = axes.iter().try_fold(first, reach)?;
    let width = spec.dtype.width();
    (last < source.len() / width).then(|| {
        let axes: Vec<_> =
            axes.iter().map(|&(size, stride)| (size, (stride * width) as i64)).collect();
        let content = arranged(source, spec.dtype, first * width, &axes, is_big_endian);
        Tensor { spec, content }
    })
}

/// The content of a strided view. A large view is read in storage order and then permuted, which
/// keeps reads sequential. Each of `axes` is a size and a stride in bytes.
fn arranged(
    source: &ContentRef,
    dtype: Dtype,
    first: u64,
    axes: &[(u64, i64)],
    is_big_endian: bool,
) -> ContentRef {
    let numbers = || (0..axes.len()).collect::<Vec<_>>();
    let bytes = axes.iter().map(|(size, _)| size).product::<u64>() * dtype.width();
    let mut as_stored = numbers();
    if bytes >= LARGE && axes.iter().all(|&(_, stride)| stride > 0) {
        as_stored.sort_by_key(|&axis| -axes[axis].1);
    }
    let (shape, strides): (Vec<_>, Vec<_>) = as_stored.iter().map(|&axis| axes[axis]).unzip();
    let mut order = numbers();
    order.sort_by_key(|&axis| as_stored[axis]);
    tensor(source, Spec::new(dtype, shape), first, &strides, is_big_endian).permuted(&order).content
}

impl Tensor {
    /// Negates the real parts, the imaginary parts or both, as `flips` says. `None` unless the
    /// tensor holds floats of 16 bits or more.
    pub(crate) fn with_signs_flipped(&self, flips: [bool; 2]) -> Option<Self> {
        let source = self.content.clone();
        let width = self.dtype().width() as usize;
        let [real, imaginary] = flips.map(|flips| u8::from(flips) << 7);
        let masks = match self.dtype() {
            Dtype::C64 => [(3, real), (7, imaginary)],
            dtype if dtype.is_castable() => [(width - 1, real), (0, 0)],
            _ => return None,
        };
        let content = records(source.clone(), self.elements(), width, move |first, out| {
            source.read_at(first * width as u64, out)?;
            for element in out.chunks_mut(width) {
                for (place, mask) in masks {
                    element[place] ^= mask;
                }
            }
            Ok(())
        });
        Some(Self { spec: self.spec.clone(), content })
    }
}
