//! Who may read the tree: nobody who cannot read its sources.

use std::os::unix::fs::MetadataExt;

use rustix::process::{getegid, geteuid};

use crate::checkpoint::storage::StoredFile;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Access {
    pub uid: u32,
    pub gid: u32,
    /// Read bits only.
    pub mode: u16,
}

impl Access {
    /// Ours alone.
    pub fn private() -> Self {
        Self { uid: geteuid().as_raw(), gid: getegid().as_raw(), mode: 0o400 }
    }

    pub fn of<'a>(files: impl IntoIterator<Item = &'a StoredFile>) -> Self {
        files.into_iter().map(Self::of_file).reduce(Self::and).unwrap_or_else(Self::private)
    }

    fn of_file(file: &StoredFile) -> Self {
        // Under an ACL the mode bits do not say who may read.
        let has_acl = rustix::fs::fgetxattr(&file.handle, "system.posix_acl_access", &mut [0; 0]);
        let mode = if has_acl.is_ok() { 0o400 } else { file.status.mode() as u16 & 0o044 | 0o400 };
        // Root can read anything, so its mounts keep the file's owner.
        let uid = if geteuid().is_root() { file.status.uid() } else { geteuid().as_raw() };
        Self { uid, gid: file.status.gid(), mode }
    }

    /// What both allow.
    pub fn and(self, other: Self) -> Self {
        let mode = match self.mode & other.mode {
            mode if self.gid == other.gid || mode == 0o444 => mode,
            _ => 0o400,
        };
        let uid = if self.uid == other.uid { self.uid } else { geteuid().as_raw() };
        Self { uid, gid: self.gid, mode }
    }
}
