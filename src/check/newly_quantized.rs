//! Whether the layers that an edit has quantized are still whole, and still as the config says.

use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::sync::Arc;

use fancy_regex::Regex;
use indexmap::IndexMap;

use super::form::Form;
use crate::checkpoint::{CONFIG, Checkpoint, QuantizedLayer};
use crate::error::{Error, Result};
use crate::model::{Model, Part};
use crate::tensor::Tensor;
use crate::text::NameList;

/// Where each scheme's config lists the modules that are not quantized.
const LISTS: [&str; 3] = ["ignore", "modules_to_not_convert", "llm_int8_skip_modules"];
const SCALES: [&str; 3] = [".weight_scale", ".weight_scale_inv", ".weight.absmax"];

pub(super) struct NewlyQuantized<'a> {
    checkpoint: &'a Checkpoint,
    /// The codes and scales by their present names, each with its name inside its layer.
    found: IndexMap<&'a str, (&'static str, &'a QuantizedLayer)>,
}

impl<'a> NewlyQuantized<'a> {
    pub fn of(checkpoint: &'a Checkpoint) -> Self {
        let address = |tensor: &Tensor| Arc::as_ptr(&tensor.content).addr();
        let mut made = HashMap::new();
        for layer in checkpoint.history.quantized.iter() {
            made.extend(layer.tensors[..2].iter().map(|(leaf, it)| (address(it), (*leaf, layer))));
        }
        let found =
            checkpoint.tensors().filter_map(|(name, it)| Some((name, *made.get(&address(it))?)));
        Self { checkpoint, found: found.collect() }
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

    /// Why no config would tell a loader which layers are quantized.
    pub fn undescribed(&self, form: Form) -> Result<Option<Error>> {
        if form == Form::Loaded || !self.found.values().any(|(_, layer)| layer.needs_config) {
            return Ok(None);
        }
        if form == Form::File || self.checkpoint.companions.get(Path::new(CONFIG)).is_none() {
            let message = "the result would have no config.json to say how it is quantized";
            let hint = "give the model's folder as the source, and a folder as the output";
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
    let plain = plain.chain(tied).filter_map(|it| it.strip_suffix(".weight"));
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
        let lists =
            LISTS.iter().filter_map(|key| part.config["quantization_config"][key].as_array());
        let names: HashSet<_> = lists.flatten().filter_map(|it| it.as_str()).collect();
        let patterns = names.iter().filter_map(|it| it.strip_prefix("re:"));
        let patterns = patterns.filter_map(|it| Regex::new(&format!("^(?:{it})")).ok()).collect();
        Self { names, patterns }
    }

    fn has(&self, module: &str) -> bool {
        let outer = module.match_indices('.').map(|(end, _)| &module[..end]);
        outer.chain([module]).any(|it| self.names.contains(it))
            || self.patterns.iter().any(|it| it.is_match(module).unwrap_or(false))
    }
}
