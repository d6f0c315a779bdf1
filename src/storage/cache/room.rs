//! Keeping a cache within its size.
//!
//! Adding up thousands of files for each block would be slow. So whoever stores something appends
//! to the *tally*, a file whose length stands for the cache's size. Only once that nears the limit
//! are the files added up, and those that were used longest ago removed.

use std::fs::File;
use std::io::Write;

use super::claim::Claim;
use super::folder::{self, Folder, TALLY};
use crate::error::{Context, Error, Result, in_units, shown};

/// What one byte of the tally stands for.
const UNIT: u64 = 16 << 10;
/// A cache leaves this much of its disk free, or a twentieth of a small disk.
const RESERVE: u64 = 1_000_000_000;

pub(super) struct Room<'a> {
    folder: &'a Folder,
    tally: File,
    limit: u64,
}

impl<'a> Room<'a> {
    /// Fails if the disk is nearly full: the user's own files need it more.
    pub fn open(folder: &'a Folder, limit: u64) -> Result<Self> {
        let disk = rustix::fs::statvfs(&folder.path).context("inspect", &folder.path)?;
        let (free, size) = (disk.f_bavail * disk.f_frsize, disk.f_blocks * disk.f_frsize);
        if free < RESERVE.min(size / 20) {
            let (path, free) = (shown(&folder.path), in_units(free));
            return Err(Error::invalid(format!("the disk of {path} has only {free} free")));
        }
        Ok(Self { folder, tally: folder.create(TALLY, true)?, limit })
    }

    /// Returns whether `bytes` more may be stored.
    pub fn take(&mut self, bytes: u64) -> Result<bool> {
        // The limit has some slack, which the segments' tables come out of.
        let units = bytes.div_ceil(UNIT);
        if (self.counted()? + units) * UNIT > self.limit / 20 * 19
            && let Some(_claim) = Claim::of_eviction(self.folder)?
        {
            self.evict()?;
        }
        if (self.counted()? + units) * UNIT > self.limit {
            return Ok(false);
        }
        self.tally.write_all(&vec![0; units as usize]).context("write in", &self.folder.path)?;
        Ok(true)
    }

    fn counted(&self) -> Result<u64> {
        Ok(self.tally.metadata().context("inspect", &self.folder.path)?.len())
    }

    /// Records go last: they are small, and without them nothing opens offline.
    fn evict(&self) -> Result<()> {
        let (before, mut all) = (self.counted()?, self.folder.contents()?);
        all.sort_by_key(|each| (each.is_record, each.used));
        let mut total: u64 = all.iter().map(|each| each.bytes).sum();
        for each in all {
            if total <= self.limit / 20 * 17 {
                break;
            }
            folder::remove(&each.path)?;
            total -= each.bytes;
        }
        let added_meanwhile = self.counted()?.saturating_sub(before);
        let units = total.div_ceil(UNIT) + added_meanwhile;
        self.tally.set_len(units).context("write in", &self.folder.path)
    }
}
