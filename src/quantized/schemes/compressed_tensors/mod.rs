//! compressed-tensors: floats or integers, packed or not, with scales by tensor, row, group or block.

pub(super) mod encode;

use fancy_regex::Regex;
use serde::Deserialize;
use serde_json::Value;

use super::fp8::is_fp8;
use crate::error::{Error, Result};
use crate::format::dtype::Dtype::{F32, I8, I32, U8};
use crate::quantized::blocks::Arithmetic::{self, Multiply, Subtract};
use crate::quantized::blocks::{Blocks, WHOLE, apply_one};
use crate::quantized::codes::{self, Codebook};
use crate::quantized::part::{ComponentView, unknown};
use crate::quantized::weight::{Dequantized, Pieces, Scheme, beside, leaf_of};
use crate::tensor::Tensor;
use crate::tensor::formula::Formula;
use crate::text::quoted;

pub(super) const SCHEME: Scheme =
    Scheme { method: "compressed-tensors", needs_config: true, has_codes, plain };

const FORMATS: [&str; 7] = [
    "float-quantized",
    "int-quantized",
    "naive-quantized",
    "pack-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
    "mxfp8-quantized",
];

/// How the weights of one of the config's groups are quantized.
#[derive(Deserialize, PartialEq)]
struct Settings {
    num_bits: u64,
    #[serde(rename = "type")]
    kind: String,
    strategy: String,
    symmetric: Option<bool>,
    group_size: Option<i64>,
    block_structure: Option<[u64; 2]>,
}

fn has_codes(part: &ComponentView<'_>, name: &str, _: &Tensor) -> bool {
    match leaf_of(name) {
        "weight" => part.has(&beside(name, "weight_scale")),
        leaf => leaf == "weight_packed",
    }
}

fn plain(pieces: &mut Pieces<'_>) -> Result<Dequantized> {
    let part = pieces.part;
    part.require("transform_config", &[])?;
    part.require("quantization_status", &["compressed", "frozen"])?;
    if let Some(format) = part.settings["sparsity_config"]["format"].as_str()
        && format != "dense"
    {
        return Err(unknown(&format!("the sparse format {}", quoted(format))));
    }
    let mut groups = Vec::new();
    for group in part.settings["config_groups"].as_object().into_iter().flat_map(|all| all.values())
    {
        let format = [group, &part.settings].into_iter().find_map(|it| it["format"].as_str());
        if group["weights"].is_null() {
            continue;
        }
        if let Some(format) = format.filter(|format| !FORMATS.contains(format)) {
            return Err(unknown(&format!("the format {}", quoted(format))));
        }
        let settings = Settings::deserialize(&group["weights"]).map_err(|cause| {
            Error::invalid(format!("the config has a group that cannot be understood: {cause}"))
        })?;
        groups.push((settings, &group["targets"]));
    }
    // A group may target layers by class, which no checkpoint records. So try every group: the
    // shapes nearly always fit only one, and otherwise a group that names the layer wins.
    let mut fitting = Vec::new();
    let mut first_error = None;
    for (settings, targets) in &groups {
        match values(pieces, settings) {
            Ok(values) => fitting.push((settings, *targets, values)),
            Err(error) => first_error = first_error.or(Some(error)),
        }
    }
    let module = part.module_in_config(pieces.name);
    if fitting.len() > 1 && fitting.iter().any(|(_, targets, _)| names(targets, module)) {
        fitting.retain(|(_, targets, _)| names(targets, module));
    }
    let Some((settings, _, values)) = fitting.pop() else {
        return Err(first_error.unwrap_or_else(|| Error::invalid("the config has no group for it")));
    };
    if fitting.iter().any(|(other, ..)| *other != settings) {
        return Err(Error::invalid("it fits several groups of the config, which differ")
            .with_hint("name it in the targets of just one"));
    }
    let Settings { kind, num_bits, strategy, .. } = settings;
    let scheme = format!("compressed-tensors, {kind}{num_bits} by {}", strategy.replace('_', " "));
    Ok(Dequantized::new(pieces.beside("weight"), values, scheme))
}

fn names(targets: &Value, module: &str) -> bool {
    let mut targets = targets.as_array().into_iter().flatten().filter_map(Value::as_str);
    targets.any(|target| match regex_of_target(target) {
        Some(regex) => regex.is_match(module).unwrap_or(false),
        None => target == module,
    })
}

