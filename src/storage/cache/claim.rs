//! File locks that keep processes sharing a cache from doing the same work twice.
//!
//! A claim is a lock on some bytes of one empty file, so it ends with its process. No read depends
//! on one for its correctness.

use std::fs::File;
use std::ops::Range;
use std::os::fd::AsRawFd;

use super::BLOCK;
use super::folder::{Folder, LOCKS};
use crate::error::{Context, Result};

pub(in crate::storage) struct Claim {
    file: File,
    bytes: Range<u64>,
}

impl Claim {
    /// Locks `range` of the item `key` for fetching. `None` if part of it is already locked.
    pub(super) fn of_range(folder: &Folder, key: &str, range: &Range<u64>) -> Result<Option<Self>> {
        let base = 1 + (u64::from(crc32fast::hash(key.as_bytes())) << 30);
        Self::take(folder, base + range.start / BLOCK..base + range.end.div_ceil(BLOCK))
    }

    /// Takes the eviction lock. `None` if another thread or process is evicting.
    pub(super) fn of_eviction(folder: &Folder) -> Result<Option<Self>> {
        Self::take(folder, 0..1)
    }

    fn take(folder: &Folder, bytes: Range<u64>) -> Result<Option<Self>> {
        let claim = Self { file: folder.create(LOCKS, false)?, bytes };
        match claim.set(libc::F_WRLCK as _) {
            Err(cause) if cause.kind() == std::io::ErrorKind::WouldBlock => Ok(None),
            locked => locked.map(|()| Some(claim)).context("lock", &folder.path.join(LOCKS)),
        }
    }

    fn set(&self, kind: libc::c_short) -> std::io::Result<()> {
        let lock = libc::flock {
            l_type: kind,
            l_whence: libc::SEEK_SET as _,
            l_start: self.bytes.start as _,
            l_len: (self.bytes.end - self.bytes.start) as _,
            l_pid: 0,
        };
        // SAFETY: the descriptor is open, and the call only reads `lock`.
        match unsafe { libc::fcntl(self.file.as_raw_fd(), libc::F_OFD_SETLK, &raw const lock) } {
            0 => Ok(()),
            _ => Err(std::io::Error::last_os_error()),
        }
    }
}

impl Drop for Claim {
    // Closing the file would not be enough if a forked child had it open too.
    fn drop(&mut self) {
        let _ = self.set(libc::F_UNLCK as _);
    }
}
