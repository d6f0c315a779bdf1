//! Giving a folder's weights the file names that loaders look for.

use std::sync::Arc;

use crate::checkpoint::{CONFIG, Checkpoint, Component};
use crate::error::{Error, Result};
use crate::format::weights_name::{ADAPTER_STEM, MODEL_STEMS, WeightsName};
use crate::model::Part;

/// The extensions of what trainers save. No loader of a folder looks for the stem of such a file.
const OF_TRAINERS: [&str; 3] = [".ckpt", ".pt", ".pth"];

/// The checkpoint with other names for its files, if loaders would not find them. In a new folder,
/// that goes for a trainer's file even with no config to say which loader is meant.
pub(super) fn for_loaders(checkpoint: &Checkpoint, is_output: bool) -> Result<Option<Checkpoint>> {
    let mut renamed = None;
    for (position, component) in checkpoint.origin.layout.components.iter().enumerate() {
        if let Some(stem) = better_stem(checkpoint, component, is_output)? {
            let renamed: &mut Checkpoint = renamed.get_or_insert_with(|| checkpoint.clone());
            let name =
                WeightsName { variant: component.naming().variant, ..WeightsName::plain(stem) };
            Arc::make_mut(&mut renamed.origin.layout).components[position].new_name = Some(name);
        }
    }
    Ok(renamed)
}

fn better_stem(
    checkpoint: &Checkpoint,
    component: &Component,
    is_output: bool,
) -> Result<Option<&'static str>> {
    let naming = component.naming();
    let is_usual = MODEL_STEMS.contains(&&*naming.stem)
        && naming.extension == WeightsName::plain("").extension;
    if is_usual || naming.stem == ADAPTER_STEM {
        return Ok(None);
    }
    let [of_transformers, of_diffusers] = MODEL_STEMS;
    if checkpoint.companions.get(&component.config_path()).is_some() {
        let part = Part::of(checkpoint, component)?;
        let has = |key| part.setting(key).is_some();
        match (has("transformers_weights"), has("model_type"), has("_class_name")) {
            (true, _, _) => return Ok(None),
            (_, true, false) => return Ok(Some(of_transformers)),
            (_, _, true) => return Ok(Some(of_diffusers)),
            _ => {}
        }
    }
    let mut names = component.files.iter().map(|file| file.blob.location().name());
    let is_of_trainer = names.any(|name| OF_TRAINERS.iter().any(|ending| name.ends_with(ending)));
    Ok((is_output && is_of_trainer && component.new_name.is_none()).then_some(of_transformers))
}

/// The error for sharding a file that loaders expect whole. They look for an index only under the
/// usual stems.
pub(super) fn unwanted_shards(
    checkpoint: &Checkpoint,
    limit: u64,
    is_in_place: bool,
) -> Option<Error> {
    let [component] = &checkpoint.origin.layout.components[..] else { return None };
    let naming = component.naming();
    let is_configured = || {
        let part = Part::of(checkpoint, component);
        checkpoint.origin.folder.is_some()
            && part.is_ok_and(|it| it.setting("transformers_weights").is_some())
    };
    let is_split =
        !component.is_sharded() && checkpoint.tensors.len() > 1 && checkpoint.nbytes() > limit;
    let has_own_loader = || {
        let has_config = checkpoint
            .companions
            .entries
            .iter()
            .any(|it| it.relative.to_string_lossy().ends_with(CONFIG));
        let keeps_name =
            is_in_place || matches!(better_stem(checkpoint, component, true), Ok(None));
        has_config && keeps_name && !MODEL_STEMS.contains(&&*naming.stem)
    };
    (is_split && (naming.stem == ADAPTER_STEM || is_configured() || has_own_loader())).then(|| {
        let [file, index] = [naming.file(), naming.index()];
        Error::invalid(format!("a loader that opens {file} will not look for {index}"))
            .with_hint("leave out --max-shard-size to keep one file")
    })
}
