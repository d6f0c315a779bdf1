//! Finding the staged changes that replacing a checkpoint's files would make unusable.

use std::path::Path;

use super::journal::{LeftJournal, Record};
use super::resume::is_all_committed;
use super::spool::{self, JOURNAL, NEXT_JOURNAL, Watcher};
use crate::error::{Error, Result, shown};

/// Takes no lock. A mount may know these files by another OUT: one of `replaced`, or a folder that
/// they are in.
pub(super) fn check_around<'a>(
    out: &'a Path,
    replaced: impl Iterator<Item = &'a Path>,
) -> Result<()> {
    let mut outputs = indexmap::IndexSet::from([out]);
    if out.exists() {
        outputs.extend(out.ancestors().chain(replaced.flat_map(Path::ancestors)));
    }
    for out in outputs {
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
    Ok(())
}

pub(super) fn check_committed(left: &LeftJournal, out: &Path) -> Result<()> {
    if !left.records.iter().any(Record::is_change) || is_all_committed(left, out)? {
        return Ok(());
    }
    Err(Error::invalid(format!("{} has staged changes that are not committed", shown(out)))
        .with_hint("mount it as before, then unmount to commit them, or with --discard"))
}

/// Whether a conversion in place got as far as its record, and did not end.
pub(super) fn was_interrupted(out: &Path) -> bool {
    let journals = spool::places(out).map(|spool| [JOURNAL, NEXT_JOURNAL].map(|n| spool.join(n)));
    let mut left = journals.iter().flatten().filter_map(|path| LeftJournal::read(path).ok()?);
    left.any(|left| left.head.is_conversion)
}
