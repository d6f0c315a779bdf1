//! How the values of two tensors differ.

use bytemuck::try_cast_slice;
use multiversion::multiversion;

use crate::error::Result;
use crate::format::dtype::{Dtype, Spec};
use crate::load::scan::scan;
use crate::tensor::content::{self, Progress};
use crate::tensor::{Tensor, records};

/// Independent accumulators, which the compiler turns into vector registers.
const LANES: usize = 16;

/// Two values are close if they are at most `absolute + relative * |old|` apart, as in NumPy.
#[derive(Clone, Copy)]
pub(crate) struct Tolerance {
    pub absolute: f64,
    pub relative: f64,
}

impl Tolerance {
    fn is_exceeded(self, gap: f64, old: f64) -> bool {
        gap > self.absolute + self.relative * old
    }
}

/// The L2 norms of the old values, the new values and their difference, over the finite pairs. Sums
/// of squares would overflow for large F64 values.
#[derive(Clone, Copy, Default)]
pub(crate) struct Norms {
    old: f64,
    new: f64,
    gap: f64,
    /// The cosine similarity, kept instead of the dot product, which would overflow too. Zero if
    /// either norm is zero.
    cosine: f64,
}

/// `part / whole`, or zero if `whole` is zero.
fn share(part: f64, whole: f64) -> f64 {
    if whole == 0.0 { 0.0 } else { part / whole }
}

impl Norms {
    pub fn merge(self, other: Self) -> Self {
        let old = self.old.hypot(other.old);
        let new = self.new.hypot(other.new);
        let cosine = self.part_of_cosine(old, new) + other.part_of_cosine(old, new);
        Self { old, new, gap: self.gap.hypot(other.gap), cosine }
    }

    /// What these pairs add to the cosine of a whole that has the norms `old` and `new`.
    fn part_of_cosine(self, old: f64, new: f64) -> f64 {
        self.cosine * share(self.old, old) * share(self.new, new)
    }

    /// The norm of the difference over the old norm. Infinite if only the old values are all zero.
    pub fn relative_l2(self) -> f64 {
        if self.gap == 0.0 { 0.0 } else { self.gap / self.old }
    }

    /// The cosine similarity, or NaN if either side is all zero.
    pub fn cosine(self) -> f64 {
        if self.old.min(self.new) == 0.0 { f64::NAN } else { self.cosine.clamp(-1.0, 1.0) }
    }
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Difference {
    /// Whether the tensors differ: in any byte if their dtypes match, and otherwise in any value.
    pub exists: bool,
    /// The largest absolute difference among the finite pairs.
    pub largest: f64,
    /// The pairs that differ and have a NaN or an infinity.
    pub non_finite: u64,
    /// The finite pairs that are not within the tolerance, if one was given.
    pub far: u64,
    pub norms: Norms,
}

impl Difference {
    fn merge(self, other: Self) -> Self {
        Self {
            exists: self.exists || other.exists,
            largest: self.largest.max(other.largest),
            non_finite: self.non_finite + other.non_finite,
            far: self.far + other.far,
            norms: self.norms.merge(other.norms),
        }
    }

    /// The difference of one pair of finite values, given as magnitudes.
    fn of_finite(norms: Norms, tolerance: Option<Tolerance>) -> Self {
        let is_far = tolerance.is_some_and(|each| each.is_exceeded(norms.gap, norms.old));
        Self {
            exists: norms.gap > 0.0,
            largest: norms.gap,
            non_finite: 0,
            far: is_far.into(),
            norms,
        }
    }

    #[expect(clippy::float_cmp, reason = "any difference counts")]
    fn of_pair(old: [f64; 2], new: [f64; 2], tolerance: Option<Tolerance>) -> Self {
        if old.iter().chain(&new).all(|part| part.is_finite()) {
            let gap = (old[0] - new[0]).hypot(old[1] - new[1]).min(f64::MAX);
            let [old_size, new_size] = [old, new].map(|[real, imaginary]| real.hypot(imaginary));
            let product = |part: usize| share(old[part], old_size) * share(new[part], new_size);
            let cosine = product(0) + product(1);
            return Self::of_finite(Norms { old: old_size, new: new_size, gap, cosine }, tolerance);
        }
        let exists = !old.iter().zip(new).all(|(&a, b)| a == b || (a.is_nan() && b.is_nan()));
        Self { exists, non_finite: exists.into(), ..Self::default() }
    }

