//! A mounted tree: what each request does, by inode and handle, with no FUSE types.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::RwLock;

use super::inodes::Inodes;
use super::node::{Kind, Node};
use super::reader::Reader;
use super::tree::Place;
use super::{Attributes, Tree};
use crate::error::{Error, Result};
use crate::staging::{NewAttributes, Staging};
use crate::storage::StoredFile;

pub(crate) struct Volume {
    pub tree: Tree,
    pub(super) inodes: Inodes,
    handles: RwLock<HashMap<u64, Handle>>,
    next_handle: AtomicU64,
    direct_io: bool,
}

#[derive(Clone)]
enum Handle {
    Fixed(Arc<Reader>),
    Staged { number: u64, for_writing: bool },
}

pub(super) struct Found {
    pub inode: u64,
    pub attributes: Attributes,
}

pub(super) struct Opened {
    pub handle: u64,
    pub caching: Caching,
    pub needs_flush: bool,
    /// The file that it is the whole of, which the kernel could read for itself.
    pub whole: Option<Arc<StoredFile>>,
}

/// How the kernel is to treat an open file.
pub(super) enum Caching {
    Keep,
    /// Forget what is cached, so that each read reaches us.
    Drop,
    Direct,
}

fn asks_for_direct_io(flags: i32) -> bool {
    cfg_select! {
        target_os = "linux" => flags & libc::O_DIRECT != 0,
        _ => { let _ = flags; false }
    }
}

impl Volume {
    pub fn new(tree: Tree, direct_io: bool) -> Self {
        let (inodes, handles) = Default::default();
        Self { tree, inodes, handles, next_handle: AtomicU64::new(1), direct_io }
    }

    pub(super) fn lookup(&self, folder: u64, name: &OsStr) -> Result<Found> {
        if name.len() > 255 {
            return Err(Error::errno(libc::ENAMETOOLONG));
        }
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
        if mask & libc::W_OK != 0 && !self.is_writable(inode) {
            return Err(Error::errno(libc::EROFS));
        }
        if mask & libc::X_OK != 0 && self.attributes(inode)?.attributes.mode & 0o100 == 0 {
            return Err(Error::errno(libc::EACCES));
        }
        Ok(())
    }

    pub(super) fn is_writable(&self, inode: u64) -> bool {
        self.inodes.get(inode).is_ok_and(|node| matches!(node.kind, Kind::Staging | Kind::Staged))
    }

    /// Offers `add` the entries from `offset` on, each with the offset of the next, until it
    /// returns true for being full.
    pub(super) fn list(
        &self,
        inode: u64,
        offset: u64,
        mut add: impl FnMut(&OsStr, &Found, u64) -> bool,
    ) -> Result<()> {
        let (folder, offset) = (self.inodes.get(inode)?, offset as usize);
        let dots = [(".", folder.clone(), 1), ("..", self.tree.parent(&folder), 2)];
        let dots = dots
            .into_iter()
            .skip(offset)
            .map(|(name, node, next)| (OsStr::new(name).into(), node, next));
        let entries = self.tree.list(&folder, offset.saturating_sub(2));
        for (name, node, next) in
            dots.chain(entries.map(|entry| (entry.name, entry.node, entry.next + 2)))
        {
            let found = Found { inode: node.inode(), attributes: self.tree.attributes(&node)? };
            if add(&name, &found, next as u64) {
                break;
            }
        }
        Ok(())
    }

    pub(super) fn place(&self, inode: u64) -> Result<Place> {
        Ok(self.tree.place(&self.inodes.get(inode)?))
    }

    /// Whether opening it to read can wait for the source.
    pub(super) fn checks_source(&self, inode: u64) -> bool {
        !self.is_writable(inode) && self.place(inode).is_ok_and(|place| place == Place::Source)
    }

    pub(super) fn open(&self, inode: u64, flags: i32) -> Result<Opened> {
        let (node, for_writing) =
            (self.inodes.get(inode)?, flags & libc::O_ACCMODE != libc::O_RDONLY);
        let (mut caching, mut whole) = (Caching::Keep, None);
        let handle = if node.kind == Kind::Staged {
            if !self.tree.staging()?.open(node.number as u64, for_writing)? {
                caching = Caching::Drop;
            }
            Handle::Staged { number: node.number as u64, for_writing }
        } else if for_writing {
            return Err(Error::errno(libc::EROFS));
        } else {
            let content = self.tree.content(&node)?;
            // A read through the page cache cannot be interrupted.
            if self.direct_io || !content.is_ready() {
                caching = Caching::Direct;
            } else if self.checks_source(inode) && self.tree.check_unchanged(&node).is_err() {
                caching = Caching::Drop;
            }
            whole = content
                .plain()
                .filter(|all| all.length == all.file.status.len())
                .map(|all| all.file);
            Handle::Fixed(Arc::new(Reader::new(
                content,
                self.direct_io || asks_for_direct_io(flags),
            )))
        };
        let number = self.next_handle.fetch_add(1, Ordering::Relaxed);
        self.handles.write().insert(number, handle);
        Ok(Opened { handle: number, caching, needs_flush: for_writing, whole })
    }

