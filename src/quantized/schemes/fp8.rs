//! FP8 with a scale for each block or for the whole tensor, as DeepSeek, Qwen and vLLM store it.

use crate::error::{Error, Result};
use crate::quantized::blocks::{Arithmetic::Multiply, Blocks, WHOLE, apply_one};
use crate::quantized::part::ComponentView;
use crate::quantized::weight::{Dequantized, Pieces, Scheme};
use crate::tensor::Tensor;
use crate::tensor::formula::Formula;

pub(super) const SCHEME: Scheme = Scheme { method: "fp8", needs_config: false, has_codes, plain };

/// The suffixes of scale names. Despite its name, `_scale_inv` is also a multiplier.
const ENDINGS: [&str; 2] = ["_scale_inv", "_scale"];
/// The block size that transformers assumes when the config gives none.
const USUAL_BLOCK: [u64; 2] = [128, 128];

fn has_codes(part: &ComponentView<'_>, name: &str, tensor: &Tensor) -> bool {
    let is_scale = ENDINGS.iter().any(|ending| name.ends_with(ending));
    !is_scale && (scale_of(part, name).is_some() || (part.method.is_some() && is_fp8(tensor)))
}

pub(super) fn is_fp8(tensor: &Tensor) -> bool {
    tensor.dtype().is_small_float() && tensor.dtype().bits() == 8
}

fn scale_of(part: &ComponentView<'_>, name: &str) -> Option<String> {
    part.checkpoint.tensors.get(name).filter(|tensor| is_fp8(tensor))?;
    ENDINGS.iter().map(|ending| format!("{name}{ending}")).find(|scale| part.has(scale))
}

fn plain(pieces: &mut Pieces<'_>) -> Result<Dequantized> {
    let part = pieces.part;
    let name = pieces.name;
    let codes = Formula::of(pieces.codes);
    let scale = scale_of(part, name).unwrap_or_else(|| format!("{name}{}", ENDINGS[0]));
    let scales = pieces.take_scales(&scale)?;
    let block =
        serde_json::from_value::<Option<[u64; 2]>>(part.settings["weight_block_size"].clone());
    let [height, width] = match block {
        Ok(None) => USUAL_BLOCK,
        Ok(Some(block)) if !block.contains(&0) => block,
        _ => return Err(Error::invalid("weight_block_size in the config is not two sizes")),
    };
    let blocks = Blocks::new(height, width);
    let matrices = Blocks::new(WHOLE, WHOLE);
    let is_blocked = !part.settings["weight_block_size"].is_null() || scales.elements() > 1;
    let (values, scheme) = if is_blocked && blocks.fit(&codes.shape, scales.shape()) {
        let scheme = format!("FP8 in blocks of {height} by {width}");
        (blocks.apply(codes, Multiply, Formula::of(&scales))?, scheme)
    } else if scales.elements() == 1 {
        (apply_one(codes, Multiply, Formula::of(&scales))?, "FP8 per tensor".into())
    } else if matrices.fit(&codes.shape, scales.shape()) {
        (matrices.apply(codes, Multiply, Formula::of(&scales))?, "FP8 per tensor".into())
    } else {
        let expected = format!("one number, or one for each block of {height} by {width}");
        return Err(scales.misshapen(&scale, &expected));
    };
    Ok(Dequantized::new(name, values, scheme))
}
