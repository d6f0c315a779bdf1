//! Applying a scale, a zero point or a bias that each block of a matrix shares.

use std::sync::Arc;

use multiversion::multiversion;

use crate::error::{Error, Result};
use crate::tensor::Tensor;
use crate::tensor::formula::{Formula, by_rows};
use crate::tensor::lru::LruCache;

/// A block height or width that spans the whole axis.
pub(super) const WHOLE: u64 = u64::MAX;

#[derive(Clone, Copy)]
pub(super) enum Arithmetic {
    Multiply,
    Divide,
    Subtract,
    Plus,
}

/// How the last two axes are divided into blocks. The last block on each axis may be smaller.
#[derive(Clone)]
pub(super) struct Blocks {
    height: u64,
    width: u64,
    order: Option<Arc<ColumnOrder>>,
}

/// The group of each column (GPTQ's `g_idx`), for groups whose columns need not be adjacent.
struct ColumnOrder {
    groups: Tensor,
    /// The cached, validated groups. The value is `None` if the groups are contiguous and in order.
    checked: LruCache,
}

impl Blocks {
    /// Blocks of `height` rows by `width` columns. Neither may be zero.
    pub fn new(height: u64, width: u64) -> Self {
        Self { height, width, order: None }
    }

    /// Assigns columns to blocks by `groups`, if given, which has one integer for each column.
    pub fn in_order_of(self, groups: Option<&Tensor>) -> Self {
        let order = groups.cloned().map(|groups| ColumnOrder { groups, checked: LruCache::new() });
        Self { order: order.map(Arc::new), ..self }
    }

    /// The shape with one element for each block of `shape`. `None` if it has fewer than two axes.
    fn grid(&self, shape: &[u64]) -> Option<Vec<u64>> {
        let (outer, [rows, columns]) = shape.split_last_chunk()?;
        Some([outer, &[rows.div_ceil(self.height), columns.div_ceil(self.width)]].concat())
    }

    /// Whether the shape `numbers` has one element for each block of the shape `values`. Checkpoints
    /// often leave out axes of size 1 or add some, but with as many axes they have to be the same.
    pub fn fit(&self, values: &[u64], numbers: &[u64]) -> bool {
        let is_long = |size: &&u64| **size != 1;
        let grid = self.grid(values);
        grid.is_some_and(|grid| {
            grid.iter().filter(is_long).eq(numbers.iter().filter(is_long))
                && (grid.len() != numbers.len() || grid == numbers)
        })
    }

    /// Combines each of `values` with its block's element of `numbers`, by `operation`.
    pub fn apply(
        &self,
        values: Formula,
        operation: Arithmetic,
        numbers: Formula,
    ) -> Result<Formula> {
        let &[.., rows, columns] = &*values.shape else {
            return Err(Error::invalid("it has fewer than two axes"));
        };
        let is_ordered = self.order.as_ref().is_none_or(|it| it.groups.shape() == [columns]);
        if !self.fit(&values.shape, &numbers.shape) || !is_ordered {
            return Err(Error::invalid(format!(
                "{:?} scales or zero points do not fit {:?} values in blocks of {} by {}",
                numbers.shape,
                values.shape,
                self.height.min(rows),
                self.width.min(columns)
            )));
        }
        let height = self.height;
        let width = self.width.min(columns);
        let order = self.order.clone();
        let down = rows.div_ceil(height);
        let across = columns.div_ceil(width);
        let row_start = move |row: u64| (row / rows * down + row % rows / height) * across;
        let mut values = values.reading(&numbers.inputs);
        if let Some(order) = &order {
            values = values.reading(&order.groups.content);
        }
        Ok(values.map(move |first, values| {
            let last = first + values.len() as u64 - 1;
            let order = order.as_ref().map(|order| order.read(width, across)).transpose()?;
            let order = order.as_deref().and_then(Option::as_deref);
            let top = first / columns;
            let bottom = last / columns;
            let (left, right) = if top == bottom && order.is_none() {
                (first % columns / width, last % columns / width + 1)
            } else {
                (0, across)
            };
            let start = row_start(top) + left;
            let numbers = numbers.read(start, (row_start(bottom) + right - start) as usize)?;
            for (row, column, part) in by_rows(first, values, columns) {
                if let Some(order) = order {
                    let numbers = &numbers[(row_start(row) - start) as usize..];
                    let of_column = |&group: &u32| numbers[group as usize];
                    let order = &order[column as usize..][..part.len()];
                    combine(
                        operation,
                        part,
                        0,
                        1,
                        &order.iter().map(of_column).collect::<Vec<_>>(),
                    );
                } else {
                    let numbers = &numbers[(row_start(row) + column / width - start) as usize..];
                    combine(operation, part, (column % width) as usize, width as usize, numbers);
                }
            }
            Ok(())
        }))
    }
}

/// Combines each of `values` with the single element of `number`, by `operation`.
pub(super) fn apply_one(
    values: Formula,
    operation: Arithmetic,
    number: Formula,
) -> Result<Formula> {
    let shape = values.shape.clone();
    let count = values.count();
    let applied = Blocks::new(1, WHOLE).apply(values.reshaped([1, count]), operation, number)?;
    Ok(applied.reshaped(shape))
}

impl ColumnOrder {
    fn read(&self, width: u64, count: u64) -> Result<Arc<Option<Vec<u32>>>> {
        self.checked.get(0, self.groups.nbytes(), || {
            let groups = self.groups.read_integers(0, self.groups.elements() as usize)?;
            if let Some(group) = groups.iter().find(|group| !(0..count.into()).contains(*group)) {
                let message =
                    format!("a quantized weight has {count} groups, and uses group {group}");
                return Err(Error::invalid(message).with_hint("the checkpoint is damaged"));
            }
            let is_plain =
                (0..).zip(&groups).all(|(column, &group)| column / width == group as u64);
            Ok((!is_plain).then(|| groups.into_iter().map(|group| group as u32).collect()))
        })
    }
}

/// Combines each block of `width` values with one of `numbers`. `values` start `skip` elements into
/// the first block.
#[multiversion(targets("x86_64+avx2"))]
fn combine(operation: Arithmetic, values: &mut [f32], skip: usize, width: usize, numbers: &[f32]) {
    match operation {
        Arithmetic::Multiply => each(values, skip, width, numbers, |value, number| value * number),
        Arithmetic::Divide => each(values, skip, width, numbers, |value, number| value / number),
        Arithmetic::Subtract => each(values, skip, width, numbers, |value, number| value - number),
        Arithmetic::Plus => each(values, skip, width, numbers, |value, number| value + number),
    }
}

#[expect(clippy::inline_always, reason = "only then does it get its caller's vector instructions")]
#[inline(always)]
fn each(
    values: &mut [f32],
    skip: usize,
    width: usize,
    numbers: &[f32],
    operate: impl Fn(f32, f32) -> f32,
) {
    if width == 1 {
        for (value, &number) in values.iter_mut().zip(numbers) {
            *value = operate(*value, number);
        }
        return;
    }
    let (head, rest) = values.split_at_mut(values.len().min(width - skip));
    for (block, &number) in std::iter::once(head).chain(rest.chunks_mut(width)).zip(numbers) {
        // A block of 16 is too short for the compiler's own vector loop.
        let (eights, tail) = block.as_chunks_mut::<8>();
        for eight in eights {
            *eight = eight.map(|value| operate(value, number));
        }
        for value in tail {
            *value = operate(*value, number);
        }
    }
}
