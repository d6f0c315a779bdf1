//! What a commit would write now, and keeping its bytes for those who have it open.
//!
//! A preview refers to the spool's data files and copies nothing. While one of its files is open
//! they are held: none is removed, and a file that is written again first moves to a new one.

use std::collections::HashSet;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::Duration;

use rangemap::RangeSet;

use super::Staging;
use super::directory::Directory;
use super::holds::{Claim, Hold};
use super::interpret::{self, Problem};
use crate::checkpoint::Checkpoint;
use crate::error::{Context, Error, Result};
use crate::output::format::safetensors;
use crate::storage;

/// How much of a held data file is copied at a time.
const CHUNK: u64 = 1 << 20;

pub(crate) struct Preview {
    pub claim: Claim,
    /// The checkpoint, or else the text of the problems.
    pub result: Result<Checkpoint, String>,
}

impl Staging {
    /// The directory's generation counter, which changes whenever the preview may have changed.
    pub fn generation(&self) -> u64 {
        // The kernel reports a `close` only after it has returned, and a `munmap` with no flush
        // first. So wait briefly for pending releases.
        let mut directory = self.directory.lock();
        let is_closing = directory.writing.iter().any(|number| {
            let flushed = directory.entries[number].open.as_ref().and_then(|open| open.flushed);
            flushed.is_some_and(|at| at.elapsed().as_secs() < 1)
        });
        let timeout = Duration::from_millis(if is_closing { 1000 } else { 50 });
        let is_writing = |directory: &mut Directory| !directory.writing.is_empty();
        self.released.wait_while_for(&mut directory, is_writing, timeout);
        directory.generation
    }

    pub fn preview(&self) -> Result<Preview> {
        let mut snapshot = self.snapshot()?;
        self.check_model(&mut snapshot);
        let checkpoint = snapshot.plan.checkpoint(&snapshot.source);
        // Check only what depends on the staged files, since nothing else changes the generation.
        let lay_out = || {
            let format = self.target.packaging.format;
            if self.target.is_folder() {
                safetensors::folder(
                    &checkpoint,
                    self.target.packaging.max_shard_size,
                    self.target.packaging.shard_digits,
                )
                .map(drop)
            } else {
                format.file(&checkpoint).map(drop)
            }
        };
        if snapshot.plan.problems.is_empty()
            && let Err(error) = lay_out()
        {
            snapshot.plan.note(&storage::name_of(&self.target.path), error);
        }
        let (result, data) = match &snapshot.plan.problems[..] {
            [] => (Ok(checkpoint), snapshot.data),
            problems => (Err(as_text(problems)), HashSet::new()),
        };
        Ok(Preview { claim: Claim { generation: snapshot.generation, data: data.into() }, result })
    }

    /// Pins a preview's data files. Fails with `ESTALE` if the data may have changed since the
    /// preview was made.
    pub fn hold(&self, claim: &Claim) -> Result<Arc<Hold>> {
        let mut directory = self.directory.lock();
        if directory.generation != claim.generation && !claim.data.is_empty() {
            return Err(Error::errno(libc::ESTALE));
        }
        Ok(directory.holds.take(claim))
    }

    /// Copy-on-write: moves a file's edits to a new data file if a preview holds the current one.
    pub(super) fn leave_held_data(&self, number: u64) -> Result<()> {
        if self.held_edits(number)?.is_none() {
            return Ok(());
        }
        // The hold may end at any moment, and a write could then slip in behind the copy.
        let _resizing = self.resizing.write();
        let Some((old, edits)) = self.held_edits(number)? else { return Ok(()) };
        let mut directory = self.directory.lock();
        let new = directory.tick();
        let claim = Claim { generation: directory.generation, data: Arc::new([new].into()) };
        // Hold the new data file, or a commit would remove it as unused before the journal has it.
        let _hold = directory.holds.take(&claim);
        drop(directory);
        if !edits.is_empty() {
            // Only a sync tells whether the kernel has dropped some of what is to be copied.
            self.sync_file(number)?;
            self.copy_edits(old, new, &edits)
                .inspect_err(|_| self.directory.lock().orphans.push(new))?;
        }
        let mut recorder = self.begin_change()?;
        recorder.update(number, |file| file.data = Some(new).filter(|_| !edits.is_empty()))?;
        let orphans = &mut self.directory.lock().orphans;
        orphans.retain(|&data| data != new);
        orphans.push(old);
        Ok(())
    }

    fn held_edits(&self, number: u64) -> Result<Option<(u64, Arc<RangeSet<u64>>)>> {
        let mut directory = self.directory.lock();
        let file = &directory.entry(number)?.file;
        let data = file.data;
        let edits = file.edits.clone();
        Ok(data.filter(|&data| directory.holds.cover(data)).map(|data| (data, edits)))
    }

    fn copy_edits(&self, old: u64, new: u64, edits: &RangeSet<u64>) -> Result<()> {
        let old_path = self.spool.data(old);
        let new_path = self.spool.data(new);
        let from = File::open(&old_path).context("open", &old_path)?;
        let to = self.spool.open_data(new)?;
        let mut buffer = Vec::new();
        for edit in edits.iter() {
            for start in edit.clone().step_by(CHUNK as usize) {
                buffer.resize(CHUNK.min(edit.end - start) as usize, 0);
                from.read_exact_at(&mut buffer, start).context("read", &old_path)?;
                self.disk().write(&to, start, &buffer).context("write", &new_path)?;
            }
        }
        self.disk().sync_data(&to).context("write", &new_path)?;
        self.disk().sync_folder(&self.spool.data_folder())
    }
}

fn as_text(problems: &[Problem]) -> String {
    problems.iter().map(|problem| interpret::describe(problem, "") + "\n").collect()
}
