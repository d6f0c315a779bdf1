//! What the calls of an ordinary flat directory do to a staging.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use super::directory::{Entry, Open};
use super::file::{Doubt, Staged, Time};
use super::journal::Record;
use super::{Staging, State};
use crate::checkpoint::content::Shared;
use crate::checkpoint::storage::open_to_keep;
use crate::error::{Context, Error, Result};

pub(crate) struct Status {
    pub size: u64,
    /// `None` until it has been set.
    pub mode: Option<u16>,
    pub modified: SystemTime,
}

/// The attributes that a call sets.
#[derive(Clone, Copy, Default)]
pub(crate) struct Edit {
    pub size: Option<u64>,
    pub mode: Option<u16>,
    pub modified: Option<SystemTime>,
    /// Whether both times are set to the present, as by `touch` and not by `rsync -a` or a write.
    pub is_touch: bool,
}

pub(super) fn to_time(time: SystemTime) -> Time {
    const SECOND: i128 = 1_000_000_000;
    let nanoseconds = match time.duration_since(UNIX_EPOCH) {
        Ok(after) => after.as_nanos() as i128,
        Err(before) => -(before.duration().as_nanos() as i128),
    };
    (nanoseconds.div_euclid(SECOND) as i64, nanoseconds.rem_euclid(SECOND) as u32)
}

fn from_time((seconds, nanoseconds): Time) -> SystemTime {
    let whole = Duration::from_secs(seconds.unsigned_abs());
    let time =
        if seconds < 0 { UNIX_EPOCH.checked_sub(whole) } else { UNIX_EPOCH.checked_add(whole) };
    time.and_then(|t| t.checked_add(Duration::from_nanos(nanoseconds.into()))).unwrap_or(UNIX_EPOCH)
}

impl State {
    /// Changes a file, in the journal first.
    pub(super) fn update(&mut self, number: u64, change: impl FnOnce(&mut Staged)) -> Result<()> {
        let entry = self.directory.entry(number)?;
        let Some(name) = entry.name.clone() else {
            change(&mut entry.file);
            return Ok(());
        };
        let mut file = Staged { edits: entry.unrecorded.clone().into(), ..entry.file.clone() };
        change(&mut file);
        self.record(Record::Put { name, file: file.into() })?;
        self.directory.entry(number)?.unrecorded.clear();
        Ok(())
    }

    fn open_part(&mut self, number: u64) -> Result<&mut Open> {
        let open = self.directory.entry(number)?.open.as_deref_mut();
        open.ok_or_else(|| Error::errno(libc::EBADF))
    }
}

impl Staging {
    pub fn created(&self) -> SystemTime {
        from_time(self.state.lock().journal.head.created)
    }

    pub fn find(&self, name: &str) -> Option<u64> {
        self.state.lock().directory.find(name).ok()
    }

    /// The first file whose number is at least `number`.
    pub fn next_from(&self, number: u64) -> Option<(Arc<str>, u64)> {
        let state = self.state.lock();
        state
            .directory
            .entries
            .range(number..)
            .find_map(|(&n, entry)| Some((entry.name.clone()?, n)))
    }

    pub fn status(&self, number: u64) -> Result<Status> {
        let mut state = self.state.lock();
        let file = &state.directory.entry(number)?.file;
        Ok(Status { size: file.size, mode: file.mode, modified: from_time(file.mtime) })
    }

    pub fn content(&self, number: u64) -> Result<Shared> {
        let directory = &self.state.lock().directory;
        let entry = directory.entries.get(&number).ok_or_else(|| Error::errno(libc::ESTALE))?;
        directory.content(entry, &self.spool)
    }

    /// Makes an empty file.
    pub fn create(&self, name: &str, mode: u16) -> Result<u64> {
        let (_gate, mut state) = (self.gate.read(), self.state.lock());
        if state.directory.find(name).is_ok() {
            return Err(Error::errno(libc::EEXIST));
        }
        let mtime = to_time(SystemTime::now());
        let mut file = Staged { mode: Some(mode | 0o600), mtime, ..Staged::default() };
        file.history.written = state.directory.tick();
        state.record(Record::Put { name: name.into(), file: file.into() })?;
        state.directory.find(name)
    }

