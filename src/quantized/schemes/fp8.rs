//! FP8 with a scale for each block, row or tensor, as DeepSeek, Qwen, Mistral and vLLM store it, and
//! the FP4 experts that DeepSeek-V4 has beside it.

use serde_json::json;

use crate::error::{Error, Result};
use crate::format::dtype::{Dtype, Spec};
use crate::quantized::blocks::{Arithmetic::Multiply, Blocks, WHOLE, apply_one};
use crate::quantized::codes::{self, Codebook};
use crate::quantized::encoder::{Encoder, Layer, Loader, Plain, check_finite};
use crate::quantized::part::ComponentView;
use crate::quantized::rounding::{E4M3, Grid, Scale, largest_of_groups, round};
use crate::quantized::strips::Layout;
use crate::quantized::weight::{Dequantized, Pieces, Scheme, beside, leaf_of};
use crate::tensor::Tensor;
use crate::tensor::formula::Formula;
use crate::tensor::reduce::sum_of_magnitudes;

pub(super) const SCHEME: Scheme = Scheme { method: "fp8", needs_config: false, has_codes, plain };

/// The suffixes of scale names. Despite its name, `_scale_inv` is also a multiplier.
const ENDINGS: [&str; 2] = ["_scale_inv", "_scale"];
/// What DeepSeek and Mistral call the scales beside a `weight`.
const BESIDE: [&str; 2] = ["scale", "qscale_weight"];
/// The block size that transformers assumes when the config gives none.
const USUAL_BLOCK: [u64; 2] = [128, 128];
/// How many FP4 values of a row share a scale.
const FP4_GROUP: u64 = 32;

fn has_codes(part: &ComponentView<'_>, name: &str, tensor: &Tensor) -> bool {
    let is_scale = ENDINGS.iter().any(|ending| name.ends_with(ending))
        || (BESIDE.contains(&leaf_of(name)) && part.has(&beside(name, "weight")));
    let (has_scale, is_stated) = (scale_of(part, name).is_some(), part.method.is_some());
    !is_scale
        && ((is_fp8(tensor) && (has_scale || is_stated))
            || (is_fp4(tensor) && has_scale && is_stated))
}

pub(super) fn is_fp8(tensor: &Tensor) -> bool {
    tensor.dtype().is_fp8()
}

fn is_fp4(tensor: &Tensor) -> bool {
    matches!(tensor.dtype(), Dtype::I8 | Dtype::F4)
}

fn scale_of(part: &ComponentView<'_>, name: &str) -> Option<String> {
    let others = BESIDE.iter().filter(|_| leaf_of(name) == "weight").map(|leaf| beside(name, leaf));
    ENDINGS.iter().map(|ending| format!("{name}{ending}")).chain(others).find(|it| part.has(it))
}

fn plain(pieces: &mut Pieces<'_>) -> Result<Dequantized> {
    let Pieces { part, name, codes, .. } = *pieces;
    let scale = scale_of(part, name).unwrap_or_else(|| format!("{name}{}", ENDINGS[0]));
    let scales = pieces.take_scales(&scale)?;
    if is_fp4(codes) {
        let values = match (codes.dtype(), codes.shape().last()) {
            (Dtype::I8, Some(bytes)) => codes::along_rows(codes, 4, 2 * bytes, Codebook::E2M1)?,
            _ => Formula::of(codes),
        };
        let values = Blocks::new(1, FP4_GROUP).apply(values, Multiply, Formula::of(&scales))?;
        return Ok(Dequantized::new(name, values, format!("FP4 in groups of {FP4_GROUP}")));
    }
    let block =
        serde_json::from_value::<Option<[u64; 2]>>(part.settings["weight_block_size"].clone());
    let block = block.ok().filter(|block| !block.is_some_and(|it| it.contains(&0)));
    let block =
        block.ok_or_else(|| Error::invalid("weight_block_size in the config is not two sizes"))?;
    let (values, how) = scaled(Formula::of(codes), (&scale, &scales), block)?;
    Ok(Dequantized::new(name, values, format!("FP8 {how}")))
}

/// Multiplies `codes` by the scales of that name, and says what each is for. `block` is the config's.
pub(super) fn scaled(
    codes: Formula,
    (name, scales): (&str, &Tensor),
    block: Option<[u64; 2]>,
) -> Result<(Formula, String)> {
    let [height, width] = block.unwrap_or(USUAL_BLOCK);
    let in_blocks = (Blocks::new(height, width), format!("in blocks of {height} by {width}"));
    let by_row = (Blocks::new(1, WHOLE), "by row".to_owned());
    let by_matrix = (Blocks::new(WHOLE, WHOLE), "per tensor".to_owned());
    // A vector of scales can fit both blocks and rows. Only the config makes it blocks.
    let ways = if block.is_some() {
        [in_blocks, by_matrix, by_row]
    } else {
        [by_matrix, by_row, in_blocks]
    };
    match ways.into_iter().find(|(blocks, _)| blocks.fit(&codes.shape, scales.shape())) {
        Some((blocks, how)) => Ok((blocks.apply(codes, Multiply, Formula::of(scales))?, how)),
        None if scales.elements() == 1 => {
            Ok((apply_one(codes, Multiply, Formula::of(scales))?, "per tensor".into()))
        }
        None => Err(scales.misshapen(
            name,
            &format!("one number, or one for each row or each block of {height} by {width}"),
        )),
    }
}

pub(super) const ENCODER: Encoder = Encoder {
    name: "fp8",
    loader: Loader::Fp8,
    multiples: USUAL_BLOCK,
    encode,
    settings: |left, _| {
        json!({
            "activation_scheme": "dynamic",
            "modules_to_not_convert": left,
            "quant_method": "fp8",
            "weight_block_size": USUAL_BLOCK,
        })
    },
};

fn encode(weight: &Plain) -> Layer {
    let [rows, columns] = weight.shape;
    let [height, width] = USUAL_BLOCK;
    let blocks = columns / width;
    let layout = Layout {
        codes: Spec::new(Dtype::F8E4M3, weight.shape),
        scales: Spec::new(Dtype::F32, [rows / height, blocks]),
        unit: height * columns,
        unit_bytes: [height * columns, 4 * blocks],
        pass: None,
    };
    let [height, width, columns] = [height, width, columns].map(|it| it as usize);
    let loss = weight.loss.clone();
    let [codes, scales] = weight.encoded_in_parts(layout, move |strip| {
        strip.hold()?;
        let mut codes = Vec::with_capacity(strip.count);
        let mut stored = Vec::new();
        for band in (0..strip.count).step_by(height * columns) {
            let rows = (band..).step_by(columns).take(height);
            let mut largest = vec![0.0_f32; columns / width];
            for row in rows.clone() {
                let own = largest_of_groups(&strip.read(row, columns)?, width);
                largest.iter_mut().zip(own).for_each(|(largest, own)| *largest = largest.max(own));
            }
            check_finite(&loss.name, sum_of_magnitudes(&largest))?;
            // torch divides a number by a tensor in these two steps.
            let factors = largest.iter().map(|largest| largest.recip() * E4M3::LARGEST);
            let scales: Vec<_> = factors.map(|it| Scale::multiplying(it, it.recip())).collect();
            stored.extend(scales.iter().flat_map(|it| it.decoded.to_le_bytes()));
            for row in rows {
                codes.extend(strip.encode(row, columns, |it| round::<E4M3>(it, width, &scales))?);
            }
        }
        Ok([codes, stored])
    });
    vec![("weight", codes), ("weight_scale_inv", scales)]
}
