//! The values in GGUF's blocks, bit for bit as ggml gives them.
//!
//! The six types that make up most models have loops here that compile to vector instructions.
//! Each multiplies in the order that ggml does. The rest are left to the anamnesis crate.

use anamnesis::{F32Out, GgufType, dequantize_gguf_blocks};
use half::f16;
use multiversion::multiversion;

use super::dtype::Dtype;
use crate::error::{Error, Result};

/// Little-endian F32, which need not be aligned.
type Single = [u8; 4];

/// The codebook of `IQ4_XS`.
const NON_LINEAR: [i8; 16] =
    [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];

/// Fills `out` with the F32 values of whole `blocks`.
pub(crate) fn decode(dtype: Dtype, blocks: &[u8], out: &mut [u8]) -> Result<()> {
    let f32s = out.as_chunks_mut().0;
    match dtype {
        Dtype::Q4_0 => q4_0(blocks, f32s),
        Dtype::Q8_0 => q8_0(blocks, f32s),
        Dtype::Q4K => q4_k(blocks, f32s),
        Dtype::Q5K => q5_k(blocks, f32s),
        Dtype::Q6K => q6_k(blocks, f32s),
        Dtype::IQ4XS => iq4_xs(blocks, f32s),
        _ => return any_other(dtype, blocks, out),
    }
    Ok(())
}

fn any_other(dtype: Dtype, blocks: &[u8], mut out: &mut [u8]) -> Result<()> {
    let undecodable = || Error::invalid(format!("{dtype} cannot be decoded"));
    let kind = kind_of(dtype).ok_or_else(undecodable)?;
    let count = out.len() / 4;
    let take = |values: &[u8]| {
        let (now, rest) = std::mem::take(&mut out).split_at_mut(values.len());
        now.copy_from_slice(values);
        out = rest;
        Ok(())
    };
    dequantize_gguf_blocks::<F32Out, _>(blocks, kind, count, take).map_err(|_| undecodable())
}

fn kind_of(dtype: Dtype) -> Option<GgufType> {
    Some(match dtype {
        Dtype::Q1_0 => GgufType::Q1_0,
        Dtype::Q2_0 => GgufType::Q2_0,
        Dtype::Q4_1 => GgufType::Q4_1,
        Dtype::Q5_0 => GgufType::Q5_0,
        Dtype::Q5_1 => GgufType::Q5_1,
        Dtype::Q8_1 => GgufType::Q8_1,
        Dtype::Q2K => GgufType::Q2_K,
        Dtype::Q3K => GgufType::Q3_K,
        Dtype::Q8K => GgufType::Q8_K,
        Dtype::IQ1S => GgufType::IQ1_S,
        Dtype::IQ1M => GgufType::IQ1_M,
        Dtype::IQ2XXS => GgufType::IQ2_XXS,
        Dtype::IQ2XS => GgufType::IQ2_XS,
        Dtype::IQ2S => GgufType::IQ2_S,
        Dtype::IQ3XXS => GgufType::IQ3_XXS,
        Dtype::IQ3S => GgufType::IQ3_S,
        Dtype::IQ4NL => GgufType::IQ4_NL,
        Dtype::TQ1_0 => GgufType::TQ1_0,
        Dtype::TQ2_0 => GgufType::TQ2_0,
        Dtype::MXFP4 => GgufType::MXFP4,
        Dtype::NVFP4 => GgufType::NVFP4,
        _ => return None,
    })
}

/// Pairs each block of `BYTES` bytes with the output for its `VALUES` values.
#[inline]
fn each<'a, const BYTES: usize, const VALUES: usize>(
    blocks: &'a [u8],
    out: &'a mut [Single],
) -> impl Iterator<Item = (&'a [u8; BYTES], &'a mut [Single; VALUES])> {
    blocks.as_chunks().0.iter().zip(out.as_chunks_mut().0)
}

/// The F16 at the start of `bytes`. The faster conversion in `half` would cost a call per block.
#[inline]
fn half_at(bytes: &[u8]) -> f32 {
    f16::from_le_bytes([bytes[0], bytes[1]]).to_f32_const()
}

/// Decodes `Q4_0`: an F16 scale, then 16 bytes whose low nibbles come before their high nibbles.
#[multiversion(targets("x86_64+avx2"))]
fn q4_0(blocks: &[u8], out: &mut [Single]) {
    for (block, out) in each::<18, 32>(blocks, out) {
        let scale = half_at(block);
        // One loop of 32 is vectorised, where two of 16 are not.
        let mut twice = [0; 32];
        twice[..16].copy_from_slice(&block[2..]);
        twice[16..].copy_from_slice(&block[2..]);
        for (place, (value, byte)) in out.iter_mut().zip(twice).enumerate() {
            let code = i32::from(byte) >> (place / 16 * 4) & 15;
            *value = ((code - 8) as f32 * scale).to_le_bytes();
        }
    }
}

/// Decodes `Q8_0`: an F16 scale, then 32 signed bytes.
#[multiversion(targets("x86_64+avx2"))]
fn q8_0(blocks: &[u8], out: &mut [Single]) {
    for (block, out) in each::<34, 32>(blocks, out) {
        let scale = half_at(block);
        for (value, &byte) in out.iter_mut().zip(&block[2..]) {
            *value = (f32::from(byte as i8) * scale).to_le_bytes();
        }
    }
}

