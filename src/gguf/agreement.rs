//! Whether a GGUF is the model that a config describes.

use indexmap::IndexSet;

use super::architectures::{WINDOW_PATTERN, config_of, describe, name_of};
use super::description::{Description, Difference, Keys, key_of, text_of};
use crate::checkpoint::Checkpoint;
use crate::error::{Error, Result};
use crate::text::quoted;

/// The keys that decide the order of a tensor's rows.
const HEADS: [&str; 4] =
    ["attention.head_count", "attention.head_count_kv", "ssm.group_count", "ssm.time_step_rank"];
/// The keys that change no result, or that the tensors' names and shapes show anyway.
const FREE: [&str; 4] = ["context_length", "block_count", "vocab_size", "feed_forward_length"];
/// The keys that are left out when they are off, with what they then stand for.
const OPTIONAL: [(&str, f64); 2] = [("rope.scaling.factor", 1.0), ("final_logit_softcapping", 0.0)];
const TOKENS: &str = "tokenizer.ggml.tokens";

fn are_close(own: f64, theirs: f64) -> bool {
    (own - theirs).abs() <= 1e-6 * own.abs()
}

/// Says how a key under the architecture's name differs, if both sides have it.
fn difference(gguf: &Checkpoint, model: &Description, key: &str) -> Option<String> {
    let whole = format!("{}.{key}", name_of(gguf));
    let off = || OPTIONAL.iter().find(|it| it.0 == key).map(|it| it.1.to_string());
    let own = gguf.metadata.as_ref()?.get(&whole).map(str::to_owned).or_else(off)?;
    let theirs = text_of(&model.keys, &whole).or_else(off)?;
    let are_equal = match (own.parse::<f64>(), theirs.parse::<f64>()) {
        // Converters write a window of 0 where they know of none.
        (Ok(0.0), _) if key.ends_with("sliding_window") => true,
        (Ok(own), Ok(theirs)) => are_close(own, theirs),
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
    let keys: IndexSet<_> = keys.chain(OPTIONAL.map(|(key, _)| key)).collect();
    let keys = keys.into_iter().filter(|key| !FREE.contains(key) && *key != WINDOW_PATTERN);
    let mut found: Vec<_> = keys.filter_map(|key| difference(gguf, model, key)).collect();
    // This key is left out where it has the family's usual value.
    let pattern = format!("{prefix}{WINDOW_PATTERN}");
    if text_of(&describe(&config_of(gguf)?, gguf)?.keys, &pattern) != text_of(&model.keys, &pattern)
    {
        found.push("other layers of the GGUF have a sliding window".into());
    }
    let is_recorded = |difference: &Difference| {
        difference.recorded_as.as_ref().is_some_and(|(key, value)| {
            key_of(gguf, key).and_then(|it| it.as_f64()).is_some_and(|own| are_close(own, *value))
        })
    };
    let unrecorded = model.differences.iter().filter(|it| !is_recorded(it));
    found.extend(unrecorded.map(|it| format!("in llama.cpp, {}", it.text)));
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

fn both_vocabularies(gguf: &Checkpoint, keys: &Keys) -> Option<[Vec<String>; 2]> {
    let own = serde_json::from_str(gguf.metadata.as_ref()?.get(TOKENS)?).ok()?;
    Some([own, serde_json::from_str(&text_of(keys, TOKENS)?).ok()?])
}

/// The keys of a GGUF that name a special token which a tokenizer with these `keys` has too.
pub(crate) fn shared_special_tokens(gguf: &Checkpoint, keys: &Keys) -> Vec<String> {
    let [own, theirs] = both_vocabularies(gguf, keys).unwrap_or_default();
    let is_shared = |id: usize| own.get(id) == theirs.get(id);
    let special = gguf.metadata().filter(|(key, _)| key.ends_with("_token_id"));
    special.filter(|(_, id)| id.parse().is_ok_and(is_shared)).map(|(key, _)| key.into()).collect()
}

/// Says which token is the first that a tokenizer with these `keys` lacks.
pub(crate) fn other_tokens(gguf: &Checkpoint, keys: &Keys) -> Option<String> {
    let [own, theirs] = both_vocabularies(gguf, keys)?;
    let plain = |text: &str| text.replace('▁', " ");
    let differs = |(_, (own, theirs)): &(usize, (&String, &String))| {
        own != theirs && !own.starts_with("[PAD") && plain(own) != plain(theirs)
    };
    let (id, (text, _)) = own.iter().zip(&theirs).enumerate().find(differs)?;
    Some(format!("the GGUF has {} as token {id}, and the tokenizer does not", quoted(text)))
}
