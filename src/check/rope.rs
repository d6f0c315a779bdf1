//! Changes to the settings of rotary embeddings that would not do what they say. The usual recipe
//! for a longer context does nothing to some configs, and resets the base of others.

use serde_json::Value;

use super::mismatch::Mismatch;
use crate::format::config::value_at;
use crate::model::Part;
use crate::model::rope::{
    BASE, FACTOR, KIND, ORIGINAL, PARTIAL, Rope, SCALING, Setting, config_starts, is_scaled,
    name_inner_types,
};

/// The settings that the weights were trained with, and that a loader silently has a default for.
const TRAINED: [&str; 4] = [BASE, PARTIAL, "mrope_section", "mrope_interleaved"];
const CONTEXT: &str = "max_position_embeddings";
/// The kinds that compute from the context that was trained, and take `CONTEXT` for it by default.
const NEED_ORIGINAL: [&str; 3] = ["llama3", "longrope", "yarn"];
const SPELL_OUT: &str = "this config leaves its rotary settings to its class: set rope_parameters \
                         to what AutoConfig shows for it, with your change";

pub(super) fn mismatch(part: &Part<'_>, before: &Part<'_>) -> Option<Mismatch> {
    if before.config.is_null() {
        return None;
    }
    let [new, old] = [part, before].map(|it| {
        let mut config = Value::clone(&it.config);
        name_inner_types(&mut config);
        config
    });
    config_starts(&new).iter().find_map(|start| mismatch_at(part, [&new, &old], start))
}

/// Of the config whose keys begin with `start`.
fn mismatch_at(part: &Part<'_>, configs: [&Value; 2], start: &str) -> Option<Mismatch> {
    let [new, old] = configs.map(|it| Rope::of(it, start));
    let was_there = |it: &Setting<'_>| {
        old.settings.iter().any(|was| was.path == it.path && have_one_value(was, it))
    };
    let changed: Vec<_> = new.settings.iter().filter(|it| !was_there(it)).collect();
    let is_nulled = [start, &new.prefix].iter().any(|prefix| {
        let path = format!("{prefix}{SCALING}");
        let [is, was] = configs.map(|it| value_at(it, &path));
        was.is_none() && is.is_some_and(Value::is_null)
    });
    let (message, key) = if let Some(it) = ignored(&changed, &new) {
        (format!("sets {}, which transformers would not read", it.path), it.key)
    } else if is_nulled && new.is_by_layer() && !new.takes_scaling() {
        (format!("sets {SCALING} to null, but has its rotary settings by kind of layer"), FACTOR)
    } else if is_nulled && stays_scaled(&changed, &new) {
        (format!("sets {SCALING} to null, but would stay scaled"), KIND)
    } else if old.is_by_layer() && !new.is_by_layer() {
        ("would no longer give each kind of layer its rotary settings".to_owned(), BASE)
    } else if new.is_by_layer() && old.is_flat() {
        ("would give a kind of layer its own rotary settings, which all share".to_owned(), BASE)
    } else if new.has_default_scaling() && !old.read(KIND).is_empty() {
        (format!("would give no {KIND}, and this class is scaled by default"), KIND)
    } else if drops_class_settings(&new, &old) {
        ("would replace its class's rotary settings with only some".to_owned(), KIND)
    } else if let Some(length) = lost_context(&new, &old) {
        let message = "would make transformers take another length for the trained context";
        let cure = format!("set {} to {length} too", new.original_path());
        return Some(Mismatch::new(part, message, message, cure));
    } else {
        let it = lost(&changed, &new, &old)?;
        (format!("would no longer give transformers its {} of {}", it.key, it.value), it.key)
    };
    Some(Mismatch::new(part, &message, &message, cure(&old, key)))
}

fn have_one_value(one: &Setting<'_>, other: &Setting<'_>) -> bool {
    let number = one.value.as_f64();
    one.value == other.value || (number.is_some() && number == other.value.as_f64())
}

