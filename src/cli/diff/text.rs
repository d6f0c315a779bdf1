//! The text report of `safetfs diff`.

use std::collections::HashSet;
use std::io::{self, Write};

use serde_json::Value;

use crate::checkpoint::Checkpoint;
use crate::cli::output;
use crate::compare::companions::{Differences, Setting};
use crate::compare::renames;
use crate::compare::report::{Pair, Prefix, Report, Values};
use crate::compare::summary::Group;
use crate::text::{Printable, counted, quoted, shortened, some_of};

/// The summary is printed only if more tensors than this have changed.
const FEW: usize = 10;
/// The most rows in a summary table. Two tables then fit in 24 lines with the rest of the summary.
const ROWS: usize = 7;
/// About how many characters of a long setting are shown.
const SHOWN: usize = 40;

pub(super) fn write(
    out: &mut dyn Write,
    report: &Report<'_>,
    sides: [&Checkpoint; 2],
    is_only_summary: bool,
) -> io::Result<()> {
    if is_only_summary {
        return write_summary(out, report);
    }
    write_names(out, report, sides)?;
    let Report { reshaped, retyped, changed, renamed_and_changed, .. } = report;
    for (label, pairs) in [
        ("reshaped", reshaped),
        ("retyped", retyped),
        ("changed", changed),
        ("changed", renamed_and_changed),
    ] {
        for pair in pairs {
            writeln!(out, "{label:9}{}: {}", Printable(pair.name), facts(pair).join(", "))?;
        }
    }
    if report.omitted > 0 {
        writeln!(out, "{:9}and {} more", "", report.omitted)?;
    }
    for (key, Values { old, new }) in &report.metadata {
        let [old, new] = [old, new].map(|value| value.map_or("nothing".to_owned(), quoted));
        writeln!(out, "metadata {}: {old} -> {new}", Printable(key))?;
    }
    write_companions(out, &report.companions)?;
    if report.summary.all.changed > FEW {
        writeln!(out)?;
        write_summary(out, report)?;
    }
    Ok(())
}

fn write_companions(out: &mut dyn Write, companions: &Differences) -> io::Result<()> {
    for (file, settings) in &companions.configs {
        for (key, Setting { old, new }) in settings {
            let texts = [old, new]
                .map(|value| value.as_ref().map_or("nothing".to_owned(), Value::to_string));
            // Long values, such as templates, are shown from just before where they part.
            let same =
                texts[0].chars().zip(texts[1].chars()).take_while(|(old, new)| old == new).count();
            let skipped = if same > SHOWN { same - SHOWN / 4 } else { 0 };
            let [old, new] = texts.map(|text| {
                let rest: String = text.chars().skip(skipped).collect();
                format!("{}{}", if skipped > 0 { "…" } else { "" }, shortened(&rest, 2 * SHOWN))
            });
            writeln!(out, "{}", Printable(&format!("config   {file} {key}: {old} -> {new}")))?;
        }
    }
    companions
        .companion_weights
        .iter()
        .try_for_each(|path| writeln!(out, "weights  {}: differs", Printable(path)))
}

fn write_names(
    out: &mut dyn Write,
    report: &Report<'_>,
    sides: [&Checkpoint; 2],
) -> io::Result<()> {
    let new_names: HashSet<_> = report.new_names.values().collect();
    for name in report.added.iter().filter(|name| !new_names.contains(name)) {
        writeln!(out, "added    {}: {}", Printable(name), sides[1].tensors[*name].spec)?;
    }
    for name in report.removed.iter().filter(|&name| !report.new_names.contains_key(name)) {
        writeln!(out, "removed  {}: {}", Printable(name), sides[0].tensors[*name].spec)?;
    }
    for Prefix { old, new, tensors } in &report.prefixes {
        writeln!(out, "renamed  {}* -> {}*: {tensors} tensors", Printable(old), Printable(new))?;
    }
    let folded: HashSet<_> = report.prefixes.iter().map(|each| (each.old, each.new)).collect();
    for (old, new) in &report.new_names {
        if !folded.contains(&renames::prefixes(old, new)) {
            writeln!(out, "renamed  {} -> {}", Printable(old), Printable(new))?;
        }
    }
    Ok(())
}

fn scientific(number: f64) -> String {
    if number == 0.0 { "0".to_owned() } else { format!("{number:.3e}") }
}

fn facts(pair: &Pair<'_>) -> Vec<String> {
    let Pair { ref old, ref new, max_abs_diff, relative_l2, cosine, non_finite, .. } = *pair;
    let mut facts = vec![if old == new { old.to_string() } else { format!("{old} -> {new}") }];
    facts.extend(max_abs_diff.map(|gap| format!("largest difference {}", scientific(gap))));
    if max_abs_diff.is_some_and(|gap| gap > 0.0) {
        facts.extend(relative_l2.map(|ratio| format!("relative L2 {}", scientific(ratio))));
        facts.extend(cosine.filter(|each| !each.is_nan()).map(|each| format!("cosine {each:.6}")));
    }
    if non_finite > 0 {
        facts.push(format!("NaN or infinity in {}", counted(non_finite, "other change")));
    }
    facts.extend(pair.outside_tolerance.map(|count| format!("{count} outside the tolerance")));
    facts
}

fn write_summary(out: &mut dyn Write, report: &Report<'_>) -> io::Result<()> {
    let summary = &report.summary;
    let renamed = report.new_names.len();
    if !summary.non_finite.is_empty() {
        writeln!(out, "NaN or infinity in {}", some_of(&summary.non_finite))?;
    }
    let lost: Vec<_> =
        report.removed.iter().filter(|it| !report.new_names.contains_key(*it)).collect();
    if !lost.is_empty() {
        writeln!(out, "the second lacks {}", some_of(&lost))?;
    }
    write!(out, "{} of {} changed", summary.all.changed, counted(summary.all.tensors, "tensor"))?;
    if let Some(ratio) = summary.all.relative_l2 {
        write!(out, ", with a relative L2 of {}", scientific(ratio))?;
    }
    let added = report.added.len() - renamed;
    let removed = report.removed.len() - renamed;
    for (count, what) in [(renamed, "renamed"), (added, "added"), (removed, "removed")] {
        if count > 0 {
            write!(out, "; {count} {what}")?;
        }
    }
    if !report.companions.is_empty() {
        write!(out, "; configs or companion weights differ")?;
    }
    writeln!(out, "{}", if report.metadata.is_empty() { "" } else { "; the metadata differs" })?;
    for (title, groups) in [("layer", &summary.layers), ("module", &summary.modules)] {
        if !groups.is_empty() {
            writeln!(out)?;
            write_groups(out, title, groups)?;
        }
    }
    Ok(())
}

fn write_groups(out: &mut dyn Write, title: &str, groups: &[Group]) -> io::Result<()> {
    let rows = groups.iter().take(ROWS).map(|group| {
        [
            group.name.clone(),
            format!("{} of {}", group.changed, group.tensors),
            group.relative_l2.map_or("-".to_owned(), scientific),
            output::grouped(group.non_finite),
        ]
    });
    output::table(out, [title, "changed", "relative L2", "NaN or infinity"], rows, 3)?;
    match groups.len().saturating_sub(ROWS) {
        0 => Ok(()),
        more => writeln!(out, "and {more} more"),
    }
}
