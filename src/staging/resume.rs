//! Starting a staging, in a new spool or by resuming one that an earlier daemon left.

use std::path::Path;
use std::sync::Arc;

use parking_lot::Mutex;

use super::Staging;
use super::directory::{Directory, DirectoryEntry};
use super::version_2::{check_no_patch_over_a_tie, has_edits, with_staged_dtypes};
use crate::checkpoint::{Checkpoint, StoredIn};
use crate::edit::Edit;
use crate::edit::words::to_text;
use crate::error::{Context, Error, Kind, Result};
use crate::format::names;
use crate::output::disk::fingerprints::Fingerprints;
use crate::output::in_place;
use crate::output::spool::head::{Head, lasting_versions};
use crate::output::spool::journal::{Journal, LeftJournal};
use crate::output::spool::leftover::{self, is_all_committed};
use crate::output::spool::record::Record;
use crate::output::spool::{Report, Spool, recovery, unsaved};
use crate::output::target::Target;
use crate::storage::folder_of;
use crate::text::shown;

/// What to do with the changes that an earlier mount has left. By default they are resumed.
#[derive(Clone, Copy, Default)]
pub(crate) struct LeftChanges {
    /// Drops those that are not committed.
    pub discard: bool,
    /// Fails rather than start from any of them, for a job that makes all its edits anew.
    pub no_resume: bool,
}

impl LeftChanges {
    /// Fails if these options forbid resuming `left`. `is_applied` says that whatever `left` has
    /// committed is in the source now.
    fn check(self, left: &LeftJournal, out: &Path, is_applied: bool) -> Result<()> {
        let name = shown(out);
        if self.no_resume && is_applied && is_in_source(left) {
            return Err(Error::invalid(format!(
                "an interrupted run had already committed its changes to {name}"
            ))
            .with_hint(format!(
                "run `safetfs recover {name}` to accept that, then make only the edits that it lacks"
            )));
        }
        if self.no_resume && is_applied && left.head.committed.is_some() {
            return Err(Error::invalid(format!(
                "an interrupted run had already committed some of its changes to {name}"
            ))
            .with_hint(
                "to go on from there, leave out --no-resume (`resume=True` in Python), and make \
                 only the edits that it lacks",
            ));
        }
        if self.no_resume && !self.discard {
            return Err(Error::invalid(format!(
                "an earlier run has left changes staged for {name}"
            ))
            .with_hint(
                "to start again, give --discard (`discard=True` in Python); to go on from them, \
                     leave out --no-resume (`resume=True`)",
            ));
        }
        Ok(())
    }
}

/// Whether the last thing that a staging in place did was to commit.
fn is_in_source(left: &LeftJournal) -> bool {
    matches!(left.records.iter().rfind(|record| record.is_change()), Some(Record::Committed))
}

