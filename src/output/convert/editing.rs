//! Making a source into the checkpoint that is written.

use std::borrow::Cow;
use std::path::Path;
use std::sync::Arc;

use crate::checkpoint::Checkpoint;
use crate::edit::{Edit, Edits, Findings};
use crate::error::{Error, Result};
use crate::output::packaging::Packaging;
use crate::source::OpenSettings;
use crate::storage::Location;

/// Applies the edits, and gives the result the names that it has in the output's format. Nothing at
/// `out` is taken for a companion.
pub(super) fn edited(
    mut source: Checkpoint,
    edits: &[Edit],
    opening: &OpenSettings,
    packaging: &Packaging,
    out: &Path,
) -> Result<(Arc<Checkpoint>, Findings)> {
    if packaging.takes_companions() {
        source = source.with_companions(&[out])?;
    }
    let mut findings = Findings::default();
    let mut checkpoint = Edits::open(edits, opening).apply_noting(source, &mut findings);
    if packaging.format.holds_a_model() {
        // After a mistake it would only fail in other words.
        Error::all(std::mem::take(&mut findings.mistakes))?;
        checkpoint = packaging.format.prepare(&checkpoint, &mut findings)?;
    }
    Ok((checkpoint, findings))
}

/// The folder that the checkpoint was opened from, and the output that would replace that.
pub(super) fn folder_of(checkpoint: &Checkpoint) -> Option<(&Location, &Path)> {
    let folder = checkpoint.origin.folder.as_ref()?;
    let file = checkpoint.origin.files().first()?;
    let depth = file.location().path.strip_prefix(&folder.path).ok()?.iter().count();
    Some((folder, file.home().ancestors().nth(depth)?))
}

/// Leaves out what an earlier run has written to `out`, if that is within the source's folder.
pub(super) fn without_companions_at<'a>(
    checkpoint: &'a Checkpoint,
    out: &Path,
) -> Cow<'a, Checkpoint> {
    let inside = folder_of(checkpoint.opened()).and_then(|(_, home)| out.strip_prefix(home).ok());
    let Some(inside) = inside.filter(|it| *it != Path::new("")) else {
        return Cow::Borrowed(checkpoint);
    };
    let mut rest = checkpoint.clone();
    Arc::make_mut(&mut rest.companions).entries.retain(|it| !it.relative.starts_with(inside));
    Cow::Owned(rest)
}

/// The reasons why no such files can be made of `checkpoint`.
pub(super) fn unwritable(checkpoint: &Checkpoint, packaging: &Packaging) -> Vec<Error> {
    let is_emptied = checkpoint.tensors.is_empty() && !checkpoint.opened().tensors.is_empty();
    let emptied = Error::invalid("no tensor is left").with_hint("select more, or drop fewer");
    is_emptied
        .then_some(emptied)
        .into_iter()
        .chain(packaging.format.check(checkpoint).err())
        .collect()
}
