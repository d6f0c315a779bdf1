//! The modes of new files. As with `cp`, a copy is no more readable than what it was made from.

use std::fs::{File, Permissions};
use std::io::ErrorKind;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;

use crate::error::{Context, Result};
use crate::storage::{BlobRef, Location};
use crate::tensor::content::ContentRef;

/// The permission bits that a new file or folder may have, before the umask. Several limits collect
/// into the strictest.
#[derive(Clone, Copy)]
pub(crate) struct ModeLimit(u32);

impl ModeLimit {
    const NONE: Self = Self(0o777);

    /// The limit for a copy of a file with `mode`. The owner may do anything, and the group and
    /// others may write only if they may read.
    pub fn of_mode(mode: u32) -> Self {
        Self(0o700 | (mode & 0o055) | ((mode & 0o044) >> 1))
    }

    pub fn of_path(path: &Path) -> Self {
        path.metadata().map_or(Self::NONE, |status| Self::of_mode(status.mode()))
    }

    pub fn of_location(at: &Location) -> Self {
        at.local_path().map_or(Self::NONE, Self::of_path)
    }

    /// The limit for a copy of `blob`. Its descriptor is preferred, since the file may have moved.
    pub fn of_blob(blob: &BlobRef) -> Self {
        match blob.descriptor().map(rustix::fs::fstat) {
            // A mode has 16 bits on macOS, and 32 on Linux.
            Some(Ok(status)) => Self::of_mode(u64::from(status.st_mode) as u32),
            _ => Self::of_location(blob.location()),
        }
    }

    pub fn of_content(content: &ContentRef) -> Self {
        content.inputs().iter().map(|input| Self::of_blob(&input.blob)).collect()
    }

    pub fn and(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }

    /// Removes from `file` any permissions beyond this limit. A failure, as on FAT, is ignored.
    pub fn restrict(self, file: &File) {
        if let Ok(status) = file.metadata() {
            let _ = file.set_permissions(Permissions::from_mode(status.mode() & self.0));
        }
    }

    pub fn file_mode(self) -> u32 {
        self.0 & 0o666
    }

    pub fn folder_mode(self) -> u32 {
        self.0
    }
}

impl FromIterator<Self> for ModeLimit {
    fn from_iter<I: IntoIterator<Item = Self>>(limits: I) -> Self {
        limits.into_iter().fold(Self::NONE, Self::and)
    }
}

/// Gives `new` the mode and, where we may, the owner of `old`, if there is one.
pub(crate) fn pass_on_permissions(old: &Path, new: &Path) -> Result<()> {
    let old = match old.metadata() {
        Err(cause) if cause.kind() == ErrorKind::NotFound || old.is_symlink() => return Ok(()),
        result => result.context("inspect", old)?,
    };
    let _ = std::os::unix::fs::chown(new, Some(old.uid()), Some(old.gid()))
        .or_else(|_| std::os::unix::fs::chown(new, None, Some(old.gid())));
    match std::fs::set_permissions(new, old.permissions()) {
        // As on FAT, where files have no modes of their own.
        Err(cause)
            if matches!(cause.kind(), ErrorKind::PermissionDenied | ErrorKind::Unsupported) =>
        {
            Ok(())
        }
        result => result.context("set the mode of", new),
    }
}
