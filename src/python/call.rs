//! Calling into Rust: without the GIL, interruptibly, and with errors as Python's.

use std::cell::Cell;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::mpsc;
use std::time::{Duration, Instant};

use pyo3::exceptions::{PyKeyboardInterrupt, PyMemoryError, PyOSError};
use pyo3::prelude::*;
use pyo3::types::PyBytes;
use serde::de::DeserializeOwned;

use crate::error::{Error, Kind, Result, catching_panics};
use crate::format::dtype::Dtype;
use crate::format::layout;
use crate::load::fill;
use crate::progress::Bar;
use crate::storage::traffic;
use crate::tensor::checked::{Slices, verify};
use crate::tensor::content::{ContentRef, Progress};

/// How long a remote transfer runs before a progress bar appears. Otherwise the library is silent.
const BEFORE_A_BAR: Duration = Duration::from_secs(1);

pyo3::import_exception!(safetfs._errors, SafetensorError);
pyo3::import_exception!(safetfs._errors, SliceError);

/// Looks up the classes of our errors. PyO3 would do so at their first use, under a lock that a
/// `fork` could inherit.
pub(super) fn import_errors(py: Python<'_>) {
    py.get_type::<SafetensorError>();
    py.get_type::<SliceError>();
}

/// Whether this process may draw a bar: only the first to do so may. Its child could have been
/// forked in the middle of drawing, with the lock on stderr held.
fn may_draw() -> bool {
    static DRAWER: AtomicU32 = AtomicU32::new(0);
    let process = std::process::id();
    DRAWER.compare_exchange(0, process, Relaxed, Relaxed).err().is_none_or(|first| first == process)
}

thread_local! {
    /// What a user's function last raised on this thread, after the message that stands for it.
    static RAISED: Cell<Option<(String, PyErr)>> = const { Cell::new(None) };
}

/// An error that becomes the same exception again when it gets back to Python.
pub(super) fn raised(py: Python<'_>, exception: PyErr, note: &str) -> Error {
    let message = format!("{exception}, {note}");
    let _ = exception.add_note(py, note);
    RAISED.set(Some((message.clone(), exception)));
    Error::invalid(message)
}

impl From<Error> for PyErr {
    fn from(error: Error) -> Self {
        if let Some((_, exception)) = RAISED.take().filter(|(it, _)| error.report().contains(it)) {
            return exception;
        }
        match error.kind {
            // Python picks the subclass, such as FileNotFoundError, from the number.
            Kind::Os(code) => PyOSError::new_err((code, error.report())),
            Kind::OutOfMemory => PyMemoryError::new_err(error.report()),
            Kind::Interrupted => PyKeyboardInterrupt::new_err(()),
            Kind::BadSlice => SliceError::new_err(error.report()),
            Kind::Invalid | Kind::NotFound | Kind::Usage => {
                SafetensorError::new_err(error.report())
            }
        }
    }
}

pub(super) fn from_json<T: DeserializeOwned>(json: &str) -> Result<T> {
    // Parse through a `Value`, so that an error has no line and column.
    let parsed = serde_json::from_str(json).and_then(serde_json::from_value);
    parsed.map_err(|cause| Error::usage(cause.to_string()))
}

pub(super) fn dtype(spelling: &str) -> Result<Dtype> {
    match Dtype::from_spelling(spelling).map_err(|error| error.about("a tensor"))? {
        block if block.is_block() => Err(layout::holds_no_blocks(block)),
        plain => Ok(plain),
    }
}

/// Reads all of `content` into a new `bytes`, and verifies its checksums.
pub(super) fn bytes_of<'py>(
    py: Python<'py>,
    content: &ContentRef,
) -> PyResult<Bound<'py, PyBytes>> {
    PyBytes::new_with(py, content.len() as usize, |bytes| {
        let job = [(content, bytes.as_mut_ptr() as usize)];
        // SAFETY: the object has the content's length, and Python has not been given it yet.
        interruptibly(py, |progress| unsafe { fill::read(&job, progress) })?;
        interruptibly(py, |progress| verify([content], Slices::Verified, progress))
    })
}

/// Runs work that waits for a network, on a thread of its own. If a signal handler raises, that
/// thread is left to end by itself.
pub(super) fn abandonably<T: Send + 'static>(
    py: Python<'_>,
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> PyResult<T> {
    let (sender, results) = mpsc::channel();
    std::thread::Builder::new().spawn(move || sender.send(catching_panics(work)))?;
    interruptibly(py, move |progress| {
        loop {
            match results.recv_timeout(Duration::from_millis(50)) {
                Ok(result) => return result,
                Err(_) => progress(0, 0)?,
            }
        }
    })
}

/// Runs long work. Its progress reports let Python's signal handlers run, and what they raise
/// stops it.
pub(super) fn interruptibly<T: Send>(
    py: Python<'_>,
    work: impl FnOnce(Progress<'_>) -> Result<T> + Send,
) -> PyResult<T> {
    let mut raised = None;
    let result = py.detach(|| {
        let started = Instant::now();
        let (fetched, uploads) = (traffic::fetched(), traffic::uploads());
        let mut bar = None;
        let mut checked = started;
        work(&mut |done, total| {
            let is_upload = traffic::uploads() > uploads;
            if total > 0
                && started.elapsed() > BEFORE_A_BAR
                && (is_upload || traffic::fetched() > fetched)
                && may_draw()
            {
                let label = if is_upload { "uploading" } else { "fetching" };
                bar.get_or_insert_with(|| Bar::new(label)).update(done, total)?;
            }
            // Taking the GIL can mean a wait behind a busy thread, so not too often.
            if checked.elapsed() > Duration::from_millis(50) {
                #[expect(clippy::redundant_closure_for_method_calls, reason = "lifetimes need it")]
                let signalled = Python::attach(|py| py.check_signals());
                (raised, checked) = (signalled.err(), Instant::now());
            }
            if raised.is_some() { Err(Error::interrupted()) } else { Ok(()) }
        })
    });
    raised.map_or_else(|| Ok(result?), Err)
}
