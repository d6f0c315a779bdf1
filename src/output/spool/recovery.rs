//! Recovering from an interrupted commit in place, which can leave a folder half changed.

use std::path::Path;

use super::conversion_record::ConversionRecord;
use super::journal::LeftJournal;
use super::{NEXT_JOURNAL, Spool, Watcher, leftover};
use crate::error::{Context, Error, Kind, Result};
use crate::output::in_place::replacement::{Replacement, Site};
use crate::output::in_place::rollback::Rollback;
use crate::output::outcome::RESUME;
use crate::output::target::Target;
use crate::source::CommitMarker;
use crate::text::shown;

/// A callback that shows the user a message.
type Tell<'a> = &'a dyn Fn(&str);

pub(crate) fn site<'a>(spool: &Spool, target: &'a Target) -> Site<'a> {
    Site { disk: &*target.disk, folder: &target.path, store: spool.output() }
}

/// The replacement in `journal.next`, left by a commit that did not complete.
fn left_replacement(spool: &Spool, target: &Target) -> Result<Option<Replacement>> {
    let Some(LeftJournal { mut head, .. }) = LeftJournal::read_next(&spool.next_journal())? else {
        return Ok(None);
    };
    if let Some(replacement) = head.replacement.as_mut().filter(|_| head.version < 3) {
        replacement.infer_results(&site(spool, target), &head.sources)?;
    }
    Ok(head.replacement)
}

/// Finishes a commit that had begun to change a folder, or undoes it if the user has put the old
/// files back. This comes before the source is opened, which a half-changed folder does not allow.
pub(crate) fn finish_interrupted(target: &Target, warn: Tell<'_>) -> Result<()> {
    let Some(spool) = Spool::lock_if_interrupted(target)? else { return Ok(()) };
    finish_or_undo(&spool, target, warn)
}

fn finish_or_undo(spool: &Spool, target: &Target, tell: Tell<'_>) -> Result<()> {
    let Some(replacement) = left_replacement(spool, target)? else { return Ok(()) };
    let site = site(spool, target);
    let rollback = Rollback::of(&replacement, &site)?;
    if rollback.is_harmless() {
        return roll_back(&rollback, spool, target, tell);
    }
    if rollback.has_another_model()? {
        return Err(unfinished(Error::invalid("other weights have been put there since"), target));
    }
    replacement.finish(&site).map_err(|error| unfinished(error, target))?;
    promote(spool, target)?;
    tell(&format!("finished an interrupted commit to {}", shown(&target.path)));
    Ok(())
}

/// Renames a finished commit's `journal.next` to `journal`, and removes the old files.
pub(crate) fn promote(spool: &Spool, target: &Target) -> Result<()> {
    let next = spool.next_journal();
    target.disk.rename(&next, &spool.journal()).context("rename", &next)?;
    target.disk.sync_folder(&spool.path)?;
    target.disk.remove_if_there(&spool.output())
}

fn roll_back(
    rollback: &Rollback<'_>,
    spool: &Spool,
    target: &Target,
    tell: Tell<'_>,
) -> Result<()> {
    let aside = rollback.run()?;
    target.disk.remove_if_there(&spool.next_journal())?;
    target.disk.sync_folder(&spool.path)?;
    target.disk.remove_if_there(&spool.output())?;
    tell(&format!("undid an interrupted commit to {}", shown(&target.path)));
    if let Some(aside) = aside {
        tell(&format!(
            "something else had changed the folder since, and no file was deleted. \
             The commit's other files are in {}: remove that once the model is as you want it",
            shown(&aside)
        ));
    }
    Ok(())
}

fn abandon(spool: &Spool, target: &Target, tell: Tell<'_>) -> Result<()> {
    let Some(replacement) = left_replacement(spool, target)? else { return Ok(()) };
    let site = site(spool, target);
    let rollback = Rollback::of(&replacement, &site)?;
    if let Some(lost) = &rollback.lost
        && !rollback.is_harmless()
        && replacement.check_can_finish(&site).is_ok()
    {
        return Err(cannot_abandon(&format!("the old {} is gone", shown(lost)), target));
    }
    roll_back(&rollback, spool, target, tell)
}

