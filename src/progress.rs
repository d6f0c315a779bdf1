//! A progress bar, drawn only on a terminal and only for work that takes a while.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use signal_hook::consts::{SIGINT, SIGTERM};

use crate::error::{Error, Result};

/// A wrapper such as `uv run` passes on a Ctrl-C that the terminal has sent already, and people press
/// it twice.
const REPEATED_WITHIN_MS: u64 = 3000;

pub(crate) struct Bar {
    label: &'static str,
    started: Instant,
    drawn: Option<ProgressBar>,
    is_stopping: Arc<AtomicBool>,
}

impl Bar {
    pub fn new(label: &'static str) -> Self {
        Self { label, started: Instant::now(), drawn: None, is_stopping: Arc::default() }
    }

    /// Makes SIGINT and SIGTERM fail [`Bar::update`] instead of ending the process, for work that
    /// must clean up. One that comes well after the first does end it, since a server may be silent.
    pub fn catching_signals(self) -> Self {
        for signal in [SIGINT, SIGTERM] {
            let (is_stopping, started) = (self.is_stopping.clone(), self.started);
            let first = AtomicU64::new(u64::MAX);
            let handler = move || {
                is_stopping.store(true, Relaxed);
                let now = started.elapsed().as_millis() as u64;
                if now.saturating_sub(first.fetch_min(now, Relaxed)) > REPEATED_WITHIN_MS {
                    signal_hook::low_level::exit(128 + signal);
                }
            };
            // SAFETY: the handler only reads the clock, uses atomics and calls `_exit`.
            let _ = unsafe { signal_hook::low_level::register(signal, handler) };
        }
        self
    }

    pub fn update(&mut self, done: u64, total: u64) -> Result<()> {
        if self.started.elapsed() > Duration::from_millis(200) {
            let bar = self.drawn.get_or_insert_with(|| {
                let template =
                    "{prefix} {wide_bar} {decimal_bytes}/{decimal_total_bytes}, {eta} left";
                let style =
                    ProgressStyle::with_template(template).unwrap_or(ProgressStyle::default_bar());
                ProgressBar::new(total)
                    .with_style(style)
                    .with_prefix(self.label)
                    .with_finish(ProgressFinish::AndClear)
            });
            bar.set_length(total);
            bar.set_position(done);
        }
        if self.is_stopping.load(Relaxed) { Err(Error::interrupted()) } else { Ok(()) }
    }
}
