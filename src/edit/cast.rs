//! Casting float tensors to one dtype.

use std::sync::Arc;

use serde::{Deserialize, Deserializer, de};

use super::builder::Builder;
use super::config;
use super::filter::NameFilter;
use super::findings::Findings;
use crate::checkpoint::Checkpoint;
use crate::error::{Error, Result};
use crate::format::dtype::Dtype;
use crate::model::{Model, Part, Ties};
use crate::quantized::{Scales, unscaled_fp8};
use crate::text::{nearest, quoted};

/// Parses a dtype that floats can be cast to. It can also be spelt as in a file's variant, `fp16`.
pub(crate) fn float_dtype(spelling: &str) -> Result<Dtype> {
    let dtype = Dtype::from_spelling(&spelling.to_ascii_lowercase().replace("fp", "f")).ok();
    dtype.filter(|dtype| dtype.is_castable()).ok_or_else(|| {
        let error = Error::usage(format!("floats cannot be cast to {}", quoted(spelling)));
        let names = ["bf16", "f16", "f32", "f64", "bfloat16", "float16", "float32", "float64"];
        let plain = spelling.to_ascii_lowercase();
        if plain.ends_with(['4', '8']) && !plain.ends_with("64") || plain.contains("8_") {
            return error.with_hint("give bf16, f16, f32 or f64; for fewer bits, use --quantize");
        }
        error
            .with_nearest(&nearest(&plain, names.into_iter()))
            .and_hint("give bf16, f16, f32 or f64")
    })
}

pub(super) fn deserialize_dtype<'de, D: Deserializer<'de>>(from: D) -> Result<Dtype, D::Error> {
    float_dtype(&String::deserialize(from)?).map_err(|error| de::Error::custom(error.report()))
}

/// The names of the tensors that a cast changes. It leaves alone the parts of quantized weights,
/// and the tensors that the architecture keeps in F32 unless the filter asks for them.
pub(crate) fn targets<'a>(
    model: &Model<'a>,
    dtype: Dtype,
    filter: &NameFilter,
) -> Result<Vec<&'a str>> {
    let base = model.checkpoint;
    let scales = Scales::of(base);
    let unscaled = unscaled_fp8(base, &scales);
    let ties = Ties::of(model);
    let stays_f32 = |name| {
        let keeps = |(part, own): (&Part<'_>, _)| part.architecture.keeps_f32(own, dtype);
        filter.only.is_empty() && model.part_of(name).is_some_and(keeps)
    };
    let mut found = Vec::new();
    for (name, tensor) in base.tensors() {
        let is_plain = tensor.is_changed_by_cast(dtype) && !scales.include(name);
        let is_kept = tensor.dtype().is_castable() && stays_f32(name);
        if (is_plain || unscaled.contains(name)) && !is_kept && filter.includes_tied(name, &ties)? {
            found.push(name);
        }
    }
    Ok(found)
}

pub(super) fn apply(
    base: &Arc<Checkpoint>,
    dtype: Dtype,
    filter: &NameFilter,
    findings: &mut Findings,
) -> Result<Arc<Checkpoint>> {
    float_dtype(dtype.name())?;
    let model = Model::of(base)?;
    let ties = Ties::of(&model);
    let mistakes = filter.mistakes(&base.names().chain(ties.aliases()));
    let targets = targets(&model, dtype, filter)?;
    if targets.is_empty() && mistakes.is_empty() {
        findings.warnings.push(why_nothing_changes(base, dtype, filter));
    }
    findings.mistakes.extend(mistakes);
    let mut builder = Builder::new(base);
    let spent = base.scales_of_blocks(|name| targets.contains(&name));
    for name in targets {
        builder.compute(name, &ties, |overflow| {
            let own = &base.tensors[name];
            own.cast(dtype, Some(overflow.clone())).watched_by(own.steps(), overflow)
        });
    }
    for name in spent {
        builder.remove(name);
    }
    let mut cast = builder.finish(findings);
    config::set_dtype(&mut cast, dtype)?;
    Ok(cast.into())
}

fn why_nothing_changes(base: &Checkpoint, dtype: Dtype, filter: &NameFilter) -> String {
    let scales = Scales::of(base);
    let picked: Vec<_> = base.tensors().filter(|(name, _)| filter.includes(name)).collect();
    let other_floats = picked.iter().filter(|(_, it)| it.is_changed_by_cast(dtype));
    let reason = if picked.iter().any(|(name, it)| scales.is_quantized(name, it.dtype())) {
        "its other tensors are quantized weights and their scales, which --dequantize converts"
            .into()
    } else if other_floats.count() > 0 {
        "the architecture keeps its other floats in F32; name them with --only to cast them".into()
    } else if !picked.iter().any(|(_, it)| it.dtype() == dtype) {
        "it has no floats to cast".into()
    } else if filter.except.is_empty() {
        format!("its floats are {dtype} already")
    } else {
        format!(
            "its floats are {dtype} already, and --except leaves the others as they are; to widen those, add --cast f32 --only GLOB"
        )
    };
    format!("the cast to {dtype} changes nothing: {reason}")
}
