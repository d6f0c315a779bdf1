//! Tensors in host memory: read into an allocation, memory-mapped, or borrowed from Python.

use std::cell::RefCell;
use std::collections::HashMap;
use std::os::fd::BorrowedFd;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use memmap2::{MmapOptions, MmapRaw};
use rangemap::RangeSet;

use super::buffer::{Address, Buffer, Memory};
use super::fill;
use crate::error::{Context, Error, Kind, Result};
use crate::format::sniff;
use crate::storage::{Blob, BlobRef, mount_table};
use crate::tensor::Tensor;
use crate::tensor::checked::{Slices, verify};
use crate::tensor::content::{self, Extent, Progress};

/// Below this size, reading costs less than mapping.
const WORTH_MAPPING: u64 = 64 << 10;
/// The most live mappings. Linux allows 65,530 by default, and allocation fails once they are used.
const MAX_MAPPINGS: usize = 30_000;
static MAPPINGS: AtomicUsize = AtomicUsize::new(0);

/// Memory that stays valid for as long as its owner is kept.
pub(crate) struct Held<T> {
    pub address: usize,
    pub _owner: T,
}

impl<T: Send + Sync> Memory for Held<T> {
    fn place(&self) -> Address {
        Address::Host(self.address)
    }
}

/// Wraps host memory at `address` as a `Buffer` that keeps `owner` alive.
///
/// # Safety
/// `owner` keeps `nbytes` from `address` valid.
unsafe fn buffer(address: usize, owner: impl Send + Sync + 'static, nbytes: u64) -> Buffer {
    // SAFETY: the caller vouches for it.
    unsafe { Buffer::new(Arc::new(Held { address, _owner: owner }), nbytes) }
}

/// Allocates zeroed host memory, aligned for any dtype and any vector instruction.
fn allocate(nbytes: u64) -> Result<Buffer> {
    const ALIGNMENT: usize = 64;
    const HUGE_PAGE: usize = 2 << 20;
    let length = nbytes as usize;
    if length < HUGE_PAGE {
        let mut bytes = vec![0_u8; length + ALIGNMENT];
        let address = (bytes.as_mut_ptr() as usize).next_multiple_of(ALIGNMENT);
        // SAFETY: the vector has room for the padding too.
        return Ok(unsafe { buffer(address, bytes, nbytes) });
    }
    // Page faults are most of the cost of a read from the cache, so ask for huge pages.
    let map = MmapOptions::new().len(length + HUGE_PAGE).map_anon().map_err(|_| {
        Error::new(Kind::OutOfMemory, format!("cannot allocate {nbytes} bytes"))
            .with_hint("read slices of the tensor, or use the mmap backend")
    })?;
    let map = MmapRaw::from(map);
    let start = map.as_ptr().align_offset(HUGE_PAGE);
    #[cfg(target_os = "linux")]
    let _ = map.advise_range(memmap2::Advice::HugePage, start, length);
    // SAFETY: the mapping has room for the padding too.
    Ok(unsafe { buffer(map.as_mut_ptr() as usize + start, map, nbytes) })
}

/// How tensors are to be mapped.
#[derive(Clone, Copy)]
pub(crate) struct Mapped {
    /// Whether to map copy-on-write. Otherwise the mapping is shared and read-only.
    pub writable: bool,
    /// Whether to map a tensor even if its file offset is not aligned for its dtype.
    pub unaligned: bool,
}

struct Mapping {
    map: MmapRaw,
    /// The file offset at which the mapping starts.
    offset: u64,
}

impl Drop for Mapping {
    fn drop(&mut self) {
        MAPPINGS.fetch_sub(1, Relaxed);
    }
}

fn map(run: &Extent, file: BorrowedFd<'_>, writable: bool) -> Result<Mapping> {
    let mut options = MmapOptions::new();
    options.offset(run.offset).len(run.length as usize).no_reserve_swap();
    let map = if writable {
        // SAFETY: the mapping becomes a raw one at once, so Rust assumes nothing of its bytes.
        unsafe { options.map_copy(&file) }.map(MmapRaw::from)
    } else {
        options.map_raw_read_only(&file)
    };
    let map = map.context("map", &run.blob.location().path)?;
    MAPPINGS.fetch_add(1, Relaxed);
    Ok(Mapping { map, offset: run.offset })
}

/// The reasons not to map a file.
#[derive(Clone, Copy)]
struct Risks {
    /// The file may be in a safetfs mount. A mapping would keep the mount busy, and crash the
    /// process once the mount had ended.
    is_in_mount: bool,
    /// The file is not safetensors. `torch.save` and its like truncate their output before they
    /// read the tensors, which would break a mapping of that file.
    is_foreign: bool,
}

