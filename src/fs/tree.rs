//! The tree: what is where, and what it reads as. It needs no kernel: `ls` and `cat` walk it too.

use std::borrow::Cow;
use std::collections::HashMap;
use std::ffi::OsStr;
use std::path::{Component, Path};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, SystemTime};

use super::access::{Access, Paths};
use super::model_folder::ModelFolder;
use super::node::{Kind, Node};
use super::rendition::{CASTS, Rendition};
use crate::checkpoint::Checkpoint;
use crate::error::{Error, Result, shown};
use crate::format::dtype::{Dtype, Spec};
use crate::format::shard_index::EXTENSION;
use crate::format::{DAEMON_FILE_NAME, metadata, names};
use crate::source::companions::Companions;
use crate::staging::Staging;
use crate::tensor::Tensor;
use crate::tensor::content::{self, ContentRef};

/// An `as/` tree has all but the last two.
const ROOT: &[(&str, Kind)] = &[
    ("index.json", Kind::Index),
    ("metadata.json", Kind::Metadata),
    ("tensors", Kind::Tensors),
    ("slices", Kind::Slices),
    ("model", Kind::ModelFolder),
    ("as", Kind::Casts),
    ("staging", Kind::Staging),
];
const SLICE_FOLDER: &[(&str, Kind)] =
    &[("all.json", Kind::WholeSidecar), ("all.npy", Kind::WholeArray)];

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

/// One entry of a listing.
pub(crate) struct Entry<'a> {
    pub name: Cow<'a, OsStr>,
    pub node: Node,
    /// The position at which the listing goes on.
    pub next: usize,
}

/// What reading a file can have to wait for.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Place {
    Memory,
    /// The source, and for a staged file the spool too.
    Source,
    /// One pass through the source, after which it is in memory.
    Scan,
    Spool,
}

pub(crate) struct Tree {
    renditions: Vec<Rendition>,
    /// The tensors whose file names were cut, by those file names.
    cut_names: HashMap<Box<str>, usize>,
    model_name: String,
    model_folder: ModelFolder,
    pub(super) staging: Option<Arc<Staging>>,
    info: OnceLock<ContentRef>,
    access: Access,
    modified: SystemTime,
}

impl Tree {
    pub fn new(
        checkpoint: &Arc<Checkpoint>,
        companions: &Companions,
        staging: Option<Arc<Staging>>,
    ) -> Self {
        let files = &checkpoint.origin.files;
        let mut paths = Paths::default();
        let access = files.iter().map(|file| paths.access(&file.path)).reduce(Access::and);
        let access = access.unwrap_or_else(Access::private);
        let modified =
            files.iter().map(|file| file.modified()).max().unwrap_or_else(SystemTime::now);
        let file_names = checkpoint.tensors.keys().map(|name| names::escape(name)).zip(0..);
        Self {
            cut_names: file_names
                .filter(|(file_name, _)| names::is_cut(file_name))
                .map(|(file_name, number)| (Box::from(&*file_name), number))
                .collect(),
            model_name: checkpoint.stem() + EXTENSION,
            model_folder: ModelFolder::new(companions, access, modified),
            renditions: Rendition::all(checkpoint),
            staging,
            info: OnceLock::new(),
            access,
            modified,
        }
    }

    /// The tree with no mount.
    pub fn of(checkpoint: Checkpoint) -> Self {
        let companions = Companions::of(&checkpoint, &[]);
        Self::new(&checkpoint.into(), &companions, None)
    }

    pub fn checkpoint(&self) -> &Checkpoint {
        &self.renditions[0].tensors.checkpoint
    }

    /// Whether `allow_other` lets everyone read it.
    pub fn is_public(&self) -> bool {
        self.access.mode & 0o004 != 0
    }

    /// Gives the tree its [`DAEMON_FILE_NAME`] file.
    pub fn set_daemon_info(&self, text: String) {
        self.info.get_or_init(|| content::bytes(text));
    }

    pub(super) fn staging(&self) -> Result<&Staging> {
        self.staging.as_deref().ok_or_else(|| Error::errno(libc::EROFS))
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
        match folder.kind {
            Kind::Root if folder.rendition > 0 => Node::ROOT.to(Kind::Casts, 0),
            Kind::SliceFolder => folder.to(Kind::Slices, 0),
            Kind::ModelFolder if folder.number > 0 => {
                folder.to(Kind::ModelFolder, self.model_folder.0[folder.number].parent)
            }
            _ => folder.to(Kind::Root, 0),
        }
    }

    /// The entries that a folder has whatever the checkpoint.
    fn fixed(&self, folder: &Node) -> Vec<(&str, Node)> {
        let entries: &[(&str, Kind)] = match folder.kind {
            Kind::Casts => {
                let tree = |((name, _), rendition)| (name, Node { rendition, ..Node::ROOT });
                return CASTS.into_iter().zip(1..).map(tree).collect();
            }
            Kind::Root if folder.rendition > 0 => &ROOT[..ROOT.len() - 2],
            Kind::Root => &ROOT[..ROOT.len() - usize::from(self.staging.is_none())],
            Kind::Tensors => &[(metadata::FILE_NAME, Kind::TensorsMetadata)],
            Kind::SliceFolder if self.checkpoint().tensors[folder.number].dtype().has_values() => {
                SLICE_FOLDER
            }
            Kind::SliceFolder => &SLICE_FOLDER[..1],
            Kind::ModelFolder if folder.number == 0 => &[(&self.model_name, Kind::ModelFile)],
            _ => &[],
        };
        entries.iter().map(|&(name, kind)| (name, folder.to(kind, folder.number))).collect()
    }

