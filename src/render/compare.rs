//! How the values of two tensors differ.

use bytemuck::try_cast_slice;
use multiversion::multiversion;

use super::scan::scan;
use crate::error::Result;
use crate::format::dtype::{Dtype, Spec};
use crate::tensor::Tensor;
use crate::tensor::content::{self, Progress};

#[derive(Clone, Copy, Default)]
pub(crate) struct Difference {
    /// Of one dtype: whether any byte differs. Of two: whether any value does.
    pub exists: bool,
    /// Among the pairs in which both are finite.
    pub largest: f64,
    /// The pairs that differ and have a NaN or an infinity.
    pub non_finite: u64,
}

impl Difference {
    fn merge(self, other: Self) -> Self {
        Self {
            exists: self.exists || other.exists,
            largest: self.largest.max(other.largest),
            non_finite: self.non_finite + other.non_finite,
        }
    }

    fn of_gap(largest: f64) -> Self {
        Self { exists: largest > 0.0, largest, non_finite: 0 }
    }

    #[expect(clippy::float_cmp, reason = "any difference counts")]
    fn of_pair((left, right): ([f64; 2], [f64; 2])) -> Self {
        if left.iter().chain(&right).all(|part| part.is_finite()) {
            return Self::of_gap((left[0] - right[0]).hypot(left[1] - right[1]).min(f64::MAX));
        }
        let exists = !left.iter().zip(right).all(|(&a, b)| a == b || (a.is_nan() && b.is_nan()));
        Self { exists, largest: 0.0, non_finite: exists.into() }
    }

    fn of_values(left: &Tensor, right: &Tensor, first: u64, count: usize) -> Result<Self> {
        let both = |test: fn(Dtype) -> bool| test(left.dtype()) && test(right.dtype());
        if both(Dtype::fits_single) {
            let gap = largest_gap(&left.singles(first, count)?, &right.singles(first, count)?);
            if gap.is_finite() {
                return Ok(Self::of_gap(gap));
            }
        } else if both(Dtype::is_integer) {
            let pairs = left.integers(first, count)?.into_iter().zip(right.integers(first, count)?);
            return Ok(Self::of_gap(pairs.map(|(a, b)| a.abs_diff(b)).max().unwrap_or(0) as f64));
        }
        let pairs = left.complexes(first, count)?.into_iter().zip(right.complexes(first, count)?);
        Ok(pairs.map(Self::of_pair).fold(Self::default(), Self::merge))
    }

    fn of_block(left: &Tensor, right: &Tensor, first: u64, count: usize) -> Result<Self> {
        let dtype = left.dtype();
        if dtype != right.dtype() {
            return Self::of_values(left, right, first, count);
        }
        let [offset, length] = [first, count as u64].map(|n| dtype.bytes_of(n).unwrap_or_default());
        let (ours, theirs) =
            (left.content.read_vec(offset, length)?, right.content.read_vec(offset, length)?);
        let exists = ours != theirs;
        if !exists || !dtype.has_values() {
            return Ok(Self { exists, ..Self::default() });
        }
        // F32 needs no decoding, so no second copy.
        if let (Dtype::F32, Ok(ours), Ok(theirs)) =
            (dtype, try_cast_slice(&ours), try_cast_slice(&theirs))
            && let largest = largest_gap(ours, theirs)
            && largest.is_finite()
        {
            return Ok(Self { exists, largest, non_finite: 0 });
        }
        let block = |bytes| Tensor {
            spec: Spec::new(dtype, [count as u64]),
            content: content::bytes(bytes),
        };
        Ok(Self { exists, ..Self::of_values(&block(ours), &block(theirs), 0, count)? })
    }
}

/// Not finite if any value is not. Magnitudes sort as their bits do, with NaN above all.
/// It is rounded to f32, so it can also overflow.
#[multiversion(targets("x86_64+avx2"))]
fn largest_gap(left: &[f32], right: &[f32]) -> f64 {
    let mut largest = 0;
    for (&a, &b) in left.iter().zip(right) {
        largest = (a - b).abs().to_bits().max(largest);
    }
    f32::from_bits(largest).into()
}

/// Whether two tensors can be compared element by element, in row-major order.
pub(crate) fn are_comparable(left: &Tensor, right: &Tensor) -> bool {
    let have_values = left.dtype().has_values() && right.dtype().has_values();
    left.elements() == right.elements() && (have_values || left.dtype() == right.dtype())
}

/// Each pair is comparable.
pub(crate) fn all(pairs: &[(&Tensor, &Tensor)], progress: Progress<'_>) -> Result<Vec<Difference>> {
    let lefts: Vec<_> = pairs.iter().map(|pair| pair.0).collect();
    let visit = |number: usize, first, count| {
        Difference::of_block(pairs[number].0, pairs[number].1, first, count)
    };
    scan(&lefts, visit, Difference::merge, progress)
}
