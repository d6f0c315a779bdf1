//! Finding the pairs of tensors to compare.

use std::collections::{HashMap, HashSet};

use indexmap::IndexMap;

use super::renames::{self, Unpaired};
use crate::checkpoint::Checkpoint;
use crate::edit::NameFilter;
use crate::error::Result;
use crate::model::{Model, Pairing, Partner};
use crate::tensor::Tensor;
use crate::tensor::content::Progress;

pub(super) struct Matches<'a> {
    pub all: Vec<Match<'a>>,
    /// The names that only one side has, renamed tensors included.
    pub only_old: Vec<&'a str>,
    pub only_new: Vec<&'a str>,
}

/// A tensor's old and new names.
pub(super) struct Match<'a> {
    pub old: &'a str,
    pub new: &'a str,
    /// The old tensor. It has no such name if it is tied, or is cut from others.
    pub before: Tensor,
    pub after: Tensor,
    /// Whether it is a match only if their bytes turn out to be the same.
    pub is_guess: bool,
}

fn only_in<'a>(one: &'a Checkpoint, other: &Checkpoint) -> Unpaired<'a> {
    let all = one.in_natural_order().into_iter();
    all.filter(|(name, _)| !other.tensors.contains_key(*name)).collect()
}

/// Maps old names to new, if one prefix change accounts for most tensors. `kept` counts the tensors
/// that have the same name on both sides.
fn moved_by_prefix<'a>(
    removed: &Unpaired<'a>,
    added: &Unpaired<'a>,
    kept: usize,
) -> IndexMap<&'a str, &'a str> {
    let half = kept.midpoint(removed.len().min(added.len()));
    renames::by_prefix(removed, added, half.max(1)).into_iter().collect()
}

/// Pairs the names that only one side has. It gives the new name of each old one, and the matches in
/// which a side has the tensor through a tie or in other pieces. Those leave `removed` and `added`,
/// and are given only if `filter` includes them.
fn pair<'a>(
    old: &'a Checkpoint,
    new: &'a Checkpoint,
    removed: &mut Unpaired<'a>,
    added: &mut Unpaired<'a>,
    filter: &NameFilter,
) -> Result<(IndexMap<&'a str, &'a str>, Vec<Match<'a>>)> {
    let (mut moved, mut unnamed) = (IndexMap::new(), Vec::new());
    if removed.is_empty() && added.is_empty() {
        return Ok((moved, unnamed));
    }
    let models = [Model::of(old)?, Model::of(new)?];
    let mut taken = HashSet::new();
    let mut covered = HashSet::new();
    let mut compared = HashSet::new();
    let forward = Pairing::of(&models[0], &models[1])?;
    for (&name, &before) in &*removed {
        let Some(Partner { name: other, tensor: after, whole }) = forward.partner(name)? else {
            continue;
        };
        let own = other
            .and_then(|other| added.get_key_value(&*other))
            .filter(|(it, _)| taken.insert(**it));
        if let Some((&other, _)) = own {
            moved.insert(name, other);
            continue;
        }
        covered.insert(name);
        if filter.includes(name) {
            compared.extend(whole);
            unnamed.push(Match {
                old: name,
                new: name,
                before: before.clone(),
                after,
                is_guess: false,
            });
        }
    }
    let backward = forward.flipped();
    for (&name, &after) in added.iter().filter(|(name, _)| !taken.contains(*name)) {
        let Some(Partner { tensor: before, whole, .. }) = backward.partner(name)? else {
            continue;
        };
        covered.insert(name);
        // What is cut from other pieces is compared as the old side cuts it, unless only the new
        // side's name is selected.
        let is_left = |whole| !filter.only.is_empty() && !compared.contains(&whole);
        if filter.includes(name) && whole.is_none_or(is_left) {
            unnamed.push(Match {
                old: name,
                new: name,
                before,
                after: after.clone(),
                is_guess: false,
            });
        }
    }
    removed.retain(|name, _| !covered.contains(name));
    added.retain(|name, _| !covered.contains(name));
    Ok((moved, unnamed))
}

/// Pairs the tensors as a loader would, then by any change of prefix, then by content, and lists
/// them in that order.
pub(super) fn of<'a>(
    old: &'a Checkpoint,
    new: &'a Checkpoint,
    filter: &NameFilter,
    progress: Progress<'_>,
) -> Result<Matches<'a>> {
    let mut removed = only_in(old, new);
    let mut added = only_in(new, old);
    let both = old.in_natural_order().into_iter().map(|(name, _)| name);
    let mut both: Vec<_> = both.filter(|name| !removed.contains_key(name)).collect();
    // A filter may match either name of a renamed tensor, so pair before filtering.
    let (mut moved, unnamed) = pair(old, new, &mut removed, &mut added, filter)?;
    if moved.is_empty() {
        moved = moved_by_prefix(&removed, &added, both.len());
    }
    let old_names: HashMap<_, _> = moved.iter().map(|(&old, &new)| (new, old)).collect();
    removed.retain(|old, _| filter.includes_any(&[old, moved.get(old).unwrap_or(old)]));
    added.retain(|new, _| filter.includes_any(&[old_names.get(new).unwrap_or(new), new]));
    both.retain(|name| filter.includes(name));
    moved.retain(|old, _| removed.contains_key(old));
    if moved.is_empty() {
        moved = moved_by_prefix(&removed, &added, both.len());
    }
    let only_old = removed.keys().copied().collect();
    let only_new = added.keys().copied().collect();
    let sure = both.into_iter().map(|name| (name, name)).chain(moved.clone());
    let matched = |(from, to): (&'a str, &'a str), is_guess| {
        let [before, after] = [&old.tensors[from], &new.tensors[to]].map(Tensor::clone);
        Match { old: from, new: to, before, after, is_guess }
    };
    let mut matches: Vec<_> = sure.map(|names| matched(names, false)).chain(unnamed).collect();
    removed.retain(|name, _| !moved.contains_key(name));
    let taken: HashSet<_> = moved.into_values().collect();
    added.retain(|name, _| !taken.contains(name));
    let mut guesses = renames::by_content(&removed, &added, progress)?;
    guesses.sort_by_key(|(old, _)| removed.get_index_of(old));
    matches.extend(guesses.into_iter().map(|names| matched(names, true)));
    Ok(Matches { all: matches, only_old, only_new })
}
