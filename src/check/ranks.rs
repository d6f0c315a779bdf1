//! Whether a source has the pieces of all its ranks.

use super::sizes;
use crate::checkpoint::{Checkpoint, UncountedRanks};
use crate::error::{Error, Result};
use crate::model::Model;
use crate::text::counted;

/// Why a checkpoint's files are, or may be, only a part of a model.
pub(crate) fn incompleteness(checkpoint: &Checkpoint) -> Result<Option<Error>> {
    let origin = &checkpoint.origin;
    let Some(ranks) = origin.uncounted.as_ref().filter(|_| origin.incomplete.is_none()) else {
        return Ok(origin.incomplete.clone());
    };
    if config_shows_all(checkpoint.opened(), ranks)? {
        return Ok(None);
    }
    let found = ranks.found;
    let message = format!(
        "the files of {} are here, and they do not record whether the job had more",
        counted(found, "rank")
    );
    let cure = format!("if it had {found}, give --ranks {found} (`ranks=` in Python)");
    Ok(Some(Error::invalid(message).with_hint(cure)))
}

/// Whether the config gives the length of an axis that all the ranks share, and all lengths fit.
fn config_shows_all(source: &Checkpoint, ranks: &UncountedRanks) -> Result<bool> {
    let model = Model::of(source)?;
    let is_stated = |(name, axis): &(String, usize)| {
        model.part_of(name).is_some_and(|(part, name)| sizes::is_stated(part, name, *axis))
    };
    let fits = model.parts.iter().all(|it| sizes::mismatches(it, &it.architecture).is_empty());
    Ok(fits && ranks.split_axes.iter().any(is_stated))
}
