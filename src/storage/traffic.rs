//! Counts of what has been downloaded and uploaded, and warnings about the network.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

static FETCHED: AtomicU64 = AtomicU64::new(0);
static UPLOADS: AtomicU64 = AtomicU64::new(0);

/// The bytes of remote files that this process has received so far.
pub(crate) fn fetched() -> u64 {
    FETCHED.load(Relaxed)
}

pub(super) fn count_fetched(bytes: u64) {
    FETCHED.fetch_add(bytes, Relaxed);
}

/// The requests with a body that this process has sent so far.
#[cfg(feature = "python")]
pub(crate) fn uploads() -> u64 {
    UPLOADS.load(Relaxed)
}

pub(super) fn count_upload() {
    UPLOADS.fetch_add(1, Relaxed);
}

/// Warns of something that slows reads without failing them, in the log or else on stderr.
pub(super) fn notice(message: &str) {
    if log::log_enabled!(log::Level::Warn) {
        log::warn!("{message}");
    } else {
        // Not `eprintln`, whose lock a `fork` could leave held for ever.
        let _ = rustix::io::write(std::io::stderr(), format!("warning: {message}\n").as_bytes());
    }
}
