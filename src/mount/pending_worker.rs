//! Working out the pending changes for commands. One thread does it for all of them, so a stalled
//! source costs no more threads however often it is asked about.

use std::io;
use std::os::unix::net::UnixStream;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::sync::{Arc, Weak};

use super::monitor::{ProgressMonitor, TICK};
use crate::control;
use crate::error::{Result, catching_panics};
use crate::staging::{Pending, Staging};

pub(super) struct PendingWorker {
    /// The queue of reply channels. Each is alive for as long as its command waits.
    askers: Sender<Weak<Sender<Result<Pending>>>>,
    monitor: Arc<ProgressMonitor>,
}

impl PendingWorker {
    pub fn start(staging: Arc<Staging>) -> Self {
        let (askers, queue) = mpsc::channel::<Weak<Sender<_>>>();
        let monitor = Arc::new(ProgressMonitor::default());
        let of_worker = monitor.clone();
        std::thread::spawn(move || {
            let _watch = of_worker.watch_this_thread();
            for asker in queue.iter().filter_map(|asker| asker.upgrade()) {
                let _ = asker.send(catching_panics(|| staging.pending()));
            }
        });
        Self { askers, monitor }
    }

    /// Sends heartbeats until the answer is ready, but only while the worker gets something done.
    pub fn answer(&self, stream: &UnixStream) -> io::Result<()> {
        let (asker, answer) = mpsc::channel();
        let asker = Arc::new(asker);
        let mut before = self.monitor.read();
        self.askers.send(Arc::downgrade(&asker)).map_err(io::Error::other)?;
        loop {
            match answer.recv_timeout(TICK) {
                Err(RecvTimeoutError::Timeout) => {}
                pending => return control::answer(stream, pending.map_err(io::Error::other)?),
            }
            self.monitor.beat(stream, &mut before)?;
        }
    }
}
