//! Keeping `config.json` true to the weights.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::checkpoint::{Checkpoint, Companion, Component};
use crate::error::Result;
use crate::format::config::Config;
use crate::format::dtype::Dtype;
use crate::format::json;
use crate::model::{Part, is_described_by_config};
use crate::tensor::content;

/// The key of a model's dtype, and its older name.
const DTYPE_KEYS: [&str; 2] = ["dtype", "torch_dtype"];

/// Whether the config describes other weights too: the plain ones that stand beside a variant.
fn is_shared(checkpoint: &Checkpoint, component: &Component) -> bool {
    !checkpoint.companions.other_weights.is_empty() && component.naming().variant.is_some()
}

/// Applies `update` to a component's `config.json`, if it has one. The file is then one that must
/// change. A config that is not among the companions changes only for later edits.
pub(super) fn change(
    checkpoint: &mut Checkpoint,
    component: &Component,
    update: impl FnOnce(&mut Config),
) -> Result<()> {
    change_file(checkpoint, &component.config_path(), update)
}

/// As [`change`], for any companion that is a JSON object.
pub(super) fn change_file(
    checkpoint: &mut Checkpoint,
    path: &Path,
    update: impl FnOnce(&mut Config),
) -> Result<()> {
    let Some(old) = checkpoint.config(path)? else { return Ok(()) };
    let mut new = old.clone();
    update(&mut new);
    if new != old {
        store_file(checkpoint, path.to_owned(), new);
    }
    Ok(())
}

/// Older CLIPs repeat a config such as `text_config` under a key with this ending, and loaders
/// prefer that copy.
pub(super) const COPY: &str = "_dict";

/// Sets or removes the key at a dotted `path`, and does the same in any copy of its config.
pub(super) fn set_at(config: &mut Config, path: &str, value: Option<&str>) {
    config.set_at(path, value);
    let (outer, rest) = path.split_at(path.find('.').unwrap_or(path.len()));
    let copy = format!("{outer}{COPY}");
    if outer.ends_with("_config") && config.inner(&copy).is_some() {
        config.set_at(&format!("{copy}{rest}"), value);
    }
}

/// Makes `config` the component's, whether or not it had one.
pub(super) fn store(checkpoint: &mut Checkpoint, component: &Component, config: Config) {
    store_file(checkpoint, component.config_path(), config);
}

/// Takes a file that would mislead a loader out of the model, if it is there.
pub(super) fn leave_out(checkpoint: &mut Checkpoint, path: &Path) {
    let is_present = checkpoint.companions.get(path).is_some()
        || matches!(checkpoint.beside_weights(path), Ok(Some(_)));
    let companions = Arc::make_mut(&mut checkpoint.companions);
    companions.must_change.extend(is_present.then(|| path.to_owned()));
    let entries = companions.entries.extract_if(.., |each| each.relative == path);
    companions.superseded.extend(entries.map(|each| each.relative));
}

fn store_file(checkpoint: &mut Checkpoint, path: PathBuf, config: Config) {
    let companions = Arc::make_mut(&mut checkpoint.companions);
    companions.must_change.push(path.clone());
    match companions.entries.iter_mut().find(|each| each.relative == path) {
        Some(old) => {
            *old =
                Companion { mode: old.mode, ..Companion::made(path, content::bytes(config.text())) }
        }
        None => drop(companions.unwritten.insert(path, config)),
    }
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
pub(super) fn set_dtype(checkpoint: &mut Checkpoint, dtype: Dtype) -> Result<()> {
    let layout = checkpoint.origin.layout.clone();
    for component in &layout.components {
        let has_own_config = checkpoint.companions.get(&component.config_path()).is_some()
            || (is_described_by_config(checkpoint, component)
                && component.naming().variant.is_none());
        if has_own_config
            && !is_shared(checkpoint, component)
            && let part = Part::of(checkpoint, component)?
            && !part.config.is_null()
            && main_dtype(&part) == Some(dtype)
        {
            change(checkpoint, component, |config| replace_dtype(config, dtype))?;
        }
    }
    Ok(())
}

/// The dtype that most float values have, leaving aside those that the architecture keeps in F32.
pub(super) fn main_dtype(part: &Part<'_>) -> Option<Dtype> {
    let mut counts = BTreeMap::<_, u128>::new();
    for (name, tensor) in part.tensors() {
        if tensor.dtype().is_castable()
            && !(tensor.dtype() == Dtype::F32 && part.architecture.keeps_f32(name, Dtype::F16))
        {
            *counts.entry(tensor.dtype()).or_default() += u128::from(tensor.elements());
        }
    }
    let total: u128 = counts.values().sum();
    counts.into_iter().find(|(_, count)| 2 * count > total).map(|(dtype, _)| dtype)
}