    /// `None` for a name that is simply absent; an error for a slice that cannot be.
    pub fn lookup(&self, folder: &Node, name: &OsStr) -> Result<Option<Node>> {
        if let Some((_, node)) = self.fixed(folder).into_iter().find(|(each, _)| *each == name) {
            return Ok(Some(node));
        }
        let of_tensor = |kind, file_name| Some(folder.to(kind, self.number_of(file_name)?));
        Ok(match (folder.kind, name.to_str()) {
            (Kind::Root, Some(DAEMON_FILE_NAME)) if *folder == Node::ROOT => {
                self.info.get().map(|_| folder.to(Kind::DaemonInfo, 0))
            }
            (Kind::Tensors, Some(name)) => match name.strip_suffix(".json") {
                Some(stem) => of_tensor(Kind::Sidecar, stem),
                None => of_tensor(Kind::Raw, name),
            },
            (Kind::Slices, Some(name)) => of_tensor(Kind::SliceFolder, name),
            (Kind::SliceFolder, Some(name)) => {
                let node = Node { kind: Kind::Slice, name: Some(name.into()), ..folder.clone() };
                self.content(&node)?;
                Some(node)
            }
            (Kind::ModelFolder, _) => self
                .model_folder
                .find(folder.number, name)
                .map(|number| self.member(folder, number)),
            (Kind::Staging, Some(name)) => {
                self.staging()?.find(name).map(|number| folder.to(Kind::Staged, number as usize))
            }
            _ => None,
        })
    }

    fn number_of(&self, file_name: &str) -> Option<usize> {
        match names::unescape(file_name) {
            Some(name) => self.checkpoint().tensors.get_index_of(&*name),
            None => self.cut_names.get(file_name).copied(),
        }
    }

    fn member(&self, folder: &Node, number: usize) -> Node {
        let is_file = self.model_folder.0[number].content.is_some();
        folder.to(if is_file { Kind::Companion } else { Kind::ModelFolder }, number)
    }

