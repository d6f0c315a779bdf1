//! Guessing how far the readers of an open file will go, when its bytes come over a network.
//!
//! Page faults from several threads arrive as several runs, each a little out of order. So a read
//! counts as going on from whatever was read next to it, and not only from the last read.

use std::ops::Range;

use parking_lot::Mutex;
use rangemap::RangeSet;

use crate::tensor::ahead::{ReadAhead, WINDOW};
use crate::tensor::content::ContentRef;

/// A run has to be this long before anything is read ahead. It is more than the kernel fetches for
/// a look at a header or at a few rows.
const LEAST_RUN: u64 = 1 << 20;
/// How many bytes are read ahead for each that a run has beyond that.
const GROWTH: u64 = 8;
/// The limit on tracked runs. Beyond it, all are forgotten.
const MAX_RUNS: usize = 4096;
/// Reads at more places than this in a model's weights are taken to be loading the whole model.
const FEW_PLACES: u64 = 8;

#[derive(Default)]
pub(super) struct Pattern {
    pub ahead: ReadAhead,
    /// Whether it is a model's weights, and they fit in the cache.
    can_be_swept: bool,
    runs: Mutex<Runs>,
}

#[derive(Default)]
struct Runs {
    all: RangeSet<u64>,
    bytes: u64,
}

impl Pattern {
    /// The pattern for a model's weights. A loader first touches each tensor of a mapped file and
    /// reads them only later, so prefetching the gaps saves a wait for each, if they stay cached.
    pub fn of_weights(content: &ContentRef) -> Self {
        let fits = |size: u64| content.len() <= size / 5 * 4;
        let can_be_swept = content.inputs().iter().any(|run| fits(run.blob.cache_size()));
        Self { can_be_swept, ..Self::default() }
    }

    /// Takes note of a read, and returns the offset up to which its reader will probably go on.
    pub fn note(&self, read: &Range<u64>) -> u64 {
        if read.is_empty() {
            return read.end;
        }
        let mut runs = self.runs.lock();
        if runs.all.len() > MAX_RUNS {
            *runs = Runs::default();
        }
        let length = |run: &Range<u64>| run.end - run.start;
        runs.bytes += runs.all.gaps(read).map(|gap| length(&gap)).sum::<u64>();
        runs.all.insert(read.clone());
        let own = runs.all.get(&read.start).map_or(0, length);
        let places = runs.all.len() as u64;
        // A loader that has read whole tensors so far will read the next one whole too.
        let mut run = own.max(runs.bytes / places);
        if self.can_be_swept {
            run = run.max(places.saturating_sub(FEW_PLACES) * LEAST_RUN);
        }
        read.end + (run.saturating_sub(LEAST_RUN) * GROWTH).min(WINDOW)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;

    fn ahead(pattern: &Pattern, start: u64, length: u64) -> u64 {
        pattern.note(&(start..start + length)) - start - length
    }

    #[test]
    fn runs_are_read_ahead_of_and_scattered_reads_are_not() {
        let pattern = Pattern::default();
        assert!((0..1000).all(|number| ahead(&pattern, (7 * number % 1000) << 30, MIB / 2) == 0));
        let turn = |step| [1 << 50, 1 << 51].map(|run| ahead(&pattern, run + step * MIB, MIB));
        let turns: Vec<_> = (0..20).map(turn).collect();
        assert_eq!([turns[0], turns[1], turns[19]], [[0; 2], [8 * MIB; 2], [WINDOW; 2]]);
    }

    #[test]
    fn touching_many_tensors_of_a_model_starts_a_sweep() {
        let pattern = Pattern { can_be_swept: true, ..Pattern::default() };
        let touches: Vec<_> = (0..30).map(|number| ahead(&pattern, number << 30, 4096)).collect();
        assert_eq!([touches[8], touches[9], touches[29]], [0, 8 * MIB, WINDOW]);
    }
}
