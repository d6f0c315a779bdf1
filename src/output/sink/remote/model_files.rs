//! What a file's name says of its part in a model.

use crate::checkpoint::CONFIG;
use crate::format::family::Family;
use crate::format::shard_index::ShardName;
use crate::format::weights_name::{ADAPTER_CONFIG, WeightsName};
use crate::quantized::SETTINGS_FILES;

pub(super) const PIPELINE: &str = "model_index.json";
/// A loader begins with one of these, and finds no model without it.
const ENTRY_POINTS: [&str; 4] = [CONFIG, ADAPTER_CONFIG, PIPELINE, "modules.json"];
/// The other settings that loaders read if they are there.
const SETTINGS: &[&str] = &[
    "config_sentence_transformers.json",
    "generation_config.json",
    "params.json",
    "preprocessor_config.json",
    "processor_config.json",
    "sentence_bert_config.json",
    "video_preprocessor_config.json",
];
const TOKENIZER_FILES: &[&str] = &[
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "merges.txt",
    "sentencepiece.bpe.model",
    "special_tokens_map.json",
    "spiece.model",
    "tekken.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
    "vocab.txt",
];
const TEMPLATES: &str = "additional_chat_templates";

/// The key's folder, with no slash at its end, and its name.
pub(super) fn split(key: &str) -> (&str, &str) {
    key.rsplit_once('/').unwrap_or(("", key))
}

pub(super) fn is_entry_point(key: &str) -> bool {
    ENTRY_POINTS.contains(&split(key).1)
}

pub(super) fn is_of_tokenizer(key: &str) -> bool {
    let (folder, name) = split(key);
    TOKENIZER_FILES.contains(&name) || split(folder).1 == TEMPLATES
}

/// The folder of the model that this file would describe to a loader, if it is such a file.
pub(super) fn described_folder(key: &str) -> Option<&str> {
    let (folder, name) = split(key);
    if let (above, TEMPLATES) = split(folder) {
        return Some(above);
    }
    let is_read = is_entry_point(key)
        || is_of_tokenizer(key)
        || SETTINGS.contains(&name)
        || SETTINGS_FILES.iter().any(|(file, _)| *file == name);
    is_read.then_some(folder)
}

/// A file of weights that a config would be applied to, or the index of some.
pub(super) struct Weights {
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

pub(super) fn is_index(key: &str) -> bool {
    Weights::of(key).is_some_and(|it| it.is_index)
}

/// The folder of the model that a loader would read this file for, if any would.
pub(super) fn home_of(key: &str) -> Option<&str> {
    described_folder(key).or_else(|| needs_config(key).then(|| split(key).0))
}

/// Whether it holds weights that are loaded with the config beside them.
pub(super) fn needs_config(key: &str) -> bool {
    let extension = key.rsplit_once('.').unwrap_or_default().1;
    Weights::of(key).is_some() || ["h5", "msgpack", "onnx", "ot"].contains(&extension)
}
