//! A tensor's elements as numbers.
//!
//! Each match names every dtype, so that a new one does not compile until it is decoded.

#![deny(clippy::wildcard_enum_match_arm)]

use bytemuck::{Pod, cast_slice_mut};
use half::f16;
use half::slice::HalfFloatSliceExt;
use multiversion::multiversion;

use super::Tensor;
use crate::error::{Error, Result};
use crate::format::dtype::Dtype::{
    self, BF16, Bool, C64, F4, F6E2M3, F6E3M2, F8E4M3, F8E4M3Fnuz, F8E5M2, F8E5M2Fnuz, F8E8M0, F16,
    F32, F64, I8, I16, I32, I64, U8, U16, U32, U64,
};
use crate::format::dtype::{NumberKind, any_block};
use crate::format::small_floats;

impl Dtype {
    pub(crate) fn is_integer(self) -> bool {
        matches!(self.number_kind(), NumberKind::Boolean | NumberKind::Integer)
    }

    /// Whether an `f32` holds every value of this dtype exactly.
    pub(crate) fn fits_f32(self) -> bool {
        self.bits() <= 16 || self == F32
    }

    /// Whether its bytes can be read as numbers at all.
    pub(crate) fn has_values(self) -> bool {
        self.number_kind() != NumberKind::Opaque
    }
}

/// Each reading method returns `count` elements from index `first`.
impl Tensor {
    pub(crate) fn check_has_values(&self) -> Result<()> {
        if self.dtype().has_values() {
            return Ok(());
        }
        Err(Error::bad_slice(format!("{} has no agreed packing", self.dtype()))
            .with_hint("only its raw bytes and .json are there"))
    }

    fn not_readable_as(&self, what: &str) -> Error {
        Error::invalid(format!("{} cannot be read as {what}", self.dtype()))
    }

    /// Reads elements without conversion. `T` must have the size of one element.
    pub(crate) fn stored<T: Pod>(&self, first: u64, count: usize) -> Result<Vec<T>> {
        let mut values = vec![T::zeroed(); count];
        self.content.read_at(first * size_of::<T>() as u64, cast_slice_mut(&mut values))?;
        Ok(values)
    }

    fn mapped<T: Pod, U>(&self, first: u64, count: usize, map: impl Fn(T) -> U) -> Result<Vec<U>> {
        Ok(self.stored(first, count)?.into_iter().map(map).collect())
    }

    /// Reads values as `f32`. The dtype must [fit](Dtype::fits_f32) and [have
    /// values](Dtype::has_values).
    pub(crate) fn read_f32(&self, first: u64, count: usize) -> Result<Vec<f32>> {
        match self.dtype() {
            F32 => self.stored(first, count),
            F16 => Ok(self.stored::<f16>(first, count)?.to_f32_vec()),
            BF16 => Ok(from_bf16(&self.stored(first, count)?)),
            Bool => self.mapped(first, count, |byte: u8| f32::from(byte != 0)),
            U8 => self.mapped::<u8, _>(first, count, f32::from),
            I8 => self.mapped::<i8, _>(first, count, f32::from),
            U16 => self.mapped::<u16, _>(first, count, f32::from),
            I16 => self.mapped::<i16, _>(first, count, f32::from),
            F4 => {
                let table = small_floats::table(F4);
                let skip = first as usize % 2;
                let pairs = self.stored::<u8>(first / 2, (skip + count).div_ceil(2))?;
                let codes =
                    pairs.into_iter().flat_map(small_floats::unpack_f4).skip(skip).take(count);
                Ok(codes.map(|code| table[usize::from(code)]).collect())
            }
            F8E5M2 | F8E4M3 | F8E8M0 | F8E4M3Fnuz | F8E5M2Fnuz => {
                let table = small_floats::table(self.dtype());
                self.mapped(first, count, |code: u8| table[usize::from(code)])
            }
            any_block!() => self.decoded().stored(first, count),
            F6E2M3 | F6E3M2 | U32 | I32 | U64 | I64 | F64 | C64 => {
                Err(self.not_readable_as("float32"))
            }
        }
    }

    /// Reads values as `f64`. A complex number gives its magnitude, and a 64-bit integer may be
    /// rounded.
    pub(crate) fn read_f64(&self, first: u64, count: usize) -> Result<Vec<f64>> {
        match self.dtype() {
            F64 => self.stored(first, count),
            U32 => self.mapped::<u32, _>(first, count, f64::from),
            I32 => self.mapped::<i32, _>(first, count, f64::from),
            U64 => self.mapped(first, count, |value: u64| value as f64),
            I64 => self.mapped(first, count, |value: i64| value as f64),
            C64 => self.mapped(first, count, |[re, im]: [f32; 2]| f64::from(re).hypot(im.into())),
            Bool
            | U8
            | I8
            | U16
            | I16
            | F4
            | F6E2M3
            | F6E3M2
            | F8E5M2
            | F8E4M3
            | F8E8M0
            | F8E4M3Fnuz
            | F8E5M2Fnuz
            | F16
            | BF16
            | F32
            | any_block!() => Ok(self.read_f32(first, count)?.into_iter().map(f64::from).collect()),
        }
    }

    /// Reads values exactly as `i128`. Fails unless the dtype is an integer or boolean.
    pub(crate) fn read_integers(&self, first: u64, count: usize) -> Result<Vec<i128>> {
        if self.dtype() == U64 {
            self.mapped::<u64, _>(first, count, i128::from)
        } else if self.dtype() == I64 {
            self.mapped::<i64, _>(first, count, i128::from)
        } else if self.dtype().is_integer() && self.dtype().bits() <= 32 {
            Ok(self.read_f64(first, count)?.into_iter().map(|value| value as i128).collect())
        } else {
            Err(self.not_readable_as("integers"))
        }
    }

    /// Reads values as real and imaginary parts. A real dtype has zero imaginary parts.
    pub(crate) fn read_complex(&self, first: u64, count: usize) -> Result<Vec<[f64; 2]>> {
        if self.dtype() == C64 {
            return self.mapped(first, count, |parts: [f32; 2]| parts.map(f64::from));
        }
        Ok(self.read_f64(first, count)?.into_iter().map(|value| [value, 0.0]).collect())
    }
}

#[multiversion(targets("x86_64+avx2"))]
fn from_bf16(halves: &[u16]) -> Vec<f32> {
    let mut f32s = vec![0.0; halves.len()];
    for (single, &half) in f32s.iter_mut().zip(halves) {
        *single = f32::from_bits(u32::from(half) << 16);
    }
    f32s
}
