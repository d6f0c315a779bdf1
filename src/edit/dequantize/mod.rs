//! Replacing quantized weights by the floats that they stand for.

mod layouts;

use std::sync::Arc;

use super::builder::Builder;
use super::cast::float_dtype;
use super::findings::Findings;
use super::{config, metadata};
use crate::checkpoint::{Checkpoint, Component};
use crate::error::{Error, Result};
use crate::format::config::{Config, SETTINGS_FILES};
use crate::format::dtype::Dtype;
use crate::model::conv1d::INNER_CONFIGS;
use crate::quantized::{CONFIG_KEYS, METADATA_KEY, Survey, method_of};

/// Whether a checkpoint has anything to dequantize, or something that looks quantized and is
/// faulty.
pub(crate) fn is_quantized(checkpoint: &Checkpoint) -> bool {
    let survey = Survey::of(checkpoint);
    has_work(checkpoint, &survey) || !survey.mistakes.is_empty()
}

fn has_work(checkpoint: &Checkpoint, survey: &Survey) -> bool {
    !survey.weights.is_empty() || !checkpoint.block_tensors().is_empty()
}

pub(super) fn apply(
    base: &Arc<Checkpoint>,
    dtype: Dtype,
    findings: &mut Findings,
) -> Result<Arc<Checkpoint>> {
    float_dtype(dtype.name())?;
    let mut survey = Survey::of(base);
    if !has_work(base, &survey) && survey.mistakes.is_empty() {
        let message = "there is nothing to dequantize: no tensor is quantized";
        return Err(Error::invalid(message).with_hint("use --cast instead"));
    }
    findings.mistakes.append(&mut survey.mistakes);
    if !has_work(base, &survey) {
        return Ok(base.clone());
    }
    if !survey.unscaled.is_empty() {
        let names = &survey.unscaled;
        findings.warnings.push(format!("FP8 with no scale is taken as it is: {names}"));
    }
    let spent = base.scales_of_blocks(|_| true);
    let mut builder = Builder::new(base);
    for (name, tensor) in base.tensors() {
        if survey.consumed.contains(name) || spent.contains(name) {
            builder.remove(name);
        } else if let Some(plain) = survey.weights.get(name) {
            let overflow = builder.overflow(&plain.name);
            let values = plain.values.clone().rounded(dtype, Some(overflow.clone()));
            let values = if plain.is_transposed { values.matrix_transposed() } else { values };
            builder.replace(&[name], vec![(plain.name.clone(), values.watched(overflow))]);
        } else if tensor.dtype().is_block() {
            let overflow = builder.overflow(name);
            builder.set(name, tensor.cast(dtype, Some(overflow.clone())).watched(overflow));
        }
    }
    builder.used_settings(survey.settings);
    let mut plain = builder.finish(findings);
    for component in &base.origin.layout.components {
        let prefix = component.prefix();
        if survey.weights.keys().any(|name| name.starts_with(&prefix)) {
            findings.mistakes.extend(forget_quantization(&mut plain, component, dtype).err());
        }
    }
    if !base.block_tensors().is_empty() {
        config::set_dtype(&mut plain, dtype)?;
    }
    metadata::remove_keys(&mut plain, |key| key == METADATA_KEY);
    let mut plain = Arc::new(plain);
    for component in base.origin.layout.components.iter().filter(|_| !survey.weights.is_empty()) {
        let method = method_of(base, component)?;
        plain = layouts::restore(plain, component, (method.as_deref(), dtype), findings)?;
    }
    Ok(plain)
}

/// Removes the quantization settings from a component's config and companion files.
fn forget_quantization(plain: &mut Checkpoint, component: &Component, dtype: Dtype) -> Result<()> {
    let remove = |config: &mut Config| {
        for key in CONFIG_KEYS {
            if config.inner(key).is_some() {
                config.remove(key);
            }
        }
    };
    config::change(plain, component, |config| {
        remove(config);
        for key in INNER_CONFIGS {
            config.change_inner(key, remove);
        }
    })?;
    config::change(plain, component, |config| config::put_dtype(config, dtype))?;
    // Mistral's own format has its settings there.
    if component.naming().stem == "consolidated" {
        config::change_file(plain, &component.path("params.json".into()), remove)?;
    }
    for (file, _) in SETTINGS_FILES {
        config::leave_out(plain, &component.path(file.into()));
    }
    Ok(())
}

/// Another checkpoint with plain weights, for an edit to mix in.
pub(super) fn of_operand(
    other: &Arc<Checkpoint>,
    dtype: Dtype,
    findings: &mut Findings,
) -> Result<Arc<Checkpoint>> {
    if !is_quantized(other) {
        return Ok(other.clone());
    }
    let mut own = Findings::default();
    let plain = apply(other, dtype, &mut own)?;
    findings.warnings.extend(own.into_result()?);
    Ok(plain)
}
