//! Keeping `config.json` true to the weights.

use std::path::Path;
use std::sync::Arc;
use std::time::SystemTime;

use fancy_regex::Regex;

use crate::checkpoint::{Checkpoint, Companion, Component};
use crate::error::{Error, Result, Unusable, shown};
use crate::format::dtype::Dtype;
use crate::format::json;
use crate::tensor::content;

/// The value of `dtype`, or of its older name, in a config or in one inside it. Changing the text
/// keeps the rest as it was written, even the `Infinity` that Python writes and JSON lacks.
const DTYPE: &str = r#"("(?:torch_)?dtype"\s*:\s*")(?:b?float(?:16|32|64))""#;

/// Names `dtype` in the config of each component in which most float values now have it.
pub(super) fn set_dtype(checkpoint: &mut Checkpoint, dtype: Dtype, warnings: &mut Vec<String>) {
    // A config describes the plain weights, and not a variant that stands beside them.
    let has_others = !checkpoint.companions.other_weights.is_empty();
    let components = checkpoint.layout.components.iter();
    let components = components.filter(|each| !has_others || each.naming().variant.is_none());
    let changed = components.filter(|component| is_mostly(checkpoint, component, dtype));
    let paths: Vec<_> = changed.map(|component| component.path("config.json".into())).collect();
    for path in paths {
        let entries = &checkpoint.companions.entries;
        let Some(place) = entries.iter().position(|each| each.relative == path) else { continue };
        match with_dtype(&entries[place], &path, dtype) {
            Ok(Some(config)) => Arc::make_mut(&mut checkpoint.companions).entries[place] = config,
            Ok(None) => {}
            Err(error) => warnings.push(format!("the config keeps its old dtype: {error}")),
        }
    }
}

fn is_mostly(checkpoint: &Checkpoint, component: &Component, dtype: Dtype) -> bool {
    let prefix = format!("{}.", component.name);
    let (mut same, mut other) = (0_u128, 0);
    for (name, tensor) in checkpoint.tensors() {
        if tensor.dtype().is_castable() && (component.name.is_empty() || name.starts_with(&prefix))
        {
            let count = if tensor.dtype() == dtype { &mut same } else { &mut other };
            *count += u128::from(tensor.elements());
        }
    }
    same > other
}

/// `None` if it has nothing to change.
fn with_dtype(config: &Companion, path: &Path, dtype: Dtype) -> Result<Option<Companion>> {
    let Some(content) = config.reopen()? else { return Ok(None) };
    let old = content.read_json(|bytes| Ok(json::decode(bytes)?.into_owned()));
    let old = old.map_err(|unusable: Unusable| unusable.about(shown(path)))?;
    let new = Regex::new(DTYPE)
        .and_then(|regex| regex.try_replacen(&old, 0, format!("${{1}}{}\"", dtype.alias())))
        .map_err(|cause| Error::invalid(cause.to_string()))?;
    Ok((new != old).then(|| Companion {
        location: None,
        content: Some(Ok(content::bytes(new.into_owned()))),
        modified: SystemTime::now(),
        ..config.clone()
    }))
}