fn mappable(file: &BlobRef, how: Mapped) -> Option<BorrowedFd<'_>> {
    thread_local! {
        /// The risks of the last file. Loaders map one tensor at a time, and reading the mount
        /// table costs more than the mapping.
        static LAST: RefCell<Option<(Weak<dyn Blob>, Risks)>> = const { RefCell::new(None) };
    }
    let descriptor = file.descriptor()?;
    let weak = Arc::downgrade(file);
    let assess = || {
        let start = content::stored(file).read_start(sniff::LENGTH);
        let is_foreign = !start.is_ok_and(|start| sniff::is_safetensors(&start));
        Risks { is_in_mount: mount_table::may_be_in_ours(descriptor), is_foreign }
    };
    let risks = LAST.with_borrow_mut(|last| {
        last.take_if(|(other, _)| !other.ptr_eq(&weak));
        last.get_or_insert_with(|| (weak, assess())).1
    });
    let is_risky = risks.is_in_mount || (risks.is_foreign && how.writable);
    (!is_risky).then_some(descriptor)
}

/// Maps each tensor that is a large contiguous run of a file. Tensors of one call share a mapping
/// for each file. Two calls never do, so a write to one's tensors cannot show in the other's.
fn map_all(tensors: &[Tensor], how: Mapped) -> Result<Vec<Option<Buffer>>> {
    let is_fit = |tensor: &Tensor, run: &Extent| {
        run.length >= WORTH_MAPPING
            && (how.unaligned || run.offset.is_multiple_of(tensor.dtype().width()))
    };
    let runs =
        tensors.iter().map(|tensor| tensor.content.plain().filter(|run| is_fit(tensor, run)));
    // Tied tensors are one run of a PyTorch file. Only the first is mapped, and the rest are read.
    let mut taken = HashMap::<_, RangeSet<u64>>::new();
    let mut is_apart = |run: &Extent| {
        let taken = taken.entry(Arc::as_ptr(&run.blob).addr()).or_default();
        let range = run.offset..run.offset + run.length;
        let is_apart = !taken.overlaps(&range);
        taken.insert(range);
        is_apart
    };
    let runs: Vec<_> = runs.map(|run| run.filter(&mut is_apart)).collect();
    let mut spans = HashMap::<_, Extent>::new();
    for run in runs.iter().flatten() {
        let span = spans.entry(Arc::as_ptr(&run.blob).addr()).or_insert_with(|| run.clone());
        let end = (span.offset + span.length).max(run.offset + run.length);
        span.offset = span.offset.min(run.offset);
        span.length = end - span.offset;
    }
    let mut mappings = HashMap::new();
    for (file, span) in spans.into_iter().filter(|_| MAPPINGS.load(Relaxed) < MAX_MAPPINGS) {
        span.blob.check_unchanged()?;
        let Some(descriptor) = mappable(&span.blob, how) else { continue };
        // What cannot be mapped can still be read.
        mappings.extend(
            map(&span, descriptor, how.writable).ok().map(|mapping| (file, Arc::new(mapping))),
        );
    }
    let place = |run: Extent| {
        let mapping = mappings.get(&Arc::as_ptr(&run.blob).addr())?;
        let address = mapping.map.as_mut_ptr() as usize + (run.offset - mapping.offset) as usize;
        // SAFETY: a file's mapping spans all of its runs.
        Some(unsafe { buffer(address, mapping.clone(), run.length) })
    };
    Ok(runs.into_iter().map(|run| place(run?)).collect())
}

pub(crate) fn load(
    tensors: &[Tensor],
    mapped: Option<Mapped>,
    progress: Progress<'_>,
) -> Result<Vec<Buffer>> {
    let found = match mapped {
        Some(how) => map_all(tensors, how)?,
        None => vec![None; tensors.len()],
    };
    let unread = tensors.iter().zip(&found).filter(|(_, mapped)| mapped.is_some());
    verify(unread.map(|(tensor, _)| &tensor.content), Slices::Skipped, progress)?;
    let mut buffers = Vec::new();
    let mut jobs = Vec::new();
    for (tensor, mapped) in tensors.iter().zip(found) {
        let is_mapped = mapped.is_some();
        let buffer = buffers.push_mut(mapped.map_or_else(|| allocate(tensor.nbytes()), Ok)?);
        if !is_mapped {
            jobs.push((&tensor.content, buffer.handle() as usize));
        }
    }
    // SAFETY: every address is that of a new buffer of the right size, which only we have.
    unsafe { fill::read(&jobs, progress) }?;
    Ok(buffers)
}
