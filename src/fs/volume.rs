//! A mounted tree: what each request does, by inode and handle, with no FUSE types.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::RwLock;

use super::inodes::Inodes;
use super::pattern::Pattern;
use super::previews::{PreviewGuard, Previews};
use super::reader::{Latency, Reader};
use super::tree::{Attributes, Node, Tree, Writable};
use crate::error::{Error, Result};
use crate::staging::{COMPANIONS, NewAttributes, Staging};
use crate::storage::BlobRef;

pub(crate) struct Volume {
    pub tree: Arc<Tree>,
    previews: Previews,
    pub(super) inodes: Inodes,
    handles: RwLock<HashMap<u64, Handle>>,
    next_handle: AtomicU64,
    direct_io: bool,
    /// Whether any tensor comes over a network.
    is_fetched: bool,
}

#[derive(Clone)]
enum Handle {
    Fixed { reader: Arc<Reader>, _preview: Option<PreviewGuard> },
    Staged { inode: u64, for_writing: bool, pattern: Option<Arc<Pattern>> },
}

pub(super) struct InodeAttributes {
    pub inode: u64,
    pub attributes: Attributes,
}

pub(super) struct Opened {
    pub handle: u64,
    pub caching: Caching,
    pub needs_flush: bool,
    /// The source file, if the content is exactly that file, so that passthrough can serve it.
    pub whole: Option<BlobRef>,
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
        let is_fetched = tree.checkpoint().tensors.values().any(|each| each.content.is_fetched());
        let tree = tree.into();
        let (previews, inodes, handles) = Default::default();
        Self {
            tree,
            previews,
            inodes,
            handles,
            next_handle: AtomicU64::new(1),
            direct_io,
            is_fetched,
        }
    }

    fn locate(&self, inode: u64) -> Result<(Arc<Tree>, Node)> {
        let node = self.inodes.get(inode)?;
        let tree = if node.tree == 0 { self.tree.clone() } else { self.previews.get(node.tree)? };
        Ok((tree, node))
    }

    /// Whether it is `preview/`, whose entries change unseen by the kernel, and take I/O to find.
    pub(super) fn is_preview(&self, inode: u64) -> bool {
        self.tree.preview.as_ref().is_some_and(|preview| preview.inode() == inode)
    }

    /// Whether a look-up or a listing in this folder can take I/O.
    pub(super) fn waits_to_list(&self, inode: u64) -> bool {
        let is_own = |node: Node| node.tree == 0 && self.tree.waits_to_list(&node);
        self.is_preview(inode) || self.inodes.get(inode).is_ok_and(is_own)
    }

    /// Resolves a folder's inode to its tree and node. For `preview/`, that is the latest preview's
    /// root.
    pub(super) fn enter(&self, folder: u64) -> Result<(Arc<Tree>, Node)> {
        match self.tree.staging.as_ref().filter(|_| self.is_preview(folder)) {
            Some(staging) => {
                let tree = self.previews.current(&self.tree, staging)?;
                let root = tree.own(Node::ROOT);
                Ok((tree, root))
            }
            None => self.locate(folder),
        }
    }

    pub(super) fn lookup(&self, folder: u64, name: &OsStr) -> Result<InodeAttributes> {
        if name.len() > 255 {
            return Err(Error::errno(libc::ENAMETOOLONG));
        }
        let (tree, folder) = self.enter(folder)?;
        let node = tree.lookup(&folder, name)?.ok_or_else(|| Error::errno(libc::ENOENT))?;
        let attributes = tree.attributes(&node)?;
        Ok(InodeAttributes { inode: self.inodes.remember(&node), attributes })
    }

    pub(super) fn forget(&self, inode: u64, lookups: u64) {
        self.inodes.forget(inode, lookups);
    }

    pub(super) fn attributes(&self, inode: u64) -> Result<InodeAttributes> {
        let (tree, node) = self.locate(inode)?;
        Ok(InodeAttributes { inode, attributes: tree.attributes(&node)? })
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
        self.writable(inode).is_ok()
    }

    /// Offers `add` the entries from `offset` on, each with the offset of the next, until it
    /// returns true for being full.
    pub(super) fn list(
        &self,
        inode: u64,
        offset: u64,
        mut add: impl FnMut(&OsStr, &InodeAttributes, u64) -> bool,
    ) -> Result<()> {
        let (tree, folder) = self.enter(inode)?;
        let offset = offset as usize;
        let describe = |node: &Node| {
            Ok::<_, Error>(InodeAttributes {
                inode: node.inode(),
                attributes: tree.attributes(node)?,
            })
        };
        let above = match (tree.parent(&folder)?, &self.tree.preview) {
            _ if self.is_preview(inode) => Node::ROOT,
            (above, Some(preview)) if above.tree != 0 && above.subtree == 0 => preview.clone(),
            (above, _) => above,
        };
        let dots = [(".", inode, 1), ("..", above.inode(), 2)];
        for (name, inode, next) in dots.into_iter().skip(offset) {
            if add(OsStr::new(name), &self.attributes(inode)?, next) {
                return Ok(());
            }
        }
        let mut position = offset.saturating_sub(2);
        while let Some(entry) = tree.entry(&folder, position)?
            && !add(&entry.name, &describe(&entry.node)?, entry.next as u64 + 2)
        {
            position = entry.next;
        }
        Ok(())
    }

    /// Whether opening it to read can wait for the source.
    pub(super) fn checks_source(&self, inode: u64) -> bool {
        let content = || self.locate(inode).and_then(|(tree, node)| tree.content(&node));
        !self.is_writable(inode)
            && content().is_ok_and(|content| Latency::of(&content) == Latency::Source)
    }

    pub(super) fn open(&self, inode: u64, flags: i32) -> Result<Opened> {
        let for_writing = flags & libc::O_ACCMODE != libc::O_RDONLY;
        let mut caching = Caching::Keep;
        let mut whole = None;
        let handle = if for_writing || self.is_writable(inode) {
            let (staging, number) = self.staged_file(inode)?;
            if !staging.open(number, for_writing)? {
                caching = Caching::Drop;
            }
            Handle::Staged { inode, for_writing, pattern: self.is_fetched.then(Arc::default) }
        } else {
            let (tree, node) = self.locate(inode)?;
            let staging = self.tree.staging.as_ref().filter(|_| node.tree != 0);
            let preview =
                staging.map(|staging| self.previews.keep(node.tree, staging)).transpose()?;
            let content = tree.content(&node)?;
            let latency = match Latency::of(&content) {
                Latency::Memory if preview.is_some() => Latency::Spool,
                latency => latency,
            };
            // A read through the page cache cannot be interrupted.
            if self.direct_io || latency == Latency::Scan || tree.is_daemon_info(&content) {
                caching = Caching::Direct;
            } else if content.check_unchanged().is_err() {
                caching = Caching::Drop;
            }
            let all = content.plain().filter(|all| all.length == all.blob.version().size);
            whole = all.map(|all| all.blob);
            let reads_ahead = self.direct_io || asks_for_direct_io(flags);
            let reader =
                Arc::new(Reader::new(content, latency, reads_ahead, tree.is_in_model(&node)));
            Handle::Fixed { reader, _preview: preview }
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
            Handle::Fixed { reader, .. } => reader,
            Handle::Staged { inode, pattern, .. } => {
                let (staging, number) = self.staged_file(inode)?;
                Reader::of_staged(staging, number, pattern)?.into()
            }
        })
    }

    pub(super) fn is_writer(&self, handle: u64) -> bool {
        matches!(self.handle(handle), Ok(Handle::Staged { for_writing: true, .. }))
    }

    pub(super) fn flush(&self, handle: u64) -> Result<()> {
        match self.handle(handle)? {
            Handle::Staged { inode, for_writing: true, .. } => {
                let (staging, number) = self.staged_file(inode)?;
                staging.flush(number)
            }
            _ => Ok(()),
        }
    }

    pub(super) fn release(&self, handle: u64) -> Result<()> {
        let handle = self.handles.write().remove(&handle);
        match handle {
            Some(Handle::Staged { inode, for_writing, .. }) => {
                let (staging, number) = self.staged_file(inode)?;
                staging.release(number, for_writing)
            }
            _ => Ok(()),
        }
    }

    /// The bytes in use and the bytes free.
    pub(super) fn space(&self) -> (u64, u64) {
        let spool = self.tree.staging.as_ref().map(|staging| &staging.spool.path);
        let disk = spool.and_then(|spool| rustix::fs::statvfs(spool).ok());
        (self.tree.checkpoint().nbytes(), disk.map_or(0, |disk| disk.f_bavail * disk.f_frsize))
    }
}

