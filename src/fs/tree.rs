//! The read-only tree of a checkpoint. It needs no kernel: `ls` and `cat` walk it too.

use std::borrow::Cow;
use std::collections::HashMap;
use std::ffi::OsStr;
use std::path::{Component, Path};
use std::sync::{Arc, OnceLock};
use std::time::SystemTime;

use super::access::Access;
use super::node::{Kind, Node};
use super::{CARD_NAME, index_json};
use crate::checkpoint::content::{self, Shared};
use crate::checkpoint::{Checkpoint, Tensor};
use crate::error::{Error, Result, quoted, shown};
use crate::format::{metadata, names, sidecar};

const ROOT: &[(&str, Kind)] = &[
    ("index.json", Kind::Index),
    ("metadata.json", Kind::Metadata),
    ("tensors", Kind::Tensors),
    ("slices", Kind::Slices),
];
const SLICE_FOLDER: &[(&str, Kind)] = &[("all.json", Kind::WholeSidecar)];

pub(crate) struct Attributes {
    pub is_folder: bool,
    pub size: u64,
    /// Of 512 bytes.
    pub blocks: u64,
    pub modified: SystemTime,
    pub mode: u16,
    pub uid: u32,
    pub gid: u32,
}

pub(crate) struct Tree {
    checkpoint: Arc<Checkpoint>,
    /// The tensors whose file names were cut, by those file names.
    cut_names: HashMap<String, usize>,
    index: OnceLock<Shared>,
    metadata: Shared,
    card: OnceLock<Shared>,
    access: Access,
    modified: SystemTime,
}

impl Tree {
    pub fn new(checkpoint: Arc<Checkpoint>) -> Self {
        let files = &checkpoint.origin.files;
        let file_names = checkpoint.tensors.keys().map(|name| names::escape(name)).zip(0..);
        Self {
            cut_names: file_names
                .filter(|(file_name, _)| names::is_cut(file_name))
                .map(|(file_name, number)| (file_name.into_owned(), number))
                .collect(),
            index: OnceLock::new(),
            metadata: content::bytes(metadata::to_file(checkpoint.metadata.as_ref())),
            card: OnceLock::new(),
            access: Access::of(files.iter().map(Arc::as_ref)),
            modified: files
                .iter()
                .map(|file| file.modified())
                .max()
                .unwrap_or_else(SystemTime::now),
            checkpoint,
        }
    }

    pub fn checkpoint(&self) -> &Checkpoint {
        &self.checkpoint
    }

    /// Gives the tree its [`CARD_NAME`] file.
    pub fn set_card(&self, text: String) {
        self.card.get_or_init(|| content::bytes(text));
    }

    /// The node at `path`, which is relative to the root even if it starts with a slash.
    pub fn resolve(&self, path: &Path) -> Result<Node> {
        let mut node = Node::ROOT;
        for part in path.components() {
            node = match part {
                Component::Normal(_) if !node.is_folder() => {
                    return Err(Error::not_found(format!("{} goes through a file", shown(path))));
                }
                Component::Normal(name) => self.lookup(&node, name)?.ok_or_else(|| {
                    Error::not_found(format!("the tree has no {}", shown(path)))
                        .with_hint("`safetfs ls SOURCE tensors` lists the tensors' file names")
                })?,
                Component::ParentDir => self.parent(&node),
                _ => node,
            };
        }
        Ok(node)
    }

    pub fn parent(&self, folder: &Node) -> Node {
        folder.to(if folder.kind == Kind::SliceFolder { Kind::Slices } else { Kind::Root }, 0)
    }

    /// `None` for a name that is simply absent; an error for a slice that cannot be.
    pub fn lookup(&self, folder: &Node, name: &OsStr) -> Result<Option<Node>> {
        let Some(name) = name.to_str() else { return Ok(None) };
        let among = |fixed: &[(&str, Kind)]| {
            let found = fixed.iter().find(|(each, _)| *each == name);
            found.map(|&(_, kind)| folder.to(kind, folder.number))
        };
        let of_tensor = |kind, file_name| Some(folder.to(kind, self.number_of(file_name)?));
        Ok(match folder.kind {
            Kind::Root if name == CARD_NAME => self.card.get().map(|_| folder.to(Kind::Card, 0)),
            Kind::Root => among(ROOT),
            Kind::Tensors if name == metadata::FILE_NAME => {
                Some(folder.to(Kind::TensorsMetadata, 0))
            }
            Kind::Tensors => match name.strip_suffix(".json") {
                Some(stem) => of_tensor(Kind::Sidecar, stem),
                None => of_tensor(Kind::Raw, name),
            },
            Kind::Slices => of_tensor(Kind::SliceFolder, name),
            Kind::SliceFolder => {
                let node = among(SLICE_FOLDER).unwrap_or_else(|| Node {
                    kind: Kind::Slice,
                    name: Some(name.into()),
                    ..folder.clone()
                });
                self.content(&node)?;
                Some(node)
            }
            _ => return Err(Error::errno(libc::ENOTDIR)),
        })
    }