    fn handle(&self, handle: u64) -> Result<Handle> {
        self.handles.read().get(&handle).cloned().ok_or_else(|| Error::errno(libc::EBADF))
    }

    pub(super) fn reader(&self, handle: u64) -> Result<Arc<Reader>> {
        Ok(match self.handle(handle)? {
            Handle::Fixed(reader) => reader,
            Handle::Staged { number, .. } => {
                Reader::new(self.tree.staging()?.content(number)?, false).into()
            }
        })
    }

    pub(super) fn is_writer(&self, handle: u64) -> bool {
        matches!(self.handle(handle), Ok(Handle::Staged { for_writing: true, .. }))
    }

    pub(super) fn flush(&self, handle: u64) -> Result<()> {
        match self.handle(handle)? {
            Handle::Staged { number, for_writing: true } => self.tree.staging()?.flush(number),
            _ => Ok(()),
        }
    }

    pub(super) fn release(&self, handle: u64) -> Result<()> {
        let handle = self.handles.write().remove(&handle);
        match handle {
            Some(Handle::Staged { number, for_writing }) => {
                self.tree.staging()?.release(number, for_writing)
            }
            _ => Ok(()),
        }
    }

    /// The bytes in use and the bytes free.
    pub(super) fn space(&self) -> (u64, u64) {
        let disk = self
            .tree
            .staging()
            .ok()
            .and_then(|staging| rustix::fs::statvfs(&staging.spool.path).ok());
        (self.tree.checkpoint().nbytes(), disk.map_or(0, |disk| disk.f_bavail * disk.f_frsize))
    }
}

/// The requests that change something, which only `staging/` allows.
impl Volume {
    /// The staging, and the number in it of a node of this `kind`.
    fn staged(&self, inode: u64, kind: Kind) -> Result<(&Staging, u64)> {
        match self.inodes.get(inode)? {
            node if node.kind == kind => Ok((self.tree.staging()?, node.number as u64)),
            _ => Err(Error::errno(libc::EROFS)),
        }
    }

    fn staged_name<'a>(&self, folder: u64, name: &'a OsStr) -> Result<(&Staging, &'a str)> {
        let (staging, _) = self.staged(folder, Kind::Staging)?;
        Ok((staging, name.to_str().ok_or_else(|| Error::errno(libc::EILSEQ))?))
    }

    /// Makes a node of `mode`'s type, which has to be a regular file.
    pub(super) fn create(&self, folder: u64, name: &OsStr, mode: u32) -> Result<Found> {
        let (staging, name) = self.staged_name(folder, name)?;
        if mode & 0o170_000 != 0o100_000 {
            return Err(self.refusal(folder));
        }
        let number = staging.create(name, mode as u16 & 0o777)?;
        self.attributes(Node::ROOT.to(Kind::Staged, number as usize).inode())
    }

    /// Why there can be no folder or link in `folder`.
    pub(super) fn refusal(&self, folder: u64) -> Error {
        if self.is_writable(folder) {
            return Error::errno(libc::EPERM)
                .with_hint("staging/ holds plain files only; a slash in a tensor's name is %2F");
        }
        Error::errno(libc::EROFS)
    }

    pub(super) fn edit(&self, inode: u64, edit: NewAttributes) -> Result<Found> {
        // `rsync -a` and `tar` set the folder's own mode and time, which mean nothing here.
        if self.staged(inode, Kind::Staging).is_err() {
            let (staging, number) = self.staged(inode, Kind::Staged)?;
            staging.edit(number, edit)?;
        }
        self.attributes(inode)
    }

    pub(super) fn write(
        &self,
        inode: u64,
        offset: u64,
        bytes: &[u8],
        is_write_back: bool,
    ) -> Result<()> {
        let (staging, number) = self.staged(inode, Kind::Staged)?;
        staging.write(number, offset, bytes, is_write_back)
    }

    /// Makes a file at least `size` long.
    pub(super) fn extend(&self, inode: u64, size: u64) -> Result<()> {
        let (staging, number) = self.staged(inode, Kind::Staged)?;
        staging.extend(number, size)
    }

    pub(super) fn sync(&self, inode: u64) -> Result<()> {
        match (self.staged(inode, Kind::Staged), self.staged(inode, Kind::Staging)) {
            (Ok((staging, number)), _) => staging.sync_file(number),
            (_, Ok((staging, _))) => staging.sync(),
            _ => Ok(()),
        }
    }

    pub(super) fn remove(&self, folder: u64, name: &OsStr) -> Result<()> {
        let (staging, name) = self.staged_name(folder, name)?;
        staging.remove(name)
    }

    pub(super) fn rename(
        &self,
        from: (u64, &OsStr),
        to: (u64, &OsStr),
        may_replace: bool,
    ) -> Result<()> {
        let (staging, from) = self.staged_name(from.0, from.1)?;
        staging.rename(from, self.staged_name(to.0, to.1)?.1, may_replace)
    }
}
