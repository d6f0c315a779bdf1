//! `staging/` and `companions/`: the writable copies of `tensors/` and of the companion files.

use std::ffi::OsStr;
use std::path::Path;
use std::sync::Arc;

use super::access::Access;
use super::node::Node;
use super::subtree::{Attributes, DirEntry, Subtree, Writable};
use super::view::View;
use crate::error::{Error, Result};
use crate::staging::{COMPANIONS, Staging};
use crate::tensor::content::ContentRef;

/// A writable subtree. A file's node number is its number in the staging plus one.
pub(super) struct WritableFolder {
    staging: Arc<Staging>,
    /// The prefix of this subtree's file names in the staging.
    top: &'static str,
    source: Arc<View>,
}

impl WritableFolder {
    pub fn of(staging: &Arc<Staging>, top: &'static str, source: &Arc<View>) -> Box<dyn Subtree> {
        Box::new(Self { staging: staging.clone(), top, source: source.clone() })
    }

    fn access(&self, name: Option<&str>) -> Access {
        let relative = name.and_then(|name| name.strip_prefix(COMPANIONS)).map(Path::new);
        let own = relative.and_then(|relative| self.source.companion_access.get(relative));
        let access = own.unwrap_or(&self.source.access).read_only();
        Access { uid: Access::private().uid, mode: access.mode | 0o200, ..access }
    }

    /// What the names of a folder's files begin with.
    fn prefix(&self, folder: &Node) -> Result<String> {
        let Some(number) = file_number(folder) else { return Ok(self.top.to_owned()) };
        let name = self.staging.status(number)?.name.ok_or_else(|| Error::errno(libc::ENOENT))?;
        Ok(format!("{name}/"))
    }
}

fn file_number(node: &Node) -> Option<u64> {
    node.number.checked_sub(1).map(|number| number as u64)
}

impl Subtree for WritableFolder {
    fn attributes(&self, node: &Node) -> Result<Attributes> {
        let Some(number) = file_number(node) else {
            return Ok(Attributes::folder(self.access(None), self.staging.created()));
        };
        let status = self.staging.status(number)?;
        let access = self.access(status.name.as_deref());
        if status.is_folder {
            return Ok(Attributes::folder(access, status.modified));
        }
        let access = Access { mode: status.mode.unwrap_or(access.mode), ..access };
        Ok(Attributes::file(status.size, access, status.modified).counted_in_full())
    }

    fn content(&self, file: &Node) -> Result<ContentRef> {
        self.staging.content(file_number(file).ok_or_else(|| Error::errno(libc::EISDIR))?)
    }

    fn lookup(&self, folder: &Node, name: &OsStr) -> Result<Option<Node>> {
        let prefix = self.prefix(folder)?;
        let number = name.to_str().and_then(|name| self.staging.find(&(prefix + name)));
        Ok(number.map(|number| folder.to(number as usize + 1)))
    }

    fn entry(&self, folder: &Node, position: usize) -> Result<Option<DirEntry<'_>>> {
        let prefix = self.prefix(folder)?;
        Ok(self.staging.next_from(&prefix, position as u64).map(|(name, number)| {
            DirEntry::at(number as usize, &name[prefix.len()..], folder.to(number as usize + 1))
        }))
    }

    fn parent(&self, folder: &Node) -> Result<Node> {
        let prefix = self.prefix(folder)?;
        let above = prefix.rsplitn(3, '/').nth(2).and_then(|name| self.staging.find(name));
        Ok(folder.to(above.map_or(0, |number| number as usize + 1)))
    }

    fn writable(&self, node: &Node) -> Option<Writable<'_>> {
        let is_folder = |number| self.staging.status(number).is_ok_and(|status| status.is_folder);
        Some(match file_number(node) {
            Some(number) if self.top.is_empty() || !is_folder(number) => {
                Writable::File(&self.staging, number)
            }
            _ => Writable::Folder(&self.staging, self.prefix(node).ok()?),
        })
    }
}
