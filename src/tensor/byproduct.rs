//! Bytes that come for free when others are computed, as a quantized weight's scales do with its
//! codes. They can be read like any others, but a writer that waits for them saves reading their
//! source again.

use std::ops::Range;
use std::sync::{Arc, Mutex, Weak};

use super::content::{Content, ContentRef, Visitor};
use crate::error::Result;
use crate::storage::per_process::{PerProcess, lock};

/// Runs of bytes that have been offered, each with its offset in the listener's file.
pub(crate) type Inbox = Mutex<Vec<(u64, Vec<u8>)>>;
/// An inbox, and where the byproduct starts in its file.
type Listener = (Weak<Inbox>, u64);

/// Passes a byproduct's bytes to whoever is waiting for them. With nobody, nothing is kept.
pub(crate) struct Channel(PerProcess<Mutex<Vec<Listener>>>);

impl Channel {
    pub fn new() -> Arc<Self> {
        Arc::new(Self(PerProcess::new()))
    }

    /// Fills `inbox` for as long as that lives. `start` is added to each offset.
    pub fn listen(&self, inbox: &Arc<Inbox>, start: u64) {
        let mut listeners = lock(self.0.get());
        listeners.retain(|(inbox, _)| inbox.strong_count() > 0);
        listeners.push((Arc::downgrade(inbox), start));
    }

    pub fn offer(&self, offset: u64, bytes: &[u8]) {
        for (inbox, start) in lock(self.0.get()).iter() {
            if let Some(inbox) = inbox.upgrade() {
                lock(&inbox).push((start + offset, bytes.to_vec()));
            }
        }
    }
}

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
