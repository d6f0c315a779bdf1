//! Checking free space before an output is written, and evicting cached data to make it fit.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use bytesize::ByteSize;
use serde::Serialize;

use super::copy;
use super::headroom::{lack, make_room};
use crate::error::{Error, Kind, Result};
use crate::storage::space::Space;
use crate::storage::{cache, folder_of};
use crate::tensor::content::{ContentRef, Extent};
use crate::text::shown;

/// Makes room for `contents` beside `out`, or fails if there is surely none.
pub(crate) fn check(contents: &[&ContentRef], out: &Path) -> Result<()> {
    check_in(contents, folder_of(out), out)
}

/// Like [`check`], for files that go in `folder`.
pub(crate) fn check_in(contents: &[&ContentRef], folder: &Path, out: &Path) -> Result<()> {
    let total = contents.iter().map(|content| content.len()).sum();
    let Some(space) = Space::at(folder).filter(|space| lack(space, total) > 0) else {
        return Ok(());
    };
    let room = Room::of(contents, folder);
    room.check(out)?;
    make_room(&space, room.needed);
    Ok(())
}

/// The disk space that an output needs and the space available, in bytes.
#[derive(Clone, Copy, Serialize)]
pub(crate) struct Room {
    /// The size of the new files, less the blocks that they can share with their source.
    pub needed: u64,
    /// The free space plus what the cache could free. `None` if the file system does not report it.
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
        let free = Space::at(folder).map(|space| space.free + cache::reclaimable(&space));
        Self { needed, free }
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
