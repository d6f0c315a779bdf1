//! Counting the edits and slices that a tensor is made by.
//!
//! A read goes down through them all, and so does freeing the tensor. Each takes room on the stack.
//! An input that is used twice is read twice, so it counts twice.

use std::sync::Arc;

use super::Tensor;
use super::content::{Content, ContentRef, EditStep, Extent, Transpose, Visitor};
use crate::error::{Error, Result};

/// The most steps that a tensor can be made by. The dearest kind takes half of a thread's 2 MiB.
pub(crate) const MAX_STEPS: u64 = 500;

impl Tensor {
    /// How many edits and slices it is made by.
    pub(crate) fn steps(&self) -> u64 {
        let mut counter = Counter(0);
        self.content.visit_inputs(0, self.nbytes(), &mut counter);
        counter.0
    }

    /// The same tensor, as one step more than all that it is computed from.
    pub(crate) fn edited(self) -> Self {
        let earlier = self.steps();
        self.edited_after(earlier)
    }

    /// The same tensor, as the step that follows so many.
    pub(crate) fn edited_after(self, earlier: u64) -> Self {
        self.counted(EditStep { count: earlier + 1, is_slice: false })
    }

    /// The same tensor, as one step more than the `whole` that it was picked from. One that is at the
    /// limit can still be sliced, since that is how it is read.
    pub(crate) fn sliced_from(self, whole: &Self) -> Result<Self> {
        let earlier = whole.steps();
        if earlier > MAX_STEPS {
            let message = format!("the tensor is made by more than {MAX_STEPS} edits and slices");
            return Err(Error::invalid(message).with_hint("take one slice in place of many"));
        }
        let is_slice = self.nbytes() < whole.nbytes();
        Ok(self.counted(EditStep { count: earlier + 1, is_slice }))
    }

    fn counted(self, step: EditStep) -> Self {
        // What is empty is never visited, so it must not hold on to a chain.
        let content = if self.nbytes() == 0 {
            super::content::bytes([])
        } else {
            Arc::new(Counted { content: self.content, step })
        };
        Self { spec: self.spec, content }
    }
}

struct Counter(u64);

impl Visitor for Counter {
    fn visit(&mut self, _: Extent) {}

    fn enters(&mut self, step: EditStep) -> bool {
        self.0 += step.count;
        false
    }
}

struct Counted {
    content: ContentRef,
    step: EditStep,
}

impl Content for Counted {
    fn len(&self) -> u64 {
        self.content.len()
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        self.content.read_at(offset, buffer)
    }

    fn cost(&self, offset: u64, length: u64) -> u64 {
        self.content.cost(offset, length)
    }

    fn visit_inputs(&self, offset: u64, length: u64, visitor: &mut dyn Visitor) {
        if visitor.enters(self.step) {
            self.content.visit_inputs(offset, length, visitor);
        }
    }

    fn extent(&self, offset: u64) -> Option<Extent> {
        self.content.extent(offset)
    }

    fn transposes(&self) -> Vec<(u64, Transpose)> {
        let mut transposes = self.content.transposes();
        // What is computed from one as it is stored is still made by this step.
        for (_, transpose) in &mut transposes {
            let content = transpose.stored.clone();
            transpose.stored = Arc::new(Self { content, step: self.step });
        }
        transposes
    }
}
