//! Keeping a cache within its size.
//!
//! Adding up thousands of files for each block would be slow. So whoever stores something appends
//! to the *tally*, a file whose length stands for the cache's size. Only once that nears the limit
//! are the files added up, and those that were used longest ago removed.

use std::fs::File;
use std::io::Write;

use super::claim::Claim;
use super::folder::{self, Folder, TALLY};
use crate::error::{Context, Error, Result};
use crate::storage::space::Space;
use crate::text::{in_units, shown};

/// The cached bytes that one byte of the tally stands for.
const UNIT: u64 = 16 << 10;
/// A cache leaves this much of its disk free, or a twentieth of a small disk.
const RESERVE: u64 = 1_000_000_000;

pub(super) struct Room<'a> {
    folder: &'a Folder,
    tally: File,
    limit: u64,
}

impl<'a> Room<'a> {
    pub fn open(folder: &'a Folder, limit: u64) -> Result<Self> {
        Ok(Self { folder, tally: folder.create(TALLY, true)?, limit })
    }

    /// Reserves `bytes` in the cache, evicting if necessary, and returns whether they fit. Fails if
    /// the disk is nearly full, to leave the space for the user's own files.
    pub fn take(&mut self, bytes: u64) -> Result<bool> {
        if let Some(disk) = Space::of(&self.tally)
            && disk.available < RESERVE.min(disk.size / 20)
        {
            let path = shown(&self.folder.path);
            let free = in_units(disk.available);
            return Err(Error::invalid(format!("the disk of {path} has only {free} free")));
        }
        // Evict at 95% of the limit. The slack covers the segments' checksum tables.
        let units = bytes.div_ceil(UNIT);
        if (counted(&self.tally, self.folder)? + units) * UNIT > self.limit / 20 * 19
            && let Some(_claim) = Claim::of_eviction(self.folder)?
        {
            evict(self.folder, |_| self.limit / 20 * 17)?;
        }
        if (counted(&self.tally, self.folder)? + units) * UNIT > self.limit {
            return Ok(false);
        }
        self.tally.write_all(&vec![0; units as usize]).context("write in", &self.folder.path)?;
        Ok(true)
    }
}

fn counted(tally: &File, folder: &Folder) -> Result<u64> {
    Ok(tally.metadata().context("inspect", &folder.path)?.len())
}

/// Evicts the least recently used files until the cache's size is at most `goal(current size)`, and
/// returns the bytes freed. Records go last: they are small, and are needed to open a source
/// offline.
pub(super) fn evict(folder: &Folder, goal: impl FnOnce(u64) -> u64) -> Result<u64> {
    let before = folder.path.join(TALLY).metadata().map_or(0, |status| status.len());
    let mut all = folder.contents()?;
    all.sort_by_key(|each| (each.is_record, each.used));
    let total: u64 = all.iter().map(|each| each.bytes).sum();
    let excess = total.saturating_sub(goal(total));
    let mut freed = 0;
    for each in all {
        if freed >= excess {
            break;
        }
        folder::remove(&each.path)?;
        freed += each.bytes;
    }
    folder.prepare()?;
    let tally = folder.create(TALLY, true)?;
    let added_meanwhile = counted(&tally, folder)?.saturating_sub(before);
    let units = (total - freed).div_ceil(UNIT) + added_meanwhile;
    tally.set_len(units).context("write in", &folder.path)?;
    Ok(freed)
}
