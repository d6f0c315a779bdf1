//! Values that are computed as they are read, and are not rounded until the last step.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use super::Tensor;
use super::content::ContentRef;
use super::pass::Pass;
use super::real::Real;
use super::records::{BATCH, alongside, in_batches};
use crate::error::Result;
use crate::format::dtype::{Dtype, Spec};

/// The most values in a row that is always computed in one batch.
const LONGEST_ROW: u64 = 1 << 20;

/// An array in row-major order. A value must not depend on which others are read with it.
#[derive(Clone)]
pub(crate) struct Formula<T = f32> {
    pub shape: Box<[u64]>,
    /// The content that it reads. Any share of its values needs about the same share of that.
    pub inputs: ContentRef,
    /// How many values are best computed at a time.
    pub batch: usize,
    compute: Arc<dyn Fn(u64, usize) -> Result<Vec<T>> + Send + Sync>,
}

impl<T: Real> Formula<T> {
    /// `compute` gives a count of values from the one that it is given.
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

    /// `change` is given each run of values, with the place of its first.
    pub fn map(self, change: impl Fn(u64, &mut [T]) -> Result<()> + Send + Sync + 'static) -> Self {
        let before = self.compute;
        let compute = Arc::new(move |first, count| {
            let mut values = before(first, count)?;
            change(first, &mut values).map(|()| values)
        });
        Self { compute, ..self }
    }

    /// Makes it known that `other` is read too.
    pub fn reading(self, other: &ContentRef) -> Self {
        Self { inputs: alongside(&self.inputs, other, true), ..self }
    }

    /// The same, for one of which any value may need the whole.
    pub fn reading_all_of(self, other: &ContentRef) -> Self {
        Self { inputs: alongside(&self.inputs, other, false), ..self }
    }

    /// Makes it known that its values need `pass`, which is over its own inputs.
    pub fn after<V: Send + Sync + 'static>(self, pass: &Arc<Pass<V>>) -> Self {
        Self { inputs: pass.as_input(), ..self }
    }

    pub fn in_batches_of(mut self, batch: usize) -> Self {
        self.batch = batch;
        self
    }

    /// `shape` has no more values than the present one.
    pub fn reshaped(self, shape: impl Into<Box<[u64]>>) -> Self {
        Self { shape: shape.into(), ..self }
    }

    pub fn count(&self) -> u64 {
        Spec::new(Dtype::F32, self.shape.clone()).elements().unwrap_or_default()
    }

    pub fn read(&self, first: u64, count: usize) -> Result<Vec<T>> {
        (self.compute)(first, count)
    }

    /// `to` is castable. Reading a finite value that becomes infinite sets `overflow`.
    pub fn rounded(self, to: Dtype, overflow: Option<Arc<AtomicBool>>) -> Tensor {
        let count = self.count();
        let width = to.width() as usize;
        let batch = self.batch_of_whole_rows();
        let Self { shape, inputs, compute, .. } = self;
        let content = in_batches(inputs, count, width, batch, move |first, out| {
            T::store(&compute(first, out.len() / width)?, to, out, overflow.as_deref())
        });
        Tensor { spec: Spec::new(to, shape), content }
    }

    /// DoRA widens each read to whole rows. If the edits under it cut those again, a chain of them
    /// would double the cost of such a row at each step.
    fn batch_of_whole_rows(&self) -> usize {
        match self.shape.first().and_then(|&rows| self.count().checked_div(rows)) {
            Some(row @ 1..=LONGEST_ROW) => (self.batch / row as usize).max(1) * row as usize,
            _ => self.batch,
        }
    }
}

/// Cuts a run of values, which begins with the `first` of a matrix, where its rows end. Each part
/// comes with its row and its first column.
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
