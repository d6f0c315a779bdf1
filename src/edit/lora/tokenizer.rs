//! Giving a merged model the tokenizer, chat template and special tokens that its adapter was saved with.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde_json::Value;

use crate::checkpoint::{CONFIG, Checkpoint, Companion};
use crate::edit::config;
use crate::edit::tokens::{Tokens, settings_of, text_of};
use crate::error::{Error, Result};
use crate::format::config::Config;
use crate::format::tokenizer_files::{
    self, GENERATION, MORE_TEMPLATES, SETTINGS, TEMPLATES, VOCABULARIES, VOCABULARY,
    WITH_ADDED_TOKENS,
};
use crate::model::TEXT_CONFIG;

pub(super) fn adopt(merged: &mut Checkpoint, adapter: &Checkpoint) -> Result<()> {
    let own: Vec<_> = adapter
        .companions
        .entries
        .iter()
        .filter(|it| tokenizer_files::include(&it.relative))
        .collect();
    if merged.origin.layout.has_prefixes()
        || are_as_opened(merged, &own)?
        || !is_newer(merged, adapter)?
    {
        return Ok(());
    }
    let before = settings_of(merged)?;
    let now = settings_of(adapter)?;
    let has = |name: &&str| own.iter().any(|it| it.relative == Path::new(name));
    let mut stale = Vec::new();
    if has(&SETTINGS) {
        stale.extend(WITH_ADDED_TOKENS.into_iter().filter(|name| !has(name)));
        let is_whole = VOCABULARIES.iter().any(has);
        stale.retain(|name| is_whole || *name != VOCABULARY);
    }
    let has_template = TEMPLATES.iter().any(has) || !now["chat_template"].is_null();
    let mut stale: Vec<_> = stale.into_iter().map(PathBuf::from).collect();
    if has_template {
        let paths = merged.companions.entries.iter().map(|it| &it.relative);
        stale.extend(
            paths.filter(|it| it.starts_with(MORE_TEMPLATES) && it.extension().is_some()).cloned(),
        );
        stale.extend(TEMPLATES.into_iter().filter(|name| !has(name)).map(PathBuf::from));
    }
    for path in stale {
        config::leave_out(merged, &path);
    }
    for file in own {
        replace(merged, file)?;
    }
    if let Some(template) = before.get("chat_template").filter(|it| !has_template && !it.is_null())
    {
        let keep = |config: &mut Config| config.set("chat_template", &template.to_string());
        config::change_file(merged, Path::new(SETTINGS), keep)?;
    }
    follow_special_tokens(merged, adapter, [&before, &now])
}

/// Whether these files are copies of the base's own, as it was before any edit.
fn are_as_opened(merged: &Checkpoint, files: &[&Companion]) -> Result<bool> {
    for file in files {
        if !is_among(file, merged.opened())? {
            return Ok(false);
        }
    }
    Ok(true)
}

fn is_among(file: &Companion, checkpoint: &Checkpoint) -> Result<bool> {
    let old = checkpoint.companions.get(&file.relative).map(Companion::reopen).transpose()?;
    match (old, file.reopen()?) {
        (Some(Some(old)), Some(new)) => old.has_same_bytes(&*new),
        (old, new) => Ok(matches!((old, new), (Some(None), None))),
    }
}

/// Notes it if the merge has added tokens that the embedding has no rows for.
pub(super) fn checked(base: &Checkpoint, mut merged: Arc<Checkpoint>) -> Result<Arc<Checkpoint>> {
    if !has_new_tokenizer(&merged) {
        return Ok(merged);
    }
    let last = |checkpoint| Ok::<_, Error>(Tokens::of(checkpoint)?.added().into_keys().next_back());
    let config = merged.config(Path::new(CONFIG))?.unwrap_or_default().to_value();
    let rows = config["text_config"]["vocab_size"].as_u64().or(config["vocab_size"].as_u64());
    if let (Some(before), Some(now), Some(rows)) = (last(base)?, last(&merged)?, rows)
        && now > before
        && now >= rows
    {
        let message =
            format!("the adapter's tokenizer has a token {now}, and the embedding has {rows} rows");
        let cure = "merge the adapter's embedding too, or give a folder without its tokenizer";
        Arc::make_mut(&mut merged).history.unloadable =
            Some(Error::invalid(message).with_hint(cure));
    }
    Ok(merged)
}

