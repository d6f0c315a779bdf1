//! DARE: each checkpoint keeps differences at random, rescaled so that their magnitudes have the sum
//! that all had. The choice is a hash of the position, so any range of a tensor gives the same bytes.

use std::sync::Arc;

use multiversion::multiversion;
use sha2::{Digest, Sha256};

use super::deltas::{Combination, Trim};
use super::{Inputs, Other};
use crate::error::Result;
use crate::tensor::Tensor;
use crate::tensor::content::Progress;
use crate::tensor::overflow::Overflow;
use crate::tensor::reduce::sum_of_magnitudes;

pub(super) fn merge(inputs: &Inputs, elects_signs: bool, overflow: Arc<Overflow>) -> Tensor {
    let combination = if elects_signs { Combination::SumOfAgreeing } else { Combination::Sum };
    inputs.trimmed(inputs.pass(masks), combination, overflow)
}

#[derive(Clone, Copy)]
struct Mask {
    keys: [u32; 2],
    /// The largest hash that is kept.
    limit: u32,
    factor: f32,
}

impl Mask {
    fn of(other: &Other) -> Self {
        let digest = Sha256::digest(&other.identity);
        let words = digest.as_chunks().0;
        let keys = [words[0], words[1]].map(u32::from_le_bytes);
        Self { keys, limit: (other.density * f64::from(u32::MAX)) as u32, factor: 1.0 }
    }
}

impl Trim for Mask {
    fn apply(&self, first: u64, deltas: &mut [f32]) {
        // A hash takes 32 bits of the position. The rest go into its key.
        let room = (1 << 32) - (first & u64::from(u32::MAX));
        let (early, late) = deltas.split_at_mut(room.min(deltas.len() as u64) as usize);
        for (first, deltas) in [(first, early), (first + room, late)] {
            let keys = [self.keys[0], self.keys[1] ^ mixed((first >> 32) as u32)];
            drop_at_random(deltas, first as u32, Self { keys, ..*self });
        }
    }
}

/// Lets each bit of `word` affect all the others. The constants are those of `MurmurHash3`.
fn mixed(word: u32) -> u32 {
    let word = (word ^ word >> 16).wrapping_mul(0x85EB_CA6B);
    let word = (word ^ word >> 13).wrapping_mul(0xC2B2_AE35);
    word ^ word >> 16
}

#[multiversion(targets("x86_64+avx2"))]
fn drop_at_random(deltas: &mut [f32], first: u32, mask: Mask) {
    for (place, delta) in deltas.iter_mut().enumerate() {
        let hash = mixed(mixed(first.wrapping_add(place as u32) ^ mask.keys[0]) ^ mask.keys[1]);
        *delta *= if hash <= mask.limit { mask.factor } else { 0.0 };
    }
}

fn masks(inputs: &Inputs, progress: Progress<'_>) -> Result<Vec<Mask>> {
    let mut masks: Vec<_> = inputs.others.iter().map(Mask::of).collect();
    let measure = |first, count| {
        let before_and_after = |(mask, mut deltas): (&Mask, Vec<f32>)| {
            let before = sum_of_magnitudes(&deltas);
            mask.apply(first, &mut deltas);
            [before, sum_of_magnitudes(&deltas)]
        };
        Ok(masks.iter().zip(inputs.deltas(first, count)?).flat_map(before_and_after).collect())
    };
    let sums = inputs.sums(measure, progress)?;
    for (mask, &[before, after]) in masks.iter_mut().zip(sums.as_chunks().0) {
        mask.factor = if after > 0.0 { (before / after) as f32 } else { 1.0 };
    }
    Ok(masks)
}
