//! Changing the companions of a staging.

use std::collections::{BTreeSet, HashMap};
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::time::SystemTime;

use super::Staging;
use super::companion_index::{CompanionIndex, TOP, is_companion, pristine};
use super::companion_plan::{CompanionEdits, Edited};
use super::directory::Directory;
use crate::checkpoint::Companions;
use crate::error::{Context, Error, Result};
use crate::output::disk::copy;
use crate::output::spool::Spool;
use crate::output::spool::record::{Base, Record, StagedFile, from_time, to_time};
use crate::tensor::content::ContentRef;

impl Directory {
    pub fn companion_edits(&self, spool: &Spool) -> Result<CompanionEdits> {
        let mut staged = Vec::new();
        for (_, number) in &self.companions.by_folder {
            let entry = &self.entries[number];
            if let Some(name) = entry.name.as_ref().filter(|_| !entry.file.is_untouched_companion())
            {
                let item = || self.item(format!("companions{name}").into(), entry, spool);
                let file = (!entry.file.is_folder()).then(item).transpose()?;
                let modified = from_time(entry.file.mtime);
                staged.push((
                    name[TOP.len()..].into(),
                    Edited { file, modified, mode: entry.file.mode },
                ));
            }
        }
        let removed = self.companions.originals.keys().filter(|name| self.find(name).is_err());
        let removed = removed.map(|name| name[TOP.len()..].into()).collect();
        let index = &self.companions;
        let overtaken = index
            .seen
            .iter()
            .filter(|&(name, &then)| index.look_at(name).is_some_and(|now| Some(now) != then));
        let overtaken = overtaken.map(|(name, _)| index.originals[name].clone()).collect();
        Ok(CompanionEdits { staged, removed, overtaken })
    }

    /// Recreates any missing parent folders of companions after a journal is replayed. The source
    /// may since have lost such a folder, or gained a file in one that the journal removes.
    pub fn restore_folders(&mut self) {
        let prefixes: BTreeSet<_> =
            self.companions.by_folder.iter().map(|(prefix, _)| prefix.clone()).collect();
        for prefix in prefixes {
            for (slash, _) in prefix.match_indices('/').skip(1) {
                if self.find(&prefix[..slash]).is_err() {
                    let folder = new_folder(self.tick());
                    self.insert(prefix[..slash].into(), folder);
                }
            }
        }
    }

    /// The staged companions' state after a commit in place has written `committed`.
    pub fn rebased_companions(&self, committed: &Companions) -> HashMap<Arc<str>, StagedFile> {
        let all = self.files().filter(|(name, _)| is_companion(name));
        let mut files: HashMap<_, _> =
            all.map(|(name, entry)| (name.clone(), entry.file.clone())).collect();
        for (name, new) in pristine(committed) {
            if let Some(file) = files.get_mut(&name)
                && !file.is_untouched_companion()
                && (file.size, file.is_folder()) == (new.size, new.is_folder())
            {
                *file = new;
            }
        }
        files
    }

    /// Updates the original companions after a commit in place. Those that the commit wrote come
    /// from `committed`, and those that were already untouched keep their old original.
    pub fn rebase_companions(
        &mut self,
        committed: &Companions,
        files: &HashMap<Arc<str>, StagedFile>,
    ) {
        let mut originals = CompanionIndex::of(committed).originals;
        originals.retain(|name, _| files.contains_key(name));
        for (name, original) in std::mem::take(&mut self.companions.originals) {
            if self.named(&name).is_ok_and(|entry| entry.file.is_untouched_companion()) {
                originals.insert(name, original);
            }
        }
        self.companions.originals = originals;
        self.companions.seen.clear();
    }
}

fn new_folder(now: u64) -> StagedFile {
    let mtime = to_time(SystemTime::now());
    let mut folder = StagedFile { base: Some(Base::Folder), mtime, ..StagedFile::default() };
    folder.history.write(now);
    folder
}

impl Staging {
    pub fn create_folder(&self, name: &str) -> Result<()> {
        let _commit_lock = self.commit_lock.read();
        let mut recorder = self.begin_change()?;
        if self.find(name).is_some() {
            return Err(Error::errno(libc::EEXIST));
        }
        let folder = new_folder(self.directory.lock().tick());
        recorder.record(Record::Put { name: name.into(), file: folder.into() })
    }

    /// Copies a companion that is still the source's into the spool, before its first change. An
    /// edit then never depends on a file that others are free to replace.
    /// The caller holds `commit_lock`.
    pub(super) fn copy_companion(&self, number: u64) -> Result<()> {
        let is_original =
            || Ok(self.directory.lock().entry(number)?.file.base == Some(Base::Companion));
        if !is_original()? {
            return Ok(());
        }
        let (content, data) = (self.content(number)?, self.directory.lock().tick());
        let mode = self.original_mode(number);
        let orphan = || self.directory.lock().orphans.push(data);
        self.store(&content, data).inspect_err(|_| orphan())?;
        let mut recorder = self.begin_change()?;
        if !is_original()? {
            orphan();
            return Ok(());
        }
        recorder.update(number, |file| {
            (file.base, file.base_length, file.data) = (None, 0, Some(data));
            file.edits =
                Arc::new(Some(0..file.size).filter(|all| all.end > 0).into_iter().collect());
            file.history.write(data);
            file.mode = mode;
        })
    }

    fn original_mode(&self, number: u64) -> Option<u16> {
        let name = self.status(number).ok()?.name?;
        let at = self.directory.lock().companions.originals.get(&name)?.location.clone()?;
        Some(at.local_path()?.metadata().ok()?.mode() as u16 & 0o777 | 0o600)
    }

    fn store(&self, content: &ContentRef, data: u64) -> Result<()> {
        let file = self.spool.open_data(data)?;
        let path = self.spool.data(data);
        copy::copy(self.disk(), content, &file, &path, &mut |_, _| Ok(()))?;
        self.disk().sync_data(&file).context("write", &path)?;
        self.disk().sync_folder(&self.spool.data_folder())
    }
}
