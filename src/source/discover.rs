//! Deciding what a SOURCE is, and which checkpoint a folder means.

use std::sync::Arc;

use super::candidates::Candidates;
use super::{hub_cache, pipeline, shards};
use crate::checkpoint::Checkpoint;
use crate::container;
use crate::error::Result;
use crate::storage::Location;

/// `variant` chooses among the weights of a model's folder. Other sources offer no choice.
pub(super) fn open(source: &Location, variant: Option<&str>) -> Result<Checkpoint> {
    if !source.is_folder() {
        return shards::open_file(source);
    }
    if let Some(checkpoint) = container::open_folder(source) {
        return checkpoint;
    }
    let folder = hub_cache::snapshot(source)?.unwrap_or_else(|| source.clone());
    let checkpoint = open_folder(&folder, variant)?;
    Ok(Checkpoint { folder: Some(folder.resolved()?), ..checkpoint })
}

/// The top-level weights, or failing those the subfolders that the folder lists as its parts.
fn open_folder(folder: &Location, variant: Option<&str>) -> Result<Checkpoint> {
    let (found, parts) = (Candidates::of(folder)?, pipeline::Parts::of(folder));
    let Some(mut checkpoint) = found.open(variant)? else {
        return pipeline::open(folder, parts?, variant)?.ok_or_else(|| found.refusal(variant));
    };
    match parts {
        Ok(parts) => Arc::make_mut(&mut checkpoint.layout).companion_folders.extend(parts.folders),
        Err(error) => checkpoint.warnings.push(format!(
            "the weights in subfolders are left out until this is repaired: {error}"
        )),
    }
    Ok(checkpoint)
}
