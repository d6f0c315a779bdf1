//! A model whose parts are in subfolders: a diffusers pipeline, or sentence-transformers' modules.

use std::path::PathBuf;
use std::sync::Arc;

use indexmap::{IndexMap, IndexSet};
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::candidates::Candidates;
use super::{settings, shards};
use crate::checkpoint::{Checkpoint, Component, StoredIn};
use crate::error::{Error, Result};
use crate::format::family::Family;
use crate::format::json::Collected;
use crate::format::members::Members;
use crate::format::shard_index::inside_folder;
use crate::format::weights_name::PIPELINES;
use crate::storage::Location;
use crate::text::quoted;

const REPAIR: &str = "repair that file, or give one subfolder or weights file";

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

/// The parts that a folder lists.
#[derive(Default)]
pub(super) struct Parts {
    /// The parts that are existing subfolders.
    pub folders: IndexSet<PathBuf>,
    /// Whether the top folder is itself a part, so that the subfolders are not the whole model.
    has_top: bool,
}

impl Parts {
    pub fn of(folder: &Location) -> Result<Self> {
        let mut parts = Self::of_diffusers(folder)?;
        parts.add_modules(folder).map_err(|error| error.and_hint(REPAIR))?;
        Ok(parts)
    }

    pub fn of_diffusers(folder: &Location) -> Result<Self> {
        let mut parts = Self::default();
        parts.add_components(folder).map_err(|error| error.and_hint(REPAIR))?;
        Ok(parts)
    }

    fn add_components(&mut self, folder: &Location) -> Result<()> {
        for at in PIPELINES.map(|name| folder.join(name)) {
            let Some(Collected::<Members>(members)) = settings::read(&at)? else { continue };
            for (name, value) in &members.map_err(|defect| defect.about(&at))?.0 {
                // A component is `[library, class]`. The other members are settings.
                if !name.starts_with('_') && value.starts_with('[') {
                    self.add(&at, name)?;
                }
            }
        }
        Ok(())
    }

    fn add_modules(&mut self, folder: &Location) -> Result<()> {
        let at = folder.join("modules.json");
        for Module { path } in settings::read::<Vec<Module>>(&at)?.unwrap_or_default() {
            if ["", ".", "./"].contains(&&*path) {
                self.has_top = true;
            } else {
                self.add(&at, &path)?;
            }
        }
        // Older routers keep their config in `config.json`, as other modules do.
        for at in ["router_config.json", "config.json"].map(|name| folder.join(name)) {
            if self.has_top
                && let Ok(Some(Router { types })) = settings::read(&at)
            {
                self.has_top = false;
                types.keys().try_for_each(|name| self.add(&at, name))?;
            }
        }
        Ok(())
    }

    fn add(&mut self, list: &Location, name: &str) -> Result<()> {
        let path = inside_folder(name).ok_or_else(|| {
            Error::invalid(format!("{list} has a path that leaves its folder: {}", quoted(name)))
        })?;
        self.folders.extend(Some(path).filter(|path| list.beside(path).is_folder()));
        Ok(())
    }
}

/// One checkpoint of all the parts that have weights. As in diffusers, a part that
/// lacks `variant` gives its plain weights. `None` if the parts are not the whole model, or
/// none has weights or that variant.
pub(super) fn open(
    folder: &Location,
    parts: Parts,
    variant: Option<&str>,
) -> Result<Option<Checkpoint>> {
    if parts.has_top {
        return Ok(None);
    }
    let mut found = Vec::new();
    let mut companion_folders = Vec::new();
    for part in parts.folders {
        let at = folder.join(&part);
        let mut candidates = Candidates::of(&at, Family::Safetensors)?;
        if candidates.is_empty() {
            // Any other PyTorch file may be no weights at all.
            candidates = Some(Candidates::of(&at, Family::Torch)?)
                .filter(Candidates::has_usual_name)
                .unwrap_or(candidates);
        }
        // A dot ends the prefix of a tensor's name.
        match part.to_str().filter(|name| !name.contains('.') && !candidates.is_empty()) {
            Some(name) => found.push((name.to_owned(), candidates)),
            None => companion_folders.push(part),
        }
    }
    if !found.iter().any(|(_, each)| variant.is_none_or(|variant| each.has_variant(variant))) {
        return Ok(None);
    }
    let mut opened = Vec::new();
    let mut components = Vec::new();
    for (name, candidates) in found {
        let variant = variant.filter(|variant| candidates.has_variant(variant));
        let mut part = candidates.open(variant)?.ok_or_else(|| candidates.refusal(variant))?;
        let tensors = std::mem::take(&mut part.tensors).into_iter();
        part.tensors = tensors.map(|(own, tensor)| (format!("{name}.{own}"), tensor)).collect();
        part.origin.as_safetensors = None;
        let unsupported =
            part.unsupported.iter().map(|(own, what)| (format!("{name}.{own}"), what.clone()));
        part.unsupported = Arc::new(unsupported.collect());
        for pickled in &mut part.origin.pickled {
            pickled.prefix = format!("{name}.");
        }
        let own = part.origin.layout.components.iter().cloned();
        components.extend(own.map(|component| Component { name: name.clone(), ..component }));
        opened.push(part);
    }
    // Each component keeps its own metadata, so conflicts between them need no warning.
    let (mut checkpoint, _) = shards::join(opened)?;
    checkpoint.origin.stored_in =
        StoredIn::Shards { files: checkpoint.origin.files().to_vec(), index: None };
    let layout = Arc::make_mut(&mut checkpoint.origin.layout);
    (layout.components, layout.companion_folders) = (components, companion_folders);
    Ok(Some(checkpoint))
}
