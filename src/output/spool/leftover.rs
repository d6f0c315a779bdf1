//! What an earlier run has left in a spool, and how much of that is committed.

use std::path::Path;

use super::Spool;
use super::journal::LeftJournal;
use super::record::Record;
use crate::error::Result;
use crate::output::target::Target;

/// The journal that counts. If a commit was cut short, that depends on whether it replaced OUT.
pub(crate) fn journal(spool: &Spool, target: &Target) -> Result<Option<LeftJournal>> {
    // That of a folder in place has already become the spool's journal, if it counts.
    let next = LeftJournal::read_next(&spool.next_journal())?;
    let next = next.filter(|next| next.head.replacement.is_none());
    if let Some(stamp) = next.as_ref().and_then(|journal| journal.head.committed.as_ref())
        && stamp.matches(&target.path)?
        && !stamp.matches(&spool.output())?
    {
        return Ok(next);
    }
    LeftJournal::read(&spool.journal())
}

/// Whether OUT has all that a journal holds. Its companions may have been edited since.
pub(crate) fn is_all_committed(left: &LeftJournal, out: &Path) -> Result<bool> {
    match (left.records.iter().rfind(|record| record.is_change()), &left.head.committed) {
        (Some(Record::Committed), Some(stamp)) => stamp.has_same_weights(out),
        _ => Ok(false),
    }
}

/// Whether it is that of a staging with changes, and not only the record of a change in place.
pub(crate) fn has_changes(left: &LeftJournal) -> bool {
    !left.head.is_conversion && left.records.iter().any(Record::is_change)
}

pub(crate) fn has_uncommitted(left: &LeftJournal, out: &Path) -> Result<bool> {
    Ok(has_changes(left) && !is_all_committed(left, out)?)
}
