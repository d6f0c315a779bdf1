//! TIES: each checkpoint keeps its largest differences, and those that agree in sign are averaged.
//!
//! The least magnitude that is kept is found by counting, without sorting or holding the tensor. One
//! pass counts the high halves of the magnitudes' bits. Another counts the low halves under the one
//! high half that matters, and notes where they are, since equal values are kept in order of position.

use std::sync::Arc;

use multiversion::multiversion;

use super::Inputs;
use super::deltas::{Combination, Trim};
use crate::error::Result;
use crate::load::scan::{scan, tally};
use crate::tensor::Tensor;
use crate::tensor::content::Progress;
use crate::tensor::overflow::Overflow;

const HALF: u32 = 16;
/// A magnitude has no sign bit.
const HIGH_HALVES: usize = 1 << (HALF - 1);

pub(super) fn merge(inputs: &Inputs, overflow: Arc<Overflow>) -> Tensor {
    inputs.trimmed(inputs.pass(cuts), Combination::MeanOfAgreeing, overflow)
}

/// Keeps the magnitudes above `least`, and those equal to it that come before index `until`.
#[derive(Clone, Copy)]
struct Cut {
    least: u32,
    until: u64,
}

/// Magnitudes sort as these bits do.
fn magnitude(delta: f32) -> u32 {
    delta.abs().to_bits()
}

impl Trim for Cut {
    fn apply(&self, first: u64, deltas: &mut [f32]) {
        let early = self.until.saturating_sub(first).min(deltas.len() as u64);
        let (early, late) = deltas.split_at_mut(early as usize);
        keep_from(early, self.least);
        keep_from(late, self.least.saturating_add(1));
    }
}

#[multiversion(targets("x86_64+avx2"))]
fn keep_from(deltas: &mut [f32], least: u32) {
    for delta in deltas {
        *delta = if magnitude(*delta) >= least { *delta } else { 0.0 };
    }
}

/// The low halves in a run of values, each with how often it occurs.
struct Run {
    first: u64,
    count: usize,
    /// A run is short enough for these counts. There is a list for each checkpoint.
    lows: Vec<Vec<(u16, u16)>>,
}

fn cuts(inputs: &Inputs, progress: Progress<'_>) -> Result<Vec<Cut>> {
    let all = inputs.base.elements();
    let wanted: Vec<_> = inputs.others.iter().map(|it| (it.density * all as f64) as u64).collect();
    if wanted.iter().all(|&it| it == all) {
        return Ok(vec![Cut { least: 0, until: all }; wanted.len()]);
    }
    let highs = count_highs(inputs, progress)?;
    let highs: Vec<_> =
        highs.chunks(HIGH_HALVES).zip(wanted).map(|(it, wanted)| last_kept(it, wanted)).collect();
    let runs = find_lows(inputs, &highs.iter().map(|it| it.0).collect::<Vec<_>>(), progress)?;
    let cut = |(other, (high, wanted)): (usize, (u32, u64))| {
        let mut counts = vec![0; 1 << HALF];
        for &(low, count) in runs.iter().flat_map(|run| &run.lows[other]) {
            counts[usize::from(low)] += u64::from(count);
        }
        let (low, mut wanted) = last_kept(&counts, wanted);
        let least = high << HALF | low;
        for Run { first, count, lows } in &runs {
            let here =
                lows[other].iter().find(|it| u32::from(it.0) == low).map_or(0, |it| it.1.into());
            if here > wanted {
                let deltas = inputs.deltas(*first, *count)?.swap_remove(other);
                let mut places =
                    deltas.into_iter().zip(*first..).filter(|it| magnitude(it.0) == least);
                return Ok(Cut {
                    least,
                    until: places.nth(wanted as usize).map_or(all, |it| it.1),
                });
            }
            wanted -= here;
        }
        Ok(Cut { least, until: all })
    };
    highs.into_iter().enumerate().map(cut).collect()
}

