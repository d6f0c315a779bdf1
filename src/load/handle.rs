//! A separate open file description for each reading thread.
//!
//! Linux tracks read-ahead for each open file description. Threads that share one keep resetting
//! it, so the disk gets smaller requests, and later.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use crate::error::{Context, Result};
use crate::storage::BlobRef;
use crate::tensor::checked;
use crate::tensor::content::ContentRef;

/// The blob that a thread read last, and its own `File` for it, if it could be reopened.
#[derive(Default)]
pub(super) struct ThreadFile(Option<(BlobRef, Option<File>)>);

impl ThreadFile {
    /// Reads like `content.read_at`, through this thread's own file where possible.
    pub fn read_at(&mut self, content: &ContentRef, offset: u64, buffer: &mut [u8]) -> Result<()> {
        let Some(run) = content.plain() else { return content.read_at(offset, buffer) };
        self.0.take_if(|(blob, _)| !Arc::ptr_eq(blob, &run.blob));
        let (blob, file) = self.0.get_or_insert_with(|| (run.blob.clone(), reopen(&run.blob)));
        let Some(file) = file else { return content.read_at(offset, buffer) };
        let read = file.read_exact_at(buffer, run.offset + offset);
        blob.check_unchanged()?;
        read.context("read", &blob.location().path)?;
        checked::note_read(content, offset, buffer)
    }
}

/// Reopens a blob through `/proc/self/fd`. Its path may name another file by now, and a `dup` would
/// share the read-ahead state.
fn reopen(blob: &BlobRef) -> Option<File> {
    let file = File::open(format!("/proc/self/fd/{}", blob.descriptor()?.as_raw_fd())).ok()?;
    #[cfg(target_os = "linux")]
    let _ = rustix::fs::fadvise(&file, 0, None, rustix::fs::Advice::Sequential);
    Some(file)
}
