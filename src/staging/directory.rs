//! The staged files in memory: the source's own, with the journal's records applied.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs::File;
use std::sync::Arc;

use rangemap::RangeSet;

use super::companion_index::{self, CompanionIndex, is_companion};
use super::file::Overlay;
use super::holds::Holds;
use super::interpret::InputFile;
use crate::checkpoint::{Checkpoint, StoredIn};
use crate::error::{Error, Result};
use crate::format::{metadata, names};
use crate::output::spool::Spool;
use crate::output::spool::record::{Base, Doubt, FileHistory, Record, StagedFile, Time};
use crate::tensor::content::{self, ContentRef};

pub(super) struct Directory {
    /// The checkpoint that the files' bases refer to: the mounted source, or its replacement after
    /// a commit in place.
    pub source: Arc<Checkpoint>,
    pub created: Time,
    /// The entries, by a number that a file keeps until the daemon ends. Listings use this order,
    /// so concurrent renames neither repeat nor hide a file. They are boxed because a B-tree filled
    /// in order is half empty.
    pub entries: BTreeMap<u64, Box<DirectoryEntry>>,
    numbers: HashMap<Arc<str>, u64>,
    next_number: u64,
    /// A logical clock that orders writes and renames, and numbers the data files.
    clock: u64,
    /// The id of the page cache that holds unsynced writes, from `Disk::page_cache_id`.
    cache: String,
    /// Whether anything was written, renamed or removed since the last commit.
    pub is_dirty: bool,
    /// The files that are open for writing.
    pub writing: BTreeSet<u64>,
    /// The files that have edits to sync.
    pub unsynced: BTreeSet<u64>,
    /// The data files that are no longer used, but not yet removed from the spool.
    pub orphans: Vec<u64>,
    /// A generation counter, which rises whenever the files' interpretation may have changed.
    pub generation: u64,
    /// The holds that open previews have on data files.
    pub holds: Holds,
    pub companions: CompanionIndex,
}

#[derive(Default)]
pub(super) struct DirectoryEntry {
    /// The file's name, or `None` if it was removed while open.
    pub name: Option<Arc<str>>,
    pub file: StagedFile,
    /// The edited ranges that are not yet in the journal.
    pub unrecorded: RangeSet<u64>,
    /// Whether the kernel may have cached writes that never got here.
    has_stale_cache: bool,
    /// Whether the journal on disk may still list the file's edits as synced and not in doubt.
    pub disk_may_vouch: bool,
    pub open: Option<Box<Open>>,
}

impl DirectoryEntry {
    /// Counts a new open handle. Returns false if the kernel's cached pages may be stale.
    pub fn add_handle(&mut self) -> bool {
        self.open.get_or_insert_default().handles += 1;
        !std::mem::take(&mut self.has_stale_cache)
    }

    /// Notes that some of what was written may not be stored.
    pub fn fail(&mut self, error: &Error) {
        self.has_stale_cache = true;
        match self.open.as_mut().filter(|open| open.writers > 0) {
            Some(open) => open.failure = Some(error.clone()),
            None => self.file.history.doubt = Some(Doubt::WriteFailed),
        }
    }

    /// Fails if a write has failed since the file was opened. The kernel reports that only once, to
    /// whichever process closes the file first, even a reader, so writers are told here.
    pub fn check_writes(&self) -> Result<()> {
        self.open.as_ref().and_then(|open| open.failure.clone()).map_or(Ok(()), Err)
    }
}

/// What an entry has while it is open.
#[derive(Default)]
pub(super) struct Open {
    handles: u32,
    pub writers: u32,
    /// The open data file, held from the first write until the last writer is gone.
    pub data: Option<Arc<File>>,
    /// The base's content, pinned so that generated text is not made again for each read, and so
    /// that a commit in place cannot change the base of a removed file.
    base: Option<ContentRef>,
    /// When `close` was called, if that was since the last write.
    pub flushed: Option<std::time::Instant>,
    /// Why a write or a sync has failed since it was opened for writing.
    pub failure: Option<Error>,
    /// The doubt that it was in when it was opened for writing, and will be in again once closed.
    pub inherited: Option<Doubt>,
}

