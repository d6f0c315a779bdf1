//! Writing an edited checkpoint to OUT in one go.
//!
//! Nothing is staged, but the work is done in OUT's spool. Its lock keeps mounts and other
//! conversions away, and the next run finds there whatever a crash has left. In place that
//! includes a record of the edits, so that running the same command again does not apply them twice.

use std::collections::HashSet;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use serde::Serialize;

use super::changes::{Changes, Effect, Outcome};
use super::conversion_record::ConversionRecord;
use super::file::to_time;
use super::journal::{Head, Journal};
use super::leftover;
use super::recovery::{finish_interrupted, promote, site, undo, unfinished, was_interrupted};
use super::resume::lasting_versions;
use super::spool::{Report, Spool};
use super::unsaved;
use crate::checkpoint::{AVOID_OVERFLOW, Checkpoint};
use crate::container;
use crate::error::{Context, Error, Kind, Result, shown};
use crate::format::shard_index::ShardName;
use crate::storage::{self, folder_of, local};
use crate::tensor::content::{ContentRef, Progress};
use crate::write::in_place::{self, FolderEdit};
use crate::write::output::Output;
use crate::write::revision::Revision;
use crate::write::room::Room;
use crate::write::stale_index;
use crate::write::stamp::Stamp;
use crate::write::target::{Occupant, Target};

pub(crate) struct Conversion {
    pub target: Target,
    /// The options that say what is done. Without them a second run cannot be recognised.
    words: Option<Vec<String>>,
    force: bool,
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

/// What a conversion would write.
pub(crate) struct Forecast {
    pub files: Vec<WrittenFile>,
    /// The paths that it would remove from a folder in place.
    pub removed: Vec<String>,
    pub room: Room,
}

#[derive(Serialize)]
pub(crate) struct WrittenFile {
    pub path: String,
    pub nbytes: u64,
}

impl Conversion {
    pub fn new(
        out: &Path,
        max_shard_size: Option<u64>,
        force: bool,
        edits: Option<&[String]>,
    ) -> Result<Self> {
        let target = Target::new(out, max_shard_size, force)?;
        target.check_name()?;
        let size = max_shard_size.map(|size| format!("--max-shard-size={size}"));
        let words = edits.map(|edits| edits.iter().cloned().chain(size).collect());
        Ok(Self { target, words, force })
    }

    /// Comes before the source is opened, since shards that are half replaced may not open.
    pub fn finish_interrupted(&self, warn: &dyn Fn(&str)) -> Result<()> {
        finish_interrupted(&self.target, warn)
    }

    /// For a dry run, which finishes nothing.
    pub fn interruption_warning(&self) -> Option<String> {
        was_interrupted(&self.target.path).then(|| {
            format!(
                "an interrupted run may already have changed {}: a real run finishes that first, \
                 and does not make the same edits again",
                shown(&self.target.path)
            )
        })
    }

    /// Whether `source` is what an interrupted run of this conversion made in place.
    pub fn already_done(&self, source: &Checkpoint) -> Result<Option<Done>> {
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
        Some(&record.head.edits) == self.words.as_ref()
    }

    /// Adds to `mistakes` what is wrong with OUT, or with writing this to it at all.
    pub fn check(&self, checkpoint: &Checkpoint, mistakes: &mut Vec<Error>) {
        let source = checkpoint.opened();
        if checkpoint.tensors.is_empty() && !source.tensors.is_empty() {
            mistakes
                .push(Error::invalid("no tensor is left").with_hint("select more, or drop fewer"));
        }
        mistakes.extend(checkpoint.check_can_be_written().err());
        mistakes.extend(self.target.check_spares_partners(checkpoint).err());
        mistakes.extend(self.target.check_configs(checkpoint).err());
        if !self.target.is_folder_of(source) {
            mistakes.extend(self.check_output(source).err());
        }
        let out = &self.target.path;
        mistakes.extend(unsaved::check_nothing_staged(out, source).err());
        if self.target.is_in_place(source).unwrap_or(false) {
            let is_same_job = |record: &ConversionRecord| self.is_same_job(record);
            mistakes.extend(unsaved::check_not_converted(out, source, &is_same_job).err());
        }
    }

