//! Keeping `config.json` true to the weights.

use std::sync::Arc;
use std::time::SystemTime;

use crate::checkpoint::{Checkpoint, Companion, Component};
use crate::error::{Defect, Result, shown};
use crate::format::config::Config;
use crate::format::dtype::Dtype;
use crate::format::json;
use crate::tensor::content;

/// The value of `dtype`, or of its older name, in a config or in one inside it.
const DTYPE: &str = r#"("(?:torch_)?dtype"\s*:\s*")(?:b?float(?:16|32|64))""#;

/// Changes the config of a component, if it has one that is about these weights.
pub(super) fn change(
    checkpoint: &mut Checkpoint,
    component: &Component,
    change: impl FnOnce(&mut Config) -> Result<(), Defect>,
) -> Result<()> {
    // A config describes the plain weights, and not a variant that stands beside them.
    if !checkpoint.companions.other_weights.is_empty() && component.naming().variant.is_some() {
        return Ok(());
    }
    let (path, entries) = (component.path("config.json".into()), &checkpoint.companions.entries);
    let Some(place) = entries.iter().position(|each| each.relative == path) else { return Ok(()) };
    let Some(old) = checkpoint.config(&path)? else { return Ok(()) };
    let mut new = old.clone();
    change(&mut new).map_err(|defect| defect.about(shown(&path)))?;
    if new != old {
        let changed = Companion {
            location: None,
            content: Some(Ok(content::bytes(new.text()))),
            modified: SystemTime::now(),
            ..entries[place].clone()
        };
        Arc::make_mut(&mut checkpoint.companions).entries[place] = changed;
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
