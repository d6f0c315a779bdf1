//! Weighted sums of tensors.
//!
//! They are computed in F64 whatever the dtypes. In F32, the mean of identical tensors would differ
//! from them, and the mean of masks near the largest float would overflow.

use std::sync::Arc;

use multiversion::multiversion;

use super::Tensor;
use super::content::ContentRef;
use super::finite::{any_lost, are_finite};
use super::formula::Formula;
use super::overflow::Overflow;
use super::real::Real;
use super::records::alongside;
use crate::error::Result;
use crate::format::dtype::Dtype;

/// The values in a batch: few enough `f64`s to fit a core's cache.
pub(crate) const BATCH: usize = 1 << 14;

/// A tensor, and what it is multiplied by.
pub(crate) type Term = (Tensor, f64);

/// A weighted sum of float tensors of one shape, divided by `divisor`.
pub(crate) struct WeightedSum {
    /// The term for the tensor that the sum replaces. If its factor is zero it is left out, since
    /// zero times infinity is NaN, and `others` must then not be empty.
    pub own: Term,
    pub others: Vec<Term>,
    pub divisor: f64,
}

impl WeightedSum {
    /// The sum as a tensor of dtype `to`. Reading a value that is finite in `own` and not in the
    /// result is reported to `overflow`.
    pub fn rounded(self, to: Dtype, overflow: Arc<Overflow>) -> Tensor {
        let (tensors, factors): (Vec<_>, Vec<_>) =
            [self.own].into_iter().chain(self.others).unzip();
        Tensor::elementwise(tensors, |tensors| {
            let mut others: Vec<_> = tensors.into_iter().zip(factors).collect();
            let own = others.remove(0);
            Self { own, others, divisor: self.divisor }.in_order(to, overflow)
        })
    }

    fn in_order(self, to: Dtype, overflow: Arc<Overflow>) -> Tensor {
        let (own, factor) = &self.own;
        let steps = own.steps() + self.others.iter().map(|(other, _)| other.steps()).sum::<u64>();
        let terms = (*factor != 0.0).then_some(&self.own).into_iter().chain(&self.others);
        let inputs = in_step(&terms.map(|(tensor, _)| &tensor.content).collect::<Vec<_>>());
        let shape = own.shape().to_vec();
        let flag = overflow.clone();
        let sum =
            Formula::new(shape, &inputs, move |first, count| self.values(first, count, &flag));
        sum.in_batches_of(BATCH).rounded(to, Some(overflow.clone())).watched_by(steps, overflow)
    }

    /// Computes `count` sums from index `first`.
    pub fn values(&self, first: u64, count: usize, overflow: &Overflow) -> Result<Vec<f64>> {
        let read =
            if self.own.0.dtype().fits_f32() { Self::read::<f32> } else { Self::read::<f64> };
        read(self, first, count, overflow)
    }

    /// `T` must hold the values of `own` exactly.
    fn read<T: Real>(&self, first: u64, count: usize, overflow: &Overflow) -> Result<Vec<f64>> {
        let (own, factor) = &self.own;
        let read_own = || T::read(own, first, count);
        let old = (*factor != 0.0).then(read_own).transpose()?;
        // Negative zero is the additive identity: starting from it keeps the sign of a zero.
        let mut sums = vec![-0.0; count];
        if let Some(old) = &old {
            add_values(&mut sums, old, *factor);
        }
        self.others.iter().try_for_each(|(other, factor)| add(&mut sums, other, first, *factor))?;
        if self.divisor > 1.0 {
            divide(&mut sums, self.divisor);
        }
        if !are_finite(&sums) {
            let old = old.map_or_else(read_own, Ok)?;
            overflow.check(|| any_lost(&old, &sums))?;
        }
        Ok(sums)
    }
}

/// Combines `contents` into one input that stands for reading them all. It is a balanced tree, so
/// that a mean of thousands of tensors needs little stack.
pub(crate) fn in_step(contents: &[&ContentRef]) -> ContentRef {
    match contents.split_at(contents.len() / 2) {
        ([], only) => only[0].clone(),
        (left, right) => alongside(&in_step(left), &in_step(right), true),
    }
}

fn add(sums: &mut [f64], tensor: &Tensor, first: u64, factor: f64) -> Result<()> {
    if tensor.dtype().fits_f32() {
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
