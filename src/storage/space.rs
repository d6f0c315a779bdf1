//! How large a local file system is, and how much of it is free.

use std::fs::File;
use std::path::Path;

use rustix::fs::StatVfs;

/// The space of one file system at one moment, in bytes.
pub(crate) struct Space {
    /// Zero if it has none.
    id: u64,
    pub size: u64,
    /// What any user may fill.
    pub available: u64,
    /// What this process may fill, which for root is more.
    pub free: u64,
}

impl Space {
    /// `None` on a file system that does not say.
    pub fn at(path: &Path) -> Option<Self> {
        Self::new(&rustix::fs::statvfs(path).ok()?)
    }

    pub fn of(file: &File) -> Option<Self> {
        Self::new(&rustix::fs::fstatvfs(file).ok()?)
    }

    fn new(status: &StatVfs) -> Option<Self> {
        let bytes = |blocks: u64| blocks.saturating_mul(status.f_frsize);
        let size = bytes(status.f_blocks);
        let available = bytes(status.f_bavail);
        let is_root = rustix::process::geteuid().is_root();
        let free = if is_root { bytes(status.f_bfree) } else { available };
        (size > 0).then_some(Self { id: status.f_fsid, size, available, free })
    }

    /// Whether freeing some of one frees some of the other. A container's overlay and a btrfs
    /// subvolume have ids of their own, so only their figures give them away.
    pub fn is_same(&self, other: &Self) -> bool {
        (self.id != 0 && self.id == other.id)
            || (self.size == other.size && self.free.abs_diff(other.free) < self.size / 1000)
    }
}
