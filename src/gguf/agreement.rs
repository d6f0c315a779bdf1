//! Whether a GGUF still is the model that it was, and whether it is the one that a config describes.

use serde_json::Value as Json;

use super::architectures::{is_known, name_of};
use super::description::{Description, Keys, key_of};
use super::mix::layer_of;
use crate::checkpoint::Checkpoint;
use crate::error::{Error, Result};
use crate::text::{NameList, quoted};

/// The keys that decide the order of a tensor's rows.
const HEADS: [&str; 4] =
    ["attention.head_count", "attention.head_count_kv", "ssm.group_count", "ssm.time_step_rank"];
/// The keys that change no result, or that the tensors' names and shapes show anyway.
const FREE: [&str; 4] = ["context_length", "block_count", "vocab_size", "feed_forward_length"];
const SCALING: &str = "rope.scaling.factor";
const TOKENS: &str = "tokenizer.ggml.tokens";

/// The tensors that edits have removed. llama.cpp does without some, such as a head, and says nothing.
pub(crate) fn lost_tensors(gguf: &Checkpoint) -> Option<Error> {
    let layers = key_of(gguf, "block_count").filter(|_| is_known(gguf))?.as_u64()?;
    let before: Vec<_> = match &gguf.history.whole_gguf {
        Some(names) => names.iter().map(String::as_str).collect(),
        None => gguf.opened().names().collect(),
    };
    let is_used = |name: &str| layer_of(name).is_none_or(|layer| layer < layers);
    let lost: NameList = before
        .into_iter()
        .filter(|name| is_used(name) && !gguf.tensors.contains_key(*name))
        .collect();
    (!lost.is_empty()).then(|| {
        Error::invalid(format!("the model needs tensors that the GGUF would lack: {lost}"))
            .with_hint("keep them; to remove layers, give --layers")
    })
}

fn value_in(keys: &Keys, key: &str) -> Option<Json> {
    let (text, _) = keys.get(key)?.read().ok()?;
    serde_json::from_str(&text).ok()
}

/// Says how a key under the architecture's name differs, if both sides have it.
fn difference(gguf: &Checkpoint, model: &Description, key: &str) -> Option<String> {
    let theirs = value_in(&model.keys, &format!("{}.{key}", name_of(gguf)));
    let usual = (key == SCALING).then(|| Json::from(1.0));
    let (own, theirs) = (key_of(gguf, key).or(usual.clone())?, theirs.or(usual)?);
    let are_equal = match (own.as_f64(), theirs.as_f64()) {
        // Converters write 0 for a setting that is off.
        (Some(own), Some(theirs)) => own == 0.0 || (own - theirs).abs() <= 1e-6 * own.abs(),
        _ => own == theirs,
    };
    (!are_equal).then(|| format!("{key} is {own} in the GGUF, and {theirs} by the config"))
}

pub(crate) fn check_same_heads(gguf: &Checkpoint, model: &Description) -> Result<()> {
    HEADS.iter().find_map(|key| difference(gguf, model, key)).map_or(Ok(()), |difference| {
        Err(Error::invalid(difference).with_hint("give a model that has the same config"))
    })
}

/// The ways in which a model of that config would compute something else from the same weights.
pub(crate) fn other_settings(gguf: &Checkpoint, model: &Description) -> Result<Vec<String>> {
    let prefix = format!("{}.", name_of(gguf));
    let keys = model.keys.keys().filter_map(|key| key.strip_prefix(&prefix));
    let keys = keys.filter(|key| !FREE.contains(key) && *key != SCALING).chain([SCALING]);
    let mut found: Vec<_> = keys.filter_map(|key| difference(gguf, model, key)).collect();
    let own = gguf.names().filter(|name| name.starts_with("rope_"));
    let mut are_equal = own.count() == model.tables.len();
    for (name, values) in &model.tables {
        let own = gguf.tensors.get(*name).filter(|it| it.elements() == values.len() as u64);
        let own = own.map(|it| it.read_f32(0, values.len())).transpose()?;
        // They may have been rounded by a --cast.
        let is_close = |(own, theirs): (&f32, &f32)| (own - theirs).abs() <= 0.01 * own.abs();
        are_equal &= own.is_some_and(|own| own.iter().zip(values).all(is_close));
    }
    found.extend((!are_equal).then(|| "the GGUF stretches positions by other factors".into()));
    Ok(found)
}

/// Says which token is the first that a tokenizer with these `keys` lacks.
pub(crate) fn other_tokens(gguf: &Checkpoint, keys: &Keys) -> Option<String> {
    let own: Vec<String> = serde_json::from_str(gguf.metadata.as_ref()?.get(TOKENS)?).ok()?;
    let theirs: Vec<String> = serde_json::from_value(value_in(keys, TOKENS)?).ok()?;
    let plain = |text: &str| text.replace('▁', " ");
    let differs = |(_, (own, theirs)): &(usize, (&String, &String))| {
        own != theirs && !own.starts_with("[PAD") && plain(own) != plain(theirs)
    };
    let (id, (text, _)) = own.iter().zip(&theirs).enumerate().find(differs)?;
    Some(format!("the GGUF has {} as token {id}, and the tokenizer does not", quoted(text)))
}
