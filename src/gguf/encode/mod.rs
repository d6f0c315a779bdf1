//! Quantizing values to GGUF's block types, with the bytes that ggml gives on x86-64.

mod k_quants;
mod lanes;
mod levels;
mod packing;
mod scales;
mod search;
mod short;

use self::lanes::LANES;
use crate::format::dtype::Dtype::{
    self, IQ4NL, IQ4XS, MXFP4, Q2K, Q3K, Q4_0, Q4_1, Q4K, Q5_0, Q5_1, Q5K, Q6K, Q8_0,
};

/// Fills `out` with the blocks of some whole rows, whose values must be finite. `importance` has a
/// number for each column.
pub(super) fn encode(dtype: Dtype, values: &[f32], importance: Option<&[f32]>, out: &mut [u8]) {
    let top = if matches!(dtype, Q4_0 | Q4_1) { 15.0 } else { 31.0 };
    match (dtype, importance) {
        (Q8_0, _) => return short::q8_0(values, out),
        (MXFP4, _) => return short::mxfp4(values, out),
        (Q4_0 | Q5_0, None) => return short::centred(values, f32::midpoint(top, 1.0), out),
        (Q4_1 | Q5_1, None) => return short::with_offset(values, top, out),
        _ => {}
    }
    let weights = importance.map(|importance| weights(dtype, values, importance));
    let batch = LANES * if matches!(dtype, Q2K | Q3K | Q6K) { 16 } else { 32 };
    let size = out.len() * batch / values.len();
    for (number, (values, out)) in values.chunks(batch).zip(out.chunks_mut(size)).enumerate() {
        let weights = weights.as_ref().map(|all| &all[number * batch..][..values.len()]);
        match (dtype, weights) {
            (Q2K, _) => k_quants::q2_k(values, weights, out),
            (Q3K, _) => k_quants::q3_k(values, weights, out),
            (Q4K | Q5K, _) => k_quants::q4_k(values, weights, dtype == Q5K, out),
            (Q6K, _) => k_quants::q6_k(values, weights, out),
            (IQ4NL, _) => levels::iq4_nl(values, weights, out),
            (IQ4XS, _) => levels::iq4_xs(values, weights, out),
            (Q4_0 | Q5_0 | Q4_1 | Q5_1, Some(weights)) => {
                short::weighted(values, weights, top, matches!(dtype, Q4_1 | Q5_1), out);
            }
            _ => unreachable!("no mix has {dtype}"),
        }
    }
}

/// How much each value's error counts: by its column's importance, its size, and that of its neighbours.
fn weights(dtype: Dtype, values: &[f32], importance: &[f32]) -> Vec<f32> {
    let mut weights = importance.repeat(values.len() / importance.len());
    let (neighbours, share) = match dtype {
        Q6K => return weights,
        Q2K => (256, 1.0),
        Q3K | Q4K | Q5K | IQ4XS => (256, 2.0),
        IQ4NL => (32, 2.0),
        _ => (importance.len(), 1.0),
    };
    for (weights, values) in weights.chunks_mut(neighbours).zip(values.chunks(neighbours)) {
        let squares = values.iter().fold(0.0, |sum, value| sum + value * value);
        let variance = share * squares / neighbours as f32;
        for (weight, value) in weights.iter_mut().zip(values) {
            *weight *= (variance + value * value).sqrt();
        }
    }
    weights
}