/// The files of an untouched staging.
fn pristine(source: &Checkpoint, created: Time) -> impl Iterator<Item = (Arc<str>, StagedFile)> {
    let untouched = StagedFile { mtime: created, ..StagedFile::default() };
    let file = move |base: Base, was| {
        let size = base.content(source).map_or(0, |content| content.len());
        let history = FileHistory { was, ..FileHistory::default() };
        StagedFile { size, base_length: size, base: Some(base), history, ..untouched.clone() }
    };
    let has_source = !matches!(source.origin.stored_in, StoredIn::Nowhere);
    let metadata = has_source.then(|| (metadata::FILE_NAME.into(), file(Base::Metadata, None)));
    let tensors = source.tensors().flat_map(move |(name, tensor)| {
        let file_name = names::escape(name);
        let name = Arc::<str>::from(name);
        let raw = file(Base::Tensor(name.clone()), Some((name.clone(), tensor.spec.clone())));
        [
            ((*file_name).into(), raw),
            (format!("{file_name}.json").into(), file(Base::Sidecar(name), None)),
        ]
    });
    metadata.into_iter().chain(tensors)
}

impl Directory {
    pub fn new(source: &Arc<Checkpoint>, created: Time) -> Self {
        let mut directory = Self {
            source: source.clone(),
            created,
            entries: BTreeMap::new(),
            numbers: HashMap::new(),
            next_number: 0,
            clock: 0,
            cache: String::new(),
            is_dirty: false,
            writing: BTreeSet::new(),
            unsynced: BTreeSet::new(),
            orphans: Vec::new(),
            generation: 0,
            holds: Holds::default(),
            companions: CompanionIndex::of(&source.companions),
        };
        let files = pristine(source, created).chain(companion_index::pristine(&source.companions));
        files.for_each(|(name, file)| directory.insert(name, file));
        directory
    }

    pub fn tick(&mut self) -> u64 {
        self.clock += 1;
        self.clock
    }

    pub fn find(&self, name: &str) -> Result<u64> {
        self.numbers.get(name).copied().ok_or_else(|| Error::errno(libc::ENOENT))
    }

    pub fn entry(&mut self, number: u64) -> Result<&mut DirectoryEntry> {
        self.entries.get_mut(&number).map(Box::as_mut).ok_or_else(|| Error::errno(libc::ESTALE))
    }

    pub fn named(&mut self, name: &str) -> Result<&mut DirectoryEntry> {
        self.entry(self.find(name)?)
    }

    pub fn open_part(&mut self, number: u64) -> Result<&mut Open> {
        self.entry(number)?.open.as_deref_mut().ok_or_else(|| Error::errno(libc::EBADF))
    }

    /// Releases a handle, and returns the open state if it was the last. The caller drops that
    /// state, since doing so can close a file.
    pub fn remove_handle(&mut self, number: u64) -> Result<Option<Box<Open>>> {
        self.open_part(number)?.handles -= 1;
        let last = self.entry(number)?.open.take_if(|open| open.handles == 0);
        self.drop_if_gone(number);
        Ok(last)
    }

    fn drop_if_gone(&mut self, number: u64) {
        if self.entry(number).is_ok_and(|entry| entry.name.is_none() && entry.open.is_none()) {
            self.orphans.extend(self.entries.remove(&number).and_then(|entry| entry.file.data));
        }
    }

    /// Caches an open file's base content in its entry. An error is left for the read to report.
    pub fn pin_base(&mut self, number: u64) -> Result<()> {
        if self.entry(number)?.open.as_ref().is_some_and(|open| open.base.is_none()) {
            self.open_part(number)?.base = self.base(&self.entries[&number]).ok().flatten();
        }
        Ok(())
    }

