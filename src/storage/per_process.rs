//! State that a forked child makes anew.
//!
//! A child has none of its parent's threads, and must not use its connections or wait for its
//! locks. So it leaves the parent's value untouched, and never frees it.
//!
//! Every lock that outlasts a call from Python is therefore in a [`PerProcess`]. A value that is
//! set only once needs no lock: it is in a `OnceBox`, where no thread ever waits for another.

use std::hash::{BuildHasher, RandomState};
use std::marker::PhantomData;
use std::ptr::null_mut;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::sync::{Mutex, MutexGuard, PoisonError};

pub(crate) struct PerProcess<T> {
    /// Null, or a box with the id of the process that made it. Only `drop` frees one.
    current: AtomicPtr<(u32, T)>,
    _owns: PhantomData<T>,
}

impl<T> PerProcess<T> {
    pub const fn new() -> Self {
        Self { current: AtomicPtr::new(null_mut()), _owns: PhantomData }
    }
}

impl<T: Default + Send + Sync> PerProcess<T> {
    pub fn get(&self) -> &T {
        let process = std::process::id();
        loop {
            let seen = self.current.load(Acquire);
            // SAFETY: it is null, or a box that lasts as long as `self`.
            if let Some((_, value)) = unsafe { seen.as_ref() }.filter(|each| each.0 == process) {
                return value;
            }
            let fresh = Box::into_raw(Box::new((process, T::default())));
            if self.current.compare_exchange(seen, fresh, AcqRel, Acquire).is_err() {
                // SAFETY: another thread was first, so nobody else has seen this box.
                drop(unsafe { Box::from_raw(fresh) });
            }
        }
    }
}

impl<T> Drop for PerProcess<T> {
    fn drop(&mut self) {
        let current = *self.current.get_mut();
        // SAFETY: it is null or a box, and nothing borrows from `self` any more.
        if unsafe { current.as_ref() }.is_some_and(|each| each.0 == std::process::id()) {
            // SAFETY: as above.
            drop(unsafe { Box::from_raw(current) });
        }
    }
}

/// A random number that is safe across `fork`. With a seeded generator, a child would repeat its
/// parent's numbers.
pub(crate) fn random() -> u64 {
    RandomState::new().hash_one(std::process::id())
}

/// A name that nothing else has.
pub(crate) fn unique_name() -> String {
    format!("{:016x}{:016x}", random(), random())
}

/// Locks a standard mutex, ignoring poisoning. `parking_lot` is avoided here because its locks
/// share one global table, which a `fork` could leave locked.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Whether `condition` is true in a forked child, which is ended if it hangs.
#[cfg(test)]
pub(crate) fn holds_in_a_child(condition: impl FnOnce() -> bool) -> bool {
    // SAFETY: the child runs only the condition, and exits without unwinding into the caller. The
    // status is written to a variable of ours.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            libc::alarm(20);
            let result = std::panic::catch_unwind(std::panic::AssertUnwindSafe(condition));
            libc::_exit(i32::from(!result.unwrap_or(false)));
        }
        let mut status = -1;
        libc::waitpid(child, &raw mut status, 0) == child && status == 0
    }
}
