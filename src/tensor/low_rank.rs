//! Low-rank updates (LoRA and DoRA): adding the product of two thin matrices to a tensor.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use multiversion::multiversion;

use super::Tensor;
use super::content::Progress;
use super::formula::{Formula, by_rows};
use super::lru::LruCache;
use super::overflow::watching;
use super::pass::Pass;
use super::real::Real;
use crate::error::Result;

/// The values in a batch. `matrixmultiply` repacks the right factor on every call, so a call should
/// have many rows. With more values than this, the allocator returns their memory to the kernel
/// after each batch.
const BATCH: usize = 1 << 17;
/// The rows that `matrixmultiply` computes at once. It is far slower with fewer.
const TILE: usize = 16;
/// The columns in a call: few enough that the product stays in a core's cache until it is added.
const STRIP: usize = 512;
/// The most bytes in a row that is read whole for its norm. A slice cuts longer reads up, and each
/// part would be widened to the row again.
const LONG_ROW: u64 = 256 << 10;

/// A low-rank update, `scale * left * right`. The tensor that it is added to is treated as a matrix
/// whose rows are its first axis.
#[derive(Clone)]
pub(crate) struct Update {
    /// The left factor, of shape `[rows, rank]`. Not empty.
    pub left: Tensor,
    /// The right factor, of shape `[rank, columns]`. Not empty.
    pub right: Tensor,
    pub scale: f64,
    pub magnitudes: Option<Magnitudes>,
}

/// DoRA's magnitude vector: the norm that each row or each column of the sum is given.
#[derive(Clone)]
pub(crate) struct Magnitudes {
    pub values: Tensor,
    pub are_of_columns: bool,
}

impl Update {
    /// Adds this update to `values`. Reading a value that was finite and no longer is sets
    /// `overflow`.
    pub fn added_to<T: Real>(&self, values: Formula<T>, overflow: &Arc<AtomicBool>) -> Formula<T> {
        let flag = overflow.clone();
        let update = self.clone();
        let cache = LruCache::new();
        let columns = self.right.elements() / self.right.shape()[0];
        let tiles = TILE * columns as usize;
        let batch = if tiles > BATCH { BATCH } else { BATCH / tiles * tiles };
        let sum = values.reading(&self.left.content).reading_all_of(&self.right.content);
        let sum = sum.in_batches_of(batch).map(move |first, values| {
            let count = update.right.elements() as usize;
            let read = || T::read(&update.right, 0, count);
            let right = cache.get(0, (count * size_of::<T>()) as u64, read)?;
            watching(&flag, values, |values| update.add_product(&right, columns, first, values))
        });
        let has_short_rows = columns * size_of::<T>() as u64 <= LONG_ROW;
        match &self.magnitudes {
            None => sum,
            Some(Magnitudes { values, are_of_columns: false }) if has_short_rows => {
                with_row_norms(sum, columns, values, overflow.clone())
            }
            Some(magnitudes) => with_norms_by_pass(sum, columns, magnitudes, overflow.clone()),
        }
    }

    fn add_product<T: Real>(
        &self,
        right: &[T],
        columns: u64,
        first: u64,
        values: &mut [T],
    ) -> Result<()> {
        let rank = self.right.shape()[0];
        let top = first / columns;
        let skip = (first % columns) as usize;
        let height = (skip + values.len()).div_ceil(columns as usize);
        let wanted = if height == 1 { skip..skip + values.len() } else { 0..columns as usize };
        let mut left = T::read(&self.left, top * rank, height * rank as usize)?;
        left.resize(height.next_multiple_of(TILE) * rank as usize, T::default());
        for start in wanted.clone().step_by(STRIP) {
            let end = wanted.end.min(start + STRIP);
            let product = product(&left, right, rank as usize, start..end);
            let rows = by_rows(first, values, columns).zip(product.chunks(end - start));
            for ((_, column, part), products) in rows {
                let from = start.max(column as usize);
                let part = part.get_mut(from - column as usize..).unwrap_or_default();
                let products = products.get(from - start..).unwrap_or_default();
                add_scaled(part, products, T::nearest(self.scale));
            }
        }
        Ok(())
    }
}

/// The `wanted` columns of `left` times `right`. Results do not depend on the range:
/// `matrixmultiply` sums each value's terms in a fixed order, unless it also scales or adds.
fn product<T: Real>(left: &[T], right: &[T], rank: usize, wanted: Range<usize>) -> Vec<T> {
    let height = left.len() / rank;
    let width = wanted.len();
    let columns = right.len() / rank;
    assert!(wanted.end <= columns);
    let mut out = Vec::with_capacity(height * width);
    let right = &right[wanted.start..];
    let one = T::nearest(1.0);
    let zero = T::nearest(0.0);
    let [left_row, right_row, out_row] = [rank, columns, width].map(|length| length as isize);
    // SAFETY: each matrix lies within its buffer at these sizes and strides. With a beta of zero,
    // the crate writes every value of `out` and reads none.
    unsafe {
        #[rustfmt::skip]
        T::MULTIPLY(
            height, rank, width,
            one, left.as_ptr(), left_row, 1,
            right.as_ptr(), right_row, 1,
            zero, out.as_mut_ptr(), out_row, 1,
        );
        out.set_len(height * width);
    }
    out
}

