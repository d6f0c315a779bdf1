//! Getting staged data, and the journal that refers to it, onto the disk in that order.

use std::fs::File;

use super::Staging;
use super::directory::Directory;
use super::recorder::Recorder;
use crate::error::{Context, Error, Result};

/// A file whose data is about to be synced.
struct PendingSync {
    number: u64,
    data: u64,
    /// When it was last written. A later write is not covered by this sync.
    written: u64,
}

impl Staging {
    /// Syncs one file's data, and then the journal.
    pub fn sync_file(&self, number: u64) -> Result<()> {
        self.sync_files(|_| vec![number])?;
        self.directory.lock().entry(number)?.check_writes()
    }

    /// Syncs the data of every closed file, and then the journal.
    pub fn sync(&self) -> Result<()> {
        self.sync_files(|directory| Vec::from_iter(&directory.unsynced - &directory.writing))
    }

    fn sync_files(&self, choose: impl FnOnce(&Directory) -> Vec<u64>) -> Result<()> {
        let _syncing = self.syncing.lock();
        let directory = self.directory.lock();
        let waiting = choose(&directory).into_iter().filter_map(|number| {
            let file = &directory.entries.get(&number)?.file;
            let data = file.data.filter(|_| file.unsynced)?;
            Some(PendingSync { number, data, written: file.history.written })
        });
        let mut waiting: Vec<_> = waiting.collect();
        drop(directory);

        let mut result = Ok(());
        waiting.retain(|each| {
            let Err(error) = self.sync_data(each) else { return true };
            // A file that was removed meanwhile needs no sync.
            if self.status(each.number).is_ok() {
                result = Err(error);
            }
            false
        });
        if !waiting.is_empty() {
            self.disk().sync_folder(&self.spool.data_folder())?;
        }
        let mut recorder = self.recorder();
        for PendingSync { number, written, .. } in waiting {
            if self.status(number).is_ok() {
                recorder.update(number, |file| file.unsynced &= file.history.written != written)?;
            }
        }
        recorder.sync()?;
        self.remove_orphans(recorder);
        result
    }

    fn sync_data(&self, waiting: &PendingSync) -> Result<()> {
        let path = self.spool.data(waiting.data);
        let file = File::open(&path).context("open", &path)?;
        let synced = self.disk().sync_data(&file).context("sync", &path);
        synced.inspect_err(|error| self.note_lost_writes(waiting.number, error))
    }

    /// Marks a file as failed after a sync error. The kernel reports a failed write-back only once,
    /// and may have dropped the pages.
    fn note_lost_writes(&self, number: u64, error: &Error) {
        let mut recorder = self.recorder();
        let mut directory = self.directory.lock();
        directory.generation += 1;
        if let Ok(entry) = directory.entry(number) {
            entry.fail(error);
        }
        drop(directory);
        // Should this fail too, the journal still has the file as open or as not synced.
        let _ = recorder.update(number, |file| file.unsynced = false);
    }

    /// Deletes the unused data files that no preview holds, after syncing the journal so that it no
    /// longer refers to them. The next commit or resume removes any that are left.
    pub(super) fn remove_orphans(&self, mut recorder: Recorder<'_>) {
        let mut directory = self.directory.lock();
        let all = std::mem::take(&mut directory.orphans).into_iter();
        let (held, orphans): (Vec<_>, Vec<_>) = all.partition(|&data| directory.holds.cover(data));
        directory.orphans = held;
        drop(directory);
        if !orphans.is_empty() && recorder.sync().is_ok() {
            drop(recorder);
            for data in orphans {
                let _ = self.disk().remove(&self.spool.data(data));
            }
        }
    }
}
