//! The signals that end a mount.

use std::io;

use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

const ENDING: [i32; 3] = [SIGINT, SIGTERM, SIGHUP];

/// Starts catching the ending signals, which are queued until [`handle`] is called.
pub(super) fn catch() -> io::Result<Signals> {
    Signals::new(ENDING.into_iter().filter(|&signal| signal != SIGHUP || !is_ignored(signal)))
}

/// Whether `signal` is set to be ignored, as SIGHUP is under `nohup`.
fn is_ignored(signal: i32) -> bool {
    // SAFETY: all zeros are a valid `sigaction`, and with no new action the call only fills it.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &raw mut action) == 0
            && action.sa_sigaction == libc::SIG_IGN
    }
}

/// Handles the signals on a dedicated thread, and blocks them in this thread and those it spawns.
/// The kernel could otherwise pick a thread that is stuck on the source, where no handler can run.
pub(super) fn handle(mut signals: Signals, handler: impl FnMut(i32) + Send + 'static) {
    std::thread::spawn(move || signals.forever().for_each(handler));
    block();
}

/// Blocks the ending signals for good, in this thread and those it spawns.
pub(super) fn block() {
    // SAFETY: the set is initialised before it is used, and the old mask is not asked for.
    unsafe {
        let mut set: libc::sigset_t = std::mem::zeroed();
        libc::sigemptyset(&raw mut set);
        for signal in ENDING {
            libc::sigaddset(&raw mut set, signal);
        }
        libc::pthread_sigmask(libc::SIG_BLOCK, &raw const set, std::ptr::null_mut());
    }
}
