//! Checks that writing an output will not invalidate staged changes or repeat a conversion.

use std::path::{Path, PathBuf};

use indexmap::{IndexMap, IndexSet};

use super::conversion_record::ConversionRecord;
use super::journal::LeftJournal;
use super::leftover::has_uncommitted;
use super::{JOURNAL, NEXT_JOURNAL, Watcher, registry};
use crate::checkpoint::Checkpoint;
use crate::error::{Error, Result};
use crate::storage::{BlobRef, PathState};
use crate::text::shown;

/// The paths that writing `checkpoint` to `out` replaces.
fn replaced<'a>(out: &'a Path, checkpoint: &'a Checkpoint) -> IndexSet<&'a Path> {
    let local = |file: &'a BlobRef| file.location().local_path();
    let files = checkpoint.origin.files().iter().filter_map(local);
    [out].into_iter().chain(files.filter(|file| file.starts_with(out))).collect()
}

/// The outputs through which another run could cover the replaced paths: the paths and their
/// parents.
fn outputs_around<'a>(out: &'a Path, checkpoint: &'a Checkpoint) -> IndexSet<&'a Path> {
    if !out.exists() {
        return IndexSet::from([out]);
    }
    replaced(out, checkpoint).into_iter().flat_map(Path::ancestors).collect()
}

/// Fails if writing `checkpoint` to `out` would make staged changes unusable. Takes no lock.
pub(crate) fn check_nothing_staged(out: &Path, checkpoint: &Checkpoint) -> Result<()> {
    for out in outputs_around(out, checkpoint) {
        for spool in super::places(out) {
            let Ok(Some(watcher)) = Watcher::at(&spool) else { continue };
            if !watcher.has_ended() {
                return Err(super::busy(out));
            }
            if let Some(left) = LeftJournal::read(&spool.join(JOURNAL))? {
                check_committed(&left, out)?;
            }
        }
    }
    check_no_dependents(out, checkpoint, None)
}

/// Fails if writing to `out` would replace the source of a staging, other than the one in the spool
/// `own`.
pub(crate) fn check_no_dependents(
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
            return Err(staged_over(&file, &entry.output, &entry.spool));
        }
    }
    for (spool, output) in unregistered_spools(out, checkpoint) {
        // Another user's spool cannot be read, and is skipped.
        let left = LeftJournal::read(&spool.join(JOURNAL)).ok().flatten();
        let Some(left) = left.filter(|_| Some(&*spool) != own) else { continue };
        if !has_uncommitted(&left, &output)? {
            continue;
        }
        for file in &replaced {
            if matches!(PathState::at(file)?, PathState::File(now) if left.head.sources.contains(&now))
            {
                return Err(staged_over(file, &output, &spool));
            }
        }
    }
    Ok(())
}

/// The spools near `out` that the registry lacks, each with its output: those of stagings in place,
/// those that have been moved with their folder, and those of an earlier release.
fn unregistered_spools(out: &Path, checkpoint: &Checkpoint) -> IndexMap<PathBuf, PathBuf> {
    let around = outputs_around(out, checkpoint).into_iter();
    let own = around.flat_map(|each| super::places(each).map(|spool| (spool, each.to_owned())));
    // Search far enough up to reach the parent of a pipeline's folder from a component's file.
    let folders = out.ancestors().skip(1).take(if out.is_dir() { 2 } else { 3 });
    let all = own.chain(folders.flat_map(super::all_in));
    all.filter(|(spool, _)| spool.exists() && !registry::has(spool)).collect()
}

fn staged_over(file: &Path, output: &Path, spool: &Path) -> Error {
    let file = shown(file);
    let output = shown(output);
    Error::invalid(format!(
        "changes to {output} are staged over {file}, or a mount is open for them"
    ))
    .with_hint(format!(
        "they could not be resumed without it. Unmount the mount with that output, to commit \
             them, or with --discard; if they were kept, mount it as before first. They are in {}",
        shown(spool)
    ))
}

/// Fails if an interrupted conversion has already changed `out`, which is the source of
/// `checkpoint`. `is_same_job` says whether a record in the spool of `out` itself is this run's
/// own.
pub(crate) fn check_not_converted(
    out: &Path,
    checkpoint: &Checkpoint,
    is_same_job: &dyn Fn(&ConversionRecord) -> bool,
) -> Result<()> {
    for each in outputs_around(out, checkpoint) {
        // Another user's spool cannot be read, and is not about this user's runs.
        let readable = super::places(each).into_iter().filter(|it| it.read_dir().is_ok());
        for spool in readable {
            if let Some(record) = ConversionRecord::find(&spool, each)?
                && !(each == out && is_same_job(&record))
            {
                return Err(record.refusal(each));
            }
            // An interrupted commit to `out` itself has been finished or undone by now.
            if each != out && spool.join(NEXT_JOURNAL).exists() && spool.parent() == Some(each) {
                let each = shown(each);
                return Err(Error::invalid(format!("a commit to {each} is not finished"))
                    .with_hint(format!("wait for it to end, or run `safetfs recover {each}`")));
            }
        }
    }
    Ok(())
}

pub(crate) fn check_committed(left: &LeftJournal, out: &Path) -> Result<()> {
    if !has_uncommitted(left, out)? {
        return Ok(());
    }
    Err(Error::invalid(format!("{} has staged changes that are not committed", shown(out)))
        .with_hint("mount it as before, then unmount to commit them, or with --discard"))
}
