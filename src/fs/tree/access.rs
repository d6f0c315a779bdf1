//! Who may read the tree: nobody who cannot read its sources.

use std::collections::HashMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::process::{getegid, geteuid};

use crate::storage::{Location, folder_of};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Access {
    pub uid: u32,
    pub gid: u32,
    /// The permission bits: only read bits, until [`Access::showing`] adds others.
    pub mode: u16,
}

impl Access {
    /// Access for the current user alone.
    pub fn private() -> Self {
        Self { uid: geteuid().as_raw(), gid: getegid().as_raw(), mode: 0o400 }
    }

    /// The access to a remote file: public if fetching it takes no credentials, and otherwise
    /// private.
    pub fn of_remote(at: &Location) -> Self {
        Self { mode: if at.store.is_public() { 0o444 } else { 0o400 }, ..Self::private() }
    }

    /// Who can pass through every folder above `path`, and read it.
    fn of_path(path: &Path) -> Self {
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

    /// Adds a source's permission `bits`. That is safe only below a folder whose access is `self`.
    pub fn showing(self, bits: u16) -> Self {
        Self { mode: self.mode | bits, ..self }
    }

    /// The access to show for a companion with access `own` and mode `bits`, under a root with
    /// `self`.
    pub fn of_companion(self, own: Self, bits: u16) -> Self {
        let both = self.and(own);
        let is_guarded_by_root = both.mode == self.mode
            && (both.uid == self.uid || self.mode == 0o444)
            && (both.gid == self.gid || [0o400, 0o444].contains(&self.mode));
        both.showing(if is_guarded_by_root { bits } else { bits & 0o600 })
    }

    pub fn read_only(self) -> Self {
        Self { mode: self.mode & 0o444, ..self }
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

/// The read and write bits of a file, so that a copy made from the mount gets them too.
pub(super) fn bits_of(at: &Location) -> u16 {
    let Some(path) = at.local_path() else { return Access::of_remote(at).mode | 0o200 };
    path.metadata().map_or(0, |status| status.mode() as u16 & 0o666)
}

/// Computes the access to many paths, caching it for each folder.
#[derive(Default)]
pub(super) struct Paths(HashMap<PathBuf, Access>);

impl Paths {
    /// Who can pass through every folder above the file that `path` leads to, and read it.
    pub fn access(&mut self, path: &Path) -> Access {
        let mut path = path.to_owned();
        for _ in 0..40 {
            let Ok(target) = path.read_link() else { break };
            path = folder_of(&path).join(target);
        }
        if path.is_dir() {
            return Access::of_path(&path);
        }
        let folder = self.0.entry(folder_of(&path).to_owned());
        let above = *folder.or_insert_with_key(|folder| Access::of_path(folder));
        Access::of_level(&path).map_or_else(Access::private, |own| own.and(above))
    }
}
