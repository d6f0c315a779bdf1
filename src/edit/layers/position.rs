//! Refusing to move a layer whose behaviour depends on where it is.

use std::ops::Range;

use super::Moves;
use crate::error::{Error, Result};
use crate::model::Ties;
use crate::tensor::Tensor;
use crate::text::quoted;

pub(super) fn check(moves: &Moves<'_>, ties: &Ties<'_>) -> Result<()> {
    let Moves { part, layers, count, .. } = moves;
    let mut names =
        layers.members.values().flatten().map(|it| format!("{}{}", part.prefix, it.name));
    if let Some(name) = names.find(|name| ties.get(name).is_some_and(|tie| !tie.aliases.is_empty()))
    {
        return Err(Error::invalid(format!(
            "{} is tied to another name, so its layer cannot move",
            quoted(&name)
        ))
        .with_hint("load the model, and save it with a copy under each name"));
    }
    let Some(facts) = layers.stack.facts else { return check_alike(moves) };
    let class = part.architecture.class.as_deref().unwrap_or_default();
    let refusal =
        |what: &str, cure: &str| Err(Error::invalid(format!("in {class}, {what}")).with_hint(cure));
    let last = moves.kept.len() as u64 - 1;
    if facts.depends_on_count && last + 1 != *count {
        return refusal(
            "what the model computes depends on how many layers it has",
            "no config can keep that as it is",
        );
    }
    if facts.depends_on_number && !moves.is_truncation() {
        return refusal(
            "what a layer computes depends on its number",
            "keep only layers from the start, as in 0-7",
        );
    }
    if facts.first_differs && moves.pairs().any(|(old, new)| (old == 0) != (new == 0)) {
        return refusal(
            "the first layer differs from the others",
            "keep layer 0 first, and only there",
        );
    }
    if facts.last_differs && moves.pairs().any(|(old, new)| (old == count - 1) != (new == last)) {
        return refusal("the last layer differs from the others", "keep it last, and only there");
    }
    facts.period.map_or(Ok(()), |period| check_period(moves, period, class))
}

/// Fails unless each layer keeps its place in a pattern of this length, which `cause` sets.
pub(super) fn check_period(moves: &Moves<'_>, period: u64, cause: &str) -> Result<()> {
    let Some((old, new)) =
        moves.pairs().find(|(old, new)| period > 1 && old % period != new % period)
    else {
        return Ok(());
    };
    Err(Error::invalid(format!(
        "{cause} gives the layers a pattern of {period}, in which layer {old} cannot become layer {new}"
    ))
    .with_hint(format!("drop or repeat whole runs of {period} layers")))
}

/// With an unknown architecture, a layer can take only the place of one with the same tensors.
fn check_alike(moves: &Moves<'_>) -> Result<()> {
    let Moves { part, layers, count, .. } = moves;
    let specs = |number: u64| {
        let members = layers.members.get(&number.min(count - 1)).into_iter().flatten();
        let spec = |name: &str| {
            part.checkpoint.tensors.get(&format!("{}{name}", part.prefix)).map(Tensor::shape)
        };
        let mut all: Vec<_> = members.map(|it| (&it.rest, spec(it.name))).collect();
        all.sort_unstable();
        all
    };
    let is_run = |numbers: Range<u64>| {
        let first = specs(numbers.start);
        numbers.skip(1).all(|number| specs(number) == first)
    };
    // A loader may tell layers apart by their distance from either end. If only a few at one end
    // differ, it counts from there.
    let only_first_differ = part.config.is_null() || is_run(count / 3..*count);
    let only_last_differs = !only_first_differ && *count > 4 && is_run(0..count - 1);
    let place_from_end = |new: u64| count.saturating_sub(moves.kept.len() as u64 - new);
    let from_start = moves.pairs().filter(|_| !only_last_differs).map(|(old, new)| (old, new, ""));
    let from_end = moves.pairs().filter(|_| !only_first_differ);
    let from_end = from_end.map(|(old, new)| (old, place_from_end(new), ", counted from the end"));
    let mut places = from_start.chain(from_end);
    let Some((old, new, how)) = places.find(|&(old, new, _)| specs(old) != specs(new)) else {
        return Ok(());
    };
    Err(Error::invalid(format!(
        "the architecture is unknown, and layer {old} has other tensors than layer {new}, whose place it would take{how}"
    ))
    .with_hint("give the model's folder if its config names a known one; otherwise use --drop, --rename and --set-config"))
}
