//! A repository in the Hugging Face cache: `models--org--name`.

use std::fmt::Write as _;

use crate::error::{Error, Result};
use crate::format::json;
use crate::storage::Location;
use crate::tensor::content;
use crate::text::quoted;

/// The snapshot to open, if `folder` is such a repository: that of `refs/main`, or the only one.
pub(super) fn snapshot(folder: &Location) -> Result<Option<Location>> {
    let snapshots = folder.join("snapshots");
    let main = folder.join("refs/main");
    let is_named = |at: &Location| at.name().starts_with("models--");
    if !snapshots.is_folder() || !(is_named(folder) || is_named(&folder.resolved()?)) {
        return Ok(None);
    }
    let mut all = snapshots.list()?;
    all.retain(|each| each.is_folder() && !each.name().starts_with('.'));
    let cause = if main.is_missing() {
        if all.len() == 1 {
            return Ok(all.pop());
        }
        format!("{folder} has no refs/main to choose a snapshot")
    } else {
        let text =
            content::stored(&main.open()?).read_json(|bytes| Ok(json::decode(bytes)?.into_owned()));
        let text = text.map_err(|unusable| unusable.about(&main))?;
        if let Some(named) = all.iter().find(|each| each.name() == text.trim()) {
            return Ok(Some(named.clone()));
        }
        format!("{main} names the snapshot {}, which is not there", quoted(text.trim()))
    };
    let mut hint = "download the model again".to_owned();
    if !all.is_empty() {
        hint += ", or give the snapshot that you mean:";
    }
    for each in &all {
        let _ = write!(hint, "\n  {each}");
    }
    Err(Error::invalid(cause).with_hint(hint))
}
