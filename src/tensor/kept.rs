//! Results that many reads need, kept for a while within one budget for the whole process.

use std::any::Any;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use crate::error::Result;
use crate::storage::per_process::{PerProcess, lock};

/// The most bytes that are kept, unless the [`FEWEST`] results alone take more.
const BUDGET: u64 = 32 << 20;
/// As many as one read can need at once.
const FEWEST: usize = 4;
/// Each is found by looking through them all.
const MOST: usize = 128;

/// Empty until its first user has filled it, for which any others wait.
type Slot = Arc<Mutex<Option<Arc<dyn Any + Send + Sync>>>>;

struct Entry {
    key: (u64, u64),
    bytes: u64,
    slot: Slot,
}

/// The last one was used last.
static ENTRIES: PerProcess<Mutex<Vec<Entry>>> = PerProcess::new();

/// Numbered results of one computation.
pub(crate) struct Kept(u64);

impl Kept {
    pub fn new() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self(NEXT.fetch_add(1, Relaxed))
    }

    pub fn has(&self, number: u64) -> bool {
        lock(ENTRIES.get()).iter().rev().any(|entry| entry.key == (self.0, number))
    }

    /// What `make` gives now or gave earlier, which takes `bytes`. A failure is not kept.
    pub fn get<T: Any + Send + Sync>(
        &self,
        number: u64,
        bytes: u64,
        make: impl FnOnce() -> Result<T>,
    ) -> Result<Arc<T>> {
        let slot = self.slot(number, bytes);
        let mut held = lock(&slot);
        if let Some(known) = held.clone().and_then(|known| known.downcast().ok()) {
            return Ok(known);
        }
        let made = Arc::new(make()?);
        *held = Some(made.clone());
        Ok(made)
    }

    fn slot(&self, number: u64, bytes: u64) -> Slot {
        let (key, mut entries) = ((self.0, number), lock(ENTRIES.get()));
        let slot = match entries.iter().rposition(|entry| entry.key == key) {
            Some(place) => entries.remove(place).slot,
            None => Slot::default(),
        };
        entries.push(Entry { key, bytes, slot: slot.clone() });
        while entries.len() > MOST
            || (entries.len() > FEWEST
                && entries.iter().map(|entry| entry.bytes).sum::<u64>() > BUDGET)
        {
            entries.remove(0);
        }
        slot
    }
}

impl Drop for Kept {
    fn drop(&mut self) {
        lock(ENTRIES.get()).retain(|entry| entry.key.0 != self.0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn results_are_freed_with_their_computation() {
        let kept = Kept::new();
        let result = Arc::downgrade(&kept.get(0, 1, || Ok(7_u8)).unwrap());
        drop(kept);
        assert!(result.upgrade().is_none());
    }
}
