//! A thread's own opening of the file that it is reading.
//!
//! Linux reads ahead for each opening of a file. Threads that share one keep resetting that, so the
//! disk gets smaller requests, and later.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use crate::error::{Context, Result};
use crate::storage::BlobRef;
use crate::tensor::checked;
use crate::tensor::content::ContentRef;

/// The blob that was read last, and its file, if that could be opened again.
#[derive(Default)]
pub(super) struct OwnHandle(Option<(BlobRef, Option<File>)>);

impl OwnHandle {
    /// Gives what `content.read_at` would.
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

/// Not by its path, which may lead to another file by now. A duplicate would share the read-ahead.
fn reopen(blob: &BlobRef) -> Option<File> {
    let file = File::open(format!("/proc/self/fd/{}", blob.descriptor()?.as_raw_fd())).ok()?;
    #[cfg(target_os = "linux")]
    let _ = rustix::fs::fadvise(&file, 0, None, rustix::fs::Advice::Sequential);
    Some(file)
}
