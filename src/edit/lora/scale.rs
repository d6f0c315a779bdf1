//! Whether an adapter says how strongly it is to be added.

use super::keys::{self, Key, KeyRole};
use super::settings;
use crate::checkpoint::{Checkpoint, Companion};
use crate::error::{Error, Result};
use crate::format::weights_name::ADAPTER_CONFIG;
use crate::model::LoadedNames;

pub(super) fn has_alphas(adapter: &Checkpoint) -> bool {
    let keys: Vec<_> = adapter.names().map(Key::parse).collect();
    let is_of_factors =
        |alpha: &Key| keys.iter().any(|it| it.role == KeyRole::Down && it.path == alpha.path);
    keys.iter().any(|key| key.role == KeyRole::Alpha && is_of_factors(key))
}

/// Fails if an adapter without settings leaves its scale, `lora_alpha / r`, unknown.
pub(super) fn check_scale_is_known(adapter: &Checkpoint, base: &LoadedNames<'_>) -> Result<()> {
    // Only diffusers takes a missing alpha to be the rank, and it names a component.
    let is_for_transformers = base.architecture.is_some_and(|it| it.class.is_some());
    let is_from_memory = |name: &str| {
        name.contains(".lora_A.default")
            || (is_for_transformers
                && name.contains(".lora_A.")
                && !name.starts_with("text_encoder"))
    };
    let needs_config = settings::is_of_peft(adapter)
        || adapter.names().any(is_from_memory)
        || adapter.names().any(keys::is_of_mlx)
        || adapter.companions.entries.iter().any(Companion::is_adapter_config);
    if has_alphas(adapter) || !needs_config {
        return Ok(());
    }
    Err(Error::invalid(format!("it has no {ADAPTER_CONFIG} of its own to give its scale"))
        .with_hint(
            "put that file beside it, or give the lora_alpha that it was trained with as --alpha",
        ))
}
