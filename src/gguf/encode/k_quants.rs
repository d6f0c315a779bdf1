//! `Q2_K` to `Q6_K`. A block has 256 values in groups, whose scales are quantized in turn.

use super::lanes::{Groups, Lanes, byte, bytes, clamp, groups, nearest};
use super::packing::{put_bits, put_half};
use super::scales;
use super::search::{self, NEGLIGIBLE, Trials};

fn totals<const N: usize>(groups: &Groups<N>) -> Lanes {
    groups.iter().fold(Lanes::ZERO, |sum, &value| sum + value)
}

/// Quantizes the scales or minimums of block `number`. `weights` are there with an importance matrix.
fn quantized<const G: usize>(
    scales: &Lanes,
    weights: Option<&Lanes>,
    number: usize,
    top: f32,
) -> (f32, [u8; G]) {
    let scales = &scales.0.as_chunks().0[number];
    match weights {
        Some(weights) => scales::by_search(scales, &weights.0.as_chunks().0[number], top),
        None => scales::by_largest(scales, top),
    }
}

pub(super) fn q2_k(values: &[f32], weights: Option<&[f32]>, block: &mut [u8]) {
    let (values, given) = (groups::<16>(values), weights.map(groups));
    let plain = Trials { first: -0.5, step: 0.1, count: 16, is_absolute: true };
    let mut fit = match &given {
        Some(weights) => search::with_offset(&values, weights, 3.0, Trials::FINE),
        None => search::with_offset(&values, &values.map(Lanes::abs), 3.0, plain),
    };
    let totals = given.as_ref().map(totals);
    let (scale, scales) = quantized::<16>(&fit.scale, totals.as_ref(), 0, 15.0);
    let (minimum, minimums) = quantized::<16>(&-fit.offset, totals.as_ref(), 0, 15.0);
    let (scale, minimum) = (put_half(scale, &mut block[80..]), put_half(minimum, &mut block[82..]));
    for group in 0..16 {
        block[group] = scales[group] | minimums[group] << 4;
        fit.scale.0[group] = scale * f32::from(block[group] & 15);
        fit.offset.0[group] = -(minimum * f32::from(block[group] >> 4));
    }
    search::round_again(&mut fit, &values, 0.0, 3.0);
    put_bits::<2, 32>(bytes(&fit.codes).as_flattened(), 0, &mut block[16..80]);
}

pub(super) fn q3_k(values: &[f32], weights: Option<&[f32]>, block: &mut [u8]) {
    let values = groups::<16>(values);
    let (mut fit, shared, scales) = if let Some(weights) = weights.map(groups) {
        let fit = search::centred(&values, &weights, 4.0);
        let outer =
            search::centred::<16>(&groups(&fit.scale.0), &groups(&totals(&weights).0), 32.0);
        (fit, outer.scale.0[0], bytes(&outer.codes)[0])
    } else {
        let fit = search::centred_by_moves(&values, 4.0);
        let extreme = scales::extreme(&fit.scale.0);
        let factor = -32.0 / extreme;
        let codes =
            fit.scale.0.map(|scale| byte(clamp(nearest(factor * scale), -32.0, 31.0) + 32.0));
        if extreme == 0.0 { (fit, 0.0, [0; 16]) } else { (fit, 1.0 / factor, codes) }
    };
    put_bits::<4, 8>(&scales, 0, &mut block[96..104]);
    put_bits::<2, 4>(&scales, 4, &mut block[104..108]);
    let shared = put_half(shared, &mut block[108..]);
    fit.scale = Lanes(scales.map(|code| shared * (f32::from(code) - 32.0)));
    search::round_again(&mut fit, &values, 4.0, 7.0);
    let codes = bytes(&fit.codes);
    put_bits::<1, 32>(codes.as_flattened(), 2, &mut block[..32]);
    put_bits::<2, 32>(codes.as_flattened(), 0, &mut block[32..96]);
}

/// One block or two of `Q4_K`, or with a fifth bit of `Q5_K`.
pub(super) fn q4_k(values: &[f32], weights: Option<&[f32]>, has_fifth_bit: bool, out: &mut [u8]) {
    let (top, size, first, count) =
        if has_fifth_bit { (31.0, 176, -0.5, 16) } else { (15.0, 144, -1.0, 21) };
    let (values, given) = (groups::<32>(values), weights.map(groups));
    let mut fit = if let Some(weights) = &given {
        search::with_offset(&values, weights, top, Trials::FINE)
    } else {
        let typical = (totals(&values.map(|value| value * value)) / 32.0).map(f32::sqrt);
        let trials = Trials { first, step: 0.1, count, is_absolute: false };
        search::with_offset(&values, &values.map(|value| typical + value.abs()), top, trials)
    };
    let totals = given.as_ref().map(totals);
    for (number, block) in out.chunks_exact_mut(size).enumerate() {
        let mut store = |all: Lanes, at: usize| {
            let (shared, codes) = quantized::<8>(&all, totals.as_ref(), number, 63.0);
            (put_half(shared, &mut block[at..]), codes.map(|code| code.min(63)))
        };
        let ((scale, scales), (minimum, minimums)) = (store(fit.scale, 0), store(-fit.offset, 2));
        for low in 0..4 {
            block[4 + low] = scales[low] | scales[low + 4] >> 4 << 6;
            block[8 + low] = minimums[low] | minimums[low + 4] >> 4 << 6;
            block[12 + low] = scales[low + 4] & 15 | minimums[low + 4] << 4;
        }
        for group in 0..8 {
            fit.scale.0[8 * number + group] = scale * f32::from(scales[group]);
            fit.offset.0[8 * number + group] = -(minimum * f32::from(minimums[group]));
        }
    }
    search::round_again(&mut fit, &values, 0.0, top);
    let codes = bytes(&fit.codes);
    for (block, codes) in out.chunks_exact_mut(size).zip(codes.as_flattened().chunks_exact(256)) {
        put_bits::<1, 32>(codes, 4, &mut block[16..size - 128]);
        put_bits::<4, 32>(codes, 0, &mut block[size - 128..]);
    }
}

pub(super) fn q6_k(values: &[f32], weights: Option<&[f32]>, block: &mut [u8]) {
    let values = groups::<16>(values);
    let weights = weights.map_or_else(|| values.map(|value| value * value), groups);
    let mut fit = search::centred(&values, &weights, 32.0);
    let extreme = scales::extreme(&fit.scale.0);
    if extreme.abs() < NEGLIGIBLE {
        return block.fill(0);
    }
    let factor = -128.0 / extreme;
    let shared = put_half(1.0 / factor, &mut block[208..]);
    let scales = (fit.scale * factor).codes(-128.0, 127.0);
    block[192..208].copy_from_slice(&scales.0.map(byte));
    fit.scale = scales * shared;
    search::round_again(&mut fit, &values, 32.0, 63.0);
    let codes = bytes(&fit.codes);
    put_bits::<4, 64>(codes.as_flattened(), 0, &mut block[..128]);
    put_bits::<2, 32>(codes.as_flattened(), 4, &mut block[128..192]);
}
