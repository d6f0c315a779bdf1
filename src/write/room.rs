//! Refusing an output that cannot fit, before it fills the disk.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use bytesize::ByteSize;
use serde::Serialize;

use super::copy;
use crate::error::{Error, Kind, Result, shown};
use crate::storage::folder_of;
use crate::tensor::content::{ContentRef, Extent};

/// Fails if there is surely no room for `contents` beside `out`.
pub(crate) fn check(contents: &[&ContentRef], out: &Path) -> Result<()> {
    check_in(contents, folder_of(out), out)
}

/// The same for files that go in `folder`.
pub(crate) fn check_in(contents: &[&ContentRef], folder: &Path, out: &Path) -> Result<()> {
    let total = contents.iter().map(|content| content.len()).sum();
    if free_bytes(folder).is_none_or(|free| free >= total) {
        return Ok(());
    }
    Room::of(contents, folder).check(out)
}

/// In bytes.
#[derive(Clone, Copy, Serialize)]
pub(crate) struct Room {
    /// Without the blocks that the new files can share with their source.
    pub needed: u64,
    /// `None` on a file system that does not say.
    pub free: Option<u64>,
}

impl Room {
    pub fn of(contents: &[&ContentRef], folder: &Path) -> Self {
        let mut is_shared = HashMap::new();
        let mut is_shared = |run: &Extent| {
            *is_shared
                .entry(Arc::as_ptr(&run.blob).addr())
                .or_insert_with(|| can_share(run, folder))
        };
        let mut needed = 0;
        for content in contents {
            needed += content.len();
            if content.inputs().iter().any(&mut is_shared) {
                let runs = copy::shareable_runs(content).into_iter();
                needed -= runs.filter(&mut is_shared).map(|run| run.length).sum::<u64>();
            }
        }
        Self { needed, free: free_bytes(folder) }
    }

    pub fn check(self, out: &Path) -> Result<()> {
        let Self { needed, free } = self;
        let Some(free) = free.filter(|&free| free < needed) else { return Ok(()) };
        let [needed, free, lacking] =
            [needed, free, needed - free].map(|bytes| ByteSize(bytes).display().si());
        let cause = Error::errno(libc::ENOSPC);
        let message =
            format!("cannot write {}: {cause}: it needs {needed}, and {free} are free", shown(out));
        Err(Error::new(Kind::Os(libc::ENOSPC), message)
            .with_hint(format!("free at least {lacking} on that file system")))
    }
}

fn free_bytes(folder: &Path) -> Option<u64> {
    let space = rustix::fs::statvfs(folder).ok().filter(|space| space.f_blocks > 0)?;
    let blocks = if rustix::process::geteuid().is_root() { space.f_bfree } else { space.f_bavail };
    Some(blocks.saturating_mul(space.f_frsize))
}

/// Whether a file in `folder` can share the blocks of the file that `run` is in. Only trying tells.
#[cfg(target_os = "linux")]
fn can_share(run: &Extent, folder: &Path) -> bool {
    use std::os::fd::AsRawFd;
    let range = libc::file_clone_range {
        src_fd: run.blob.descriptor().map_or(-1, |file| file.as_raw_fd().into()),
        src_offset: 0,
        src_length: crate::format::layout::BLOCK,
        dest_offset: 0,
    };
    // SAFETY: both descriptors are open, and the call only reads `range`.
    tempfile::tempfile_in(folder).is_ok_and(
        |trial| unsafe { libc::ioctl(trial.as_raw_fd(), libc::FICLONERANGE, &range) } == 0,
    )
}

#[cfg(not(target_os = "linux"))]
fn can_share(_: &Extent, _: &Path) -> bool {
    false
}
