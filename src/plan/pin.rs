//! Digests that tie a plan to the files that it was made from.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use indexmap::IndexMap;
use serde_json::json;

use crate::checkpoint::Checkpoint;
use crate::edit::Input;
use crate::error::Result;
use crate::format::names;
use crate::model::files::{described_folder, split};
use crate::storage::BlobRef;

fn digest(value: &serde_json::Value) -> String {
    names::digest(value.to_string().as_bytes())
}

/// Whether a loader reads this companion. Logs, results and the like can change without harm.
fn describes_the_model(checkpoint: &Checkpoint, relative: &Path) -> bool {
    let key = relative.to_string_lossy();
    let layout = &checkpoint.origin.layout;
    let components = layout.components.iter().map(|each| Path::new(&each.name));
    let mut parts = components.chain(layout.companion_folders.iter().map(PathBuf::as_path));
    let folder = described_folder(&key).or(key.ends_with("config.json").then(|| split(&key).0));
    folder.is_some_and(|it| it.is_empty() || parts.any(|part| part == Path::new(it)))
}

/// A digest of the versions of a checkpoint's weights, configs and tokenizer, and of the config
/// values that its last edit used. It does no I/O.
pub(super) fn of_step(result: &Input) -> Option<String> {
    let checkpoint = result.checkpoint().ok()?;
    let companions = checkpoint.companions.entries.iter();
    let companions = companions.filter(|each| describes_the_model(checkpoint, &each.relative));
    let contents = companions.filter_map(|each| each.content.clone()?.ok());
    let companions: Vec<_> = contents.flat_map(|it| it.inputs()).map(|run| run.blob).collect();
    let versions = checkpoint.files_used().chain(&companions).map(|file| {
        let version = file.version();
        // A file with a tag may report its repository's mtime, which changes with any other file.
        (version.size, &version.sample, version.sample.is_none().then_some(version.mtime))
    });
    Some(digest(&json!([versions.collect::<Vec<_>>(), checkpoint.history.settings_used.last()])))
}

/// A digest of the final result's names and shapes, and of samples of each file that it reads. The
/// samples tell apart two files of one size and mtime.
pub(super) fn of_result(result: &Input) -> Result<String> {
    let tensors: Vec<_> = match result {
        Input::Checkpoint(checkpoint) => checkpoint.tensors().collect(),
        Input::Tensor(tensor) => vec![("", tensor)],
        Input::Function(_) => Vec::new(),
    };
    let inputs = tensors.iter().flat_map(|(_, tensor)| tensor.content.inputs());
    let files: IndexMap<_, BlobRef> =
        inputs.map(|run| (Arc::as_ptr(&run.blob).addr(), run.blob)).collect();
    let versions = files.values().map(|file| file.lasting_version()).collect::<Result<Vec<_>>>()?;
    let specs: Vec<_> = tensors.iter().map(|(name, tensor)| (name, &tensor.spec)).collect();
    let text = serde_json::to_vec(&(specs, versions)).unwrap_or_default();
    Ok(names::digest(&text))
}