    /// The fast path for `f32` values. `None` if a value is not finite, or a difference overflows.
    fn from_f32s(old: &[f32], new: &[f32], tolerance: Option<Tolerance>) -> Option<Self> {
        let largest = Some(largest_gap(old, new)).filter(|gap| gap.is_finite())?;
        let [squares @ .., dot] = sums_of_products(old, new);
        let [old_norm, new_norm, gap] = squares.map(f64::sqrt);
        let cosine = share(dot, old_norm * new_norm);
        let far = tolerance.map_or(0, |tolerance| count_far(old, new, tolerance));
        let norms = Norms { old: old_norm, new: new_norm, gap, cosine };
        Some(Self { exists: largest > 0.0, largest, non_finite: 0, far, norms })
    }

    fn of_values(block: Block<'_>, tolerance: Option<Tolerance>) -> Result<Self> {
        let Block { old, new, first, count } = block;
        let both = |test: fn(Dtype) -> bool| test(old.dtype()) && test(new.dtype());
        if both(Dtype::fits_f32) {
            let old = old.read_f32(first, count)?;
            let new = new.read_f32(first, count)?;
            if let Some(difference) = Self::from_f32s(&old, &new, tolerance) {
                return Ok(difference);
            }
        } else if both(Dtype::is_integer) {
            let pairs =
                old.read_integers(first, count)?.into_iter().zip(new.read_integers(first, count)?);
            let norms = pairs.map(|(old, new)| {
                let cosine = (old.signum() * new.signum()) as f64;
                let [old, new, gap] = [old, new, new - old].map(|each| each.unsigned_abs() as f64);
                Self::of_finite(Norms { old, new, gap, cosine }, tolerance)
            });
            return Ok(Self::sum(&norms.collect::<Vec<_>>()));
        }
        let pairs =
            old.read_complex(first, count)?.into_iter().zip(new.read_complex(first, count)?);
        let each = pairs.map(|(old, new)| Self::of_pair(old, new, tolerance));
        Ok(Self::sum(&each.collect::<Vec<_>>()))
    }

    /// Merges `all`, like repeated `merge` but without three calls of `hypot` for each.
    fn sum(all: &[Self]) -> Self {
        let norm = |part: fn(&Norms) -> f64| {
            let parts = all.iter().map(|each| part(&each.norms));
            let scale = parts.clone().fold(f64::MIN_POSITIVE, f64::max);
            parts.map(|part| (part / scale) * (part / scale)).sum::<f64>().sqrt() * scale
        };
        let old = norm(|norms| norms.old);
        let new = norm(|norms| norms.new);
        let cosine = all.iter().map(|each| each.norms.part_of_cosine(old, new)).sum();
        Self {
            exists: all.iter().any(|each| each.exists),
            largest: all.iter().map(|each| each.largest).fold(0.0, f64::max),
            non_finite: all.iter().map(|each| each.non_finite).sum(),
            far: all.iter().map(|each| each.far).sum(),
            norms: Norms { old, new, gap: norm(|norms| norms.gap), cosine },
        }
    }

    /// Compares one block. If the bytes are identical, norms are computed only with
    /// `measures_same`.
    fn of_block(
        block: Block<'_>,
        tolerance: Option<Tolerance>,
        measures_same: bool,
    ) -> Result<Self> {
        let Block { old, new, first, count } = block;
        let dtype = old.dtype();
        if dtype != new.dtype() {
            return Self::of_values(block, tolerance);
        }
        let [offset, length] = [first, count as u64].map(|n| dtype.bytes_of(n).unwrap_or_default());
        let old = old.content.read_vec(offset, length)?;
        let new = new.content.read_vec(offset, length)?;
        let exists = old != new;
        if !dtype.has_values() || !(exists || measures_same) {
            return Ok(Self { exists, far: exists.into(), ..Self::default() });
        }
        // F32 needs no decoding, so no second copy.
        if let (Dtype::F32, Ok(old), Ok(new)) = (dtype, try_cast_slice(&old), try_cast_slice(&new))
            && let Some(difference) = Self::from_f32s(old, new, tolerance)
        {
            return Ok(Self { exists, ..difference });
        }
        let [old, new] = &[old, new].map(|bytes| Tensor {
            spec: Spec::new(dtype, [count as u64]),
            content: content::bytes(bytes),
        });
        Ok(Self { exists, ..Self::of_values(Block { old, new, first: 0, count }, tolerance)? })
    }
}

/// The same run of elements in two tensors.
#[derive(Clone, Copy)]
struct Block<'a> {
    old: &'a Tensor,
    new: &'a Tensor,
    first: u64,
    count: usize,
}

