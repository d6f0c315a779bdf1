//! Setting and removing the keys of `config.json`.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::builder::Builder;
use super::findings::Findings;
use super::{Edit, config, untie};
use crate::checkpoint::{Checkpoint, Companion};
use crate::error::{Error, Result};
use crate::format::config::value_at;
use crate::format::json;
use crate::format::weights_name::ADAPTER_STEM;
use crate::model::{Model, Part, TEXT_CONFIG, TIE_SETTING};
use crate::quantized::CONFIG_KEYS;
use crate::tensor::content;
use crate::text::{NameList, nearest, quoted};

/// What becomes of a key of the config.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Setting {
    /// It gets this JSON text as its value.
    Json(String),
    /// It is removed, and has to be there.
    Unset,
    /// It has no value: it is removed, or made null where a loader would take a default instead.
    Nothing,
}

/// Fails unless `text` is one JSON value.
pub(super) fn check_json(text: &str) -> Result<()> {
    let Err(defect) = json::parse::<serde::de::IgnoredAny>(text) else { return Ok(()) };
    let hint = match text {
        "True" | "False" => format!("write {}", text.to_lowercase()),
        "None" => "write null".to_owned(),
        _ if text.starts_with(['[', '{', '"']) => {
            "put the whole of KEY=JSON in single quotes".to_owned()
        }
        _ => format!("a string needs its quotes, as in KEY='{}'", json::string(text)),
    };
    Err(Error::usage(format!("the value {} {defect}", quoted(text))).with_hint(hint))
}

pub(super) fn apply(
    base: &Arc<Checkpoint>,
    settings: &[(String, Setting)],
    findings: &mut Findings,
) -> Result<Arc<Checkpoint>> {
    let mut edited = base.clone();
    for (key, setting) in settings {
        edited = set(&edited, key, setting, findings)?.into();
    }
    Ok(edited)
}

fn set(
    base: &Arc<Checkpoint>,
    key: &str,
    setting: &Setting,
    findings: &mut Findings,
) -> Result<Checkpoint> {
    let model = Model::of(base)?;
    let Some((part, path)) = model.part_of(key) else {
        let prefixes: NameList = model.parts.iter().map(|part| &part.prefix).collect();
        return Err(Error::invalid(format!("{} is the key of no component", quoted(key)))
            .with_hint(format!("begin it with one of {prefixes}")));
    };
    if let Some(error) = &part.config_error {
        return Err(error.clone());
    }
    check_path(&part.config, path)?;
    check_is_read(part, path)?;
    let is_nullable = part
        .architecture
        .owner_of(path)
        .is_some_and(|(own, key)| own.nullable.iter().any(|it| it == key));
    let value = match setting {
        Setting::Json(text) => check_json(text).map(|()| Some(text.trim()))?,
        Setting::Nothing => is_nullable.then_some("null"),
        Setting::Unset if value_at(&part.config, path).is_some() => None,
        Setting::Unset => {
            let keys = part.config.as_object().into_iter().flatten().map(|(key, _)| key.as_str());
            let error = Error::not_found(format!("the config has no key {}", quoted(key)));
            return Err(error.with_nearest(&nearest(path, keys)));
        }
    };
    let unties = path.rsplit('.').next() == Some(TIE_SETTING) && value != Some("true");
    let mut edited = if unties {
        untie::whole(base, part, findings)?
    } else {
        Builder::new(base).finish(findings)
    };
    let file = part.component.config_path();
    let mut config = edited.config(&file)?.unwrap_or_default();
    config::set_at(&mut config, path, value);
    let companions = Arc::make_mut(&mut edited.companions);
    companions.unused_settings.push(key.to_owned());
    if companions.get(&file).is_none() {
        companions.unwritten.remove(&file);
        companions.entries.push(Companion::made(file, content::bytes([])));
    }
    config::store(&mut edited, part.component, config);
    Ok(edited)
}

/// Whether the tensors that `edit` makes of `checkpoint` can depend on this key of its config.
fn is_read_by(key: &str, edit: &Edit, checkpoint: &Checkpoint) -> bool {
    let has = |names: &[&str]| key.split('.').any(|part| names.contains(&part));
    let names_the_class = has(&["architectures", "model_type"]);
    let is_of_layers = |model: Model<'_>| {
        model.part_of(key).is_some_and(|(part, path)| {
            part.architecture.stacks.iter().any(|stack| stack.keys.iter().any(|it| it == path))
        })
    };
    match edit {
        Edit::Dequantize(_) => names_the_class || has(&CONFIG_KEYS),
        Edit::Lora(_) => names_the_class || has(&[TIE_SETTING]),
        Edit::Layers { .. } => names_the_class || Model::of(checkpoint).is_ok_and(is_of_layers),
        _ => false,
    }
}

/// Notes that the settings which `edit` has read have an effect, even if no config is written.
pub(super) fn note_used(edited: &mut Arc<Checkpoint>, edit: &Edit) {
    let mut unused = edited.companions.unused_settings.clone();
    unused.retain(|key| crate::gguf::is_known(edited) || !is_read_by(key, edit, edited));
    if unused != edited.companions.unused_settings {
        Arc::make_mut(&mut Arc::make_mut(edited).companions).unused_settings = unused;
    }
}

/// Fails if an earlier setting would have no effect once `--like` has replaced the config.
pub(super) fn check_none_is_lost(base: &Checkpoint) -> Result<()> {
    let lost: NameList = base.companions.unused_settings.iter().collect();
    if lost.is_empty() {
        return Ok(());
    }
    Err(Error::invalid(format!("--like replaces the config in which these were changed: {lost}"))
        .with_hint("change the config after --like"))
}

/// Fails if a loader would not take the key at `path` as it is meant.
fn check_is_read(part: &Part<'_>, path: &str) -> Result<()> {
    if let Some(own) = path.strip_prefix(TEXT_CONFIG).filter(|_| part.architecture.is_flat) {
        return Err(Error::invalid("this config has its language model's keys at the top, and a text_config would hide them")
            .with_hint(format!("give the key as {}", quoted(own))));
    }
    if let Some((outer, own)) = path.split_once(&format!("_config{}.", config::COPY)) {
        let original = format!("{outer}_config.{own}");
        return Err(Error::invalid(format!("{} is in a copy of a config", quoted(path)))
            .with_hint(format!("give the key as {}, which sets both", quoted(&original))));
    }
    if part.component.naming().stem == ADAPTER_STEM {
        return Err(Error::invalid("an adapter has no config.json")
            .with_hint("edit adapter_config.json itself"));
    }
    Ok(())
}

/// Fails if `path` is malformed, or leads through a value that is no object.
fn check_path(config: &serde_json::Value, path: &str) -> Result<()> {
    const MOST_PARTS: usize = 16;
    if path.split('.').any(|part| part.is_empty() || part.trim() != part)
        || path.split('.').count() > MOST_PARTS
    {
        return Err(Error::usage(format!("{} is not a key or a dotted path", quoted(path)))
            .with_hint("write it as in text_config.vocab_size=32000, with no spaces"));
    }
    let mut outer = path.match_indices('.').map(|(end, _)| &path[..end]);
    let is_blocked =
        |outer: &&str| value_at(config, outer).is_some_and(|it| !it.is_object() && !it.is_null());
    outer.find(is_blocked).map_or(Ok(()), |outer| {
        Err(Error::invalid(format!("{} in the config is not an object", quoted(outer)))
            .with_hint("set the whole of it"))
    })
}
