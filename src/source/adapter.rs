//! Opening an ADAPTER argument. In a folder that also has a base model, the adapter is chosen.

use std::path::Path;
use std::sync::Arc;

use super::{discover, one_version};
use crate::checkpoint::{Checkpoint, Companion};
use crate::error::Result;
use crate::format::weights_name::ADAPTER_CONFIG;
use crate::storage::{self, Location, RemoteOptions};
use crate::tensor::content;

/// The file names under which PEFT and diffusers save an adapter.
const FILES: [&str; 4] = [
    "adapter_model.safetensors",
    "adapter_model.bin",
    "pytorch_lora_weights.safetensors",
    "pytorch_lora_weights.bin",
];

impl Checkpoint {
    /// Opens an adapter. Its only companion file is its config, if it has one.
    pub(crate) fn open_adapter(source: &Path, remote: &RemoteOptions) -> Result<Self> {
        one_version::open(&[source], || Self::open_adapter_once(source, remote))
    }

    fn open_adapter_once(source: &Path, remote: &RemoteOptions) -> Result<Self> {
        let at = storage::locate(source, remote)?;
        let files = at.is_folder().then(|| FILES.map(|name| at.join(name)));
        let if_there = |file: Location| file.exists().map(|is| is.then_some(file)).transpose();
        let file = files.into_iter().flatten().find_map(if_there).transpose()?;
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
