//! Pairing the tensors of two checkpoints, and saying how each pair differs.

use std::collections::{BTreeMap, HashMap, HashSet};

use indexmap::IndexMap;
use serde::Serialize;

use super::renames::{self, Unpaired};
use super::summary::{Measured, Summary};
use super::values::{self, Difference, Tolerance};
use crate::checkpoint::Checkpoint;
use crate::edit::NameFilter;
use crate::error::Result;
use crate::format::dtype::Spec;
use crate::tensor::content::Progress;

/// A tensor that is in both checkpoints, and differs between them.
#[derive(Clone, Serialize)]
pub(crate) struct Pair<'a> {
    pub name: &'a str,
    /// The name in the old checkpoint, if the tensor was renamed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub old_name: Option<&'a str>,
    pub old: &'a Spec,
    pub new: &'a Spec,
    /// The largest absolute difference. This and the next two fields are `None` if the values
    /// cannot be compared.
    pub max_abs_diff: Option<f64>,
    pub relative_l2: Option<f64>,
    pub cosine: Option<f64>,
    pub non_finite: u64,
    /// How many elements are outside the tolerance, if one was given.
    pub outside_tolerance: Option<u64>,
}

#[derive(Serialize)]
pub(crate) struct Values<'a> {
    pub old: Option<&'a str>,
    pub new: Option<&'a str>,
}

/// A change of prefix that several tensors share.
#[derive(Serialize)]
pub(crate) struct Prefix<'a> {
    pub old: &'a str,
    pub new: &'a str,
    pub tensors: usize,
}

#[derive(Default, Serialize)]
pub(crate) struct Report<'a> {
    pub same: bool,
    /// The names that only one side has, renamed tensors included.
    pub added: Vec<&'a str>,
    pub removed: Vec<&'a str>,
    /// The pairs whose shape changed. A pair whose dtype also changed is in `retyped` too.
    pub reshaped: Vec<Pair<'a>>,
    pub retyped: Vec<Pair<'a>>,
    pub changed: Vec<Pair<'a>>,
    pub unchanged: usize,
    pub metadata: BTreeMap<&'a str, Values<'a>>,
    /// The tensors that were renamed but not changed, from old name to new.
    pub renamed: IndexMap<&'a str, &'a str>,
    pub renamed_and_changed: Vec<Pair<'a>>,
    pub prefixes: Vec<Prefix<'a>>,
    pub summary: Summary<'a>,
    /// How many pairs `--top` has left out.
    pub omitted: usize,
    pub warnings: Vec<String>,
    /// Every renamed tensor, changed or not, from old name to new.
    #[serde(skip)]
    pub new_names: IndexMap<&'a str, &'a str>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub(crate) enum Order {
    Name,
    #[value(alias = "relative_l2")]
    RelativeL2,
    #[value(alias = "max_abs_diff")]
    MaxAbsDiff,
    Cosine,
}

/// A tensor's old and new names.
struct Match<'a> {
    old: &'a str,
    new: &'a str,
    /// Whether it is a match only if their bytes turn out to be the same.
    is_guess: bool,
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

impl<'a> Report<'a> {
    pub fn of(
        old: &'a Checkpoint,
        new: &'a Checkpoint,
        filter: &NameFilter,
        tolerance: Option<Tolerance>,
        progress: Progress<'_>,
    ) -> Result<Self> {
        let mut report = Self::default();
        let matches = report.match_names(old, new, filter, progress)?;
        let tensors = |each: &Match<'_>| (&old.tensors[each.old], &new.tensors[each.new]);
        let comparable = matches.iter().map(tensors).filter(|(a, b)| values::are_comparable(a, b));
        let mut differences =
            values::all(&comparable.collect::<Vec<_>>(), tolerance, progress)?.into_iter();
        let mut measured = Vec::new();
        for each in &matches {
            let (a, b) = tensors(each);
            let difference = values::are_comparable(a, b).then(|| differences.next()).flatten();
            if each.is_guess && difference.is_some_and(|difference| difference.exists) {
                continue;
            }
            let is_changed = a.spec != b.spec
                || difference.is_some_and(|found| match tolerance {
                    Some(_) => found.far + found.non_finite > 0,
                    None => found.exists,
                });
            let values = difference.filter(|_| a.dtype().has_values());
            measured.push(Measured { name: each.new, is_changed, values });
            report.add(
                each,
                is_changed.then(|| Pair::new(each, [&a.spec, &b.spec], values, tolerance)),
            );
        }
        report.summary = Summary::of(&measured);
        report.fold_prefixes();
        for (key, _) in old.metadata().chain(new.metadata()) {
            let value = |checkpoint: &'a Checkpoint| checkpoint.metadata.as_ref()?.get(key);
            if value(old) != value(new) {
                report.metadata.insert(key, Values { old: value(old), new: value(new) });
            }
        }
        report.same = report.unchanged == matches.len()
            && report.added.is_empty()
            && report.removed.is_empty()
            && report.metadata.is_empty();
        Ok(report)
    }

