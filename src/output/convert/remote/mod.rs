//! A conversion whose OUT is in a bucket or on the Hub. It writes nothing to the local disk.

mod overlap;
mod tasks;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use self::overlap::Overlap;
#[cfg(feature = "python")]
pub(crate) use self::tasks::do_task;
use super::conversion::{Conversion, Done, Forecast, Opened, SaveOptions, WrittenFile};
use super::editing::{edited, folder_of, unwritable, without_companions_at};
use crate::check;
use crate::checkpoint::{CONFIG, Checkpoint};
use crate::edit::{Edit, Findings};
use crate::error::{Error, Kind, Result};
use crate::format::weights_name::SHARD_DIGITS;
use crate::output::changes::Changes;
use crate::output::files::Output;
use crate::output::format;
use crate::output::outcome::Outcome;
use crate::output::packaging::Packaging;
use crate::output::sink::remote::{self, Occupant, RemoteSink, Replacement, Shard};
use crate::output::workers::Workers;
use crate::source::OpenSettings;
use crate::storage::cache::Pause;
use crate::storage::remote::Destination;
use crate::storage::{self, name_of};
use crate::tensor::content::{self, ContentRef, Progress};
use crate::text::{shown, some_of};

pub(super) struct RemoteConversion {
    destination: Destination,
    /// OUT's address, with no secret.
    out: PathBuf,
    packaging: Packaging,
    options: SaveOptions,
    /// Known once the checkpoint has been reviewed.
    plan: Option<Plan>,
    _cache: Pause,
}

struct Plan {
    output: Output,
    replacement: Replacement,
    is_in_place: bool,
}

impl RemoteConversion {
    pub fn new(out: &Path, options: &SaveOptions) -> Result<Self> {
        let destination =
            Destination::open(out).map_err(|it| about(&storage::without_secrets(out), it))?;
        let out = PathBuf::from(destination.address_of(&destination.key));
        let name = name_of(Path::new(&destination.key));
        let packaging = Packaging::new(&out, format::of_file(&name), options.max_shard_size)?;
        packaging.check_name(&name)?;
        Ok(Self {
            destination,
            out,
            packaging,
            options: options.clone(),
            plan: None,
            _cache: Pause::begin(),
        })
    }

    fn about(&self, error: Error) -> Error {
        about(&self.out, error)
    }

    fn output(&self, checkpoint: &Checkpoint) -> Result<Output> {
        let shards = self.packaging.split(checkpoint, &name_of(&self.out))?;
        if shards.is_empty() {
            Output::of(checkpoint, &self.packaging)
        } else {
            Ok(Output::of_set(shards))
        }
    }

    /// The key that the output's paths start from. A set of shards lies beside OUT.
    fn root_of(&self, output: &Output) -> String {
        let key = &self.destination.key;
        if self.packaging.is_folder || output.files().len() == 1 {
            return key.clone();
        }
        key.rsplit_once('/').unwrap_or_default().0.to_owned()
    }

    /// The output's files by their keys.
    fn files_of(&self, output: &Output) -> Result<Vec<(String, ContentRef)>> {
        let root = self.root_of(output);
        let keyed =
            |(path, file): (&Path, &ContentRef)| Ok((remote::key_of(&root, path)?, file.clone()));
        output.files().into_iter().map(keyed).collect()
    }

    /// Runs the checks and returns the forecast. Fails with `mistakes` and any further errors.
    fn review(
        &mut self,
        checkpoint: &Checkpoint,
        occupant: Occupant,
        mut mistakes: Vec<Error>,
    ) -> Result<Forecast> {
        // After a mistake, the edits have not made what was asked for.
        if mistakes.is_empty() {
            let source = checkpoint.opened();
            let is_source = source.own_files().any(|it| it.home() == self.out)
                || (self.packaging.is_folder
                    && folder_of(source).is_some_and(|it| it.1 == self.out));
            mistakes = self.packaging.problems(
                checkpoint,
                is_source.then_some(&self.out),
                self.options.allow,
            );
        }
        mistakes.extend(unwritable(checkpoint, &self.packaging));
        Error::all(mistakes)?;
        let plan = self.plan(checkpoint, occupant)?;
        let destination = &self.destination;
        let files = self.files_of(&plan.output)?.into_iter().map(|(key, content)| {
            remote::check_size(destination, &content).map_err(|it| self.about(it))?;
            Ok(WrittenFile {
                path: destination.address_of(&key),
                nbytes: content.len(),
                nbytes_to_send: Some(remote::bytes_to_send(destination, &content)),
            })
        });
        let files = files.collect::<Result<_>>()?;
        let removed =
            plan.replacement.removed.iter().map(|key| destination.address_of(key)).collect();
        self.plan = Some(plan);
        Ok(Forecast { files, removed, room: None })
    }

