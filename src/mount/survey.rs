//! Working out the pending changes for commands. One thread does it for all of them, so a stalled
//! source costs no more threads however often it is asked about.

use std::io::{self, Write};
use std::os::unix::net::UnixStream;
use std::os::unix::thread::JoinHandleExt;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::sync::{Arc, Weak};
use std::thread::JoinHandle;
use std::time::Duration;

use crate::control;
use crate::error::{Result, catching_panics};
use crate::staging::{Pending, Staging};

const TICK: Duration = Duration::from_millis(100);

pub(super) struct Survey {
    /// Each is alive for as long as its command waits.
    askers: Sender<Weak<Sender<Result<Pending>>>>,
    worker: JoinHandle<()>,
}

impl Survey {
    pub fn start(staging: Arc<Staging>) -> Self {
        let (askers, queue) = mpsc::channel::<Weak<Sender<_>>>();
        let worker = std::thread::spawn(move || {
            for asker in queue.iter().filter_map(|asker| asker.upgrade()) {
                let _ = asker.send(catching_panics(|| staging.pending()));
            }
        });
        Self { askers, worker }
    }

    /// Sends heartbeats until the answer is ready, but only while the worker gets something done.
    pub fn answer(&self, mut stream: &UnixStream) -> io::Result<()> {
        let (asker, answer) = mpsc::channel();
        let (asker, mut before) = (Arc::new(asker), self.processor_time());
        self.askers.send(Arc::downgrade(&asker)).map_err(io::Error::other)?;
        loop {
            match answer.recv_timeout(TICK) {
                Err(RecvTimeoutError::Timeout) => {}
                pending => return control::answer(stream, pending.map_err(io::Error::other)?),
            }
            let now = self.processor_time();
            // Even an empty write fails once the command has left.
            let _ = stream.write(if now == before { &[] } else { &[control::HEARTBEAT] })?;
            before = now;
        }
    }

    fn processor_time(&self) -> (i64, i64) {
        let (mut clock, mut time) = (0, libc::timespec { tv_sec: 0, tv_nsec: 0 });
        // SAFETY: the thread is neither joined nor detached while we hold its handle, and each
        // call fills only the variable that it is given.
        unsafe {
            if libc::pthread_getcpuclockid(self.worker.as_pthread_t() as _, &raw mut clock) == 0 {
                libc::clock_gettime(clock, &raw mut time);
            }
        }
        (time.tv_sec, time.tv_nsec)
    }
}
