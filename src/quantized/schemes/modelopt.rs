//! NVIDIA's ModelOpt: FP8, and NVFP4 with a scale for each group and another for the tensor.

use super::fp8::{is_fp8, scaled};
use crate::error::Result;
use crate::format::dtype::Dtype;
use crate::quantized::blocks::{Arithmetic::Multiply, Blocks, apply_one};
use crate::quantized::codes::{self, Codebook};
use crate::quantized::part::{ComponentView, unknown};
use crate::quantized::weight::{Dequantized, Pieces, Scheme, leaf_of};
use crate::tensor::Tensor;
use crate::tensor::formula::Formula;

pub(super) const SCHEME: Scheme =
    Scheme { method: "modelopt", needs_config: true, has_codes, plain };

const GROUP: u64 = 16;

fn has_codes(part: &ComponentView<'_>, name: &str, tensor: &Tensor) -> bool {
    !tensor.dtype().is_castable() && part.has(&name_of("weight_scale", name))
}

/// The name of a tensor that goes with `codes`. Stacked experts are no module, and lend it theirs.
fn name_of(what: &str, codes: &str) -> String {
    match codes.strip_suffix("weight") {
        Some(module) => format!("{module}{what}"),
        None => format!("{codes}_{what}"),
    }
}

// One model can mix the two, and each layer's tensors show which it has.
fn plain(pieces: &mut Pieces<'_>) -> Result<Dequantized> {
    if pieces.part.has(&name_of("pre_quant_scale", pieces.name)) {
        return Err(unknown("ModelOpt's AWQ or SmoothQuant (pre_quant_scale)"));
    }
    let name = name_of("weight_scale", pieces.name);
    let scales = pieces.take_scales(&name)?;
    // Stacked experts are quantized as [outputs, inputs], and then transposed.
    let is_transposed = leaf_of(pieces.name) != "weight" && pieces.codes.shape().len() == 3;
    let codes = pieces.codes;
    if is_fp8(codes) && scales.dtype().is_castable() {
        if is_transposed && scales.elements() > 1 {
            return Err(unknown("ModelOpt's FP8 by row on stacked experts"));
        }
        let (values, how) = scaled(Formula::of(codes), (&name, &scales), None)?;
        return Ok(Dequantized::new(pieces.name, values, format!("ModelOpt FP8 {how}")));
    }
    let values = match (codes.dtype(), scales.dtype(), scales.shape()) {
        (Dtype::U8, Dtype::F8E4M3, [_, _, _]) if is_transposed => {
            nvfp4(pieces, &codes.matrix_transposed(), &scales.matrix_transposed())?
        }
        (Dtype::U8, Dtype::F8E4M3, _) if !is_transposed => nvfp4(pieces, codes, &scales)?,
        _ => {
            return Err(unknown(&format!(
                "ModelOpt's {} with scales of {}",
                codes.dtype(),
                scales.spec
            )));
        }
    };
    Ok(Dequantized { is_transposed, ..Dequantized::new(pieces.name, values, "ModelOpt NVFP4") })
}

fn nvfp4(pieces: &mut Pieces<'_>, codes: &Tensor, scales: &Tensor) -> Result<Formula> {
    let name = name_of("weight_scale_2", pieces.name);
    let global = pieces.take_scales(&name)?;
    if global.elements() != 1 {
        return Err(global.misshapen(&name, "one number"));
    }
    let scales = apply_one(Formula::of(scales), Multiply, Formula::of(&global))?;
    let columns = codes.shape().last().map_or(0, |bytes| 2 * bytes);
    let values = codes::along_rows(codes, 4, columns, Codebook::E2M1)?;
    Blocks::new(1, GROUP).apply(values, Multiply, scales)
}
