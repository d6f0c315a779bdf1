//! Copying content into a file, as fast as the file system allows.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

use crate::checkpoint::content::{Progress, Shared};
use crate::error::{Context, Result};

const CHUNK: u64 = 1 << 20;
/// The most that is copied before the disk is told to start on it.
const STRETCH: u64 = 32 << 20;

/// `name` is what errors call the file.
pub(super) fn copy(
    content: &Shared,
    file: &File,
    name: &Path,
    progress: Progress<'_>,
) -> Result<()> {
    let (mut offset, mut started, total) = (0, 0, content.len());
    let mut buffer = vec![0; CHUNK.min(total) as usize];
    let mut kernel = kernel::Copier::default();
    while offset < total {
        progress(offset, total)?;
        let mut length = kernel.copy(content, offset, file, name)?;
        if length == 0 {
            // Ending on a whole chunk lets the kernel take over again.
            length = (CHUNK - offset % CHUNK).min(total - offset);
            let chunk = &mut buffer[..length as usize];
            content.read_at(offset, chunk)?;
            file.write_all_at(chunk, offset).context("write", name)?;
        }
        offset += length;
        if offset - started >= STRETCH {
            kernel::start_writing(file, started..offset);
            started = offset;
        }
    }
    progress(total, total)
}

#[cfg(target_os = "linux")]
mod kernel {
    use std::ops::Range;
    use std::os::fd::AsRawFd;
    use std::sync::Arc;

    use rustix::io::Errno;

    use super::{CHUNK, Context, File, Path, Result, STRETCH, Shared};
    use crate::format::layout::BLOCK;

    #[derive(Default)]
    pub(super) struct Copier {
        is_unsupported: bool,
    }

    impl Copier {
        /// Has the kernel copy from `offset` on, and says how much. XFS and Btrfs then share
        /// the extents, but only whole blocks; unaligned, the call is slower than our own loop.
        pub fn copy(
            &mut self,
            content: &Shared,
            offset: u64,
            to: &File,
            name: &Path,
        ) -> Result<u64> {
            let is_possible = !self.is_unsupported && offset.is_multiple_of(BLOCK);
            let first = is_possible.then(|| content.extent(offset)).flatten();
            let Some(mut run) = first.filter(|run| run.offset.is_multiple_of(BLOCK)) else {
                return Ok(0);
            };
            while run.length < STRETCH
                && offset + run.length < content.len()
                && let Some(next) = content.extent(offset + run.length)
                && Arc::ptr_eq(&next.file, &run.file)
                && next.offset == run.offset + run.length
            {
                run.length += next.length;
            }
            let length = run.length.min(STRETCH) / CHUNK * CHUNK;
            if length == 0 {
                return Ok(0);
            }
            let (from, at) = (&mut run.offset, &mut { offset });
            let copied = rustix::fs::copy_file_range(
                &run.file.handle,
                Some(from),
                to,
                Some(at),
                length as usize,
            );
            run.file.check_unchanged()?;
            match copied {
                Err(Errno::XDEV | Errno::INVAL | Errno::NOSYS | Errno::OPNOTSUPP | Errno::PERM) => {
                    self.is_unsupported = true;
                    Ok(0)
                }
                result => Ok(result.context("write", name)? as u64),
            }
        }
    }

    /// Overlaps the disk's work with ours. Any failure shows again in the final fsync.
    pub(super) fn start_writing(file: &File, range: Range<u64>) {
        let (start, length) = (range.start as i64, (range.end - range.start) as i64);
        // SAFETY: the descriptor is open, and the call touches no memory of ours.
        unsafe {
            libc::sync_file_range(file.as_raw_fd(), start, length, libc::SYNC_FILE_RANGE_WRITE)
        };
    }
}

#[cfg(not(target_os = "linux"))]
mod kernel {
    use super::{File, Path, Result, Shared};

    #[derive(Default)]
    pub(super) struct Copier {}

    impl Copier {
        #[expect(clippy::unused_self, clippy::unnecessary_wraps, reason = "as on Linux")]
        pub fn copy(&mut self, _: &Shared, _: u64, _: &File, _: &Path) -> Result<u64> {
            Ok(0)
        }
    }

    pub(super) fn start_writing(_: &File, _: std::ops::Range<u64>) {}
}
