use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::Arc;

use serde::Serialize;

use super::edits::EditOptions;
use super::mount::Writing;
use super::opening::OpeningOptions;
use super::progress::Bar;
use super::{Exit, SUCCESS, changes, outcome, output};
use crate::checkpoint::Checkpoint;
use crate::edit::{Edit, Findings};
use crate::error::{Error, Result, counted, in_units, printable};
use crate::staging::{Changes, Conversion, Done, Effect, Outcome, WrittenFile};
use crate::write::room::Room;

/// Write an edited copy of a checkpoint, or edit it in place; no mount is needed
#[derive(clap::Args)]
#[command(after_help = r"Example:
  safetfs convert model out --rename '^module\.' '' --cast bf16 --except '*norm*'")]
pub(super) struct Arguments {
    /// A .safetensors file, a shard index, a model's folder, or several files
    #[arg(required = true, value_name = "SOURCE")]
    sources: Vec<PathBuf>,
    /// A .safetensors or .sft file, or a folder; it can be the source
    #[arg(value_name = "OUT")]
    output: PathBuf,
    #[command(flatten)]
    writing: Writing,
    /// Print what would change and the room needed, and write nothing
    #[arg(short = 'n', long)]
    dry_run: bool,
    #[command(flatten)]
    format: outcome::Format,
    #[command(flatten)]
    opening: OpeningOptions,
    #[command(flatten)]
    edits: EditOptions,
}

#[derive(Default, Serialize)]
struct Report {
    #[serde(flatten)]
    outcome: Outcome,
    dry_run: bool,
    /// These four are `None` if an earlier run has done the work.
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
        let edits = self.edits.parse(&self.opening.parse())?;
        let Writing { max_shard_size, force } = &self.writing;
        let conversion =
            Conversion::new(&self.output, *max_shard_size, *force, Some(&edits.words))?;
        if self.dry_run {
            conversion.interruption_warning().inspect(|warning| output::warn(warning));
        } else {
            conversion.finish_interrupted(&output::warn)?;
        }
        let source = self.opening.open(&self.sources)?;
        if !self.dry_run
            && let Some(done) = conversion.already_done(&source)?
        {
            return Ok((Report { outcome: done.outcome.clone(), ..Report::default() }, Some(done)));
        }
        let source = if conversion.target.is_folder() {
            source.with_companions(&[&conversion.target.path])?
        } else {
            source
        };
        let mut findings = Findings::default();
        let checkpoint = edits.apply(&Arc::new(source), &mut findings);
        conversion.check(&checkpoint, &mut findings.mistakes);
        let forecast = conversion.forecast(&checkpoint);
        let forecast = forecast.map_err(|error| findings.mistakes.push(error)).ok();
        let lack =
            forecast.as_ref().and_then(|each| each.room.check(&conversion.target.path).err());
        // A dry run is how to learn how much room to make, and a real one checks it again once it
        // has removed what an earlier one left.
        if findings.mistakes.is_empty() {
            findings.warnings.extend(lack.filter(|_| self.dry_run).as_ref().map(Error::report));
        } else {
            findings.mistakes.extend(lack);
        }
        Error::all(findings.mistakes)?;
        let (mut outcome, done) = self.carry_out(&conversion, &checkpoint)?;
        outcome.warnings.splice(..0, findings.warnings);
        let changes = Some(conversion.changes(&checkpoint));
        let room = forecast.as_ref().map(|forecast| forecast.room);
        let (files, removed_files) = forecast.map(|it| (it.files, it.removed)).unzip();
        Ok((Report { outcome, dry_run: self.dry_run, changes, files, removed_files, room }, done))
    }

    fn carry_out(
        &self,
        conversion: &Conversion,
        checkpoint: &Checkpoint,
    ) -> Result<(Outcome, Option<Done>)> {
        if self.dry_run {
            let outcome = Outcome::written(checkpoint, &conversion.target);
            return Ok((Outcome { effect: Effect::Nothing, ..outcome }, None));
        }
        let mut bar = Bar::new("converting").catching_signals();
        let done = conversion.run(checkpoint, &mut |done, total| bar.update(done, total))?;
        Ok((done.outcome.clone(), Some(done)))
    }
}

impl Report {
    fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        let Self { changes: Some(changes), files: Some(files), room: Some(room), .. } = self else {
            return Ok(());
        };
        let mut line = |label: &str, text: &str| writeln!(out, "{label:8} {}", printable(text));
        changes::describe(changes, &mut line)?;
        let files = files.iter().map(|file| format!("{}: {}", file.path, in_units(file.nbytes)));
        changes::list("write", files, &mut line)?;
        changes::list(
            "delete",
            self.removed_files.clone().unwrap_or_default().into_iter(),
            &mut line,
        )?;
        let (tensors, size) = (self.outcome.tensors, in_units(self.outcome.nbytes));
        line("result", &format!("{}, {size}", counted(tensors, "tensor")))?;
        let free = room.free.map(|free| format!(", and {} free", in_units(free)));
        line("room", &format!("{} needed{}", in_units(room.needed), free.unwrap_or_default()))
    }
}
