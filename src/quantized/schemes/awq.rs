//! AWQ in its `gemm` layout: 4-bit integers, with a scale and a zero point for each group of inputs.

use crate::error::Result;
use crate::format::dtype::Dtype::I32;
use crate::quantized::blocks::Arithmetic::{Multiply, Subtract};
use crate::quantized::blocks::Blocks;
use crate::quantized::codes::{self, Codebook};
use crate::quantized::part::unknown;
use crate::quantized::weight::{Dequantized, Pieces, Scheme, leaf_of};
use crate::tensor::formula::Formula;

pub(super) const SCHEME: Scheme = Scheme {
    method: "awq",
    needs_config: true,
    has_codes: |_, name, _| leaf_of(name) == "qweight",
    plain,
};

/// AWQ's packing order: the nibble of a word that holds each of its eight outputs.
const ORDER: [u32; 8] = [0, 4, 1, 5, 2, 6, 3, 7];

fn plain(pieces: &mut Pieces<'_>) -> Result<Dequantized> {
    let part = pieces.part;
    for key in ["version", "format", "checkpoint_format"] {
        part.require(key, &["gemm"])?;
    }
    part.require("bits", &["4"])?;
    part.require("w_bit", &["4"])?;
    part.require("zero_point", &["true"])?;
    part.require("backend", &["autoawq", "auto"])?;
    if part.is_transposing(pieces.name) {
        return Err(unknown("AWQ of a Conv1D layer"));
    }
    let (packed, [inputs, _]) = pieces.take_matrix(pieces.name, I32)?;
    let (zeros, [groups, _]) = pieces.take_matrix(&pieces.beside("qzeros"), I32)?;
    let scales = pieces.take_scales(&pieces.beside("scales"))?;
    if scales.shape().len() != 2 || !inputs.is_multiple_of(groups) {
        return Err(scales.misshapen(&pieces.beside("scales"), "[groups, outputs]"));
    }
    let [codes, zeros] =
        [packed, zeros].map(|it| codes::down_columns(it, ORDER, Codebook::Plus(0)));
    let blocks = Blocks::new(1, inputs / groups);
    let values = blocks.apply(codes, Subtract, zeros)?;
    let values = blocks.apply(values, Multiply, Formula::of(&scales.matrix_transposed()))?;
    Ok(Dequantized::new(pieces.beside("weight"), values, "AWQ, 4 bits"))
}
