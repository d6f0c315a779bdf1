//! Guessing how far the readers of an open file will go, when its bytes come over a network.
//!
//! Page faults from several threads arrive as several runs, each a little out of order. So a read
//! counts as going on from whatever was read next to it, and not only from the last read.

use std::ops::Range;

use parking_lot::Mutex;
use rangemap::RangeSet;

use crate::tensor::ahead::{ReadAhead, WINDOW};

/// A run has to be this long before anything is read ahead. It is more than the kernel fetches for
/// a look at a header or at a few rows.
const LEAST_RUN: u64 = 1 << 20;
/// How many bytes are read ahead for each that a run has beyond that.
const GROWTH: u64 = 8;
/// More runs than this are no pattern.
const MAX_RUNS: usize = 256;

#[derive(Default)]
pub(super) struct Pattern {
    pub ahead: ReadAhead,
    runs: Mutex<RangeSet<u64>>,
}

impl Pattern {
    /// Takes note of a read, and returns the offset up to which its reader will probably go on.
    pub fn note(&self, read: &Range<u64>) -> u64 {
        if read.is_empty() {
            return read.end;
        }
        let mut runs = self.runs.lock();
        if runs.len() > MAX_RUNS {
            runs.clear();
        }
        runs.insert(read.clone());
        let length = |run: &Range<u64>| run.end - run.start;
        let own = runs.get(&read.start).map_or(0, length);
        // A loader that has read whole tensors so far will read the next one whole too.
        let usual = runs.iter().map(length).sum::<u64>() / runs.len() as u64;
        read.end + (own.max(usual).saturating_sub(LEAST_RUN) * GROWTH).min(WINDOW)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn runs_are_read_ahead_of_and_scattered_reads_are_not() {
        const MIB: u64 = 1 << 20;
        let pattern = Pattern::default();
        let ahead =
            |start: u64, length: u64| pattern.note(&(start..start + length)) - start - length;
        assert!((0..1000).all(|number| ahead((7 * number % 1000) << 30, MIB / 2) == 0));
        let [first, second] = [1 << 50, 1 << 51];
        let by_turns: Vec<_> =
            (0..20).map(|step| [first, second].map(|run| ahead(run + step * MIB, MIB))).collect();
        assert_eq!([by_turns[0], by_turns[1], by_turns[19]], [[0; 2], [8 * MIB; 2], [WINDOW; 2]]);
    }
}