/// A setting that was changed to no effect. A factor comes last, as its type may be the cause.
fn ignored<'s, 'a>(changed: &[&'s Setting<'a>], new: &Rope<'_>) -> Option<&'s Setting<'a>> {
    let has_effect = |it: &Setting<'_>| {
        let taken = new.read(it.key);
        it.is_read || (!taken.is_empty() && taken.iter().all(|other| have_one_value(other, it)))
    };
    changed.iter().copied().filter(|it| !has_effect(it)).min_by_key(|it| it.key == FACTOR)
}

fn stays_scaled(changed: &[&Setting<'_>], new: &Rope<'_>) -> bool {
    changed.iter().all(|it| it.key != KIND)
        && (new.has_default_scaling() || new.read(KIND).iter().any(|it| is_scaled(it.value)))
}

/// Whether an object now hides the settings that the class had, and does not say what they did.
fn drops_class_settings(new: &Rope<'_>, old: &Rope<'_>) -> bool {
    let has = |path: &str| {
        new.settings.iter().any(|it| it.is_read && (it.key == path || it.path.ends_with(path)))
    };
    (old.has_default_scaling() && !new.has_default_scaling() && !has(KIND))
        || (new.class_settings().is_empty() && !old.class_settings().iter().all(|it| has(it)))
}

/// The context that the model was trained with, if a loader would take another length for it.
fn lost_context(new: &Rope<'_>, old: &Rope<'_>) -> Option<String> {
    let is_needed =
        new.read(KIND).iter().any(|it| NEED_ORIGINAL.iter().any(|kind| it.value == kind));
    let trained = old.read(ORIGINAL).first().map_or(&old.config[CONTEXT], |it| it.value);
    let is_lost = is_needed && new.read(ORIGINAL).is_empty() && new.config[CONTEXT] != *trained;
    is_lost.then(|| if trained.is_null() { "that context".into() } else { trained.to_string() })
}

/// A setting that was read, was not given a new value, and is read no more.
fn lost<'s, 'a>(
    changed: &[&Setting<'_>],
    new: &Rope<'_>,
    old: &'s Rope<'a>,
) -> Option<&'s Setting<'a>> {
    let unchanged = TRAINED.into_iter().filter(|key| changed.iter().all(|it| it.key != *key));
    let mut were_read = unchanged.flat_map(|key| old.read(key));
    were_read.find(|was| !new.read(was.key).iter().any(|it| have_one_value(it, was)))
}

/// Names the keys that a loader of this config does read.
fn cure(rope: &Rope<'_>, key: &str) -> String {
    match rope.holders() {
        Some(holders) if holders.is_empty() => {
            return "it reads none at the top of this config, so only other code could use it"
                .into();
        }
        Some(holders) => return format!("set it within {}", holders.join(" or ")),
        None if !rope.class_settings().is_empty() => return SPELL_OUT.into(),
        None => {}
    }
    let place = rope.scaling_place();
    // This kind also decides which values are rotated, so no other can stand in for it.
    let is_proportional = rope.read(KIND).iter().any(|it| it.value == "proportional");
    let stretching = if is_proportional {
        format!("a longer context takes {place}.{FACTOR}")
    } else {
        format!("a longer context takes {place}.{KIND} and {place}.{FACTOR}")
    };
    let mut paths: Vec<_> = rope.read(key).iter().map(|it| it.path.clone()).collect();
    if paths.is_empty() && key == BASE && place.ends_with(SCALING) {
        paths.push(format!("{}{BASE}", rope.prefix));
    }
    if paths.is_empty() && key == KIND && rope.has_default_scaling() {
        paths.push(format!("{place}.{KIND}"));
    }
    if paths.is_empty() || (key == KIND && is_proportional) {
        return stretching;
    }
    let unscaled = if key == KIND { ", where \"default\" means unscaled" } else { "" };
    format!("in this config, that setting is {}{unscaled}; {stretching}", paths.join(" or "))
}
