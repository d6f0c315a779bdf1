//! Reading contents directly into preallocated memory.

use super::handle::ThreadFile;
use super::parallel::{CHUNK, Piece, RUN, batches, cores, each, each_in_runs, workers};
use crate::error::Result;
use crate::tensor::checked::{Slices, verify};
use crate::tensor::content::{ContentRef, Progress};

/// Reads each content to the address beside it, and verifies its checksums.
///
/// # Safety
/// Each address is the start of as many writable bytes as its content has, which nothing else
/// uses during the call.
pub(crate) unsafe fn read(jobs: &[(&ContentRef, usize)], progress: Progress<'_>) -> Result<()> {
    // SAFETY: the caller vouches for the addresses.
    unsafe { read_unverified(jobs, progress) }?;
    verify(jobs.iter().map(|job| job.0), Slices::Skipped, progress)
}

/// Reads each content to its address, without the final checksum verification.
///
/// # Safety
/// As for [`read`].
unsafe fn read_unverified(jobs: &[(&ContentRef, usize)], progress: Progress<'_>) -> Result<()> {
    // Large transposes are read in tiles. In order, each batch would scan the whole source.
    let (transposes, jobs): (Vec<_>, Vec<_>) =
        jobs.iter().partition(|(content, _): &&(&ContentRef, _)| {
            let tiled: u64 = content.transposes().iter().map(|(_, each)| each.stored.len()).sum();
            content.len() > 4 * CHUNK && tiled == content.len() && !content.is_fetched()
        });
    let mut buffer = Vec::new();
    for &(content, address) in transposes {
        for (start, transpose) in content.transposes() {
            for tile in transpose.tiles() {
                tile.read(&mut buffer)?;
                for (offset, run) in tile.runs(&buffer) {
                    assert!(start + offset + run.len() as u64 <= content.len());
                    let place = (address + (start + offset) as usize) as *mut u8;
                    // SAFETY: each run lies within the content, and comes from the separate buffer.
                    unsafe { place.copy_from_nonoverlapping(run.as_ptr(), run.len()) };
                }
                progress(0, 0)?;
            }
        }
    }
    let batches = batches(&jobs.iter().map(|job| job.0).collect::<Vec<_>>(), CHUNK);
    let fill = |own: &mut Option<ThreadFile>, batch: &[Piece]| {
        batch.iter().try_for_each(|piece| {
            let &(content, address) = jobs[piece.content];
            let start = (address + piece.offset as usize) as *mut u8;
            // SAFETY: pieces lie within their contents and apart, and each is read only once.
            let buffer = unsafe { std::slice::from_raw_parts_mut(start, piece.length as usize) };
            match own {
                Some(own) => own.read_at(content, piece.offset, buffer),
                None => content.read_at(piece.offset, buffer),
            }
        })
    };
    let is_stored = |job: &&(&ContentRef, _)| job.0.len() == 0 || job.0.plain().is_some();
    if batches.all.len() > RUN && batches.remote.is_none() && jobs.iter().all(is_stored) {
        // Give each thread a long run: the kernel's read-ahead keeps the disk busy, but restarts
        // small at the start of each run.
        let count = cores().clamp(2, 16);
        let mut handles: Vec<_> = (0..count).map(|_| Some(ThreadFile::default())).collect();
        return each_in_runs(&batches, &mut handles, |left| left.div_ceil(count), fill, progress);
    }
    let count = if batches.all.len() > 1 { workers() } else { 1 };
    each(&batches, &mut (0..count).map(|_| None).collect::<Vec<_>>(), fill, progress)
}