/// The scale and the offset of each group of 32 in a block of `Q4_K` or `Q5_K`. After two F16
/// factors, twelve bytes pack six bits for each.
#[inline]
fn group_factors(block: &[u8]) -> [(f32, f32); 8] {
    let scale = half_at(block);
    let offset = half_at(&block[2..]);
    let packed = &block[4..16];
    let mut factors = [(0.0, 0.0); 8];
    for group in 0..4 {
        let first = packed[group];
        let second = packed[group + 4];
        let shared = packed[group + 8];
        factors[group] = (scale * f32::from(first & 63), offset * f32::from(second & 63));
        let later = (shared & 15 | first >> 6 << 4, shared >> 4 | second >> 6 << 4);
        factors[group + 4] = (scale * f32::from(later.0), offset * f32::from(later.1));
    }
    factors
}

/// Decodes `Q4_K`. Each 32 bytes hold one group in their low nibbles and the next in their high
/// ones.
#[multiversion(targets("x86_64+avx2"))]
fn q4_k(blocks: &[u8], out: &mut [Single]) {
    for (block, out) in each::<144, 256>(blocks, out) {
        let groups = out.as_chunks_mut::<32>().0.iter_mut().zip(group_factors(block));
        for (group, (out, (scale, offset))) in groups.enumerate() {
            let bytes = &block[16 + group / 2 * 32..][..32];
            let shift = group % 2 * 4;
            for (value, &byte) in out.iter_mut().zip(bytes) {
                let code = i32::from(byte) >> shift & 15;
                *value = (scale * code as f32 - offset).to_le_bytes();
            }
        }
    }
}

/// Decodes `Q5_K`. It is `Q4_K` with 32 more bytes before the codes, which hold their fifth bits.
#[multiversion(targets("x86_64+avx2"))]
fn q5_k(blocks: &[u8], out: &mut [Single]) {
    for (block, out) in each::<176, 256>(blocks, out) {
        let groups = out.as_chunks_mut::<32>().0.iter_mut().zip(group_factors(block));
        for (group, (out, (scale, offset))) in groups.enumerate() {
            let bytes = &block[48 + group / 2 * 32..][..32];
            let shift = group % 2 * 4;
            for ((value, &byte), &fifths) in out.iter_mut().zip(bytes).zip(&block[16..48]) {
                let code = i32::from(byte) >> shift & 15 | (i32::from(fifths) >> group & 1) << 4;
                *value = (scale * code as f32 - offset).to_le_bytes();
            }
        }
    }
}

/// Decodes `Q6_K`: 128 bytes of low nibbles, 64 bytes of the two high bits, a signed scale for each
/// 16 values, and an F16 factor.
#[multiversion(targets("x86_64+avx2"))]
fn q6_k(blocks: &[u8], out: &mut [Single]) {
    for (block, out) in each::<210, 256>(blocks, out) {
        let factor = half_at(&block[208..]);
        let mut codes = [0; 256];
        for (group, codes) in codes.as_chunks_mut::<32>().0.iter_mut().enumerate() {
            let half = group / 4;
            let quarter = group % 4;
            let lows = &block[half * 64 + quarter % 2 * 32..][..32];
            let highs = &block[128 + half * 32..][..32];
            for ((code, &low), &high) in codes.iter_mut().zip(lows).zip(highs) {
                *code =
                    (low >> (quarter / 2 * 4) & 15 | (high >> (quarter * 2) & 3) << 4) as i8 - 32;
            }
        }
        let groups = out.as_chunks_mut::<16>().0.iter_mut().zip(codes.as_chunks::<16>().0);
        for ((out, codes), &scale) in groups.zip(&block[192..208]) {
            let scale = factor * f32::from(scale as i8);
            for (value, &code) in out.iter_mut().zip(codes) {
                *value = (scale * f32::from(code)).to_le_bytes();
            }
        }
    }
}

/// Decodes `IQ4_XS`: an F16 factor, the high and then the low bits of eight scales, and 16 bytes of
/// codes for each group.
#[multiversion(targets("x86_64+avx2"))]
fn iq4_xs(blocks: &[u8], out: &mut [Single]) {
    for (block, out) in each::<136, 256>(blocks, out) {
        let factor = half_at(block);
        let highs = u16::from_le_bytes([block[2], block[3]]);
        for (group, out) in out.as_chunks_mut::<32>().0.iter_mut().enumerate() {
            let low = i32::from(block[4 + group / 2]) >> (group % 2 * 4) & 15;
            let scale = factor * ((low | (i32::from(highs) >> (group * 2) & 3) << 4) - 32) as f32;
            let values = NON_LINEAR.map(|value| (scale * f32::from(value)).to_le_bytes());
            for (place, &byte) in block[8 + group * 16..][..16].iter().enumerate() {
                out[place] = values[usize::from(byte & 15)];
                out[place + 16] = values[usize::from(byte >> 4)];
            }
        }
    }
}
