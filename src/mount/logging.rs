//! A daemon's log: the reasons that an errno cannot carry.

use std::fs::{File, OpenOptions};
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant, SystemTime};

use log::{Level, LevelFilter, Log, Metadata, Record};
use parking_lot::Mutex;

use crate::control;
use crate::error::{Context, Result};

/// At this size a log becomes `NAME.old`, so that a failing loop cannot fill the disk.
const MAX_BYTES: u64 = 4 << 20;
/// How long a line may hold up what it is about. The log can be on a disk that has stalled.
const PATIENCE: Duration = Duration::from_millis(250);

/// Sends this process's log to `path`, or with none to stderr.
pub(super) fn start(path: Option<&Path>) -> Result<()> {
    let file = match path {
        Some(path) => Some((open(path).context("open the log", path)?, path.to_owned())),
        None => None,
    };
    let logger = Logger { file: Arc::new(Mutex::new(file)), is_late: AtomicBool::new(false) };
    if log::set_boxed_logger(Box::new(logger)).is_ok() {
        log::set_max_level(LevelFilter::Info);
    }
    Ok(())
}

fn open(path: &Path) -> std::io::Result<File> {
    OpenOptions::new().create(true).append(true).mode(0o600).open(path)
}

fn append(file: &mut Option<(File, PathBuf)>, line: &str) -> std::io::Result<()> {
    let Some((file, path)) = file else { return std::io::stderr().write_all(line.as_bytes()) };
    if file.metadata().is_ok_and(|status| status.len() > MAX_BYTES)
        && std::fs::rename(&*path, path.with_added_extension("old")).is_ok()
        && let Ok(fresh) = open(path)
    {
        *file = fresh;
    }
    file.write_all(line.as_bytes())
}

struct Logger {
    file: Arc<Mutex<Option<(File, PathBuf)>>>,
    /// Whether the last line was given up on. Until it is written, later ones are dropped.
    is_late: AtomicBool,
}

impl Log for Logger {
    // fuser warns of every optional request that we leave to the kernel.
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.target().starts_with("safetfs") || metadata.level() == Level::Error
    }

    fn log(&self, record: &Record<'_>) {
        if !self.enabled(record.metadata()) || (self.is_late.load(Relaxed) && self.file.is_locked())
        {
            return;
        }
        let time = humantime::format_rfc3339_seconds(SystemTime::now());
        let line = format!("{time} {} {}\n", record.level(), record.args());
        // A log that cannot be written must not fail the request that it is about.
        let file = self.file.clone();
        let write = move || drop(append(&mut file.lock(), &line));
        self.is_late.store(control::by(Instant::now() + PATIENCE, write).is_none(), Relaxed);
    }

    fn flush(&self) {}
}
