//! Opening an ADAPTER argument. In a folder that also has a base model, the adapter is chosen.

use std::path::Path;
use std::sync::Arc;

use super::{discover, one_version};
use crate::checkpoint::{Checkpoint, Companion};
use crate::error::{Error, Result};
use crate::format::weights_name::ADAPTER_CONFIG;
use crate::format::weights_name::ADAPTER_STEM;
use crate::storage::{self, Location, RemoteOptions};
use crate::tensor::content;

/// The file names under which PEFT and diffusers save an adapter.
const FILES: [&str; 4] = [
    "adapter_model.safetensors",
    "adapter_model.bin",
    "pytorch_lora_weights.safetensors",
    "pytorch_lora_weights.bin",
];

fn file_in(folder: &Location) -> Result<Option<Location>> {
    let if_there = |file: Location| file.exists().map(|is| is.then_some(file)).transpose();
    FILES.map(|name| folder.join(name)).into_iter().find_map(if_there).transpose()
}

impl Checkpoint {
    /// Opens the tensors of the adapter that a folder has, if it has one.
    pub(crate) fn open_adapter_in(folder: &Location) -> Result<Option<Self>> {
        file_in(folder)?.as_ref().map(Self::open_at).transpose()
    }

    /// Opens an adapter. Its only companion file is its config, if it has one.
    pub(crate) fn open_adapter(source: &Path, remote: &RemoteOptions) -> Result<Self> {
        one_version::open(&[source], || Self::open_adapter_once(source, remote))
    }

    /// Whether its folder has an adapter that a loader would add to these weights.
    pub(crate) fn has_adapter_beside(&self) -> Result<bool> {
        let path = Path::new(ADAPTER_CONFIG);
        let is_adapter =
            self.origin.layout.components.iter().any(|it| it.naming().stem == ADAPTER_STEM);
        if is_adapter || self.origin.folder.is_none() || self.companions.is_left_out(path) {
            return Ok(false);
        }
        if self.companions.are_listed {
            return Ok(self.companions.get(path).is_some());
        }
        Ok(self.beside_weights(path)?.is_some())
    }

    /// Fails if it has, for work that takes these weights for the whole model, called `name`.
    pub(crate) fn check_no_adapter_beside(&self, name: &str) -> Result<()> {
        if !self.has_adapter_beside()? {
            return Ok(());
        }
        Err(Error::invalid(format!(
            "{name} has an adapter that loaders add to its weights, and that would be lost"
        ))
        .with_hint("merge it first with --lora; for the weights alone, give their file or index"))
    }

    fn open_adapter_once(source: &Path, remote: &RemoteOptions) -> Result<Self> {
        let at = storage::locate(source, remote)?;
        let file = if at.is_folder() { file_in(&at)? } else { None };
        let mut adapter = discover::open(file.as_ref().unwrap_or(&at), None)?;
        if let Some(at) = adapter.beside_weights(Path::new(ADAPTER_CONFIG))? {
            let blob = at.open()?;
            Arc::make_mut(&mut adapter.companions).entries.push(Companion {
                relative: ADAPTER_CONFIG.into(),
                location: Some(at),
                modified: blob.version().modified(),
                content: Some(Ok(content::stored(&blob))),
                mode: None,
            });
        }
        Ok(adapter)
    }
}
