//! Whether the layers that an edit has quantized are still whole, and still as the config says.

use std::collections::HashSet;
use std::path::Path;

use fancy_regex::Regex;

use super::form::Form;
use crate::checkpoint::{CONFIG, Checkpoint, Present, QuantizedLayer};
use crate::error::{Error, Result};
use crate::model::{Model, Part, head};
use crate::quantized::regex_of_target;
use crate::tensor::Tensor;
use crate::text::NameList;

const SCALES: [&str; 3] = [".weight_scale", ".weight_scale_inv", ".weight.absmax"];

pub(super) struct NewlyQuantized<'a> {
    checkpoint: &'a Checkpoint,
    found: Present<'a>,
}

impl<'a> NewlyQuantized<'a> {
    pub fn of(checkpoint: &'a Checkpoint) -> Self {
        Self { checkpoint, found: checkpoint.newly_quantized() }
    }

    pub fn contains(&self, name: &str) -> bool {
        self.found.contains_key(name)
    }

    /// Those that lack some of their layer.
    pub fn parted(&self) -> NameList {
        let is_whole = |module: &str, layer: &QuantizedLayer| {
            layer.tensors.iter().all(|(leaf, own)| {
                let now = self.checkpoint.tensors.get(&format!("{module}{leaf}"));
                now.is_some_and(|it| it.spec == own.spec)
            })
        };
        let parted = self.found.iter().filter(|(name, (leaf, layer))| {
            !name.strip_suffix(leaf).is_some_and(|module| is_whole(module, layer))
        });
        parted.map(|(name, _)| name).collect()
    }

    pub fn unloadable(&self, form: Form) -> Option<Error> {
        let error = self.found.values().find_map(|(_, layer)| layer.unloadable.as_deref());
        error.filter(|_| !matches!(form, Form::File | Form::Loaded)).cloned()
    }

    /// Why no config would tell a loader which layers are quantized.
    pub fn undescribed(&self, form: Form) -> Result<Option<Error>> {
        if form == Form::Loaded || !self.found.values().any(|(_, layer)| layer.needs_config) {
            return Ok(None);
        }
        if form == Form::File || self.checkpoint.companions.get(Path::new(CONFIG)).is_none() {
            let message = "the result would have no config.json to say how it is quantized";
            let hint =
                "give a folder as the output, and the model's folder as the source or with --like";
            return Ok(Some(Error::invalid(message).with_hint(hint)));
        }
        let names = misdescribed(&Model::of(self.checkpoint)?);
        Ok((!names.is_empty()).then(|| {
            Error::invalid(format!(
                "the config would be wrong on whether these are quantized: {names}"
            ))
            .with_hint("put --quantize after the edits that add, rename or tie weights")
        }))
    }
}

fn misdescribed(model: &Model<'_>) -> NameList {
    let checkpoint = model.checkpoint;
    let left = Left::of(&model.parts[0]);
    let links = model.parts[0].links();
    let is_plain = |it: &Tensor| it.shape().len() == 2 && it.dtype().is_castable();
    let plain = checkpoint.tensors().filter(|(_, it)| is_plain(it)).map(|(name, _)| name);
    let tied = links.iter().filter(|it| it.is_on).map(|it| &*it.tied);
    let plain = plain
        .chain(tied)
        .filter(|it| !head::is_embedding(it))
        .filter_map(|it| it.strip_suffix(".weight"));
    let coded =
        checkpoint.names().filter_map(|name| SCALES.iter().find_map(|it| name.strip_suffix(it)));
    plain.filter(|it| !left.has(it)).chain(coded.filter(|it| left.has(it))).collect()
}

/// The modules that a config lists as not quantized.
struct Left<'a> {
    names: HashSet<&'a str>,
    patterns: Vec<Regex>,
}

impl<'a> Left<'a> {
    fn of(part: &'a Part<'_>) -> Self {
        let settings = &part.config["quantization_config"];
        let key = match settings["quant_method"].as_str() {
            Some("fp8") => "modules_to_not_convert",
            Some("bitsandbytes") => "llm_int8_skip_modules",
            _ => "ignore",
        };
        let list = settings[key].as_array().into_iter().flatten();
        let names: HashSet<_> = list.filter_map(|it| it.as_str()).collect();
        let patterns = names.iter().copied().filter_map(regex_of_target).collect();
        Self { names, patterns }
    }

    fn has(&self, module: &str) -> bool {
        let outer = module.match_indices('.').map(|(end, _)| &module[..end]);
        outer.chain([module]).any(|it| self.names.contains(it))
            || self.patterns.iter().any(|it| it.is_match(module).unwrap_or(false))
    }
}
