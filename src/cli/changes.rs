//! Listing what an output will have that its source has not.

use std::io;

use crate::output::changes::Changes;

/// How many of each kind are listed.
const SHOWN: usize = 20;

/// Lists the changes by calling `line` with a label and a text for each.
pub(super) fn describe(
    changes: &Changes,
    line: &mut dyn FnMut(&str, &str) -> io::Result<()>,
) -> io::Result<()> {
    list("added", changes.added.iter().cloned(), line)?;
    list("removed", changes.removed.iter().cloned(), line)?;
    list("renamed", changes.renamed.iter().map(|(old, new)| format!("{old} -> {new}")), line)?;
    list("changed", changes.changed.iter().cloned(), line)?;
    list("changed", changes.companions.iter().map(|path| format!("companions/{path}")), line)?;
    if changes.metadata { line("changed", "the metadata") } else { Ok(()) }
}

pub(super) fn list(
    label: &str,
    texts: impl ExactSizeIterator<Item = String>,
    line: &mut dyn FnMut(&str, &str) -> io::Result<()>,
) -> io::Result<()> {
    let more = texts.len().saturating_sub(SHOWN);
    texts.take(SHOWN).try_for_each(|text| line(label, &text))?;
    if more > 0 { line(label, &format!("and {more} more; --json lists them all")) } else { Ok(()) }
}
