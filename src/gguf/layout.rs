//! How a tensor of transformers is laid out in GGUF, and the way back.

use crate::error::Result;
use crate::format::dtype::{Dtype, Spec};
use crate::tensor::Tensor;
use crate::tensor::formula::Formula;
use crate::tensor::index::Item;
use crate::tensor::strided::{self, Axis};

/// One tensor of transformers.
pub(crate) struct Entry {
    /// Its name in the loaded model.
    pub name: String,
    pub(super) shape: Vec<u64>,
    /// Its name in GGUF, or those of its two halves.
    pub names: Vec<String>,
    pub(super) halves: Option<Halves>,
    /// What then happens to it, or to each half.
    pub(super) steps: Vec<Step>,
}

#[derive(Clone, Copy)]
pub(super) enum Halves {
    /// The first and the second half of this axis.
    InTurn(usize),
    /// The even and the odd places of the last axis.
    Alternating,
}

#[derive(Clone, Copy)]
pub(super) enum Step {
    /// Swaps the last two axes.
    Transpose,
    /// Drops the axes of size 1.
    Squeeze,
    /// Takes an axis from `skip` on as `[outer, first, second, any]`, and swaps the middle two.
    Regroup {
        axis: usize,
        skip: u64,
        sizes: [u64; 3],
    },
    PlusOne,
    MinusExponential,
}

impl Entry {
    pub(super) fn with(&mut self, step: Step) -> &mut Self {
        self.steps.push(step);
        self
    }

    /// Whether GGUF has other values than transformers, which 16 bits would not hold.
    pub fn changes_values(&self) -> bool {
        self.steps.iter().any(|step| matches!(step, Step::PlusOne | Step::MinusExponential))
    }

    pub(super) fn is_transposed_stack(&self) -> bool {
        self.shape.len() == 3 && matches!(self.steps[..], [Step::Transpose])
    }

    fn shape_of_part(&self) -> Vec<u64> {
        let mut shape = self.shape.clone();
        match self.halves {
            Some(Halves::InTurn(axis)) => shape[axis] /= 2,
            Some(Halves::Alternating) => shape[self.shape.len() - 1] /= 2,
            None => {}
        }
        shape
    }

    /// The shape of each of its tensors in GGUF.
    pub(super) fn gguf_shape(&self) -> Vec<u64> {
        let mut shape = self.shape_of_part();
        let rank = shape.len();
        for step in &self.steps {
            match step {
                Step::Transpose => shape.swap(rank - 2, rank - 1),
                Step::Squeeze => shape.retain(|&size| size > 1),
                _ => {}
            }
        }
        shape
    }

    /// `tensor` must have the entry's shape.
    pub(super) fn forward(&self, tensor: &Tensor) -> Result<Vec<Tensor>> {
        let part = |number: i64| {
            let (axis, start, stop, step) = match self.halves {
                None => return Ok(tensor.clone()),
                Some(Halves::Alternating) => (self.shape.len() - 1, number, None, 2),
                Some(Halves::InTurn(axis)) => {
                    let half = self.shape[axis] as i64 / 2;
                    (axis, number * half, Some((number + 1) * half), 1)
                }
            };
            let range = Item::Range { start: Some(start), stop, step: Some(step) };
            tensor.select(&[vec![Item::WHOLE; axis], vec![range]].concat())
        };
        let changed = |number| {
            self.steps.iter().try_fold(part(number)?, |tensor, step| match *step {
                Step::Transpose => Ok(tensor.matrix_transposed()),
                Step::Squeeze => tensor.reshape(&self.gguf_shape()),
                Step::Regroup { axis, skip, sizes } => regrouped(&tensor, axis, skip, sizes),
                Step::PlusOne => Ok(mapped(&tensor, |value| value + 1.0)),
                Step::MinusExponential => Ok(mapped(&tensor, |value| -value.exp())),
            })
        };
        (0..self.names.len() as i64).map(changed).collect()
    }

    /// `parts` must be of floats, and have the shape that GGUF gives them.
    pub(super) fn backward(&self, parts: &[Tensor]) -> Result<Tensor> {
        let is_mixed = parts.iter().any(|part| part.dtype() != parts[0].dtype());
        let undone = |part: &Tensor| {
            let part = if is_mixed { part.cast(Dtype::F32, None) } else { part.clone() };
            self.steps.iter().rev().try_fold(part, |tensor, step| match *step {
                Step::Transpose => Ok(tensor.matrix_transposed()),
                Step::Squeeze => tensor.reshape(&self.shape_of_part()),
                Step::Regroup { axis, skip, sizes: [outer, first, second] } => {
                    regrouped(&tensor, axis, skip, [outer, second, first])
                }
                Step::PlusOne => Ok(mapped(&tensor, |value| value - 1.0)),
                Step::MinusExponential => Ok(mapped(&tensor, |value| (-value).ln())),
            })
        };
        let parts = parts.iter().map(undone).collect::<Result<Vec<_>>>()?;
        match self.halves {
            None => Ok(parts[0].clone()),
            Some(Halves::InTurn(axis)) => Tensor::concat(&[&parts[0], &parts[1]], axis),
            Some(Halves::Alternating) => {
                let column = |part: &Tensor| part.reshape(&[part.elements(), 1]);
                Tensor::concat(&[&column(&parts[0])?, &column(&parts[1])?], 1)?.reshape(&self.shape)
            }
        }
    }
}

fn mapped(tensor: &Tensor, change: fn(f64) -> f64) -> Tensor {
    let changed = Formula::<f64>::of(tensor).map(move |_, values| {
        for value in values {
            *value = change(*value);
        }
        Ok(())
    });
    changed.rounded(Dtype::F32, None)
}

/// Only the first axis can have any to `skip`.
fn regrouped(tensor: &Tensor, axis: usize, skip: u64, sizes: [u64; 3]) -> Result<Tensor> {
    let [outer, first, second] = sizes;
    let outer = outer * tensor.shape()[..axis].iter().product::<u64>();
    let kept = skip * (tensor.elements() / tensor.shape()[0]);
    let moved = tensor.elements() - kept;
    let (width, run) = (tensor.dtype().width(), moved / outer / first / second);
    let axes = [(outer, first * second * run), (second, run), (first, second * run)];
    let axes = axes.map(|(count, stride)| Axis { count, stride: (stride * width) as i64 });
    let axes = axes.into_iter().chain([Axis { count: run * width, stride: 1 }]);
    let content =
        strided::bytes(&tensor.content, kept * width, axes.filter(|it| it.count > 1).collect());
    let moved = Tensor { spec: Spec::new(tensor.dtype(), [moved]), content };
    Tensor::concat(&[&tensor.flat_part(0..kept)?, &moved], 0)?.reshape(tensor.shape())
}
