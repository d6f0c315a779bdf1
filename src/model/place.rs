//! Where a checkpoint has the values of a loaded tensor that it stores in other pieces.

use std::ops::Range;

use crate::checkpoint::Checkpoint;
use crate::error::Result;
use crate::tensor::Tensor;

/// Runs of the elements of stored tensors, which end to end are one tensor's. There is at least one.
#[derive(Clone)]
pub(crate) struct Place<'a> {
    pub runs: Vec<(&'a str, Range<u64>)>,
}

impl<'a> Place<'a> {
    /// All of these tensors. `None` if there are none, or the checkpoint lacks one.
    pub fn of(checkpoint: &Checkpoint, names: impl IntoIterator<Item = &'a str>) -> Option<Self> {
        let run = |name| Some((name, 0..checkpoint.tensors.get(name)?.elements()));
        let runs: Vec<_> = names.into_iter().map(run).collect::<Option<_>>()?;
        (!runs.is_empty()).then_some(Self { runs })
    }

    pub fn count(&self) -> u64 {
        self.runs.iter().map(|(_, run)| run.end - run.start).sum()
    }

    pub fn names(&self) -> impl Iterator<Item = &'a str> {
        self.runs.iter().map(|(name, _)| *name)
    }

    /// The `count` elements from `start` on. `None` unless there are that many, and some.
    pub fn part(&self, start: u64, count: u64) -> Option<Self> {
        let end = start.checked_add(count).filter(|&end| count > 0 && end <= self.count())?;
        let mut before = 0;
        let mut runs = Vec::new();
        for (name, run) in &self.runs {
            let length = run.end - run.start;
            let [from, to] =
                [start, end].map(|at| run.start + at.saturating_sub(before).min(length));
            runs.extend((from < to).then_some((*name, from..to)));
            before += length;
        }
        Some(Self { runs })
    }

    /// The last `count` elements.
    pub fn end(&self, count: u64) -> Option<Self> {
        self.part(self.count().checked_sub(count)?, count)
    }

    /// The length of the rows of the first of its tensors.
    pub fn columns(&self, checkpoint: &Checkpoint) -> Option<u64> {
        checkpoint.tensors[self.runs[0].0].shape().last().copied()
    }

    /// Its values as one tensor. `None` unless they have rows of that shape's length, and one dtype.
    pub fn tensor(&self, checkpoint: &Checkpoint, shape: &[u64]) -> Option<Tensor> {
        let stored = || self.names().map(|name| &checkpoint.tensors[name]);
        let has_its_rows = |it: &Tensor| it.shape().len() < 2 || it.shape().last() == shape.last();
        stored().all(has_its_rows).then_some(())?;
        let runs = stored().zip(&self.runs).map(|(tensor, (_, run))| tensor.flat_part(run.clone()));
        let runs = runs.collect::<Result<Vec<_>>>().ok()?;
        Tensor::concat(&runs.iter().collect::<Vec<_>>(), 0).ok()?.reshape(shape).ok()
    }
}
