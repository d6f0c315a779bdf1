//! A folder whose entries are the tops of other subtrees: a root, or `as/`.

use std::ffi::OsStr;
use std::sync::Arc;

use super::node::Node;
use super::subtree::{Attributes, DirEntry, Subtree};
use super::view::View;
use crate::checkpoint::Checkpoint;
use crate::error::Result;

pub(super) struct Folder {
    pub view: Arc<View>,
    /// Whether it is the root of that view.
    pub is_root: bool,
    /// Each child's name and subtree number. A name that begins with a dot is not listed.
    pub children: Vec<(&'static str, u8)>,
}

impl Folder {
    pub fn empty(view: &Arc<View>) -> Self {
        Self { view: view.clone(), is_root: false, children: Vec::new() }
    }
}

impl Subtree for Folder {
    fn attributes(&self, _: &Node) -> Result<Attributes> {
        Ok(self.view.folder())
    }

    fn lookup(&self, _: &Node, name: &OsStr) -> Result<Option<Node>> {
        let found = self.children.iter().find(|(each, _)| *each == name);
        Ok(found.map(|&(_, subtree)| Node::top_of(subtree)))
    }

    fn entry(&self, _: &Node, position: usize) -> Result<Option<DirEntry<'_>>> {
        let found = self.children.iter().filter(|(name, _)| !name.starts_with('.')).nth(position);
        Ok(found.map(|&(name, subtree)| DirEntry::at(position, name, Node::top_of(subtree))))
    }

    fn checkpoint(&self, _: &Node) -> Option<Result<&Checkpoint>> {
        self.is_root.then(|| Ok(&**self.view.checkpoint()?))
    }
}
