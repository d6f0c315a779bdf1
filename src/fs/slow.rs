//! Reads that must first go through a whole tensor. They take turns, and can be interrupted.

use std::collections::HashSet;

use parking_lot::{Condvar, Mutex};

use crate::checkpoint::content::Shared;
use crate::error::{Error, Result, catching_panics};

/// Each holds a few MiB while it runs.
const AT_ONCE: usize = 6;

#[derive(Default)]
pub(super) struct SlowReads {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    /// By the number of the request.
    wanted: HashSet<u64>,
    running: usize,
}

impl SlowReads {
    /// From here on, the request can be interrupted.
    pub fn expect(&self, request: u64) {
        self.state.lock().wanted.insert(request);
    }

    pub fn interrupt(&self, request: u64) {
        self.state.lock().wanted.remove(&request);
        self.changed.notify_all();
    }

    /// Waits for a turn, and makes `content` ready.
    pub fn prepare(&self, request: u64, content: &Shared) -> Result<()> {
        let mut state = self.state.lock();
        let must_wait = |now: &mut State| now.running >= AT_ONCE && now.wanted.contains(&request);
        self.changed.wait_while(&mut state, must_wait);
        state.running += 1;
        drop(state);
        let mut check = |_, _| {
            let is_wanted = self.state.lock().wanted.contains(&request);
            if is_wanted { Ok(()) } else { Err(Error::errno(libc::EINTR)) }
        };
        let prepared = check(0, 0).and_then(|()| catching_panics(|| content.prepare(&mut check)));
        self.state.lock().running -= 1;
        self.interrupt(request);
        prepared
    }
}
