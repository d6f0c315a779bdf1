//! HunyuanVideo keeps the scales of `NAME.pt` in `NAME_map.pt`.

use super::shards;
use crate::checkpoint::{Checkpoint, StoredIn};
use crate::error::{Error, Result};
use crate::storage::Location;
use crate::text::quoted;

/// Adds the scales of the map beside the weights, if there is one, as ComfyUI names them.
pub(super) fn with_its_map(mut checkpoint: Checkpoint) -> Result<Checkpoint> {
    let has_fp8 = checkpoint.tensors.values().any(|it| it.dtype().is_small_float());
    let map = checkpoint
        .origin
        .files()
        .first()
        .filter(|_| has_fp8 && checkpoint.origin.layout.is_foreign);
    let Some(at) = map.and_then(|file| map_beside(file.location())) else { return Ok(checkpoint) };
    if !matches!(checkpoint.origin.stored_in, StoredIn::File(_)) || !at.exists()? {
        return Ok(checkpoint);
    }
    let mut map = shards::open_file(&at)?;
    let named = std::mem::take(&mut map.tensors).into_iter().map(|(module, scale)| {
        let mut modules = [format!("module.{module}"), module.clone()].into_iter();
        let found = modules.find(|it| checkpoint.tensors.contains_key(&format!("{it}.weight")));
        let found = found.ok_or_else(|| {
            Error::invalid(format!(
                "{at} has a scale for {}, which the weights lack",
                quoted(&module)
            ))
            .with_hint("move that file away, if it is not of these weights")
        });
        Ok((format!("{}.scale_weight", found?), scale))
    });
    map.tensors = named.collect::<Result<_>>()?;
    let folder = checkpoint.origin.folder.take();
    let mut joined = shards::merge(vec![checkpoint, map])?;
    joined.origin.folder = folder;
    Ok(joined)
}

fn map_beside(weights: &Location) -> Option<Location> {
    Some(weights.beside(map_name(&weights.name())?))
}

pub(super) fn map_name(weights: &str) -> Option<String> {
    Some(format!("{}_map.pt", weights.strip_suffix(".pt")?))
}
