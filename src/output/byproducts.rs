//! Writing a file's [byproducts](crate::tensor::byproduct) as they turn up, out of order.

use std::ops::Range;
use std::sync::Arc;

use rangemap::RangeSet;

use crate::error::Result;
use crate::format::dtype::{Dtype, Spec};
use crate::storage::per_process::lock;
use crate::tensor::Tensor;
use crate::tensor::channel::Inbox;
use crate::tensor::content::{self, ContentRef, Progress};

type Write<'a> = &'a dyn Fn(u64, &[u8]) -> Result<()>;

pub(super) struct Byproducts {
    all: RangeSet<u64>,
    unwritten: RangeSet<u64>,
    inbox: Arc<Inbox>,
}

impl Byproducts {
    /// The first byproducts of `content`, up to `most` bytes of them.
    pub fn of(content: &ContentRef, mut most: u64) -> Self {
        let inbox = Arc::default();
        let mut all = RangeSet::new();
        for (range, channel) in content.byproducts().into_iter().filter(|(it, _)| !it.is_empty()) {
            let Some(left) = most.checked_sub(range.end - range.start) else { break };
            most = left;
            channel.listen(&inbox, range.start);
            all.insert(range);
        }
        Self { unwritten: all.clone(), all, inbox }
    }

    /// `content` with zeros in their place, so that nothing is fetched or prepared for them.
    pub fn blanked(&self, content: &ContentRef) -> Result<ContentRef> {
        if self.all.is_empty() {
            return Ok(content.clone());
        }
        let mut parts = Vec::new();
        let mut done = 0;
        for Range { start, end } in self.all.iter() {
            parts.push(content::range(content, done, start - done));
            parts.push(Tensor::zeros(Spec::new(Dtype::U8, [end - start]))?.content);
            done = *end;
        }
        parts.push(content::range(content, done, content.len() - done));
        Ok(content::concat(parts))
    }

    /// The parts of `range` that are no byproducts.
    pub fn others_in(&self, range: &Range<u64>) -> Vec<Range<u64>> {
        self.all.gaps(range).collect()
    }

    #[cfg(feature = "remote")]
    pub fn overlap(&self, range: &Range<u64>) -> bool {
        self.all.overlaps(range)
    }

    /// `content` with the bytes that have been offered so far, so that they are not computed again.
    #[cfg(feature = "remote")]
    pub fn filled(self, content: &ContentRef) -> ContentRef {
        let mut offered = std::mem::take(&mut *lock(&self.inbox));
        offered.sort_by_key(|(offset, _)| *offset);
        let mut parts = Vec::new();
        let mut done = 0;
        for (start, bytes) in offered {
            if start >= done {
                parts.push(content::range(content, done, start - done));
                done = start + bytes.len() as u64;
                parts.push(content::bytes(bytes));
            }
        }
        parts.push(content::range(content, done, content.len() - done));
        content::concat(parts)
    }

    pub fn write_offered(&mut self, write: Write<'_>) -> Result<()> {
        let offered = std::mem::take(&mut *lock(&self.inbox));
        for (offset, bytes) in offered.into_iter().filter(|(_, it)| !it.is_empty()) {
            write(offset, &bytes)?;
            self.unwritten.remove(offset..offset + bytes.len() as u64);
        }
        Ok(())
    }

    /// Reads and writes those that were never offered.
    pub fn write_rest(
        self,
        content: &ContentRef,
        write: Write<'_>,
        progress: Progress<'_>,
    ) -> Result<()> {
        drop(self.inbox);
        for Range { mut start, end } in self.unwritten {
            let part = content::range(content, start, end - start);
            part.prepare(0, part.len(), progress)?;
            part.stream(|chunk| {
                progress(start, end)?;
                write(start, chunk).map(|()| start += chunk.len() as u64)
            })?;
        }
        Ok(())
    }
}
