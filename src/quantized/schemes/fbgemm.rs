//! `fbgemm_fp8`: FP8 with a scale for each output.

use super::fp8::is_fp8;
use crate::error::Result;
use crate::quantized::blocks::{Arithmetic::Multiply, Blocks, WHOLE};
use crate::quantized::weight::{Dequantized, Pieces, Scheme};
use crate::tensor::formula::Formula;

pub(super) const SCHEME: Scheme = Scheme {
    method: "fbgemm_fp8",
    needs_config: true,
    has_codes: |_, _, tensor| is_fp8(tensor),
    plain,
};

fn plain(pieces: &mut Pieces<'_>) -> Result<Dequantized> {
    let name = format!("{}_scale", pieces.name);
    let scales = pieces.take_scales(&name)?;
    // Llama 4's stacked experts have their outputs last, whatever the shape of their scales.
    let (blocks, shape) = match *pieces.codes.shape() {
        [outputs, _] => (Blocks::new(1, WHOLE), vec![outputs, 1]),
        [experts, _, outputs] => (Blocks::new(WHOLE, 1), vec![experts, 1, outputs]),
        _ => return Err(pieces.codes.misshapen(pieces.name, "a matrix, or a stack of them")),
    };
    let scales =
        scales.reshape(&shape).map_err(|_| scales.misshapen(&name, "one for each output"))?;
    let values = blocks.apply(Formula::of(pieces.codes), Multiply, Formula::of(&scales))?;
    Ok(Dequantized::new(pieces.name, values, "fbgemm FP8 by row"))
}