impl Staging {
    /// Locks the spool, and starts or resumes a staging. `edits` are those already applied to
    /// `source`.
    pub fn start(
        source: &Arc<Checkpoint>,
        edits: &[Edit],
        target: Target,
        left_changes: LeftChanges,
        warn: &dyn Fn(&str),
    ) -> Result<Self> {
        let is_in_place = target.is_in_place(source)?;
        check_can_stage(source, edits, &target, is_in_place)?;
        let sources = lasting_versions(source)?;
        let is_folder_in_place = target.is_folder_of(source);
        let spool = Spool::lock(&target, is_folder_in_place)?;
        let mut fresh = Head::new(sources, edits);
        fresh.settings = settings_digest(source);
        let discard = left_changes.discard;
        let taken = (|| {
            if is_in_place {
                unsaved::check_not_converted(&target.path, source, &|_| false)?;
            }
            if is_folder_in_place {
                recovery::undo(&spool, &target)?;
                check_files_not_replaced(source)?;
            } else if is_in_place {
                check_not_replaced(&fresh, &target)?;
            }
            let mut left = match leftover::journal(&spool, &target) {
                Ok(left) => left.filter(leftover::has_changes),
                Err(error) if !discard => return Err(error),
                Err(_) => None,
            };
            if let Some(left) = &left {
                let is_applied = is_in_place && left.head.sources == fresh.sources;
                left_changes.check(left, &target.path, is_applied)?;
            }
            let is_dropping = left.take_if(|_| discard).is_some();
            // Changes that are already staged can always be resumed.
            if left.is_none() {
                target.check_name()?;
            }
            let head = left.as_ref().map_or(&fresh, |left| &left.head);
            if let Some(left) = left.as_ref().filter(|_| head.sources != fresh.sources) {
                return Err(other_source(&spool, &target, &left.records));
            }
            if !has_edits(head, &fresh.edits) {
                return Err(other_edits(&spool, &head.edits));
            }
            if let Some(left) = left.as_ref().filter(|_| head.version < 3) {
                check_no_patch_over_a_tie(source, edits, &left.records)?;
            }
            if head.settings.is_some() && head.settings != fresh.settings {
                return Err(other_settings(&spool));
            }
            if !is_folder_in_place
                && !left.as_ref().map_or(Ok(false), |left| is_all_committed(left, &target.path))?
            {
                target.check(head.our_output(is_in_place).as_ref())?;
            }
            if is_dropping {
                warn(&format!("discarded the changes staged in {}", shown(&spool.path)));
            }
            match left {
                Some(left) => left.take_over(&target.disk),
                None => Ok((begin(&spool, &target, fresh)?, Vec::new())),
            }
        })();
        let (journal, records) = taken.inspect_err(|_| {
            if [spool.journal(), spool.next_journal()]
                .iter()
                .all(|p| matches!(p.try_exists(), Ok(false)))
            {
                let _ = spool.remove();
            }
        })?;

        let source = &with_staged_dtypes(source, &records);
        let mut directory = Directory::new(source, journal.head.created);
        records.into_iter().try_for_each(|record| directory.apply(record)).map_err(|_| {
            Error::invalid(format!("{} names a file that it does not have", shown(&journal.path)))
                .with_hint("give --discard to drop the staged changes")
        })?;
        directory.restore_folders();
        spool.report(&Report::Mounted);
        let journal = Mutex::new(journal);
        let directory = Mutex::new(directory);
        let (commit_lock, resizing, syncing, released, has_ended) = Default::default();
        let staging = Self {
            target,
            is_in_place,
            spool,
            commit_lock,
            resizing,
            syncing,
            journal,
            directory,
            released,
            has_ended,
        };
        let cache = staging.disk().page_cache_id(&staging.spool.path);
        staging.recorder().record(Record::Start { cache })?;
        staging.settle()?;
        staging.fill_out_lost_data()?;
        if staging.has_changes() {
            warn(&format!("resumed the changes staged in {}", shown(&staging.spool.path)));
        }
        if let Err(error) = staging.target.check_writable() {
            warn(&error.report());
        }
        Ok(staging)
    }

    /// Pads with zeros any data file in doubt that a crash left short or missing, so that the user
    /// can read what survived.
    fn fill_out_lost_data(&self) -> Result<()> {
        let directory = self.directory.lock();
        let files = directory.files().map(|(_, entry)| &entry.file);
        let in_doubt = files.filter(|file| file.history.doubt.is_some());
        let lengths: Vec<_> =
            in_doubt.filter_map(|file| Some((file.data?, file.edits.last()?.end))).collect();
        drop(directory);
        for (data, length) in lengths {
            let file = self.spool.open_data(data)?;
            let path = self.spool.data(data);
            if file.metadata().context("inspect", &path)?.len() < length {
                self.disk().set_length(&file, length).context("write", &path)?;
            }
        }
        Ok(())
    }
}

fn check_can_stage(
    source: &Checkpoint,
    edits: &[Edit],
    target: &Target,
    is_in_place: bool,
) -> Result<()> {
    if let StoredIn::RawFiles { .. } = source.origin.stored_in {
        return Err(Error::invalid(
            "a mount or a folder of raw files cannot be the source of a staging",
        )
        .with_hint("give the checkpoint itself, or the mount's model/ folder"));
    }
    target.packaging.format.check(source)?;
    target.check_spares_operands(source)?;
    if !source.companions.unused_settings.is_empty() && !target.is_folder() {
        return Err(Error::usage("one file has no config to change")
            .with_hint("give a folder as the output"));
    }
    let refused = match target.packaging.max_shard_size {
        _ if !is_in_place => return Ok(()),
        Some(_) => "resharded in place by a mount",
        None if !edits.is_empty() => "both the source and the output of a mount with edits",
        None => return Ok(()),
    };
    Err(Error::usage(format!("{} cannot be {refused}", shown(&target.path)))
        .with_hint("`safetfs convert` does that in place; or give a new output"))
}

