//! A model whose parts are in subfolders: a diffusers pipeline, or sentence-transformers' modules.

use std::path::PathBuf;
use std::sync::Arc;

use indexmap::{IndexMap, IndexSet};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::value::RawValue;

use super::candidates::Candidates;
use super::{settings, shards};
use crate::checkpoint::{Checkpoint, Component, Origin};
use crate::error::{Error, Result, quoted};
use crate::format::shard_index::inside_folder;
use crate::storage::Location;

#[derive(Deserialize)]
#[serde(expecting = "a module such as {\"path\": \"1_Pooling\"}")]
struct Module {
    path: String,
}

/// The config of a module that holds others.
#[derive(Deserialize)]
struct Router {
    types: IndexMap<String, IgnoredAny>,
}

/// The subfolders that `folder` lists as its parts, and that exist.
pub(super) fn parts(folder: &Location) -> Result<Vec<PathBuf>> {
    let mut parts = IndexSet::new();
    let mut add = |at: &Location, name: &str| {
        let path = inside_folder(name).ok_or_else(|| {
            Error::invalid(format!("{at} has a path that leaves its folder: {}", quoted(name)))
        })?;
        parts.insert(path);
        Ok(())
    };
    let mut list = || {
        for at in ["model_index.json", "modular_model_index.json"].map(|name| folder.join(name)) {
            let members = settings::read::<IndexMap<String, Box<RawValue>>>(&at)?;
            for (name, value) in members.unwrap_or_default() {
                // A component is `[library, class]`. The other members are settings.
                if !name.starts_with('_') && value.get().starts_with('[') {
                    add(&at, &name)?;
                }
            }
        }
        let at = folder.join("modules.json");
        let Some(modules) = settings::read::<Vec<Module>>(&at)? else { return Ok(()) };
        let mut below = modules.iter().filter(|module| !["", ".", "./"].contains(&&*module.path));
        below.try_for_each(|module| add(&at, &module.path))?;
        // Older routers use the name that any other module's config has.
        for at in ["router_config.json", "config.json"].map(|name| folder.join(name)) {
            if let Ok(Some(Router { types })) = settings::read(&at) {
                types.keys().try_for_each(|name| add(&at, name))?;
            }
        }
        Ok(())
    };
    list().map_err(|error: Error| error.and_hint("repair that file, or give one subfolder"))?;
    Ok(parts.into_iter().filter(|part| folder.join(part).is_folder()).collect())
}

/// One checkpoint of all the parts that have safetensors weights. As in diffusers, a part that
/// lacks `variant` gives its plain weights. `None` if no part has weights, or that variant.
pub(super) fn open(
    folder: &Location,
    parts: Vec<PathBuf>,
    variant: Option<&str>,
) -> Result<Option<Checkpoint>> {
    let (mut found, mut companion_folders) = (Vec::new(), Vec::new());
    for part in parts {
        let candidates = Candidates::of(&folder.join(&part))?;
        // A dot ends the prefix of a tensor's name.
        match part.to_str().filter(|name| !name.contains('.') && !candidates.is_empty()) {
            Some(name) => found.push((name.to_owned(), candidates)),
            None => companion_folders.push(part),
        }
    }
    if !found.iter().any(|(_, each)| variant.is_none_or(|variant| each.has_variant(variant))) {
        return Ok(None);
    }
    let (mut opened, mut components) = (Vec::new(), Vec::new());
    for (name, candidates) in found {
        let variant = variant.filter(|variant| candidates.has_variant(variant));
        let mut part = candidates.open(variant)?.ok_or_else(|| candidates.refusal(variant))?;
        let tensors = std::mem::take(&mut part.tensors).into_iter();
        part.tensors = tensors.map(|(own, tensor)| (format!("{name}.{own}"), tensor)).collect();
        part.as_safetensors = None;
        let own = part.layout.components.iter().cloned();
        components.extend(own.map(|component| Component { name: name.clone(), ..component }));
        opened.push(part);
    }
    // Each component keeps its own metadata, so theirs may differ.
    let (mut checkpoint, _) = shards::join(opened)?;
    checkpoint.origin = Origin::Shards { files: checkpoint.origin.files().to_vec(), index: None };
    let layout = Arc::make_mut(&mut checkpoint.layout);
    (layout.components, layout.companion_folders) = (components, companion_folders);
    Ok(Some(checkpoint))
}
