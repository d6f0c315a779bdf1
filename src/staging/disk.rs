//! File system calls with the tolerance that every step of a commit needs.

use std::fs::File;
use std::io::ErrorKind;
use std::path::Path;

use crate::error::{Context, Result};

pub(super) fn sync_folder(path: &Path) -> Result<()> {
    match File::open(path).and_then(|folder| folder.sync_all()) {
        // Some network file systems have no such call.
        Err(cause) if cause.raw_os_error() == Some(libc::EINVAL) => Ok(()),
        result => result.context("sync", path),
    }
}

/// Removes a file or a folder, if it is there.
pub(super) fn remove(path: &Path) -> Result<()> {
    let removed = path.symlink_metadata().and_then(|status| {
        if status.is_dir() { std::fs::remove_dir_all(path) } else { std::fs::remove_file(path) }
    });
    match removed {
        Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(()),
        result => result.context("remove", path),
    }
}
