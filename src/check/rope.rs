//! Changes to the settings of rotary embeddings that would not do what they say. The usual recipe
//! for a longer context does nothing to some configs, and resets the base of others.

use serde_json::Value;

use super::mismatch::Mismatch;
use crate::format::config::value_at;
use crate::model::Part;
use crate::model::rope::{
    BASE, FACTOR, KIND, ORIGINAL, PARTIAL, Rope, SCALING, Setting, is_scaled,
};

/// The settings that the weights were trained with, and that a loader silently has a default for.
const TRAINED: [&str; 4] = [BASE, PARTIAL, "mrope_section", "mrope_interleaved"];
const CONTEXT: &str = "max_position_embeddings";
/// The kinds that compute from the context that was trained, and take `CONTEXT` for it by default.
const NEED_ORIGINAL: [&str; 3] = ["llama3", "longrope", "yarn"];

pub(super) fn mismatch(part: &Part<'_>, before: &Part<'_>) -> Option<Mismatch> {
    if before.config.is_null() {
        return None;
    }
    let [new, old] = [part, before].map(|it| Rope::of(&it.config));
    let was_there = |it: &Setting<'_>| {
        old.settings.iter().any(|was| was.path == it.path && have_one_value(was, it))
    };
    let changed: Vec<_> = new.settings.iter().filter(|it| !was_there(it)).collect();
    let (message, key) = if let Some(it) = ignored(&changed, &new) {
        (format!("sets {}, which transformers would not read", it.path), it.key)
    } else if changed.iter().all(|it| it.key != KIND) && is_nulled_in_vain(part, before, &new) {
        (format!("sets {SCALING} to null, but would stay scaled"), KIND)
    } else if old.is_by_layer() && !new.is_by_layer() {
        ("would no longer give each kind of layer its rotary settings".to_owned(), BASE)
    } else if new.has_default_scaling() && !old.read(KIND).is_empty() {
        (format!("would give no {KIND}, and this class is scaled by default"), KIND)
    } else if let Some(length) = lost_context(&new, &old) {
        let message = format!("would make transformers take {CONTEXT} for the trained context");
        let path = format!("{}{}.{ORIGINAL}", new.prefix, new.scaling_place());
        return Some(Mismatch::new(
            part,
            &message,
            &message,
            format!("set {path} to {length} too"),
        ));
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

fn is_nulled_in_vain(part: &Part<'_>, before: &Part<'_>, new: &Rope<'_>) -> bool {
    let is_nulled = |prefix: &&str| {
        let [now, was] =
            [part, before].map(|it| value_at(&it.config, &format!("{prefix}{SCALING}")));
        was.is_none() && now.is_some_and(Value::is_null)
    };
    ["", new.prefix].iter().any(is_nulled)
        && (new.has_default_scaling() || new.read(KIND).iter().any(|it| is_scaled(it.value)))
}

/// The context that the model was trained with, if a loader would take another length for it.
fn lost_context<'a>(new: &Rope<'_>, old: &Rope<'a>) -> Option<&'a Value> {
    let is_needed =
        new.read(KIND).iter().any(|it| NEED_ORIGINAL.iter().any(|kind| it.value == kind));
    let trained = old.read(ORIGINAL).first().map(|it| it.value).or(old.config.get(CONTEXT))?;
    (is_needed && new.read(ORIGINAL).is_empty() && new.config[CONTEXT] != *trained)
        .then_some(trained)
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
    let place = format!("{}{}", rope.prefix, rope.scaling_place());
    // This kind also decides which values are rotated, so no other can stand in for it.
    let stretching = if rope.read(KIND).iter().any(|it| it.value == "proportional") {
        format!("a longer context takes {place}.{FACTOR}")
    } else {
        format!("a longer context takes {place}.{KIND} and {place}.{FACTOR}")
    };
    let mut paths: Vec<_> = rope.read(key).iter().map(|it| it.path.clone()).collect();
    if paths.is_empty() && key == BASE && rope.scaling_place() == SCALING {
        paths.push(format!("{}{BASE}", rope.prefix));
    }
    if paths.is_empty() && key == KIND && rope.has_default_scaling() {
        paths.push(format!("{place}.{KIND}"));
    }
    if paths.is_empty() {
        return stretching;
    }
    let unscaled = if key == KIND { ", where \"default\" means unscaled" } else { "" };
    format!("in this config, that setting is {}{unscaled}; {stretching}", paths.join(" or "))
}
