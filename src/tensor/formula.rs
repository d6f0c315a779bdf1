//! Values that are computed as they are read, and are not rounded until the last step.

use std::sync::Arc;

use super::Tensor;
use super::content::{self, ContentRef, Progress};
use super::overflow::Overflow;
use super::pass::Pass;
use super::real::Real;
use super::records::{BATCH, alongside, in_batches};
use crate::error::Result;
use crate::format::dtype::{Dtype, Spec};

/// Rows of up to this many values are never split across batches.
/// DoRA does not read longer ones whole, and their batches would each take fresh memory.
const LONGEST_ROW: u64 = 1 << 16;

/// A lazily computed row-major array. A value must not depend on which others are read with it.
#[derive(Clone)]
pub(crate) struct Formula<T = f32> {
    pub shape: Box<[u64]>,
    /// The content that the formula reads. A range of values needs about the proportional range of
    /// it.
    pub inputs: ContentRef,
    /// How many values are best computed at a time.
    pub batch: usize,
    compute: Arc<dyn Fn(u64, usize) -> Result<Vec<T>> + Send + Sync>,
}

impl<T: Real> Formula<T> {
    /// A formula in which `compute(first, count)` returns `count` values from index `first`.
    pub fn new(
        shape: impl Into<Box<[u64]>>,
        inputs: &ContentRef,
        compute: impl Fn(u64, usize) -> Result<Vec<T>> + Send + Sync + 'static,
    ) -> Self {
        let shape = shape.into();
        let inputs = inputs.clone();
        Self { shape, inputs, batch: BATCH, compute: Arc::new(compute) }
    }

    /// A tensor's own values.
    pub fn of(tensor: &Tensor) -> Self {
        let own = tensor.clone();
        Self::new(tensor.shape(), &tensor.content, move |first, count| T::read(&own, first, count))
    }

    /// Applies `change` in place to each run of values. It is also given the run's first index.
    pub fn map(self, change: impl Fn(u64, &mut [T]) -> Result<()> + Send + Sync + 'static) -> Self {
        let before = self.compute;
        let compute = Arc::new(move |first, count| {
            let mut values = before(first, count)?;
            change(first, &mut values).map(|()| values)
        });
        Self { compute, ..self }
    }

    /// Declares `other` as an input that is read in proportion to the values.
    pub fn reading(self, other: &ContentRef) -> Self {
        Self { inputs: alongside(&self.inputs, other, true), ..self }
    }

    /// Declares `other` as an input that any value may need in full.
    pub fn reading_all_of(self, other: &ContentRef) -> Self {
        Self { inputs: alongside(&self.inputs, other, false), ..self }
    }

    /// Declares that the values depend on `pass`, which must be over this formula's inputs.
    pub fn after<V: Send + Sync + 'static>(self, pass: &Arc<Pass<V>>) -> Self {
        let inputs = pass.as_input();
        let pass = pass.clone();
        let before = self.compute;
        // The pass comes first, since it may make those of the edits under it.
        let compute = Arc::new(move |first, count| pass.get().and_then(|_| before(first, count)));
        Self { inputs, compute, ..self }
    }

    /// Computes all the values now, and keeps them.
    pub fn in_memory(self, progress: Progress<'_>) -> Result<Self> {
        let count = self.count();
        let mut all = Vec::with_capacity(count as usize);
        for first in (0..count).step_by(self.batch) {
            progress(first, count)?;
            all.extend(self.read(first, self.batch.min((count - first) as usize))?);
        }
        let read = move |first, count| Ok(all[first as usize..][..count].to_vec());
        Ok(Self::new(self.shape, &content::bytes([]), read))
    }

    pub fn in_batches_of(mut self, batch: usize) -> Self {
        self.batch = batch;
        self
    }

    /// Changes the shape. The new one must not have more values.
    pub fn reshaped(self, shape: impl Into<Box<[u64]>>) -> Self {
        Self { shape: shape.into(), ..self }
    }

    pub fn count(&self) -> u64 {
        Spec::new(Dtype::F32, self.shape.clone()).elements().unwrap_or_default()
    }

    pub fn read(&self, first: u64, count: usize) -> Result<Vec<T>> {
        (self.compute)(first, count)
    }

    /// Rounds the values to a tensor of dtype `to`, which must be castable. Reading a finite value
    /// that becomes infinite is reported to `overflow`.
    pub fn rounded(self, to: Dtype, overflow: Option<Arc<Overflow>>) -> Tensor {
        let count = self.count();
        let width = to.width() as usize;
        let batch = self.batch_of_whole_rows();
        let Self { shape, inputs, compute, .. } = self;
        let content = in_batches(inputs, count, width, batch, move |first, out| {
            T::store(&compute(first, out.len() / width)?, to, out, overflow.as_deref())
        });
        Tensor { spec: Spec::new(to, shape), content }
    }

    /// The batch size, rounded to whole rows. DoRA widens each read to whole rows, so if the edits
    /// under it split a row again, each step of a chain would double that row's cost.
    fn batch_of_whole_rows(&self) -> usize {
        match self.shape.first().and_then(|&rows| self.count().checked_div(rows)) {
            Some(row @ 1..=LONGEST_ROW) => (self.batch / row as usize).max(1) * row as usize,
            _ => self.batch,
        }
    }
}

/// Splits `values`, which start at index `first` of a matrix, at row boundaries. Yields each part
/// with its row and its first column.
pub(crate) fn by_rows<T>(
    mut first: u64,
    mut values: &mut [T],
    columns: u64,
) -> impl Iterator<Item = (u64, u64, &mut [T])> {
    std::iter::from_fn(move || {
        let row = first.checked_div(columns)?;
        let column = first % columns;
        let length = values.len().min((columns - column) as usize);
        first += length as u64;
        values.split_off_mut(..length).filter(|_| length > 0).map(|part| (row, column, part))
    })
}
