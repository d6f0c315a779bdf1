//! bitsandbytes: 4-bit codebook indices with a scale for each block, or 8-bit integers with a scale
//! for each row.

pub(super) mod encode;

use serde::Deserialize;

use crate::error::{Error, Result};
use crate::format::dtype::{Dtype, Spec};
use crate::format::json::Shape;
use crate::quantized::blocks::{Arithmetic::Multiply, Blocks, WHOLE};
use crate::quantized::codes::{self, Codebook};
use crate::quantized::part::{ComponentView, unknown};
use crate::quantized::weight::{Dequantized, Pieces, Scheme, beside, leaf_of};
use crate::tensor::Tensor;
use crate::tensor::formula::Formula;
use crate::text::quoted;

pub(super) const SCHEME: Scheme =
    Scheme { method: "bitsandbytes", needs_config: false, has_codes, plain };

#[derive(Deserialize)]
struct State {
    shape: Shape,
    blocksize: std::num::NonZeroU64,
    /// This and `nested_offset` are present with double quantization, which quantizes the scales.
    nested_blocksize: Option<std::num::NonZeroU64>,
    nested_offset: Option<f64>,
}

/// A weight's 4-bit type (`nf4` or `fp4`), and the name of its `quant_state` tensor.
fn state_of(part: &ComponentView<'_>, name: &str) -> Option<(&'static str, String)> {
    let named = |kind| (kind, format!("{name}.quant_state.bitsandbytes__{kind}"));
    ["nf4", "fp4"].into_iter().map(named).find(|(_, state)| part.has(state))
}

fn has_codes(part: &ComponentView<'_>, name: &str, tensor: &Tensor) -> bool {
    let is_bytes = leaf_of(name) == "weight" && tensor.dtype() == Dtype::I8;
    state_of(part, name).is_some() || (is_bytes && part.has(&beside(name, "SCB")))
}

fn plain(pieces: &mut Pieces<'_>) -> Result<Dequantized> {
    let (values, kind) = match state_of(pieces.part, pieces.name) {
        Some((kind, state)) => (four_bits(pieces, &state)?, kind.to_ascii_uppercase()),
        None => (eight_bits(pieces)?, "8 bits".to_owned()),
    };
    let is_transposed = values.shape.len() == 2 && pieces.part.is_transposing(pieces.name);
    Ok(Dequantized {
        is_transposed,
        ..Dequantized::new(pieces.name, values, format!("bitsandbytes {kind}"))
    })
}

fn four_bits(pieces: &mut Pieces<'_>, state: &str) -> Result<Formula> {
    let name = pieces.name;
    let state = pieces.take_json::<State>(state)?;
    let count = Spec::new(Dtype::F32, state.shape.0.clone()).elements().unwrap_or(u64::MAX);
    let table = take_table(pieces, &format!("{name}.quant_map"), 16)?;
    // Blocks run on from one row to the next, and the codes may be stored as any dtype.
    let bytes = pieces.codes.viewed(Dtype::U8, &[1, pieces.codes.nbytes()]);
    let codes = codes::along_rows(&bytes, 4, count, Codebook::Listed(table))?;
    let absmax = pieces.take(&format!("{name}.absmax"))?;
    let scales = match (absmax.dtype(), state.nested_blocksize, state.nested_offset) {
        (Dtype::U8, Some(size), Some(offset)) => nested(pieces, absmax, size.get(), offset as f32)?,
        (Dtype::F32, None, _) => Formula::of(absmax),
        _ => return Err(absmax.misshapen(&format!("{name}.absmax"), "F32, or U8 if nested")),
    };
    Ok(Blocks::new(1, state.blocksize.get())
        .apply(codes, Multiply, scales)?
        .reshaped(state.shape.0))
}

/// Dequantizes double-quantized scales, which are 8-bit indices into a codebook.
fn nested(pieces: &mut Pieces<'_>, codes: &Tensor, size: u64, offset: f32) -> Result<Formula> {
    let name = pieces.name;
    let table = take_table(pieces, &format!("{name}.nested_quant_map"), 256)?;
    let scales = Formula::of(&pieces.take_scales(&format!("{name}.nested_absmax"))?);
    let codes = Formula::<f32>::of(codes).reshaped([1, codes.elements()]).reading(&table.content);
    let looked_up = codes.map(move |_, values| {
        let table = table.read_f32(0, 256)?;
        for value in values {
            *value = table[*value as usize];
        }
        Ok(())
    });
    Ok(Blocks::new(1, size).apply(looked_up, Multiply, scales)?.map(move |_, values| {
        for value in values {
            *value += offset;
        }
        Ok(())
    }))
}

fn take_table(pieces: &mut Pieces<'_>, name: &str, length: u64) -> Result<Tensor> {
    let table = pieces.take(name)?;
    if table.spec != Spec::new(Dtype::F32, [length]) {
        return Err(table.misshapen(name, &format!("F32 [{length}]")));
    }
    Ok(table.clone())
}

fn eight_bits(pieces: &mut Pieces<'_>) -> Result<Formula> {
    // Old versions could save the codes in the tiled layout of one kind of GPU.
    let name = pieces.beside("weight_format");
    if let Some(format) = pieces.take_if_there(&name) {
        if format.elements() != 1 {
            return Err(Error::invalid(format!("{} is not one number", quoted(&name))));
        }
        let number = format.read_integers(0, 1)?[0];
        if number != 0 {
            return Err(unknown(&format!("bitsandbytes' weight_format {number}")));
        }
    }
    let scales = Formula::of(&pieces.take_scales(&pieces.beside("SCB"))?);
    let scaled = Blocks::new(1, WHOLE).apply(Formula::of(pieces.codes), Multiply, scales)?;
    Ok(scaled.map(|_, values| {
        for value in values {
            *value *= 1.0 / 127.0;
        }
        Ok(())
    }))
}
