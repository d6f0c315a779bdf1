//! The tensor that a path of a mount stands for.

use std::path::Path;

use super::gguf_tensors::scale_beside;
use crate::checkpoint::Checkpoint;
use crate::container::is_mounted_tree;
use crate::container::raw_folder::raw_file;
use crate::error::{Context, Error, Result};
use crate::format::dtype::Dtype;
use crate::format::{names, tree_index};
use crate::storage::local;
use crate::tensor::Tensor;
use crate::text::shown;

impl Tensor {
    /// Opens a raw file that has a sidecar, such as `MNT/tensors/NAME` or `MNT/slices/NAME/0:4`.
    ///
    /// # Errors
    /// If either file is missing, or they disagree.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let (through_path, _) =
            raw_file(&local::at(path)).map_err(|error| explained(path, error))?;
        let path = path.canonicalize().context("find", path)?;
        if through_path.dtype() == Dtype::NVFP4
            && let Some(scaled) = with_scale(&path)?
        {
            return Ok(scaled);
        }
        Ok(from_source(&path, through_path.nbytes()).unwrap_or(through_path))
    }
}

/// Adds the reason to the error for an invalid slice, which a mount can report only as `ENOENT`.
/// The error keeps its kind.
fn explained(path: &Path, error: Error) -> Error {
    let reason = || {
        let folder = path.parent()?.canonicalize().ok()?;
        let slices = folder.parent().filter(|slices| slices.ends_with("slices"))?;
        let whole = slices.with_file_name("tensors").join(folder.file_name()?);
        let (tensor, _) = raw_file(&local::at(whole)).ok()?;
        tensor.slice(path.file_name()?.to_str()?).err()
    };
    let is_missing = error.raw_os_error() == Some(libc::ENOENT);
    let Some(mut reason) = is_missing.then(reason).flatten() else { return error };
    reason.kind = error.kind;
    reason.during(format_args!("cannot open {}", shown(path)))
}

/// The root of the tree that a tensor or a slice is in, the tensor's file name, and the index.
fn parts_of(path: &Path) -> Option<(&Path, &str, &str)> {
    let parts: Vec<_> =
        path.iter().rev().take(3).map(|part| part.to_str()).collect::<Option<_>>()?;
    let (depth, file_name, index) = match parts[..] {
        [index, file_name, "slices"] => (3, file_name, index),
        [file_name, "tensors", ..] => (2, file_name, "all"),
        _ => return None,
    };
    Some((path.ancestors().nth(depth)?, file_name, index))
}

/// Blocks of NVFP4 with the scale that their tree has beside them, if it has one.
fn with_scale(path: &Path) -> Result<Option<Tensor>> {
    let Some((tree, file_name, index)) = parts_of(path) else { return Ok(None) };
    let at = |name: &str| local::at(tree.join("tensors").join(name));
    let Some(name) = scale_beside(file_name).filter(|name| !at(name).is_missing()) else {
        return Ok(None);
    };
    let (scale, _) = raw_file(&at(&name))?;
    raw_file(&at(file_name))?.0.with_scale(&scale, &name)?.slice(index).map(Some)
}

/// Opens the tensor through its mount's index, so as to read directly from the source file. That
/// pays only for a tensor larger than the index.
fn from_source(path: &Path, nbytes: u64) -> Option<Tensor> {
    let (tree, file_name, index) = parts_of(path).filter(|(tree, ..)| is_mounted_tree(tree))?;
    tree.join(tree_index::FILE_NAME).metadata().ok().filter(|status| status.len() < nbytes)?;
    let checkpoint = Checkpoint::open(tree).ok()?;
    let tensor = checkpoint.tensor(&names::unescape(file_name)?).ok()?;
    tensor.content.plain()?.blob.descriptor()?;
    tensor.slice(index).ok()
}
