//! Model Stock: going from the base towards the mean of the others, further the more their
//! differences point the same way.

use std::sync::Arc;

use super::Inputs;
use crate::tensor::Tensor;
use crate::tensor::overflow::Overflow;
use crate::tensor::reduce::dot;

/// Differences whose norms have a smaller product count as that much less alike.
const LEAST_NORMS: f64 = 1e-6;

/// There must be two others or more.
pub(super) fn merge(inputs: &Inputs, overflow: Arc<Overflow>) -> Tensor {
    inputs.weighted_by(overflow, |inputs, progress| {
        let count = inputs.others.len();
        let pairs: Vec<_> = (0..count).flat_map(|a| (0..a).map(move |b| (a, b))).collect();
        let measure = |first, length| {
            let deltas = inputs.deltas(first, length)?;
            let products = (0..count).map(|it| (it, it)).chain(pairs.iter().copied());
            Ok(products.map(|(a, b)| dot(&deltas[a], &deltas[b])).collect())
        };
        let sums = inputs.sums(measure, progress)?;
        let (squares, products) = sums.split_at(count);
        let cosine = |(&(a, b), product): (&(usize, usize), &f64)| {
            product / (squares[a] * squares[b]).sqrt().max(LEAST_NORMS)
        };
        let mean = pairs.iter().zip(products).map(cosine).sum::<f64>() / pairs.len() as f64;
        // In F32, the order in which the sums were taken no longer shows.
        let mean = f64::from(mean as f32);
        let count = count as f64;
        let divisor = 1.0 + (count - 1.0) * mean;
        // Differences that cancel have the base as their mean, however far one goes.
        let t = if divisor.abs() < LEAST_NORMS { 0.0 } else { count * mean / divisor };
        Ok([1.0 - t, t / count])
    })
}
