//! When to try again, and when to give up.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::mpsc;
use std::time::{Duration, Instant};

use crate::error::{Error, Result, catching_panics};
use crate::storage::options::variable;
use crate::storage::traffic;
use crate::text::{counted, quoted};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);
/// How often a wait looks for an interruption.
const TICK: Duration = Duration::from_millis(50);

/// How one attempt failed.
#[derive(Clone, Debug)]
pub(super) enum AttemptError {
    /// Another attempt would fail in the same way.
    Permanent(Error),
    Transient(Error),
    /// The server has said when to come back.
    RetryAfter(Error, Duration),
}

impl From<Error> for AttemptError {
    fn from(error: Error) -> Self {
        Self::Permanent(error)
    }
}

impl AttemptError {
    pub fn map(self, change: impl FnOnce(Error) -> Error) -> Self {
        match self {
            Self::Permanent(error) => Self::Permanent(change(error)),
            Self::Transient(error) => Self::Transient(change(error)),
            Self::RetryAfter(error, wait) => Self::RetryAfter(change(error), wait),
        }
    }
}

pub(super) type Attempt<T> = Result<T, AttemptError>;

/// Retry limits and backoff for one source, adapted to whether its servers have been answering.
pub(crate) struct RetryPolicy {
    /// How long to keep retrying.
    limit: Duration,
    has_answered: AtomicBool,
    has_given_up: AtomicBool,
    /// Set while [`RetryPolicy::interruptibly`] waits for its work to end.
    is_stopping: AtomicBool,
    started: Instant,
    /// When the last wait reported to the user ends, in seconds since `started`.
    told_until: AtomicU64,
}

impl RetryPolicy {
    pub fn from_environment() -> Result<Self> {
        let parse = |text: String| {
            let seconds = text.parse().ok().filter(|seconds| (0.1..=86400.0).contains(seconds));
            seconds.map(Duration::from_secs_f64).ok_or_else(|| {
                let text = quoted(&text);
                Error::usage(format!("SAFETFS_PATIENCE is {text}, not 0.1 to 86400 seconds"))
            })
        };
        let limit = variable("SAFETFS_PATIENCE").map_or(Ok(DEFAULT_TIMEOUT), parse)?;
        let (has_answered, has_given_up, is_stopping, told_until) = Default::default();
        Ok(Self {
            limit,
            has_answered,
            has_given_up,
            is_stopping,
            started: Instant::now(),
            told_until,
        })
    }

    /// How long a connection may stay silent, or nearly so.
    pub fn stall(&self) -> Duration {
        self.limit / 3
    }

    /// The same for an upload, whose reply comes once the link's buffers have drained and the server
    /// has stored it all.
    pub fn stall_of_upload(&self) -> Duration {
        4 * self.limit
    }

    /// How long a program may take to print credentials. It may be waiting for its user.
    pub fn for_command(&self) -> Duration {
        2 * self.limit
    }

    pub fn note_answer(&self) {
        self.has_answered.store(true, Relaxed);
    }

    /// Whether the retries have run out since the last success. A permanent error does not count.
    pub fn has_given_up(&self) -> bool {
        self.has_given_up.load(Relaxed)
    }

    /// The current retry time limit. It is shorter before any server has answered, so that a
    /// mistyped host is reported soon, and after giving up, since the kernel repeats a failed read.
    fn present_limit(&self) -> Duration {
        let is_healthy = self.has_answered.load(Relaxed) && !self.has_given_up();
        if is_healthy { self.limit } else { self.limit / 10 }
    }

    pub(super) fn retry<T>(&self, mut attempt: impl FnMut() -> Attempt<T>) -> Result<T> {
        let started = Instant::now();
        let mut postponed = Duration::ZERO;
        let mut attempts = 0;
        let mut pause = self.limit / 600;
        loop {
            attempts += 1;
            let (error, asked) = match attempt() {
                Ok(value) => {
                    self.has_given_up.store(false, Relaxed);
                    return Ok(value);
                }
                Err(AttemptError::Permanent(error)) => return Err(error),
                Err(AttemptError::Transient(error)) => (error, Duration::ZERO),
                Err(AttemptError::RetryAfter(error, asked)) => (error, asked),
            };
            let failing = started.elapsed().saturating_sub(postponed);
            postponed = postponed.saturating_add(asked);
            // By default that is six minutes, and the Hub counts requests over five.
            let is_too_late = postponed > 12 * self.limit;
            let has_retried = attempts > 1 || self.has_given_up();
            if is_too_late || (has_retried && failing >= self.present_limit()) {
                self.has_given_up.store(true, Relaxed);
                return Err(error.during(format_args!("after {}", counted(attempts, "attempt"))));
            }
            self.tell_of_wait(&error, asked);
            // Jitter keeps many clients from retrying at the same moment.
            let share = (crate::storage::per_process::random() % 500 + 500) as u32;
            self.sleep(asked + pause * share / 1000)?;
            pause = (2 * pause).min(self.present_limit() / 6);
        }
    }

    fn sleep(&self, time: Duration) -> Result<()> {
        let end = Instant::now() + time;
        while let Some(left) = end.checked_duration_since(Instant::now()) {
            if self.is_stopping.load(Relaxed) {
                return Err(Error::interrupted());
            }
            std::thread::sleep(left.min(TICK));
        }
        Ok(())
    }

    /// Makes requests on another thread, and stops retrying them once `pulse` fails.
    pub fn interruptibly<T: Send>(
        &self,
        work: impl FnOnce() -> Result<T> + Send,
        pulse: &mut dyn FnMut() -> Result<()>,
    ) -> Result<T> {
        let (sender, results) = mpsc::channel();
        let result = std::thread::scope(|scope| {
            let work = move || sender.send(catching_panics(work));
            std::thread::Builder::new()
                .spawn_scoped(scope, work)
                .map_err(|_| Error::errno(libc::EAGAIN))?;
            loop {
                match results.recv_timeout(TICK) {
                    Ok(result) => return result,
                    Err(_) => pulse().inspect_err(|_| self.is_stopping.store(true, Relaxed))?,
                }
            }
        });
        self.is_stopping.store(false, Relaxed);
        result
    }

    fn tell_of_wait(&self, error: &Error, wait: Duration) {
        let now = self.started.elapsed().as_secs();
        if wait.as_secs() >= 2 && self.told_until.fetch_max(now + wait.as_secs(), Relaxed) <= now {
            traffic::notice(&format!("waiting: {error}"));
        }
    }
}
