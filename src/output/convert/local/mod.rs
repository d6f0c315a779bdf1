//! A conversion whose OUT is on a local disk.
//!
//! Nothing is staged, but the work is done in OUT's spool. Its lock keeps mounts and other
//! conversions away, and the next run finds there whatever a crash has left. In place that includes
//! a record of the edits, so that running the same command again does not apply them twice.

mod checks;
mod forecast;
mod split;

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use self::checks::check_not_replaced;
use self::split::Split;
use super::conversion::{Conversion, Done, Forecast, Opened, SaveOptions};
use super::editing::{edited, without_companions_at};
use crate::checkpoint::Checkpoint;
use crate::edit::{Edit, Findings};
use crate::error::{Error, Result};
use crate::output::changes::Changes;
use crate::output::format::safetensors::revision::Revision;
use crate::output::outcome::{Effect, Outcome};
use crate::output::spool::conversion_record::ConversionRecord;
use crate::output::spool::head::{Head, lasting_versions};
use crate::output::spool::recovery::{finish_interrupted, undo, unfinished, was_interrupted};
use crate::output::spool::{Report, Spool, leftover, unsaved};
use crate::output::target::Target;
use crate::output::transaction::{Destination, Transaction};
use crate::output::workers::Workers;
use crate::source::OpenSettings;
use crate::storage::folder_of;
use crate::tensor::content::Progress;
use crate::text::shown;

pub(crate) struct LocalConversion {
    pub target: Target,
    /// The edits, as a journal stores them. With `None`, a rerun of the same job cannot be
    /// recognised.
    edits: Option<Vec<Edit>>,
}

impl LocalConversion {
    pub fn new(out: &Path, options: &SaveOptions) -> Result<Self> {
        let target =
            Target::new(out, options.max_shard_size, options.force)?.allowing(options.allow);
        target.check_name()?;
        Ok(Self { target, edits: None })
    }

    /// Runs the checks and returns the forecast. Fails with `mistakes` and any further errors,
    /// including a lack of space.
    fn review(&self, checkpoint: &Checkpoint, mut mistakes: Vec<Error>) -> Result<Forecast> {
        if self.target.is_folder_of(checkpoint) {
            check_not_replaced(checkpoint.opened()).map_err(|error| self.if_overtaken(error))?;
        }
        // After a mistake, the edits have not made what was asked for.
        if mistakes.is_empty() {
            mistakes = self.target.problems(checkpoint);
        }
        self.check(checkpoint, &mut mistakes);
        let forecast = self.forecast(checkpoint);
        match &forecast {
            Ok(_) if mistakes.is_empty() => {}
            Ok(forecast) => mistakes.extend(forecast.check_room(&self.target.path).err()),
            Err(error) => mistakes.push(error.clone()),
        }
        Error::all(mistakes).and(forecast)
    }

    /// Whether `source` is what an interrupted run of this conversion made in place.
    fn already_done(&self, source: &Checkpoint) -> Result<Option<Done>> {
        if !self.target.is_in_place(source).unwrap_or(false) {
            return Ok(None);
        }
        let is_inside = self.target.is_folder_of(source);
        let Some(spool) = Spool::lock_if_there(&self.target, is_inside)? else { return Ok(None) };
        let record = ConversionRecord::find(&spool.path, &self.target.path)?;
        let Some(record) = record.filter(|record| self.is_same_job(record)) else {
            return Ok(None);
        };
        if record.head.sources != lasting_versions(source)? {
            return Ok(None);
        }
        self.target.disk.sync_folder(folder_of(&self.target.path))?;
        let mut outcome = Outcome::written(source, &self.target);
        outcome.warnings.push(format!(
            "an interrupted run had already made these edits to {}, so they were not made again",
            shown(&self.target.path)
        ));
        Ok(Some(Done { outcome, spool: Some(spool), is_in_place: true }))
    }

    fn is_same_job(&self, record: &ConversionRecord) -> bool {
        self.edits.as_ref() == Some(&record.head.edits)
            && self.target.packaging.max_shard_size == record.head.max_shard_size
    }

    fn write(
        &self,
        checkpoint: &Checkpoint,
        spool: &Spool,
        is_in_place: bool,
        progress: Progress<'_>,
    ) -> Result<Outcome> {
        let target = &self.target;
        if let Some(split) = Split::of(checkpoint, target)? {
            split.write(checkpoint, target, spool, progress)?;
            return Ok(Outcome::written(checkpoint, &split.0[0].0));
        }
        let source = checkpoint.opened();
        let is_folder_in_place = target.is_folder_of(source);
        let ours = if is_folder_in_place {
            check_not_replaced(source).map(|()| None)?
        } else {
            self.check_output(source)?
        };
        let destination = Destination { target, spool, is_in_place, ours };
        let mut transaction =
            Transaction::prepare(&revision_of(checkpoint), destination, progress)?;
        if transaction.is_empty() {
            return Ok(Outcome::nothing_written(&target.path));
        }
        let mut outcome = Outcome::written(checkpoint, target);
        let companions = &checkpoint.companions;
        if is_folder_in_place {
            outcome.warnings.extend(companions.superseded.iter().map(|path| {
                format!("{0} no longer describes the weights, so it is now {0}.bak", shown(path))
            }));
        }
        if is_in_place {
            transaction.record(transaction.next_head(self.head())?, &[])?;
            // The spool itself is new, and the record would be lost with it.
            target.disk.sync_folder(folder_of(&spool.path))?;
        }
        let committed = transaction.commit();
        if committed.is_err() && is_in_place && !is_folder_in_place {
            check_not_replaced(source)?;
        }
        committed.and_then(|()| transaction.complete()).map(|()| outcome)
    }

