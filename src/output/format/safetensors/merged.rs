//! The weights of a mount's `model/`: one file for each component, or shards where one header
//! cannot hold it.

use std::path::PathBuf;
use std::sync::Arc;

use super::weights::{Member, Shard, by_component, by_file, metadata_change, named};
use super::{file_names, serialize};
use crate::checkpoint::{Checkpoint, Component};
use crate::error::{Error, Result};
use crate::format::metadata::MetadataChange;
use crate::format::weights_name::SHARD_DIGITS;
use crate::tensor::content::{self, ContentRef};

/// The merged weights files by path, with block-quantized tensors decoded. A file that cannot be
/// built has an error in place of its content.
pub(crate) fn merged_weights(checkpoint: &Arc<Checkpoint>) -> Vec<(PathBuf, Result<ContentRef>)> {
    if !checkpoint.block_tensors().is_empty() {
        return merged_weights(&checkpoint.decoded().into());
    }
    if let Ok(Some(renamed)) = file_names::for_loaders(checkpoint, false) {
        return merged_weights(&renamed.into());
    }
    let parts = by_component(checkpoint);
    let change = metadata_change(checkpoint);
    let mut files = Vec::new();
    let mut first = 0;
    for (number, component) in checkpoint.origin.layout.components.iter().enumerate() {
        let parts = parts.as_ref().map_err(Error::clone);
        match parts.and_then(|parts| merged(checkpoint, component, &parts[number], first, &change))
        {
            Ok(made) => files.extend(made.into_iter().map(|(path, file)| (path, Ok(file)))),
            Err(error) => files.push((component.path(component.naming().file()), Err(error))),
        }
        first += component.len();
    }
    files
}

fn merged(
    checkpoint: &Checkpoint,
    component: &Component,
    members: &[Member<'_>],
    first: usize,
    change: &MetadataChange<'_>,
) -> Result<Vec<(PathBuf, ContentRef)>> {
    // An unedited file that conforms to the format is served unchanged.
    let (stored, metadata) = match &component.files[..] {
        _ if component.name.is_empty() => {
            (checkpoint.origin.as_safetensors.as_ref(), checkpoint.metadata.clone())
        }
        [only] if only.conforms => (Some(&only.blob), change.apply(component.metadata.as_ref())),
        _ => (None, change.apply(component.metadata.as_ref())),
    };
    let whole = match stored.filter(|_| !checkpoint.is_edited()) {
        Some(file) => Ok(content::stored(file)),
        None => serialize::canonical(metadata.as_deref(), named(members)),
    };
    match whole {
        Ok(file) => Ok(component.as_one_file(file, members, SHARD_DIGITS)),
        Err(error) if members.is_empty() => Err(error),
        Err(_) => {
            let groups = by_file(checkpoint, component, members, first);
            Ok(component.as_shards(&within_header_limit(component, &groups, change)?, SHARD_DIGITS))
        }
    }
}

/// Builds shards whose headers fit the size limit. It starts from the source's shards, and halves
/// any whose header has grown too large.
fn within_header_limit<'a>(
    component: &Component,
    groups: &[Vec<Member<'a>>],
    change: &MetadataChange<'_>,
) -> Result<Vec<Shard<'a>>> {
    let mut shards = Vec::new();
    for (number, group) in groups.iter().enumerate().filter(|(_, group)| !group.is_empty()) {
        let own = component.files.get(number).map_or(&component.metadata, |file| &file.metadata);
        let metadata = change.apply(own.as_ref());
        let mut waiting = vec![&group[..]];
        while let Some(run) = waiting.pop() {
            match serialize::canonical(metadata.as_deref(), named(run)) {
                Ok(file) => shards.push((file, run.to_vec())),
                // If a quarter does not fit either, the cause is the metadata that each piece
                // repeats.
                Err(error) if run.len() <= group.len().div_ceil(4) => return Err(error),
                Err(_) => waiting.extend([&run[run.len() / 2..], &run[..run.len() / 2]]),
            }
        }
    }
    Ok(shards)
}
