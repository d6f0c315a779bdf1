//! Keeping requests that can take long from taking every thread, so that `ls` always has one.

use std::collections::VecDeque;
use std::time::Duration;

use parking_lot::{Condvar, Mutex, MutexGuard};

/// How long a job waits for a free slot before its bytes are copied into the queue. A working disk
/// frees one well within this, so that a backlog of writes stays in the kernel.
const BEFORE_COPYING: Duration = Duration::from_millis(100);

/// Requests of one kind, of which only so many run at once. The rest wait without a thread.
pub(super) struct Lane {
    width: usize,
    state: Mutex<State>,
    left: Condvar,
}

#[derive(Default)]
struct State {
    running: usize,
    waiting: VecDeque<Box<dyn FnOnce() + Send>>,
}

impl Lane {
    pub fn new(width: usize) -> Self {
        Self { width, state: Mutex::default(), left: Condvar::new() }
    }

    /// Runs `job` on this thread and then drains the queue, or queues it if the lane is full. The
    /// job must not panic.
    pub fn run(&self, job: impl FnOnce() + Send + 'static) {
        self.run_on(&[], |_| job());
    }

    /// Like `run`, for a job on borrowed `bytes`, which are copied only if it has to be queued.
    pub fn run_on(&self, bytes: &[u8], job: impl FnOnce(&[u8]) + Send + 'static) {
        let mut state = self.state.lock();
        if !bytes.is_empty() && state.waiting.is_empty() {
            let is_full = |state: &mut State| state.running == self.width;
            self.left.wait_while_for(&mut state, is_full, BEFORE_COPYING);
        }
        if state.running == self.width {
            let bytes = bytes.to_vec();
            return state.waiting.push_back(Box::new(move || job(&bytes)));
        }
        state.running += 1;
        MutexGuard::unlocked(&mut state, || job(bytes));
        while let Some(job) = state.waiting.pop_front() {
            MutexGuard::unlocked(&mut state, job);
        }
        state.running -= 1;
        if state.running == 0 {
            self.left.notify_all();
        } else {
            self.left.notify_one();
        }
    }

    pub fn await_empty(&self) {
        self.left.wait_while(&mut self.state.lock(), |state| state.running > 0);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::channel;

    use super::*;

    #[test]
    fn a_full_lane_holds_no_more_threads_and_forgets_no_job() {
        let lane = Lane::new(1);
        let (release, released) = channel();
        let (said, heard) = channel();
        let job = || {
            let said = said.clone();
            move |bytes: &[u8]| said.send(bytes[0]).unwrap()
        };
        let start = job();
        std::thread::scope(|scope| {
            scope.spawn(|| {
                lane.run(move || {
                    start(&[1]);
                    released.recv().unwrap();
                });
            });
            assert_eq!(heard.recv(), Ok(1));
            lane.run_on(&[2], job());
            lane.run_on(&[3], job());
            assert!(heard.try_recv().is_err());
            release.send(()).unwrap();
            lane.await_empty();
            assert_eq!(heard.try_iter().collect::<Vec<_>>(), [2, 3]);
        });
    }
}
