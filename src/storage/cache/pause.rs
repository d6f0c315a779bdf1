//! Keeping a job off the local disk.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::storage::per_process::PerProcess;

static PAUSES: PerProcess<AtomicUsize> = PerProcess::new();

/// While one lives, this process adds nothing to a cache that the user did not ask for.
pub(crate) struct Pause(&'static AtomicUsize);

impl Pause {
    pub fn begin() -> Self {
        let pauses = PAUSES.get();
        pauses.fetch_add(1, Relaxed);
        Self(pauses)
    }
}

impl Drop for Pause {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}

pub(super) fn is_paused() -> bool {
    PAUSES.get().load(Relaxed) > 0
}
