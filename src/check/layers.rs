//! Whether a config has as many layers as the tensors do.

use std::collections::HashSet;

use indexmap::IndexMap;

use super::mismatch::Mismatch;
use crate::model::table::Rule;
use crate::model::{Architecture, Layers, Part, Stack, first_number};
use crate::text::{counted, quoted};

const CURE: &str = "to drop, repeat or move layers, use --layers, which keeps the config true";

pub(super) fn mismatches(
    part: &Part<'_>,
    before: &Part<'_>,
    architecture: &Architecture,
) -> Vec<Mismatch> {
    let stacks = &architecture.stacks;
    let mut found = Vec::new();
    for layers in part.layers(stacks) {
        let stated = part.numbers(&layers.stack.keys);
        if layers.members.is_empty() && !is_removed(part, before, layers.stack) {
            continue;
        }
        // Two keys can agree with the source by chance, and then only one of them counts layers.
        let is_any_right = layers.stack.facts.is_none()
            && stated.iter().any(|&(_, count)| fault(part, &layers, count).is_none());
        if let Some(&(key, count)) = stated.first().filter(|_| !is_any_right) {
            found.extend(fault(part, &layers, count).map(|fault| {
                let given = part.setting(key).map_or(count.to_string(), ToString::to_string);
                let message = format!("gives {key} as {given}, but the tensors {fault}");
                Mismatch::new(part, &message, &message, CURE)
            }));
            found.extend(short_list(part, &layers, count));
        }
    }
    if found.is_empty() && part.config == before.config {
        found.extend(uncounted(part, before, architecture));
    }
    found
}

/// Whether the source had this stack, and all of it is gone. One that is renamed is not.
fn is_removed(part: &Part<'_>, before: &Part<'_>, stack: &Stack) -> bool {
    let successors = part.checkpoint.successors();
    let old = before.layers(std::slice::from_ref(stack));
    let mut names =
        old[0].members.values().flatten().map(|it| format!("{}{}", part.prefix, it.name));
    !old[0].members.is_empty() && !names.any(|name| successors.contains_key(&*name))
}

fn fault(part: &Part<'_>, layers: &Layers<'_>, count: u64) -> Option<String> {
    let extra = layers.extra(part, count);
    let mut numbers = layers.members.keys().copied().filter(|number| !extra.contains(number));
    let found = numbers.clone().count() as u64;
    let gap = (0..count).find(|&expected| numbers.next() != Some(expected));
    match gap {
        Some(gap) => Some(format!("have {}, and no layer {gap}", counted(found, "layer"))),
        None => (found > count).then(|| format!("have {found} layers")),
    }
}

/// A list that does not have an entry for each layer.
fn short_list(part: &Part<'_>, layers: &Layers<'_>, count: u64) -> Option<Mismatch> {
    let lists =
        layers.stack.facts?.rules.iter().filter(|(_, it)| it.rule == Rule::List && it.is_derived);
    lists.into_iter().find_map(|(key, _)| {
        let path = format!("{}{key}", layers.stack.config);
        let length = part.setting(&path)?.as_array()?.len() as u64;
        let message = format!("has {length} entries in {path}, for {}", counted(count, "layer"));
        let is_wrong =
            (1..count).contains(&length) || (length > count && key.ends_with("layer_types"));
        is_wrong.then(|| Mismatch::new(part, &message, &message, CURE))
    })
}

/// A layer that is gone from a stack whose count the config gives in some way that is not known.
fn uncounted(part: &Part<'_>, before: &Part<'_>, architecture: &Architecture) -> Option<Mismatch> {
    const WORDS: [&str; 4] = ["layer", "block", "stage", "resnets"];
    let successors = part.checkpoint.successors();
    (successors.len() < before.checkpoint.tensors.len() && !part.config.is_null()).then_some(())?;
    let counted_stacks = before.layers(&architecture.stacks);
    let counted_stacks =
        counted_stacks.iter().filter(|it| !part.numbers(&it.stack.keys).is_empty());
    let covered: HashSet<_> =
        counted_stacks.flat_map(|it| it.members.values().flatten()).map(|it| it.name).collect();
    let mut layers = IndexMap::<_, bool>::new();
    for (name, _) in before
        .tensors()
        .into_iter()
        .filter(|(name, _)| !covered.contains(name) && !architecture.ignores(name))
    {
        let Some((module, number)) = first_number(name) else { continue };
        let whole = format!("{}{name}", part.prefix);
        let is_kept =
            successors.contains_key(&*whole) || part.checkpoint.tensors.contains_key(&whole);
        *layers.entry((module, number)).or_default() |= is_kept;
    }
    let is_stack = |module: &str| {
        WORDS.iter().any(|word| module.contains(word)) && layers.contains_key(&(module, 1))
    };
    let ((module, number), _) =
        layers.iter().find(|((module, _), is_kept)| !**is_kept && is_stack(module))?;
    let message = format!(
        "is as it was, but the layer {} is gone",
        quoted(&format!("{}{module}{number}", part.prefix))
    );
    Some(Mismatch::new(part, &message, &message, "change the config to match, with --set-config"))
}