    fn base(&self, entry: &DirectoryEntry) -> Result<Option<ContentRef>> {
        match (&entry.file.base, &entry.name) {
            (Some(Base::Companion), Some(name)) => self.companions.original(name),
            (base, _) => base.as_ref().map(|base| base.content(&self.source)).transpose(),
        }
    }

    /// Updates `unsynced` and `disk_may_vouch` for a file. Must follow every change to whether it
    /// is synced or in doubt.
    pub fn track(&mut self, number: u64) {
        let Ok(entry) = self.entry(number) else { return };
        entry.disk_may_vouch |= entry.file.has_safe_edits();
        if entry.file.unsynced && entry.name.is_some() {
            self.unsynced.insert(number);
        } else {
            self.unsynced.remove(&number);
        }
    }

    pub fn files(&self) -> impl Iterator<Item = (&Arc<str>, &DirectoryEntry)> {
        self.entries.values().filter_map(|entry| Some((entry.name.as_ref()?, &**entry)))
    }

    pub fn insert(&mut self, name: Arc<str>, file: StagedFile) {
        self.companions.list(&name, self.next_number);
        self.numbers.insert(name.clone(), self.next_number);
        let entry = DirectoryEntry { name: Some(name), file, ..DirectoryEntry::default() };
        self.entries.insert(self.next_number, entry.into());
        self.next_number += 1;
    }

    pub fn apply(&mut self, record: Record) -> Result<()> {
        match record {
            Record::Start { cache } => self.start(cache),
            Record::Put { name, file } => {
                let FileHistory { written, moved, .. } = file.history;
                self.clock = self.clock.max(written).max(moved).max(file.data.unwrap_or(0));
                if let Ok(entry) = self.named(&name) {
                    entry.unrecorded.clear();
                    let earlier = entry.file.advance(*file);
                    let is_changed = earlier != entry.file.history;
                    self.is_dirty |= (earlier.written, earlier.moved) != (written, moved);
                    self.generation += u64::from(is_changed);
                } else {
                    self.insert(name.clone(), *file);
                    self.note_change();
                }
                self.track(self.find(&name)?);
            }
            Record::Rename { from, to } => self.rename(&from, to)?,
            // Unlike its tensors, a source's companions may change between two mounts.
            Record::Remove { name } if is_companion(&name) && self.find(&name).is_err() => {}
            Record::Remove { name } => self.remove(&name)?,
            Record::Seen { name, file } => drop(self.companions.seen.insert(name, file)),
            Record::Committed => self.is_dirty = false,
        }
        Ok(())
    }

    pub fn note_change(&mut self) {
        self.is_dirty = true;
        self.generation += 1;
    }

    fn start(&mut self, cache: String) {
        let is_cache_lost = cache.is_empty() || cache != self.cache;
        for (&number, entry) in &mut self.entries {
            let file = &mut entry.file;
            if file.history.doubt == Some(Doubt::Open) {
                // Its writer may have changed bytes that the journal never heard of.
                file.history.doubt = Some(Doubt::Interrupted);
                file.unsynced = file.data.is_some();
                self.unsynced.extend(file.data.map(|_| number));
                self.is_dirty = true;
            } else if is_cache_lost && file.unsynced && !file.edits.is_empty() {
                file.history.doubt.get_or_insert(Doubt::PowerLoss);
            }
        }
        self.cache = cache;
    }

    fn remove(&mut self, name: &str) -> Result<()> {
        let number = self.find(name)?;
        self.pin_base(number)?;
        self.numbers.remove(name);
        self.writing.remove(&number);
        self.unsynced.remove(&number);
        self.companions.unlist(name, number);
        self.note_change();
        self.entry(number)?.name = None;
        self.drop_if_gone(number);
        Ok(())
    }

