//! The threads that send parts, one each.
//!
//! They are not joined, since one may wait on a silent server long after Ctrl-C.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

use crate::error::{Error, Kind, Result, catching_panics};
use crate::tensor::content::Progress;

const CONNECTIONS: usize = 16;
/// How long the threads get to end after a failure, so that no part arrives after its upload is
/// aborted.
const GRACE: Duration = Duration::from_secs(2);

/// A part that the store has.
#[derive(Clone, Default)]
pub(super) struct Sent {
    /// What the store knows it by.
    pub tag: String,
    pub crc32: crc32fast::Hasher,
}

/// Tells a job whether it is still wanted.
#[derive(Clone, Default)]
pub(super) struct Stop(Arc<AtomicBool>);

impl Stop {
    pub fn check(&self) -> Result<()> {
        if self.0.load(Relaxed) { Err(Error::interrupted()) } else { Ok(()) }
    }
}

#[derive(Clone, Copy)]
pub(super) struct Size {
    /// What the job adds to the progress.
    pub length: u64,
    pub memory: u64,
}

type Ended = (usize, Size, Result<Sent>);

pub(super) struct Senders {
    /// The result of each job so far, by its number.
    results: Vec<Sent>,
    channel: (Sender<Ended>, Receiver<Ended>),
    running: usize,
    /// The memory that the running jobs hold, and the most that they may.
    held: u64,
    budget: u64,
    done: u64,
    total: u64,
    stop: Stop,
}

impl Senders {
    pub fn new(total: u64, budget: u64) -> Self {
        let (results, running, held, done, stop) = Default::default();
        Self { results, channel: mpsc::channel(), running, held, budget, done, total, stop }
    }

    /// Starts a job once there is room for it, and returns its number.
    pub fn start(
        &mut self,
        size: Size,
        job: impl FnOnce(&Stop) -> Result<Sent> + Send + 'static,
        progress: Progress<'_>,
    ) -> Result<usize> {
        while self.running == CONNECTIONS
            || (self.running > 0 && self.held + size.memory > self.budget)
        {
            self.pulse(Duration::from_millis(50), progress)?;
        }
        let (number, stop, ended) = (self.results.len(), self.stop.clone(), self.channel.0.clone());
        let run = move || ended.send((number, size, catching_panics(|| job(&stop))));
        std::thread::Builder::new().name("send".into()).spawn(run).map_err(|cause| {
            Error::new(Kind::Os(libc::EAGAIN), format!("cannot start a thread: {cause}"))
                .with_hint("raise the limits on threads and memory (`ulimit -u -v`)")
        })?;
        self.results.push(Sent::default());
        self.running += 1;
        self.held += size.memory;
        Ok(number)
    }

    /// Waits up to `limit` for a job to end, and reports the progress. Fails if any job has.
    pub fn pulse(&mut self, mut limit: Duration, progress: Progress<'_>) -> Result<()> {
        while let Ok((number, size, result)) =
            self.channel.1.recv_timeout(std::mem::take(&mut limit))
        {
            self.running -= 1;
            self.held -= size.memory;
            self.results[number] = result?;
            self.done += size.length;
        }
        progress(self.done, self.total)
    }

    /// Waits for every job, and gives the results by their numbers.
    pub fn finish(mut self, progress: Progress<'_>) -> Result<Vec<Sent>> {
        while self.running > 0 {
            self.pulse(Duration::from_millis(50), progress)?;
        }
        Ok(std::mem::take(&mut self.results))
    }
}

impl Drop for Senders {
    fn drop(&mut self) {
        self.stop.0.store(true, Relaxed);
        let deadline = Instant::now() + GRACE;
        for _ in 0..self.running {
            let _ = self.channel.1.recv_timeout(deadline.saturating_duration_since(Instant::now()));
        }
    }
}
