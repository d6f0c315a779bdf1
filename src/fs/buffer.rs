//! The memory that reads are answered from.
//!
//! The kernel pins a reply 4 KiB at a time, which is quicker within a huge page.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use memmap2::MmapMut;
use parking_lot::Mutex;

use crate::error::{Error, Result};
use crate::tensor::ahead::ReadAhead;
use crate::tensor::content::ContentRef;

/// The size of the largest request, and the block size that tools are told to use. It is the kernel's
/// usual limit (`fs.fuse.max_pages_limit`), which large folios cannot exceed either.
pub(super) const REQUEST_BYTES: u32 = 1 << 20;
const HUGE_PAGE: usize = 2 << 20;

/// The pool of free buffers. It is a stack, so that a reused buffer is still in the CPU's cache.
static SPARE: Mutex<Vec<&'static mut [u8]>> = Mutex::new(Vec::new());
static IN_USE: AtomicUsize = AtomicUsize::new(0);

pub(super) struct Buffer {
    memory: &'static mut [u8],
    length: usize,
}

impl Buffer {
    /// Reads `size` bytes; fewer only at the end of the content.
    pub fn fetch(
        content: &ContentRef,
        offset: u64,
        size: usize,
        ahead: Option<&ReadAhead>,
    ) -> Result<Self> {
        let length = content.len().saturating_sub(offset).min(size as u64) as usize;
        let buffer = Self { memory: take_memory()?, length };
        IN_USE.fetch_add(1, Relaxed);
        let bytes = buffer.memory.get_mut(..length).ok_or_else(|| Error::errno(libc::EINVAL))?;
        match ahead {
            Some(ahead) => ahead.read(&**content, offset, bytes, 0)?,
            None if length > 0 => content.read_at(offset, bytes)?,
            None => {}
        }
        Ok(buffer)
    }

    pub fn in_use() -> usize {
        IN_USE.load(Relaxed)
    }

    pub fn bytes(&self) -> &[u8] {
        &self.memory[..self.length]
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        SPARE.lock().push(std::mem::take(&mut self.memory));
        IN_USE.fetch_sub(1, Relaxed);
    }
}

/// Takes a buffer from the pool, which grows to the peak number in use and is never freed.
fn take_memory() -> Result<&'static mut [u8]> {
    let mut spare = SPARE.lock();
    if spare.is_empty()
        && let Ok(page) = MmapMut::map_anon(HUGE_PAGE)
    {
        #[cfg(target_os = "linux")]
        let _ = page.advise(memmap2::Advice::HugePage);
        spare.extend(Box::leak(Box::new(page)).chunks_exact_mut(REQUEST_BYTES as usize));
    }
    spare.pop().ok_or_else(|| Error::errno(libc::ENOMEM))
}
