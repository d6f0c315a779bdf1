//! Replacing quantized weights by the floats that they stand for.

use std::sync::Arc;

use super::cast::float_dtype;
use super::{Edit, Findings, SetMetadata, config};
use crate::checkpoint::{Checkpoint, Component};
use crate::error::{Error, Result};
use crate::format::config::Config;
use crate::format::dtype::Dtype;
use crate::format::layers::INNER_CONFIGS;
use crate::quantized::{CONFIG_KEYS, METADATA_KEY, SETTINGS_FILES, Survey};

pub(crate) struct Dequantize {
    dtype: Dtype,
    /// Whether a checkpoint with nothing quantized in it is no mistake.
    passes_plain: bool,
}

impl Dequantize {
    pub fn new(spelling: &str) -> Result<Self> {
        Ok(Self { dtype: float_dtype(spelling)?, passes_plain: false })
    }

    pub fn if_quantized(spelling: &str) -> Result<Self> {
        Ok(Self { passes_plain: true, ..Self::new(spelling)? })
    }

    /// Makes a component's companions those of the plain model.
    fn forget_quantization(&self, plain: &mut Checkpoint, component: &Component) -> Result<()> {
        let remove = |config: &mut Config| {
            for key in CONFIG_KEYS {
                if config.inner(key).is_some() {
                    config.remove(key);
                }
            }
        };
        config::require(plain, component, |config| {
            remove(config);
            for key in INNER_CONFIGS {
                config.change_inner(key, remove);
            }
        })?;
        config::change(plain, component, |config| config::put_dtype(config, self.dtype))?;
        let files = SETTINGS_FILES.map(|(file, _)| component.path(file.into()));
        let present = files.iter().filter(|file| matches!(plain.beside_weights(file), Ok(Some(_))));
        let present: Vec<_> = present.cloned().collect();
        let companions = Arc::make_mut(&mut plain.companions);
        companions.must_change.extend(present);
        let settings = companions.entries.extract_if(.., |each| files.contains(&each.relative));
        companions.superseded.extend(settings.map(|each| each.relative));
        Ok(())
    }
}

impl Edit for Dequantize {
    fn apply(&self, checkpoint: &Arc<Checkpoint>, findings: &mut Findings) -> Arc<Checkpoint> {
        let mut survey = Survey::of(checkpoint);
        if survey.weights.is_empty() && checkpoint.block_tensors().is_empty() {
            if survey.mistakes.is_empty() && !self.passes_plain {
                let message = "there is nothing to dequantize: no tensor is quantized";
                survey.mistakes.push(Error::invalid(message).with_hint("use --cast instead"));
            }
            findings.mistakes.append(&mut survey.mistakes);
            return checkpoint.clone();
        }
        findings.mistakes.append(&mut survey.mistakes);
        if !survey.unscaled.is_empty() {
            let names = &survey.unscaled;
            findings.warnings.push(format!("FP8 with no scale is taken as it is: {names}"));
        }
        let mut overflows = (*checkpoint.overflows).clone();
        let kept = checkpoint.placed().filter(|(_, (name, _))| !survey.spent.contains(name));
        let placed = kept.map(|(place, (mut name, mut tensor))| {
            if let Some(plain) = survey.weights.get(&name) {
                name.clone_from(&plain.name);
                tensor = plain.values.clone().rounded(self.dtype, Some(overflows.watch(&name)));
                if plain.is_transposed {
                    tensor = tensor.matrix_transposed();
                }
                tensor = tensor.edited();
            } else if tensor.dtype().is_block() {
                tensor = tensor.cast_watched(self.dtype, Some(overflows.watch(&name))).edited();
            }
            (place, (name, tensor))
        });
        let mut plain = checkpoint.with_tensors(placed);
        plain.overflows = overflows.into();
        Arc::make_mut(&mut plain.settings_used).append(&mut survey.settings);
        for component in &checkpoint.layout.components {
            let prefix = component.prefix();
            if survey.weights.keys().any(|name| name.starts_with(&prefix)) {
                findings.mistakes.extend(self.forget_quantization(&mut plain, component).err());
            }
        }
        if !checkpoint.block_tensors().is_empty() {
            config::set_dtype(&mut plain, self.dtype, &mut findings.warnings);
        }
        if plain.metadata().any(|(key, _)| key == METADATA_KEY) {
            return SetMetadata(vec![(METADATA_KEY.into(), None)]).apply(&plain.into(), findings);
        }
        plain.into()
    }
}
