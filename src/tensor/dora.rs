//! DoRA: rescaling each row or each column of a matrix to a given norm.

use std::sync::Arc;

use multiversion::multiversion;

use super::Tensor;
use super::content::Progress;
use super::finite::watching;
use super::formula::{Formula, by_rows};
use super::low_rank::Magnitudes;
use super::overflow::Overflow;
use super::pass::Pass;
use super::real::Real;
use crate::error::Result;

/// The most bytes in a row that is read whole for its norm. A slice cuts longer reads up, and each
/// part would be widened to the row again.
const LONG_ROW: u64 = 256 << 10;

/// The columns of a tensor that is taken as a matrix, with its first axis for rows.
fn columns_of<T: Real>(values: &Formula<T>) -> u64 {
    values.count() / values.shape[0]
}

/// Whether the norms take a pass over all of `values`, and cannot be found as each part is read.
pub(super) fn needs_a_pass<T: Real>(values: &Formula<T>, magnitudes: &Magnitudes) -> bool {
    magnitudes.are_of_columns || columns_of(values) * size_of::<T>() as u64 > LONG_ROW
}

/// Rescales each row to its DoRA magnitude. Every read is widened to whole rows, for their norms.
pub(super) fn with_row_norms<T: Real>(
    values: Formula<T>,
    magnitudes: &Tensor,
    overflow: Arc<Overflow>,
) -> Formula<T> {
    let columns = columns_of(&values);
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
            Ok(())
        })?;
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

/// What each row or column of `whole` is multiplied by, to give it its magnitude.
pub(super) fn factors<T: Real>(
    whole: &Formula<T>,
    magnitudes: &Magnitudes,
    progress: Progress<'_>,
) -> Result<Vec<T>> {
    whole.inputs.prepare(0, whole.inputs.len(), progress)?;
    let squares = if magnitudes.are_of_columns { squares_of_columns } else { squares_of_rows };
    let squares = squares(whole, columns_of(whole), progress)?;
    let pairs = magnitudes.values.read_f64(0, squares.len())?.into_iter().zip(squares);
    Ok(pairs.map(|(wanted, sum)| T::nearest(wanted / sum.sqrt())).collect())
}

/// Multiplies each row or column by its factor, which `pass` gives.
pub(super) fn with_factors<T: Real>(
    values: Formula<T>,
    magnitudes: &Magnitudes,
    pass: Arc<Pass<Vec<T>>>,
    overflow: Arc<Overflow>,
) -> Formula<T> {
    let columns = columns_of(&values);
    let are_of_columns = magnitudes.are_of_columns;
    values.after(&pass).reading_all_of(&magnitudes.values.content).map(move |first, values| {
        let factors = pass.get()?;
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
            Ok(())
        })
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
