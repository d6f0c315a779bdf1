//! One staged file, from its opening to its release: writes, truncations and attributes.

use std::fs::File;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use super::Staging;
use super::directory::{Directory, DirectoryEntry, Open};
use super::recorder::Recorder;
use crate::error::{Context, Result};
use crate::output::spool::record::{Doubt, to_time};

/// The attributes that a call sets.
#[derive(Clone, Copy, Default)]
pub(crate) struct NewAttributes {
    pub size: Option<u64>,
    pub mode: Option<u16>,
    pub modified: Option<SystemTime>,
    /// Whether both times are set to the present, as by `touch` and not by `rsync -a` or a write.
    pub is_touch: bool,
}

impl Staging {
    /// Opens a file. Returns false if the kernel's cached pages may hold writes that never got
    /// here.
    pub fn open(&self, number: u64, for_writing: bool) -> Result<bool> {
        if !for_writing {
            return Ok(self.directory.lock().entry(number)?.add_handle());
        }
        let _commit_lock = self.commit_lock.read();
        self.copy_companion(number)?;
        let mut recorder = self.begin_change()?;
        let mut earlier = None;
        recorder.update(number, |file| earlier = file.history.doubt.replace(Doubt::Open))?;
        let mut directory = self.directory.lock();
        let is_cache_good = directory.entry(number)?.add_handle();
        directory.writing.insert(number);
        let open = directory.open_part(number)?;
        open.writers += 1;
        open.flushed = None;
        open.inherited = earlier.filter(|&doubt| doubt != Doubt::Open).or(open.inherited);
        Ok(is_cache_good)
    }

    /// Writes `bytes` at `offset`. `is_write_back` says that the kernel has already told the writer
    /// that this succeeded.
    pub fn write(&self, number: u64, offset: u64, bytes: &[u8], is_write_back: bool) -> Result<()> {
        let is_own = self.leave_held_data(number);
        let _resizing = self.resizing.read();
        let written = is_own.and_then(|()| self.data_file(number)).and_then(|(file, data)| {
            self.disk().write(&file, offset, bytes).context("write", &self.spool.data(data))
        });
        // The journal learns of this at the next flush. Until then it has the file as open.
        let _recorder = self.begin_change()?;
        let mut directory = self.directory.lock();
        directory.open_part(number)?.flushed = None;
        let now = directory.tick();
        let end = offset + bytes.len() as u64;
        let entry = directory.entry(number)?;
        if let Err(error) = &written {
            entry.fail(error);
        }
        let DirectoryEntry { file, unrecorded, name, .. } = entry;
        if written.is_ok() && end > offset {
            unrecorded.insert(offset..end);
            Arc::make_mut(&mut file.edits).insert(offset..end);
        }
        // The kernel keeps the size that it gave the file, whether or not the bytes were stored.
        if end > offset && (written.is_ok() || is_write_back) {
            file.size = file.size.max(end);
        }
        file.history.write(now);
        file.unsynced = file.data.is_some();
        file.mtime = to_time(SystemTime::now());
        if name.is_some() {
            directory.note_change();
        }
        directory.track(number);
        written
    }

    /// The file that holds an open entry's edits, ready to be written, and its number.
    fn data_file(&self, number: u64) -> Result<(Arc<File>, u64)> {
        let mut recorder = self.begin_change()?;
        recorder.prepare_to_overwrite(number)?;
        let mut directory = self.directory.lock();
        let data = directory.entry(number)?.file.data.unwrap_or_else(|| directory.tick());
        if let Some(file) = &directory.open_part(number)?.data {
            return Ok((file.clone(), data));
        }
        drop(directory);
        let file = Arc::new(self.spool.open_data(data)?);
        let mut directory = self.directory.lock();
        directory.entry(number)?.file.data = Some(data);
        directory.open_part(number)?.data = Some(file.clone());
        Ok((file, data))
    }

    /// Makes a file at least `size` long.
    pub fn extend(&self, number: u64, size: u64) -> Result<()> {
        let _commit_lock = self.commit_lock.read();
        let mut recorder = self.begin_change()?;
        if size <= self.status(number)?.size {
            return Ok(());
        }
        self.set_attributes(
            &mut recorder,
            number,
            NewAttributes { size: Some(size), ..NewAttributes::default() },
        )
    }

    pub fn edit(&self, number: u64, edit: NewAttributes) -> Result<()> {
        let _commit_lock = self.commit_lock.read();
        self.copy_companion(number)?;
        let _resizing = edit.size.map(|_| self.resizing.write());
        let mut recorder = self.begin_change()?;
        let before = self.status(number)?.size;
        self.set_attributes(&mut recorder, number, edit)?;
        if let Some(size) = edit.size.filter(|&size| size < before) {
            // This only gives the space back: nothing past the edits is ever read.
            let _ = self.shorten_data(&mut recorder, number, size);
        }
        Ok(())
    }

