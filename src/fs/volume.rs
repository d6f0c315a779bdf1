//! A mounted tree: what each request does, by inode and handle, with no FUSE types.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::RwLock;

use super::inodes::Inodes;
use super::reader::Reader;
use super::{Attributes, Tree};
use crate::error::{Error, Result};
use std::sync::Arc;

pub(crate) struct Volume {
    pub tree: Tree,
    inodes: Inodes,
    handles: RwLock<HashMap<u64, Arc<Reader>>>,
    next_handle: AtomicU64,
    direct_io: bool,
}

pub(super) struct Found {
    pub inode: u64,
    pub attributes: Attributes,
}

/// How the kernel is to treat an open file.
pub(super) enum Caching {
    Keep,
    /// Forget what is cached, so that each read reaches us.
    Drop,
    Direct,
}

impl Volume {
    pub fn new(tree: Tree, direct_io: bool) -> Self {
        let (inodes, handles) = Default::default();
        Self { tree, inodes, handles, next_handle: AtomicU64::new(1), direct_io }
    }

    pub(super) fn lookup(&self, folder: u64, name: &OsStr) -> Result<Found> {
        let node = self.tree.lookup(&self.inodes.get(folder)?, name)?;
        let node = node.ok_or_else(|| Error::errno(libc::ENOENT))?;
        let attributes = self.tree.attributes(&node)?;
        Ok(Found { inode: self.inodes.remember(&node), attributes })
    }

    pub(super) fn forget(&self, inode: u64, lookups: u64) {
        self.inodes.forget(inode, lookups);
    }

    pub(super) fn attributes(&self, inode: u64) -> Result<Found> {
        Ok(Found { inode, attributes: self.tree.attributes(&self.inodes.get(inode)?)? })
    }

    pub(super) fn access(&self, inode: u64, mask: i32) -> Result<()> {
        if mask & libc::W_OK != 0 {
            return Err(Error::errno(libc::EROFS));
        }
        if mask & libc::X_OK != 0 && !self.inodes.get(inode)?.is_folder() {
            return Err(Error::errno(libc::EACCES));
        }
        Ok(())
    }

    /// Offers `add` the entries from `offset` on, each with the offset of the next, until it
    /// returns true for being full.
    pub(super) fn list(
        &self,
        inode: u64,
        offset: u64,
        mut add: impl FnMut(&OsStr, &Found, u64) -> bool,
    ) -> Result<()> {
        let folder = self.inodes.get(inode)?;
        for position in offset.. {
            let (name, node) = match position {
                0 => (".".into(), folder.clone()),
                1 => ("..".into(), self.tree.parent(&folder)),
                _ => match self.tree.entry(&folder, position as usize - 2) {
                    Some(entry) => entry,
                    None => break,
                },
            };
            let found = Found { inode: node.inode(), attributes: self.tree.attributes(&node)? };
            if add(OsStr::new(&*name), &found, position + 1) {
                break;
            }
        }
        Ok(())
    }

    pub(super) fn open(&self, inode: u64, flags: i32) -> Result<(u64, Caching)> {
        if flags & libc::O_ACCMODE != libc::O_RDONLY {
            return Err(Error::errno(libc::EROFS));
        }
        let node = self.inodes.get(inode)?;
        let content = self.tree.content(&node)?;
        let caching = match self.tree.check_unchanged(&node) {
            _ if self.direct_io => Caching::Direct,
            Ok(()) => Caching::Keep,
            Err(_) => Caching::Drop,
        };
        let handle = self.next_handle.fetch_add(1, Ordering::Relaxed);
        self.handles.write().insert(handle, Arc::new(Reader::new(content, self.direct_io)));
        Ok((handle, caching))
    }

    pub(super) fn reader(&self, handle: u64) -> Result<Arc<Reader>> {
        self.handles.read().get(&handle).cloned().ok_or_else(|| Error::errno(libc::EBADF))
    }

    pub(super) fn release(&self, handle: u64) {
        self.handles.write().remove(&handle);
    }

    /// The bytes in use and the bytes free.
    pub(super) fn space(&self) -> (u64, u64) {
        (self.tree.checkpoint().nbytes(), 0)
    }
}
