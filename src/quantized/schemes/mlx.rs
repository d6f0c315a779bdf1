//! MLX's affine quantization: integers, with a scale and a bias for each group.

use serde_json::Value;

use crate::error::{Error, Result};
use crate::format::dtype::Dtype;
use crate::quantized::blocks::Arithmetic::{Multiply, Plus};
use crate::quantized::blocks::Blocks;
use crate::quantized::codes::{self, Codebook};
use crate::quantized::part::unknown;
use crate::quantized::weight::{Dequantized, Pieces, Scheme, leaf_of};
use crate::tensor::formula::Formula;
use crate::text::quoted;

pub(super) const SCHEME: Scheme = Scheme {
    method: "mlx",
    needs_config: true,
    has_codes: |_, name, tensor| leaf_of(name) == "weight" && tensor.dtype() == Dtype::U32,
    plain,
};

fn plain(pieces: &mut Pieces<'_>) -> Result<Dequantized> {
    let all = &pieces.part.settings;
    let own = Some(&all[pieces.part.module_in_config(pieces.name)]).filter(|own| own.is_object());
    // A layer that has settings of its own takes none from the model's.
    let settings = own.unwrap_or(all);
    if let Value::String(mode) = &settings["mode"]
        && mode != "affine"
    {
        return Err(unknown(&format!("MLX's mode {}", quoted(mode))));
    }
    let (Some(bits), Some(size @ 1..)) =
        (settings["bits"].as_u64(), settings["group_size"].as_u64())
    else {
        return Err(Error::invalid("the config gives no bits and group_size for it"));
    };
    let scales = pieces.take_scales(&pieces.beside("scales"))?;
    let biases = pieces.take_scales(&pieces.beside("biases"))?;
    let columns = scales.shape().last().map_or(0, |groups| groups.saturating_mul(size));
    let codes = codes::along_rows(pieces.codes, bits, columns, Codebook::Plus(0))?;
    let blocks = Blocks::new(1, size);
    let values = blocks.apply(codes, Multiply, Formula::of(&scales))?;
    let values = blocks.apply(values, Plus, Formula::of(&biases))?;
    Ok(Dequantized::new(pieces.name, values, format!("MLX affine, {bits} bits")))
}
