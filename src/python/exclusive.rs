//! A value that Python's threads use one at a time.

use std::sync::{Mutex, TryLockError};
use std::thread::{self, ThreadId};

use crate::error::{Error, Result, catching_panics};
use crate::storage::per_process::{PerProcess, lock};

/// A mutex that fails instead of deadlocking: in a signal handler whose own thread holds it, and in
/// a child that was forked while it was held.
pub(super) struct Exclusive<T> {
    turns: PerProcess<Turns>,
    /// The value. Only the thread that holds `queue` tries this lock.
    value: Mutex<T>,
}

#[derive(Default)]
struct Turns {
    queue: Mutex<()>,
    holder: Mutex<Option<ThreadId>>,
}

impl<T> Exclusive<T> {
    pub fn new(value: T) -> Self {
        Self { turns: PerProcess::new(), value: Mutex::new(value) }
    }

    pub fn with<R>(&self, work: impl FnOnce(&mut T) -> Result<R>) -> Result<R> {
        let Turns { queue, holder } = self.turns.get();
        let this_thread = Some(thread::current().id());
        if *lock(holder) == this_thread {
            let message = "a signal handler cannot use what the call that it interrupted is using";
            return Err(Error::invalid(message)
                .with_hint("set a flag in the handler, and act on it once the call returns"));
        }
        let _turn = lock(queue);
        let mut value = match self.value.try_lock() {
            Ok(value) => value,
            Err(TryLockError::Poisoned(poisoned)) => poisoned.into_inner(),
            Err(TryLockError::WouldBlock) => {
                let message = "another thread was using this object when the process was forked";
                return Err(Error::invalid(message).with_hint("make a new one in the child"));
            }
        };
        *lock(holder) = this_thread;
        let result = catching_panics(|| work(&mut value));
        *lock(holder) = None;
        result
    }
}
