//! Caches of results that many reads need, each within one budget for the whole process.

use std::any::Any;
use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use crate::error::Result;
use crate::storage::per_process::{PerProcess, lock};

/// The bytes that are cached, unless reads are seen to need more at once.
const BUDGET: u64 = 32 << 20;
/// The most that the budget grows by: this many bytes, or that many entries if they are larger.
const MAX_GROWTH: u64 = 224 << 20;
const MAX_LARGE_ENTRIES: u64 = 14;
/// The cache keeps at least this many entries, whatever their size.
const MIN_ENTRIES: usize = 2;
/// The most entries. It is small because lookup is a linear search.
const MAX_ENTRIES: usize = 128;

/// The id of an `LruCache`, and the number of a result within it.
type Key = (u64, u64);
/// A cached value. It is empty until its first user fills it, and other users wait on the lock.
type Slot = Arc<Mutex<Option<Arc<dyn Any + Send + Sync>>>>;

struct Cached {
    key: Key,
    bytes: u64,
    /// The sequence number of the last lookup of this entry.
    used: u64,
    slot: Slot,
    /// Whether it makes way for the next new entry, whatever the budget.
    is_spent: bool,
}

/// The process-wide cache, with an adaptive budget. A chain of edits cycles through its results for
/// each batch, so if they did not all fit, each would be evicted just before its next use. The
/// budget grows when that happens, and shrinks as reads move on to new results.
#[derive(Default)]
struct Shared {
    /// The entries, from least to most recently used.
    entries: Vec<Cached>,
    /// The keys that were evicted last, each with when it had been used.
    evicted: VecDeque<(Key, u64)>,
    growth: u64,
    lookups: u64,
}

static PARTS: PerProcess<Mutex<Shared>> = PerProcess::new();
/// Whole tensors are apart, or the parts that are computed from one would push it out.
static WHOLES: PerProcess<Mutex<Shared>> = PerProcess::new();

/// Drops every cached result.
pub(super) fn clear() {
    for shared in [&PARTS, &WHOLES] {
        lock(shared.get()).entries.clear();
    }
}

impl Shared {
    fn slot(&mut self, key: Key, bytes: u64) -> Slot {
        self.lookups += 1;
        let slot = if let Some(place) = self.entries.iter().rposition(|entry| entry.key == key) {
            self.entries.remove(place).slot
        } else {
            self.entries.retain(|entry| !entry.is_spent);
            self.adjust_budget(key, bytes);
            Slot::default()
        };
        self.push(key, bytes, slot.clone());
        slot
    }

    fn has(&self, key: Key) -> bool {
        self.entries.iter().rev().any(|entry| entry.key == key)
    }

    fn push(&mut self, key: Key, bytes: u64, slot: Slot) {
        self.entries.push(Cached { key, bytes, used: self.lookups, slot, is_spent: false });
        while self.is_overfull() {
            let Cached { key, used, .. } = self.entries.remove(0);
            self.evicted.push_front((key, used));
            self.evicted.truncate(MAX_ENTRIES);
        }
    }

    fn adjust_budget(&mut self, missed: Key, bytes: u64) {
        let is_recent = |used: u64| self.lookups - used <= MAX_ENTRIES as u64;
        self.growth = if self.evicted.iter().any(|&(key, used)| key == missed && is_recent(used)) {
            (self.growth + bytes).min(MAX_GROWTH.max(MAX_LARGE_ENTRIES * bytes))
        } else {
            self.growth.saturating_sub(bytes)
        };
    }

    fn is_overfull(&self) -> bool {
        let bytes: u64 = self.entries.iter().map(|entry| entry.bytes).sum();
        self.entries.len() > MAX_ENTRIES
            || (self.entries.len() > MIN_ENTRIES && bytes > BUDGET + self.growth)
    }
}

/// One computation's handle on the shared cache. Dropping it removes that computation's results.
pub(crate) struct LruCache {
    id: u64,
    shared: &'static PerProcess<Mutex<Shared>>,
}

impl LruCache {
    pub fn new() -> Self {
        Self::within(&PARTS)
    }

    pub fn for_whole_tensors() -> Self {
        Self::within(&WHOLES)
    }

    fn within(shared: &'static PerProcess<Mutex<Shared>>) -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self { id: NEXT.fetch_add(1, Relaxed), shared }
    }

    pub fn has(&self, number: u64) -> bool {
        lock(self.shared.get()).has((self.id, number))
    }

    /// Returns the cached result `number`, or computes it with `make`. `bytes` is its size. A
    /// failure is not cached.
    pub fn get<T: Any + Send + Sync>(
        &self,
        number: u64,
        bytes: u64,
        make: impl FnOnce() -> Result<T>,
    ) -> Result<Arc<T>> {
        let slot = lock(self.shared.get()).slot((self.id, number), bytes);
        let mut held = lock(&slot);
        if let Some(known) = held.clone().and_then(|known| known.downcast().ok()) {
            return Ok(known);
        }
        let made = Arc::new(make()?);
        *held = Some(made.clone());
        // What it was made from may have pushed it out meanwhile.
        let mut shared = lock(self.shared.get());
        if !shared.has((self.id, number)) {
            shared.push((self.id, number), bytes, slot.clone());
        }
        Ok(made)
    }

    pub fn forget(&self, number: u64) {
        lock(self.shared.get()).entries.retain(|entry| entry.key != (self.id, number));
    }

    /// Lets its results go as soon as another is computed, unless they are used again first.
    pub fn mark_spent(&self) {
        for entry in &mut lock(self.shared.get()).entries {
            entry.is_spent |= entry.key.0 == self.id;
        }
    }
}

impl Drop for LruCache {
    fn drop(&mut self) {
        lock(self.shared.get()).entries.retain(|entry| entry.key.0 != self.id);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn results_are_freed_with_their_computation() {
        let cache = LruCache::new();
        let result = Arc::downgrade(&cache.get(0, 1, || Ok(7_u8)).unwrap());
        drop(cache);
        assert!(result.upgrade().is_none());
    }

    #[test]
    fn results_that_are_used_in_turn_all_stay_until_reads_move_on() {
        let mut shared = Shared::default();
        let mut is_miss = |key| {
            let slot = shared.slot(key, BUDGET / 3);
            lock(&slot).replace(Arc::new(())).is_none()
        };
        let rounds = (0..100).flat_map(|_| 0..12);
        assert!(rounds.filter(|&number| is_miss((0, number))).count() <= 24);
        assert!((0..20).all(|number| is_miss((1, number))));
        assert_eq!(shared.entries.len(), 3);
    }
}
