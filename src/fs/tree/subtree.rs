//! The interface of each part of the tree. No method reads tensor data.

use std::borrow::Cow;
use std::ffi::OsStr;
use std::sync::Arc;
use std::time::SystemTime;

use super::access::Access;
use super::node::Node;
use crate::checkpoint::Checkpoint;
use crate::error::{Error, Result};
use crate::staging::Staging;
use crate::tensor::content::ContentRef;

#[derive(Clone, Copy)]
pub(crate) struct Attributes {
    pub is_folder: bool,
    pub size: u64,
    /// The number of 512-byte blocks.
    pub blocks: u64,
    pub modified: SystemTime,
    pub mode: u16,
    pub uid: u32,
    pub gid: u32,
}

impl Attributes {
    /// A file's attributes, with one block, so that only tensors add up in `du`. With no blocks,
    /// `tar -S` would take it for a file of zeros.
    pub(super) fn file(size: u64, access: Access, modified: SystemTime) -> Self {
        let Access { uid, gid, mode } = access;
        Self { is_folder: false, size, blocks: size.min(1), modified, mode, uid, gid }
    }

    pub(super) fn counted_in_full(self) -> Self {
        Self { blocks: self.size.div_ceil(512), ..self }
    }

    pub(super) fn folder(access: Access, modified: SystemTime) -> Self {
        let mode = access.mode | (access.mode & 0o444) >> 2;
        Self { is_folder: true, mode, ..Self::file(0, access, modified) }
    }
}

/// One entry of a listing.
pub(crate) struct DirEntry<'a> {
    pub name: Cow<'a, OsStr>,
    pub node: Node,
    /// The position at which the listing goes on.
    pub next: usize,
}

impl DirEntry<'_> {
    pub(super) fn at(position: usize, name: impl Into<String>, node: Node) -> Self {
        Self { name: Cow::Owned(name.into().into()), node, next: position + 1 }
    }
}

/// What a node is in the staging.
pub(crate) enum Writable<'a> {
    /// A folder, with the prefix of its files' names.
    Folder(&'a Staging, String),
    File(&'a Arc<Staging>, u64),
}

pub(super) trait Subtree: Send + Sync {
    fn attributes(&self, node: &Node) -> Result<Attributes>;

    fn content(&self, _file: &Node) -> Result<ContentRef> {
        Err(Error::errno(libc::EISDIR))
    }

    /// Looks up `name` in a folder. `None` if it is absent, and an error if there is a reason to
    /// report.
    fn lookup(&self, _folder: &Node, _name: &OsStr) -> Result<Option<Node>> {
        Ok(None)
    }

    /// The first entry from `position` on.
    fn entry(&self, _folder: &Node, _position: usize) -> Result<Option<DirEntry<'_>>> {
        Ok(None)
    }

    /// A folder's parent. It is never called for the subtree's top.
    fn parent(&self, folder: &Node) -> Result<Node> {
        Ok(folder.to(0))
    }

    /// The checkpoint whose tensors a folder stands for.
    fn checkpoint(&self, _folder: &Node) -> Option<Result<&Checkpoint>> {
        None
    }

    /// Why it lacks the files that it usually has.
    fn problem(&self) -> Option<Error> {
        None
    }

    /// Whether its files are those that stock loaders map.
    fn is_for_loaders(&self) -> bool {
        false
    }

    /// Whether finding its entries would read files.
    fn waits_to_list(&self) -> bool {
        false
    }

    fn writable(&self, _node: &Node) -> Option<Writable<'_>> {
        None
    }
}
