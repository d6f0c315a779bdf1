//! Statistics of a tensor's values.

use multiversion::multiversion;
use serde_json::{Value, json};

use crate::error::Result;
use crate::load::scan::scan;
use crate::tensor::Tensor;
use crate::tensor::content::{ContentRef, Progress};
use crate::tensor::summary::summary;

/// The fixed length of a `.stats.json` file: room for eight keys with their longest values.
const FILE_LENGTH: usize = 288;
/// Independent accumulators, which the compiler turns into vector registers.
const LANES: usize = 16;

#[derive(Clone, Copy, Default)]
pub(crate) struct Stats {
    pub nan: u64,
    pub inf: u64,
    /// The place of the first NaN or infinity, in row-major order.
    pub first_non_finite: Option<u64>,
    zeros: u64,
    /// The count of finite values. The fields below cover only those, and mean nothing if it is 0.
    finite: u64,
    min: f64,
    max: f64,
    mean: f64,
    /// The standard deviation, kept instead of a sum of squares, which large F64 values overflow.
    std: f64,
    /// `min` and `max` of 64-bit integers, which an f64 would round.
    exact: Option<(i128, i128)>,
}

impl Stats {
    fn merge(self, other: Self) -> Self {
        let nan = self.nan + other.nan;
        let inf = self.inf + other.inf;
        let zeros = self.zeros + other.zeros;
        let before = self.finite + self.nan + self.inf;
        let first_non_finite =
            self.first_non_finite.or(other.first_non_finite.map(|at| before + at));
        if self.finite == 0 || other.finite == 0 {
            let of_finite = if self.finite == 0 { other } else { self };
            return Self { nan, inf, first_non_finite, zeros, ..of_finite };
        }
        let finite = self.finite + other.finite;
        let own = self.finite as f64 / finite as f64;
        let theirs = other.finite as f64 / finite as f64;
        let half_gap = other.mean / 2.0 - self.mean / 2.0;
        let within = (own.sqrt() * self.std).hypot(theirs.sqrt() * other.std);
        Self {
            nan,
            inf,
            first_non_finite,
            zeros,
            finite,
            min: self.min.min(other.min),
            max: self.max.max(other.max),
            mean: self.mean + theirs * half_gap + theirs * half_gap,
            std: within.hypot(2.0 * (own * theirs).sqrt() * half_gap),
            exact: self.exact.zip(other.exact).map(|(a, b)| (a.0.min(b.0), a.1.max(b.1))),
        }
    }

    fn of_block(tensor: &Tensor, first: u64, count: usize) -> Result<Self> {
        let dtype = tensor.dtype();
        if dtype.fits_f32() {
            return Ok(Self::of_values(tensor.read_f32(first, count)?));
        }
        if dtype.is_integer() && dtype.bits() == 64 {
            let values = tensor.read_integers(first, count)?;
            let exact = values.iter().copied().min().zip(values.iter().copied().max());
            return Ok(Self {
                exact,
                ..Self::of_values(values.iter().map(|&v| v as f64).collect())
            });
        }
        let mut values = tensor.read_f64(first, count)?;
        let stats = Self::of_values(values.clone());
        // Squares of these would leave the range of an f64. A power of two scales them exactly.
        let scale = match stats.min.abs().max(stats.max.abs()) {
            1e140.. => 2_f64.powi(-600),
            ..1e-140 => 2_f64.powi(600),
            _ => return Ok(stats),
        };
        for value in &mut values {
            *value *= scale;
        }
        let scaled = Self::of_values(values);
        Ok(Self { mean: scaled.mean / scale, std: scaled.std / scale, ..stats })
    }

    fn of_values<T: Float>(mut values: Vec<T>) -> Self {
        let stats = moments(&values);
        if stats.mean.is_finite() {
            return stats;
        }
        let count = values.len();
        let nan = values.iter().filter(|&&v| v.into().is_nan()).count();
        let first_non_finite =
            values.iter().position(|&v| !v.into().is_finite()).map(|at| at as u64);
        values.retain(|&value| value.into().is_finite());
        let inf = (count - nan - values.len()) as u64;
        Self { nan: nan as u64, inf, first_non_finite, ..moments(&values) }
    }