    /// Changes nothing.
    pub fn forecast(&self, checkpoint: &Checkpoint) -> Result<Forecast> {
        let (target, revision) = (&self.target, revision_of(checkpoint));
        let absolute = |relative: &Path| {
            let path: PathBuf = target.path.iter().chain(relative).collect();
            path.to_string_lossy().into_owned()
        };
        let describe = |files: Vec<(&Path, &ContentRef)>, folder: &Path| {
            let contents: Vec<_> = files.iter().map(|(_, content)| *content).collect();
            let files = files.iter().map(|(relative, content)| WrittenFile {
                path: absolute(relative),
                nbytes: content.len(),
            });
            Forecast { files: files.collect(), removed: vec![], room: Room::of(&contents, folder) }
        };
        if !target.is_folder_of(checkpoint) {
            return Ok(describe(Output::of(&revision, target)?.files(), folder_of(&target.path)));
        }
        let edit = FolderEdit::of(&revision, target).map_err(|it| self.if_overtaken(it))?;
        let removed = edit.removals().map(absolute).collect();
        Ok(Forecast { removed, ..describe(edit.files(), &target.path) })
    }

    /// What it changes. In place, a companion that an edit only leaves out stays as it is.
    pub fn changes(&self, checkpoint: &Checkpoint) -> Changes {
        let mut changes = Changes::of(checkpoint);
        if self.target.is_folder_of(checkpoint) {
            let companions = &checkpoint.companions;
            let kept = companions.entries.iter().map(|each| &each.relative);
            let affected: HashSet<_> = kept.chain(&companions.superseded).collect();
            changes.companions.retain(|path| affected.contains(&PathBuf::from(path)));
        }
        changes
    }

    /// A file that has changed under a conversion is someone else's good work, and must stay.
    fn if_overtaken(&self, error: Error) -> Error {
        if error.kind != Kind::Os(libc::ESTALE) {
            return error;
        }
        error.with_hint(format!(
            "nothing was written: open {} again, and see whether it still needs your edits",
            shown(&self.target.path)
        ))
    }

    /// Gives what OUT has to be until it is replaced, if it is the source.
    fn check_output(&self, source: &Checkpoint) -> Result<Option<Stamp>> {
        let mut ours = None;
        if self.target.is_in_place(source)? {
            check_not_replaced(source)?;
            ours = lasting_versions(source)?.pop().map(Stamp::of_file);
        } else {
            self.check_not_a_sibling(source)?;
        }
        self.check_target(source, ours.as_ref())?;
        self.target.check_writable()?;
        Ok(ours)
    }

    fn check_target(&self, source: &Checkpoint, ours: Option<&Stamp>) -> Result<Occupant> {
        let checked = self.target.check(ours);
        if checked.is_err() && ours.is_some() {
            check_not_replaced(source)?;
        }
        checked
    }

    /// After `convert model/*.safetensors` with no OUT, the last shard is taken for one.
    fn check_not_a_sibling(&self, source: &Checkpoint) -> Result<()> {
        let (out, name) = (&self.target.path, storage::name_of(&self.target.path));
        let Some(shard) = ShardName::parse(&name).filter(|_| out.exists()) else { return Ok(()) };
        let is_sibling = |file: &Path| {
            let number = ShardName::parse(&storage::name_of(file)).map(|other| other.number);
            number.is_some_and(|number| file == out.with_file_name(shard.sibling(number)))
        };
        let mut files = source.origin.files().iter().filter_map(|f| f.location().local_path());
        if !files.any(is_sibling) {
            return Ok(());
        }
        Err(Error::invalid(format!("the output {} is a shard of the source's model", shown(out)))
            .with_hint("the last path is the output: add one, and give the folder as the source"))
    }

    /// In place, an overflow would destroy the only copy of a value.
    fn check_no_overflow(&self, checkpoint: &Checkpoint) -> Result<()> {
        let Some(names) = checkpoint.overflowed().filter(|_| !self.force) else { return Ok(()) };
        let out = shown(&self.target.path);
        Err(Error::invalid(format!(
            "{out} was not changed: values that overflow or become NaN would be lost in {names}"
        ))
        .with_hint(format!("{AVOID_OVERFLOW}; --force stores them as infinity")))
    }

