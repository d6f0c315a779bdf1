//! Sums over runs of values. They are taken in F64 and in a fixed order, so every processor gives
//! the same.

use multiversion::multiversion;

const LANES: usize = 16;

#[multiversion(targets("x86_64+avx2"))]
pub(crate) fn dot(left: &[f32], right: &[f32]) -> f64 {
    sum_of(left, right, |left, right| left * right)
}

#[multiversion(targets("x86_64+avx2"))]
pub(crate) fn sum_of_magnitudes(values: &[f32]) -> f64 {
    sum_of(values, values, |value, _| value.abs())
}

#[expect(clippy::inline_always, reason = "it has to get its caller's vector instructions")]
#[inline(always)]
fn sum_of(left: &[f32], right: &[f32], term: impl Fn(f64, f64) -> f64) -> f64 {
    let (left, left_rest) = left.as_chunks::<LANES>();
    let (right, right_rest) = right.as_chunks::<LANES>();
    let mut sums = [0.0; LANES];
    for (left, right) in left.iter().zip(right) {
        for lane in 0..LANES {
            sums[lane] += term(left[lane].into(), right[lane].into());
        }
    }
    let rest = left_rest.iter().zip(right_rest);
    sums.into_iter().chain(rest.map(|(&left, &right)| term(left.into(), right.into()))).sum()
}