/// The pattern that a target of the form `re:…` stands for.
pub(crate) fn regex_of_target(target: &str) -> Option<Regex> {
    Regex::new(&format!("^(?:{})", target.strip_prefix("re:")?)).ok()
}

fn values(pieces: &mut Pieces<'_>, settings: &Settings) -> Result<Formula> {
    let blocks = match (&*settings.strategy, settings.group_size, settings.block_structure) {
        ("tensor", ..) => None,
        ("channel", ..) => Some(Blocks::new(1, WHOLE)),
        ("group" | "tensor_group", Some(size @ 1..), _) => Some(Blocks::new(1, size as u64)),
        ("block", _, Some([height, width])) if height.min(width) > 0 => {
            Some(Blocks::new(height, width))
        }
        (strategy, ..) => return Err(unknown(&format!("the strategy {}", quoted(strategy)))),
    };
    if pieces.part.has(&pieces.beside("weight_g_idx")) {
        return Err(unknown("activation ordering (weight_g_idx)"));
    }
    let apply = |values, operation: Arithmetic, numbers| match &blocks {
        Some(blocks) => blocks.apply(values, operation, numbers),
        None => apply_one(values, operation, numbers),
    };
    let mut values = unpacked(pieces, settings)?;
    let zeros = pieces.beside("weight_zero_point");
    if settings.symmetric == Some(false) || pieces.part.has(&zeros) {
        let zeros = zero_points(pieces.take(&zeros)?, settings.num_bits, &values.shape)?;
        values = apply(values, Subtract, zeros)?;
    }
    let mut scales = Formula::of(&pieces.take_scales(&pieces.beside("weight_scale"))?);
    if settings.strategy == "tensor_group" {
        let name = pieces.beside("weight_global_scale");
        let global = pieces.take_scales(&name)?;
        if global.elements() != 1 {
            return Err(global.misshapen(&name, "one number"));
        }
        scales = apply_one(scales, Arithmetic::Divide, Formula::of(&global))?;
    }
    apply(values, Multiply, scales)
}

fn unpacked(pieces: &mut Pieces<'_>, settings: &Settings) -> Result<Formula> {
    let codes = pieces.codes;
    let bits = settings.num_bits;
    let is_packed = leaf_of(pieces.name) == "weight_packed";
    match (&*settings.kind, bits, codes.dtype(), is_packed) {
        ("float", 8, _, false) if is_fp8(codes) => Ok(Formula::of(codes)),
        ("int", 1..=8, I8, false) => Ok(Formula::of(codes)),
        ("float", 4, U8, true) => {
            codes::along_rows(codes, 4, codes.shape().last().map_or(0, |n| 2 * n), Codebook::E2M1)
        }
        ("int", 1..=8, I32, true) => {
            let name = pieces.beside("weight_shape");
            let shape = pieces.take(&name)?;
            let rank = codes.shape().len();
            if shape.shape() != [rank as u64] {
                return Err(shape.misshapen(&name, &format!("{rank} sizes")));
            }
            let shape = shape.read_integers(0, rank)?;
            let columns = u64::try_from(shape[rank - 1]).unwrap_or_default();
            let values = codes::along_rows(codes, bits, columns, Codebook::Plus(-1 << (bits - 1)))?;
            if !values.shape.iter().map(|&size| i128::from(size)).eq(shape.iter().copied()) {
                return Err(codes.misshapen(pieces.name, &format!("{shape:?}, packed")));
            }
            Ok(values)
        }
        (kind, ..) => {
            Err(codes.misshapen(pieces.name, &format!("{kind}{bits} codes, as the config says")))
        }
    }
}

/// Reads the zero points. If they are I32, they are packed down the columns.
fn zero_points(stored: &Tensor, bits: u64, shape: &[u64]) -> Result<Formula> {
    let (&[.., rows, _], I32, 2..) = (shape, stored.dtype(), stored.shape().len()) else {
        return Ok(Formula::of(stored));
    };
    let zeros = codes::along_rows(
        &stored.matrix_transposed(),
        bits,
        rows,
        Codebook::Plus(-1 << (bits - 1)),
    )?;
    Ok(Formula::of(&zeros.rounded(F32, None).matrix_transposed()))
}
