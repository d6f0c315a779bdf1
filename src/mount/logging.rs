//! A daemon's log: the reasons that an errno cannot carry.

use std::fs::{File, OpenOptions};
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use log::{Level, LevelFilter, Log, Metadata, Record};
use parking_lot::Mutex;

use crate::error::{Context, Result};

/// At this size a log becomes `NAME.old`, so that a failing loop cannot fill the disk.
const MAX_BYTES: u64 = 4 << 20;

/// Sends this process's log to `path`, or with none to stderr.
pub(super) fn start(path: Option<&Path>) -> Result<()> {
    let file = match path {
        Some(path) => Some((open(path).context("open the log", path)?, path.to_owned())),
        None => None,
    };
    if log::set_boxed_logger(Box::new(Logger(Mutex::new(file)))).is_ok() {
        log::set_max_level(LevelFilter::Info);
    }
    Ok(())
}

fn open(path: &Path) -> std::io::Result<File> {
    OpenOptions::new().create(true).append(true).mode(0o600).open(path)
}

struct Logger(Mutex<Option<(File, PathBuf)>>);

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
        let line = format!("{time} {} {}\n", record.level(), record.args());
        // A log that cannot be written must not fail the request that it is about.
        let _ = match &mut *self.0.lock() {
            None => std::io::stderr().write_all(line.as_bytes()),
            Some((file, path)) => {
                if file.metadata().is_ok_and(|status| status.len() > MAX_BYTES)
                    && std::fs::rename(&*path, path.with_added_extension("old")).is_ok()
                    && let Ok(fresh) = open(path)
                {
                    *file = fresh;
                }
                file.write_all(line.as_bytes())
            }
        };
    }

    fn flush(&self) {}
}
