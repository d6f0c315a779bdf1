//! Bytes that come for free when others are computed, as a quantized weight's scales do with its
//! codes. They can be read like any others, but a writer that waits for them saves reading their
//! source again.

use std::ops::Range;
use std::sync::Arc;

use super::channel::Channel;
use super::content::{Content, ContentRef, Visitor};
use crate::error::Result;

/// Marks `content` as best written last, unless `channel` has offered its bytes by then.
pub(crate) fn byproduct(content: ContentRef, channel: Arc<Channel>) -> ContentRef {
    Arc::new(Byproduct { content, channel })
}

struct Byproduct {
    content: ContentRef,
    channel: Arc<Channel>,
}

impl Content for Byproduct {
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
        self.content.visit_inputs(offset, length, visitor);
    }

    fn byproducts(&self) -> Vec<(Range<u64>, Arc<Channel>)> {
        vec![(0..self.len(), self.channel.clone())]
    }
}
