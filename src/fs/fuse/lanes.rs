//! The lanes of a session. Every request that can wait on a disk or a commit runs in one.

use parking_lot::RwLock;

use crate::fs::lane::Lane;

const OPENS: usize = 2;
/// The threads for reads: enough to keep a disk's queue busy while some wait for it.
const READS: usize = 6;
/// The number of concurrent scans. Each uses every core, and holds a few MiB.
const SCANS: usize = 4;
const CHANGES: usize = 2;
const SPOOL: usize = 4;
const PREVIEWS: usize = 2;
/// The total of threads. Two are always free for look-ups, listings, in-memory reads and
/// interrupts.
pub(super) const THREADS: usize = OPENS + READS + SCANS + CHANGES + SPOOL + PREVIEWS + 2;

pub(crate) struct Lanes {
    /// Opens that check the source.
    pub(super) opens: Lane,
    /// Reads that may need the source.
    pub(super) reads: Lane,
    /// Scans, which read a whole tensor.
    pub(super) scans: Lane,
    /// Changes to `staging/` that wait for as long as a commit takes.
    pub(super) changes: Lane,
    /// Requests that need the spool's disk and nothing else.
    pub(super) spool: Lane,
    /// Look-ups and listings in `preview/` and `gguf/`, which read files.
    pub(super) previews: Lane,
    /// Held shared by each change from before it begins, and exclusively by a commit.
    pub(super) turn: RwLock<()>,
}

impl Lanes {
    pub(super) fn new() -> Self {
        let [opens, reads, scans, changes, spool, previews] =
            [OPENS, READS, SCANS, CHANGES, SPOOL, PREVIEWS].map(Lane::new);
        Self { opens, reads, scans, changes, spool, previews, turn: RwLock::default() }
    }

    /// Keeps changes from beginning during `commit`. The staging would hold them back too, but by
    /// then they have begun, and their callers can no longer be killed.
    pub fn without_changes<T>(&self, commit: impl FnOnce() -> T) -> T {
        let _turn = self.turn.write();
        commit()
    }

    /// Waits until the staging has every write and release that has arrived.
    pub fn await_writes(&self) {
        self.spool.await_empty();
    }
}