    fn plan(&mut self, checkpoint: &Checkpoint, mut occupant: Occupant) -> Result<Plan> {
        let checkpoint = &*without_companions_at(checkpoint, &self.out);
        let mut output = self.output(checkpoint)?;
        occupant.read_indexes(&self.destination, &self.files_of(&output)?)?;
        if self.packaging.is_folder && !self.destination.is_atomic() {
            // A reader with the old index must never find a new shard under an old name.
            let usual = occupant.clash(&self.files_of(&output)?);
            self.packaging.shard_digits = SHARD_DIGITS + 1;
            let wider = self.output(checkpoint)?;
            if occupant.clash(&self.files_of(&wider)?) < usual {
                output = wider;
            } else {
                self.packaging.shard_digits = SHARD_DIGITS;
            }
            if occupant.clash(&self.files_of(&output)?).0 {
                return Err(Error::invalid("new shards would take the names of old ones")
                    .with_hint("give another --max-shard-size, or a new folder"));
            }
        }
        let files = self.files_of(&output)?;
        let mut replacement = if self.packaging.is_folder {
            Replacement::of_folder(&self.destination, occupant, &files)?
        } else {
            Replacement::of_files(&self.destination, &files, self.options.force)?
        };
        let is_in_place = Overlap::new(&self.destination, &files, &replacement)
            .check(checkpoint, self.packaging.is_folder)?;
        if is_in_place && self.packaging.is_folder {
            let own =
                checkpoint.opened().own_files().filter_map(|it| self.destination.key_of(it.home()));
            replacement.spare_weights_besides(&own.collect::<Vec<_>>());
            let companions = &checkpoint.companions;
            for path in companions.removed.iter().chain(&companions.superseded) {
                replacement.remove(remote::key_of(&self.destination.key, path)?, &files);
            }
        }
        if self.packaging.is_folder && !self.options.allow.mismatch {
            self.check_config_that_stays(checkpoint, &files, &replacement)?;
        }
        Ok(Plan { output, replacement, is_in_place })
    }

    /// Fails if the weights bring no config, and the one that is there does not describe them.
    fn check_config_that_stays(
        &self,
        checkpoint: &Checkpoint,
        files: &[(String, ContentRef)],
        replacement: &Replacement,
    ) -> Result<()> {
        let key = remote::key_of(&self.destination.key, Path::new(CONFIG))?;
        let is_replaced = files.iter().any(|(new, _)| *new == key);
        if is_replaced || replacement.removed.contains(&key) || !replacement.seen.contains_key(&key)
        {
            return Ok(());
        }
        let config = content::bytes(self.destination.read(&key)?);
        Error::all(check::disagreements_with(checkpoint, config)?).map_err(|error| {
            self.about(error.during("the weights would get the config that is there"))
                .with_hint("give a source that has its config, or a new folder")
        })
    }

    fn occupant(&self) -> Result<Occupant> {
        if !self.packaging.is_folder {
            return Ok(Occupant::default());
        }
        let occupant = Occupant::of_folder(&self.destination).map_err(|it| self.about(it))?;
        if !self.options.force && !occupant.is_vacant() {
            return Err(Error::invalid(format!("the output {} is not empty", shown(&self.out)))
                .with_hint(
                    "choose a new folder, or give --force to replace the model that is there",
                ));
        }
        Ok(occupant)
    }

    fn write(
        &self,
        checkpoint: &Checkpoint,
        workers: Option<&dyn Workers>,
        progress: Progress<'_>,
    ) -> Result<Done> {
        let plan = self.plan.as_ref().ok_or_else(|| Error::invalid("nothing is planned"))?;
        let _permit = self.options.allow.permit(checkpoint);
        let hand_out = |shards: Vec<Shard>| {
            workers.map(|it| it.start(shards.into_iter().map(|it| self.task(it)).collect()))
        };
        let mut sink = RemoteSink::new(
            &self.destination,
            self.root_of(&plan.output),
            &plan.replacement,
            &hand_out,
        );
        plan.output.write_to(&mut sink, progress).map_err(|it| self.about(it))?;
        Ok(Done { outcome: self.outcome(checkpoint), spool: None, is_in_place: false })
    }
}

fn about(out: &Path, error: Error) -> Error {
    if error.kind == Kind::Interrupted {
        return error;
    }
    error.during(format_args!("cannot write {}", shown(out)))
}

impl Conversion for RemoteConversion {
    fn open(
        &mut self,
        sources: &[&Path],
        opening: &OpenSettings,
        edits: &[Edit],
        _: bool,
        warn: &dyn Fn(&str),
    ) -> Result<Opened> {
        let occupant = self.occupant()?;
        let source = Checkpoint::open_with(sources, opening)?;
        source.warnings.iter().for_each(|warning| warn(warning));
        let (checkpoint, findings) = edited(source, edits, opening, &self.packaging, &self.out)?;
        let forecast = self.review(&checkpoint, occupant, findings.mistakes)?;
        Ok(Opened::Ready { checkpoint, forecast, warnings: findings.warnings })
    }

    fn run(&self, checkpoint: &Checkpoint, progress: Progress<'_>) -> Result<Done> {
        self.write(checkpoint, None, progress)
    }

    fn save(
        &mut self,
        checkpoint: &Arc<Checkpoint>,
        workers: Option<&dyn Workers>,
        progress: Progress<'_>,
    ) -> Result<Done> {
        let occupant = self.occupant()?;
        let mut findings = Findings::default();
        let checkpoint = self.packaging.format.prepare(checkpoint, &mut findings)?;
        self.review(&checkpoint, occupant, findings.mistakes)?;
        let mut done = self.write(&checkpoint, workers, progress)?;
        done.outcome.warnings.append(&mut findings.warnings);
        Ok(done)
    }

    fn changes(&self, checkpoint: &Checkpoint) -> Changes {
        Changes::of(checkpoint)
    }

    fn outcome(&self, checkpoint: &Checkpoint) -> Outcome {
        let mut warnings = Vec::new();
        if let Some(plan) = self.plan.as_ref().filter(|_| self.packaging.is_folder) {
            warnings.extend(checkpoint.companions.warnings(plan.is_in_place));
            let removed = Some(plan.replacement.removed_companions()).filter(|it| !it.is_empty());
            warnings.extend(
                removed
                    .map(|it| format!("these files go with the earlier model: {}", some_of(&it))),
            );
            let others = Some(&plan.replacement.other_weights).filter(|it| !it.is_empty());
            warnings.extend(others.map(|it| {
                format!("other weights in the output stay as they were: {}", some_of(it))
            }));
        }
        Outcome::written_to(checkpoint, &self.out, warnings)
    }
}
