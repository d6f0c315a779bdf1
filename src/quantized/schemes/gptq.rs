//! GPTQ: integers, with a scale and a zero point for each group of inputs.

use once_cell::race::OnceBool;

use crate::error::Result;
use crate::format::dtype::Dtype::{F32, I32};
use crate::quantized::blocks::Arithmetic::{Multiply, Subtract};
use crate::quantized::blocks::Blocks;
use crate::quantized::codes::{self, Codebook};
use crate::quantized::part::unknown;
use crate::quantized::weight::{Dequantized, Pieces, Scheme, leaf_of};
use crate::tensor::Tensor;
use crate::tensor::formula::Formula;
use crate::tensor::records::records;

pub(super) const SCHEME: Scheme = Scheme {
    method: "gptq",
    needs_config: true,
    has_codes: |_, name, _| leaf_of(name) == "qweight",
    plain,
};

const FORMAT_KEYS: [&str; 2] = ["checkpoint_format", "format"];

fn plain(pieces: &mut Pieces<'_>) -> Result<Dequantized> {
    let part = pieces.part;
    FORMAT_KEYS.iter().try_for_each(|key| part.require(key, &["gptq", "gptq_v2"]))?;
    part.require("pack_dtype", &["int32"])?;
    part.require("is_marlin_format", &["false"])?;
    part.require("rotation", &[])?;
    part.require("adapter", &[])?;
    let format = FORMAT_KEYS.iter().find_map(|&key| part.settings[key].as_str());
    let is_version_2 = format.is_some_and(|format| format.eq_ignore_ascii_case("gptq_v2"));

    let (packed, [words, outputs]) = pieces.take_matrix(pieces.name, I32)?;
    let (zeros, [groups, zero_words]) = pieces.take_matrix(&pieces.beside("qzeros"), I32)?;
    let scales = pieces.take_scales(&pieces.beside("scales"))?;
    if scales.shape() != [groups, outputs] {
        let expected = format!("{:?}", [groups, outputs]);
        return Err(scales.misshapen(&pieces.beside("scales"), &expected));
    }
    // Layers can differ in bit width, so infer it from the shapes, not the config's patterns.
    let order = pieces.take_if_there(&pieces.beside("g_idx"));
    let bits = match order {
        Some(order) if order.dtype() == I32 && order.elements() > 0 => {
            32 * words / order.elements()
        }
        Some(order) => return Err(order.misshapen(&pieces.beside("g_idx"), "a vector of I32")),
        None => part.require("desc_act", &["false"]).map(|()| 32 * zero_words / outputs)?,
    };
    if ![2, 3, 4, 8].contains(&bits) {
        return Err(unknown(&format!("GPTQ with {bits} bits")));
    }
    let inputs = order.map_or(32 * words / bits, Tensor::elements);
    let is_right = |size: &u64| *size > 0 && inputs.div_ceil(*size) == groups;
    let size = part.settings["group_size"].as_u64().filter(is_right);
    let blocks = Blocks::new(1, size.unwrap_or(inputs.div_ceil(groups))).in_order_of(order);

    // Version 1 stores each zero point minus one.
    let of_version_1 = match bits {
        3 => codes::along_rows(zeros, bits, outputs, Codebook::Next),
        _ => codes::along_rows(&incremented(zeros, bits), bits, outputs, Codebook::Plus(0)),
    };
    let of_version_2 = codes::along_rows(zeros, bits, outputs, Codebook::Plus(0));
    let [first, second] = [of_version_1?, of_version_2?].map(|it| it.rounded(F32, None));
    let (stated, other) = if is_version_2 { (second, first) } else { (first, second) };
    let zeros = if part.settings["sym"] == true { centred(stated, other, bits) } else { stated };
    let codes = codes::along_rows(&packed.matrix_transposed(), bits, inputs, Codebook::Plus(0))?;
    let values = blocks.apply(codes, Subtract, Formula::of(&zeros.matrix_transposed()))?;
    let values = blocks.apply(values, Multiply, Formula::of(&scales.matrix_transposed()))?;
    let plain = Dequantized::new(pieces.beside("weight"), values, format!("GPTQ, {bits} bits"));
    Ok(Dequantized { is_transposed: part.is_transposing(pieces.name), ..plain })
}

/// The zero points of symmetric weights, which are all the middle code. Some publishers state the
/// wrong version, and the first group shows that.
fn centred(stated: Tensor, other: Tensor, bits: u64) -> Tensor {
    let middle = 1 << (bits - 1);
    let is_mislabelled = OnceBool::new();
    let spec = stated.spec.clone();
    let content = records(stated.content.clone(), stated.elements(), 4, move |first, out| {
        if is_mislabelled.get().is_none() {
            let row = other.read_f64(0, other.shape()[1] as usize)?;
            is_mislabelled.get_or_init(|| row.iter().all(|&zero| zero as u64 == middle));
        }
        let right = if is_mislabelled.get() == Some(true) { &other } else { &stated };
        right.content.read_at(4 * first, out)
    });
    Tensor { spec, content }
}

/// Adds one to each packed code. GPTQ subtracted the ones from whole words, so a zero point of 0
/// borrowed from its neighbour. Adding to whole words undoes that through the carry.
fn incremented(words: &Tensor, bits: u64) -> Tensor {
    let source = words.content.clone();
    let ones = u32::MAX / ((1 << bits) - 1);
    let content = records(source.clone(), words.elements(), 4, move |first, out| {
        source.read_at(4 * first, out)?;
        for word in out.as_chunks_mut().0 {
            *word = u32::from_le_bytes(*word).wrapping_add(ones).to_le_bytes();
        }
        Ok(())
    });
    Tensor { spec: words.spec.clone(), content }
}
