//! Layers that use what an earlier one has computed, and have to go on finding it.

use std::collections::HashMap;

use serde::Deserialize;
use serde_json::Value;

use super::{Moves, cannot_follow};
use crate::error::{Error, Result};

/// Whether each entry could name its own layer or an earlier one, and they are not only flags.
pub(super) fn may_be_layer_numbers(list: &Value) -> bool {
    let numbers = Vec::<u64>::deserialize(list).unwrap_or_default();
    numbers.iter().any(|&it| it > 1) && numbers.iter().zip(0..).all(|(&it, own)| it <= own)
}

/// Has each layer read the cache of the latest copy of the layer whose cache it read.
pub(super) fn new_sources(moves: &Moves<'_>, path: &str, list: &Value) -> Result<Value> {
    let mut latest = HashMap::new();
    let new_source = |(old, new): (u64, u64)| {
        latest.insert(old, new);
        let source = list[old as usize].as_u64().ok_or_else(|| cannot_follow(path))?;
        latest.get(&source).copied().ok_or_else(|| {
            Error::invalid(format!("by {path}, layer {old} reads the cache of layer {source}"))
                .with_hint(format!("keep layer {source} before it"))
        })
    };
    moves.pairs().map(new_source).collect()
}

/// In a list such as `indexer_types`, a layer that is `shared` uses the last one that is not. Fails if
/// that would become another.
pub(super) fn check_shared(moves: &Moves<'_>, path: &str, list: &Value) -> Result<()> {
    let is_shared = |old: u64| list[old as usize] == "shared";
    let mut latest = None;
    for &old in moves.kept {
        let Some(source) = (0..=old).rfind(|&it| !is_shared(it)) else { continue };
        if source == old {
            latest = Some(old);
        } else if latest != Some(source) {
            let message = format!("by {path}, layer {old} shares what layer {source} computes");
            return Err(Error::invalid(message).with_hint(format!(
                "keep layer {source} before it, with only shared layers between them"
            )));
        }
    }
    Ok(())
}
