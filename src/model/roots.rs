//! Finding the prefix under which each of two checkpoints has the model that they share.

use std::cmp::Reverse;

use indexmap::IndexMap;

use super::name_parts::number_of;
use super::side::Side;
use crate::error::{Error, Result};
use crate::text::quoted;

/// The parts of a prefix that only wrap a model. Of two roots, one has to be made of these, or an
/// encoder would be paired with a decoder.
const WRAPPERS: [&str; 8] = [
    "_orig_mod",
    "base_model",
    "model",
    "model_state_dict",
    "module",
    "state_dict",
    "transformer",
    "_forward_module",
];
/// Words for the modules that have layers like a model's own, and are something else.
const OTHER_MODULES: [&str; 7] = ["audio", "coder", "draft", "mtp", "tower", "vision", "visual"];
const MOST_PARTS: usize = 6;
const MOST_ROOTS: usize = 24;

fn is_wrapper(root: &str) -> bool {
    root.split_terminator('.').all(|part| WRAPPERS.contains(&part))
}

/// The ways to read a side: under each of the prefixes that the most of its names have.
fn readings<'a>(side: &Side<'a>) -> Vec<Side<'a>> {
    let mut counts = IndexMap::<_, usize>::new();
    for name in side.model.checkpoint.names() {
        let mut end = 0;
        for part in name.split_inclusive('.').take(MOST_PARTS) {
            if part.strip_suffix('.').is_none_or(|part| number_of(part).is_some()) {
                break;
            }
            end += part.len();
            *counts.entry(&name[..end]).or_default() += 1;
        }
    }

    counts.sort_by_cached_key(|root, &count| (Reverse(count), root.len()));
    let roots = [""].into_iter().chain(counts.into_keys().take(MOST_ROOTS));
    let mut all = Vec::new();
    for root in roots {
        let is_stored_form = all.push_mut(side.read_as(root, true)).index().is_stored_form;
        // Not every rename leaves a name alone that is already as a loader wants it.
        all.extend(is_stored_form.then(|| side.read_as(root, false)));
    }
    all
}

/// The pairs of names that have one key, or are the first pieces of one whole.
fn shared<'s>(ours: &'s Side<'_>, theirs: &'s Side<'_>) -> Vec<(&'s str, &'s str)> {
    let [ours, theirs] = [ours.index(), theirs.index()];
    let by_key =
        ours.names.iter().filter_map(|(key, it)| Some((&*it[0], &*theirs.names.get(key)?[0])));
    let wholes = ours.pieces.iter().filter(|(whole, _)| {
        !(ours.names.contains_key(*whole) && theirs.names.contains_key(*whole))
    });
    let by_whole =
        wholes.filter_map(|(whole, it)| Some((&*it[0].1, &*theirs.pieces.get(whole)?[0].1)));
    by_key.chain(by_whole).collect()
}

/// How many tensors a loaded model would have.
fn size(side: &Side<'_>) -> usize {
    let index = side.index();
    let pieces: usize = index.pieces.values().map(|pieces| pieces.len() - 1).sum();
    index.names.len().saturating_sub(pieces)
}

/// How many pairs are too few under a root that may mean something. They have to be most of the
/// other side, which has `other_size` tensors. Or they are all that the module has, as in a
/// checkpoint of only the tensors that were trained.
fn too_few(side: &Side<'_>, other_size: usize) -> usize {
    let wrappers = side.root.split_inclusive('.').take_while(|part| is_wrapper(part)).count();
    let module: String = side.root.split_inclusive('.').take(wrappers + 1).collect();
    let mut in_module = side.model.checkpoint.names().filter(|name| name.starts_with(&module));
    let is_all = in_module.all(|name| name.starts_with(side.root));
    if is_all && !OTHER_MODULES.iter().any(|word| side.root.contains(word)) {
        (size(side).max(2) - 1).min(other_size / 2)
    } else {
        other_size / 2
    }
}

/// The two sides, each under the root that pairs the most tensors. Fails if another root gives a
/// second candidate for any of them.
pub(super) fn choose<'a>(ours: Side<'a>, theirs: Side<'a>) -> Result<[Side<'a>; 2]> {
    let has_all_of = |one: &Side<'_>, other: &Side<'_>| {
        other.model.checkpoint.names().all(|name| one.ties.resolve(name).is_some())
    };
    if has_all_of(&ours, &theirs) || has_all_of(&theirs, &ours) {
        return Ok([ours, theirs]);
    }

    let [mut our_readings, mut their_readings] = [&ours, &theirs].map(readings);
    let sizes = [&ours, &theirs].map(size);
    let mut candidates = Vec::new();
    for (our_place, one) in our_readings.iter().enumerate() {
        for (their_place, other) in their_readings.iter().enumerate() {
            let needed = match (is_wrapper(one.root), is_wrapper(other.root)) {
                (true, true) => 0,
                (true, false) => too_few(other, sizes[0]),
                (false, true) => too_few(one, sizes[1]),
                (false, false) => continue,
            };
            let pairs = shared(one, other);
            let rank = (
                Reverse(pairs.len()),
                one.root.len() + other.root.len(),
                one.renames != other.renames,
            );
            candidates.extend((pairs.len() > needed).then_some((
                rank,
                [our_place, their_place],
                pairs,
            )));
        }
    }
    candidates.sort_by_key(|(rank, ..)| *rank);
    let Some(((_, root_length, _), places, best)) = candidates.first() else {
        return Ok([ours, theirs]);
    };
    let roots = |[one, other]: [usize; 2]| (our_readings[one].root, their_readings[other].root);
    let rivals = candidates.iter().filter(|(_, at, _)| roots(*at) != roots(*places));
    for (_, _, rival) in rivals.filter(|_| *root_length > 0) {
        check_agree(best, rival, &theirs)?;
        let flipped = |pairs: &[(_, _)]| pairs.iter().map(|&(a, b)| (b, a)).collect::<Vec<_>>();
        check_agree(&flipped(best), &flipped(rival), &ours)?;
    }
    let [our_place, their_place] = *places;
    Ok([our_readings.swap_remove(our_place), their_readings.swap_remove(their_place)])
}

/// Fails if two lists of pairs give one name different tensors of `side`.
fn check_agree(best: &[(&str, &str)], rival: &[(&str, &str)], side: &Side<'_>) -> Result<()> {
    let best: IndexMap<_, _> = best.iter().copied().collect();
    let tensor = |name| side.ties.resolve(name).map(|(_, tensor)| tensor);
    let conflicts = rival.iter().filter_map(|&(name, second)| {
        let first = *best.get(name)?;
        (!tensor(first)?.is_same_as(tensor(second)?)).then_some([name, first, second])
    });
    conflicts.min().map_or(Ok(()), |[name, first, second]| Err(ambiguous(name, first, second)))
}

pub(super) fn ambiguous(name: &str, first: &str, second: &str) -> Error {
    let [name, first, second] = [name, first, second].map(quoted);
    Error::invalid(format!("both {first} and {second} could be {name}"))
        .with_hint("leave out the one that you do not mean, with --drop or --select")
}
