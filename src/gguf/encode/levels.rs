//! `IQ4_NL` and `IQ4_XS`, whose codes stand for unevenly spaced levels.

use super::lanes::{Groups, Lanes, byte, bytes, clamp, groups, nearest};
use super::packing::{put_bits, put_half};
use super::{scales, search};

fn fit(values: &[f32], weights: Option<&[f32]>) -> (Groups<32>, Lanes) {
    let values = groups(values);
    let weights = weights.map_or_else(|| values.map(|value| value * value), groups);
    (values, search::scale_of_levels(&values, &weights))
}

/// Up to sixteen blocks.
pub(super) fn iq4_nl(values: &[f32], weights: Option<&[f32]>, out: &mut [u8]) {
    let (values, scales) = fit(values, weights);
    let codes = bytes(&search::levels(&values, scales));
    for ((block, scale), codes) in out.chunks_exact_mut(18).zip(scales.0).zip(codes) {
        put_half(scale, block);
        put_bits::<4, 16>(&codes, 0, &mut block[2..]);
    }
}

/// One block or two.
pub(super) fn iq4_xs(values: &[f32], weights: Option<&[f32]>, out: &mut [u8]) {
    let (values, mut scales) = fit(values, weights);
    for (block, scales) in out.chunks_exact_mut(136).zip(scales.0.as_chunks_mut::<8>().0) {
        let shared = -scales::extreme(scales) / 32.0;
        let factor = if shared == 0.0 { 0.0 } else { 1.0 / shared };
        let codes = scales.map(|scale| clamp(nearest(factor * scale), -32.0, 31.0));
        *scales = codes.map(|code| shared * code);
        let codes = codes.map(|code| byte(code + 32.0));
        put_half(shared, block);
        put_bits::<2, 1>(&codes, 4, &mut block[2..4]);
        put_bits::<4, 1>(&codes, 0, &mut block[4..8]);
    }
    let codes = bytes(&search::levels(&values, scales));
    for (block, codes) in out.chunks_exact_mut(136).zip(codes.as_flattened().chunks_exact(256)) {
        put_bits::<4, 16>(codes, 0, &mut block[8..]);
    }
}
