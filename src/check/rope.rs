//! Changes to the settings of rotary embeddings that would not do what they say. The usual recipe
//! for a longer context does nothing to some configs, and resets the base of others.

use super::mismatch::Mismatch;
use crate::model::Part;
use crate::model::rope::{BASE, FACTOR, KIND, PARTIAL, Rope, SCALING, Setting, is_scaled};

/// The settings that the weights were trained with, and that a loader silently has a default for.
const TRAINED: [&str; 4] = [BASE, PARTIAL, "mrope_section", "mrope_interleaved"];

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
    } else if changed.is_empty() && is_nulled_in_vain(&new, &old) {
        (format!("sets {SCALING} to null, but would stay scaled"), KIND)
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

fn is_nulled_in_vain(new: &Rope<'_>, old: &Rope<'_>) -> bool {
    old.config.get(SCALING).is_none()
        && new.config.get(SCALING).is_some()
        && new.read(KIND).iter().any(|it| is_scaled(it.value))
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
    let stretching = format!("a longer context takes {place}.{KIND} and {place}.{FACTOR}");
    let mut paths: Vec<_> = rope.read(key).iter().map(|it| it.path.clone()).collect();
    if paths.is_empty() && key == BASE && rope.scaling_place() == SCALING {
        paths.push(format!("{}{BASE}", rope.prefix));
    }
    if paths.is_empty() {
        return stretching;
    }
    format!("in this config, that setting is {}; {stretching}", paths.join(" or "))
}
