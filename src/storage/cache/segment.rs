//! One file of the cache, which has room for 8 MiB of a remote file.
//!
//! It is sparse. First comes a table with an entry for each page, and then the pages. An entry is
//! the page's CRC-32 and the complement of that, so zeros mean that the page is missing.

use std::fs::File;
use std::io::IoSliceMut;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use super::folder::{self, Folder};
use super::{BLOCK, CacheItem};
use crate::error::{Context, Result};

pub(super) const SEGMENT: u64 = 8 << 20;
/// The number of bytes that one checksum covers.
const PAGE: u64 = 16 << 10;
const ENTRY: u64 = 8;
const TABLE: u64 = SEGMENT / PAGE * ENTRY;
/// The resolution of the last-use time, which is stored as the file's mtime.
const TIME_GRAIN: Duration = Duration::from_mins(1);

/// An open segment file. Its methods take offsets in the remote file, not in the segment.
pub(super) struct Segment<'a> {
    item: &'a CacheItem,
    path: PathBuf,
    file: File,
}

impl<'a> Segment<'a> {
    pub fn open(folder: &Folder, item: &'a CacheItem, number: u64) -> Option<Self> {
        let path = folder.segment(&item.key, number);
        let (file, status) = folder::open_own(&path)?;
        if status.modified().is_ok_and(|used| used + TIME_GRAIN < SystemTime::now()) {
            let _ = file.set_modified(SystemTime::now());
        }
        Some(Self { item, path, file })
    }

    pub fn create(folder: &Folder, item: &'a CacheItem, number: u64) -> Result<Self> {
        let path = folder.segment(&item.key, number);
        Ok(Self { item, file: folder.create(&path, false)?, path })
    }

    /// Computes a page's table entry. The checksum covers the item's key and the page number as
    /// well as the data, so a misplaced page is detected.
    fn entry_of<'b>(&self, page: u64, parts: impl IntoIterator<Item = &'b [u8]>) -> u64 {
        let mut hasher = crc32fast::Hasher::new();
        hasher.update(self.item.key.as_bytes());
        hasher.update(&page.to_le_bytes());
        parts.into_iter().for_each(|part| hasher.update(part));
        let checksum = hasher.finalize();
        u64::from(checksum) | u64::from(!checksum) << 32
    }

    /// Reads the table entries of the pages that `range` touches.
    fn entries(&self, range: &Range<u64>) -> Vec<u64> {
        let mut entries = vec![0; (range.end.div_ceil(PAGE) - range.start / PAGE) as usize];
        // Whatever cannot be read stays zero.
        let _ = self.file.read_at(bytemuck::cast_slice_mut(&mut entries), entry_place(range.start));
        entries
    }

    /// The blocks of `range` that are not stored. `range` must be block-aligned.
    pub fn missing(&self, range: Range<u64>) -> Vec<Range<u64>> {
        let entries = self.entries(&range);
        let starts = range.clone().step_by(BLOCK as usize);
        let blocks = starts.zip(entries.chunks((BLOCK / PAGE) as usize));
        let missing = blocks.filter(|(_, entries)| !entries.iter().all(is_present));
        missing.map(|(start, _)| start..range.end.min(start + BLOCK)).collect()
    }

    /// Fills all of `buffer`, or returns false. A segment that proves damaged is removed.
    pub fn read(&self, offset: u64, buffer: &mut [u8]) -> bool {
        let end = offset + buffer.len() as u64;
        let entries = self.entries(&(offset..end));
        if !entries.iter().all(is_present) {
            return false;
        }
        // The rest of the first and last pages is read only to check them.
        let first = offset / PAGE * PAGE;
        let last = end.next_multiple_of(PAGE).min(self.item.size);
        let mut before = vec![0; (offset - first) as usize];
        let mut after = vec![0; (last - end) as usize];
        let mut parts = [&mut before[..], buffer, &mut after].map(IoSliceMut::new);
        let count = rustix::io::preadv(&self.file, &mut parts, data_place(first));
        let is_intact = |(&entry, page): (&u64, u64)| {
            let parts = [(first, &before[..]), (offset, buffer), (end, &after)];
            let shares = parts.map(|(start, bytes)| {
                let place = |at: u64| (at.saturating_sub(start) as usize).min(bytes.len());
                &bytes[place(page * PAGE)..place((page + 1) * PAGE)]
            });
            self.entry_of(page, shares) == entry
        };
        let is_good = count == Ok((last - first) as usize)
            && entries.iter().zip(first / PAGE..).all(is_intact);
        if !is_good {
            let _ = folder::remove(&self.path);
        }
        is_good
    }

    /// Stores a block and its checksums. The data goes first, so that another process never finds
    /// an entry without its page.
    pub fn write(&self, offset: u64, block: &[u8]) -> Result<()> {
        let pages = block.chunks(PAGE as usize).zip(offset / PAGE..);
        let entries: Vec<_> = pages.map(|(bytes, page)| self.entry_of(page, [bytes])).collect();
        self.file.write_all_at(block, data_place(offset)).context("write", &self.path)?;
        let table = bytemuck::cast_slice(&entries);
        self.file.write_all_at(table, entry_place(offset)).context("write", &self.path)
    }
}

#[expect(clippy::trivially_copy_pass_by_ref, reason = "it is given to `all`")]
fn is_present(entry: &u64) -> bool {
    *entry as u32 == !(entry >> 32) as u32
}

fn entry_place(offset: u64) -> u64 {
    offset % SEGMENT / PAGE * ENTRY
}

fn data_place(offset: u64) -> u64 {
    TABLE + offset % SEGMENT
}
