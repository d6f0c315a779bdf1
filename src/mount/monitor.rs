//! Telling a slow thread from a stuck one: only the slow one uses CPU time.

use std::io::{self, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use parking_lot::Mutex;

use crate::control;

/// How often CPU times are sampled.
pub(super) const TICK: Duration = Duration::from_millis(100);

/// The CPU clocks of the threads that a command is waiting for.
#[derive(Default)]
pub(super) struct ProgressMonitor(Mutex<Vec<libc::clockid_t>>);

/// A guard that keeps its thread monitored until it is dropped.
#[must_use]
pub(super) struct Watch<'a>(&'a ProgressMonitor, libc::clockid_t);

/// The processor time that each watched thread had used at one moment.
pub(super) struct CpuTimes(Vec<(libc::clockid_t, (i64, i64))>);

impl ProgressMonitor {
    pub fn watch_this_thread(&self) -> Option<Watch<'_>> {
        let mut clock = 0;
        // SAFETY: a running thread's own handle is valid, and the call only fills `clock`.
        let code = unsafe { libc::pthread_getcpuclockid(libc::pthread_self(), &raw mut clock) };
        (code == 0).then(|| {
            self.0.lock().push(clock);
            Watch(self, clock)
        })
    }

    pub fn read(&self) -> CpuTimes {
        let time_of = |&clock| {
            let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
            // SAFETY: the call only fills `time`.
            unsafe { libc::clock_gettime(clock, &raw mut time) };
            (clock, (time.tv_sec, time.tv_nsec))
        };
        CpuTimes(self.0.lock().iter().map(time_of).collect())
    }

    /// Sends a heartbeat if a thread has run since `before`, and updates `before`. The thread must
    /// be watched in both samples, so that a brief routine job does not count as progress.
    pub fn beat(&self, mut stream: &UnixStream, before: &mut CpuTimes) -> io::Result<()> {
        let now = self.read();
        let has_run = now.0.iter().any(|(clock, time)| {
            before.0.iter().any(|(same, earlier)| same == clock && earlier != time)
        });
        *before = now;
        // Even an empty write fails once the command has left.
        stream.write(if has_run { &[control::HEARTBEAT] } else { &[] }).map(drop)
    }
}

impl Drop for Watch<'_> {
    fn drop(&mut self) {
        self.0.0.lock().retain(|&clock| clock != self.1);
    }
}