    /// The journal head that records this conversion.
    fn head(&self) -> Head {
        Head {
            max_shard_size: self.edits.as_ref().and(self.target.packaging.max_shard_size),
            is_conversion: true,
            edits: self.edits.clone().unwrap_or_default(),
            ..Head::new(Vec::new(), &[])
        }
    }
}

impl Conversion for LocalConversion {
    fn open(
        &mut self,
        sources: &[&Path],
        opening: &OpenSettings,
        edits: &[Edit],
        is_dry_run: bool,
        warn: &dyn Fn(&str),
    ) -> Result<Opened> {
        self.edits = Some(edits.iter().map(Edit::to_store).collect());
        let out = &self.target.path;
        if !is_dry_run {
            // Shards that are half replaced may not open.
            finish_interrupted(&self.target, warn)?;
        } else if was_interrupted(out) {
            warn(&format!(
                "an interrupted run may already have changed {}: a real run finishes that first, \
                 and does not make the same edits again",
                shown(out)
            ));
        }
        let source = Checkpoint::open_with(sources, opening)?;
        source.warnings.iter().for_each(|warning| warn(warning));
        if !is_dry_run && let Some(done) = self.already_done(&source)? {
            return Ok(Opened::AlreadyDone(done.into()));
        }
        let (checkpoint, mut findings) =
            edited(source, edits, opening, &self.target.packaging, out)?;
        let forecast = self.review(&checkpoint, findings.mistakes)?;
        // A real run checks the room again, once it has removed what an earlier one left.
        let lack = forecast.check_room(out).err().filter(|_| is_dry_run);
        findings.warnings.extend(lack.as_ref().map(Error::report));
        Ok(Opened::Ready { checkpoint, forecast, warnings: findings.warnings })
    }

    fn save(
        &mut self,
        checkpoint: &Arc<Checkpoint>,
        workers: Option<&dyn Workers>,
        progress: Progress<'_>,
    ) -> Result<Done> {
        if workers.is_some() {
            return Err(Error::usage("an executor's workers write only to s3://, az:// and hf://")
                .with_hint("leave out executor=: a local save already uses every core"));
        }
        finish_interrupted(&self.target, &|_| {})?;
        let mut findings = Findings::default();
        let checkpoint = self.target.packaging.format.prepare(checkpoint, &mut findings)?;
        let checkpoint = without_companions_at(&checkpoint, &self.target.path);
        self.review(&checkpoint, findings.mistakes)?;
        let mut done = self.run(&checkpoint, progress)?;
        done.outcome.warnings.append(&mut findings.warnings);
        Ok(done)
    }

    fn run(&self, checkpoint: &Checkpoint, progress: Progress<'_>) -> Result<Done> {
        let target = &self.target;
        let spool = Spool::lock(target, target.is_folder_of(checkpoint))?;
        let is_in_place = target.is_in_place(checkpoint.opened())?;
        if let Some(left) = leftover::journal(&spool, target)? {
            unsaved::check_committed(&left, &target.path)?;
        }
        if is_in_place {
            unsaved::check_not_converted(&target.path, checkpoint, &|_| false)?;
        }
        undo(&spool, target)?;
        spool.clear()?;
        let error = match self.write(checkpoint, &spool, is_in_place, progress) {
            Ok(outcome) => {
                let is_in_place = is_in_place && outcome.effect == Effect::Written;
                return Ok(Done { outcome, spool: Some(spool), is_in_place });
            }
            // Once the source has begun to change, one of these fails or finds a journal.
            Err(error) => match (undo(&spool, target), leftover::journal(&spool, target)) {
                (Ok(()), Ok(None)) => {
                    // Whatever is left if this fails, the next run removes.
                    let _ = spool.remove();
                    self.if_overtaken(error)
                }
                _ => unfinished(error, target),
            },
        };
        spool.report(&Report::Ended(Err(error.clone().into())));
        Err(error)
    }

    // In place, a companion that an edit only leaves out
    // stays in the folder, so it is not listed.
    fn changes(&self, checkpoint: &Checkpoint) -> Changes {
        let mut changes = Changes::of(checkpoint);
        if self.target.is_folder_of(checkpoint) {
            let companions = &checkpoint.companions;
            let kept = companions.entries.iter().map(|each| &each.relative);
            let affected: HashSet<_> = kept.chain(&companions.superseded).collect();
            changes.companions.retain(|path| affected.contains(&PathBuf::from(path)));
        }
        changes
    }

    fn outcome(&self, checkpoint: &Checkpoint) -> Outcome {
        Outcome::written(checkpoint, &self.target)
    }
}

fn revision_of(checkpoint: &Checkpoint) -> Revision<'_> {
    Revision { repairs: true, ..Revision::of(checkpoint) }
}