fn settings_digest(source: &Checkpoint) -> Option<String> {
    let settings = &source.history.settings_used;
    (!settings.is_empty()).then(|| names::digest(settings.join("\n").as_bytes()))
}

fn other_settings(spool: &Spool) -> Error {
    Error::invalid(format!(
        "the source's config has changed since the changes in {} were staged, in a setting that \
         decides what --dequantize or --lora computes",
        shown(&spool.path)
    ))
    .with_hint("put the config back as it was to resume them, or give --discard to drop them")
}

fn other_edits(spool: &Spool, edits: &[Edit]) -> Error {
    let words = to_text(edits);
    let edits = if edits.is_empty() { "no edits" } else { &words };
    Error::invalid(format!("the changes in {} were staged over other edits", shown(&spool.path)))
        .with_hint(format!("mount with {edits} to resume them, or give --discard to drop them"))
}

/// Fails if OUT is no longer the source that was opened. The daemon that had the spool until now
/// may have committed after we opened the source.
fn check_not_replaced(head: &Head, target: &Target) -> Result<()> {
    let now = Fingerprints::of(&target.path)?;
    if now.is_absent() || head.our_output(true) == Some(now) {
        return Ok(());
    }
    Err(replaced(&target.path))
}

fn check_files_not_replaced(source: &Checkpoint) -> Result<()> {
    in_place::first_replaced(source)?.map_or(Ok(()), |path| Err(replaced(path)))
}

fn replaced(path: &Path) -> Error {
    let message = format!("{} was replaced while it was being mounted", shown(path));
    Error::new(Kind::Os(libc::ESTALE), message).with_hint("mount it again")
}

fn begin(spool: &Spool, target: &Target, head: Head) -> Result<Journal> {
    let disk = &target.disk;
    let data = spool.data_folder();
    spool.clear()?;
    disk.create_folder(&data, 0o777).context("create", &data)?;
    let journal = Journal::create(disk, spool.journal(), head, &[])?;
    disk.sync_folder(&spool.path)?;
    disk.sync_folder(folder_of(&spool.path))?;
    Ok(journal)
}

/// The error for changes that were staged over a different source. It also symlinks the staged data
/// under its file names, so that the data can be used without that source.
fn other_source(spool: &Spool, target: &Target, records: &[Record]) -> Error {
    // With no source, records about its untouched files fail, but a failed rename must still remove
    // the file that it replaced.
    let mut directory = Directory::new(&Checkpoint::empty().into(), (0, 0));
    for record in records {
        if let (Err(_), Record::Rename { to, .. }) = (directory.apply(record.clone()), record) {
            let _ = directory.apply(Record::Remove { name: to.clone() });
        }
    }
    let folder = spool.links();
    let _ = target.disk.remove_if_there(&folder).map(|()| std::fs::create_dir(&folder));
    let mut partial = "";
    for (name, DirectoryEntry { file, .. }) in directory.files() {
        let Some(data) = file.data else { continue };
        let name = name.replace('/', "%2F");
        let is_whole = file.edits.gaps(&(0..file.size)).next().is_none();
        let name = if is_whole { name } else { format!("{name}.partial") };
        let _ = std::os::unix::fs::symlink(format!("../data/{data}"), folder.join(name));
        if !is_whole {
            partial = "; a .partial file has only the edited bytes, with holes between";
        }
    }
    Error::invalid(format!(
        "the changes staged in {} belong to another source, or to this one before it was changed",
        shown(&spool.path)
    ))
    .with_hint(format!(
        "mount the source as it was, with its time, --variant and any adapter or blend, to resume, or give --discard to drop them. The staged files \
         are in {}{partial}; the journal beside that lists renames and removals",
        shown(&folder)
    ))
}
