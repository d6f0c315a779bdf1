//! Something that many threads need and one fetches, such as credentials or a signed address.

use std::sync::{Arc, Mutex};
use std::time::Instant;

use super::retry::{Attempt, AttemptError};
use crate::storage::per_process::lock;

pub(super) struct Shared<T>(Mutex<State<T>>);

enum State<T> {
    Unknown,
    Known(Arc<T>),
    Failed(Instant, AttemptError),
}

impl<T> Default for Shared<T> {
    fn default() -> Self {
        Self(Mutex::new(State::Unknown))
    }
}

impl<T> Shared<T> {
    /// Returns the value, fetching it unless the cached one `is_good`, and whether it was just
    /// fetched. `fetch` is given the old value. Threads that waited for a failed attempt share its
    /// error, so that they do not each wait out a timeout in turn.
    pub fn get(
        &self,
        is_good: impl Fn(&T) -> bool,
        fetch: impl FnOnce(Option<&T>) -> Attempt<T>,
    ) -> Attempt<(Arc<T>, bool)> {
        let asked = Instant::now();
        let mut state = lock(&self.0);
        let old = match &*state {
            State::Known(known) if is_good(known) => return Ok((known.clone(), false)),
            State::Failed(time, failure) if *time > asked => return Err(failure.clone()),
            State::Known(known) => Some(&**known),
            _ => None,
        };
        let fetched = fetch(old).map(Arc::new);
        *state = match &fetched {
            Ok(new) => State::Known(new.clone()),
            Err(failure) => State::Failed(Instant::now(), failure.clone()),
        };
        fetched.map(|new| (new, true))
    }

    /// Drops the cached value if it `is_stale`. Does nothing while a fetch is in progress.
    pub fn forget(&self, is_stale: impl Fn(&Arc<T>) -> bool) {
        if let Ok(mut state) = self.0.try_lock()
            && matches!(&*state, State::Known(known) if is_stale(known))
        {
            *state = State::Unknown;
        }
    }
}
