//! Who may read the tree: nobody who cannot read its sources.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::process::{getegid, geteuid};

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

    /// Who can pass through every folder above `path`, and read it.
    pub fn of_path(path: &Path) -> Self {
        let Ok(path) = path.canonicalize() else { return Self::private() };
        let levels =
            path.ancestors().map(|each| Self::of_level(each).unwrap_or_else(Self::private));
        levels.reduce(Self::and).unwrap_or_else(Self::private)
    }

    fn of_level(path: &Path) -> Option<Self> {
        let status = path.metadata().ok()?;
        let bits = status.mode() as u16;
        let mode = if status.is_dir() { (bits & 0o011) << 2 } else { bits & 0o044 };
        // Under an ACL the mode bits do not say who may read.
        let has_acl = rustix::fs::getxattr(path, "system.posix_acl_access", &mut [0_u8; 0]).is_ok();
        // Root can read anything, so its mounts keep the file's owner.
        let uid = if geteuid().is_root() { status.uid() } else { geteuid().as_raw() };
        Some(Self { uid, gid: status.gid(), mode: if has_acl { 0o400 } else { mode | 0o400 } })
    }

    /// What both allow.
    pub fn and(self, other: Self) -> Self {
        match (self.mode, other.mode) {
            (_, 0o444) => self,
            (0o444, _) => other,
            _ => Self {
                uid: if self.uid == other.uid { self.uid } else { geteuid().as_raw() },
                gid: self.gid,
                mode: if self.gid == other.gid { self.mode & other.mode } else { 0o400 },
            },
        }
    }
}
