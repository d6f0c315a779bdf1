//! Laying out codes and scales as a block stores them.

#![expect(clippy::inline_always, reason = "each caller is compiled for its own instructions")]

use half::f16;

/// Stores a scale as F16, and gives the value that it then has.
#[inline(always)]
pub(super) fn put_half(value: f32, out: &mut [u8]) -> f32 {
    let half = f16::from_f32(value);
    out[..2].copy_from_slice(&half.to_le_bytes());
    half.to_f32()
}

/// Stores `BITS` bits of each code, from bit `shift` on. Each `RUN` bytes take a run of as many codes
/// in their lowest bits, the next run above those, and so on until they are full.
#[inline(always)]
pub(super) fn put_bits<const BITS: usize, const RUN: usize>(
    codes: &[u8],
    shift: u8,
    out: &mut [u8],
) {
    let runs = codes.as_chunks::<RUN>().0.chunks_exact(8 / BITS);
    for (runs, bytes) in runs.zip(out.as_chunks_mut::<RUN>().0) {
        let mut packed = [0; RUN];
        for (number, run) in runs.iter().enumerate() {
            for (byte, code) in packed.iter_mut().zip(run) {
                *byte |= (code >> shift & ((1 << BITS) - 1)) << (number * BITS);
            }
        }
        *bytes = packed;
    }
}

/// Stores a block of 32 codes of 4 or 5 bits, which fill `out`.
#[inline(always)]
pub(super) fn put_short_block(codes: &[u8; 32], out: &mut [u8]) {
    let (fifth_bits, rest) = out.split_at_mut(out.len() - 16);
    for (byte, &eight) in fifth_bits.iter_mut().zip(codes.as_chunks::<8>().0) {
        // The product gathers the lowest bit of each byte in the highest byte.
        let bits = u64::from_le_bytes(eight) >> 4 & 0x0101_0101_0101_0101;
        *byte = (bits.wrapping_mul(0x0102_0408_1020_4080) >> 56) as u8;
    }
    put_bits::<4, 16>(codes, 0, rest);
}