fn has_new_tokenizer(merged: &Checkpoint) -> bool {
    let changed = &merged.companions.must_change;
    WITH_ADDED_TOKENS.iter().any(|name| changed.iter().any(|it| it == Path::new(name)))
}

fn replace(merged: &mut Checkpoint, file: &Companion) -> Result<()> {
    if !is_among(file, merged)? {
        let companions = Arc::make_mut(&mut merged.companions);
        companions.must_change.push(file.relative.clone());
        companions.superseded.retain(|path| *path != file.relative);
        if companions.are_listed {
            companions.entries.retain(|each| each.relative != file.relative);
            companions.entries.push(file.borrowed());
        }
    }
    Ok(())
}

/// Whether the adapter's tokenizer should replace the model's. It should not if it only lacks some
/// tokens. It fails if each has tokens that the other lacks, and an earlier adapter brought the model's.
fn is_newer(merged: &Checkpoint, adapter: &Checkpoint) -> Result<bool> {
    let [old, new] = [Tokens::of(merged)?, Tokens::of(adapter)?];
    let [old, new] = [old.added(), new.added()];
    let is_within = |part: &BTreeMap<_, _>, all: &BTreeMap<_, _>| {
        part.iter().all(|(id, it)| all.get(id) == Some(it))
    };
    if !new.is_empty() && is_within(&new, &old) {
        return Ok(new.len() == old.len());
    }
    if new.is_empty() || is_within(&old, &new) || !has_new_tokenizer(merged) {
        return Ok(true);
    }
    Err(Error::invalid("its tokenizer and an earlier adapter's have added different tokens")
        .with_hint("train both with one tokenizer"))
}

/// Gives the configs the ids of the special tokens that have changed, as a trainer does in memory.
fn follow_special_tokens(
    merged: &mut Checkpoint,
    adapter: &Checkpoint,
    [before, now]: [&Value; 2],
) -> Result<()> {
    let changed = ["bos_token", "eos_token", "pad_token"].into_iter();
    let changed = changed.filter_map(|key| {
        Some((key, text_of(&now[key]).filter(|it| Some(*it) != text_of(&before[key]))?))
    });
    let changed: Vec<_> = changed.collect();
    if changed.is_empty() {
        return Ok(());
    }
    let tokens = Tokens::of(adapter)?;
    let ids = tokens.ids();
    for (key, id) in
        changed.into_iter().filter_map(|(key, it)| Some((format!("{key}_id"), *ids.get(it)?)))
    {
        let update = |config: &mut Config, may_list: bool| {
            let whole = config.to_value();
            let inner = whole[TEXT_CONFIG.trim_end_matches('.')].as_object();
            let old = inner
                .and_then(|it| it.get(&key))
                .filter(|_| whole[&key].is_null())
                .unwrap_or(&whole[&key]);
            let mut ids: Vec<_> = old.as_array().cloned().unwrap_or_else(|| vec![old.clone()]);
            ids.retain(Value::is_u64);
            // With no tokenizer to compare with, only a missing id is known to need a change.
            if ids.contains(&id.into())
                || (before.is_null() && !ids.is_empty() && key != "eos_token_id")
            {
                return;
            }
            // Generation goes on stopping at the old ends too.
            ids.insert(0, id.into());
            let new = if may_list && key == "eos_token_id" && ids.len() > 1 {
                ids.into()
            } else {
                Value::from(id)
            };
            let path = if inner.is_some() && whole[&key].is_null() {
                format!("{TEXT_CONFIG}{key}")
            } else {
                key.clone()
            };
            config::set_at(config, &path, Some(&new.to_string()));
        };
        config::change_file(merged, Path::new(CONFIG), |config| update(config, false))?;
        config::change_file(merged, Path::new(GENERATION), |config| update(config, true))?;
    }
    Ok(())
}
