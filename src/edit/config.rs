//! Keeping `config.json` true to the weights.

use std::sync::Arc;
use std::time::SystemTime;

use crate::checkpoint::{Checkpoint, Component};
use crate::error::{Defect, Result, shown};
use crate::format::config::Config;
use crate::format::dtype::Dtype;
use crate::format::json;
use crate::tensor::content;

/// The value of `dtype`, or of its older name, in a config or in one inside it.
const DTYPE: &str = r#"("(?:torch_)?dtype"\s*:\s*")(?:b?float(?:16|32|64)|float8_\w+)""#;

/// Changes the config of a component, if it has one that is about these weights. One that is not
/// among its companions, or not theirs alone, is only noted as outdated.
pub(super) fn change(
    checkpoint: &mut Checkpoint,
    component: &Component,
    change: impl FnOnce(&mut Config) -> Result<(), Defect>,
) -> Result<()> {
    let (path, entries) = (component.path("config.json".into()), &checkpoint.companions.entries);
    // A config describes the plain weights, and not a variant that stands beside them.
    let is_shared =
        !checkpoint.companions.other_weights.is_empty() && component.naming().variant.is_some();
    let place = entries.iter().position(|each| each.relative == path).filter(|_| !is_shared);
    let is_remote = checkpoint.origin.files().iter().any(|file| file.location().is_remote());
    if place.is_none() && is_remote {
        return Ok(());
    }
    let changed = checkpoint.config(&path).and_then(|old| {
        let Some(mut new) = old.clone() else { return Ok(None) };
        change(&mut new).map_err(|defect| defect.about(shown(&path)))?;
        Ok(Some(new).filter(|new| Some(new) != old.as_ref()))
    });
    let Some(place) = place else {
        if let Ok(Some(_)) = changed {
            Arc::make_mut(&mut checkpoint.companions).outdated.push(path);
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

/// The same, for a change without which a loader would get a wrong model.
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
        Ok(())
    })?;
    if is_changed {
        let path = component.path("config.json".into());
        Arc::make_mut(&mut checkpoint.companions).must_change.push(path);
    }
    Ok(())
}

/// Changes the dtype wherever `config` names one.
pub(super) fn replace_dtype(config: &mut Config, dtype: Dtype) -> Result<(), Defect> {
    config.replace_all(DTYPE, &format!("${{1}}{}\"", dtype.alias()))
}

/// The same, and adds it to a config of transformers that has none.
pub(super) fn put_dtype(config: &mut Config, dtype: Dtype) -> Result<(), Defect> {
    let has = |key| config.get::<String>(key).is_ok_and(|value| value.is_some());
    if has("model_type") && !has("dtype") && !has("torch_dtype") {
        config.set("dtype", &json::string(dtype.alias()));
    }
    replace_dtype(config, dtype)
}

/// Names `dtype` in the config of each component in which most float values now have it.
pub(super) fn set_dtype(checkpoint: &mut Checkpoint, dtype: Dtype, warnings: &mut Vec<String>) {
    for component in &checkpoint.layout.clone().components {
        if is_mostly(checkpoint, component, dtype)
            && let Err(error) = change(checkpoint, component, |config| replace_dtype(config, dtype))
        {
            warnings.push(format!("the config keeps its old dtype: {error}"));
        }
    }
}

fn is_mostly(checkpoint: &Checkpoint, component: &Component, dtype: Dtype) -> bool {
    let prefix = component.prefix();
    let (mut same, mut other) = (0_u128, 0);
    for (name, tensor) in checkpoint.tensors() {
        if tensor.dtype().is_castable() && name.starts_with(&prefix) {
            let count = if tensor.dtype() == dtype { &mut same } else { &mut other };
            *count += u128::from(tensor.elements());
        }
    }
    same > other
}