    /// Returns false if the kernel may have cached writes that never got here.
    pub fn open(&self, number: u64, for_writing: bool) -> Result<bool> {
        let _gate = for_writing.then(|| self.gate.read());
        let mut state = self.state.lock();
        let earlier = state.directory.entry(number)?.file.history.doubt;
        if for_writing {
            let file = &state.directory.entry(number)?.file;
            let has_settled_edits = !file.edits.is_empty() && !file.unsynced;
            state.update(number, |file| file.history.doubt = Some(Doubt::Open))?;
            // Edits are overwritten in place, so the disk must know first that they are in doubt.
            if has_settled_edits && let Err(error) = state.journal.sync()() {
                state.update(number, |file| file.history.doubt = earlier)?;
                return Err(error);
            }
            state.directory.writing.insert(number);
        }
        let open = state.directory.entry(number)?.open.get_or_insert_default();
        open.handles += 1;
        open.writers += u32::from(for_writing);
        if for_writing {
            open.flushed = None;
            open.inherited = earlier.filter(|&doubt| doubt != Doubt::Open).or(open.inherited);
        }
        Ok(!std::mem::take(&mut state.directory.entry(number)?.has_stale_cache))
    }

    pub fn write(&self, number: u64, offset: u64, bytes: &[u8]) -> Result<()> {
        let written = self.data_file(number).and_then(|(file, data)| {
            file.write_all_at(bytes, offset).context("write", &self.spool.data(data))
        });
        let mut state = self.state.lock();
        state.open_part(number)?.flushed = None;
        if let Err(error) = written {
            state.directory.entry(number)?.fail(&error);
            return Err(error);
        }
        // The journal learns of this at the next flush. Until then it has the file as open.
        let (now, end) = (state.directory.tick(), offset + bytes.len() as u64);
        state.directory.is_dirty = true;
        let Entry { file, unrecorded, .. } = state.directory.entry(number)?;
        if end > offset {
            unrecorded.insert(offset..end);
            Arc::make_mut(&mut file.edits).insert(offset..end);
            file.size = file.size.max(end);
        }
        file.history.write(now);
        file.unsynced = true;
        file.mtime = to_time(SystemTime::now());
        Ok(())
    }

    /// The file that holds an open entry's edits, and its number.
    fn data_file(&self, number: u64) -> Result<(Arc<File>, u64)> {
        let mut state = self.state.lock();
        let existing = state.directory.entry(number)?.file.data;
        let data = existing.unwrap_or_else(|| state.directory.tick());
        if let Some(file) = &state.open_part(number)?.data {
            return Ok((file.clone(), data));
        }
        let (path, is_new) = (self.spool.data(data), existing.is_none());
        let file = open_to_keep(
            File::options().read(true).write(true).create(true).truncate(is_new),
            &path,
        );
        let file = Arc::new(file.context("open", &path)?);
        state.directory.entry(number)?.file.data = Some(data);
        state.open_part(number)?.data = Some(file.clone());
        Ok((file, data))
    }

    pub fn edit(&self, number: u64, edit: Edit) -> Result<()> {
        let (_gate, mut state) = (self.gate.read(), self.state.lock());
        let mode = edit.mode.map(|mode| mode & 0o777 | 0o600);
        let mtime = edit.modified.or(edit.size.map(|_| SystemTime::now())).map(to_time);
        let file = &state.directory.entry(number)?.file;
        let (mode, mtime, data) = (mode.or(file.mode), mtime.unwrap_or(file.mtime), file.data);
        // Opening a file in doubt, or writing a part of it, says nothing about the rest.
        let is_emptied = edit.size == Some(0);
        let ends_doubt = is_emptied || edit.is_touch;
        if edit.size.is_none() && !ends_doubt && (mode, mtime) == (file.mode, file.mtime) {
            return Ok(());
        }
        let (now, is_open) = (state.directory.tick(), state.directory.writing.contains(&number));
        state.update(number, |file| {
            file.history.doubt.take_if(|_| ends_doubt && !is_open);
            (file.mode, file.mtime) = (mode, mtime);
            if let Some(size) = edit.size {
                file.resize(size);
                file.history.write(now);
            }
        })?;
        if let Ok(open) = state.open_part(number) {
            open.inherited.take_if(|_| ends_doubt);
            open.failure.take_if(|_| is_emptied);
        }
        // Only to give the space back: nothing past the edits is ever read.
        if let (Some(size), Some(data)) = (edit.size, data)
            && let Ok(file) = File::options().write(true).open(self.spool.data(data))
            && file.metadata().is_ok_and(|status| status.len() > size)
        {
            let _ = file.set_len(size);
        }
        Ok(())
    }

