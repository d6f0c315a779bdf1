//! A small file that is made by a pass over a tensor, such as its statistics.

use std::sync::Arc;

use super::content::{Content, ContentRef, Progress, Visitor};
use super::pass::Pass;
use crate::error::Result;

/// A small file that takes a pass over `source` to make. `make` gives exactly `length` bytes.
pub(crate) fn summary(
    source: ContentRef,
    length: usize,
    make: impl Fn(Progress<'_>) -> Result<Vec<u8>> + Send + Sync + 'static,
) -> ContentRef {
    let pass = Pass::new(source, move |progress| {
        make(progress)
            .inspect(|made| assert_eq!(made.len(), length, "a summary's size is promised"))
    });
    Arc::new(Summary { length, pass })
}

struct Summary {
    length: usize,
    pass: Arc<Pass<Vec<u8>>>,
}

impl Content for Summary {
    fn len(&self) -> u64 {
        self.length as u64
    }

    fn visit_inputs(&self, _: u64, _: u64, visitor: &mut dyn Visitor) {
        // The scan reads ahead for itself.
        if !visitor.wants_each_read() {
            self.pass.visit_inputs(0, self.pass.len(), visitor);
        }
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        buffer.copy_from_slice(&self.pass.get()?[offset as usize..][..buffer.len()]);
        Ok(())
    }

    fn is_ready(&self) -> bool {
        self.pass.is_done()
    }
}
