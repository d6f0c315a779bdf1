//! A daemon's log: the reasons that an errno cannot carry.

use std::fs::{File, OpenOptions};
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::time::{Duration, SystemTime};

use log::{Level, LevelFilter, Log, Metadata, Record};

use super::signals;
use crate::error::{Context, Result};

/// At this size a log becomes `NAME.old`, so that a failing loop cannot fill the disk.
const MAX_BYTES: u64 = 4 << 20;
/// How long a logging call waits for its line to be written. The log's disk may have stalled.
const TIMEOUT: Duration = Duration::from_millis(250);
/// How many lines can queue behind a stalled disk. Further ones are dropped.
const MAX_QUEUED: usize = 256;

/// Sends this process's log to `path`, or with none to stderr.
pub(super) fn start(path: Option<&Path>) -> Result<()> {
    let mut file = match path {
        Some(path) => Some((open(path).context("open the log", path)?, path.to_owned())),
        None => None,
    };
    let (lines, queue) = mpsc::sync_channel(MAX_QUEUED);
    let is_late = Arc::new(AtomicBool::new(false));
    let logger = Logger { lines, is_late: is_late.clone() };
    let write_all = move || {
        // This thread can block on the log's disk, where it could not handle a signal.
        signals::block();
        for Line { text, written } in queue {
            // A log that cannot be written must not fail the request that it is about.
            let _ = append(&mut file, &text);
            is_late.store(false, Relaxed);
            let _ = written.send(());
        }
    };
    std::thread::spawn(write_all);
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

struct Line {
    text: String,
    written: mpsc::Sender<()>,
}

/// Hands lines to the thread that writes them.
struct Logger {
    lines: mpsc::SyncSender<Line>,
    /// Whether the wait for the last line timed out. Until one is written, later ones are not
    /// awaited.
    is_late: Arc<AtomicBool>,
}

impl Log for Logger {
    // fuser warns of every optional request that we leave to the kernel.
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.target().starts_with("safetfs") || metadata.level() == Level::Error
    }

    fn log(&self, record: &Record<'_>) {
        if !self.enabled(record.metadata()) {
            return;
        }
        let time = humantime::format_rfc3339_seconds(SystemTime::now());
        let text = format!("{time} {} {}\n", record.level(), record.args());
        let (written, done) = mpsc::channel();
        if self.lines.try_send(Line { text, written }).is_ok()
            && !self.is_late.load(Relaxed)
            && done.recv_timeout(TIMEOUT).is_err()
        {
            self.is_late.store(true, Relaxed);
        }
    }

    fn flush(&self) {}
}
