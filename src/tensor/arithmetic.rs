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

/// Reads `count` values of an operand, which either has the result's shape or is one number.
fn read<T: Copy>(
    operand: &Tensor,
    (first, count): (u64, usize),
    reader: fn(&Tensor, u64, usize) -> Result<Vec<T>>,
) -> Result<Vec<T>> {
    if operand.elements() == 1 {
        return Ok(reader(operand, 0, 1)?.repeat(count));
    }
    reader(operand, first, count)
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
        let mut arrays: Vec<_> = operands.iter().filter(|it| it.elements() != 1).cloned().collect();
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
        let result = Tensor::elementwise(std::mem::take(&mut arrays), compute);
        result.computed(left.steps() + right.steps(), overflow)
    }

    fn of_floats<T: Real + Sub<Output = T> + Div<Output = T>>(
        self,
        operands: [Tensor; 2],
        shape: Vec<u64>,
        overflow: &Arc<Overflow>,
    ) -> Formula<T> {
        let overflow = overflow.clone();
        Formula::new(shape, &inputs(&operands), move |first, count| {
            let [left, right] = operands.each_ref().map(|it| read(it, (first, count), T::read));
            let (left, right) = (left?, right?);
            let pairs = || left.iter().copied().zip(right.iter().copied());
            let values: Vec<_> = match self {
                Self::Add => pairs().map(|(left, right)| left + right).collect(),
                Self::Subtract => pairs().map(|(left, right)| left - right).collect(),
                Self::Multiply => pairs().map(|(left, right)| left * right).collect(),
                Self::Divide => pairs().map(|(left, right)| left / right).collect(),
            };
            let is_lost = |((left, right), value): ((T, T), &T)| {
                left.is_finite() && right.is_finite() && !value.is_finite()
            };
            overflow.check(|| !are_finite(&values) && pairs().zip(&values).any(is_lost))?;
            Ok(values)
        })
    }

    fn of_integers(self, operands: [Tensor; 2], spec: Spec) -> Tensor {
        let dtype = spec.dtype;
        let width = dtype.width() as usize;
        let count = spec.elements().unwrap_or_default();
        let content = records(inputs(&operands), count, width, move |first, out| {
            let range = (first, out.len() / width);
            let [left, right] =
                operands.each_ref().map(|it| read(it, range, Tensor::read_integers));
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