fn cannot_abandon(cause: &str, target: &Target) -> Error {
    let out = shown(&target.path);
    Error::invalid(format!("the commit to {out} cannot be abandoned: {cause}"))
        .with_hint(format!("the new version is whole, and `safetfs recover {out}` accepts it"))
}

pub(crate) fn unfinished(error: Error, target: &Target) -> Error {
    let out = shown(&target.path);
    let abandon = format!("`safetfs recover {out} --abandon` undoes it, and loses no file");
    let error = error.during(format_args!("the commit to {out} is not finished"));
    match error.hint() {
        Some(_) => error.and_hint(&format!("then run this again; or {abandon}")),
        None if error.raw_os_error().is_some() => {
            error.with_hint(format!("run this again; or {abandon}"))
        }
        None => error.with_hint(abandon),
    }
}

/// Removes the hidden files of a commit that took no step, and fails if it took any. Call it before
/// removing `journal.next`, the only record of their names.
pub(crate) fn undo(spool: &Spool, target: &Target) -> Result<()> {
    let Some(replacement) = left_replacement(spool, target)? else { return Ok(()) };
    let site = site(spool, target);
    if replacement.has_begun(&site)? {
        let message = format!("a commit to {} was interrupted", shown(&target.path));
        return Err(Error::new(Kind::Os(libc::ESTALE), message).with_hint("run this again"));
    }
    replacement.clean_up(&site)
}

/// Finishes or abandons whatever was interrupted at `target`, and tells what became of it. Staged
/// changes that are not committed stay.
pub(crate) fn recover(target: &Target, abandons: bool, tell: Tell<'_>) -> Result<()> {
    let out = shown(&target.path);
    for is_inside in [true, false] {
        let Some(spool) = Spool::lock_if_there(target, is_inside)? else { continue };
        if abandons {
            abandon(&spool, target, tell)?;
        } else {
            finish_or_undo(&spool, target, tell)?;
        }
        let record = ConversionRecord::find(&spool.path, &target.path)?;
        let left = leftover::journal(&spool, target)?;
        if left.as_ref().map_or(Ok(false), |left| leftover::has_uncommitted(left, &target.path))? {
            tell(&format!("the changes staged for {out} are kept: {RESUME}"));
            continue;
        }
        let was_committed =
            left.is_some_and(|it| !it.head.is_conversion && it.head.committed.is_some());
        if abandons && (record.is_some() || was_committed) {
            return Err(cannot_abandon("it was complete", target));
        }
        if let Some(record) = record {
            let edits = record.edits();
            tell(&if record.is_certain {
                format!("{out} has {edits}: do not make them again")
            } else {
                format!("{out} seems to have {edits}, unless you have restored it since")
            });
        } else if was_committed {
            tell(&format!("{out} has all the changes that were staged for it"));
        }
        spool.remove()?;
    }
    remove_stray_marker(target)
}

/// Removes a commit marker whose spool someone has deleted, unless the folder is half changed.
fn remove_stray_marker(target: &Target) -> Result<()> {
    let folder = &target.path;
    let Some(marker) = CommitMarker::read(folder)? else { return Ok(()) };
    let path = CommitMarker::path_in(folder);
    if CommitMarker::is_locked(folder) {
        return Err(super::busy(folder));
    }
    if marker.is_mixed(folder, folder)? {
        return Err(Error::invalid(format!(
            "a commit to {} was interrupted, and the working folder that had its other files is gone",
            shown(folder)
        ))
        .with_hint(format!(
            "restore the folder from a backup, then remove {}, which lists the files in doubt",
            shown(&path)
        )));
    }
    target.disk.remove_if_there(&path)
}

/// Whether a commit to `out` was cut short, and no process is seeing to it.
pub(crate) fn was_interrupted(out: &Path) -> bool {
    let is_left = |spool: &Path| {
        let has_traces = spool.join(NEXT_JOURNAL).exists()
            || ConversionRecord::find(spool, out).is_ok_and(|record| record.is_some());
        has_traces && !Watcher::at(spool).is_ok_and(|it| it.is_some_and(|it| !it.has_ended()))
    };
    super::places(out).iter().any(|spool| is_left(spool))
        || (CommitMarker::path_in(out).exists() && !CommitMarker::is_locked(out))
}
