//! The config values that keep each layer as it was in its new place.

use serde_json::Value;

use super::position::check_period;
use super::sharing::{check_shared, may_be_layer_numbers, new_sources};
use super::{Moves, Updates, cannot_follow};
use crate::error::{Error, Result};
use crate::format::config::value_at;
use crate::model::conv1d::INNER_CONFIGS;
use crate::model::table::{DerivedList, LayerKey, Rule, StackFacts};
use crate::text::quoted;

/// In an unknown architecture, a key with one of these words may treat layers differently.
const SUSPECT_WORDS: [&str; 10] = [
    "dense", "depth", "every", "freq", "idx", "indices", "interval", "layers", "pattern", "period",
];

pub(super) fn updates(moves: &Moves<'_>) -> Result<Updates> {
    let Moves { part, layers, .. } = moves;
    let stack = layers.stack;
    let counts = part.numbers(&stack.keys).into_iter().map(|(key, _)| key);
    let counts = counts.chain(stack.keys.first().map(String::as_str));
    let mut updates: Updates =
        counts.map(|key| (key.to_owned(), moves.kept.len().into())).collect();
    let own = if stack.config.is_empty() {
        Some(&part.config)
    } else {
        part.setting(stack.config.trim_end_matches('.'))
    };
    for (key, value) in own.and_then(Value::as_object).into_iter().flatten() {
        let path = format!("{}{key}", stack.config);
        let mut stacks = part.architecture.stacks.iter().filter(|it| it.config == stack.config);
        if stack.keys.contains(&path)
            || stacks.any(|it| it.facts.is_some_and(|facts| facts.rules.contains_key(key)))
        {
            continue;
        }
        let is_for_each = value.as_array().is_some_and(|it| it.len() as u64 == moves.count);
        let is_of_others = ["conv_", "tdnn_", "token"].iter().any(|word| key.contains(word));
        if is_for_each && key.contains("layer") {
            check_one_stack(moves, &path)?;
            if may_be_layer_numbers(value) {
                return Err(cannot_follow(&path));
            }
            updates.push((path.clone(), permuted(moves, &path, value)?));
        } else if (is_for_each && moves.count > 4 && !is_of_others)
            || (stack.facts.is_none() && is_set(value) && is_suspect(moves, key))
        {
            return Err(cannot_follow(&path));
        }
    }
    if let Some(facts) = stack.facts {
        check_outer_keys(moves)?;
        updates.extend(by_rules(moves, facts)?);
    }
    Ok(updates)
}

fn is_set(value: &Value) -> bool {
    !(value.is_null()
        || *value == false
        || *value == 0
        || value.as_array().is_some_and(Vec::is_empty))
}

fn is_suspect(moves: &Moves<'_>, key: &str) -> bool {
    let counts_others =
        moves.part.architecture.stacks.iter().any(|it| it.keys.iter().any(|own| own == key));
    !counts_others && key.split('_').any(|word| SUSPECT_WORDS.contains(&word))
}

/// Fails if a list may as well be for another stack of the same config.
fn check_one_stack(moves: &Moves<'_>, path: &str) -> Result<()> {
    let Moves { part, layers, count, .. } = moves;
    let others = part
        .architecture
        .stacks
        .iter()
        .filter(|it| it.config == layers.stack.config && it.keys != layers.stack.keys);
    let mut counts = others.flat_map(|other| part.numbers(&other.keys));
    if counts.any(|(_, other)| other == *count) { Err(cannot_follow(path)) } else { Ok(()) }
}

/// Fails if the config around a vision or audio model picks some of its layers.
fn check_outer_keys(moves: &Moves<'_>) -> Result<()> {
    let Moves { part, layers, .. } = moves;
    let path = layers.stack.config.trim_end_matches('.');
    let (outer, own) = path.split_at(path.rfind('.').map_or(0, |dot| dot + 1));
    let model_type = part
        .architecture
        .type_at(outer)
        .filter(|_| !own.is_empty() && !INNER_CONFIGS.contains(&own));
    let mut keys =
        model_type.into_iter().flat_map(|it| &it.layer_keys).map(|key| format!("{outer}{key}"));
    keys.next().map_or(Ok(()), |path| Err(cannot_follow(&path)))
}

fn by_rules(moves: &Moves<'_>, facts: &StackFacts) -> Result<Updates> {
    let path = |key: &str| format!("{}{key}", moves.layers.stack.config);
    let given = |key: &str| moves.part.setting(&path(key));
    let mut updates = Updates::new();
    // Whether each list that the config derives will be in its file, whatever it came from.
    let mut are_lists_explicit = true;
    for (key, facts_of_key) in facts.rules.iter().filter(|(_, it)| it.is_derived) {
        let derived = || derive(moves, facts_of_key.derived.as_ref()?);
        match given(key).filter(|it| is_set(it)).cloned().or_else(derived) {
            Some(list) if facts_of_key.rule == Rule::Sources => {
                updates.push((path(key), new_sources(moves, &path(key), &list)?));
            }
            Some(list) => {
                check_shared(moves, &path(key), &list)?;
                updates.push((path(key), permuted(moves, &path(key), &list)?));
            }
            None if follows_from_other_keys(moves, facts, facts_of_key) => {
                are_lists_explicit = false;
            }
            None => {
                return Err(Error::invalid(format!(
                    "the config lacks {}, and safetfs cannot tell what a loader makes it",
                    quoted(&path(key))
                ))
                .with_hint(
                    "give it first with --set-config, as AutoConfig.from_pretrained shows it",
                ));
            }
        }
    }
    // A key that only makes lists has no effect once those are in the file.
    let mut of_numbers = facts.rules.iter().filter(|(_, it)| it.rule == Rule::Numbers);
    let has_lists =
        of_numbers.clone().next().is_some() || facts.rules.values().any(|it| it.is_derived);
    let are_all_given = has_lists && of_numbers.all(|(key, _)| given(key).is_some());
    let feeds_a_list = |key: &String| {
        let mut lists = facts.rules.values().flat_map(|it| &it.derived);
        are_all_given || lists.any(|list| list.given.contains_key(key))
    };
    for (key, facts_of_key) in facts.rules.iter().filter(|(_, it)| !it.is_derived) {
        let value = given(key).unwrap_or(&facts_of_key.default);
        let is_overridden =
            facts_of_key.only_derives_lists && are_lists_explicit && feeds_a_list(key);
        match updated(moves, &path(key), facts_of_key.rule, value) {
            Ok(Some(new)) if new != *value => updates.push((path(key), new)),
            Err(error) if !is_overridden => return Err(error),
            _ => {}
        }
    }
    Ok(updates)
}

