//! MXFP4 as gpt-oss stores its experts: 4-bit floats, and a power of two for every 32.

use crate::error::Result;
use crate::format::dtype::Dtype;
use crate::quantized::blocks::{Arithmetic::Multiply, Blocks};
use crate::quantized::codes::{self, Codebook};
use crate::quantized::part::ComponentView;
use crate::quantized::weight::{Dequantized, Pieces, Scheme};
use crate::tensor::Tensor;
use crate::tensor::formula::Formula;

pub(super) const SCHEME: Scheme = Scheme { method: "mxfp4", needs_config: false, has_codes, plain };

/// The endings of the names of a weight's codes and scales.
pub(crate) const ENDINGS: [&str; 2] = ["_blocks", "_scales"];

fn has_codes(_: &ComponentView<'_>, name: &str, tensor: &Tensor) -> bool {
    name.ends_with(ENDINGS[0]) && tensor.dtype() == Dtype::U8 && tensor.shape().len() > 2
}

fn plain(pieces: &mut Pieces<'_>) -> Result<Dequantized> {
    let &[experts, outputs, groups, 16] = pieces.codes.shape() else {
        return Err(pieces.codes.misshapen(pieces.name, "[experts, outputs, groups, 16]"));
    };
    let name = pieces.name.strip_suffix(ENDINGS[0]).unwrap_or_default();
    let scales_name = format!("{name}{}", ENDINGS[1]);
    let scales = pieces.take_scales(&scales_name)?;
    if scales.shape() != [experts, outputs, groups] {
        return Err(scales.misshapen(&scales_name, &format!("{:?}", [experts, outputs, groups])));
    }
    // The plain model has each expert as [inputs, outputs].
    let words = pieces.codes.viewed(Dtype::U32, &[experts, outputs, 4 * groups]);
    let codes = codes::down_columns(&words, [0, 1, 2, 3, 4, 5, 6, 7], Codebook::E2M1);
    let values =
        Blocks::new(32, 1).apply(codes, Multiply, Formula::of(&scales.matrix_transposed()))?;
    Ok(Dequantized::new(name, values, "MXFP4"))
}
