//! Reading content in order into memory, on every core.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use crate::error::Result;
use crate::load::parallel::{self, Batches, Piece, Remote};
use crate::storage::per_process::lock;
use crate::tensor::content::{Content, ContentRef, Progress, Visitor};

/// About how much to read in one call, so that each core has work.
pub(super) const STRETCH: u64 = 16 << 20;
const PIECE: u64 = 1 << 20;

pub(super) struct Reader {
    content: ContentRef,
    remote: Option<Remote>,
    is_serial: bool,
    offset: u64,
    spare: Spare,
}

/// Buffers to use again. The kernel takes longer to provide new memory than we take to fill it.
type Spare = Arc<Mutex<Vec<Vec<u8>>>>;

/// Bytes that have been read.
struct Held(Vec<u8>, Spare);

impl Content for Held {
    fn len(&self) -> u64 {
        self.0.len() as u64
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        buffer.copy_from_slice(&self.0[offset as usize..][..buffer.len()]);
        Ok(())
    }

    fn visit_inputs(&self, _: u64, _: u64, _: &mut dyn Visitor) {}
}

impl Drop for Held {
    fn drop(&mut self) {
        lock(&self.1).push(std::mem::take(&mut self.0));
    }
}

impl Reader {
    pub fn new(content: ContentRef) -> Self {
        Self {
            remote: Remote::of(&content),
            is_serial: content.calls_a_function(),
            content,
            offset: 0,
            spare: Spare::default(),
        }
    }

    /// The next bytes, as contents of these lengths.
    pub fn take(
        &mut self,
        lengths: impl Iterator<Item = u64>,
        progress: Progress<'_>,
    ) -> Result<Vec<ContentRef>> {
        let buffer = |length| {
            let mut buffer = lock(&self.spare).pop().unwrap_or_default();
            buffer.resize(length as usize, 0);
            buffer
        };
        let mut buffers: Vec<_> = lengths.map(buffer).collect();
        self.fill(&mut buffers, progress)?;
        Ok(buffers.into_iter().map(|it| Arc::new(Held(it, self.spare.clone())) as _).collect())
    }

    /// Fills the buffers, one after another, with the next bytes.
    pub fn fill(&mut self, buffers: &mut [Vec<u8>], progress: Progress<'_>) -> Result<()> {
        let remote = self.remote.as_ref().map(|it| it.from(self.offset));
        let mut pieces = Vec::new();
        let mut places = HashMap::new();
        for mut rest in buffers.iter_mut().map(Vec::as_mut_slice) {
            while !rest.is_empty() {
                let offset = self.offset;
                let length = self.content.step(offset, PIECE.min(rest.len() as u64));
                let (place, later) = rest.split_at_mut(length as usize);
                pieces.push(vec![Piece { content: 0, offset, length }]);
                places.insert(offset, Mutex::new(place));
                (self.offset, rest) = (offset + length, later);
            }
        }
        let read = |(): &mut (), batch: &[Piece]| {
            batch
                .iter()
                .try_for_each(|it| self.content.read_at(it.offset, &mut lock(&places[&it.offset])))
        };
        let contents = vec![self.content.clone()];
        let batches = Batches { contents, all: pieces, remote, is_serial: self.is_serial };
        parallel::each(&batches, &mut vec![(); parallel::workers()], read, progress)
    }
}
