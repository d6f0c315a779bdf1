use std::io::{self, Write};
use std::path::PathBuf;

use serde::Serialize;

use super::edits::EditOptions;
use super::opening::OpenArguments;
use super::writing::Writing;
use super::{Exit, SUCCESS, changes, outcome, output};
use crate::error::Result;
use crate::output::changes::Changes;
use crate::output::disk::room::Room;
use crate::output::outcome::{Effect, Outcome};
use crate::output::{Done, Opened, WrittenFile, conversion_to};
use crate::progress::Bar;
use crate::storage;
use crate::text::{counted, in_units, printable};

/// Write an edited copy of a checkpoint, or edit it in place; no mount is needed
#[derive(clap::Args)]
#[command(mut_arg("force", |it| it.help("Replace an output file that already exists, or the model in a remote folder")))]
#[command(after_help = r"Examples:
  safetfs convert bin-model out                                # any format to safetensors
  safetfs convert last.ckpt out --like base                    # a trainer's file to a model
  safetfs convert model model --rename '^module\.' ''          # strip a prefix, in place
  safetfs convert model out --layers 0-7,12-29                 # prune layers
  safetfs convert model out --cast bf16 --except '*norm*'      # leave the norms as they are
  safetfs convert base m.gguf --lora adapter --quantize q4_k_m # merge, then quantize
  safetfs convert base out --blend a --blend b --method ties --density 0.5
  safetfs convert hf://org/model s3://bucket/out --quantize fp8 --dry-run")]
pub(super) struct Arguments {
    /// A checkpoint's file, a shard index, a model's folder or a URL; or several files
    #[arg(required = true, value_name = "SOURCE")]
    sources: Vec<PathBuf>,
    /// A .safetensors, .sft or .gguf file, or a folder: local, or at s3://, az:// or hf://. It can be
    /// the source
    #[arg(value_name = "OUT")]
    output: PathBuf,
    #[command(flatten)]
    writing: Writing,
    /// Print what would change and the room needed or the bytes to send, and write nothing
    #[arg(short = 'n', long)]
    dry_run: bool,
    #[command(flatten)]
    format: outcome::Format,
    #[command(flatten)]
    opening: OpenArguments,
    #[command(flatten)]
    edits: EditOptions,
}

#[derive(Default, Serialize)]
struct Report {
    #[serde(flatten)]
    outcome: Outcome,
    dry_run: bool,
    /// This and the next three fields are `None` if an earlier run has done the work.
    changes: Option<Changes>,
    files: Option<Vec<WrittenFile>>,
    removed_files: Option<Vec<String>>,
    room: Option<Room>,
}

impl Arguments {
    pub fn run(self) -> Result<Exit> {
        // The source is closed by now, which takes a while if it was large and has been replaced.
        let (report, done) = self.convert()?;
        let exit = match self.show(&report) {
            // The caller will think that it failed. The record stays, so that a retry is harmless.
            Err(error)
                if error.raw_os_error() != Some(libc::EPIPE)
                    && done.as_ref().is_some_and(|done| done.is_in_place) =>
            {
                let hint =
                    "the edits were made: the same command reports that, without making them again";
                return Err(error.and_hint(hint));
            }
            exit => exit,
        };
        if let Some(warning) = done.and_then(Done::conclude) {
            output::warn(&warning);
        }
        exit
    }

    fn show(&self, report: &Report) -> Result<Exit> {
        if !self.format.json && !self.dry_run {
            return self.format.show(&report.outcome);
        }
        report.outcome.warnings.iter().for_each(|warning| output::warn(warning));
        if self.format.json {
            output::print_json(report)?;
        } else {
            output::print(|out| report.write(out))?;
        }
        Ok(SUCCESS)
    }

    fn convert(&self) -> Result<(Report, Option<Done>)> {
        let edits = self.edits.parse()?;
        let mut conversion =
            conversion_to(&self.output, &self.writing.options(self.edits.allow()?))?;
        let opening = self.opening.parse();
        let sources: Vec<_> = self.sources.iter().map(PathBuf::as_path).collect();
        let opened = conversion.open(&sources, &opening, &edits, self.dry_run, &output::warn)?;
        let (checkpoint, forecast, warnings) = match opened {
            Opened::Ready { checkpoint, forecast, warnings } => (checkpoint, forecast, warnings),
            Opened::AlreadyDone(done) => {
                let report = Report { outcome: done.outcome.clone(), ..Report::default() };
                return Ok((report, Some(*done)));
            }
        };
        let run = || {
            let is_remote = storage::scheme_of(&self.output).is_some();
            let mut bar =
                Bar::new(if is_remote { "uploading" } else { "converting" }).catching_signals();
            conversion.run(&checkpoint, &mut |done, total| bar.update(done, total))
        };
        let done = (!self.dry_run).then(run).transpose()?;
        let mut outcome = match &done {
            Some(done) => done.outcome.clone(),
            None => Outcome { effect: Effect::Nothing, ..conversion.outcome(&checkpoint) },
        };
        outcome.warnings.splice(..0, warnings);
        let report = Report {
            outcome,
            dry_run: self.dry_run,
            changes: Some(conversion.changes(&checkpoint)),
            files: Some(forecast.files),
            removed_files: Some(forecast.removed),
            room: forecast.room,
        };
        Ok((report, done))
    }
}

impl Report {
    fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        let Self { changes: Some(changes), files: Some(files), .. } = self else {
            return Ok(());
        };
        let mut line = |label: &str, text: &str| writeln!(out, "{label:8} {}", printable(text));
        changes::describe(changes, &mut line)?;
        let to_send: u64 = files.iter().filter_map(|file| file.nbytes_to_send).sum();
        let to_copy = files.iter().map(|file| file.nbytes).sum::<u64>() - to_send;
        let files = files.iter().map(|file| format!("{}: {}", file.path, in_units(file.nbytes)));
        changes::list("write", files, &mut line)?;
        changes::list(
            "delete",
            self.removed_files.clone().unwrap_or_default().into_iter(),
            &mut line,
        )?;
        let tensors = self.outcome.tensors;
        let size = in_units(self.outcome.nbytes);
        line("result", &format!("{}, {size}", counted(tensors, "tensor")))?;
        let Some(room) = self.room else {
            let copied =
                (to_copy > 0).then(|| format!(", and the server copies {}", in_units(to_copy)));
            return line("send", &format!("{}{}", in_units(to_send), copied.unwrap_or_default()));
        };
        let free = room.free.map(|free| format!(", and {} free", in_units(free)));
        line("room", &format!("{} needed{}", in_units(room.needed), free.unwrap_or_default()))
    }
}
