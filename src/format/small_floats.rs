//! The values of the 4- and 8-bit floats.

use std::sync::OnceLock;

use super::dtype::Dtype;

/// The first of a pair is the low half of its byte, as in torch.
pub(crate) fn unpack_f4(byte: u8) -> [u8; 2] {
    [byte & 0xF, byte >> 4]
}

/// The value of each code.
pub(crate) fn table(dtype: Dtype) -> &'static [f32; 256] {
    static TABLES: [OnceLock<[f32; 256]>; Dtype::ALL.len()] = [const { OnceLock::new() }; _];
    TABLES[dtype as usize].get_or_init(|| std::array::from_fn(|code| value(dtype, code as i32)))
}

fn value(dtype: Dtype, code: i32) -> f32 {
    let (mantissa_bits, bias) = match (dtype, code) {
        (Dtype::F8E8M0, 0xFF)
        | (Dtype::F8E4M3Fnuz | Dtype::F8E5M2Fnuz, 0x80)
        | (Dtype::F8E4M3, 0x7F | 0xFF)
        | (Dtype::F8E5M2, 0x7D..=0x7F | 0xFD..) => return f32::NAN,
        (Dtype::F8E5M2, 0x7C) => return f32::INFINITY,
        (Dtype::F8E5M2, 0xFC) => return f32::NEG_INFINITY,
        (Dtype::F8E8M0, _) => return 2_f64.powi(code - 127) as f32,
        (Dtype::F8E5M2, _) => (2, 15),
        (Dtype::F8E5M2Fnuz, _) => (2, 16),
        (Dtype::F8E4M3, _) => (3, 7),
        (Dtype::F8E4M3Fnuz, _) => (3, 8),
        _ => (1, 1),
    };
    let sign = 1 << (dtype.bits() - 1);
    let (exponent, mantissa) = ((code % sign) >> mantissa_bits, code % (1 << mantissa_bits));
    let significand = mantissa + (i32::from(exponent > 0) << mantissa_bits);
    let magnitude = significand as f32 * 2_f32.powi(exponent.max(1) - bias - mantissa_bits);
    if code & sign == 0 { magnitude } else { -magnitude }
}
