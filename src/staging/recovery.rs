//! What a commit in place to a folder adds to any other: it can be left half done.

use super::journal::LeftJournal;
use super::spool::Spool;
use crate::error::{Context, Error, Kind, Result, shown};
use crate::write::replacement::{Replacement, Site};
use crate::write::target::Target;

pub(super) fn site<'a>(spool: &Spool, target: &'a Target) -> Site<'a> {
    Site { disk: &*target.disk, folder: &target.path, store: spool.output() }
}

/// That of a commit whose journal has not yet become the spool's.
fn left_replacement(spool: &Spool) -> Result<Option<Replacement>> {
    Ok(LeftJournal::read_next(&spool.next_journal())?.and_then(|next| next.head.replacement))
}

/// Finishes a commit that had begun to change a folder. This comes before the source is opened,
/// since shards that are half replaced may not make a checkpoint.
pub(crate) fn finish_interrupted(target: &Target, warn: &dyn Fn(&str)) -> Result<()> {
    let Some(spool) = Spool::lock_if_interrupted(target)? else { return Ok(()) };
    let site = site(&spool, target);
    match left_replacement(&spool)? {
        Some(replacement) if replacement.has_begun(&site)? => replacement
            .finish(&site)
            .map_err(|error| unfinished(error, target).and_hint("then run this again"))?,
        _ => return Ok(()),
    }
    let next = spool.next_journal();
    target.disk.rename(&next, &spool.journal()).context("rename", &next)?;
    target.disk.sync_folder(&spool.path)?;
    warn(&format!("finished an interrupted commit to {}", shown(&target.path)));
    Ok(())
}

pub(super) fn unfinished(error: Error, target: &Target) -> Error {
    error.during(format_args!("the commit to {} is not finished", shown(&target.path)))
}

/// Takes the hidden files of a commit that never began out of the folder. It must come before the
/// next journal is removed, which alone knows their names.
pub(super) fn undo(spool: &Spool, target: &Target) -> Result<()> {
    let Some(replacement) = left_replacement(spool)? else { return Ok(()) };
    let site = site(spool, target);
    if replacement.has_begun(&site)? {
        let message = format!("a commit to {} was interrupted", shown(&target.path));
        return Err(Error::new(Kind::Os(libc::ESTALE), message).with_hint("mount it again"));
    }
    replacement.remove_hidden(&site)
}
