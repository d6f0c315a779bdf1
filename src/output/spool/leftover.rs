//! What an earlier run has left in a spool, and how much of that is committed.

use std::path::Path;

use super::Spool;
use super::journal::LeftJournal;
use super::record::Record;
use crate::error::Result;
use crate::output::target::Target;

/// The journal in effect. After an interrupted commit, that is `journal.next` if OUT was replaced.
pub(crate) fn journal(spool: &Spool, target: &Target) -> Result<Option<LeftJournal>> {
    // For a folder in place, recovery has already promoted `journal.next` if it took effect.
    let next = LeftJournal::read_next(&spool.next_journal())?;
    let next = next.filter(|next| next.head.replacement.is_none());
    if let Some(fingerprints) = next.as_ref().and_then(|journal| journal.head.committed.as_ref())
        && fingerprints.matches(&target.path)?
        && !fingerprints.matches(&spool.output())?
    {
        return Ok(next);
    }
    LeftJournal::read(&spool.journal())
}

/// Whether OUT has all that a journal holds. Its companions may have been edited since.
pub(crate) fn is_all_committed(left: &LeftJournal, out: &Path) -> Result<bool> {
    match (left.records.iter().rfind(|record| record.is_change()), &left.head.committed) {
        (Some(Record::Committed), Some(fingerprints)) => fingerprints.has_same_weights(out),
        _ => Ok(false),
    }
}

/// Whether the journal holds staged changes, and is not just a conversion record.
pub(crate) fn has_changes(left: &LeftJournal) -> bool {
    !left.head.is_conversion && left.records.iter().any(Record::is_change)
}

pub(crate) fn has_uncommitted(left: &LeftJournal, out: &Path) -> Result<bool> {
    Ok(has_changes(left) && !is_all_committed(left, out)?)
}