/// The largest absolute difference, computed in `f32`. It is not finite if a value is not, or if it
/// overflows. Magnitudes sort as their bits do, with NaN above all.
#[multiversion(targets("x86_64+avx2"))]
fn largest_gap(old: &[f32], new: &[f32]) -> f64 {
    let mut largest = 0;
    for (&a, &b) in old.iter().zip(new) {
        largest = (a - b).abs().to_bits().max(largest);
    }
    f32::from_bits(largest).into()
}

/// The sums of squares of the old values, the new ones and their differences, and the dot product.
#[multiversion(targets("x86_64+avx2"))]
fn sums_of_products(old: &[f32], new: &[f32]) -> [f64; 4] {
    // Four passes, as the compiler shuffles registers between four sums that share a loop.
    [
        sum_of(old, new, |old, _| old * old),
        sum_of(old, new, |_, new| new * new),
        sum_of(old, new, |old, new| (new - old) * (new - old)),
        sum_of(old, new, |old, new| old * new),
    ]
}

#[expect(clippy::inline_always, reason = "it must be compiled for its caller's processor")]
#[inline(always)]
fn sum_of(old: &[f32], new: &[f32], term: impl Fn(f64, f64) -> f64) -> f64 {
    let mut sums = [0.0; LANES];
    let (old_rows, old_rest) = old.as_chunks::<LANES>();
    let (new_rows, new_rest) = new.as_chunks::<LANES>();
    for (old, new) in old_rows.iter().zip(new_rows) {
        for lane in 0..LANES {
            sums[lane] += term(old[lane].into(), new[lane].into());
        }
    }
    for (&old, &new) in old_rest.iter().zip(new_rest) {
        sums[0] += term(old.into(), new.into());
    }
    sums.iter().sum()
}

#[multiversion(targets("x86_64+avx2"))]
fn count_far(old: &[f32], new: &[f32], tolerance: Tolerance) -> u64 {
    let mut count = 0;
    for (&old, &new) in old.iter().zip(new) {
        let old = f64::from(old);
        let new = f64::from(new);
        count += u64::from(tolerance.is_exceeded((new - old).abs(), old.abs()));
    }
    count
}

/// Whether two tensors can be compared element by element, in row-major order.
pub(crate) fn are_comparable(left: &Tensor, right: &Tensor) -> bool {
    let have_values = left.dtype().has_values() && right.dtype().has_values();
    left.elements() == right.elements() && (have_values || left.dtype() == right.dtype())
}

/// Compares each `(old, new)` pair, which must be comparable. Tensors of the same dtype, shape and
/// bytes are not decoded, and get no norms.
pub(crate) fn all(
    pairs: &[(&Tensor, &Tensor)],
    tolerance: Option<Tolerance>,
    progress: Progress<'_>,
) -> Result<Vec<Difference>> {
    let decoded: Vec<_> = pairs.iter().map(|(old, new)| (old.decoded(), new.decoded())).collect();
    let pairs = &decoded.iter().map(|(old, new)| (old, new)).collect::<Vec<_>>()[..];
    let mut compare = |pairs: &[(&Tensor, &Tensor)], measures_same: bool| {
        let both = |(old, new): &(&Tensor, &Tensor)| Tensor {
            spec: old.spec.clone(),
            content: records::alongside(&old.content, &new.content, true),
        };
        let both: Vec<_> = pairs.iter().map(both).collect();
        let visit = |number: usize, first, count| {
            let (old, new) = pairs[number];
            let block = Block { old, new, first, count };
            let measures_same = measures_same || old.spec != new.spec;
            let difference = Difference::of_block(block, tolerance, measures_same)?;
            Ok((difference, !difference.exists && !measures_same))
        };
        let merge = |left: (Difference, bool), right: (Difference, bool)| {
            (left.0.merge(right.0), left.1 || right.1)
        };
        scan(&both.iter().collect::<Vec<_>>(), visit, merge, progress)
    };
    let mut found = compare(pairs, false)?;
    // Norms skipped the identical blocks, so rescan the tensors that differ only in part. They are
    // rare, so this costs less than decoding every block.
    let is_partial = |&number: &usize| found[number].0.exists && found[number].1;
    let partial: Vec<_> = (0..pairs.len()).filter(is_partial).collect();
    let again = compare(&partial.iter().map(|&number| pairs[number]).collect::<Vec<_>>(), true)?;
    for (number, measured) in partial.into_iter().zip(again) {
        found[number] = measured;
    }
    Ok(found.into_iter().map(|(difference, _)| difference).collect())
}
