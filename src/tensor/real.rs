//! Arithmetic in `f32` or `f64`, and rounding the result once to a dtype, to nearest even.

use std::ops::{Add, Mul, Sub};

use bytemuck::cast_slice;
use half::f16;
use half::slice::HalfFloatSliceExt;
use multiversion::multiversion;

use super::Tensor;
use super::overflow::Overflow;
use crate::error::{Error, Result};
use crate::format::dtype::Dtype::{self, BF16, F16, F32, F64};

/// The least magnitudes that round to infinity: halfway from the largest value to the next.
const LEAST_OVER_F16: f32 = 65520.0;
const LEAST_OVER_BF16: f32 = f32::from_bits(0x7F7F_8000);

/// The signature of `matrixmultiply`'s GEMM: m, k, n, alpha, A, B, beta and C, where each matrix is
/// a pointer and two strides.
#[rustfmt::skip]
type Multiply<T> = unsafe fn(
    usize, usize, usize,
    T, *const T, isize, isize,
    *const T, isize, isize,
    T, *mut T, isize, isize,
);

pub(crate) trait Real:
    Copy
    + Default
    + PartialEq
    + Add<Output = Self>
    + Sub<Output = Self>
    + Mul<Output = Self>
    + Into<f64>
    + Send
    + Sync
    + 'static
{
    const MULTIPLY: Multiply<Self>;

    fn nearest(double: f64) -> Self;

    fn is_finite(self) -> bool;

    /// Reads `count` of a tensor's values from index `first`.
    fn read(tensor: &Tensor, first: u64, count: usize) -> Result<Vec<Self>>;

    /// Stores `values` as `to`. A finite value that becomes infinite is reported to `overflow`.
    fn store(values: &[Self], to: Dtype, out: &mut [u8], overflow: Option<&Overflow>)
    -> Result<()>;
}

impl Real for f32 {
    const MULTIPLY: Multiply<Self> = matrixmultiply::sgemm;

    fn nearest(double: f64) -> Self {
        double as f32
    }

    fn is_finite(self) -> bool {
        self.is_finite()
    }

    fn read(tensor: &Tensor, first: u64, count: usize) -> Result<Vec<Self>> {
        if tensor.dtype().fits_f32() {
            return tensor.read_f32(first, count);
        }
        Ok(tensor.read_f64(first, count)?.into_iter().map(Self::nearest).collect())
    }

    #[inline(never)]
    fn store(f32s: &[Self], to: Dtype, out: &mut [u8], overflow: Option<&Overflow>) -> Result<()> {
        match to {
            BF16 => {
                watch(overflow, || has_finite_from(f32s, LEAST_OVER_BF16))?;
                to_bf16(f32s, out);
            }
            F16 => {
                watch(overflow, || has_finite_from(f32s, LEAST_OVER_F16))?;
                let mut halves = vec![f16::ZERO; f32s.len()];
                halves.convert_from_f32_slice(f32s);
                out.copy_from_slice(cast_slice(&halves));
            }
            F32 => out.copy_from_slice(cast_slice(f32s)),
            F64 => to_f64s(f32s, out),
            _ => return Err(Error::invalid(format!("floats cannot be cast to {to}"))),
        }
        Ok(())
    }
}

impl Real for f64 {
    const MULTIPLY: Multiply<Self> = matrixmultiply::dgemm;

    fn nearest(double: f64) -> Self {
        double
    }

    fn is_finite(self) -> bool {
        self.is_finite()
    }

    fn read(tensor: &Tensor, first: u64, count: usize) -> Result<Vec<Self>> {
        tensor.read_f64(first, count)
    }

    #[inline(never)]
    fn store(f64s: &[Self], to: Dtype, out: &mut [u8], overflow: Option<&Overflow>) -> Result<()> {
        match to {
            F64 => out.copy_from_slice(cast_slice(f64s)),
            F32 => {
                let overflows = |&double: &f64| double.is_finite() && (double as f32).is_infinite();
                watch(overflow, || f64s.iter().fold(false, |any, it| any | overflows(it)))?;
                nearest_f32s(f64s, out);
            }
            _ => {
                f32::store(&rounded_to_odd(f64s), to, out, overflow)?;
            }
        }
        Ok(())
    }
}

fn watch(overflow: Option<&Overflow>, has_happened: impl FnOnce() -> bool) -> Result<()> {
    overflow.map_or(Ok(()), |overflow| overflow.check(has_happened))
}

/// Converts `f64` to `f32` with round-to-odd: the last bit records that the result is inexact.
/// Rounding that to a narrower float gives the same result as rounding the `f64` directly.
#[multiversion(targets("x86_64+avx2"))]
fn rounded_to_odd(f64s: &[f64]) -> Vec<f32> {
    let mut f32s = vec![0.0; f64s.len()];
    for (single, &double) in f32s.iter_mut().zip(f64s) {
        let nearest = double as f32;
        let above = f64::from(nearest).abs() > double.abs();
        let below = f64::from(nearest).abs() < double.abs();
        *single = f32::from_bits((nearest.to_bits() - u32::from(above)) | u32::from(above | below));
    }
    f32s
}

#[multiversion(targets("x86_64+avx2"))]
fn has_finite_from(f32s: &[f32], least: f32) -> bool {
    // Magnitudes sort as their bits do, and those below `least` wrap round to the top.
    let mut nearest = u32::MAX;
    for single in f32s {
        nearest = nearest.min(single.abs().to_bits().wrapping_sub(least.to_bits()));
    }
    nearest < f32::INFINITY.to_bits() - least.to_bits()
}

#[multiversion(targets("x86_64+avx2"))]
fn nearest_f32s(f64s: &[f64], out: &mut [u8]) {
    for (out, &double) in out.as_chunks_mut().0.iter_mut().zip(f64s) {
        *out = (double as f32).to_le_bytes();
    }
}

#[multiversion(targets("x86_64+avx2"))]
fn to_f64s(f32s: &[f32], out: &mut [u8]) {
    for (out, &single) in out.as_chunks_mut().0.iter_mut().zip(f32s) {
        *out = f64::from(single).to_le_bytes();
    }
}

// `half` has this conversion too, but with branches that keep its loop from being vectorised.
#[multiversion(targets("x86_64+avx2"))]
fn to_bf16(f32s: &[f32], out: &mut [u8]) {
    for (out, single) in out.as_chunks_mut().0.iter_mut().zip(f32s) {
        let bits = single.to_bits();
        let rounded = bits.wrapping_add(0x7FFF + (bits >> 16 & 1));
        let bits = if single.is_nan() { bits & 0x8000_0000 | 0x7FC0_0000 } else { rounded };
        *out = ((bits >> 16) as u16).to_le_bytes();
    }
}
