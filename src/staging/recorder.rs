//! The one way to change the staged files: in the journal first, and then in memory.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::MutexGuard;

use super::Staging;
use super::companion_index::is_companion;
use crate::error::{Context, Error, Result};
use crate::output::spool::journal::Journal;
use crate::output::spool::record::{Record, StagedFile};
use crate::output::spool::recovery;
use crate::storage::folder_of;

/// The exclusive right to change staged files, so what its holder has checked stays true.
pub(super) struct Recorder<'a> {
    staging: &'a Staging,
    pub journal: MutexGuard<'a, Journal>,
}

impl Staging {
    /// Locks the journal even if the staging has ended, for work such as the last sync.
    pub(super) fn recorder(&self) -> Recorder<'_> {
        Recorder { staging: self, journal: self.journal.lock() }
    }

    /// Locks the journal for a change, or fails if the staging has ended. The kernel can still send
    /// changes after a signal, and none may be acknowledged and then lost.
    pub(super) fn begin_change(&self) -> Result<Recorder<'_>> {
        let recorder = self.recorder();
        if self.has_ended.load(Relaxed) { Err(Error::errno(libc::ENOTCONN)) } else { Ok(recorder) }
    }
}

impl Recorder<'_> {
    pub fn end_staging(&self) {
        self.staging.has_ended.store(true, Relaxed);
    }

    pub fn record(&mut self, record: Record) -> Result<()> {
        if self.staging.is_folder_in_place() {
            // The journal of an unfinished commit can still be dropped, so it takes no changes.
            self.promote_journal()?;
            let mut companions = record.names().into_iter().filter(|name| is_companion(name));
            companions.try_for_each(|name| self.record_original(name))?;
        }
        self.journal.append(&record)?;
        self.staging.directory.lock().apply(record)
    }

    /// Journals a companion's original size and mtime, so that a later mount can detect outside
    /// changes.
    fn record_original(&mut self, name: &Arc<str>) -> Result<()> {
        let directory = self.staging.directory.lock();
        if directory.companions.seen.contains_key(name) {
            return Ok(());
        }
        let file = directory.companions.look_at(name);
        drop(directory);
        self.record(Record::Seen { name: name.clone(), file })
    }

    /// Applies `change` to a file, and journals its new state with any unrecorded writes.
    pub fn update(&mut self, number: u64, change: impl FnOnce(&mut StagedFile)) -> Result<()> {
        let mut directory = self.staging.directory.lock();
        let entry = directory.entry(number)?;
        let Some(name) = entry.name.clone() else {
            change(&mut entry.file);
            return Ok(());
        };
        let mut file = StagedFile { edits: entry.unrecorded.clone().into(), ..entry.file.clone() };
        drop(directory);
        change(&mut file);
        self.record(Record::Put { name, file: file.into() })
    }

    /// Makes every record so far durable.
    pub fn sync(&mut self) -> Result<()> {
        self.promote_journal()?;
        self.journal.sync()
    }

    /// Makes a commit's `journal.next` the current journal, after making the new OUT durable.
    pub fn promote_journal(&mut self) -> Result<()> {
        let Staging { spool, target, .. } = self.staging;
        let current = spool.journal();
        let next = spool.next_journal();
        if self.journal.path == next {
            match &self.journal.head.replacement {
                Some(replacement) => replacement
                    .finish(&recovery::site(spool, target))
                    .map_err(|error| recovery::unfinished(error, target))?,
                None => target.disk.sync_folder(folder_of(&target.path))?,
            }
            target.disk.rename(&next, &current).context("rename", &next)?;
            self.journal.path = current;
        }
        Ok(())
    }

    /// Syncs the journal if its copy on disk may still list this file's edits as safe. Call it
    /// before changing the data file, or after a power cut the journal could describe bytes that
    /// are gone.
    pub fn prepare_to_overwrite(&mut self, number: u64) -> Result<()> {
        if self.staging.directory.lock().entry(number)?.disk_may_vouch {
            self.sync()?;
            let mut directory = self.staging.directory.lock();
            let entry = directory.entry(number)?;
            entry.disk_may_vouch = entry.file.has_safe_edits();
        }
        Ok(())
    }
}
