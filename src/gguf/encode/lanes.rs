//! Arithmetic on sixteen groups of values at once, one in each lane of a vector.
//!
//! Every lane does the same operations in the same order, and none is fused. So the results are
//! those of scalar code, whichever instructions the processor has.

#![expect(clippy::inline_always, reason = "each caller is compiled for its own instructions")]

use std::ops::{Add, BitAnd, BitOr, Div, Mul, Neg, Sub};

pub(super) const LANES: usize = 16;
/// Adding this to a float of less than 2²² leaves the nearest integer in its low bits.
const ROUNDER: f32 = 12_582_912.0;

#[derive(Clone, Copy)]
pub(super) struct Lanes(pub [f32; LANES]);

#[derive(Clone, Copy)]
pub(super) struct Mask([u32; LANES]);

/// Groups of `N` values: the first of each, then the second of each, and so on.
pub(super) type Groups<const N: usize> = [Lanes; N];

/// The nearest integer, with ties to even. What is out of range wraps around, as it does in ggml.
#[inline(always)]
pub(super) fn nearest(value: f32) -> f32 {
    f32::from_bits((value + ROUNDER).to_bits() & 0x007f_ffff | 0x4b00_0000) - ROUNDER
}

/// The low byte of the nearest integer.
#[inline(always)]
pub(super) fn byte(value: f32) -> u8 {
    (value + ROUNDER).to_bits() as u8
}

#[inline(always)]
pub(super) fn clamp(value: f32, low: f32, high: f32) -> f32 {
    let value = if value < high { value } else { high };
    if value > low { value } else { low }
}

#[inline(always)]
fn each<T: Copy + Default>(of_lane: impl Fn(usize) -> T) -> [T; LANES] {
    let mut all = [T::default(); LANES];
    for (lane, slot) in all.iter_mut().enumerate() {
        *slot = of_lane(lane);
    }
    all
}

/// Up to sixteen groups that lie end to end. The other lanes are zero.
#[inline(always)]
pub(super) fn groups<const N: usize>(values: &[f32]) -> Groups<N> {
    let mut all = [Lanes::ZERO; N];
    for (lane, group) in values.as_chunks::<N>().0.iter().take(LANES).enumerate() {
        for (lanes, value) in all.iter_mut().zip(group) {
            lanes.0[lane] = *value;
        }
    }
    all
}

/// The low bytes of whole numbers, group by group.
#[inline(always)]
pub(super) fn bytes<const N: usize>(codes: &Groups<N>) -> [[u8; N]; LANES] {
    let mut all = [[0; N]; LANES];
    for (position, lanes) in codes.iter().enumerate() {
        for (group, code) in all.iter_mut().zip(each(|lane| byte(lanes.0[lane]))) {
            group[position] = code;
        }
    }
    all
}

impl Lanes {
    pub const ZERO: Self = Self::all(0.0);

    #[inline(always)]
    pub const fn all(value: f32) -> Self {
        Self([value; LANES])
    }

    #[inline(always)]
    pub fn map(self, change: impl Fn(f32) -> f32) -> Self {
        Self(each(|lane| change(self.0[lane])))
    }

    #[inline(always)]
    pub fn abs(self) -> Self {
        self.map(f32::abs)
    }

    /// The nearest integers from `low` to `high`.
    #[inline(always)]
    pub fn codes(self, low: f32, high: f32) -> Self {
        self.map(|value| clamp(nearest(value), low, high))
    }

    #[inline(always)]
    pub fn above(self, other: impl Into<Self>) -> Mask {
        let other = other.into();
        Mask(each(|lane| if self.0[lane] > other.0[lane] { u32::MAX } else { 0 }))
    }

    #[inline(always)]
    pub fn below(self, other: impl Into<Self>) -> Mask {
        other.into().above(self)
    }

    #[inline(always)]
    pub fn differs_from(self, other: impl Into<Self> + Copy) -> Mask {
        self.above(other) | self.below(other)
    }
}

impl Mask {
    pub const NONE: Self = Self([0; LANES]);

    #[inline(always)]
    pub fn pick(self, if_set: impl Into<Lanes>, otherwise: impl Into<Lanes>) -> Lanes {
        let (if_set, otherwise) = (if_set.into(), otherwise.into());
        Lanes(each(|lane| if self.0[lane] == 0 { otherwise.0[lane] } else { if_set.0[lane] }))
    }

    #[inline(always)]
    pub fn is_any(self) -> bool {
        self.0.iter().fold(0, |all, lane| all | lane) != 0
    }
}

impl From<f32> for Lanes {
    #[inline(always)]
    fn from(value: f32) -> Self {
        Self::all(value)
    }
}

impl Neg for Lanes {
    type Output = Self;

    #[inline(always)]
    fn neg(self) -> Self {
        self.map(Neg::neg)
    }
}

macro_rules! by_lane {
    ($kind:ident: $($operator:ident $method:ident),*) => {$(
        impl<T: Into<$kind>> $operator<T> for $kind {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: T) -> Self {
                let other = other.into();
                Self(each(|lane| self.0[lane].$method(other.0[lane])))
            }
        }
    )*};
}

by_lane!(Lanes: Add add, Sub sub, Mul mul, Div div);
by_lane!(Mask: BitAnd bitand, BitOr bitor);
