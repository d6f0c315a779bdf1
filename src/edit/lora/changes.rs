//! What an adapter does to one tensor, and the result.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::error::Result;
use crate::format::dtype::Dtype;
use crate::tensor::Tensor;
use crate::tensor::index::Item;
use crate::tensor::low_rank::Update;
use crate::tensor::overflow::Overflow;
use crate::tensor::sum::WeightedSum;

/// They are made in this order.
#[derive(Default)]
pub(super) struct TensorChanges {
    pub whole: Option<Tensor>,
    /// The adapter's name for `whole`, if that is only a copy of the base's, which was never trained.
    pub frozen_copy: Option<String>,
    /// New values for the rows with these numbers.
    pub rows: Option<(Tensor, Vec<u64>)>,
    pub sums: Vec<(Tensor, f64)>,
    pub updates: Vec<Update>,
    /// For a stack, an update for each of its matrices.
    pub by_matrix: Vec<Update>,
}

impl TensorChanges {
    /// The tensor with the changes applied. It keeps the dtype of `old`; a new tensor keeps its own.
    pub fn result(&self, old: Option<&Tensor>, overflow: &Arc<Overflow>) -> Result<Option<Tensor>> {
        let Some(start) = self.whole.as_ref().or(old) else { return Ok(None) };
        let dtype = old.filter(|old| old.dtype().is_castable()).unwrap_or(start).dtype();
        let cast = |tensor: &Tensor| tensor.cast(dtype, Some(overflow.clone()));
        let adapted = |tensor: &Tensor, updates: &[Update]| match dtype {
            Dtype::F64 => tensor.adapted::<f64>(updates, dtype, overflow),
            _ => tensor.adapted::<f32>(updates, dtype, overflow),
        };
        let checked = |own: &Tensor| {
            if own.dtype().is_castable() { own.finite(own.dtype(), overflow) } else { own.clone() }
        };
        let mut result = self.whole.as_ref().map_or_else(|| start.clone(), checked);
        if let Some((rows, numbers)) = &self.rows {
            result = with_rows(&cast(&result), &cast(&checked(rows)), numbers)?;
        }
        if !self.sums.is_empty() {
            let sum = WeightedSum { own: (result, 1.0), others: self.sums.clone(), divisor: 1.0 };
            let is_last = self.updates.is_empty();
            result = sum.rounded(if is_last { dtype } else { Dtype::F64 }, overflow.clone());
        }
        if !self.by_matrix.is_empty() {
            let matrices = self.by_matrix.iter().zip(0..).map(|(update, number)| {
                Ok(adapted(&result.select(&[Item::At(number)])?, std::slice::from_ref(update)))
            });
            let matrices = matrices.collect::<Result<Vec<_>>>()?;
            result =
                Tensor::concat(&matrices.iter().collect::<Vec<_>>(), 0)?.reshape(result.shape())?;
        }
        Ok(Some(match (&self.updates[..], &self.sums[..]) {
            ([], []) => cast(&result).watched(overflow.clone()),
            ([], _) => result,
            (updates, _) => adapted(&result, updates),
        }))
    }
}

fn with_rows(tensor: &Tensor, rows: &Tensor, numbers: &[u64]) -> Result<Tensor> {
    let width = tensor.elements() / tensor.shape()[0];
    let by_number: BTreeMap<_, _> = numbers.iter().zip(0..).collect();
    let patches = by_number
        .into_iter()
        .map(|(number, own)| Ok((number * width, rows.flat_part(own * width..(own + 1) * width)?)));
    patched(tensor, patches.collect::<Result<_>>()?)
}

/// `tensor` with each vector in place of its elements from that index on. They must not overlap.
pub(super) fn patched(tensor: &Tensor, patches: BTreeMap<u64, Tensor>) -> Result<Tensor> {
    let mut parts = Vec::new();
    let mut end = 0;
    for (start, patch) in patches {
        parts.push(tensor.flat_part(end..start)?);
        end = start + patch.elements();
        parts.push(patch);
    }
    parts.push(tensor.flat_part(end..tensor.elements())?);
    Tensor::concat(&parts.iter().collect::<Vec<_>>(), 0)?.reshape(tensor.shape())
}
