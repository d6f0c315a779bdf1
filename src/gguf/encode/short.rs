//! The types whose blocks have 32 values and evenly spaced codes, and MXFP4.

#![expect(clippy::inline_always, reason = "each caller is compiled for its own instructions")]

use multiversion::multiversion;

use super::lanes::{LANES, byte, bytes, clamp, groups};
use super::packing::{put_bits, put_half, put_short_block};
use super::scales;
use super::search::{self, Trials};

const SIGN: u32 = 1 << 31;
/// Halfway between the magnitudes that MXFP4's codes stand for, in halves of its scale.
const BETWEEN_FP4: [f32; 7] = [0.5, 1.5, 2.5, 3.5, 5.0, 7.0, 10.0];

fn blocks<'a>(
    values: &'a [f32],
    out: &'a mut [u8],
) -> impl Iterator<Item = (&'a [f32; 32], &'a mut [u8])> {
    let size = out.len() / (values.len() / 32);
    values.as_chunks().0.iter().zip(out.chunks_exact_mut(size))
}

// The bits of floats are compared, since only a maximum of integers is vectorised.
#[inline(always)]
fn magnitude(values: &[f32; 32]) -> f32 {
    f32::from_bits(values.iter().fold(0, |largest, value| largest.max(value.to_bits() & !SIGN)))
}

#[inline(always)]
fn range(values: &[f32; 32]) -> (f32, f32) {
    let in_order = |bits: i32| bits ^ (bits >> 31 & i32::MAX);
    let keys = || values.iter().map(|value| in_order(value.to_bits() as i32));
    let value = |key| f32::from_bits(in_order(key) as u32);
    (value(keys().fold(i32::MAX, i32::min)), value(keys().fold(i32::MIN, i32::max)))
}

#[inline(always)]
fn inverse(scale: f32) -> f32 {
    if scale == 0.0 { 0.0 } else { 1.0 / scale }
}

/// The whole part of what `place` gives for each value, from 0 to `top`.
#[inline(always)]
fn truncated(values: &[f32; 32], top: f32, place: impl Fn(f32) -> f32) -> [u8; 32] {
    let mut codes = [0; 32];
    for (code, &value) in codes.iter_mut().zip(values) {
        *code = byte(clamp(place(value), 0.0, top).floor());
    }
    codes
}

/// `Q4_0` and `Q5_0`, in which the code `half` stands for zero.
#[multiversion(targets("x86_64+avx2"))]
pub(super) fn centred(values: &[f32], half: f32, out: &mut [u8]) {
    for (values, block) in blocks(values, out) {
        let (low, high) = range(values);
        let extreme = match high + low {
            sum if sum > 0.0 => high,
            sum if sum < 0.0 => low,
            _ => scales::extreme(values),
        };
        let scale = extreme / -half;
        let factor = inverse(scale);
        put_half(scale, block);
        let codes = truncated(values, 2.0 * half - 1.0, |value| value * factor + (half + 0.5));
        put_short_block(&codes, &mut block[2..]);
    }
}

/// `Q4_1` and `Q5_1`.
#[multiversion(targets("x86_64+avx2"))]
pub(super) fn with_offset(values: &[f32], top: f32, out: &mut [u8]) {
    for (values, block) in blocks(values, out) {
        // The two zeros are equal, so the first that is there counts.
        let as_found =
            |end: f32| if end == 0.0 { values.iter().copied().find(|&it| it == 0.0) } else { None };
        let (low, high) = range(values);
        let (low, high) = (as_found(low).unwrap_or(low), as_found(high).unwrap_or(high));
        let scale = (high - low) / top;
        let factor = inverse(scale);
        put_half(scale, block);
        put_half(low, &mut block[2..]);
        let codes = truncated(values, top, |value| (value - low) * factor + 0.5);
        put_short_block(&codes, &mut block[4..]);
    }
}

/// Up to sixteen blocks of any of those four, with a weight for each value.
pub(super) fn weighted(
    values: &[f32],
    weights: &[f32],
    top: f32,
    has_offset: bool,
    out: &mut [u8],
) {
    let (groups, weights) = (groups::<32>(values), groups(weights));
    let fit = if has_offset {
        search::with_offset(&groups, &weights, top, Trials::FINE)
    } else {
        search::centred(&groups, &weights, f32::midpoint(top, 1.0))
    };
    let codes = bytes(&fit.codes);
    for ((_, block), lane) in blocks(values, out).zip(0..LANES) {
        put_half(fit.scale.0[lane], block);
        put_half(fit.offset.0[lane], &mut block[2..]);
        put_short_block(&codes[lane], &mut block[if has_offset { 4 } else { 2 }..]);
    }
}

#[multiversion(targets("x86_64+avx2"))]
pub(super) fn q8_0(values: &[f32], out: &mut [u8]) {
    for (values, block) in blocks(values, out) {
        let scale = magnitude(values) / 127.0;
        let factor = inverse(scale);
        put_half(scale, block);
        for (code, value) in block[2..34].iter_mut().zip(values) {
            *code = byte((value * factor).round());
        }
    }
}

#[multiversion(targets("x86_64+avx2"))]
pub(super) fn mxfp4(values: &[f32], out: &mut [u8]) {
    for (values, block) in blocks(values, out) {
        let largest = magnitude(values);
        // Just below a power of two, the logarithm as F32 is already whole.
        let exponent = (f64::from(largest).log2() as f32).floor() + 125.0;
        block[0] = clamp(exponent, 0.0, 254.0) as u8;
        let unit = (f64::from(block[0]) - 128.0).exp2() as f32;
        let mut codes = [0; 32];
        for (code, value) in codes.iter_mut().zip(values) {
            let size: u8 = BETWEEN_FP4.iter().map(|it| u8::from(value.abs() > it * unit)).sum();
            *code = size | u8::from(size > 0 && *value < 0.0) << 3;
        }
        put_bits::<4, 16>(&codes, 0, &mut block[1..]);
    }
}
