use std::path::PathBuf;

use serde_json::json;

use super::progress::Bar;
use super::variant::Variant;
use super::{Exit, FAILURE, SUCCESS, output};
use crate::checkpoint::Checkpoint;
use crate::error::{Printable, Result, counted};
use crate::render::stats::{self, Stats};

/// Check that a checkpoint conforms to the format; exit 1 if it does not
#[derive(clap::Args)]
pub(super) struct Arguments {
    #[arg(required = true, value_name = "SOURCE")]
    sources: Vec<PathBuf>,
    /// Also read every tensor, and fail on NaN or infinity
    #[arg(long)]
    values: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    variant: Variant,
}

impl Arguments {
    pub fn run(self) -> Result<Exit> {
        let opened = Checkpoint::open_variant(&self.sources, self.variant.name.as_deref());
        let warnings = opened.as_ref().map_or(&[][..], Checkpoint::warnings);
        for warning in warnings.iter().filter(|_| !self.json) {
            output::warn(warning);
        }
        let checked = opened.as_ref().map_err(Clone::clone).and_then(|checkpoint| {
            Ok((checkpoint, if self.values { non_finite(checkpoint)? } else { Vec::new() }))
        });
        let ok = warnings.is_empty() && checked.as_ref().is_ok_and(|(_, found)| found.is_empty());
        let printed = if self.json {
            let error = checked
                .as_ref()
                .err()
                .map(|error| json!({"message": error.to_string(), "hint": error.hint()}));
            let mut report = json!({"ok": ok, "warnings": warnings, "error": error});
            if let (true, Ok((_, found))) = (self.values, &checked) {
                let found = found
                    .iter()
                    .map(|&(name, Stats { nan, inf, .. })| (name, json!({"nan": nan, "inf": inf})));
                report["non_finite"] = found.collect();
            }
            output::print_json(&report)
        } else {
            let (checkpoint, found) = checked?;
            let verdict = match found.len() {
                0 if ok => "ok".to_owned(),
                0 => "readable, but other loaders may refuse it".to_owned(),
                count => format!("NaN or infinity in {count} of"),
            };
            output::print(|out| {
                for (name, Stats { nan, inf, .. }) in &found {
                    writeln!(out, "{}: {nan} NaN, {inf} infinite", Printable(name))?;
                }
                let colon = if found.is_empty() { ":" } else { "" };
                let (tensors, size) = (
                    counted(checkpoint.tensors.len(), "tensor"),
                    output::size(checkpoint.nbytes()),
                );
                writeln!(out, "{verdict}{colon} {tensors}, {size}")
            })
        };
        output::despite_closed_pipe(printed)?;
        Ok(if ok { SUCCESS } else { FAILURE })
    }
}

fn non_finite(checkpoint: &Checkpoint) -> Result<Vec<(&str, Stats)>> {
    // The F6 formats have no code for either, so however they are packed there is none to find.
    let floats = output::in_natural_order(checkpoint)
        .into_iter()
        .filter(|(_, t)| t.dtype().has_values() && !t.dtype().is_integer());
    let (names, tensors): (Vec<_>, Vec<_>) = floats.unzip();
    let mut bar = Bar::new("checking");
    let stats = stats::of_all(&tensors, &mut |done, total| bar.update(done, total))?;
    Ok(names.into_iter().zip(stats).filter(|(_, stats)| stats.nan + stats.inf > 0).collect())
}