    /// A folder's entries from `position` on.
    pub fn list<'a>(
        &'a self,
        folder: &'a Node,
        mut position: usize,
    ) -> impl Iterator<Item = Entry<'a>> {
        let fixed = self.fixed(folder);
        std::iter::from_fn(move || {
            let entry = if let Some((name, node)) = fixed.get(position) {
                Entry { name: OsStr::new(*name).into(), node: node.clone(), next: position + 1 }
            } else {
                let entry = self.entry(folder, position - fixed.len())?;
                Entry { next: fixed.len() + entry.next, ..entry }
            };
            position = entry.next;
            Some(entry)
        })
    }

    fn entry(&self, folder: &Node, position: usize) -> Option<Entry<'_>> {
        let file_name =
            |number| Some(names::escape(self.checkpoint().tensors.get_index(number)?.0));
        let (name, kind, number) = match folder.kind {
            Kind::Tensors if position.is_multiple_of(2) => {
                (file_name(position / 2)?, Kind::Raw, position / 2)
            }
            Kind::Tensors => (file_name(position / 2)? + ".json", Kind::Sidecar, position / 2),
            Kind::Slices => (file_name(position)?, Kind::SliceFolder, position),
            Kind::ModelFolder => {
                let number = *self.model_folder.0[folder.number].children.get(position)?;
                let name = Cow::from(&self.model_folder.0[number].name);
                return Some(Entry { name, node: self.member(folder, number), next: position + 1 });
            }
            Kind::Staging => {
                let (name, number) = self.staging.as_ref()?.next_from(position as u64)?;
                (name.to_string().into(), Kind::Staged, number as usize)
            }
            _ => return None,
        };
        let next = 1 + if kind == Kind::Staged { number } else { position };
        Some(Entry {
            name: Cow::Owned(name.into_owned().into()),
            node: folder.to(kind, number),
            next,
        })
    }

    /// A file's bytes. Getting them, and their length, reads no tensor data.
    pub fn content(&self, node: &Node) -> Result<ContentRef> {
        let (rendition, number) = (&self.renditions[usize::from(node.rendition)], node.number);
        let absent = || Error::errno(libc::ENOENT);
        match node.kind {
            Kind::DaemonInfo => self.info.get().cloned().ok_or_else(absent),
            Kind::Index => Ok(rendition.index()),
            Kind::Metadata | Kind::TensorsMetadata => Ok(self.renditions[0].metadata()),
            Kind::Raw => Ok(rendition.tensors.get(number)?.1.content),
            Kind::Sidecar => rendition.sidecar(number),
            Kind::WholeSidecar => rendition.slice_file(number, "all.json"),
            Kind::WholeArray => rendition.slice_file(number, "all.npy"),
            Kind::Slice => rendition.slice_file(number, node.name.as_deref().unwrap_or_default()),
            Kind::ModelFile => rendition.model(),
            Kind::Companion => self.model_folder.0[number].content.clone().ok_or_else(absent)?,
            Kind::Staged => self.staging()?.content(number as u64),
            _ => Err(Error::errno(libc::EISDIR)),
        }
    }

    #[expect(clippy::case_sensitive_file_extension_comparisons, reason = "names here are exact")]
    pub(super) fn place(&self, node: &Node) -> Place {
        match (node.kind, node.name.as_deref()) {
            (Kind::Slice, Some(name))
                if name.ends_with(".stats.json") || name.ends_with(".png") =>
            {
                Place::Scan
            }
            (Kind::Slice, Some(name)) if name.ends_with(".json") => Place::Memory,
            (
                Kind::DaemonInfo
                | Kind::Index
                | Kind::Metadata
                | Kind::TensorsMetadata
                | Kind::Sidecar
                | Kind::WholeSidecar,
                _,
            ) => Place::Memory,
            (Kind::Staged, _) if self.is_staged_json(node.number as u64) => Place::Spool,
            _ => Place::Source,
        }
    }

    /// No tensor's file has such a name.
    fn is_staged_json(&self, number: u64) -> bool {
        let next = self.staging.as_ref().and_then(|staging| staging.next_from(number));
        next.is_some_and(|(name, found)| found == number && name.ends_with(".json"))
    }

    /// The tensors that a path stands for, with their names: all of a tree or its `tensors/`, one
    /// tensor or slice, or any other file as bytes.
    pub fn tensors_at(&self, path: &Path) -> Result<Vec<(String, Tensor)>> {
        let node = self.resolve(path)?;
        if matches!(node.kind, Kind::Root | Kind::Tensors) {
            let tensors = self.renditions[usize::from(node.rendition)].tensors.from(0);
            return Ok(tensors.map(|(name, tensor)| (name.to_owned(), tensor)).collect());
        }
        let content = self.file_at(path)?;
        let spec = Spec::new(Dtype::U8, [content.len()]);
        Ok(vec![(path.to_string_lossy().into_owned(), Tensor { spec, content })])
    }

    pub fn file_at(&self, path: &Path) -> Result<ContentRef> {
        match self.resolve(path)? {
            node if node.is_folder() => Err(Error::invalid(format!("{} is a folder", shown(path)))
                .with_hint("`safetfs ls` lists it")),
            node => self.content(&node),
        }
    }

    /// Fails if a file that these bytes come from has been written to.
    pub fn check_unchanged(&self, node: &Node) -> Result<()> {
        let extent = match node.kind {
            Kind::Raw | Kind::Slice | Kind::WholeArray => {
                self.checkpoint().tensors[node.number].content.extent(0)
            }
            Kind::Companion => self.content(node)?.extent(0),
            Kind::ModelFile => {
                return self
                    .checkpoint()
                    .origin
                    .files
                    .iter()
                    .try_for_each(|file| file.check_unchanged());
            }
            _ => None,
        };
        extent.map_or(Ok(()), |extent| extent.file.check_unchanged())
    }

    pub fn attributes(&self, node: &Node) -> Result<Attributes> {
        let is_folder = node.is_folder();
        let (mut access, mut modified) = (self.access, self.modified);
        let writable = Access { uid: Access::private().uid, mode: access.mode | 0o200, ..access };
        let size = match node.kind {
            Kind::ModelFolder | Kind::Companion => {
                let member = &self.model_folder.0[node.number];
                (access, modified) = (member.access, member.modified);
                member.size
            }
            Kind::Staging => {
                (access, modified) = (writable, self.staging()?.created());
                0
            }
            Kind::Staged => {
                let status = self.staging()?.status(node.number as u64)?;
                (access, modified) = (writable, status.modified);
                access.mode = status.mode.unwrap_or(access.mode);
                status.size
            }
            // With too many tensors for one header the file is still listed; opening it says why.
            Kind::ModelFile => self.content(node).map_or(0, |content| content.len()),
            _ if is_folder => 0,
            _ => self.content(node)?.len(),
        };
        // Only tensors count in full, so that `du` gives the checkpoint's size. The rest report one
        // block and not none, which `tar -S` would take for a file of zeros.
        let blocks = match node.kind {
            Kind::Raw | Kind::Sidecar | Kind::TensorsMetadata | Kind::Staged
                if node.rendition == 0 =>
            {
                size.div_ceil(512)
            }
            _ => size.min(1),
        };
        // F16 and BF16 files have equal sizes, so with equal times rsync would take one for the other.
        let modified = modified - Duration::from_secs(2 * u64::from(node.rendition));
        let Access { uid, gid, mode } = access;
        let mode = if is_folder { mode | (mode & 0o444) >> 2 } else { mode };
        Ok(Attributes { is_folder, size, blocks, modified, mode, uid, gid })
    }
}
