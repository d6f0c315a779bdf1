//! Changes to the settings of rotary embeddings that a loader would not read.
//!
//! transformers has stored these in several places over time, and takes each setting from only one.
//! The usual recipe for a longer context therefore does nothing to some configs, with no error.

use serde_json::Value;

use super::mismatch::Mismatch;
use crate::model::{Part, TEXT_CONFIG};

const BASE: &str = "rope_theta";
const PARAMETERS: &str = "rope_parameters";
const SCALING: &str = "rope_scaling";
/// Where each kind of layer has its own settings, `rope_scaling` is laid over these.
const FULL: &str = "rope_parameters.full_attention";
const LOCAL_BASE: &str = "rope_local_base_freq";
const NEOX_BASE: &str = "rotary_emb_base";
/// The keys beside those objects, each with the key within them that it is the default for.
const OUTER: [(&str, &str); 5] = [
    (BASE, BASE),
    (NEOX_BASE, BASE),
    (LOCAL_BASE, BASE),
    ("partial_rotary_factor", "partial_rotary_factor"),
    ("rotary_pct", "partial_rotary_factor"),
];

struct Setting<'a> {
    path: String,
    /// Its name within `rope_parameters`.
    key: &'a str,
    value: &'a Value,
    is_read: bool,
}

impl Setting<'_> {
    fn has_value_of(&self, other: &Self) -> bool {
        let number = self.value.as_f64();
        self.value == other.value || (number.is_some() && number == other.value.as_f64())
    }
}

/// The first setting that was changed to no effect, or else a base that was lost.
pub(super) fn mismatch(part: &Part<'_>, before: &Part<'_>) -> Option<Mismatch> {
    if before.config.is_null() {
        return None;
    }
    let [new, old] = [part, before].map(settings);
    let was_there =
        |it: &Setting<'_>| old.iter().any(|was| was.path == it.path && was.has_value_of(it));
    let changed: Vec<_> = new.iter().filter(|it| !was_there(it)).collect();
    let has_effect = |it: &Setting<'_>| {
        let taken = read(&new, it.key);
        it.is_read || (!taken.is_empty() && taken.iter().all(|other| other.has_value_of(it)))
    };
    let bases = read(&new, BASE);
    let is_lost = |it: &&Setting<'_>| !bases.iter().any(|base| base.has_value_of(it));
    let (message, key) = if let Some(ignored) = changed.iter().find(|it| !has_effect(it)) {
        (format!("sets {}, which transformers would not read", ignored.path), ignored.key)
    } else if changed.iter().any(|it| it.key == BASE) {
        return None;
    } else {
        let lost = read(&old, BASE).into_iter().find(is_lost)?;
        (format!("would no longer give transformers its {BASE} of {}", lost.value), BASE)
    };
    Some(Mismatch::new(part, &message, &message, cure(before, key)))
}

/// Names the keys that a loader of this config does read.
fn cure(part: &Part<'_>, key: &str) -> String {
    let (prefix, config) = language_model(part);
    let group = if has_members(&config[SCALING]) || !has_members(&config[PARAMETERS]) {
        SCALING
    } else if is_by_layer(config) {
        FULL
    } else {
        PARAMETERS
    };
    let all = settings(part);
    let mut paths: Vec<_> = read(&all, key).iter().map(|it| it.path.clone()).collect();
    if paths.is_empty() {
        let is_outer = key == BASE && group == SCALING;
        paths.push(if is_outer {
            format!("{prefix}{key}")
        } else {
            format!("{prefix}{group}.{key}")
        });
    }
    format!(
        "in this config, that setting is {}; a longer context takes both rope_type and factor \
         within {prefix}{group}",
        paths.join(" or ")
    )
}

fn read<'s, 'a>(all: &'s [Setting<'a>], key: &str) -> Vec<&'s Setting<'a>> {
    all.iter().filter(|it| it.is_read && it.key == key).collect()
}

/// The config that the text is modelled by, and the start of its keys' paths.
fn language_model<'a>(part: &'a Part<'_>) -> (&'static str, &'a Value) {
    let inner = part.setting(TEXT_CONFIG.trim_end_matches('.')).filter(|it| it.is_object());
    inner.map_or(("", &part.config), |inner| (TEXT_CONFIG, inner))
}

fn settings<'a>(part: &'a Part<'_>) -> Vec<Setting<'a>> {
    let (prefix, config) = language_model(part);
    let mut all = settings_in(config);
    if !prefix.is_empty() {
        all.iter_mut().for_each(|it| it.path.insert_str(0, prefix));
        let outer = settings_in(&part.config).into_iter();
        all.extend(outer.map(|it| Setting { is_read: false, ..it }));
    }
    all
}

fn settings_in(config: &Value) -> Vec<Setting<'_>> {
    let (scaling, parameters) = (&config[SCALING], &config[PARAMETERS]);
    let is_by_layer = is_by_layer(config);
    let mut groups = vec![(SCALING.to_owned(), scaling), (PARAMETERS.to_owned(), parameters)];
    groups.extend(members(parameters).map(|(kind, it)| (format!("{PARAMETERS}.{kind}"), it)));
    let mut all = Vec::new();
    for (name, group) in groups {
        let under = if name == SCALING { &parameters["full_attention"] } else { &Value::Null };
        let kind = [group, under].into_iter().find_map(|it| it.get("rope_type").or(it.get("type")));
        let is_scaled = kind.is_some_and(|kind| kind != "default");
        for (key, value) in members(group).filter(|(_, value)| !value.is_object()) {
            let is_hidden = match name.as_str() {
                PARAMETERS => is_by_layer || has_members(scaling),
                FULL => scaling.get(key).is_some(),
                _ => false,
            };
            let is_read = !is_hidden && (is_scaled || key != "factor");
            all.push(Setting { path: format!("{name}.{key}"), key, value, is_read });
        }
    }
    let inner: Vec<_> = all.iter().filter(|it| it.is_read).map(|it| it.key).collect();
    for (name, key) in OUTER.into_iter().filter(|(name, _)| !config[name].is_null()) {
        let is_hidden = inner.contains(&key) || (name == BASE && !config[NEOX_BASE].is_null());
        all.push(Setting { path: name.into(), key, value: &config[name], is_read: !is_hidden });
    }
    all
}

/// Whether each kind of layer has its own settings, as in Gemma 3.
fn is_by_layer(config: &Value) -> bool {
    !config[LOCAL_BASE].is_null() || members(&config[PARAMETERS]).any(|(_, it)| it.is_object())
}

fn members(object: &Value) -> impl Iterator<Item = (&String, &Value)> {
    object.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null())
}

fn has_members(object: &Value) -> bool {
    members(object).next().is_some()
}
