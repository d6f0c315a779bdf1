//! ComfyUI's FP8, which has a scale for each weight, row or block of a row, and no config.

use serde::Deserialize;

use super::fp8::is_fp8;
use crate::error::Result;
use crate::quantized::blocks::{Arithmetic::Multiply, Blocks, WHOLE, apply_one};
use crate::quantized::part::{ComponentView, unknown};
use crate::quantized::weight::{Dequantized, Pieces, Scheme, beside, leaf_of};
use crate::tensor::Tensor;
use crate::tensor::formula::Formula;
use crate::text::quoted;

pub(super) const SCHEME: Scheme = Scheme { method: "comfy", needs_config: false, has_codes, plain };

/// Some files list their quantized layers under this key, and have no `comfy_quant` tensors.
pub(crate) const METADATA_KEY: &str = "_quantization_metadata";

#[derive(Deserialize)]
struct Layer {
    format: String,
}

fn has_codes(part: &ComponentView<'_>, name: &str, tensor: &Tensor) -> bool {
    let has = |leaf| part.has(&beside(name, leaf));
    let is_listed = || part.checkpoint.metadata().any(|(key, _)| key == METADATA_KEY);
    leaf_of(name) == "weight"
        && (has("comfy_quant")
            || has("scale_weight")
            || (is_fp8(tensor) && has("weight_scale") && is_listed()))
}

fn plain(pieces: &mut Pieces<'_>) -> Result<Dequantized> {
    let description = pieces.beside("comfy_quant");
    if pieces.part.has(&description) {
        let Layer { format } = pieces.take_json(&description)?;
        if !["float8_e4m3fn", "float8_e5m2"].contains(&&*format) {
            return Err(unknown(&format!("ComfyUI's format {}", quoted(&format))));
        }
    }
    if !is_fp8(pieces.codes) {
        return Err(pieces.codes.misshapen(pieces.name, "FP8"));
    }
    let old_name = Some(pieces.beside("scale_weight")).filter(|name| pieces.part.has(name));
    let name = old_name.unwrap_or_else(|| pieces.beside("weight_scale"));
    let scale = pieces.take_scales(&name)?;
    let codes = Formula::of(pieces.codes);
    let values = match (pieces.codes.shape(), scale.shape()) {
        _ if scale.elements() == 1 => apply_one(codes, Multiply, Formula::of(&scale))?,
        (&[rows, _], &[count] | &[count, 1]) if count == rows => {
            Blocks::new(1, WHOLE).apply(codes, Multiply, Formula::of(&scale))?
        }
        (&[rows, columns], &[count, blocks, 1])
            if count == rows && columns.is_multiple_of(blocks) =>
        {
            Blocks::new(1, columns / blocks).apply(codes, Multiply, Formula::of(&scale))?
        }
        _ => return Err(scale.misshapen(&name, "one number, [outputs, 1] or [outputs, blocks, 1]")),
    };
    Ok(Dequantized::new(pieces.name, values, "ComfyUI FP8"))
}
