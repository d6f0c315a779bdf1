//! Saying how two checkpoints differ.

use std::collections::BTreeMap;

use indexmap::IndexMap;
use serde::Serialize;

use super::companions::Differences;
use super::matching::{self, Match, Matches};
use super::renames;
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
    pub old: Spec,
    pub new: Spec,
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
    #[serde(flatten)]
    pub companions: Differences,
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

impl<'a> Report<'a> {
    pub fn of(
        old: &'a Checkpoint,
        new: &'a Checkpoint,
        filter: &NameFilter,
        tolerance: Option<Tolerance>,
        progress: Progress<'_>,
    ) -> Result<Self> {
        let mut report = Self { companions: Differences::of(old, new)?, ..Self::default() };
        let Matches { all: matches, only_old, only_new } =
            matching::of(old, new, filter, progress)?;
        (report.removed, report.added) = (only_old, only_new);
        let comparable = matches
            .iter()
            .map(|it| (&it.before, &it.after))
            .filter(|(a, b)| values::are_comparable(a, b));
        let mut differences =
            values::all(&comparable.collect::<Vec<_>>(), tolerance, progress)?.into_iter();
        let mut measured = Vec::new();
        for each in &matches {
            let (a, b) = (&each.before, &each.after);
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
            report.add(each, is_changed.then(|| Pair::new(each, values, tolerance)));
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
            && report.metadata.is_empty()
            && report.companions.is_empty();
        Ok(report)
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
    fn new(names: &Match<'a>, values: Option<Difference>, tolerance: Option<Tolerance>) -> Self {
        Self {
            name: names.new,
            old_name: Some(names.old).filter(|&old| old != names.new),
            old: names.before.spec.clone(),
            new: names.after.spec.clone(),
            max_abs_diff: values.map(|found| found.largest),
            relative_l2: values.map(|found| found.norms.relative_l2()),
            cosine: values.map(|found| found.norms.cosine()),
            non_finite: values.map_or(0, |found| found.non_finite),
            outside_tolerance: tolerance.and(values).map(|found| found.far + found.non_finite),
        }
    }
}
