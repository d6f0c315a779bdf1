//! Limiting the depth of the chain of edits and slices behind a tensor.
//!
//! Reading or dropping a tensor recurses through the whole chain, and each step uses stack. An
//! input that is used twice is read twice, so it counts twice.

use std::ops::Range;
use std::sync::Arc;

use super::Tensor;
use super::channel::Channel;
use super::content::{Content, ContentRef, EditStep, Extent, Transpose, Visitor};
use super::overflow::Overflow;
use crate::error::{Error, Result};

/// The most steps in a chain. This many of the most expensive kind use half of a 2 MiB stack.
pub(crate) const MAX_STEPS: u64 = 500;

/// The most steps that one read may go through, where pieces of a tensor are joined again and again.
const MAX_VISITS: u64 = 200_000;

fn too_deep() -> Error {
    Error::invalid(format!("the tensor is made by more than {MAX_STEPS} edits and slices"))
}

fn check_room(earlier: u64) -> Result<()> {
    if earlier < MAX_STEPS {
        return Ok(());
    }
    Err(too_deep().with_hint("read it into an array part of the way, and go on from that"))
}

impl Tensor {
    /// The number of edits and slices behind this tensor.
    pub(crate) fn steps(&self) -> u64 {
        let mut counter = Counter(0);
        self.content.visit_inputs(0, self.nbytes(), &mut counter);
        counter.0
    }

    /// Records one more edit, on top of the steps of all this tensor's inputs.
    pub(crate) fn edited(self) -> Self {
        let earlier = self.steps();
        self.edited_after(earlier)
    }

    /// As [`Tensor::edited`]. `overflow` then goes with this tensor into any checkpoint.
    pub(crate) fn watched(self, overflow: Arc<Overflow>) -> Self {
        let earlier = self.steps();
        self.watched_by(earlier, overflow)
    }

    /// Records one more edit, on top of `earlier` steps.
    pub(crate) fn edited_after(self, earlier: u64) -> Self {
        self.counted(EditStep { count: earlier + 1, is_slice: false }, None)
    }

    /// Records that this tensor is a slice of `whole`, which adds one step. A tensor exactly at the
    /// limit can still be sliced, since that is how it is read.
    pub(crate) fn sliced_from(self, whole: &Self) -> Result<Self> {
        let earlier = whole.steps();
        if earlier > MAX_STEPS {
            return Err(too_deep().with_hint("take one slice in place of many"));
        }
        let is_slice = self.nbytes() < whole.nbytes();
        Ok(self.counted(EditStep { count: earlier + 1, is_slice }, None))
    }

    /// Records that this tensor has the elements of `parts` in other places. Each byte comes from
    /// one part, so only the longest chain counts.
    pub(super) fn rearranged<'a>(self, parts: impl IntoIterator<Item = &'a Self>) -> Result<Self> {
        let earlier = parts.into_iter().map(Self::steps).max().unwrap_or(0);
        check_room(if self.survey().visits > MAX_VISITS { MAX_STEPS } else { earlier })?;
        Ok(self.edited_after(earlier))
    }

    /// Records a computation on top of `earlier` steps, which tells `overflow` of an infinity.
    pub(super) fn computed(self, earlier: u64, overflow: Arc<Overflow>) -> Result<Self> {
        check_room(earlier).map(|()| self.watched_by(earlier, overflow))
    }

    /// As [`Tensor::edited_after`]. `overflow` then goes with this tensor into any checkpoint.
    pub(crate) fn watched_by(self, earlier: u64, overflow: Arc<Overflow>) -> Self {
        self.counted(EditStep { count: earlier + 1, is_slice: false }, Some(overflow))
    }

    /// All that [`Tensor::watched_by`] has recorded behind this tensor.
    pub(crate) fn overflows(&self) -> Vec<Arc<Overflow>> {
        self.survey().overflows
    }

    /// Whether any step behind this tensor is a transpose.
    pub(super) fn has_transpose(&self) -> bool {
        self.survey().has_transpose
    }

    fn survey(&self) -> Survey {
        let mut survey = Survey::default();
        self.content.visit_inputs(0, self.nbytes(), &mut survey);
        survey
    }

    /// Records that this tensor is cut from far more bytes, so that reading it alone does not
    /// verify them all.
    pub(crate) fn into_part(self) -> Self {
        self.counted(EditStep { count: 0, is_slice: true }, None)
    }

    fn counted(self, step: EditStep, overflow: Option<Arc<Overflow>>) -> Self {
        // Empty content is never visited, so its steps would go uncounted. Drop its chain.
        let content = if self.nbytes() == 0 {
            super::content::bytes([])
        } else {
            Arc::new(Counted { content: self.content, step, overflow })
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

#[derive(Default)]
struct Survey {
    visits: u64,
    has_transpose: bool,
    overflows: Vec<Arc<Overflow>>,
}

impl Visitor for Survey {
    fn visit(&mut self, _: Extent) {}

    fn visit_transpose(&mut self) {
        self.has_transpose = true;
    }

    fn visit_overflow(&mut self, overflow: &Arc<Overflow>) {
        self.overflows.push(overflow.clone());
    }

    fn enters(&mut self, _: EditStep) -> bool {
        self.visits += 1;
        self.visits <= MAX_VISITS
    }
}

struct Counted {
    content: ContentRef,
    step: EditStep,
    overflow: Option<Arc<Overflow>>,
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
            self.overflow.iter().for_each(|overflow| visitor.visit_overflow(overflow));
            self.content.visit_inputs(offset, length, visitor);
        }
    }

    fn extent(&self, offset: u64) -> Option<Extent> {
        self.content.extent(offset)
    }

    fn byproducts(&self) -> Vec<(Range<u64>, Arc<Channel>)> {
        self.content.byproducts()
    }

    fn transposes(&self) -> Vec<(u64, Transpose)> {
        let mut transposes = self.content.transposes();
        // Edits of a transpose work on its stored form, so that must carry the step count too.
        for (_, transpose) in &mut transposes {
            let content = transpose.stored.clone();
            transpose.stored =
                Arc::new(Self { content, step: self.step, overflow: self.overflow.clone() });
        }
        transposes
    }
}