    fn to_json(self, is_integer: bool) -> Value {
        let (min, max) = match self.exact {
            Some((min, max)) => (json!(min), json!(max)),
            None if is_integer => (json!(self.min as i64), json!(self.max as i64)),
            None => (json!(self.min), json!(self.max)),
        };
        let of_finite = |value: Value| if self.finite > 0 { value } else { Value::Null };
        json!({
            "count": self.finite + self.nan + self.inf,
            "nan": self.nan,
            "inf": self.inf,
            "zeros": self.zeros,
            "min": of_finite(min),
            "max": of_finite(max),
            "mean": of_finite(json!(self.mean)),
            "std": of_finite(json!(self.std)),
        })
    }
}

trait Float: Copy + Into<f64> {
    /// An integer that sorts as the float does. Integer `min` and `max` vectorise.
    type Key: Copy + Ord;
    fn key(self) -> Self::Key;
    fn from_key(key: Self::Key) -> Self;
    fn is_zero(self) -> bool;
}

macro_rules! float {
    ($float:ty, $key:ty) => {
        impl Float for $float {
            type Key = $key;
            fn key(self) -> $key {
                let bits = self.to_bits().cast_signed();
                bits ^ (bits >> (<$key>::BITS - 1) & <$key>::MAX)
            }
            fn from_key(key: $key) -> Self {
                Self::from_bits(Self::from_bits(key.cast_unsigned()).key().cast_unsigned())
            }
            fn is_zero(self) -> bool {
                self == 0.0
            }
        }
    };
}
float!(f32, i32);
float!(f64, i64);

/// Computes the statistics of finite `values`. If any is not finite, neither is the mean, and the
/// result must be discarded.
fn moments<T: Float>(values: &[T]) -> Stats {
    let Some(&first) = values.first() else { return Stats::default() };
    let (min, max, zeros) = extremes(first, values);
    let count = values.len() as f64;
    let mean = sum_of(values, |value| value) / count;
    // Clamp, since rounding could make the mean of equal values differ from them.
    let mean = if mean.is_finite() { mean.clamp(min, max) } else { mean };
    let std = (sum_of(values, |value| (value - mean) * (value - mean)) / count).sqrt();
    Stats {
        zeros: zeros.into(),
        finite: values.len() as u64,
        min,
        max,
        mean,
        std,
        ..Stats::default()
    }
}

#[multiversion(targets("x86_64+avx2"))]
fn extremes<T: Float>(first: T, values: &[T]) -> (f64, f64, u32) {
    let mut low = first.key();
    let mut high = first.key();
    let mut zeros = 0;
    for &value in values {
        (low, high) = (low.min(value.key()), high.max(value.key()));
        zeros += u32::from(value.is_zero());
    }
    (T::from_key(low).into(), T::from_key(high).into(), zeros)
}

#[multiversion(targets("x86_64+avx2"))]
fn sum_of<T: Float, F: Fn(f64) -> f64>(values: &[T], term: F) -> f64 {
    let (rows, rest) = values.as_chunks::<LANES>();
    let mut sums = [0.0; LANES];
    for row in rows {
        for (sum, &value) in sums.iter_mut().zip(row) {
            *sum += term(value.into());
        }
    }
    sums.into_iter().chain(rest.iter().map(|&value| term(value.into()))).sum()
}

/// Computes the statistics of each tensor. Every dtype must have readable values.
pub(crate) fn of_all(tensors: &[&Tensor], progress: Progress<'_>) -> Result<Vec<Stats>> {
    let decoded: Vec<_> = tensors.iter().map(|tensor| tensor.decoded()).collect();
    let tensors = &decoded.iter().collect::<Vec<_>>();
    scan(
        tensors,
        |number, first, count| Stats::of_block(tensors[number], first, count),
        Stats::merge,
        progress,
    )
}

pub(super) fn content(tensor: Tensor) -> ContentRef {
    summary(tensor.content.clone(), FILE_LENGTH, move |progress| {
        let stats = of_all(&[&tensor], progress)?[0].to_json(tensor.dtype().is_integer());
        Ok(format!("{:1$}\n", format!("{stats:#}"), FILE_LENGTH - 1).into_bytes())
    })
}
