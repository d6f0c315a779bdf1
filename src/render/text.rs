//! A tensor as text. Every column has one width, so any byte of it can be found by arithmetic.

use std::fmt::Write as _;

use crate::error::Result;
use crate::format::dtype::{Dtype, NumberKind};
use crate::tensor::Tensor;
use crate::tensor::content::ContentRef;
use crate::tensor::records::records;

/// The decimals and exponent digits with which any `f32` (`SINGLE`) or `f64` (`DOUBLE`)
/// round-trips.
const SINGLE: (usize, usize) = (8, 2);
const DOUBLE: (usize, usize) = (16, 3);

fn width(dtype: Dtype) -> usize {
    let float =
        |(decimals, exponent): (usize, usize)| "-0.".len() + decimals + "e+".len() + exponent;
    match dtype.number_kind() {
        NumberKind::Boolean => 1,
        // The digits of the largest value, and a sign.
        NumberKind::Integer => (1_u128 << dtype.bits()).ilog10() as usize + 2,
        NumberKind::Single | NumberKind::Opaque => float(SINGLE),
        NumberKind::Double => float(DOUBLE),
        NumberKind::Complex => 2 * float(SINGLE) + "j".len(),
    }
}

/// Appends `value` in C's `%e` format. Rust's `{:e}` has no sign or padding in the exponent.
fn push_float(cell: &mut String, value: f64, (decimals, digits): (usize, usize)) {
    if value.is_nan() {
        return cell.push_str("nan");
    }
    let start = cell.len();
    let _ = write!(cell, "{value:.decimals$e}");
    if let Some(at) = cell[start..].find('e').map(|at| start + at + 1) {
        let exponent: i32 = cell[at..].parse().unwrap_or_default();
        cell.truncate(at);
        let _ = write!(cell, "{exponent:+0width$}", width = digits + 1);
    }
}

pub(super) fn content(tensor: Tensor) -> ContentRef {
    let dtype = tensor.dtype();
    let width = width(tensor.dtype());
    let kind = dtype.number_kind();
    let line = tensor.shape().last().copied().unwrap_or(1);
    records(tensor.content.clone(), tensor.elements(), width + 1, move |first, out| {
        let count = out.len() / (width + 1);
        let mut cell = String::new();
        let mut fill = |write: &dyn Fn(&mut String, usize)| -> Result<()> {
            for (number, record) in out.chunks_exact_mut(width + 1).enumerate() {
                cell.clear();
                write(&mut cell, number);
                cell.push(if (first + number as u64 + 1).is_multiple_of(line) {
                    '\n'
                } else {
                    ' '
                });
                let (padding, text) = record.split_at_mut(width + 1 - cell.len());
                padding.fill(b' ');
                text.copy_from_slice(cell.as_bytes());
            }
            Ok(())
        };
        if dtype.is_integer() {
            let values = tensor.read_integers(first, count)?;
            return fill(&|cell, number| cell.push_str(&values[number].to_string()));
        }
        let values = tensor.read_complex(first, count)?;
        fill(&|cell, number| {
            let [real, imaginary] = values[number];
            push_float(cell, real, if kind == NumberKind::Double { DOUBLE } else { SINGLE });
            if kind == NumberKind::Complex {
                cell.push(if imaginary.is_sign_negative() { '-' } else { '+' });
                push_float(cell, imaginary.abs(), SINGLE);
                cell.push('j');
            }
        })
    })
}
