//! Rounding scaled values to the few that a code can stand for.
//!
//! No function here branches on a value, so that the compiler can use vector instructions.

#![expect(clippy::inline_always, reason = "a loop has to get its caller's vector instructions")]

use multiversion::multiversion;

/// The values that codes stand for.
pub(super) trait Grid {
    const LARGEST: f32;

    /// The code that is nearest to a finite value, and what that stands for.
    fn nearest(value: f32) -> (u32, f32);
}

pub(super) struct E4M3;
pub(super) struct E2M1;
/// Signed integers, stored with half their range added.
pub(super) struct Integers<const BITS: u32>;

impl Grid for E4M3 {
    const LARGEST: f32 = 448.0;

    #[inline(always)]
    fn nearest(value: f32) -> (u32, f32) {
        let (code, magnitude) = small_float(value.abs().clamp(0.0, Self::LARGEST), 3, -6);
        (code | value.to_bits() >> 31 << 7, magnitude.copysign(value))
    }
}

impl Grid for E2M1 {
    const LARGEST: f32 = 6.0;

    #[inline(always)]
    fn nearest(value: f32) -> (u32, f32) {
        let (code, magnitude) = small_float(value.abs().clamp(0.0, Self::LARGEST), 1, 0);
        (code | u32::from(value < 0.0) << 3, magnitude.copysign(value))
    }
}

impl<const BITS: u32> Grid for Integers<BITS> {
    /// Half the distance between the ends, so the positive end is clipped by half a step.
    const LARGEST: f32 = ((1 << BITS) - 1) as f32 / 2.0;

    #[inline(always)]
    fn nearest(value: f32) -> (u32, f32) {
        // In a sum with this, the last bit of an F32 is worth one.
        let shift = ((1 << 23) + (1 << (BITS - 1))) as f32;
        let sum = value.clamp(-Self::LARGEST - 0.5, Self::LARGEST - 0.5) + shift;
        (sum.to_bits() & 0xFF, sum - shift)
    }
}

/// Rounds a magnitude to nearest even, by adding a power of two so large that only `mantissa` bits
/// of it are left in the sum. Below two to the power of `least`, the steps are all one size.
#[inline(always)]
fn small_float(magnitude: f32, mantissa: u32, least: i32) -> (u32, f32) {
    let least = (127 + least) as u32;
    let exponent = (magnitude.to_bits() >> 23).max(least);
    let shift = f32::from_bits((exponent + 23 - mantissa) << 23);
    let sum = magnitude + shift;
    (((exponent - least) << mantissa) + (sum.to_bits() - shift.to_bits()), sum - shift)
}

/// How a group's values are scaled. Some libraries divide, and others multiply by a reciprocal,
/// which now and then gives another code.
#[derive(Clone, Copy)]
pub(super) struct Scale {
    divisor: f32,
    factor: f32,
    /// What a loader multiplies the codes by.
    pub decoded: f32,
}

impl Scale {
    pub fn dividing(scale: f32) -> Self {
        Self { divisor: scale, factor: 1.0, decoded: scale }
    }

    /// The values are left as they are if they are too small for `factor` to be finite.
    pub fn multiplying(factor: f32, decoded: f32) -> Self {
        let is_usable = factor.is_finite();
        let [factor, decoded] = if is_usable { [factor, decoded] } else { [1.0; 2] };
        Self { divisor: 1.0, factor, decoded }
    }
}

/// The length of group that is too short for a loop of unknown length to be fast.
const SHORT: usize = 16;

/// The largest magnitude in each group. It is not finite if some value is not.
#[multiversion(targets("x86_64+avx2"))]
pub(super) fn largest_of_groups(values: &[f32], group: usize) -> Vec<f32> {
    let mut found = vec![0.0; values.len().div_ceil(group)];
    if let (SHORT, (groups, [])) = (group, values.as_chunks::<SHORT>()) {
        for (found, values) in found.iter_mut().zip(groups) {
            *found = largest(values);
        }
    } else {
        for (found, values) in found.iter_mut().zip(values.chunks(group)) {
            *found = largest(values);
        }
    }
    found
}

#[inline(always)]
fn largest(values: &[f32]) -> f32 {
    // Magnitudes sort as their bits do, with NaN last.
    let mut bits = 0;
    for value in values {
        bits = bits.max(value.abs().to_bits());
    }
    f32::from_bits(bits)
}

/// The code of each value, under the scale of its group. Each value is replaced by its error.
#[multiversion(targets("x86_64+avx2"))]
pub(super) fn round<G: Grid>(values: &mut [f32], group: usize, scales: &[Scale]) -> Vec<u8> {
    let mut codes = vec![0; values.len()];
    if let (SHORT, (groups, [])) = (group, values.as_chunks_mut::<SHORT>()) {
        let codes = codes.as_chunks_mut::<SHORT>().0;
        for ((values, codes), scale) in groups.iter_mut().zip(codes).zip(scales) {
            round_group::<G>(values, codes, *scale);
        }
    } else {
        for ((values, codes), scale) in
            values.chunks_mut(group).zip(codes.chunks_mut(group)).zip(scales)
        {
            round_group::<G>(values, codes, *scale);
        }
    }
    codes
}

#[inline(always)]
fn round_group<G: Grid>(values: &mut [f32], codes: &mut [u8], scale: Scale) {
    for (value, code) in values.iter_mut().zip(codes) {
        let (number, rounded) = G::nearest(*value / scale.divisor * scale.factor);
        *code = number as u8;
        *value -= rounded * scale.decoded;
    }
}

/// Packs an even number of 4-bit codes. `shifts` places the first and the second of each pair.
#[multiversion(targets("x86_64+avx2"))]
pub(super) fn nibbles(codes: &[u8], shifts: [u32; 2]) -> Vec<u8> {
    let mut bytes = vec![0; codes.len() / 2];
    for (byte, &pair) in bytes.iter_mut().zip(codes.as_chunks().0) {
        let pair = u16::from_le_bytes(pair);
        *byte = ((pair & 15) << shifts[0] | pair >> 8 << shifts[1]) as u8;
    }
    bytes
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::format::dtype::Dtype;
    use crate::format::small_floats;

    fn check<G: Grid>(levels: &[f32]) {
        let halves = (0..=u16::MAX).map(|bits| half::f16::from_bits(bits).to_f32());
        for value in halves.filter(|it| it.is_finite()) {
            let (code, rounded) = G::nearest(value);
            assert_eq!(levels[code as usize].abs().to_bits(), rounded.abs().to_bits());
            let distance = |level: f32| (f64::from(level) - f64::from(value)).abs();
            let own = distance(levels[code as usize]);
            let is_better = |level: &&f32| {
                distance(**level) < own
                    || (code % 2 == 1
                        && distance(**level) <= own
                        && (**level - rounded).abs() > 0.0)
            };
            assert_eq!(levels.iter().find(is_better), None, "{value}");
        }
    }

    #[test]
    fn each_value_gets_the_nearest_code_or_the_even_one() {
        check::<E4M3>(small_floats::table(Dtype::F8E4M3));
        check::<E2M1>(&small_floats::table(Dtype::F4)[..16]);
        check::<Integers<4>>(&(-8_i16..8).map(f32::from).collect::<Vec<_>>());
        check::<Integers<8>>(&(-128_i16..128).map(f32::from).collect::<Vec<_>>());
    }
}
