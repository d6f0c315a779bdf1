//! Digests that tie a plan to the files that it was made from.

use std::sync::Arc;

use indexmap::IndexMap;
use serde_json::json;

use crate::edit::Input;
use crate::error::Result;
use crate::format::names;
use crate::storage::BlobRef;

fn digest(value: &serde_json::Value) -> String {
    names::digest(value.to_string().as_bytes())
}

/// The versions of a checkpoint's files, and what its last edit took from a config. It reads nothing.
pub(super) fn of_step(result: &Input) -> Option<String> {
    let checkpoint = result.checkpoint().ok()?;
    let versions = checkpoint.files_used().map(|file| {
        let version = file.version();
        // The time of a file that has a tag can be its repository's, which moves with any other.
        (version.size, &version.sample, version.sample.is_none().then_some(version.mtime))
    });
    Some(digest(&json!([versions.collect::<Vec<_>>(), checkpoint.history.settings_used.last()])))
}

/// The names and shapes of the last result, and samples of each file that it reads. Those tell apart
/// two files of one size and time.
pub(super) fn of_result(result: &Input) -> Result<String> {
    let tensors: Vec<_> = match result {
        Input::Checkpoint(checkpoint) => checkpoint.tensors().collect(),
        Input::Tensor(tensor) => vec![("", tensor)],
    };
    let inputs = tensors.iter().flat_map(|(_, tensor)| tensor.content.inputs());
    let files: IndexMap<_, BlobRef> =
        inputs.map(|run| (Arc::as_ptr(&run.blob).addr(), run.blob)).collect();
    let versions = files.values().map(|file| file.lasting_version()).collect::<Result<Vec<_>>>()?;
    let specs: Vec<_> = tensors.iter().map(|(name, tensor)| (name, &tensor.spec)).collect();
    let text = serde_json::to_vec(&(specs, versions)).unwrap_or_default();
    Ok(names::digest(&text))
}
