//! `tensor[index]`, planned by arithmetic alone.

use super::Tensor;
use super::content::{self, ContentRef};
use super::index::{self, Item};
use super::strided::{self, Axis};
use crate::error::{Error, Result};
use crate::format::dtype::Spec;
use crate::text::counted;

/// What an index takes from one axis.
#[derive(Clone, Copy)]
struct Selection {
    first: u64,
    count: u64,
    step: i64,
}

impl Tensor {
    /// A part of this tensor, by NumPy's basic indexing without the brackets: `0:4`, `-1`,
    /// `:,8:16`, `::2`, `...,0`. Reading it reads only what it needs.
    ///
    /// # Errors
    /// If the index is malformed or out of range, or cuts a byte of a 4- or 6-bit dtype, or a
    /// block of a block type. Also for a slice of a slice, and so on, beyond 500 deep.
    pub fn slice(&self, index: &str) -> Result<Self> {
        let items = index::parse(index)?;
        let slice = self.select(&items)?.sliced_from(self)?;
        match self.scale() {
            Some(scale) if scale.elements() == 1 => slice.with_scale(scale, "its scale"),
            // The scales of a stack follow its first axis.
            Some(scale) if slice.nbytes() > 0 => {
                let first = &expand(&items, self.shape().len())?[..1];
                slice.with_scale(
                    &scale.viewed(scale.dtype(), &[scale.elements()]).select(first)?,
                    "its scale",
                )
            }
            _ => Ok(slice),
        }
    }

    /// Slices by parsed index items, without adding a step to the chain of edits.
    pub(crate) fn select(&self, items: &[Item]) -> Result<Self> {
        let mut shape = Vec::new();
        let mut selections = Vec::new();
        for item in expand(items, self.shape().len())? {
            let axis = selections.len();
            let size = self.shape().get(axis).copied().unwrap_or_default();
            match item {
                Item::At(at) => selections.push(single(at, size, axis)?),
                Item::Range { start, stop, step } => {
                    let selection = range(start, stop, step.unwrap_or(1), size)?;
                    shape.push(selection.count);
                    selections.push(selection);
                }
                Item::NewAxis => shape.push(1),
                Item::Ellipsis => {}
            }
        }
        let spec = Spec::new(self.dtype(), shape);
        if spec.shape.contains(&0) {
            return Ok(Self { spec, content: content::bytes([]) });
        }
        let Some((stored, order)) = self.as_transpose() else {
            return Ok(Self { spec, content: self.selected(&selections)? });
        };
        let of_long_axes = selections.iter().zip(self.shape()).filter(|(_, size)| **size > 1);
        let mut as_stored: Vec<_> = order.iter().zip(of_long_axes).collect();
        as_stored.sort_by_key(|(axis, _)| **axis);
        let selections: Vec<_> =
            as_stored.into_iter().map(|(_, (selection, _))| *selection).collect();
        let counts: Vec<_> = selections.iter().map(|selection| selection.count).collect();
        let part =
            Self { spec: Spec::new(self.dtype(), counts), content: stored.selected(&selections)? };
        Ok(Self { spec, content: part.permuted(&order).content })
    }

    /// The content that `selections` pick, one for each axis. No selection may be empty, which
    /// keeps every product here within the tensor's element count.
    fn selected(&self, selections: &[Selection]) -> Result<ContentRef> {
        let mut first = 0;
        let mut stride = 1;
        let mut axes = Vec::new();
        for (selection, size) in selections.iter().zip(self.shape()).rev() {
            first += selection.first * stride;
            if selection.count > 1 {
                axes.push(Axis { count: selection.count, stride: selection.step * stride as i64 });
            }
            stride *= size;
        }
        axes.reverse();
        let content = strided::elements(&self.content, self.dtype(), first, axes);
        content.ok_or_else(|| {
            if let Some(block) = self.dtype().block() {
                let dtype = self.dtype();
                let values = block.values;
                return Error::bad_slice(format!("the slice cuts through a block of {dtype} data"))
                    .with_hint(format!(
                        "take multiples of {values} along the last axis, or read it under as/f32/ \
                         or as a view such as .npy"
                    ));
            }
            Error::bad_slice(format!("the slice cuts through a byte of {} data", self.dtype()))
                .with_hint("take runs that start and end on whole bytes along the last axis")
        })
    }
}

/// Pads `items` with full ranges, at the ellipsis or the end, until every axis has an item.
fn expand(items: &[Item], rank: usize) -> Result<Vec<Item>> {
    let given =
        items.iter().filter(|item| matches!(item, Item::At(_) | Item::Range { .. })).count();
    if items.iter().filter(|&&item| item == Item::Ellipsis).count() > 1 {
        return Err(Error::bad_slice("an index can have only one ellipsis (...)"));
    }
    let missing = rank.checked_sub(given).ok_or_else(|| {
        let rank = counted(rank, "dimension");
        Error::bad_slice(format!("too many indices: {given} for a tensor of {rank}"))
    })?;
    let at = items.iter().position(|&item| item == Item::Ellipsis).unwrap_or(items.len());
    Ok([&items[..at], &vec![Item::WHOLE; missing], &items[at..]].concat())
}

fn single(at: i64, size: u64, axis: usize) -> Result<Selection> {
    let first = if at < 0 { size.checked_sub(at.unsigned_abs()) } else { Some(at as u64) };
    let first = first.filter(|&first| first < size).ok_or_else(|| {
        Error::bad_slice(format!("index {at} is out of range for axis {axis} of size {size}"))
    })?;
    Ok(Selection { first, count: 1, step: 1 })
}

fn range(start: Option<i64>, stop: Option<i64>, step: i64, size: u64) -> Result<Selection> {
    if step == 0 {
        return Err(Error::bad_slice("a slice's step cannot be zero"));
    }
    let size = i128::from(size);
    let (low, high) = if step > 0 { (0, size) } else { (-1, size - 1) };
    let clamp =
        |bound: i64| (i128::from(bound) + if bound < 0 { size } else { 0 }).clamp(low, high);
    let first = start.map_or(if step > 0 { low } else { high }, clamp);
    let end = stop.map_or(if step > 0 { high } else { low }, clamp);
    let distance = ((end - first) * i128::from(step.signum())).max(0) as u64;
    Ok(Selection {
        first: first.max(0) as u64,
        count: distance.div_ceil(step.unsigned_abs()),
        step,
    })
}
