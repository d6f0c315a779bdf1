//! `tensors/`: the metadata, then each tensor's raw bytes and its sidecar.

use std::ffi::OsStr;
use std::sync::Arc;

use super::node::Node;
use super::subtree::{Attributes, DirEntry, Subtree};
use super::view::View;
use crate::checkpoint::Checkpoint;
use crate::error::{Error, Result};
use crate::format::{metadata, sidecar};
use crate::tensor::content::{self, ContentRef};

pub(super) struct Tensors(Arc<View>);

/// A file of the folder. Tensors are identified by their index in the checkpoint.
enum File {
    Metadata,
    Raw(usize),
    Sidecar(usize),
}

impl File {
    /// The file at `position` in the listing, which is one less than its node's number.
    fn at(position: usize) -> Self {
        match position {
            0 => Self::Metadata,
            _ if position % 2 == 1 => Self::Raw(position / 2),
            _ => Self::Sidecar(position / 2 - 1),
        }
    }

    fn position(self) -> usize {
        match self {
            Self::Metadata => 0,
            Self::Raw(tensor) => 2 * tensor + 1,
            Self::Sidecar(tensor) => 2 * tensor + 2,
        }
    }
}

impl Tensors {
    pub fn of(view: Arc<View>) -> Box<dyn Subtree> {
        Box::new(Self(view))
    }
}

impl Subtree for Tensors {
    fn attributes(&self, node: &Node) -> Result<Attributes> {
        if node.number == 0 {
            return Ok(self.0.folder());
        }
        let file = self.0.file(&self.content(node)?);
        Ok(if self.0.is_source { file.counted_in_full() } else { file })
    }

    fn content(&self, file: &Node) -> Result<ContentRef> {
        match File::at(file.number.checked_sub(1).ok_or_else(|| Error::errno(libc::EISDIR))?) {
            File::Metadata => self.0.metadata(),
            File::Raw(number) => Ok(self.0.tensor(number)?.1.content.clone()),
            File::Sidecar(number) => {
                let (name, tensor) = self.0.tensor(number)?;
                Ok(content::bytes(sidecar::to_file(&tensor.spec, Some(name))))
            }
        }
    }

    fn lookup(&self, folder: &Node, name: &OsStr) -> Result<Option<Node>> {
        let Some(name) = name.to_str() else { return Ok(None) };
        let file = match name.strip_suffix(".json") {
            _ if name == metadata::FILE_NAME => Some(File::Metadata),
            Some(stem) => self.0.number_of(stem)?.map(File::Sidecar),
            None => self.0.number_of(name)?.map(File::Raw),
        };
        Ok(file.map(|file| folder.to(file.position() + 1)))
    }

    fn entry(&self, folder: &Node, position: usize) -> Result<Option<DirEntry<'_>>> {
        let name = match File::at(position) {
            File::Metadata => Some(metadata::FILE_NAME.into()),
            File::Raw(number) => self.0.file_name(number)?,
            File::Sidecar(number) => self.0.file_name(number)?.map(|stem| stem + ".json"),
        };
        Ok(name.map(|name| DirEntry::at(position, name, folder.to(position + 1))))
    }

    fn checkpoint(&self, folder: &Node) -> Option<Result<&Checkpoint>> {
        (folder.number == 0).then(|| Ok(&**self.0.checkpoint()?))
    }
}
