//! Getting staged data, and the journal that refers to it, onto the disk in that order.

use std::fs::File;

use super::Staging;
use super::directory::Entry;
use super::disk::sync_folder;
use super::file::Doubt;
use crate::error::{Context, Result};

impl Staging {
    /// Makes one file durable, and the names of all.
    pub fn sync_file(&self, number: u64) -> Result<()> {
        self.sync_files(&[number])?;
        self.state.lock().directory.entry(number)?.check_writes()
    }

    /// Makes every closed file durable, and the names of all.
    pub fn sync(&self) -> Result<()> {
        let state = self.state.lock();
        let closed = Vec::from_iter(&state.directory.unsynced - &state.directory.writing);
        let is_needed = state.journal.unsynced || !closed.is_empty();
        drop(state);
        if is_needed { self.sync_files(&closed) } else { Ok(()) }
    }

    fn sync_files(&self, numbers: &[u64]) -> Result<()> {
        let mut synced = Vec::new();
        for &number in numbers {
            let mut state = self.state.lock();
            state.directory.unsynced.remove(&number);
            let Ok(Entry { file, .. }) = state.directory.entry(number) else { continue };
            let (Some(data), written) = (file.data, file.history.written) else { continue };
            let path = self.spool.data(data);
            let handle = File::open(&path);
            drop(state);
            synced.push((
                number,
                written,
                handle.and_then(|h| h.sync_data()).context("sync", &path),
            ));
        }
        let mut result =
            if synced.is_empty() { Ok(()) } else { sync_folder(&self.spool.data_folder()) };
        let is_listed = result.is_ok();
        let mut state = self.state.lock();
        for (number, written, outcome) in synced {
            let Ok(entry) = state.directory.entry(number) else { continue };
            // The kernel reports a failed write-back once, and may have dropped the pages.
            if let Err(error) = &outcome {
                entry.fail(error);
            }
            let recorded = state.update(number, |file| {
                if outcome.is_ok() {
                    file.unsynced &= !is_listed || file.history.written != written;
                } else {
                    (file.unsynced, file.history.doubt) = (false, Some(Doubt::WriteFailed));
                }
            });
            result = result.and(outcome).and(recorded);
        }
        let sync_journal = state.journal.sync();
        drop(state);
        result.and(sync_journal().inspect_err(|_| self.state.lock().journal.unsynced = true))
    }
}
