//! How large a local file system is, and how much of it is free.

use std::fs::File;
use std::path::Path;

use rustix::fs::StatVfs;

/// The space of one file system at one moment, in bytes.
pub(crate) struct Space {
    /// The file system id, or zero if it has none.
    id: u64,
    pub size: u64,
    /// The free bytes available to any user.
    pub available: u64,
    /// The free bytes available to this process, which for root include the reserved blocks.
    pub free: u64,
}

impl Space {
    /// The space of the file system at `path`, or `None` if it does not report any.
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

    /// Whether both draw on the same disk space. A container's overlay and a btrfs subvolume have
    /// their own ids, so they are matched by their size and free space.
    pub fn is_same(&self, other: &Self) -> bool {
        (self.id != 0 && self.id == other.id)
            || (self.size == other.size && self.free.abs_diff(other.free) < self.size / 1000)
    }
}
