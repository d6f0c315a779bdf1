//! The header of NumPy's `.npy` files.
//!
//! The `npyz` crate refuses the shapes that Python 2 wrote, such as `(3L, 4L)`, and its parser
//! recurses without a limit, so a header of nested brackets would end the daemon.

use super::MAX_DIMENSIONS;
use super::dtype::{Dtype, Spec};
use crate::error::{Defect, Result};
use crate::text::quoted;

pub(crate) const MAGIC: &[u8] = b"\x93NUMPY";
/// The longest header that is read. No plain array needs more.
pub(crate) const MAX_HEADER: u64 = 1 << 16;
/// The header length of nearly every array.
pub(crate) const USUAL_HEADER: u64 = 128;
const CODES: &[(&str, Dtype)] = &[
    ("b1", Dtype::Bool),
    ("u1", Dtype::U8),
    ("i1", Dtype::I8),
    ("u2", Dtype::U16),
    ("i2", Dtype::I16),
    ("f2", Dtype::F16),
    ("u4", Dtype::U32),
    ("i4", Dtype::I32),
    ("f4", Dtype::F32),
    ("u8", Dtype::U64),
    ("i8", Dtype::I64),
    ("f8", Dtype::F64),
    ("c8", Dtype::C64),
];

pub(crate) struct Header {
    pub spec: Spec,
    pub is_big_endian: bool,
    pub is_fortran_order: bool,
    /// Where the data starts.
    pub length: u64,
}

/// The dtype for a NumPy type code such as `<f4`.
pub(crate) fn dtype_of(code: &str) -> Option<Dtype> {
    let code = code.trim_start_matches(['<', '>', '|', '=']);
    CODES.iter().find(|(each, _)| *each == code).map(|&(_, dtype)| dtype)
}

/// The header's text without white space, and where the data starts.
fn text_of(start: &[u8]) -> Option<(String, usize)> {
    let (prefix, length) = match *start.strip_prefix(MAGIC)? {
        [1, 0, a, b, ..] => (10, usize::from(u16::from_le_bytes([a, b]))),
        [2 | 3, 0, a, b, c, d, ..] => (12, u32::from_le_bytes([a, b, c, d]) as usize),
        _ => return None,
    };
    let text = String::from_utf8_lossy(start.get(prefix..prefix + length)?);
    Some((text.replace('"', "'").replace(char::is_whitespace, ""), prefix + length))
}

fn code_in(text: &str) -> Option<&str> {
    let description = text.split_once("'descr':")?.1;
    Some(
        description
            .strip_prefix('\'')
            .and_then(|rest| rest.split('\'').next())
            .unwrap_or("structured"),
    )
}

/// Describes the array for an error message, if a checkpoint cannot hold its dtype.
pub(crate) fn unusable_kind(start: &[u8]) -> Option<String> {
    match code_in(&text_of(start)?.0).filter(|code| dtype_of(code).is_none())? {
        "|O" => Some("arrays of Python objects".to_owned()),
        code => Some(format!("arrays of the NumPy dtype {}", quoted(code))),
    }
}

/// Parses the start of a file.
pub(crate) fn parse(start: &[u8]) -> Result<Header, Defect> {
    let damaged =
        || Defect::new("is not a whole .npy file").with_hint("write it again with `numpy.save`");
    let (text, length) = text_of(start).ok_or_else(damaged)?;
    let value = |key: &str| Some(text.split_once(&format!("'{key}':"))?.1);

    let code = code_in(&text).ok_or_else(damaged)?;
    let dtype = dtype_of(code).ok_or_else(|| {
        let objects = if code == "|O" { ", of Python objects" } else { "" };
        let code = quoted(code);
        Defect::new(format!("has the NumPy dtype {code}{objects}, which a checkpoint cannot hold"))
            .with_hint(
                "save a plain numeric array; for BF16, save float32 and write {\"dtype\": \"BF16\"} \
                 to its sidecar",
            )
    })?;
    let is_fortran_order = match value("fortran_order") {
        Some(rest) if rest.starts_with("True") => true,
        Some(rest) if rest.starts_with("False") => false,
        _ => return Err(damaged()),
    };
    let sizes = value("shape").and_then(|rest| rest.strip_prefix('(')?.split_once(')'));
    let sizes = sizes.ok_or_else(damaged)?.0.split_terminator(',');
    let shape: Option<Vec<u64>> =
        sizes.map(|size| size.trim_end_matches('L').parse().ok()).collect();
    let shape = shape.filter(|shape| shape.len() <= MAX_DIMENSIONS).ok_or_else(damaged)?;
    Ok(Header {
        spec: Spec::new(dtype, shape),
        is_big_endian: code.starts_with('>'),
        is_fortran_order,
        length: length as u64,
    })
}

/// The header of a C-order, little-endian array. `None` for a dtype that NumPy lacks.
pub(crate) fn header(spec: &Spec) -> Option<Vec<u8>> {
    let (code, _) = CODES.iter().find(|(_, dtype)| *dtype == spec.dtype)?;
    let order = if spec.dtype.bits() == 8 { '|' } else { '<' };
    let sizes = spec.shape.iter().map(u64::to_string).collect::<Vec<_>>().join(", ");
    let comma = if spec.shape.len() == 1 { "," } else { "" };
    let text = format!(
        "{{'descr': '{order}{code}', 'fortran_order': False, 'shape': ({sizes}{comma}), }}"
    );
    // The data starts on a multiple of 64, so that a mapping of it is aligned.
    let prefix = MAGIC.len() + 4;
    let length = (prefix + text.len() + 1).next_multiple_of(64) - prefix;
    let padded = format!("{text:0$}\n", length - 1);
    Some([MAGIC, &[1, 0], &(length as u16).to_le_bytes(), padded.as_bytes()].concat())
}
