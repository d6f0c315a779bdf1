//! The CRC-32 of some bytes that are read in pieces, in any order and on any threads.
//!
//! The CRCs of two adjacent pieces combine into that of both, so no byte is hashed twice.

use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

use crc32fast::Hasher;

use crate::error::{Error, Result};
use crate::storage::per_process::{PerProcess, lock};

/// The shortest isolated piece that is recorded. This keeps scattered reads from using much memory.
const SHORTEST_PIECE: u64 = 1 << 10;
/// The most disjoint pieces that are recorded. A transpose read in tiles has one for each column.
const MOST_PIECES: usize = 1 << 16;

const UNKNOWN: u8 = 0;
const RIGHT: u8 = 1;
const WRONG: u8 = 2;

/// An expected CRC-32, and the CRCs of the ranges that have been read so far.
pub(crate) struct Checksum {
    length: u64,
    expected: u32,
    mismatch: Box<dyn Fn() -> Error + Send + Sync>,
    /// `UNKNOWN`, `RIGHT` or `WRONG`. It changes only once, while `pieces` is locked.
    verdict: AtomicU8,
    /// The hashed ranges, sorted by offset. Adjacent ones are merged.
    pieces: PerProcess<Mutex<Vec<CrcRange>>>,
}

#[derive(Clone, Copy)]
struct CrcRange {
    start: u64,
    end: u64,
    crc: u32,
}

impl CrcRange {
    fn followed_by(self, next: Self) -> Self {
        let mut hasher = Hasher::new_with_initial(self.crc);
        hasher.combine(&Hasher::new_with_initial_len(next.crc, next.end - next.start));
        Self { start: self.start, end: next.end, crc: hasher.finalize() }
    }
}

impl Checksum {
    /// A checksum over `length` bytes. `mismatch` makes the error for bytes that do not have the
    /// `expected` checksum.
    pub fn new(
        length: u64,
        expected: u32,
        mismatch: impl Fn() -> Error + Send + Sync + 'static,
    ) -> Self {
        let mismatch = Box::new(mismatch);
        Self { length, expected, mismatch, verdict: UNKNOWN.into(), pieces: PerProcess::new() }
    }

    /// The length and the checksum, which equal bytes share.
    pub fn expected(&self) -> (u64, u32) {
        (self.length, self.expected)
    }

    pub fn mismatch(&self) -> Error {
        (self.mismatch)()
    }

    /// Fails once all the bytes have been read and were wrong.
    pub fn check(&self) -> Result<()> {
        if self.verdict.load(Relaxed) == WRONG { Err(self.mismatch()) } else { Ok(()) }
    }

    /// Hashes `bytes` that were read at `offset`, and then [checks](Self::check) the result.
    pub fn update(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        let mut rest = offset..offset + bytes.len() as u64;
        // Hashing is done without the lock, so another thread may have filled a part of the gap.
        while let Some(Range { start, end }) = self.first_gap(&rest) {
            let crc = crc32fast::hash(&bytes[(start - offset) as usize..(end - offset) as usize]);
            if self.insert(CrcRange { start, end, crc }) {
                rest.start = end;
            }
        }
        self.check()
    }

    /// The ranges that must still be read before the checksum can be verified.
    pub fn gaps(&self) -> Vec<Range<u64>> {
        let mut rest = 0..self.length;
        let next = || self.first_gap(&rest).inspect(|gap| rest.start = gap.end);
        std::iter::from_fn(next).collect()
    }

    /// The first unhashed part of `range`. `None` if there is none, or it is not worth recording.
    fn first_gap(&self, range: &Range<u64>) -> Option<Range<u64>> {
        if range.is_empty() || self.verdict.load(Relaxed) != UNKNOWN {
            return None;
        }
        let pieces = lock(self.pieces.get());
        let place = pieces.partition_point(|piece| piece.start <= range.start);
        let lower = pieces[..place].last().map_or(0, |piece| piece.end);
        let upper = pieces.get(place).map_or(self.length, |piece| piece.start);
        let gap = lower.max(range.start)..upper.min(range.end);
        let is_joined = gap.start == lower || gap.end == upper;
        let is_worth = gap.start + SHORTEST_PIECE <= gap.end && pieces.len() < MOST_PIECES;
        (!gap.is_empty() && (is_joined || is_worth)).then_some(gap)
    }

    /// Adds a piece and merges it with its neighbours. Returns false if it overlaps an existing
    /// one.
    fn insert(&self, mut new: CrcRange) -> bool {
        let mut pieces = lock(self.pieces.get());
        let first = pieces.partition_point(|piece| piece.end < new.start);
        let end = pieces.partition_point(|piece| piece.start <= new.end);
        for &near in &pieces[first..end] {
            new = match near {
                _ if near.end == new.start => near.followed_by(new),
                _ if near.start == new.end => new.followed_by(near),
                _ => return false,
            };
        }
        pieces.splice(first..end, [new]);
        if new.end - new.start == self.length {
            self.verdict.store(if new.crc == self.expected { RIGHT } else { WRONG }, Relaxed);
            pieces.shrink_to_fit();
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn overlapping_pieces_in_any_order_on_several_threads() {
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut bytes = vec![0; random.usize(1..40_000)];
            random.fill(&mut bytes);
            let expected = crc32fast::hash(&bytes);
            let checksum = Checksum::new(bytes.len() as u64, expected, || Error::invalid("wrong"));
            let is_damaged = seed % 2 == 1;
            let place = random.usize(..bytes.len());
            bytes[place] ^= u8::from(is_damaged);
            let read = |range: Range<usize>| checksum.update(range.start as u64, &bytes[range]);
            let length = bytes.len();
            std::thread::scope(|scope| {
                for mut random in [random.fork(), random.fork(), random.fork()] {
                    scope.spawn(move || {
                        for _ in 0..8 {
                            let start = random.usize(..length);
                            let _ = read(start..length.min(start + random.usize(..5000)));
                        }
                    });
                }
            });
            for gap in checksum.gaps() {
                let _ = read(gap.start as usize..gap.end as usize);
            }
            assert!(checksum.gaps().is_empty());
            assert_eq!(checksum.check().is_err(), is_damaged);
            assert_eq!(read(0..1).is_err(), is_damaged);
        }
    }

    #[test]
    fn scattered_reads_are_not_kept() {
        let checksum = Checksum::new(1 << 30, 0, || Error::invalid("wrong"));
        for row in 1..1000 {
            checksum.update(row << 14, &[0; 4]).unwrap();
        }
        assert_eq!(checksum.gaps().len(), 1);
    }
}
