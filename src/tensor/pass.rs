//! Values that take a pass over a whole tensor, such as its statistics or the norms of its columns.
//!
//! One is computed once, and kept for as long as its tensor lives. Any read that needs it computes
//! it. Long jobs call `prepare` first, so that they can be interrupted.

use std::sync::{Arc, Mutex, TryLockError};
use std::time::Duration;

use once_cell::race::OnceBox;

use super::content::{Content, ContentRef, Extent, PendingPass, Progress, Visitor};
use crate::error::Result;
use crate::storage::per_process::PerProcess;

type Compute<T> = Box<dyn Fn(Progress<'_>) -> Result<T> + Send + Sync>;

pub(crate) struct Pass<T> {
    /// What the pass reads.
    source: ContentRef,
    compute: Compute<T>,
    value: OnceBox<T>,
    /// Held by the thread that is computing the value.
    computing: PerProcess<Mutex<()>>,
}

impl<T: Send + Sync + 'static> Pass<T> {
    /// `compute` has to prepare any passes that `source` needs.
    pub fn new(
        source: ContentRef,
        compute: impl Fn(Progress<'_>) -> Result<T> + Send + Sync + 'static,
    ) -> Arc<Self> {
        Arc::new(Self {
            source,
            compute: Box::new(compute),
            value: OnceBox::new(),
            computing: PerProcess::new(),
        })
    }

    pub fn is_done(&self) -> bool {
        self.value.get().is_some()
    }

    /// Gives it a value that another pass has found on the way.
    pub fn set(&self, value: T) {
        // A value that is there already is the same.
        let _ = self.value.set(Box::new(value));
    }

    pub fn get(&self) -> Result<&T> {
        self.get_with(&mut |_, _| Ok(()))
    }

    fn get_with(&self, progress: Progress<'_>) -> Result<&T> {
        loop {
            if let Some(value) = self.value.get() {
                return Ok(value);
            }
            // Poll the lock, since a thread that blocked on it could not be interrupted.
            let turn = self.computing.get().try_lock();
            if !matches!(turn, Err(TryLockError::WouldBlock)) {
                return self.value.get_or_try_init(|| (self.compute)(progress).map(Box::new));
            }
            progress(0, self.source.len())?;
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    /// The source as an input that also declares this pass, for a computation that needs both.
    pub fn as_input(self: &Arc<Self>) -> ContentRef {
        self.clone()
    }
}

impl<T: Send + Sync + 'static> PendingPass for Pass<T> {
    fn run(&self, progress: Progress<'_>) -> Result<()> {
        self.get_with(progress).map(drop)
    }
}

impl<T: Send + Sync + 'static> Content for Pass<T> {
    fn len(&self) -> u64 {
        self.source.len()
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        self.source.read_at(offset, buffer)
    }

    fn cost(&self, offset: u64, length: u64) -> u64 {
        self.source.cost(offset, length)
    }

    fn visit_inputs(&self, offset: u64, length: u64, visitor: &mut dyn Visitor) {
        if visitor.wants_passes() {
            if !self.is_done() {
                visitor.visit_pass(self);
            }
        } else if visitor.wants_each_read() {
            self.source.visit_inputs(offset, length, visitor);
        } else {
            self.source.visit_inputs(0, self.source.len(), visitor);
        }
    }
}

impl dyn Content + '_ {
    /// Runs the passes that reading a range needs, with progress reports and cancellation.
    pub fn prepare(&self, offset: u64, length: u64, progress: Progress<'_>) -> Result<()> {
        let mut runner = Runner { progress, result: Ok(()) };
        self.visit_inputs(offset, length, &mut runner);
        runner.result
    }
}

struct Runner<'a> {
    progress: Progress<'a>,
    result: Result<()>,
}

impl Visitor for Runner<'_> {
    fn visit(&mut self, _: Extent) {}

    fn wants_passes(&self) -> bool {
        true
    }

    fn visit_pass(&mut self, pass: &dyn PendingPass) {
        if self.result.is_ok() {
            self.result = pass.run(self.progress);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

    use super::*;
    use crate::error::Error;
    use crate::tensor::content;

    #[test]
    fn a_pass_is_found_under_any_wrapper_and_can_be_stopped_and_is_made_once() {
        static MADE: AtomicU32 = AtomicU32::new(0);
        let pass = Pass::new(content::bytes([0; 8]), |progress| {
            progress(0, 8).map(|()| MADE.fetch_add(1, Relaxed))
        });
        let file =
            content::concat([content::bytes([0; 4]), content::range(&pass.as_input(), 2, 4)]);
        file.prepare(0, 4, &mut |_, _| Err(Error::interrupted())).unwrap();
        file.prepare(0, 8, &mut |_, _| Err(Error::interrupted())).unwrap_err();
        assert!(!pass.is_done());
        file.prepare(0, 8, &mut |_, _| Ok(())).unwrap();
        assert!(pass.is_done() && *pass.get().unwrap() == 0 && MADE.load(Relaxed) == 1);
    }
}