    /// Pairs the tensors by name, then by prefix change, then by content, and lists them in that
    /// order.
    fn match_names(
        &mut self,
        old: &'a Checkpoint,
        new: &'a Checkpoint,
        filter: &NameFilter,
        progress: Progress<'_>,
    ) -> Result<Vec<Match<'a>>> {
        let mut removed = only_in(old, new);
        let mut added = only_in(new, old);
        let both = old.in_natural_order().into_iter().map(|(name, _)| name);
        let mut both: Vec<_> = both.filter(|name| !removed.contains_key(name)).collect();
        // A filter may match either name of a renamed tensor, so pair by prefix before filtering.
        let mut moved = moved_by_prefix(&removed, &added, both.len());
        let old_names: HashMap<_, _> = moved.iter().map(|(&old, &new)| (new, old)).collect();
        removed.retain(|old, _| filter.includes_any(&[old, moved.get(old).unwrap_or(old)]));
        added.retain(|new, _| filter.includes_any(&[old_names.get(new).unwrap_or(new), new]));
        both.retain(|name| filter.includes(name));
        moved.retain(|old, _| removed.contains_key(old));
        if moved.is_empty() {
            moved = moved_by_prefix(&removed, &added, both.len());
        }
        (self.removed, self.added) =
            (removed.keys().copied().collect(), added.keys().copied().collect());
        let sure = both.into_iter().map(|name| (name, name)).chain(moved.clone());
        let mut matches: Vec<_> =
            sure.map(|(old, new)| Match { old, new, is_guess: false }).collect();
        removed.retain(|name, _| !moved.contains_key(name));
        let taken: HashSet<_> = moved.into_values().collect();
        added.retain(|name, _| !taken.contains(name));
        let mut guesses = renames::by_content(&removed, &added, progress)?;
        guesses.sort_by_key(|(old, _)| removed.get_index_of(old));
        matches.extend(guesses.into_iter().map(|(old, new)| Match { old, new, is_guess: true }));
        Ok(matches)
    }

    /// Records one match. `pair` is `None` if the two tensors are equal.
    fn add(&mut self, names: &Match<'a>, pair: Option<Pair<'a>>) {
        let is_renamed = names.old != names.new;
        self.new_names.extend(is_renamed.then_some((names.old, names.new)));
        match pair {
            None if is_renamed => self.renamed.extend([(names.old, names.new)]),
            None => self.unchanged += 1,
            Some(pair) if is_renamed => self.renamed_and_changed.push(pair),
            Some(pair) if pair.old == pair.new => self.changed.push(pair),
            Some(pair) => {
                self.reshaped.extend((pair.old.shape != pair.new.shape).then(|| pair.clone()));
                self.retyped.extend((pair.old.dtype != pair.new.dtype).then_some(pair));
            }
        }
    }

    fn fold_prefixes(&mut self) {
        let mut counts = IndexMap::<_, usize>::new();
        for (old, new) in &self.new_names {
            *counts.entry(renames::prefixes(old, new)).or_default() += 1;
        }
        let common = counts.into_iter().filter(|&(_, tensors)| tensors > 1);
        self.prefixes = common.map(|((old, new), tensors)| Prefix { old, new, tensors }).collect();
    }

    pub fn rank(&mut self, order: Option<Order>, top: Option<usize>) {
        let Self { reshaped, retyped, changed, renamed_and_changed, omitted, .. } = self;
        for pairs in [reshaped, retyped, changed, renamed_and_changed] {
            let badness = |pair: &Pair<'_>| {
                let measure = match order.unwrap_or(Order::Name) {
                    Order::Name => return (false, 0.0),
                    Order::RelativeL2 => pair.relative_l2,
                    Order::MaxAbsDiff => pair.max_abs_diff,
                    // An all-zero tensor has a NaN cosine, which `min` ranks as the worst.
                    Order::Cosine => pair.cosine.map(|cosine| (1.0 - cosine).min(2.0)),
                };
                (pair.non_finite > 0, measure.unwrap_or(-1.0))
            };
            pairs.sort_by(|left, right| {
                let left = badness(left);
                let right = badness(right);
                right.0.cmp(&left.0).then(right.1.total_cmp(&left.1))
            });
            let kept = top.map_or(pairs.len(), |top| top.min(pairs.len()));
            *omitted += pairs.drain(kept..).count();
        }
    }
}

impl<'a> Pair<'a> {
    fn new(
        names: &Match<'a>,
        [old, new]: [&'a Spec; 2],
        values: Option<Difference>,
        tolerance: Option<Tolerance>,
    ) -> Self {
        Self {
            name: names.new,
            old_name: Some(names.old).filter(|&old| old != names.new),
            old,
            new,
            max_abs_diff: values.map(|found| found.largest),
            relative_l2: values.map(|found| found.norms.relative_l2()),
            cosine: values.map(|found| found.norms.cosine()),
            non_finite: values.map_or(0, |found| found.non_finite),
            outside_tolerance: tolerance.and(values).map(|found| found.far + found.non_finite),
        }
    }
}
