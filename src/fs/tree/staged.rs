//! `staging/`: the writable copy of `tensors/`.

use std::ffi::OsStr;
use std::sync::Arc;

use super::access::Access;
use super::node::Node;
use super::subtree::{Attributes, Entry, Subtree, Writable};
use super::view::View;
use crate::error::{Error, Result};
use crate::staging::Staging;
use crate::tensor::content::ContentRef;

/// A file's node has one more than its number in the staging.
pub(super) struct Staged {
    staging: Arc<Staging>,
    access: Access,
}

impl Staged {
    pub fn of(staging: Arc<Staging>, source: &View) -> Box<dyn Subtree> {
        let (uid, mode) = (Access::private().uid, source.access.mode | 0o200);
        Box::new(Self { staging, access: Access { uid, mode, ..source.access } })
    }
}

fn file_number(node: &Node) -> Option<u64> {
    node.number.checked_sub(1).map(|number| number as u64)
}

impl Subtree for Staged {
    fn attributes(&self, node: &Node) -> Result<Attributes> {
        let Some(number) = file_number(node) else {
            return Ok(Attributes::folder(self.access, self.staging.created()));
        };
        let status = self.staging.status(number)?;
        let access = Access { mode: status.mode.unwrap_or(self.access.mode), ..self.access };
        Ok(Attributes::file(status.size, access, status.modified).counted_in_full())
    }

    fn content(&self, file: &Node) -> Result<ContentRef> {
        self.staging.content(file_number(file).ok_or_else(|| Error::errno(libc::EISDIR))?)
    }

    fn lookup(&self, folder: &Node, name: &OsStr) -> Result<Option<Node>> {
        let number = name.to_str().and_then(|name| self.staging.find(name));
        Ok(number.map(|number| folder.to(number as usize + 1)))
    }

    fn entry(&self, folder: &Node, position: usize) -> Result<Option<Entry<'_>>> {
        let next = self.staging.next_from(position as u64);
        Ok(next.map(|(name, n)| Entry::at(n as usize, &*name, folder.to(n as usize + 1))))
    }

    fn writable(&self, node: &Node) -> Option<Writable<'_>> {
        Some(match file_number(node) {
            Some(number) => Writable::File(&self.staging, number),
            None => Writable::Folder(&self.staging),
        })
    }
}
