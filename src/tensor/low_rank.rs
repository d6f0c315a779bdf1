//! Low-rank updates (LoRA and DoRA): adding the product of two thin matrices to a tensor.

use std::ops::Range;
use std::sync::Arc;

use multiversion::multiversion;

use super::Tensor;
use super::finite::{are_finite, watching};
use super::formula::{Formula, by_rows};
use super::index::Item;
use super::lru::LruCache;
use super::overflow::Overflow;
use super::real::Real;
use crate::error::{Error, Result};

/// The values in a batch. `matrixmultiply` repacks the right factor on every call, so a call should
/// have many rows. With more values than this, the allocator returns their memory to the kernel
/// after each batch.
const BATCH: usize = 1 << 17;
/// The rows that `matrixmultiply` computes at once. It is far slower with fewer.
const TILE: usize = 16;
/// The columns in a call: few enough that the product stays in a core's cache until it is added.
const STRIP: usize = 512;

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
    /// The update of some columns of a matrix. Any magnitudes are those of columns.
    pub(super) fn of_columns(&self, columns: Item) -> Result<Self> {
        let of_columns = |Magnitudes { values, .. }: &Magnitudes| {
            let values = values.viewed(values.dtype(), &[values.elements()]).select(&[columns])?;
            Ok(Magnitudes { values, are_of_columns: true })
        };
        let rank = self.right.shape()[0];
        let right = self.right.viewed(self.right.dtype(), &[rank, self.right.elements() / rank]);
        Ok(Self {
            right: right.select(&[Item::WHOLE, columns])?,
            magnitudes: self.magnitudes.as_ref().map(of_columns).transpose()?,
            ..self.clone()
        })
    }

    /// Adds the product to `values`, with no magnitudes. A finite value that becomes infinite or NaN
    /// is reported to `overflow`.
    pub(super) fn added_to<T: Real>(
        &self,
        values: Formula<T>,
        overflow: &Arc<Overflow>,
    ) -> Formula<T> {
        let flag = overflow.clone();
        let update = self.clone();
        let cache = LruCache::new();
        let columns = self.right.elements() / self.right.shape()[0];
        let tiles = TILE * columns as usize;
        let batch = if tiles > BATCH { BATCH } else { BATCH / tiles * tiles };
        let sum = values.reading(&self.left.content).reading_all_of(&self.right.content);
        sum.in_batches_of(batch).map(move |first, values| {
            let count = update.right.elements() as usize;
            let read = || T::read(&update.right, 0, count);
            let right = cache.get(0, (count * size_of::<T>()) as u64, read)?;
            watching(&flag, values, |values| update.add_product(&right, columns, first, values))
                .map_err(|error| update.explain(error))
        })
    }

    /// Says that the adapter has diverged, if that is the cause of `error`.
    #[cold]
    fn explain(&self, error: Error) -> Error {
        let has_non_finite = |factor: &Tensor| {
            f64::read(factor, 0, factor.elements() as usize)
                .is_ok_and(|values| !are_finite(&values))
        };
        if ![&self.left, &self.right].into_iter().any(has_non_finite) {
            return error;
        }
        Error::invalid(format!("the adapter has diverged: it holds NaN or infinity, so {error}"))
            .with_hint("use a checkpoint from earlier in its training; `safetfs check --values` on it names the tensors")
            .and_hint("--allow non-finite (`allow=` in Python) merges it all the same")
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