    fn rename(&mut self, from: &str, to: Arc<str>) -> Result<()> {
        let number = self.find(from)?;
        // A tensor and its edited sidecar are renamed one at a time, and still belong together.
        let stem = from.strip_suffix(".json").unwrap_or(from);
        if let Ok(raw) = self.named(stem).map(|entry| entry.file.history.clone())
            && let Ok(sidecar) = self.named(&format!("{stem}.json"))
            && sidecar.file.history.vouches_for(&raw)
        {
            sidecar.file.history.partner = raw.was.map(|(name, _)| name);
        }
        let replaced = self.named(&to).ok().map(|entry| entry.file.history.clone());
        if replaced.is_some() {
            self.remove(&to)?;
        }
        self.numbers.remove(from);
        self.numbers.insert(to.clone(), number);
        self.companions.unlist(from, number);
        self.companions.list(&to, number);
        self.note_change();
        let now = self.tick();
        let entry = self.entry(number)?;
        entry.name = Some(to);
        let history = &mut entry.file.history;
        match replaced {
            // `sed -i`, rsync and editors write a tensor's file by renaming a new one over it.
            Some(old) if old.was.is_some() && history.was.is_none() => {
                (history.was, history.moved) = (old.was, old.moved);
            }
            _ => history.moved = now,
        }
        Ok(())
    }

    pub fn content(&self, entry: &DirectoryEntry, spool: &Spool) -> Result<ContentRef> {
        let file = &entry.file;
        let open = entry.open.as_deref();
        let base = match open.and_then(|open| open.base.clone()) {
            Some(pinned) => pinned,
            None => self.base(entry)?.unwrap_or_else(|| content::bytes([])),
        };
        if file.edits.is_empty() && file.size == base.len() && file.base_length == base.len() {
            return Ok(base);
        }
        Ok(Arc::new(Overlay {
            size: file.size,
            base: content::range(&base, 0, file.base_length.min(base.len())),
            edits: file.edits.clone(),
            path: spool.data(file.data.unwrap_or_default()),
            handle: open.and_then(|open| open.data.clone()),
        }))
    }

    /// The files of `staging/`.
    pub fn items(&self, spool: &Spool) -> Result<Vec<InputFile>> {
        let files = self.files().filter(|(name, _)| !is_companion(name));
        files.map(|(name, entry)| self.item(name.clone(), entry, spool)).collect()
    }

    pub fn item(&self, name: Arc<str>, entry: &DirectoryEntry, spool: &Spool) -> Result<InputFile> {
        Ok(InputFile {
            name,
            content: self.content(entry, spool)?,
            history: entry.file.history.clone(),
        })
    }

    /// Moves every file onto a new source. Their names and bytes stay as they are.
    pub fn rebase(&mut self, source: Arc<Checkpoint>, files: HashMap<Arc<str>, StagedFile>) {
        self.rebase_companions(&source.companions, &files);
        self.source = source;
        self.generation += 1;
        for (name, file) in files {
            let Ok(number) = self.find(&name) else { continue };
            let Ok(entry) = self.entry(number) else { continue };
            if let Some(open) = &mut entry.open {
                open.base = None;
            }
            (entry.file, entry.unrecorded) = (file, RangeSet::new());
            self.track(number);
        }
    }

    /// The fewest records that turn an untouched staging of `source` into `files`.
    pub fn as_records(
        &self,
        source: &Checkpoint,
        mut files: BTreeMap<&str, &StagedFile>,
    ) -> Vec<Record> {
        let mut records = vec![Record::Start { cache: self.cache.clone() }];
        for (name, untouched) in pristine(source, self.created) {
            match files.get(&*name) {
                None => records.push(Record::Remove { name }),
                Some(&file) if *file == untouched => drop(files.remove(&*name)),
                Some(_) => {}
            }
        }
        let is_removed =
            |name: &str| self.companions.is_original(name) && !files.contains_key(name);
        let removed =
            companion_index::pristine(&source.companions).filter(|(name, _)| is_removed(name));
        records.extend(removed.map(|(name, _)| Record::Remove { name }));
        files.retain(|_, file| !file.is_untouched_companion());
        let put = |(name, file): (&str, &StagedFile)| Record::Put {
            name: name.into(),
            file: file.clone().into(),
        };
        records.extend(files.into_iter().map(put));
        records
    }
}