/// The requests that change something, which only `staging/` and `companions/` allow.
impl Volume {
    fn writable(&self, inode: u64) -> Result<Writable<'_>> {
        let node = Some(self.inodes.get(inode)?).filter(|node| node.tree == 0);
        node.and_then(|node| self.tree.writable(&node)).ok_or_else(|| Error::errno(libc::EROFS))
    }

    /// The staging, and the file's number in it.
    fn staged_file(&self, inode: u64) -> Result<(&Arc<Staging>, u64)> {
        match self.writable(inode)? {
            Writable::File(staging, number) => Ok((staging, number)),
            Writable::Folder(..) => Err(Error::errno(libc::EISDIR)),
        }
    }

    fn staged_name(&self, folder: u64, name: &OsStr) -> Result<(&Staging, String)> {
        let Writable::Folder(staging, prefix) = self.writable(folder)? else {
            return Err(Error::errno(libc::ENOTDIR));
        };
        Ok((staging, prefix + name.to_str().ok_or_else(|| Error::errno(libc::EILSEQ))?))
    }

    /// Makes a node of `mode`'s type, which has to be a regular file.
    pub(super) fn create(&self, folder: u64, name: &OsStr, mode: u32) -> Result<InodeAttributes> {
        let (staging, staged_name) = self.staged_name(folder, name)?;
        if mode & 0o170_000 != 0o100_000 {
            return Err(self.refusal(folder));
        }
        staging.create(&staged_name, mode as u16 & 0o777)?;
        self.lookup(folder, name)
    }

    pub(super) fn create_folder(&self, folder: u64, name: &OsStr) -> Result<InodeAttributes> {
        let (staging, staged_name) = self.staged_name(folder, name)?;
        if !staged_name.starts_with(COMPANIONS) {
            return Err(self.refusal(folder));
        }
        staging.create_folder(&staged_name)?;
        self.lookup(folder, name)
    }

    /// The error for creating a link, a folder or a special file where `folder` does not allow it.
    pub(super) fn refusal(&self, folder: u64) -> Error {
        match self.writable(folder) {
            Ok(Writable::Folder(_, prefix)) if prefix.starts_with(COMPANIONS) => {
                Error::errno(libc::EPERM)
                    .with_hint("companions/ holds plain files and folders only")
            }
            Ok(_) => Error::errno(libc::EPERM)
                .with_hint("staging/ holds plain files only; a slash in a tensor's name is %2F"),
            Err(_) => Error::errno(libc::EROFS),
        }
    }

    pub(super) fn edit(&self, inode: u64, edit: NewAttributes) -> Result<InodeAttributes> {
        // `rsync -a` and `tar` set the folder's own mode and time, which mean nothing here.
        if let Writable::File(staging, number) = self.writable(inode)? {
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
        let (staging, number) = self.staged_file(inode)?;
        staging.write(number, offset, bytes, is_write_back)
    }

    /// Makes a file at least `size` long.
    pub(super) fn extend(&self, inode: u64, size: u64) -> Result<()> {
        let (staging, number) = self.staged_file(inode)?;
        staging.extend(number, size)
    }

    pub(super) fn sync(&self, inode: u64) -> Result<()> {
        match self.writable(inode) {
            Ok(Writable::File(staging, number)) => staging.sync_file(number),
            Ok(Writable::Folder(staging, _)) => staging.sync(),
            Err(_) => Ok(()),
        }
    }

    pub(super) fn remove(&self, folder: u64, name: &OsStr) -> Result<()> {
        let (staging, name) = self.staged_name(folder, name)?;
        staging.remove(&name)
    }

    pub(super) fn rename(
        &self,
        from: (u64, &OsStr),
        to: (u64, &OsStr),
        may_replace: bool,
    ) -> Result<()> {
        let (staging, from) = self.staged_name(from.0, from.1)?;
        staging.rename(&from, &self.staged_name(to.0, to.1)?.1, may_replace)
    }
}
