//! What a file's name says of its part in a model. A key is a path with slashes, as in a bucket.

// Only remote outputs use some of it.
#![cfg_attr(not(feature = "remote"), allow(dead_code))]

use crate::checkpoint::CONFIG;
use crate::format::config::SETTINGS_FILES;
use crate::format::family::Family;
use crate::format::shard_name::ShardName;
use crate::format::tokenizer_files::{self, MORE_TEMPLATES, TEMPLATES};
use crate::format::weights_name::{ADAPTER_CONFIG, PIPELINES, WeightsName};

/// A loader begins with one of these, or with a pipeline's list, and finds no model without it.
const ENTRY_POINTS: [&str; 3] = [CONFIG, ADAPTER_CONFIG, "modules.json"];
/// The settings that loaders read if they are there, besides a tokenizer's or a quantizer's.
const SETTINGS: [&str; 3] =
    ["config_sentence_transformers.json", "params.json", "sentence_bert_config.json"];

/// The key's folder, with no slash at its end, and its name.
pub(crate) fn split(key: &str) -> (&str, &str) {
    key.rsplit_once('/').unwrap_or(("", key))
}

pub(crate) fn is_entry_point(key: &str) -> bool {
    ENTRY_POINTS.contains(&split(key).1) || is_of_pipeline(key)
}

pub(crate) fn is_of_pipeline(key: &str) -> bool {
    PIPELINES.contains(&split(key).1)
}

pub(crate) fn is_template(key: &str) -> bool {
    let (folder, name) = split(key);
    TEMPLATES.contains(&name) || split(folder).1 == MORE_TEMPLATES
}

pub(crate) fn is_of_tokenizer(key: &str) -> bool {
    is_template(key) || tokenizer_files::own().any(|name| name == split(key).1)
}

/// The folder of the model that this file would describe to a loader, if it is such a file.
pub(crate) fn described_folder(key: &str) -> Option<&str> {
    let (folder, name) = split(key);
    if let (above, MORE_TEMPLATES) = split(folder) {
        return Some(above);
    }
    let is_read = is_entry_point(key)
        || tokenizer_files::all().any(|it| it == name)
        || SETTINGS.contains(&name)
        || SETTINGS_FILES.iter().any(|(file, _)| *file == name);
    is_read.then_some(folder)
}

/// A file of weights that a config would be applied to, or the index of some.
pub(crate) struct Weights {
    /// The stem and the variant, which are the same for each file of one set.
    pub set: String,
    pub family: Family,
    pub is_index: bool,
    pub is_shard: bool,
}

impl Weights {
    pub fn of(key: &str) -> Option<Self> {
        let mut families = [Family::Safetensors, Family::Torch].into_iter();
        let (family, name) = families.find_map(|it| Some((it, it.translate(split(key).1)?)))?;
        let index = WeightsName::of_index(&name);
        let shard = ShardName::parse(&name).map(|shard| WeightsName::of_shard(&shard));
        let (is_index, is_shard) = (index.is_some(), shard.is_some());
        let set = index.or(shard).unwrap_or_else(|| WeightsName::of_file(&name)).base();
        Some(Self { set, family, is_index, is_shard })
    }
}

pub(crate) fn is_index(key: &str) -> bool {
    Weights::of(key).is_some_and(|it| it.is_index)
}

/// The folder of the model that a loader would read this file for, if any would.
pub(crate) fn home_of(key: &str) -> Option<&str> {
    described_folder(key).or_else(|| needs_config(key).then(|| split(key).0))
}

/// Whether it holds weights that are loaded with the config beside them.
pub(crate) fn needs_config(key: &str) -> bool {
    let extension = key.rsplit_once('.').unwrap_or_default().1;
    Weights::of(key).is_some() || ["h5", "msgpack", "onnx", "ot"].contains(&extension)
}
