//! Finding the earlier work that replacing a checkpoint's files would spoil or repeat.

use std::path::Path;

use indexmap::IndexSet;

use super::conversion_record::ConversionRecord;
use super::journal::LeftJournal;
use super::leftover::has_uncommitted;
use super::registry;
use super::spool::{self, JOURNAL, Watcher};
use crate::checkpoint::Checkpoint;
use crate::error::{Error, Result, shown};
use crate::storage::BlobRef;

/// The paths that writing `checkpoint` to `out` replaces.
fn replaced<'a>(out: &'a Path, checkpoint: &'a Checkpoint) -> IndexSet<&'a Path> {
    let local = |file: &'a BlobRef| file.location().local_path();
    let files = checkpoint.origin.files().iter().filter_map(local);
    [out].into_iter().chain(files.filter(|file| file.starts_with(out))).collect()
}

/// Every OUT by which another run may know those paths: one of them, or a folder that they are in.
fn outputs_around<'a>(out: &'a Path, checkpoint: &'a Checkpoint) -> IndexSet<&'a Path> {
    if !out.exists() {
        return IndexSet::from([out]);
    }
    replaced(out, checkpoint).into_iter().flat_map(Path::ancestors).collect()
}

/// Fails if writing `checkpoint` to `out` would make staged changes unusable. Takes no lock.
pub(super) fn check_nothing_staged(out: &Path, checkpoint: &Checkpoint) -> Result<()> {
    for out in outputs_around(out, checkpoint) {
        for spool in spool::places(out) {
            let Ok(Some(watcher)) = Watcher::at(&spool) else { continue };
            if !watcher.has_ended() {
                return Err(spool::busy(out));
            }
            if let Some(left) = LeftJournal::read(&spool.join(JOURNAL))? {
                check_committed(&left, out)?;
            }
        }
    }
    check_no_dependents(out, checkpoint, None)
}

/// Fails if that would replace the source of a staging, other than the one in the spool `own`.
pub(super) fn check_no_dependents(
    out: &Path,
    checkpoint: &Checkpoint,
    own: Option<&Path>,
) -> Result<()> {
    if !out.exists() {
        return Ok(());
    }
    let replaced = replaced(out, checkpoint);
    // A folder that is not the source's is replaced with all that is in it.
    let is_whole = replaced.len() == 1;
    let is_replaced = |file: &Path| replaced.contains(file) || (is_whole && file.starts_with(out));
    for (file, entry) in registry::reading(is_replaced) {
        if Some(&*entry.spool) != own && entry.needs(&file)? {
            let (file, other) = (shown(&file), shown(&entry.output));
            return Err(Error::invalid(format!(
                "changes to {other} are staged over {file}, and could not be resumed without it"
            ))
            .with_hint(format!(
                "unmount the mount with that output, to commit them, or with --discard; if they \
                 were kept, mount it as before first. They are in {}",
                shown(&entry.spool)
            )));
        }
    }
    Ok(())
}

/// Fails if an interrupted conversion has already changed `out`, which is the source of
/// `checkpoint`. `is_same_job` says whether a record in the spool of `out` itself is this run's own.
pub(super) fn check_not_converted(
    out: &Path,
    checkpoint: &Checkpoint,
    is_same_job: &dyn Fn(&ConversionRecord) -> bool,
) -> Result<()> {
    for each in outputs_around(out, checkpoint) {
        // Another user's spool cannot be read, and is not about this user's runs.
        let readable = spool::places(each).into_iter().filter(|it| it.read_dir().is_ok());
        for spool in readable {
            if let Some(record) = ConversionRecord::find(&spool, each)?
                && !(each == out && is_same_job(&record))
            {
                return Err(record.refusal(each));
            }
        }
    }
    Ok(())
}

pub(super) fn check_committed(left: &LeftJournal, out: &Path) -> Result<()> {
    if !has_uncommitted(left, out)? {
        return Ok(());
    }
    Err(Error::invalid(format!("{} has staged changes that are not committed", shown(out)))
        .with_hint("mount it as before, then unmount to commit them, or with --discard"))
}
