//! Weighted sums of tensors.
//!
//! They are made in F64 whatever the dtypes. In F32, a tensor that every term has alike would not
//! come out as it went in, and the mean of masks near the largest float would overflow.

use multiversion::multiversion;

use super::Tensor;
use super::formula::Formula;
use super::real::Real;
use crate::error::Result;

/// Few enough doubles for a core's cache.
const BATCH: usize = 1 << 14;

/// The sum of each tensor times its factor, over `divisor`. There is at least one. They hold floats,
/// and have one shape.
pub(crate) fn weighted(terms: Vec<(Tensor, f64)>, divisor: f64) -> Formula<f64> {
    let all = terms.clone();
    let sum = Formula::new(all[0].0.shape(), &all[0].0.content, move |first, count| {
        // Adding anything to a negative zero leaves it as it is, even another zero.
        let mut sums = vec![-0.0; count];
        terms.iter().try_for_each(|(tensor, factor)| add(&mut sums, tensor, first, *factor))?;
        if divisor > 1.0 {
            divide(&mut sums, divisor);
        }
        Ok(sums)
    });
    all[1..].iter().fold(sum, |sum, (other, _)| sum.reading(&other.content)).in_batches_of(BATCH)
}

fn add(sums: &mut [f64], tensor: &Tensor, first: u64, factor: f64) -> Result<()> {
    if tensor.dtype().fits_single() {
        add_values(sums, &f32::read(tensor, first, sums.len())?, factor);
    } else {
        add_values(sums, &f64::read(tensor, first, sums.len())?, factor);
    }
    Ok(())
}

#[multiversion(targets("x86_64+avx2"))]
fn add_values<T: Real>(sums: &mut [f64], values: &[T], factor: f64) {
    for (sum, &value) in sums.iter_mut().zip(values) {
        *sum += factor * value.into();
    }
}

#[multiversion(targets("x86_64+avx2"))]
fn divide(sums: &mut [f64], divisor: f64) {
    for sum in sums {
        *sum /= divisor;
    }
}