    fn set_attributes(
        &self,
        recorder: &mut Recorder<'_>,
        number: u64,
        edit: NewAttributes,
    ) -> Result<()> {
        let mode = edit.mode.map(|mode| mode & 0o777 | 0o600);
        let mtime = edit.modified.or(edit.size.map(|_| SystemTime::now())).map(to_time);
        // Opening a file in doubt, or writing a part of it, says nothing about the rest.
        let is_emptied = edit.size == Some(0);
        let ends_doubt = is_emptied || edit.is_touch;
        let mut directory = self.directory.lock();
        let file = &directory.entry(number)?.file;
        let mode = mode.or(file.mode);
        let mtime = mtime.unwrap_or(file.mtime);
        if edit.size.is_none() && !ends_doubt && (mode, mtime) == (file.mode, file.mtime) {
            return Ok(());
        }
        let now = directory.tick();
        let is_open = directory.writing.contains(&number);
        drop(directory);
        recorder.update(number, |file| {
            file.history.doubt.take_if(|_| ends_doubt && !is_open);
            (file.mode, file.mtime) = (mode, mtime);
            if let Some(size) = edit.size {
                file.resize(size);
                file.history.write(now);
            }
        })?;
        if let Ok(open) = self.directory.lock().open_part(number) {
            open.inherited.take_if(|_| ends_doubt);
            open.failure.take_if(|_| is_emptied);
        }
        Ok(())
    }

    fn shorten_data(&self, recorder: &mut Recorder<'_>, number: u64, size: u64) -> Result<()> {
        let mut directory = self.directory.lock();
        let data = directory.entry(number)?.file.data.filter(|&data| !directory.holds.cover(data));
        drop(directory);
        let Some(data) = data else { return Ok(()) };
        let file = self.spool.open_data(data)?;
        let path = self.spool.data(data);
        if file.metadata().context("inspect", &path)?.len() > size {
            recorder.prepare_to_overwrite(number)?;
            self.disk().set_length(&file, size).context("truncate", &path)?;
        }
        Ok(())
    }

    /// Handles a writer's `close`, by journaling its writes and reporting any failure. This may not
    /// be the last one, since a descriptor can be duplicated or mapped.
    pub fn flush(&self, number: u64) -> Result<()> {
        let mut recorder = self.begin_change()?;
        recorder.update(number, |_| {})?;
        let mut directory = self.directory.lock();
        directory.open_part(number)?.flushed = Some(Instant::now());
        directory.entry(number)?.check_writes()
    }

    pub fn release(&self, number: u64, was_writing: bool) -> Result<()> {
        if !was_writing {
            let last = self.directory.lock().remove_handle(number);
            return last.map(drop);
        }
        let mut recorder = self.begin_change()?;
        let mut directory = self.directory.lock();
        let open = directory.open_part(number)?;
        open.writers -= 1;
        let is_last_writer = open.writers == 0;
        drop(directory);
        let closed = if is_last_writer { self.close(&mut recorder, number) } else { Ok(()) };
        let last = self.directory.lock().remove_handle(number);
        drop(last?);
        self.remove_orphans(recorder);
        closed
    }

    fn close(&self, recorder: &mut Recorder<'_>, number: u64) -> Result<()> {
        let mut directory = self.directory.lock();
        let open = directory.open_part(number)?;
        let failed = open.failure.take().map(|_| Doubt::WriteFailed);
        let doubt = failed.or(open.inherited.take());
        let _data = open.data.take();
        drop(directory);
        let recorded = recorder.update(number, |file| file.history.doubt = doubt);
        let mut directory = self.directory.lock();
        if recorded.is_err() {
            directory.entry(number)?.file.history.doubt = Some(Doubt::WriteFailed);
        }
        directory.writing.remove(&number);
        directory.generation += 1;
        self.released.notify_all();
        recorded
    }

    /// Closes recently flushed files, since an unmount can drop the kernel's release request for
    /// them. A forced unmount also cuts off files that are really open, so `is_unused` has to
    /// confirm that none is.
    pub fn close_flushed(&self, is_unused: impl FnOnce() -> bool) {
        let is_recent = |open: &mut Open| open.flushed.is_some_and(|at| at.elapsed().as_secs() < 2);
        if self.directory.lock().writing.is_empty() {
            return;
        }
        let Ok(mut recorder) = self.begin_change() else { return };
        let mut directory = self.directory.lock();
        let mut closed = directory.writing.clone();
        closed.retain(|&number| directory.open_part(number).is_ok_and(is_recent));
        drop(directory);
        if !closed.is_empty() && is_unused() {
            for number in closed {
                let _ = self.close(&mut recorder, number);
            }
        }
    }

    /// Waits up to a second for writers to release their files. The kernel sends a release only
    /// after `close` has returned.
    pub fn await_releases(&self) {
        let is_writing = |directory: &mut Directory| !directory.writing.is_empty();
        let timeout = Duration::from_secs(1);
        self.released.wait_while_for(&mut self.directory.lock(), is_writing, timeout);
    }
}
