//! Keeping what an adapter replaces from undoing an earlier merge.

use std::sync::Arc;

use super::plan::MergePlan;
use crate::checkpoint::Checkpoint;
use crate::edit::dequantize::is_quantized;
use crate::error::{Error, Result};
use crate::model::{Model, Ties};
use crate::tensor::Tensor;
use crate::tensor::content::Extent;
use crate::text::{NameList, quoted};

/// How many rows show whether a copy is of this base.
const SAMPLE: u64 = 32;

/// PEFT saves the base's embedding unasked, so rows that are as they were at first stay as they are
/// now. For any other that an earlier merge has changed, it fails.
pub(super) fn keep(base: &Checkpoint, plan: &mut MergePlan<'_>) -> Result<()> {
    let is_mixed = |old: &Tensor| {
        let operands = &base.history.operand_files;
        let is_operand = |run: &Extent| operands.iter().any(|file| Arc::ptr_eq(file, &run.blob));
        old.steps() > 0 && old.content.inputs().iter().any(is_operand)
    };
    let replacing = plan.tensors.iter().filter(|(_, it)| it.whole.is_some() || it.rows.is_some());
    let replaced = replacing.filter_map(|(name, _)| Some((name.clone(), plan.old(name)?.clone())));
    let replaced: Vec<_> = replaced.collect();
    if replaced.is_empty() {
        return Ok(());
    }
    let opened = Model::of(base.opened())?;
    let ties = Ties::of(&opened);
    let mut undone = NameList::default();
    for (name, now) in replaced {
        let changes = &mut plan.tensors[&name];
        if !is_mixed(&now) {
            if let Some((key, saved)) = changes
                .frozen_copy
                .as_ref()
                .zip(changes.whole.as_ref())
                .filter(|_| !is_quantized(base.opened()))
            {
                check_is_copy(key, saved, &now)?;
            }
            continue;
        }
        let Some((_, first)) = ties.resolve(base.name_when_opened(&name)) else {
            undone.push(&name);
            continue;
        };
        let whole = changes.whole.as_ref().map(|saved| rebased(first, &now, saved)).transpose()?;
        let mut is_kept = !matches!(whole, Some(None));
        for &row in changes.rows.iter().flat_map(|(_, numbers)| numbers) {
            is_kept &=
                row >= now.shape()[0] || (row < first.shape()[0] && has_row_of(&now, first, row)?);
        }
        changes.whole = whole.flatten();
        if !is_kept {
            undone.push(&name);
        }
    }
    if undone.is_empty() {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "its whole tensors or rows would undo what earlier edits have merged into {undone}"
    ))
    .with_hint("merge it first, or keep those tensors out of one of the merges with --except"))
}

/// Whether two tensors agree in a row, as far as a cast to 16 bits lets them.
fn has_row_of(one: &Tensor, other: &Tensor, row: u64) -> Result<bool> {
    let read = |tensor: &Tensor| {
        let width = tensor.elements() / tensor.shape()[0];
        tensor.read_f64(row * width, width as usize)
    };
    let is_near = |(one, other): (f64, f64)| (one - other).abs() <= one.abs() / 128.0 + 1e-7;
    Ok(read(one)?.into_iter().zip(read(other)?).all(is_near))
}

/// Fails if most rows of a frozen copy are not the base's. A few can have been set before training.
fn check_is_copy(key: &str, saved: &Tensor, now: &Tensor) -> Result<()> {
    let rows = saved.shape().first().min(now.shape().first()).copied().unwrap_or(0);
    let count = rows.min(SAMPLE);
    let mut others = 0;
    for number in 0..count {
        others += u64::from(!has_row_of(now, saved, number * rows / count)?);
    }
    if 2 * others <= count {
        return Ok(());
    }
    let key = quoted(key);
    Err(Error::invalid(format!(
        "{key} is a copy of another base's tensor, and would undo what has been merged into this one"
    ))
    .with_hint(format!(
        "give the base that it was trained on, with all adapters in one command; or --except {key}"
    )))
}

/// `now`, with any rows that `saved` has added. `None` unless `saved` begins with the values of
/// `first`, or if both have added rows.
fn rebased(first: &Tensor, now: &Tensor, saved: &Tensor) -> Result<Option<Tensor>> {
    let count = first.elements();
    let kept = saved.flat_part(0..count)?;
    if !first.cast(saved.dtype(), None).flat_part(0..count)?.equals(&kept)? {
        return Ok(None);
    }
    if saved.elements() == count {
        return Ok(Some(now.clone()));
    }
    if now.elements() != count {
        return Ok(None);
    }
    let added = saved.flat_part(count..saved.elements())?.cast(now.dtype(), None);
    Tensor::concat(&[&now.flat_part(0..count)?, &added], 0)?.reshape(saved.shape()).map(Some)
}
