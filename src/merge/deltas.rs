//! The differences between the others and the base: reading them, and adding them up.

use std::sync::Arc;

use multiversion::multiversion;

use super::Inputs;
use crate::error::Result;
use crate::load::scan::scan;
use crate::tensor::Tensor;
use crate::tensor::content::Progress;
use crate::tensor::finite::watching;
use crate::tensor::formula::Formula;
use crate::tensor::overflow::Overflow;
use crate::tensor::pass::Pass;
use crate::tensor::real::Real;
use crate::tensor::sum::{BATCH, in_step};

/// Which of one checkpoint's differences count.
pub(super) trait Trim: Send + Sync + 'static {
    /// Zeroes or rescales a run of differences, which starts at index `first`.
    fn apply(&self, first: u64, deltas: &mut [f32]);
}

/// How trimmed differences make one.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Combination {
    Sum,
    /// Only those count that have the sign of the sum.
    SumOfAgreeing,
    MeanOfAgreeing,
}

impl Inputs {
    /// The base, as a tensor that declares all the others as inputs too.
    pub(super) fn together(&self) -> Tensor {
        let all = [&self.base].into_iter().chain(self.others.iter().map(|it| &it.tensor));
        let content = in_step(&all.map(|it| &it.content).collect::<Vec<_>>());
        Tensor { spec: self.base.spec.clone(), content }
    }

    pub(super) fn pass<T: Send + Sync + 'static>(
        &self,
        compute: impl Fn(&Self, Progress<'_>) -> Result<T> + Send + Sync + 'static,
    ) -> Arc<Pass<T>> {
        let inputs = self.clone();
        Pass::new(self.together().content, move |progress| compute(&inputs, progress))
    }

    pub(super) fn finished<T: Real>(&self, values: Formula<T>, overflow: Arc<Overflow>) -> Tensor {
        let rounded = values.rounded(self.base.dtype(), Some(overflow.clone()));
        rounded.watched_by(self.together().steps(), overflow)
    }

    /// A run of the differences of each other.
    pub(super) fn deltas(&self, first: u64, count: usize) -> Result<Vec<Vec<f32>>> {
        if self.base.dtype().fits_f32() {
            self.deltas_from(&f32::read(&self.base, first, count)?, first)
        } else {
            self.deltas_from(&f64::read(&self.base, first, count)?, first)
        }
    }

    fn deltas_from<T: Real>(&self, base: &[T], first: u64) -> Result<Vec<Vec<f32>>> {
        let others = self.others.iter().map(|it| T::read(&it.tensor, first, base.len()));
        others.map(|other| Ok(differences(&other?, base))).collect()
    }

    /// Adds up, place by place, the numbers that `measure` gives for each run of values.
    pub(super) fn sums(
        &self,
        measure: impl Fn(u64, usize) -> Result<Vec<f64>> + Sync,
        progress: Progress<'_>,
    ) -> Result<Vec<f64>> {
        let add = |sums: Vec<f64>, mut more: Vec<f64>| {
            more.iter_mut().zip(sums).for_each(|(more, sum)| *more += sum);
            more
        };
        Ok(scan(&[&self.together()], |_, first, count| measure(first, count), add, progress)?
            .remove(0))
    }

    /// The base plus the others' differences, each weighted and trimmed as `trims` says.
    pub(super) fn trimmed<R: Trim>(
        &self,
        trims: Arc<Pass<Vec<R>>>,
        combination: Combination,
        overflow: Arc<Overflow>,
    ) -> Tensor {
        if self.base.dtype().fits_f32() {
            self.trimmed_in::<f32, R>(trims, combination, overflow)
        } else {
            self.trimmed_in::<f64, R>(trims, combination, overflow)
        }
    }

    fn trimmed_in<T: Real, R: Trim>(
        &self,
        trims: Arc<Pass<Vec<R>>>,
        combination: Combination,
        overflow: Arc<Overflow>,
    ) -> Tensor {
        let inputs = self.clone();
        let share = 1.0 / self.others.len() as f64;
        let weights: Vec<_> =
            self.others.iter().map(|it| it.weight.unwrap_or(share) as f32).collect();
        let flag = overflow.clone();
        let values = Formula::new(self.base.shape(), &trims.as_input(), move |first, count| {
            let trims = trims.get()?;
            let mut values = T::read(&inputs.base, first, count)?;
            let mut deltas = inputs.deltas_from(&values, first)?;
            trims.iter().zip(&mut deltas).for_each(|(trim, deltas)| trim.apply(first, deltas));
            let changes = combined(&deltas, &weights, combination);
            watching(&flag, &mut values, |values| {
                add(values, &changes);
                Ok(())
            })?;
            Ok(values)
        });
        self.finished(values.in_batches_of(BATCH), overflow)
    }
}

#[multiversion(targets("x86_64+avx2"))]
fn differences<T: Real>(other: &[T], base: &[T]) -> Vec<f32> {
    let mut deltas = vec![0.0; base.len()];
    for ((delta, &other), &base) in deltas.iter_mut().zip(other).zip(base) {
        // A mask has the same infinities on both sides.
        *delta = if other == base { 0.0 } else { (other - base).into() as f32 };
    }
    deltas
}

#[multiversion(targets("x86_64+avx2"))]
fn combined(deltas: &[Vec<f32>], weights: &[f32], combination: Combination) -> Vec<f32> {
    let mut sums = vec![0.0_f32; deltas[0].len()];
    for (deltas, weight) in deltas.iter().zip(weights) {
        for (sum, delta) in sums.iter_mut().zip(deltas) {
            *sum += weight * delta;
        }
    }
    if combination == Combination::Sum {
        return sums;
    }
    let mut agreeing = vec![0.0; sums.len()];
    let mut divisors = vec![0.0; sums.len()];
    for (deltas, &weight) in deltas.iter().zip(weights) {
        let places = agreeing.iter_mut().zip(&mut divisors).zip(&sums).zip(deltas);
        for (((agreeing, divisor), &sum), delta) in places {
            let term = weight * delta;
            // NaN agrees with everything, so that it is noticed.
            let agrees = (term != 0.0) & (sum.is_nan() || ((term < 0.0) == (sum < 0.0)));
            *agreeing += if agrees { term } else { 0.0 };
            *divisor += if agrees { weight } else { 0.0 };
        }
    }
    if combination == Combination::MeanOfAgreeing {
        for (agreeing, &divisor) in agreeing.iter_mut().zip(&divisors) {
            *agreeing /= if divisor == 0.0 { 1.0 } else { divisor };
        }
    }
    agreeing
}

#[multiversion(targets("x86_64+avx2"))]
fn add<T: Real>(values: &mut [T], changes: &[f32]) {
    for (value, &change) in values.iter_mut().zip(changes) {
        *value = if change == 0.0 { *value } else { *value + T::nearest(change.into()) };
    }
}
