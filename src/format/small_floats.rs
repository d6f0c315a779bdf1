//! The values of the 4- and 8-bit floats.

use once_cell::race::OnceBox;

use super::dtype::Dtype::{
    self, BF16, Bool, C64, F4, F6E2M3, F6E3M2, F8E4M3, F8E4M3Fnuz, F8E5M2, F8E5M2Fnuz, F8E8M0, F16,
    F32, F64, I8, I16, I32, I64, U8, U16, U32, U64,
};
use super::dtype::any_block;

/// Splits a byte into two F4 codes. The low nibble comes first, as in torch.
pub(crate) fn unpack_f4(byte: u8) -> [u8; 2] {
    [byte & 0xF, byte >> 4]
}

/// The value of each code of a 4- or 8-bit float.
pub(crate) fn table(dtype: Dtype) -> &'static [f32; 256] {
    static TABLES: [OnceBox<[f32; 256]>; Dtype::ALL.len()] = [const { OnceBox::new() }; _];
    TABLES[dtype as usize]
        .get_or_init(|| Box::new(std::array::from_fn(|code| value(dtype, code as i32))))
}

fn value(dtype: Dtype, code: i32) -> f32 {
    let (mantissa_bits, bias) = match (dtype, code) {
        (F8E8M0, 0xFF)
        | (F8E4M3Fnuz | F8E5M2Fnuz, 0x80)
        | (F8E4M3, 0x7F | 0xFF)
        | (F8E5M2, 0x7D..=0x7F | 0xFD..) => return f32::NAN,
        (F8E5M2, 0x7C) => return f32::INFINITY,
        (F8E5M2, 0xFC) => return f32::NEG_INFINITY,
        (F8E8M0, _) => return 2_f64.powi(code - 127) as f32,
        (F8E5M2, _) => (2, 15),
        (F8E5M2Fnuz, _) => (2, 16),
        (F8E4M3, _) => (3, 7),
        (F8E4M3Fnuz, _) => (3, 8),
        (F4, _) => (1, 1),
        (
            any_block!()
            | Bool
            | U8
            | I8
            | U16
            | I16
            | U32
            | I32
            | U64
            | I64
            | F6E2M3
            | F6E3M2
            | F16
            | BF16
            | F32
            | F64
            | C64,
            _,
        ) => unreachable!("{dtype} is not a 4- or 8-bit float"),
    };
    let sign = 1 << (dtype.bits() - 1);
    let exponent = (code % sign) >> mantissa_bits;
    let mantissa = code % (1 << mantissa_bits);
    let significand = mantissa + (i32::from(exponent > 0) << mantissa_bits);
    let magnitude = significand as f32 * 2_f32.powi(exponent.max(1) - bias - mantissa_bits);
    if code & sign == 0 { magnitude } else { -magnitude }
}
