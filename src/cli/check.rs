use std::path::PathBuf;

use indexmap::IndexSet;
use serde::Serialize;
use serde_json::json;

use super::opening::OpenArguments;
use super::{Exit, FAILURE, SUCCESS, output};
use crate::check;
use crate::checkpoint::Checkpoint;
use crate::error::Result;
use crate::format::names;
use crate::output::spool::recovery;
use crate::progress::Bar;
use crate::render::stats::{self, Stats};
use crate::storage::{Location, folder_of};
use crate::tensor::checked::{Slices, verify};
use crate::text::{Printable, counted, in_units, shown};

/// Check that a checkpoint conforms to the format and agrees with its config; exit 1 if not
#[derive(clap::Args)]
pub(super) struct Arguments {
    #[arg(required = true, value_name = "SOURCE")]
    sources: Vec<PathBuf>,
    /// Also read every tensor, and fail on NaN, infinity or a wrong checksum
    #[arg(long)]
    values: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    opening: OpenArguments,
}

impl Arguments {
    pub fn run(self) -> Result<Exit> {
        let opened = Checkpoint::open_with(&self.sources, &self.opening.parse());
        let mut warnings = opened.as_ref().map_or(&[][..], Checkpoint::warnings).to_vec();
        let conforms = warnings.is_empty();
        let disagreements = opened.as_ref().map_or(Ok(Vec::new()), check::disagreements);
        let disagreements = disagreements.unwrap_or_else(|error| vec![error]);
        warnings.extend(disagreements.iter().map(ToString::to_string));
        warnings.extend(opened.as_ref().ok().and_then(interruption));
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
                let found = found.iter().map(|(name, found)| (*name, json!(found)));
                report["non_finite"] = found.collect();
            }
            output::print_json(&report)
        } else {
            let (checkpoint, found) = checked?;
            let verdict = match found.len() {
                0 if ok => "ok".to_owned(),
                0 if !disagreements.is_empty() => {
                    "readable, but its config does not fit it".to_owned()
                }
                0 if conforms => "readable, but a commit was interrupted".to_owned(),
                0 => "readable, but other loaders may refuse it".to_owned(),
                count => format!("NaN or infinity in {count} of"),
            };
            output::print(|out| {
                for (name, NonFinite { nan, inf, first, .. }) in &found {
                    let name = Printable(name);
                    let first = shell_words::quote(first);
                    writeln!(out, "{name}: {nan} NaN, {inf} infinite, the first at {first}")?;
                }
                let colon = if found.is_empty() { ":" } else { "" };
                let tensors = counted(checkpoint.tensors.len(), "tensor");
                let size = in_units(checkpoint.nbytes());
                writeln!(out, "{verdict}{colon} {tensors}, {size}")
            })
        };
        output::despite_closed_pipe(printed)?;
        Ok(if ok { SUCCESS } else { FAILURE })
    }
}

/// A warning if a commit to the checkpoint's folder, a component or a file was interrupted.
fn interruption(checkpoint: &Checkpoint) -> Option<String> {
    let files = checkpoint.origin.files().iter().filter_map(|file| file.location().local_path());
    let folder = checkpoint.origin.folder.as_ref().and_then(Location::local_path);
    let paths = folder.into_iter().chain(files.flat_map(|file| [folder_of(file), file]));
    let paths: IndexSet<_> = paths.collect();
    let out = shown(paths.iter().find(|path| recovery::was_interrupted(path))?);
    Some(format!("a commit to {out} was interrupted: run `safetfs recover {out}`"))
}

#[derive(Serialize)]
struct NonFinite {
    nan: u64,
    inf: u64,
    /// The index of the first NaN or infinity.
    index: Vec<u64>,
    /// That element's path in the tree, under `slices/`.
    first: String,
}

impl NonFinite {
    fn of(name: &str, shape: &[u64], stats: &Stats) -> Option<Self> {
        let mut rest = stats.first_non_finite?;
        let mut index = Vec::new();
        for size in shape.iter().rev() {
            index.insert(0, rest % size);
            rest /= size;
        }
        let numbers: Vec<_> = index.iter().map(u64::to_string).collect();
        let file_name = if shape.is_empty() { "all".to_owned() } else { numbers.join(",") };
        let first = format!("slices/{}/{file_name}", names::escape(name));
        Some(Self { nan: stats.nan, inf: stats.inf, index, first })
    }
}

fn non_finite(checkpoint: &Checkpoint) -> Result<Vec<(&str, NonFinite)>> {
    // The F6 formats cannot encode NaN or infinity, so skipping them misses nothing.
    let floats = checkpoint
        .in_natural_order()
        .into_iter()
        .filter(|(_, t)| t.dtype().has_values() && !t.dtype().is_integer());
    let (names, tensors): (Vec<_>, Vec<_>) = floats.unzip();
    let mut bar = Bar::new("checking");
    let stats = stats::of_all(&tensors, &mut |done, total| bar.update(done, total))?;
    let contents = checkpoint.tensors.values().map(|tensor| &tensor.content);
    verify(contents, Slices::Verified, &mut |done, total| bar.update(done, total))?;
    let all = names.into_iter().zip(tensors).zip(&stats);
    let found = all.filter_map(|((name, tensor), stats)| {
        Some((name, NonFinite::of(name, tensor.shape(), stats)?))
    });
    Ok(found.collect())
}