    pub fn run(&self, checkpoint: &Checkpoint, progress: Progress<'_>) -> Result<Done> {
        let (target, is_folder_in_place) = (&self.target, self.target.is_folder_of(checkpoint));
        let spool = Spool::lock(target, is_folder_in_place)?;
        let is_in_place = target.is_in_place(checkpoint.opened())?;
        if let Some(left) = leftover::journal(&spool, target)? {
            unsaved::check_committed(&left, &target.path)?;
        }
        if is_in_place {
            unsaved::check_not_converted(&target.path, checkpoint, &|_| false)?;
        }
        undo(&spool, target)?;
        spool.clear()?;
        let written = if is_folder_in_place {
            self.change_folder(checkpoint, &spool, progress)
        } else {
            self.replace_output(checkpoint, &spool, progress)
        };
        let error = match written {
            Ok(mut outcome) => {
                outcome.warnings.extend(checkpoint.overflow_warning());
                let is_in_place = is_in_place && outcome.effect == Effect::Written;
                return Ok(Done { outcome, spool, is_in_place });
            }
            // Both of these fail or find a journal once the source has begun to change.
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

    /// Makes it durable that OUT is about to become `result`.
    fn record(&self, spool: &Spool, head: Head, result: &Checkpoint) -> Result<()> {
        let (sources, edits) = (lasting_versions(result)?, self.words.clone().unwrap_or_default());
        let head = Head { sources, edits, is_conversion: true, ..head };
        Journal::create(&self.target.disk, spool.next_journal(), head, &[])?;
        self.target.disk.sync_folder(&spool.path)?;
        self.target.disk.sync_folder(folder_of(&spool.path))
    }

    fn replace_output(
        &self,
        checkpoint: &Checkpoint,
        spool: &Spool,
        progress: Progress<'_>,
    ) -> Result<Outcome> {
        let (target, source, new) = (&self.target, checkpoint.opened(), spool.output());
        let ours = self.check_output(source)?;
        Output::of(&revision_of(checkpoint), target)?.write(&new, target, progress)?;
        let mut outcome = Outcome::written(checkpoint, target);
        if ours.is_some() || (target.is_folder() && source.folder.is_some()) {
            outcome.warnings.extend(checkpoint.companions.outdated_warning(!target.is_folder()));
        }
        if ours.is_some() {
            self.check_no_overflow(checkpoint)?;
            let file = local::adopt(File::open(&new).context("open", &new)?, &target.path)?;
            let result = container::open_file(&file, &shown(&target.path))?;
            outcome.warnings.extend(stale_index::warnings(&target.path, source, &result));
            self.record(spool, Head { committed: Some(Stamp::of(&new)?), ..new_head() }, &result)?;
        }
        unsaved::check_no_dependents(&target.path, source, None)?;
        target.replace(&new, self.check_target(source, ours.as_ref())?)?;
        target.disk.sync_folder(folder_of(&target.path))?;
        Ok(outcome)
    }

    fn change_folder(
        &self,
        checkpoint: &Checkpoint,
        spool: &Spool,
        progress: Progress<'_>,
    ) -> Result<Outcome> {
        let (revision, site) = (revision_of(checkpoint), site(spool, &self.target));
        check_not_replaced(revision.source)?;
        let edit = FolderEdit::of(&revision, &self.target)?;
        if edit.is_empty() {
            return Ok(Outcome::nothing_written(&self.target.path));
        }
        let (replacement, result) = edit.write(&site, progress)?;
        self.check_no_overflow(checkpoint)?;
        self.record(spool, Head { replacement: Some(replacement.clone()), ..new_head() }, &result)?;
        in_place::check_files(revision.source)?;
        unsaved::check_no_dependents(&self.target.path, revision.source, None)?;
        replacement.add_hidden(&site)?;
        replacement.finish(&site)?;
        promote(spool, &self.target)?;
        let mut outcome = Outcome::written(checkpoint, &self.target);
        outcome.warnings.extend(checkpoint.companions.superseded.iter().map(|path| {
            format!("{0} no longer describes the weights, so it is now {0}.bak", shown(path))
        }));
        Ok(outcome)
    }
}

fn new_head() -> Head {
    Head::new(to_time(SystemTime::now()), Vec::new(), &[])
}

fn revision_of(checkpoint: &Checkpoint) -> Revision<'_> {
    Revision { repairs: true, ..Revision::of(checkpoint) }
}

fn check_not_replaced(source: &Checkpoint) -> Result<()> {
    let Some(path) = in_place::first_replaced(source)? else { return Ok(()) };
    let message = format!("{} was replaced after it was opened", shown(path));
    Err(Error::new(Kind::Os(libc::ESTALE), message).with_hint("open it again, and edit that"))
}
