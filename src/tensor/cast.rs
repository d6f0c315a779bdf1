//! Casts between float dtypes, rounding once, to nearest even.

#![deny(clippy::wildcard_enum_match_arm)]

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use bytemuck::cast_slice;
use half::f16;
use half::slice::HalfFloatSliceExt;
use multiversion::multiversion;

use super::Tensor;
use super::records::records;
use crate::error::Error;
use crate::format::dtype::Dtype::{
    self, BF16, Bool, C64, F4, F6E2M3, F6E3M2, F8E4M3, F8E4M3Fnuz, F8E5M2, F8E5M2Fnuz, F8E8M0, F16,
    F32, F64, I8, I16, I32, I64, U8, U16, U32, U64,
};
use crate::format::dtype::{Spec, any_block};

/// The least magnitudes that round to infinity: halfway from the largest value to the next.
const LEAST_OVER_F16: f32 = 65520.0;
const LEAST_OVER_BF16: f32 = f32::from_bits(0x7F7F_8000);

impl Dtype {
    pub(crate) fn is_castable(self) -> bool {
        matches!(self, Self::F64 | Self::F32 | Self::F16 | Self::BF16)
    }
}

impl Tensor {
    /// This tensor in another float dtype, decoded if need be. Other tensors pass unchanged.
    pub(crate) fn cast(&self, to: Dtype) -> Self {
        self.cast_watched(to, None)
    }

    /// The same. Reading a finite value that becomes infinite sets `overflow`.
    pub(crate) fn cast_watched(&self, to: Dtype, overflow: Option<Arc<AtomicBool>>) -> Self {
        if self.dtype().is_block() {
            return self.decoded().cast_watched(to, overflow);
        }
        if self.dtype() == to || !self.dtype().is_castable() {
            return self.clone();
        }
        // A transpose is cast in the order in which it is stored, so that it stays one.
        match self.as_stored() {
            Some(stored) => stored.cast_watched(to, overflow).transposed(),
            None => self.converted(to, overflow),
        }
    }

    /// `to` is castable, and this tensor holds floats.
    pub(crate) fn converted(&self, to: Dtype, overflow: Option<Arc<AtomicBool>>) -> Self {
        let (source, width) = (self.clone(), to.width() as usize);
        let content = records(self.content.clone(), self.elements(), width, move |first, out| {
            let count = out.len() / width;
            let watch = |has_overflowed: &dyn Fn() -> bool| {
                if let Some(flag) = overflow.as_ref().filter(|_| has_overflowed()) {
                    flag.store(true, Relaxed);
                }
            };
            if source.dtype() == F64 && to == F32 {
                let doubles: Vec<f64> = source.stored(first, count)?;
                watch(&|| doubles.iter().any(|&d| d.is_finite() && (d as f32).is_infinite()));
                nearest_singles(&doubles, out);
                return Ok(());
            }
            let singles = if source.dtype() == F64 {
                source.stored(first, count)?.into_iter().map(rounded_to_odd).collect()
            } else {
                source.singles(first, count)?
            };
            watch(&|| to == F16 && has_finite_from(&singles, LEAST_OVER_F16));
            watch(&|| to == BF16 && has_finite_from(&singles, LEAST_OVER_BF16));
            match to {
                BF16 => to_bf16(&singles, out),
                F16 => {
                    let mut halves = vec![f16::ZERO; count];
                    halves.convert_from_f32_slice(&singles);
                    out.copy_from_slice(cast_slice(&halves));
                }
                F64 => to_doubles(&singles, out),
                F32 => out.copy_from_slice(cast_slice(&singles)),
                any_block!()
                | Bool
                | U8
                | I8
                | U16
                | I16
                | U32
                | I32
                | U64
                | I64
                | F4
                | F6E2M3
                | F6E3M2
                | F8E5M2
                | F8E4M3
                | F8E8M0
                | F8E4M3Fnuz
                | F8E5M2Fnuz
                | C64 => {
                    return Err(Error::invalid(format!("floats cannot be cast to {to}")));
                }
            }
            Ok(())
        });
        Self { spec: Spec::new(to, self.shape()), content }
    }
}

/// Keeps, in the last bit, that something was cut off. Rounding that to a narrower float then gives
/// what rounding the double itself would.
fn rounded_to_odd(double: f64) -> f32 {
    let nearest = double as f32;
    let (above, below) =
        (f64::from(nearest).abs() > double.abs(), f64::from(nearest).abs() < double.abs());
    f32::from_bits((nearest.to_bits() - u32::from(above)) | u32::from(above || below))
}

#[multiversion(targets("x86_64+avx2"))]
fn has_finite_from(singles: &[f32], least: f32) -> bool {
    // Magnitudes sort as their bits do, and those below `least` wrap round to the top.
    let mut nearest = u32::MAX;
    for single in singles {
        nearest = nearest.min(single.abs().to_bits().wrapping_sub(least.to_bits()));
    }
    nearest < f32::INFINITY.to_bits() - least.to_bits()
}

#[multiversion(targets("x86_64+avx2"))]
fn nearest_singles(doubles: &[f64], out: &mut [u8]) {
    for (out, &double) in out.as_chunks_mut().0.iter_mut().zip(doubles) {
        *out = (double as f32).to_le_bytes();
    }
}

#[multiversion(targets("x86_64+avx2"))]
fn to_doubles(singles: &[f32], out: &mut [u8]) {
    for (out, &single) in out.as_chunks_mut().0.iter_mut().zip(singles) {
        *out = f64::from(single).to_le_bytes();
    }
}

// `half` has these too, but with branches that keep its loops from being vectorised.
#[multiversion(targets("x86_64+avx2"))]
fn to_bf16(singles: &[f32], out: &mut [u8]) {
    for (out, single) in out.as_chunks_mut().0.iter_mut().zip(singles) {
        let bits = single.to_bits();
        let rounded = bits.wrapping_add(0x7FFF + (bits >> 16 & 1));
        let bits = if single.is_nan() { bits & 0x8000_0000 | 0x7FC0_0000 } else { rounded };
        *out = ((bits >> 16) as u16).to_le_bytes();
    }
}
