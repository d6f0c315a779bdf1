//! Opening an ADAPTER argument. In a folder that also has a base model, the adapter is chosen.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use super::{discover, one_version};
use crate::checkpoint::{Checkpoint, Companion};
use crate::error::{Error, Result};
use crate::format::tokenizer_files::{self, MORE_TEMPLATES};
use crate::format::weights_name::ADAPTER_CONFIG;
use crate::storage::{self, Location, RemoteOptions};
use crate::tensor::content;

/// The file names under which PEFT, diffusers and mlx-lm save an adapter.
const FILES: [&str; 5] = [
    "adapter_model.safetensors",
    "adapter_model.bin",
    "pytorch_lora_weights.safetensors",
    "pytorch_lora_weights.bin",
    "adapters.safetensors",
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

    /// Opens an adapter. Its only companions are its config, and any tokenizer beside that.
    pub(crate) fn open_adapter(source: &Path, remote: &RemoteOptions) -> Result<Self> {
        one_version::open(&[source], || Self::open_adapter_once(source, remote))
    }

    fn open_adapter_once(source: &Path, remote: &RemoteOptions) -> Result<Self> {
        let at = storage::locate(source, remote)?;
        let file = if at.is_folder() { file_in(&at)? } else { None };
        let mut adapter = discover::open(file.as_ref().unwrap_or(&at), None)?;
        let is_there = |name: &&str| {
            Ok(adapter.beside_weights(Path::new(name))?.map(|at| (PathBuf::from(name), at)))
        };
        let mut files = Vec::from_iter(is_there(&ADAPTER_CONFIG)?);
        // A trainer saves the tokenizer beside the adapter.
        let has_more = || {
            Ok::<_, Error>(
                is_there(&tokenizer_files::SETTINGS)?
                    .or(is_there(&tokenizer_files::TEMPLATES[0])?)
                    .is_some(),
            )
        };
        if !files.is_empty() && has_more()? {
            let names: Vec<_> = tokenizer_files::all().collect();
            files.extend(
                storage::map_overlapping(&names, at.is_remote(), is_there)?.into_iter().flatten(),
            );
            let more = files[0].1.beside(MORE_TEMPLATES);
            if more.is_folder() {
                let inner = more.list()?.into_iter().filter(|it| !it.is_folder());
                files.push((MORE_TEMPLATES.into(), more.clone()));
                files.extend(inner.map(|at| (Path::new(MORE_TEMPLATES).join(&*at.name()), at)));
            }
        }
        for (relative, at) in files {
            let blob = (relative != Path::new(MORE_TEMPLATES)).then(|| at.open()).transpose()?;
            Arc::make_mut(&mut adapter.companions).entries.push(Companion {
                relative,
                location: Some(at),
                modified: blob.as_ref().map_or_else(SystemTime::now, |it| it.version().modified()),
                content: blob.map(|it| Ok(content::stored(&it))),
                mode: None,
            });
        }
        Ok(adapter)
    }
}
