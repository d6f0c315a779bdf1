//! Double-buffered uploads to a discrete GPU. Each reader owns two pinned slots, and reads into one
//! while the other is being copied to the device.

use std::collections::VecDeque;
use std::sync::Arc;

use super::cuda::{Context, Slot};
use crate::error::Result;
use crate::load::parallel::{self, Piece};
use crate::tensor::checked::{Slices, verify};
use crate::tensor::content::{ContentRef, Progress};

const DEFAULT_BUDGET: u64 = 256 << 20;
const SLOTS_PER_READER: usize = 2;

pub(super) struct Ring {
    pub context: Arc<Context>,
    slot_size: u64,
    /// Each reader's slots, the longest idle first. They are made when first needed, since
    /// pinning memory is slow.
    readers: Vec<VecDeque<Slot>>,
}

impl Ring {
    pub fn new(context: Arc<Context>) -> Self {
        Self { context, slot_size: 0, readers: Vec::new() }.with_budget(DEFAULT_BUDGET)
    }

    /// Sizes the slots and readers to fit `bytes` of pinned memory. A small budget first shrinks
    /// the slots to 1 MiB, then removes readers, then shrinks the slots further.
    pub fn with_budget(self, bytes: u64) -> Self {
        let share = bytes / SLOTS_PER_READER as u64;
        let count = (share >> 20).clamp(1, parallel::workers() as u64);
        let slot_size = (share / count).clamp(4096, parallel::CHUNK);
        Self { slot_size, readers: (0..count).map(|_| VecDeque::new()).collect(), ..self }
    }

    /// Copies each content to its device address through the pinned slots, and verifies checksums.
    ///
    /// # Safety
    /// Each address starts as many bytes of device memory as its content has.
    pub unsafe fn upload(
        &mut self,
        jobs: &[(&ContentRef, u64)],
        progress: Progress<'_>,
    ) -> Result<()> {
        let contents: Vec<_> = jobs.iter().map(|job| job.0).collect();
        let context = &self.context;
        let slot_size = self.slot_size as usize;
        let work = |slots: &mut VecDeque<Slot>, batch: &[Piece]| {
            let idle = if slots.len() == SLOTS_PER_READER { slots.pop_front() } else { None };
            let slot = slots.push_back_mut(idle.map_or_else(|| Slot::new(context, slot_size), Ok)?);
            let mut free = slot.reclaim()?;
            for piece in batch {
                let part;
                (part, free) = free.split_at_mut(piece.length as usize);
                contents[piece.content].read_at(piece.offset, part)?;
            }
            let runs = batch
                .iter()
                .map(|piece| (piece.length as usize, jobs[piece.content].1 + piece.offset));
            // SAFETY: a batch fits a slot, and every slot is waited for before `upload` returns.
            unsafe { slot.send(runs) }
        };
        let batches = parallel::batches(&contents, self.slot_size);
        let result = parallel::each(&batches, &mut self.readers, work, progress);
        let result = self.readers.iter().flatten().map(Slot::wait).fold(result, Result::and);
        if result.is_err() {
            self.readers.iter_mut().for_each(VecDeque::clear);
        }
        result?;
        verify(contents, Slices::Skipped, progress)
    }
}
