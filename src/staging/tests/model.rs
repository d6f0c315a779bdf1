//! A reference model of a staging, with no journal and no disk.

use std::collections::BTreeMap;

use super::{Tensors, read};
use crate::staging::Staging;

/// The bytes of each staged file; `None` for one that is in doubt.
pub(super) type FileBytes = BTreeMap<String, Option<Vec<u8>>>;

pub(super) fn look_at(staging: &Staging) -> FileBytes {
    let directory = staging.directory.lock();
    let files = directory.files().map(|(name, entry)| (name.to_string(), entry.file.history.doubt));
    let files: Vec<_> = files.collect();
    drop(directory);
    let look = |(name, doubt): (String, Option<_>)| {
        // Even a file in doubt must be readable, for its owner to judge it.
        let bytes = read(staging, staging.find(&name).unwrap());
        (name, doubt.is_none().then_some(bytes))
    };
    files.into_iter().map(look).collect()
}

#[derive(Clone, Debug)]
pub(super) enum Operation {
    Create(String),
    Open(String),
    Write {
        number: u64,
        offset: usize,
        bytes: Vec<u8>,
    },
    Flush(u64),
    Release(u64),
    Truncate(String, usize),
    Extend(String, usize),
    /// `touch`, with the file's current bytes, which the user thereby accepts.
    Touch(String, Vec<u8>),
    Rename(String, String),
    Remove(String),
    SyncFile(String),
    Sync,
    Commit,
}

#[derive(Clone, Default)]
pub(super) struct ModelFile {
    pub number: u64,
    bytes: Vec<u8>,
    writers: u32,
    /// Whether the file must be reported as a problem.
    is_damaged: bool,
    /// Whether it may be reported as a problem, because a sync failed.
    is_suspect: bool,
    is_synced: bool,
}

impl ModelFile {
    fn allows(&self, found: Option<&Vec<u8>>, is_cache_lost: bool) -> bool {
        let is_whole = self.writers == 0 && !self.is_damaged;
        match found {
            Some(bytes) => is_whole && *bytes == self.bytes,
            None => !is_whole || self.is_suspect || (is_cache_lost && !self.is_synced),
        }
    }

    fn resize(&mut self, size: usize) {
        self.bytes.resize(size, 0);
        if size == 0 {
            (self.is_damaged, self.is_suspect) = (false, false);
        }
    }
}

#[derive(Clone)]
pub(super) struct Model(pub BTreeMap<String, ModelFile>);

impl Model {
    /// Builds the model from a staging that has just been resumed and checked.
    pub fn of(staging: &Staging, is_synced: bool) -> Self {
        let file = |(name, bytes): (String, Option<Vec<u8>>)| {
            let number = staging.find(&name).unwrap();
            let is_damaged = bytes.is_none();
            let bytes = bytes.unwrap_or_default();
            (name, ModelFile { number, bytes, is_damaged, is_synced, ..ModelFile::default() })
        };
        Self(look_at(staging).into_iter().map(file).collect())
    }

    pub fn allows(&self, found: &FileBytes, is_cache_lost: bool) -> bool {
        let mut pairs = self.0.values().zip(found.values());
        self.0.keys().eq(found.keys())
            && pairs.all(|(file, found)| file.allows(found.as_ref(), is_cache_lost))
    }

    /// What a commit would write.
    pub fn tensors(&self) -> Tensors {
        let tensors = self.0.iter().filter(|(name, _)| !name.contains('.'));
        tensors.map(|(name, file)| (name.clone(), file.bytes.clone())).collect()
    }

    fn named(&mut self, name: &str) -> &mut ModelFile {
        self.0.get_mut(name).unwrap()
    }

    /// Changes the file `number`, unless it was removed while open.
    fn change(&mut self, number: u64, change: impl FnOnce(&mut ModelFile)) {
        self.0.values_mut().find(|file| file.number == number).map(change);
    }

    pub fn after_success(mut self, operation: &Operation) -> Self {
        match operation {
            Operation::Create(name) => {
                let file = ModelFile { number: u64::MAX, is_synced: true, ..ModelFile::default() };
                self.0.insert(name.clone(), file);
            }
            Operation::Open(name) => self.named(name).writers += 1,
            Operation::Write { number, offset, bytes } => self.change(*number, |file| {
                file.bytes.resize(file.bytes.len().max(offset + bytes.len()), 0);
                file.bytes[*offset..][..bytes.len()].copy_from_slice(bytes);
                file.is_synced = false;
            }),
            Operation::Flush(_) => {}
            Operation::Release(number) => self.change(*number, |file| file.writers -= 1),
            Operation::Truncate(name, size) => self.named(name).resize(*size),
            Operation::Extend(name, size) => {
                let file = self.named(name);
                file.bytes.resize(file.bytes.len().max(*size), 0);
            }
            Operation::Touch(name, bytes) => {
                let file = self.named(name);
                (file.bytes, file.is_damaged, file.is_synced) = (bytes.clone(), false, false);
            }
            Operation::Rename(from, to) => {
                let file = self.0.remove(from).unwrap();
                self.0.insert(to.clone(), file);
            }
            Operation::Remove(name) => drop(self.0.remove(name)),
            Operation::SyncFile(name) => self.named(name).is_synced = true,
            Operation::Sync | Operation::Commit => {
                self.0.values_mut().for_each(|file| file.is_synced |= file.writers == 0);
            }
        }
        self
    }

    pub fn after_failure(mut self, operation: &Operation, has_failed_sync: bool) -> Self {
        match operation {
            Operation::Write { number, .. } => self.change(*number, |file| file.is_damaged = true),
            Operation::Release(number) => self.change(*number, |file| {
                (file.writers, file.is_damaged) = (file.writers - 1, true);
            }),
            _ => {}
        }
        for file in self.0.values_mut() {
            file.is_suspect |= has_failed_sync && !file.is_synced;
        }
        self
    }
}
