//! Keeping `config.json` true to the weights.

use std::sync::Arc;
use std::time::SystemTime;

use crate::checkpoint::{Checkpoint, Component};
use crate::error::Result;
use crate::format::config::Config;
use crate::format::dtype::Dtype;
use crate::format::json;
use crate::tensor::content;

/// The key of a model's dtype, and its older name.
const DTYPE_KEYS: [&str; 2] = ["dtype", "torch_dtype"];

/// Applies `change` to a component's `config.json`. A config that is not among the companions, or
/// is shared with other weights, is only marked as outdated.
pub(super) fn change(
    checkpoint: &mut Checkpoint,
    component: &Component,
    change: impl FnOnce(&mut Config),
) -> Result<()> {
    let path = component.path("config.json".into());
    let entries = &checkpoint.companions.entries;
    // A config describes the plain weights, and not a variant that stands beside them.
    let is_shared =
        !checkpoint.companions.other_weights.is_empty() && component.naming().variant.is_some();
    let place = entries.iter().position(|each| each.relative == path).filter(|_| !is_shared);
    let changed = checkpoint.config(&path).map(|old| {
        let mut new = old.clone()?;
        change(&mut new);
        Some(new).filter(|new| Some(new) != old.as_ref())
    });
    let Some(place) = place else {
        if let Ok(Some(new)) = changed {
            let companions = Arc::make_mut(&mut checkpoint.companions);
            companions.outdated.push(path.clone());
            companions.unwritten.insert(path, new);
        }
        return Ok(());
    };
    if let Some(new) = changed? {
        let companion = &mut Arc::make_mut(&mut checkpoint.companions).entries[place];
        (companion.location, companion.modified) = (None, SystemTime::now());
        companion.content = Some(Ok(content::bytes(new.text())));
    }
    Ok(())
}

/// Applies a config change without which a loader would get a wrong model, and marks the file as
/// one that must change.
pub(super) fn require(
    checkpoint: &mut Checkpoint,
    component: &Component,
    update: impl FnOnce(&mut Config),
) -> Result<()> {
    let mut is_changed = false;
    change(checkpoint, component, |config| {
        let before = config.clone();
        update(config);
        is_changed = *config != before;
    })?;
    if is_changed {
        let path = component.path("config.json".into());
        Arc::make_mut(&mut checkpoint.companions).must_change.push(path);
    }
    Ok(())
}

/// Changes the dtype wherever `config`, or one inside it, names a float type.
fn replace_dtype(config: &mut Config, dtype: Dtype) {
    let is_float = |name: String| {
        name.starts_with("float8_")
            || ["bfloat16", "float16", "float32", "float64"].contains(&&*name)
    };
    config.change_all(&|config| {
        for key in DTYPE_KEYS {
            if config.get(key).is_ok_and(|name| name.is_some_and(is_float)) {
                config.set(key, &json::string(dtype.alias()));
            }
        }
    });
}

/// Sets the dtype as `replace_dtype` does, and adds the key to a transformers config that lacks it.
pub(super) fn put_dtype(config: &mut Config, dtype: Dtype) {
    let has = |key| config.get::<String>(key).is_ok_and(|value| value.is_some());
    if has("model_type") && !DTYPE_KEYS.into_iter().any(has) {
        config.set("dtype", &json::string(dtype.alias()));
    }
    replace_dtype(config, dtype);
}

/// Sets `dtype` in the config of each component in which most float values now have it.
pub(super) fn set_dtype(checkpoint: &mut Checkpoint, dtype: Dtype, warnings: &mut Vec<String>) {
    // No output would have a remote config that is not listed, and no edit reads its dtype.
    let is_remote = checkpoint.origin.files().iter().any(|file| file.location().is_remote());
    if is_remote && !checkpoint.companions.are_listed {
        return;
    }
    for component in &checkpoint.origin.layout.clone().components {
        if is_mostly(checkpoint, component, dtype)
            && let Err(error) = change(checkpoint, component, |config| replace_dtype(config, dtype))
        {
            warnings.push(format!("the config keeps its old dtype: {error}"));
        }
    }
}

fn is_mostly(checkpoint: &Checkpoint, component: &Component, dtype: Dtype) -> bool {
    let prefix = component.prefix();
    let mut same = 0_u128;
    let mut other = 0;
    for (name, tensor) in checkpoint.tensors() {
        if tensor.dtype().is_castable() && name.starts_with(&prefix) {
            let count = if tensor.dtype() == dtype { &mut same } else { &mut other };
            *count += u128::from(tensor.elements());
        }
    }
    same > other
}
