//! Keeping requests that can take long from taking every thread, so that `ls` always has one.

use std::collections::{HashSet, VecDeque};

use parking_lot::Mutex;

use crate::error::{Error, Result};

/// Fails once the request has been interrupted.
pub(super) type Check<'a> = &'a dyn Fn() -> Result<()>;

type Job = Box<dyn FnOnce(Check<'_>) + Send>;

/// Requests of one kind, of which only so many run at once. The rest wait without a thread.
pub(super) struct Lane {
    width: usize,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// By the number of the request.
    running: HashSet<u64>,
    interrupted: HashSet<u64>,
    waiting: VecDeque<(u64, Job)>,
}

impl Lane {
    pub fn new(width: usize) -> Self {
        Self { width, state: Mutex::default() }
    }

    /// Runs `job` now, and then any that wait; or leaves it to a thread that is doing so. It must
    /// not panic.
    pub fn run(&self, request: u64, job: impl FnOnce(Check<'_>) + Send + 'static) {
        let mut state = self.state.lock();
        state.waiting.push_back((request, Box::new(job)));
        while state.running.len() < self.width
            && let Some((request, job)) = state.waiting.pop_front()
        {
            state.running.insert(request);
            drop(state);
            job(&|| unless(self.state.lock().interrupted.contains(&request)));
            state = self.state.lock();
            state.running.remove(&request);
            state.interrupted.remove(&request);
        }
    }

    /// A job that was waiting runs at once, to find that its check fails.
    pub fn interrupt(&self, request: u64) {
        let mut state = self.state.lock();
        if state.running.contains(&request) {
            state.interrupted.insert(request);
        }
        let place = state.waiting.iter().position(|(each, _)| *each == request);
        if let Some((_, job)) = place.and_then(|place| state.waiting.remove(place)) {
            drop(state);
            job(&|| unless(true));
        }
    }
}

fn unless(is_interrupted: bool) -> Result<()> {
    if is_interrupted { Err(Error::errno(libc::EINTR)) } else { Ok(()) }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::channel;

    use super::*;

    #[test]
    fn a_full_lane_holds_no_more_threads_and_forgets_no_job() {
        let (lane, (release, released), (said, heard)) = (Lane::new(1), channel(), channel());
        let job = |number| {
            let said = said.clone();
            move |check: Check<'_>| said.send((number, check().is_ok())).unwrap()
        };
        let (start, end) = (job(1), job(1));
        std::thread::scope(|scope| {
            scope.spawn(|| {
                lane.run(1, move |check| {
                    start(check);
                    released.recv().map(|()| end(check)).unwrap();
                });
            });
            assert_eq!(heard.recv(), Ok((1, true)));
            lane.run(2, job(2));
            lane.run(3, job(3));
            lane.interrupt(3);
            lane.interrupt(1);
            release.send(()).unwrap();
        });
        assert_eq!(heard.try_iter().collect::<Vec<_>>(), [(3, false), (1, false), (2, true)]);
    }
}
