//! The layers that a model's files name by number, besides the keys that shape its stack.

use std::sync::Arc;

use serde_json::Value;

use super::{Moves, Updates};
use crate::checkpoint::{Checkpoint, Companion};
use crate::error::{Error, Result};
use crate::format::config::SETTINGS_FILES;
use crate::model::conv1d::INNER_CONFIGS;
use crate::quantized::CONFIG_KEYS;
use crate::tensor::content;
use crate::text::quoted;

/// The quantization settings, with the modules that they list renumbered.
pub(super) fn in_quantization(moves: &Moves<'_>) -> Result<Updates> {
    let part = moves.part;
    for (file, _) in SETTINGS_FILES {
        let Some(settings) = part.checkpoint.config(&part.component.path(file.into()))? else {
            continue;
        };
        let settings = settings.to_value();
        if renumbered(moves, &settings)? != settings {
            return Err(cannot_renumber(file));
        }
    }
    let prefixes = INNER_CONFIGS.map(|key| format!("{key}.")).into_iter().chain([String::new()]);
    let mut updates = Updates::new();
    for path in prefixes.flat_map(|prefix| CONFIG_KEYS.map(|key| format!("{prefix}{key}"))) {
        let Some(old) = part.setting(&path) else { continue };
        updates.extend(Some((path, renumbered(moves, old)?)).filter(|(_, new)| new != old));
    }
    Ok(updates)
}

fn cannot_renumber(what: &str) -> Error {
    Error::invalid(format!("the quantization settings pick layers by number, in {}", quoted(what)))
        .with_hint("give --dequantize before --layers")
}

fn renumbered(moves: &Moves<'_>, value: &Value) -> Result<Value> {
    Ok(match value {
        Value::Array(items) => {
            let mut all = Vec::new();
            for item in items {
                match item.as_str() {
                    Some(name) => all.extend(new_names(moves, name)?.into_iter().map(Value::from)),
                    None => all.push(renumbered(moves, item)?),
                }
            }
            all.into()
        }
        Value::Object(members) => {
            let mut all = serde_json::Map::new();
            for (key, member) in members {
                let member = renumbered(moves, member)?;
                all.extend(new_names(moves, key)?.into_iter().map(|key| (key, member.clone())));
            }
            all.into()
        }
        _ => value.clone(),
    })
}

/// The names that a module has in the new stack.
fn new_names(moves: &Moves<'_>, module: &str) -> Result<Vec<String>> {
    let Moves { part, layers, .. } = moves;
    let name = format!("{module}.");
    let Some((old, member)) = part.member(layers.stack, &name) else {
        let has_number = module
            .split(|it: char| !it.is_alphanumeric() && it != '_')
            .any(|it| it.parse::<u64>().is_ok());
        let is_in_other =
            part.architecture.stacks.iter().any(|other| part.member(other, &name).is_some());
        let is_pattern = module.contains(['*', '\\', '[', '(']) || module.contains("layers.");
        let may_move = has_number
            && is_pattern
            && !is_in_other
            && !module.starts_with("mtp.")
            && !moves.is_truncation();
        return if may_move { Err(cannot_renumber(module)) } else { Ok(vec![module.to_owned()]) };
    };
    let names = moves.new_numbers(old).map(|new| part.renumbered(&member, old, new));
    let names = names.map(|name| Some(name?.strip_suffix('.')?.to_owned()));
    names.collect::<Option<_>>().ok_or_else(|| cannot_renumber(module))
}

/// Renumbers the pairs of a decoder layer and a head from which Whisper takes its timestamps.
pub(super) fn update_alignment_heads(edited: &mut Checkpoint, moves: &Moves<'_>) -> Result<()> {
    const KEY: &str = "alignment_heads";
    let path = moves.part.component.path("generation_config.json".into());
    let is_decoder = moves.layers.stack.keys.iter().any(|key| key.contains("decoder"));
    if !is_decoder || edited.companions.get(&path).is_none() {
        return Ok(());
    }
    let Some(mut config) = edited.config(&path)? else { return Ok(()) };
    let Ok(Some(old)) = config.get::<Vec<[u64; 2]>>(KEY) else { return Ok(()) };
    let new = old
        .iter()
        .flat_map(|&[layer, head]| moves.new_numbers(layer).map(move |layer| [layer, head]));
    let new: Vec<_> = new.collect();
    config.set_at(KEY, (!new.is_empty()).then(|| serde_json::json!(new).to_string()).as_deref());
    let mut entries = Arc::make_mut(&mut edited.companions).entries.iter_mut();
    if let Some(entry) = entries.find(|each| each.relative == path).filter(|_| new != old) {
        *entry =
            Companion { mode: entry.mode, ..Companion::made(path, content::bytes(config.text())) };
    }
    Ok(())
}
