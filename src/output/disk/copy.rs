//! Copying content into a file, as fast as the file system allows.

use std::fs::File;
use std::ops::Range;
use std::path::Path;

use super::Disk;
use super::tiles_ahead::TilesAhead;
use crate::error::{Context, Result};
use crate::format::layout::BLOCK;
use crate::load::parallel::{self, Batches, Piece, Remote};
use crate::output::byproducts::Byproducts;
use crate::tensor::checked::{Slices, verify};
use crate::tensor::content::{ContentRef, Extent, Progress, Transpose};
use crate::tensor::tiles::TILE;

const CHUNK: u64 = 1 << 20;
/// The most bytes that are copied before write-back is started.
const STRETCH: u64 = 32 << 20;

/// Copies the content, and verifies its checksums. `name` is what errors call the file.
pub(crate) fn copy(
    disk: &dyn Disk,
    content: &ContentRef,
    file: &File,
    name: &Path,
    progress: Progress<'_>,
) -> Result<()> {
    // Tiled reads are not prefetched, so a remote transpose that fits in one tile is read in order,
    // which costs no more.
    let mut transposes = content.transposes();
    transposes.retain(|(_, it)| it.stored.len() > TILE || !it.stored.is_fetched());
    let is_serial = content.calls_a_function();
    let mut byproducts = Byproducts::of(content, u64::MAX);
    let others = byproducts.blanked(content)?;
    let job = Job { disk, content: &others, file, name, is_serial };
    std::thread::scope(|scope| {
        let tiles = TilesAhead::start(scope, if is_serial { &[] } else { &transposes });
        job.run(&transposes, tiles, &mut byproducts, progress)
    })?;
    let total = content.len();
    let write = |offset, bytes: &[u8]| job.write(offset, bytes);
    byproducts.write_rest(content, &write, &mut |_, _| progress(total, total))?;
    verify([content], Slices::Verified, &mut |_, _| progress(total, total))?;
    progress(total, total)
}

struct Job<'a> {
    disk: &'a dyn Disk,
    content: &'a ContentRef,
    file: &'a File,
    name: &'a Path,
    /// Whether only the calling thread may read the content.
    is_serial: bool,
}

impl Job<'_> {
    fn write(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        self.disk.write(self.file, offset, bytes).context("write", self.name)
    }

    fn run(
        &self,
        transposes: &[(u64, Transpose)],
        mut tiles: TilesAhead,
        byproducts: &mut Byproducts,
        progress: Progress<'_>,
    ) -> Result<()> {
        let Self { disk, content, file, is_serial, .. } = *self;
        let mut offset = 0;
        let mut started = 0;
        let total = content.len();
        let mut buffers = vec![Vec::new(); if total > CHUNK { parallel::workers() } else { 1 }];
        let mut kernel_can_copy = true;
        let remote = Remote::of(content);
        let mut transposes = transposes.iter().peekable();
        while offset < total {
            progress(offset, total)?;
            let mut length = 0;
            if let Some((_, transpose)) = transposes.next_if(|(start, _)| *start == offset) {
                for tile in transpose.tiles() {
                    for (at, run) in tile.runs(tiles.next(&tile)?) {
                        self.write(offset + at, run)?;
                        length += run.len() as u64;
                    }
                    progress(offset + length, total)?;
                }
            } else if kernel_can_copy && let Some(run) = shareable_run(content, offset) {
                // File systems refuse this with all kinds of errors. A real fault will recur in the
                // ordinary copy below.
                length = disk.copy(&run, file, offset).unwrap_or(0);
                kernel_can_copy = length > 0;
                run.blob.check_unchanged()?;
            }
            if length == 0 {
                let end = transposes.peek().map_or(total, |(start, _)| *start);
                let pieces = next_pieces(content, offset..end.min(offset + STRETCH));
                length = pieces.iter().flatten().map(|piece| piece.length).sum();
                let write = |buffer: &mut Vec<u8>, batch: &[Piece]| {
                    let ranges =
                        batch.iter().map(|piece| piece.offset..piece.offset + piece.length);
                    ranges.flat_map(|range| byproducts.others_in(&range)).try_for_each(|range| {
                        buffer.resize((range.end - range.start) as usize, 0);
                        content.read_at(range.start, buffer)?;
                        self.write(range.start, buffer)
                    })
                };
                let batches = Batches {
                    contents: vec![content.clone()],
                    all: pieces,
                    remote: remote.as_ref().map(|it| it.from(offset)),
                    is_serial,
                };
                parallel::each(&batches, &mut buffers, write, &mut |done, _| {
                    progress(offset + done, total)
                })?;
            }
            byproducts.write_offered(&|offset, bytes| self.write(offset, bytes))?;
            offset += length;
            if offset - started >= STRETCH {
                start_writeback(file, started..offset);
                started = offset;
            }
        }
        Ok(())
    }
}

/// The pieces to copy next, one per batch: the next chunk, and the following ones for as long as
/// they must be computed, so that every core has work.
fn next_pieces(content: &ContentRef, range: Range<u64>) -> Vec<Vec<Piece>> {
    let mut pieces = Vec::new();
    let mut offset = range.start;
    while offset == range.start || (offset < range.end && content.extent(offset).is_none()) {
        let length = content.step(offset, rest_of_chunk(content, offset).min(range.end - offset));
        pieces.push(vec![Piece { content: 0, offset, length }]);
        offset += length;
    }
    pieces
}

/// The bytes from `offset` to the next chunk boundary, where a kernel copy can take over again.
fn rest_of_chunk(content: &ContentRef, offset: u64) -> u64 {
    (CHUNK - offset % CHUNK).min(content.len() - offset)
}

/// The extent that `copy_file_range` should copy to `offset`, if any. XFS and Btrfs then share
/// (reflink) whole blocks. Unaligned, the call is slower than our own loop.
fn shareable_run(content: &ContentRef, offset: u64) -> Option<Extent> {
    let is_aligned =
        |run: &Extent| run.offset.is_multiple_of(BLOCK) && offset.is_multiple_of(BLOCK);
    content.extent(offset).filter(is_aligned)?.blob.descriptor()?;
    let mut run = content.joined_extent(offset, STRETCH)?;
    run.length = run.length / CHUNK * CHUNK;
    (run.length > 0).then_some(run)
}

/// The runs that [`copy`] would leave to the kernel.
pub(crate) fn shareable_runs(content: &ContentRef) -> Vec<Extent> {
    let mut runs = Vec::new();
    let mut offset = 0;
    while offset < content.len() {
        let run = shareable_run(content, offset);
        offset += run.as_ref().map_or_else(|| rest_of_chunk(content, offset), |run| run.length);
        runs.extend(run);
    }
    runs
}

/// Starts write-back of `range`, so that it overlaps with our work. A failure shows in the final
/// fsync.
#[cfg(target_os = "linux")]
fn start_writeback(file: &File, range: Range<u64>) {
    let descriptor = std::os::fd::AsRawFd::as_raw_fd(file);
    let start = range.start as i64;
    let length = (range.end - range.start) as i64;
    // SAFETY: the descriptor is open, and the call touches no memory of ours.
    unsafe { libc::sync_file_range(descriptor, start, length, libc::SYNC_FILE_RANGE_WRITE) };
}

#[cfg(not(target_os = "linux"))]
fn start_writeback(_: &File, _: Range<u64>) {}
