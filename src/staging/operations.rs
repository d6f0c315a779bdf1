//! Directory operations on a staging: lookup, listing, reading, creating, renaming and removing.

use std::sync::Arc;
use std::time::SystemTime;

use super::Staging;
use super::companion_index::is_companion;
use super::directory::DirectoryEntry;
use crate::error::{Error, Result};
use crate::output::spool::record::{Record, StagedFile, from_time, to_time};
use crate::tensor::content::ContentRef;

pub(crate) struct Status {
    /// The file's name, or `None` once it has been removed.
    pub name: Option<Arc<str>>,
    pub is_folder: bool,
    pub size: u64,
    /// The permission bits, or `None` if they were never set.
    pub mode: Option<u16>,
    pub modified: SystemTime,
}

impl Staging {
    pub fn created(&self) -> SystemTime {
        from_time(self.directory.lock().created)
    }

    pub fn find(&self, name: &str) -> Option<u64> {
        self.directory.lock().find(name).ok()
    }

    /// The next entry for a listing: the first file in the folder `prefix` whose number is at least
    /// `number`.
    pub fn next_from(&self, prefix: &str, number: u64) -> Option<(Arc<str>, u64)> {
        let directory = self.directory.lock();
        if is_companion(prefix) {
            let number = directory.companions.next_from(prefix, number)?;
            return Some((directory.entries[&number].name.clone()?, number));
        }
        directory.entries.range(number..).find_map(|(&number, entry)| {
            Some((entry.name.clone().filter(|name| !is_companion(name))?, number))
        })
    }

    pub fn status(&self, number: u64) -> Result<Status> {
        let mut directory = self.directory.lock();
        let DirectoryEntry { name, file, .. } = directory.entry(number)?;
        let name = name.clone();
        let is_folder = file.is_folder();
        let modified = from_time(file.mtime);
        Ok(Status { name, is_folder, size: file.size, mode: file.mode, modified })
    }

    pub fn content(&self, number: u64) -> Result<ContentRef> {
        let mut directory = self.directory.lock();
        directory.pin_base(number)?;
        directory.content(&directory.entries[&number], &self.spool)
    }

    /// Runs `read` on a file's bytes, and again if it failed because a truncation or a commit took
    /// their data away meanwhile.
    pub fn read<T>(&self, number: u64, read: impl Fn(&ContentRef) -> Result<T>) -> Result<T> {
        let state = || {
            let mut directory = self.directory.lock();
            directory.entry(number).map(|entry| (entry.file.data, entry.file.history.written))
        };
        loop {
            let before = state()?;
            let result = read(&self.content(number)?);
            if result.is_ok() || state()? == before {
                return result;
            }
        }
    }

    /// Makes an empty file.
    pub fn create(&self, name: &str, mode: u16) -> Result<u64> {
        let _commit_lock = self.commit_lock.read();
        let mut recorder = self.begin_change()?;
        if self.find(name).is_some() {
            return Err(Error::errno(libc::EEXIST));
        }
        let mtime = to_time(SystemTime::now());
        let mut file = StagedFile { mode: Some(mode | 0o600), mtime, ..StagedFile::default() };
        file.history.written = self.directory.lock().tick();
        recorder.record(Record::Put { name: name.into(), file: file.into() })?;
        self.directory.lock().find(name)
    }

    pub fn rename(&self, from: &str, to: &str, may_replace: bool) -> Result<()> {
        let (_commit_lock, number) = (self.commit_lock.read(), self.directory.lock().find(from)?);
        // `EXDEV` makes `mv` fall back to copying, as between two file systems.
        if is_companion(from) != is_companion(to) || self.status(number)?.is_folder {
            return Err(Error::errno(libc::EXDEV));
        }
        self.copy_companion(number)?;
        let mut recorder = self.begin_change()?;
        self.directory.lock().find(from)?;
        if !may_replace && self.find(to).is_some() {
            return Err(Error::errno(libc::EEXIST));
        }
        if from != to {
            recorder.record(Record::Rename { from: from.into(), to: to.into() })?;
            self.remove_orphans(recorder);
        }
        Ok(())
    }

    pub fn remove(&self, name: &str) -> Result<()> {
        let _commit_lock = self.commit_lock.read();
        let mut recorder = self.begin_change()?;
        self.directory.lock().find(name)?;
        if is_companion(name) && self.next_from(&format!("{name}/"), 0).is_some() {
            return Err(Error::errno(libc::ENOTEMPTY));
        }
        recorder.record(Record::Remove { name: name.into() })?;
        self.remove_orphans(recorder);
        Ok(())
    }
}
