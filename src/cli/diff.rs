use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::PathBuf;

use serde::Serialize;

use super::progress::Bar;
use super::variant::Variant;
use super::{Exit, FAILURE, SUCCESS, output};
use crate::checkpoint::Checkpoint;
use crate::error::{Printable, Result, counted, quoted};
use crate::format::dtype::Spec;
use crate::render::compare;
use crate::tensor::Tensor;

/// Compare two checkpoints; exit 0 if they are the same, 1 if not, and 2 on trouble
#[derive(clap::Args)]
pub(super) struct Arguments {
    #[arg(value_name = "A")]
    old: PathBuf,
    #[arg(value_name = "B")]
    new: PathBuf,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    variant: Variant,
}

/// A tensor that both have, and that is not the same in both.
#[derive(Clone, Serialize)]
struct Pair<'a> {
    name: &'a str,
    old: &'a Spec,
    new: &'a Spec,
    /// `None` where the values cannot be compared.
    max_abs_diff: Option<f64>,
    non_finite: u64,
}

#[derive(Serialize)]
struct Values<'a> {
    old: Option<&'a str>,
    new: Option<&'a str>,
}

#[derive(Default, Serialize)]
struct Report<'a> {
    same: bool,
    added: Vec<&'a str>,
    removed: Vec<&'a str>,
    /// A tensor that is both reshaped and retyped is in both.
    reshaped: Vec<Pair<'a>>,
    retyped: Vec<Pair<'a>>,
    changed: Vec<Pair<'a>>,
    unchanged: usize,
    metadata: BTreeMap<&'a str, Values<'a>>,
}

impl Arguments {
    pub fn run(self) -> Result<Exit> {
        let (old, new) = (self.variant.open(&[self.old])?, self.variant.open(&[self.new])?);
        let report = Report::of(&old, &new)?;
        let printed = if self.json {
            output::print_json(&report)
        } else {
            output::print(|out| report.write(out, &old, &new))
        };
        output::despite_closed_pipe(printed)?;
        Ok(if report.same { SUCCESS } else { FAILURE })
    }
}

impl<'a> Report<'a> {
    fn of(old: &'a Checkpoint, new: &'a Checkpoint) -> Result<Self> {
        let only_in = |one: &'a Checkpoint, other: &Checkpoint| {
            let names = output::in_natural_order(one).into_iter().map(|(name, _)| name);
            names.filter(|&name| !other.tensors.contains_key(name)).collect()
        };
        let mut report =
            Self { added: only_in(new, old), removed: only_in(old, new), ..Self::default() };
        let both = output::in_natural_order(old)
            .into_iter()
            .filter_map(|(name, a)| Some((name, a, new.tensors.get(name)?)));
        let both: Vec<(_, &Tensor, _)> = both.collect();
        let comparable =
            both.iter().map(|&(_, a, b)| (a, b)).filter(|(a, b)| compare::are_comparable(a, b));
        let mut bar = Bar::new("comparing");
        let differences = compare::all(&comparable.collect::<Vec<_>>(), &mut |done, total| {
            bar.update(done, total)
        })?;
        let mut differences = differences.into_iter();
        for &(name, a, b) in &both {
            let difference = compare::are_comparable(a, b).then(|| differences.next()).flatten();
            let pair = Pair {
                name,
                old: &a.spec,
                new: &b.spec,
                max_abs_diff: difference.filter(|_| a.dtype().has_values()).map(|d| d.largest),
                non_finite: difference.map_or(0, |difference| difference.non_finite),
            };
            report.reshaped.extend((a.shape() != b.shape()).then(|| pair.clone()));
            report.retyped.extend((a.dtype() != b.dtype()).then(|| pair.clone()));
            if a.spec == b.spec && difference.is_some_and(|difference| difference.exists) {
                report.changed.push(pair);
            } else if a.spec == b.spec {
                report.unchanged += 1;
            }
        }
        for (key, _) in old.metadata().chain(new.metadata()) {
            let value = |checkpoint: &'a Checkpoint| checkpoint.metadata.as_ref()?.get(key);
            if value(old) != value(new) {
                report.metadata.insert(key, Values { old: value(old), new: value(new) });
            }
        }
        report.same = report.unchanged == old.tensors.len().max(new.tensors.len())
            && report.metadata.is_empty();
        Ok(report)
    }

    fn write(&self, out: &mut dyn Write, old: &Checkpoint, new: &Checkpoint) -> io::Result<()> {
        for (label, names, checkpoint) in
            [("added", &self.added, new), ("removed", &self.removed, old)]
        {
            for &name in names {
                writeln!(out, "{label:9}{}: {}", Printable(name), checkpoint.tensors[name].spec)?;
            }
        }
        for (label, pairs) in
            [("reshaped", &self.reshaped), ("retyped", &self.retyped), ("changed", &self.changed)]
        {
            for Pair { name, old, new, max_abs_diff, non_finite } in pairs {
                let mut facts =
                    vec![if old == new { old.to_string() } else { format!("{old} -> {new}") }];
                facts.extend(max_abs_diff.map(|largest| match largest {
                    0.0 => "largest difference 0".to_owned(),
                    _ => format!("largest difference {largest:.3e}"),
                }));
                facts.extend((*non_finite > 0).then(|| {
                    format!("NaN or infinity in {}", counted(non_finite, "other change"))
                }));
                writeln!(out, "{label:9}{}: {}", Printable(name), facts.join(", "))?;
            }
        }
        for (key, Values { old, new }) in &self.metadata {
            let [old, new] = [old, new].map(|value| value.map_or("nothing".to_owned(), quoted));
            writeln!(out, "metadata {}: {old} -> {new}", Printable(key))?;
        }
        Ok(())
    }
}