    fn number_of(&self, file_name: &str) -> Option<usize> {
        match names::unescape(file_name) {
            Some(name) => self.checkpoint.tensors.get_index_of(&*name),
            None => self.cut_names.get(file_name).copied(),
        }
    }

    /// The entry at `position` of a folder's listing.
    pub fn entry(&self, folder: &Node, position: usize) -> Option<(Cow<'_, str>, Node)> {
        let among = |fixed: &[(&'static str, Kind)]| {
            let &(name, kind) = fixed.get(position)?;
            Some((name.into(), folder.to(kind, folder.number)))
        };
        let file_name = |number| Some(names::escape(self.checkpoint.tensors.get_index(number)?.0));
        match (folder.kind, position.saturating_sub(1) / 2) {
            (Kind::Root, _) => among(ROOT),
            (Kind::Tensors, _) if position == 0 => {
                among(&[(metadata::FILE_NAME, Kind::TensorsMetadata)])
            }
            (Kind::Tensors, number) if position % 2 == 1 => {
                Some((file_name(number)?, folder.to(Kind::Raw, number)))
            }
            (Kind::Tensors, number) => {
                Some((file_name(number)? + ".json", folder.to(Kind::Sidecar, number)))
            }
            (Kind::Slices, _) => {
                Some((file_name(position)?, folder.to(Kind::SliceFolder, position)))
            }
            (Kind::SliceFolder, _) => among(SLICE_FOLDER),
            _ => None,
        }
    }

    fn tensor(&self, node: &Node) -> Result<(&str, Tensor)> {
        let found = self.checkpoint.tensors.get_index(node.number);
        let (name, tensor) = found.ok_or_else(|| Error::errno(libc::ESTALE))?;
        Ok((name, tensor.clone()))
    }

    /// A file's bytes. Getting them, and their length, reads no tensor data.
    pub fn content(&self, node: &Node) -> Result<Shared> {
        Ok(match node.kind {
            Kind::Card => self.card.get().cloned().ok_or_else(|| Error::errno(libc::ENOENT))?,
            Kind::Index => self.index.get_or_init(|| index_json::content(&self.checkpoint)).clone(),
            Kind::Metadata | Kind::TensorsMetadata => self.metadata.clone(),
            Kind::Raw => self.tensor(node)?.1.content,
            Kind::Sidecar => {
                let (name, tensor) = self.tensor(node)?;
                content::bytes(sidecar::to_file(&tensor.spec, Some(name)))
            }
            Kind::WholeSidecar => self.slice_file(node, "all.json")?,
            Kind::Slice => self.slice_file(node, node.name.as_deref().unwrap_or_default())?,
            Kind::Root | Kind::Tensors | Kind::Slices | Kind::SliceFolder => {
                return Err(Error::errno(libc::EISDIR));
            }
        })
    }

    fn slice_file(&self, node: &Node, file_name: &str) -> Result<Shared> {
        let (name, tensor) = self.tensor(node)?;
        let file = match file_name.strip_suffix(".json") {
            Some(index) => {
                tensor.slice(index).map(|slice| content::bytes(sidecar::to_file(&slice.spec, None)))
            }
            None => tensor.slice(file_name).map(|slice| slice.content),
        };
        file.map_err(|error| {
            error.about(format!(
                "no slice {} of {} ({}):",
                quoted(file_name),
                quoted(name),
                tensor.spec
            ))
        })
    }

    /// Fails if the source that a file's bytes come from has been written to.
    pub fn check_unchanged(&self, node: &Node) -> Result<()> {
        match node.kind {
            Kind::Raw | Kind::Slice => {
                let extent = self.checkpoint.tensors[node.number].content.extent(0);
                extent.map_or(Ok(()), |extent| extent.file.check_unchanged())
            }
            _ => Ok(()),
        }
    }

    pub fn attributes(&self, node: &Node) -> Result<Attributes> {
        let is_folder = node.is_folder();
        let size = if is_folder { 0 } else { self.content(node)?.len() };
        // Only tensors/ counts in full, so that `du` gives the checkpoint's size. The rest report
        // one block and not none, which `tar -S` would take for a file of zeros.
        let blocks = match node.kind {
            Kind::Raw | Kind::Sidecar | Kind::TensorsMetadata => size.div_ceil(512),
            _ => size.min(1),
        };
        let Access { uid, gid, mode } = self.access;
        let mode = if is_folder { mode | mode >> 2 } else { mode };
        Ok(Attributes { is_folder, size, blocks, modified: self.modified, mode, uid, gid })
    }
}
