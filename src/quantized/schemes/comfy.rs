//! ComfyUI's FP8, which has a scale for each weight, row or block of a row, and no config.

use serde::Deserialize;
use serde_json::Value;

use super::fp8::is_fp8;
use crate::error::Result;
use crate::format::dtype::{Dtype, Spec};
use crate::quantized::blocks::{Arithmetic::Multiply, Blocks, WHOLE, apply_one};
use crate::quantized::encoder::{self, Encoder, Loader, Plain};
use crate::quantized::part::{ComponentView, unknown};
use crate::quantized::rounding::{E4M3, Grid, Scale, round};
use crate::quantized::strips::{Layout, from_pass};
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

pub(super) const ENCODER: Encoder = Encoder {
    name: "fp8-comfy",
    loader: Loader::Comfy,
    multiples: [1, 1],
    encode,
    settings: |_, _| Value::Null,
};

fn encode(weight: &Plain) -> encoder::Layer {
    const DESCRIPTION: &str = r#"{"format": "float8_e4m3fn"}"#;
    let scale_for = |largest: &f32| {
        let scale = largest / E4M3::LARGEST;
        Scale::multiplying(scale.recip(), scale)
    };
    let layout = Layout {
        codes: Spec::new(Dtype::F8E4M3, weight.shape),
        scales: Spec::new(Dtype::F32, [0]),
        unit: 1,
        unit_bytes: [1, 0],
        pass: Some(weight.largest.as_input()),
    };
    let largest = weight.largest.clone();
    let [codes, _] = weight.encoded(layout, move |_, values| {
        Ok([round::<E4M3>(values, values.len(), &[scale_for(largest.get()?)]), Vec::new()])
    });
    let stored = move |largest: &f32| scale_for(largest).decoded.to_le_bytes().into();
    vec![
        ("weight", codes),
        ("weight_scale", from_pass(Spec::new(Dtype::F32, []), &weight.largest, stored)),
        ("comfy_quant", Tensor::literal(Dtype::U8, &[DESCRIPTION.len() as u64], DESCRIPTION)),
    ]
}