/// The keys that make a derived list differ from the default one.
fn departures<'a>(moves: &'a Moves<'_>, list: &'a DerivedList) -> impl Iterator<Item = &'a String> {
    let value =
        |key: &str| value_at(&moves.part.config, &format!("{}{key}", moves.layers.stack.config));
    list.given
        .iter()
        .filter(move |(key, usual)| {
            value(key).is_some_and(|it| {
                !usual.contains(it) && it.as_array().is_none_or(|it| !it.is_empty())
            })
        })
        .map(|(key, _)| key)
}

fn derive(moves: &Moves<'_>, list: &DerivedList) -> Option<Value> {
    let entries =
        list.start.iter().chain(list.cycle.iter().cycle()).take(moves.layers.members.len());
    departures(moves, list)
        .next()
        .is_none()
        .then(|| entries.take(moves.count as usize).cloned().collect())
}

/// Whether a list that the config lacks is made from keys that are themselves updated.
fn follows_from_other_keys(moves: &Moves<'_>, facts: &StackFacts, key: &LayerKey) -> bool {
    let has_rule = |key: &String| facts.rules.get(key).is_some_and(|it| it.rule != Rule::Unknown);
    key.derived.as_ref().is_some_and(|list| departures(moves, list).all(has_rule))
}

/// The new value of a key, or `None` if it stays.
fn updated(moves: &Moves<'_>, path: &str, rule: Rule, value: &Value) -> Result<Option<Value>> {
    let length = value.as_array().map(|list| list.len() as u64);
    let new: Value = match (rule, value.as_u64()) {
        _ if !is_set(value) && rule != Rule::LastNumber => return Ok(None),
        (Rule::List, _) => permuted(moves, path, value)?,
        (Rule::Period, _) if length == Some(moves.count) => permuted(moves, path, value)?,
        (Rule::Period, period) if period.or(length).is_some() => {
            return check_period(moves, period.or(length).unwrap_or(1), path).map(|()| None);
        }
        (Rule::Numbers, _) if length.is_some() => {
            let is_listed =
                |old: u64| value.as_array().is_some_and(|list| list.contains(&old.into()));
            moves.all_pairs().filter(|&(old, _)| is_listed(old)).map(|(_, new)| new).collect()
        }
        (Rule::First, Some(first)) if first >= moves.count => {
            first.max(moves.kept.len() as u64).into()
        }
        (Rule::First, Some(first)) => leading(moves, path, first)?.into(),
        (Rule::LastNumber, None) => return Ok(None),
        (Rule::LastNumber, Some(last)) => leading(moves, path, last + 1)?
            .checked_sub(1)
            .ok_or_else(|| cannot_follow(path))?
            .into(),
        (Rule::Runs, _) => {
            let runs: Vec<(Vec<Value>, usize)> =
                serde_json::from_value(value.clone()).map_err(|_| cannot_follow(path))?;
            let entries = runs
                .iter()
                .flat_map(|(run, times)| run.iter().cycle().take(run.len().saturating_mul(*times)));
            let list = entries.take(moves.layers.members.len()).cloned().collect();
            serde_json::json!([[permuted(moves, path, &list)?, 1]])
        }
        _ => return Err(cannot_follow(path)),
    };
    Ok(Some(new))
}

/// How many of the new layers are among the `first` old ones. Those have to come first.
fn leading(moves: &Moves<'_>, path: &str, first: u64) -> Result<u64> {
    let count = moves.kept.iter().take_while(|&&old| old < first).count();
    if moves.kept[count..].iter().all(|&old| old >= first) {
        return Ok(count as u64);
    }
    Err(Error::invalid(format!("{path} sets the layers below {first} apart from the rest"))
        .with_hint("keep those before the others"))
}

/// A list or a string with an entry for each layer, in the new order. One value for all stays.
fn permuted(moves: &Moves<'_>, path: &str, list: &Value) -> Result<Value> {
    let entries: Vec<Value> = match list {
        Value::Array(entries) => entries.clone(),
        Value::String(text) if text.chars().count() as u64 >= moves.count => {
            text.chars().map(|it| it.to_string().into()).collect()
        }
        _ => return Ok(list.clone()),
    };
    let rest = entries.get(moves.count as usize..).ok_or_else(|| {
        let count = moves.count;
        Error::invalid(format!(
            "the config's {path} has {} entries, for {count} layers",
            entries.len()
        ))
        .with_hint("correct it first with --set-config")
    })?;
    let new = moves.kept.iter().map(|&old| &entries[old as usize]).chain(rest);
    Ok(if list.is_string() {
        new.filter_map(Value::as_str).collect::<String>().into()
    } else {
        new.cloned().collect()
    })
}
