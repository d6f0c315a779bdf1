//! Adding, subtracting, multiplying and dividing tensors, element by element.

use std::ops::{Div, Sub};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::Tensor;
use super::content::ContentRef;
use super::finite::are_finite;
use super::formula::Formula;
use super::integers::store_integers;
use super::layout::length_of;
use super::overflow::Overflow;
use super::real::Real;
use super::records::{alongside, records};
use crate::error::{Error, Result};
use crate::format::dtype::{Dtype, Spec};

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Operator {
    Add,
    Subtract,
    Multiply,
    Divide,
}

/// The shape that NumPy's broadcasting gives.
fn common_shape(left: &Spec, right: &Spec) -> Result<Vec<u64>> {
    let size = |spec: &Spec, back: usize| spec.shape.iter().rev().nth(back).copied().unwrap_or(1);
    let common = |back| match (size(left, back), size(right, back)) {
        (1, size) | (size, 1) => Ok(size),
        (size, other) if size == other => Ok(size),
        _ => Err(Error::invalid(format!("{left} and {right} cannot be broadcast to one shape"))
            .with_hint("from the last axis back, their sizes have to be equal or 1")),
    };
    (0..left.shape.len().max(right.shape.len())).rev().map(common).collect()
}

/// Combines each of `values` with its own of `others`, or with the only one.
fn combine<T: Copy>(values: &mut [T], others: &[T], apply: impl Fn(T, T) -> T) {
    if let &[other] = others {
        for value in values {
            *value = apply(*value, other);
        }
    } else {
        for (value, &other) in values.iter_mut().zip(others) {
            *value = apply(*value, other);
        }
    }
}

impl Operator {
    /// The result as a tensor of `dtype`. Floats are computed in F32, or F64 for that dtype, and
    /// rounded once. Integers are exact, and reading one that does not fit is an error.
    pub fn apply(self, left: &Tensor, right: &Tensor, dtype: Dtype) -> Result<Tensor> {
        let spec = Spec::new(dtype, common_shape(&left.spec, &right.spec)?);
        length_of(&spec)?;
        let is_allowed = |it: Dtype| it.is_integer() || (dtype.is_castable() && it.is_castable());
        let is_exact = dtype.is_integer() && dtype != Dtype::Bool && self != Self::Divide;
        if !(dtype.is_castable() || is_exact)
            || !is_allowed(left.dtype())
            || !is_allowed(right.dtype())
        {
            let message =
                format!("there is no arithmetic on {} and {}", left.dtype(), right.dtype());
            return Err(Error::invalid(message).with_hint(
                "convert them first, as with astype(\"f32\"); dequantize a weight that has scales",
            ));
        }
        let overflow = Overflow::unnamed();
        let operands = [left, right]
            .map(|it| if it.elements() == 1 { it.clone() } else { it.broadcast(&spec.shape) });
        let arrays: Vec<_> = operands.iter().filter(|it| it.elements() != 1).cloned().collect();
        let compute = |arrays: Vec<Tensor>| {
            let shape = arrays.first().map_or(&*spec.shape, Tensor::shape).to_vec();
            let mut arrays = arrays.into_iter();
            let own = |it: &Tensor| {
                (it.elements() != 1).then(|| arrays.next()).flatten().unwrap_or_else(|| it.clone())
            };
            let operands = operands.each_ref().map(own);
            match dtype {
                Dtype::F64 => self
                    .of_floats::<f64>(operands, shape, &overflow)
                    .rounded(dtype, Some(overflow.clone())),
                _ if is_exact => self.of_integers(operands, Spec::new(dtype, shape)),
                _ => self
                    .of_floats::<f32>(operands, shape, &overflow)
                    .rounded(dtype, Some(overflow.clone())),
            }
        };
        let result = Tensor::elementwise(arrays, compute);
        result.computed(left.steps() + right.steps(), overflow)
    }

    fn of_floats<T: Real + Sub<Output = T> + Div<Output = T>>(
        self,
        operands: [Tensor; 2],
        shape: Vec<u64>,
        overflow: &Arc<Overflow>,
    ) -> Formula<T> {
        let overflow = overflow.clone();
        let inputs = inputs(&operands);
        // The values of one operand become the result. Fresh memory would cost more than the sums.
        let is_swapped = operands[0].elements() == 1;
        let [left, right] = operands;
        let [own, other] = if is_swapped { [right, left] } else { [left, right] };
        Formula::new(shape, &inputs, move |first, count| {
            let mut values = T::read(&own, first, count)?;
            let others = if other.elements() == 1 {
                T::read(&other, 0, 1)
            } else {
                T::read(&other, first, count)
            }?;
            let before = (!are_finite(&values)).then(|| values.clone());
            match (self, is_swapped) {
                (Self::Add, _) => combine(&mut values, &others, |own, other| own + other),
                (Self::Multiply, _) => combine(&mut values, &others, |own, other| own * other),
                (Self::Subtract, false) => combine(&mut values, &others, |own, other| own - other),
                (Self::Subtract, true) => combine(&mut values, &others, |own, other| other - own),
                (Self::Divide, false) => combine(&mut values, &others, |own, other| own / other),
                (Self::Divide, true) => combine(&mut values, &others, |own, other| other / own),
            }
            let was_finite = |at: usize| {
                others[at % others.len()].is_finite()
                    && before.as_ref().is_none_or(|it| it[at].is_finite())
            };
            let is_lost = |at: usize| !values[at].is_finite() && was_finite(at);
            overflow.check(|| !are_finite(&values) && (0..count).any(is_lost))?;
            Ok(values)
        })
    }

    fn of_integers(self, operands: [Tensor; 2], spec: Spec) -> Tensor {
        let dtype = spec.dtype;
        let width = dtype.width() as usize;
        let count = spec.elements().unwrap_or_default();
        let content = records(inputs(&operands), count, width, move |first, out| {
            let count = out.len() / width;
            let [left, right] = operands.each_ref().map(|it| match it.elements() {
                1 => it.read_integers(0, 1).map(|only| only.repeat(count)),
                _ => it.read_integers(first, count),
            });
            let values = left?.into_iter().zip(right?).map(|(left, right)| match self {
                Self::Add => left + right,
                Self::Subtract => left - right,
                Self::Multiply | Self::Divide => left.saturating_mul(right),
            });
            store_integers(values, dtype, out)
        });
        Tensor { spec, content }
    }
}

/// Content that stands for reading both operands.
fn inputs([left, right]: &[Tensor; 2]) -> ContentRef {
    let [main, other] = if left.elements() == 1 { [right, left] } else { [left, right] };
    alongside(&main.content, &other.content, other.elements() != 1)
}