    /// A writer's `close`, or one of several: it may have duplicated or mapped its descriptor.
    pub fn flush(&self, number: u64) -> Result<()> {
        let mut state = self.state.lock();
        state.update(number, |_| {})?;
        state.open_part(number)?.flushed = Some(Instant::now());
        state.directory.entry(number)?.check_writes()
    }

    pub fn release(&self, number: u64, was_writing: bool) -> Result<()> {
        let mut state = self.state.lock();
        let open = state.open_part(number)?;
        open.handles -= 1;
        open.writers -= u32::from(was_writing);
        let is_last = open.handles == 0;
        let closed =
            if was_writing && open.writers == 0 { self.close(&mut state, number) } else { Ok(()) };
        let entry = state.directory.entry(number)?;
        if is_last {
            entry.open = None;
            if entry.name.is_none() {
                let data =
                    state.directory.entries.remove(&number).and_then(|entry| entry.file.data);
                self.drop_data(&mut state, data);
            }
        }
        closed
    }

    fn close(&self, state: &mut State, number: u64) -> Result<()> {
        let open = state.open_part(number)?;
        let failed = open.failure.take().map(|_| Doubt::WriteFailed);
        let doubt = failed.or(open.inherited.take());
        state.directory.writing.remove(&number);
        self.released.notify_all();
        state.update(number, |file| file.history.doubt = doubt).inspect_err(|_| {
            if let Ok(entry) = state.directory.entry(number) {
                entry.file.history.doubt = Some(Doubt::WriteFailed);
            }
        })
    }

    /// An unmount can drop the kernel's notice that a file was closed just before it. A forced one
    /// also cuts off files that are really open, so `is_unused` has to confirm that none is.
    pub fn close_flushed(&self, is_unused: impl FnOnce() -> bool) {
        let mut state = self.state.lock();
        let is_recent = |open: &mut Open| open.flushed.is_some_and(|at| at.elapsed().as_secs() < 2);
        let mut closed = state.directory.writing.clone();
        closed.retain(|&number| state.open_part(number).is_ok_and(is_recent));
        if !closed.is_empty() && is_unused() {
            for number in closed {
                let _ = self.close(&mut state, number);
            }
        }
    }

    /// The kernel tells of a `close` only after it has returned, so give that time to arrive.
    pub fn await_releases(&self) {
        let is_writing = |state: &mut State| !state.directory.writing.is_empty();
        self.released.wait_while_for(&mut self.state.lock(), is_writing, Duration::from_secs(1));
    }

    pub fn rename(&self, from: &str, to: &str, may_replace: bool) -> Result<()> {
        let (_gate, mut state) = (self.gate.read(), self.state.lock());
        state.directory.find(from)?;
        if !may_replace && state.directory.find(to).is_ok() {
            return Err(Error::errno(libc::EEXIST));
        }
        if from == to {
            return Ok(());
        }
        self.displace(&mut state, to, Record::Rename { from: from.into(), to: to.into() })
    }

    pub fn remove(&self, name: &str) -> Result<()> {
        let (_gate, mut state) = (self.gate.read(), self.state.lock());
        state.directory.find(name)?;
        self.displace(&mut state, name, Record::Remove { name: name.into() })
    }

    /// Records a change that does away with the file `name`, if there is one.
    fn displace(&self, state: &mut State, name: &str, record: Record) -> Result<()> {
        let entry = state.directory.find(name).and_then(|number| state.directory.entry(number));
        let data =
            entry.ok().filter(|entry| entry.open.is_none()).and_then(|entry| entry.file.data);
        state.record(record)?;
        self.drop_data(state, data);
        Ok(())
    }

    /// The journal on the disk must stop needing a data file before it goes. What is left behind
    /// here is swept up by the next commit or resume.
    fn drop_data(&self, state: &mut State, data: Option<u64>) {
        if let Some(data) = data
            && state.journal.sync()().is_ok()
        {
            let _ = std::fs::remove_file(self.spool.data(data));
        }
    }
}