#[multiversion(targets("x86_64+avx2"))]
fn add_scaled<T: Real>(values: &mut [T], products: &[T], scale: T) {
    for (value, &product) in values.iter_mut().zip(products) {
        *value = *value + product * scale;
    }
}

/// Rescales each row to its DoRA magnitude. Every read is widened to whole rows, for their norms.
fn with_row_norms<T: Real>(
    values: Formula<T>,
    columns: u64,
    magnitudes: &Tensor,
    overflow: Arc<AtomicBool>,
) -> Formula<T> {
    let batch = values.batch;
    let values = values.reading(&magnitudes.content);
    let magnitudes = magnitudes.clone();
    Formula::new(values.shape.clone(), &values.inputs.clone(), move |first, count| {
        let top = first / columns;
        let height = ((first + count as u64).div_ceil(columns) - top) as usize;
        let mut rows = values.read(top * columns, height * columns as usize)?;
        let magnitudes = magnitudes.read_f64(top, height)?;
        watching(&overflow, &mut rows, |rows| {
            for (row, wanted) in rows.chunks_mut(columns as usize).zip(magnitudes) {
                scale(row, T::nearest(wanted / sum_of_squares(row).sqrt()));
            }
        });
        rows.drain(..(first % columns) as usize);
        rows.truncate(count);
        Ok(rows)
    })
    .in_batches_of(batch)
}

#[multiversion(targets("x86_64+avx2"))]
fn sum_of_squares<T: Real>(values: &[T]) -> f64 {
    let mut sums = [0.0; 8];
    let (eights, rest) = values.as_chunks::<8>();
    for eight in eights {
        add_squares(&mut sums, eight);
    }
    add_squares(&mut sums, rest);
    sums.iter().sum()
}

#[inline]
fn add_squares<T: Real>(sums: &mut [f64], values: &[T]) {
    for (sum, &value) in sums.iter_mut().zip(values) {
        *sum += value.into() * value.into();
    }
}

/// Rescales to the DoRA magnitudes, with norms from one pass over the tensor. Used for columns, and
/// for rows that are too long to read whole for each value.
fn with_norms_by_pass<T: Real>(
    values: Formula<T>,
    columns: u64,
    magnitudes: &Magnitudes,
    overflow: Arc<AtomicBool>,
) -> Formula<T> {
    let whole = values.clone();
    let Magnitudes { values: wanted, are_of_columns } = magnitudes.clone();
    let factors = Pass::new(values.inputs.clone(), move |progress| {
        let squares = if are_of_columns { squares_of_columns } else { squares_of_rows };
        let squares = squares(&whole, columns, progress)?;
        let pairs = wanted.read_f64(0, squares.len())?.into_iter().zip(squares);
        Ok(pairs.map(|(wanted, sum)| T::nearest(wanted / sum.sqrt())).collect::<Vec<_>>())
    });
    let values = values.after(&factors);
    values.reading_all_of(&magnitudes.values.content).map(move |first, values| {
        let factors = factors.get()?;
        watching(&overflow, values, |values| {
            for (row, column, part) in by_rows(first, values, columns) {
                if are_of_columns {
                    for (value, &factor) in part.iter_mut().zip(&factors[column as usize..]) {
                        *value = *value * factor;
                    }
                } else {
                    scale(part, factors[row as usize]);
                }
            }
        });
        Ok(())
    })
}

/// The sum of the squares in each column.
fn squares_of_columns<T: Real>(
    whole: &Formula<T>,
    columns: u64,
    progress: Progress<'_>,
) -> Result<Vec<f64>> {
    let mut sums = vec![0.0; columns as usize];
    let count = whole.count();
    for first in (0..count).step_by(whole.batch) {
        progress(first, count)?;
        let mut values = whole.read(first, whole.batch.min((count - first) as usize))?;
        for (_, column, part) in by_rows(first, &mut values, columns) {
            add_squares(&mut sums[column as usize..], part);
        }
    }
    Ok(sums)
}

fn squares_of_rows<T: Real>(
    whole: &Formula<T>,
    columns: u64,
    progress: Progress<'_>,
) -> Result<Vec<f64>> {
    let count = whole.count();
    let of_row = |first| {
        progress(first, count)?;
        Ok(sum_of_squares(&whole.read(first, columns as usize)?))
    };
    (0..count).step_by(columns as usize).map(of_row).collect()
}

fn scale<T: Real>(values: &mut [T], factor: T) {
    for value in values {
        *value = *value * factor;
    }
}
