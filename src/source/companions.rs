//! The files that come with a model: its config, its tokenizer, and so on.

use std::collections::HashSet;
use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use crate::checkpoint::Checkpoint;
use crate::error::{Context, Result};
use crate::storage::{self, name_of};

/// The extensions of weights in any format.
const WEIGHTS: &[&str] = &[
    "bin",
    "ckpt",
    "ggml",
    "gguf",
    "h5",
    "hdf5",
    "keras",
    "mlmodel",
    "mlpackage",
    "msgpack",
    "nemo",
    "npz",
    "onnx",
    "onnx_data",
    "ot",
    "pb",
    "pdparams",
    "pt",
    "pth",
    "safetensors",
    "tflite",
];

#[derive(Default)]
pub(crate) struct Companions {
    /// Each folder comes before what is in it.
    pub entries: Vec<Companion>,
    /// Weights other than the checkpoint's own, which are not companions.
    pub other_weights: Vec<String>,
    /// What could not be listed.
    pub warnings: Vec<String>,
}

pub(crate) struct Companion {
    pub path: PathBuf,
    /// From the model's folder.
    pub relative: PathBuf,
    pub status: Metadata,
}

impl Companions {
    /// Lists them once and for all. `excluded` are absolute paths.
    pub fn of(checkpoint: &Checkpoint, excluded: &[&Path]) -> Self {
        let mut found = Self::default();
        let origin = &checkpoint.origin;
        if let Some(folder) = &origin.folder {
            let own = origin.files.iter().chain(&origin.index).map(|file| file.path.as_path());
            let excluded: HashSet<_> = own.chain(excluded.iter().copied()).collect();
            if let Err(error) = found.walk(folder, Path::new(""), &excluded, &mut Vec::new()) {
                found.warnings.push(format!("companion files are left out: {error}"));
            }
        }
        found
    }

    /// `above` has the folders being walked, to which a symlink could lead back.
    fn walk(
        &mut self,
        folder: &Path,
        relative: &Path,
        excluded: &HashSet<&Path>,
        above: &mut Vec<(u64, u64)>,
    ) -> Result<()> {
        let own = folder.metadata().context("inspect", folder)?;
        let paths = storage::list(folder)?;
        above.push((own.dev(), own.ino()));
        for path in paths {
            let name = name_of(&path).into_owned();
            if name.starts_with('.') || excluded.contains(path.as_path()) {
                continue;
            }
            let relative = relative.join(path.file_name().unwrap_or_default());
            if is_weights(&name) {
                self.other_weights.push(relative.to_string_lossy().into_owned());
                continue;
            }
            let added = path.metadata().context("inspect", &path).and_then(|status| {
                let is_mount = status.dev() != own.dev() && !path.is_symlink();
                let is_folder =
                    status.is_dir() && !is_mount && !above.contains(&(status.dev(), status.ino()));
                if is_folder || status.is_file() {
                    self.entries.push(Companion {
                        path: path.clone(),
                        relative: relative.clone(),
                        status,
                    });
                }
                if is_folder { self.walk(&path, &relative, excluded, above) } else { Ok(()) }
            });
            if let Err(error) = added {
                self.warnings.push(format!("a companion file is left out: {error}"));
            }
        }
        above.pop();
        Ok(())
    }
}

/// Weights, or an index of them such as `pytorch_model.bin.index.json`.
fn is_weights(name: &str) -> bool {
    let name = name.to_ascii_lowercase();
    let name = name.split(".index.").next().unwrap_or_default();
    // TensorFlow writes `x.ckpt.index` and `x.ckpt.data-00000-of-00001`; ONNX, `x.onnx.data`.
    name.rsplit_once('.').is_some_and(|(_, extension)| WEIGHTS.contains(&extension))
        || [".ckpt.", ".onnx.", ".data-0"].iter().any(|part| name.contains(part))
}
