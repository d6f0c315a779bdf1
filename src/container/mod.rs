//! The forms in which a checkpoint is stored: one file or one folder each.

mod mounted_tree;
pub(crate) mod npy;
pub(crate) mod raw_folder;
pub(crate) mod safetensors;

pub(crate) use self::mounted_tree::{is_mounted_tree, listed_file, preview_of};
use crate::checkpoint::Checkpoint;
use crate::error::{Defect, Result};
use crate::storage::{BlobRef, Location};

/// Each is asked in turn. Safetensors has no signature, so it comes last and takes any file.
const CONTAINERS: &[&dyn Container] =
    &[&mounted_tree::MountedTree, &raw_folder::RawFolder, &safetensors::Safetensors];

/// Both calls give `None` for what is not of this kind. They read no tensor data.
trait Container {
    /// `label` is what messages call the file.
    fn open_file(&self, _file: &BlobRef, _label: &str) -> Option<Result<Checkpoint>> {
        None
    }

    fn open_folder(&self, _folder: &Location) -> Option<Result<Checkpoint>> {
        None
    }
}

pub(crate) fn open_file(file: &BlobRef, label: &str) -> Result<Checkpoint> {
    let opened = CONTAINERS.iter().find_map(|container| container.open_file(file, label));
    opened.unwrap_or_else(|| Err(Defect::new("is not a checkpoint").about(label)))
}

/// `None` if the folder is not itself a container, though it may hold some.
pub(crate) fn open_folder(folder: &Location) -> Option<Result<Checkpoint>> {
    CONTAINERS.iter().find_map(|container| container.open_folder(folder))
}
