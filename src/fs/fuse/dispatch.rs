//! Handing each request to the threads that may wait for it.

use std::sync::Arc;
use std::sync::mpsc::SyncSender;
use std::time::Duration;

use fuser::{Errno, INodeNo, ReplyEmpty, Request};

use super::callers::{Callers, Until};
use super::lanes::Lanes;
use super::reads::Scans;
use super::replies::{Backings, TTL};
use super::truncations::Truncations;
use crate::error::Result;
use crate::fs::Volume;
use crate::fs::errno::answer;

pub(super) struct Adapter {
    pub volume: Arc<Volume>,
    /// The backing files for FUSE passthrough. `None` if that is off.
    pub backings: Option<Arc<Backings>>,
    pub lanes: Arc<Lanes>,
    pub callers: Arc<Callers>,
    pub scans: Arc<Scans>,
    pub truncations: Truncations,
    /// Signals the eviction thread to have the kernel forget slice inodes.
    pub crowded: SyncSender<()>,
}

impl Adapter {
    pub fn new(
        volume: Arc<Volume>,
        lanes: Arc<Lanes>,
        passthrough: bool,
        crowded: SyncSender<()>,
    ) -> Self {
        let (callers, scans, truncations) = Default::default();
        let backings = passthrough.then(Arc::default);
        Self { volume, backings, lanes, callers, scans, truncations, crowded }
    }

    /// Runs a modifying request in the `changes` lane. It can be interrupted only until it begins,
    /// or the kernel would never learn of a change made after `EINTR`.
    pub fn change<R: Send + 'static>(
        &self,
        request: &Request,
        reply: R,
        fail: fn(R, Errno),
        job: impl FnOnce(&Volume, R) + Send + 'static,
    ) {
        self.change_later(request, reply, fail, job)();
    }

    /// Like `change`, but returns a closure that queues the job.
    pub fn change_later<R: Send + 'static, Job: FnOnce(&Volume, R) + Send + 'static>(
        &self,
        request: &Request,
        reply: R,
        fail: fn(R, Errno),
        job: Job,
    ) -> impl FnOnce() + Send + use<R, Job> {
        let slot = self.callers.hold(request, Until::Killed, reply, fail);
        let volume = self.volume.clone();
        let lanes = self.lanes.clone();
        move || {
            lanes.clone().changes.run(move || {
                let _turn = lanes.turn.read();
                if let Some(reply) = slot.take() {
                    job(&volume, reply);
                }
            });
        }
    }

    /// Runs a look-up or a listing. Only `gguf/` and `preview/` need I/O. The latter's entries change,
    /// and must not be cached.
    pub fn look<R: Send + 'static>(
        &self,
        request: &Request,
        folder: INodeNo,
        reply: R,
        fail: fn(R, Errno),
        job: impl FnOnce(&Volume, R, Duration) + Send + 'static,
    ) {
        if !self.volume.waits_to_list(folder.0) {
            return job(&self.volume, reply, TTL);
        }
        let slot = self.callers.hold(request, Until::Killed, reply, fail);
        let volume = self.volume.clone();
        self.lanes.previews.run(move || {
            // Find the entries before claiming the reply: this can block, and must stay
            // interruptible.
            let _ = answer(|| {
                volume.enter(folder.0).and_then(|(tree, node)| tree.entry(&node, 0).map(drop))
            });
            if let Some(reply) = slot.take() {
                job(&volume, reply, Duration::ZERO);
            }
        });
    }

    /// Runs a flush or sync in the `spool` lane. It stays interruptible, since finishing it is
    /// harmless.
    pub fn save(
        &self,
        request: &Request,
        reply: ReplyEmpty,
        job: impl FnOnce(&Volume) -> Result<()> + Send + 'static,
    ) {
        let slot = self.callers.hold(request, Until::Killed, reply, ReplyEmpty::error);
        let volume = self.volume.clone();
        self.lanes.spool.run(move || match (answer(|| job(&volume)), slot.take()) {
            (Ok(()), Some(reply)) => reply.ok(),
            (Err(code), Some(reply)) => reply.error(Errno::from_i32(code)),
            (_, None) => {}
        });
    }
}
