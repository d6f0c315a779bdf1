//! SLERP: going along the arc between two tensors, each taken as one vector.

use std::sync::Arc;

use super::Inputs;
use crate::tensor::Tensor;
use crate::tensor::overflow::Overflow;
use crate::tensor::real::Real;
use crate::tensor::reduce::dot;

/// Above this cosine, the arc is taken to be straight.
const PARALLEL: f64 = 0.9995;

pub(super) fn merge(inputs: &Inputs, overflow: Arc<Overflow>) -> Tensor {
    inputs.weighted_by(overflow, |inputs, progress| {
        let other = &inputs.others[0];
        let measure = |first, count| {
            let ours = f32::read(&inputs.base, first, count)?;
            let theirs = f32::read(&other.tensor, first, count)?;
            Ok(vec![dot(&ours, &theirs), dot(&ours, &ours), dot(&theirs, &theirs)])
        };
        let sums = inputs.sums(measure, progress)?;
        let norms = (sums[1] * sums[2]).sqrt();
        // In F32, the order in which the sums were taken no longer shows.
        let cosine = if norms == 0.0 { 0.0 } else { f64::from((sums[0] / norms) as f32) };
        let t = other.weight.unwrap_or(0.5);
        let angle = cosine.acos();
        let is_straight = cosine.abs() > PARALLEL || cosine.is_nan();
        let factor =
            |share: f64| if is_straight { share } else { (share * angle).sin() / angle.sin() };
        Ok([1.0 - t, t].map(factor))
    })
}