/// Takes `wanted` values from the top of a histogram. Gives the last bin, and how many it supplies.
fn last_kept(counts: &[u64], mut wanted: u64) -> (u32, u64) {
    for (bin, &count) in counts.iter().enumerate().rev() {
        if count >= wanted {
            return (bin as u32, wanted);
        }
        wanted -= count;
    }
    (0, wanted)
}

/// The checkpoints' histograms, end to end.
fn count_highs(inputs: &Inputs, progress: Progress<'_>) -> Result<Vec<u64>> {
    let bins = HIGH_HALVES * inputs.others.len();
    let visit = |counts: &mut Vec<u64>, first, count| {
        counts.resize(bins, 0);
        let histograms = counts.as_chunks_mut::<HIGH_HALVES>().0;
        for (counts, deltas) in histograms.iter_mut().zip(inputs.deltas(first, count)?) {
            for delta in deltas {
                counts[(magnitude(delta) >> HALF) as usize] += 1;
            }
        }
        Ok(())
    };
    let mut sums = vec![0; bins];
    for counts in tally(&inputs.together(), visit, progress)? {
        sums.iter_mut().zip(counts).for_each(|(sum, count)| *sum += count);
    }
    Ok(sums)
}

fn find_lows(inputs: &Inputs, highs: &[u32], progress: Progress<'_>) -> Result<Vec<Run>> {
    let visit = |_, first, count| {
        let counted = |(deltas, &high): (Vec<f32>, _)| {
            let mut lows = lows_under(&deltas, high);
            lows.sort_unstable();
            lows.chunk_by(u16::eq).map(|equal| (equal[0], equal.len() as u16)).collect()
        };
        let lows = inputs.deltas(first, count)?.into_iter().zip(highs).map(counted).collect();
        Ok(vec![Run { first, count, lows }])
    };
    let join = |mut runs: Vec<Run>, more| {
        runs.extend(more);
        runs
    };
    Ok(scan(&[&inputs.together()], visit, join, progress)?.remove(0))
}

#[multiversion(targets("x86_64+avx2"))]
fn lows_under(deltas: &[f32], high: u32) -> Vec<u16> {
    let mut lows = Vec::new();
    for chunk in deltas.chunks(32) {
        let mut places = 0_u32;
        for (place, &delta) in chunk.iter().enumerate() {
            places |= u32::from(magnitude(delta) >> HALF == high) << place;
        }
        while places != 0 {
            lows.push(magnitude(chunk[places.trailing_zeros() as usize]) as u16);
            places &= places - 1;
        }
    }
    lows
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::format::dtype::Dtype;
    use crate::merge::Other;

    #[test]
    fn it_keeps_what_a_stable_sort_would() {
        let mut random = fastrand::Rng::with_seed(1);
        for (count, levels) in
            [(1, 5), (7, 2), (1000, 1), (1000, 9), (70_000, 30), (70_000, 1 << 22)]
        {
            let values = (0..count)
                .map(|_| 1.0 + random.u32(..levels) as f32 / 1e4 * [-1.0, 1.0][random.usize(..2)]);
            let values: Vec<_> = values.collect();
            let tensor = |values: &[f32]| {
                Tensor::literal(Dtype::F32, &[count as u64], bytemuck::cast_slice(values))
            };
            let mut order: Vec<_> = (0..count).collect();
            order.sort_by(|&a, &b| values[b].abs().total_cmp(&values[a].abs()));
            for density in [1e-9, 0.1, 0.5, 0.9, 1.0] {
                let mut expected = vec![0.0; count];
                for &place in &order[..(density * count as f64) as usize] {
                    expected[place] = values[place];
                }
                let other = Other {
                    tensor: tensor(&values),
                    weight: None,
                    density,
                    identity: String::new(),
                };
                let inputs = Inputs { base: tensor(&vec![0.0; count]), others: vec![other] };
                let merged = merge(&inputs, Overflow::of("it"));
                assert!(
                    merged.read_f32(0, count).unwrap() == expected,
                    "{count} {levels} {density}"
                );
            }
        }
    }
}
