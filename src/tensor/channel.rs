//! Passing a byproduct's bytes from the code that computes them to a writer.

use std::sync::{Arc, Mutex, Weak};

use crate::storage::per_process::{PerProcess, lock};

/// Runs of bytes that have been offered, each with its offset in the listener's file.
pub(crate) type Inbox = Mutex<Vec<(u64, Vec<u8>)>>;
/// An inbox, and where the byproduct starts in its file.
type Listener = (Weak<Inbox>, u64);

/// While nobody listens, nothing is kept.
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
