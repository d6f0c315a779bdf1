//! Writing an edited checkpoint to OUT in one go.
//!
//! Nothing is staged, but the work is done in OUT's spool. Its lock keeps mounts and other
//! conversions away, and the next run finds there whatever a crash has left. In place that includes
//! a record of the edits, so that running the same command again does not apply them twice.

mod checks;
mod forecast;
mod split;

use std::path::Path;
use std::sync::Arc;

use self::checks::check_not_replaced;
pub(crate) use self::forecast::{Forecast, WrittenFile};
use self::split::Split;
use super::format::safetensors::revision::Revision;
use super::outcome::{Effect, Outcome};
use super::spool::conversion_record::ConversionRecord;
use super::spool::head::{Head, lasting_versions};
use super::spool::recovery::{finish_interrupted, undo, unfinished, was_interrupted};
use super::spool::{Report, Spool, leftover, unsaved};
use super::target::Target;
use super::transaction::{Destination, Transaction};
use crate::check::Allow;
use crate::checkpoint::Checkpoint;
use crate::edit::{Edit, Edits, Findings, options};
use crate::error::{Error, Result};
use crate::source::OpenSettings;
use crate::storage::folder_of;
use crate::tensor::content::Progress;
use crate::text::shown;

/// How a checkpoint is saved.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct SaveOptions {
    /// Splits a folder into shards of at most this many bytes.
    pub max_shard_size: Option<u64>,
    /// Allows another file than the source to be replaced.
    pub force: bool,
    /// The faults that are written all the same.
    pub allow: Allow,
}

impl Checkpoint {
    /// Writes it as `safetfs convert` does, in constant memory, and gives any warnings. `out` is a
    /// `.safetensors` or `.gguf` file or a folder, and can be the source.
    ///
    /// # Errors
    /// If it cannot be written there. `out` is then as it was, or the error says how to finish.
    pub fn save(&self, out: impl AsRef<Path>, options: &SaveOptions) -> Result<Vec<String>> {
        let whole = Arc::new(self.clone().with_companions(&[])?);
        let done = Conversion::new(out.as_ref(), options)?.save(&whole, &mut |_, _| Ok(()))?;
        let mut warnings = done.outcome.warnings.clone();
        warnings.extend(done.conclude());
        Ok(warnings)
    }
}

pub(crate) struct Conversion {
    pub target: Target,
    /// The edits, as a journal stores them. With `None`, a rerun of the same job cannot be
    /// recognised.
    edits: Option<Vec<Edit>>,
}

/// What a conversion finds when it opens its source.
pub(crate) enum Opened {
    /// An interrupted run has made these edits in place.
    AlreadyDone(Box<Done>),
    Ready {
        checkpoint: Arc<Checkpoint>,
        forecast: Forecast,
        warnings: Vec<String>,
    },
}

/// A conversion whose output is complete. Its record stays until the user has been told so.
#[must_use]
pub(crate) struct Done {
    pub outcome: Outcome,
    spool: Spool,
    /// Whether another run could make the edits a second time.
    pub is_in_place: bool,
}

impl Done {
    /// Removes the spool. Gives a warning if it cannot.
    pub fn conclude(self) -> Option<String> {
        let removed = self.spool.remove();
        self.spool.report(&Report::Ended(Ok(self.outcome)));
        removed.err().map(|error| format!("the output is complete, but {error}"))
    }
}

impl Conversion {
    pub fn new(out: &Path, options: &SaveOptions) -> Result<Self> {
        let target =
            Target::new(out, options.max_shard_size, options.force)?.allowing(options.allow);
        target.check_name()?;
        Ok(Self { target, edits: None })
    }

    /// Opens and edits a source, and reports together all errors that would stop
    /// [`Conversion::run`]. A dry run changes nothing, and only warns of a lack of space.
    pub fn open(
        &mut self,
        sources: &[impl AsRef<Path>],
        opening: &OpenSettings,
        edits: &[Edit],
        is_dry_run: bool,
        warn: &dyn Fn(&str),
    ) -> Result<Opened> {
        self.edits = Some(options::to_store(edits));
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
        let mut source = Checkpoint::open_with(sources, opening)?;
        source.warnings.iter().for_each(|warning| warn(warning));
        if !is_dry_run && let Some(done) = self.already_done(&source)? {
            return Ok(Opened::AlreadyDone(done.into()));
        }
        if self.target.is_folder() || self.target.format.holds_a_model() {
            source = source.with_companions(&[out])?;
        }
        let mut findings = Findings::default();
        let mut checkpoint = Edits::open(edits, opening).apply_noting(source, &mut findings);
        if self.target.format.holds_a_model() {
            // After a mistake it would only fail in other words.
            Error::all(std::mem::take(&mut findings.mistakes))?;
            checkpoint = self.target.format.prepare(&checkpoint, &mut findings)?;
        }
        let forecast = self.review(&checkpoint, findings.mistakes)?;
        // A real run checks the room again, once it has removed what an earlier one left.
        let lack = forecast.room.check(out).err().filter(|_| is_dry_run);
        findings.warnings.extend(lack.as_ref().map(Error::report));
        Ok(Opened::Ready { checkpoint, forecast, warnings: findings.warnings })
    }

    /// Checks and writes a checkpoint that is already edited.
    pub fn save(&self, checkpoint: &Arc<Checkpoint>, progress: Progress<'_>) -> Result<Done> {
        finish_interrupted(&self.target, &|_| {})?;
        let mut findings = Findings::default();
        let checkpoint = self.target.format.prepare(checkpoint, &mut findings)?;
        self.review(&checkpoint, findings.mistakes)?;
        let mut done = self.run(&checkpoint, progress)?;
        done.outcome.warnings.append(&mut findings.warnings);
        Ok(done)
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
            Ok(forecast) => mistakes.extend(forecast.room.check(&self.target.path).err()),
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
        Ok(Some(Done { outcome, spool, is_in_place: true }))
    }

    fn is_same_job(&self, record: &ConversionRecord) -> bool {
        self.edits.as_ref() == Some(&record.head.edits)
            && self.target.max_shard_size == record.head.max_shard_size
    }

    pub fn run(&self, checkpoint: &Checkpoint, progress: Progress<'_>) -> Result<Done> {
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
                return Ok(Done { outcome, spool, is_in_place });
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
            max_shard_size: self.edits.as_ref().and(self.target.max_shard_size),
            is_conversion: true,
            edits: self.edits.clone().unwrap_or_default(),
            ..Head::new(Vec::new(), &[])
        }
    }
}

fn revision_of(checkpoint: &Checkpoint) -> Revision<'_> {
    Revision { repairs: true, ..Revision::of(checkpoint) }
}
