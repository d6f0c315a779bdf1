//! Telling a thread that is slow from one that is stuck: only the first uses processor time.

use std::io::{self, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use parking_lot::Mutex;

use crate::control;

/// How often to look.
pub(super) const TICK: Duration = Duration::from_millis(100);

/// The clocks of the threads that a command is waiting for.
#[derive(Default)]
pub(super) struct Pulse(Mutex<Vec<libc::clockid_t>>);

impl Pulse {
    pub fn add_this_thread(&self) {
        let mut clock = 0;
        // SAFETY: a running thread's own handle is valid, and the call only fills `clock`.
        if unsafe { libc::pthread_getcpuclockid(libc::pthread_self(), &raw mut clock) } == 0 {
            self.0.lock().push(clock);
        }
    }

    pub fn processor_time(&self) -> Duration {
        let time_of = |&clock| {
            let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
            // SAFETY: the call only fills `time`, and fails for the clock of an ended thread.
            unsafe { libc::clock_gettime(clock, &raw mut time) };
            Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
        };
        self.0.lock().iter().map(time_of).sum()
    }

    /// Sends a heartbeat if the threads have run since `before`, which is then moved on.
    pub fn beat(&self, mut stream: &UnixStream, before: &mut Duration) -> io::Result<()> {
        let has_run = std::mem::replace(before, self.processor_time()) != *before;
        // Even an empty write fails once the command has left.
        stream.write(if has_run { &[control::HEARTBEAT] } else { &[] }).map(drop)
    }
}
