//! A mount, or a tree in one, read by its `index.json`.

use std::collections::HashMap;
use std::path::Path;

use super::listed::reachable;
use super::{Container, raw_folder};
use crate::checkpoint::Checkpoint;
use crate::error::{Context, Error, Kind, Result};
use crate::format::dtype::Spec;
use crate::format::tree_index::{self, TreeIndex};
use crate::format::{DAEMON_FILE_NAME, PREVIEW, PROBLEMS, json};
use crate::storage::{Location, Version, local};
use crate::tensor::{Tensor, content};
use crate::text::printable;

pub(super) struct MountedTree;

/// Whether `folder` is a mount, its preview or one of its `as/` trees. A copy of one is not: it lacks the
/// daemon's unlisted file, and its files may have been edited since its index was written.
pub(crate) fn is_mounted_tree(folder: &Path) -> bool {
    folder.join(tree_index::FILE_NAME).is_file()
        && ["", "..", "../.."].iter().any(|up| folder.join(up).join(DAEMON_FILE_NAME).exists())
}

/// A mount's `preview/`, if `folder` is that or the `staging/` beside it. Only the daemon knows what
/// the staged files mean, since that depends on how they came to be.
pub(crate) fn preview_of(folder: &Location) -> Option<Result<Location>> {
    let folder = folder.resolved().ok()?;
    let preview = folder.beside(PREVIEW);
    let is_one = ["staging", PREVIEW].contains(&&*folder.name())
        && folder.beside(DAEMON_FILE_NAME).path.exists()
        && preview.is_folder();
    is_one.then(|| match std::fs::read_to_string(preview.join(PROBLEMS).path) {
        Ok(text) => {
            let lines = text.trim_end().replace('\n', "\n  ");
            Err(Error::invalid(format!("{folder} cannot be committed as it is:\n  {lines}")))
        }
        Err(_) => Ok(preview),
    })
}

impl Container for MountedTree {
    fn open_folder(&self, folder: &Location) -> Option<Result<Checkpoint>> {
        folder.local_path()?;
        if let Some(preview) = preview_of(folder) {
            return Some(preview.and_then(|tree| open(&tree.join("tensors"))));
        }
        let tensors = raw_folder::find(folder)?.resolved().ok()?;
        let is_mounted = tensors.name() == "tensors" && is_mounted_tree(&tensors.folder().path);
        is_mounted.then(|| open(&tensors))
    }
}

/// Opens a mounted tree from its `index.json`. Tensors are read directly from each source file that
/// is unchanged since mounting, and otherwise through the mount.
fn open(tensors: &Location) -> Result<Checkpoint> {
    let at = tensors.beside(tree_index::FILE_NAME);
    // All files of a tree share one mtime, so this version detects a newer preview, or another
    // checkpoint mounted on the folder.
    let version = at.status()?.version;
    let mut checkpoint = raw_folder::metadata(tensors)?;
    let text = std::fs::read_to_string(&at.path).context("read", &at.path)?;
    if at.status()?.version != version {
        let message = format!("{} changed while it was being opened", at.folder());
        return Err(Error::new(Kind::Os(libc::ESTALE), message).with_hint("try again"));
    }
    let index: TreeIndex = json::parse(&text).map_err(|defect| defect.about(&at))?;
    let files = index.files.iter();
    let sources: HashMap<_, _> =
        files.filter_map(|(path, listed)| Some((path, reachable(path, listed)?))).collect();
    for (name, listed) in index.tensors {
        let spec = Spec::new(listed.dtype, listed.shape);
        let size = listed.nbytes;
        spec.check_length(size).map_err(|defect| defect.about(printable(&listed.path)))?;
        let content = match listed.file.and_then(|file| sources.get(&file)).zip(listed.offset) {
            Some((whole, offset)) if offset.saturating_add(size) <= whole.len() => {
                content::range(whole, offset, size)
            }
            _ => {
                let version = Version { size, ..version.clone() };
                content::stored(&local::expect(tensors.beside(listed.path).path, version))
            }
        };
        checkpoint.tensors.insert(name, Tensor { spec, content });
    }
    Ok(checkpoint)
}
