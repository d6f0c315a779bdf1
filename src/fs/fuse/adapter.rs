//! Requests. This only translates: the behaviour is in [`Volume`].

use std::collections::HashMap;
use std::ffi::OsStr;
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::SyncSender;
use std::time::{Duration, SystemTime};

use fuser::{
    AccessFlags, BackingId, BsdFileFlags, Errno, FileAttr, FileHandle, FileType, Filesystem,
    FopenFlags, Generation, INodeNo, InitFlags, KernelConfig, LockOwner, OpenFlags, Owner,
    RenameFlags, ReplyAttr, ReplyCreate, ReplyData, ReplyDirectory, ReplyDirectoryPlus, ReplyEmpty,
    ReplyEntry, ReplyOpen, ReplyStatfs, ReplyWrite, Request, RequestId, TimeOrNow, WriteFlags,
};

use parking_lot::Mutex;

use crate::error::{Error, Result};
use crate::fs::Volume;
use crate::fs::buffer::REQUEST_BYTES;
use crate::fs::errno::answer;
use crate::fs::lane::{Check, Lane};
use crate::fs::volume::{Caching, Found, Opened};
use crate::staging::Edit;

/// Nothing changes except through the kernel, so it may keep what it has learnt.
const TTL: Duration = Duration::from_hours(24 * 365);
/// Enough to keep a disk's queue busy while some wait for it.
const READS: usize = 6;
/// Reads that first go through a whole tensor. Each uses every core, and holds a few MiB.
const SCANS: usize = 4;
/// Changes to `staging/`, which wait for as long as a commit takes.
const CHANGES: usize = 2;
/// Some are always free for look-ups and listings.
pub(super) const THREADS: usize = READS + SCANS + CHANGES + 2;

pub(super) struct Adapter {
    volume: Arc<Volume>,
    /// `None` without passthrough. Every open of an inode must be served in the same way, so the
    /// first one's answer is kept.
    backings: Option<Mutex<HashMap<INodeNo, Option<BackingId>>>>,
    reads: Lane,
    scans: Lane,
    changes: Lane,
    /// Asks for the kernel to be told to forget its slices.
    crowded: SyncSender<()>,
}

/// Replies to a request with its result, or with its errno.
macro_rules! respond {
    ($reply:ident, $request:expr, |$value:pat_param| $success:expr) => {
        match answer(|| $request) {
            Ok($value) => $success,
            Err(code) => $reply.error(Errno::from_i32(code)),
        }
    };
}

fn file_attr(found: &Found) -> FileAttr {
    let attributes = &found.attributes;
    FileAttr {
        ino: INodeNo(found.inode),
        size: attributes.size,
        blocks: attributes.blocks,
        atime: attributes.modified,
        mtime: attributes.modified,
        ctime: attributes.modified,
        crtime: attributes.modified,
        kind: if attributes.is_folder { FileType::Directory } else { FileType::RegularFile },
        perm: attributes.mode,
        // For a folder, 1 tells `find` not to guess the number of subfolders from it.
        nlink: 1,
        uid: attributes.uid,
        gid: attributes.gid,
        rdev: 0,
        blksize: REQUEST_BYTES,
        flags: 0,
    }
}

fn open_flags(opened: &Opened) -> FopenFlags {
    let flush = if opened.needs_flush { FopenFlags::empty() } else { FopenFlags::FOPEN_NOFLUSH };
    flush
        | match opened.caching {
            Caching::Keep => FopenFlags::FOPEN_KEEP_CACHE,
            Caching::Drop => FopenFlags::empty(),
            Caching::Direct => FopenFlags::FOPEN_DIRECT_IO,
        }
}

fn entry(reply: ReplyEntry, request: impl FnOnce() -> Result<Found>) {
    respond!(reply, request(), |found| reply.entry(&TTL, &file_attr(&found), Generation(0)));
}

fn done(reply: ReplyEmpty, request: impl FnOnce() -> Result<()>) {
    respond!(reply, request(), |()| reply.ok());
}

impl Adapter {
    pub fn new(volume: Arc<Volume>, passthrough: bool, crowded: SyncSender<()>) -> Self {
        let [reads, scans, changes] = [READS, SCANS, CHANGES].map(Lane::new);
        Self { volume, backings: passthrough.then(Mutex::default), reads, scans, changes, crowded }
    }

    fn change(&self, request: &Request, job: impl FnOnce(&Volume) + Send + 'static) {
        let volume = self.volume.clone();
        self.changes.run(request.request_id().0, move |_| job(&volume));
    }
}

impl Filesystem for Adapter {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> io::Result<()> {
        let mut wanted = InitFlags::FUSE_DO_READDIRPLUS
            | InitFlags::FUSE_PARALLEL_DIROPS
            | InitFlags::FUSE_ABORT_ERROR
            | InitFlags::FUSE_DIRECT_IO_ALLOW_MMAP;
        // The kernel allows only one of the two, and small writes need the first.
        if self.volume.tree.staging.is_some() {
            wanted |= InitFlags::FUSE_WRITEBACK_CACHE;
        } else if self.backings.is_some() && config.set_max_stack_depth(1).is_ok() {
            wanted |= InitFlags::FUSE_PASSTHROUGH;
        }
        if !(wanted & config.capabilities()).contains(InitFlags::FUSE_PASSTHROUGH) {
            self.backings = None;
        }
        // Neither can fail: the kernel has offered the first, and the second is within range.
        let _ = config.add_capabilities(wanted & config.capabilities());
        let _ = config.set_max_write(REQUEST_BYTES);
        // This fails where the kernel's own limit is lower already.
        let _ = config.set_max_readahead(REQUEST_BYTES);
        Ok(())
    }

    fn lookup(&self, _: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        entry(reply, || self.volume.lookup(parent.0, name));
        if self.volume.inodes.is_crowded() {
            let _ = self.crowded.try_send(());
        }
    }

    fn forget(&self, _: &Request, inode: INodeNo, lookups: u64) {
        self.volume.forget(inode.0, lookups);
    }

    fn getattr(&self, _: &Request, inode: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        respond!(reply, self.volume.attributes(inode.0), |found| reply
            .attr(&TTL, &file_attr(&found)));
    }

    fn access(&self, _: &Request, inode: INodeNo, mask: AccessFlags, reply: ReplyEmpty) {
        done(reply, || self.volume.access(inode.0, mask.bits()));
    }

    fn opendir(&self, _: &Request, inode: INodeNo, _: OpenFlags, reply: ReplyOpen) {
        let mut flags = FopenFlags::FOPEN_CACHE_DIR | FopenFlags::FOPEN_KEEP_CACHE;
        if self.volume.is_writable(inode.0) {
            flags = FopenFlags::empty();
        }
        reply.opened(FileHandle(0), flags);
    }

    fn readdir(
        &self,
        _: &Request,
        inode: INodeNo,
        _: FileHandle,
        offset: u64,
        mut reply: ReplyDirectory,
    ) {
        let add = |name: &OsStr, found: &Found, next| {
            reply.add(INodeNo(found.inode), next, file_attr(found).kind, name)
        };
        respond!(reply, self.volume.list(inode.0, offset, add), |()| reply.ok());
    }

    fn readdirplus(
        &self,
        _: &Request,
        inode: INodeNo,
        _: FileHandle,
        offset: u64,
        mut reply: ReplyDirectoryPlus,
    ) {
        let add = |name: &OsStr, found: &Found, next| {
            reply.add(INodeNo(found.inode), next, name, &TTL, &file_attr(found), Generation(0))
        };
        respond!(reply, self.volume.list(inode.0, offset, add), |()| reply.ok());
    }

    fn open(&self, request: &Request, inode: INodeNo, flags: OpenFlags, _: bool, reply: ReplyOpen) {
        if flags.0 & libc::O_ACCMODE != libc::O_RDONLY {
            return self.change(request, move |volume| {
                respond!(reply, volume.open(inode.0, flags.0), |opened| reply
                    .opened(FileHandle(opened.handle), open_flags(&opened)));
            });
        }
        respond!(reply, self.volume.open(inode.0, flags.0), |opened| {
            if let (Some(file), Some(backings)) = (&opened.whole, &self.backings) {
                let mut backings = backings.lock();
                // This needs privilege, and a source that is not itself on a stacked file system.
                let backing =
                    backings.entry(inode).or_insert_with(|| reply.open_backing(&file.handle).ok());
                if let Some(backing) = backing {
                    return reply.opened_passthrough(
                        FileHandle(opened.handle),
                        FopenFlags::FOPEN_NOFLUSH,
                        backing,
                    );
                }
            }
            reply.opened(FileHandle(opened.handle), open_flags(&opened));
        });
    }

    fn read(
        &self,
        request: &Request,
        _: INodeNo,
        handle: FileHandle,
        offset: u64,
        size: u32,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        let reader = match answer(|| self.volume.reader(handle.0)) {
            Ok(reader) => reader,
            Err(code) => return reply.error(Errno::from_i32(code)),
        };
        let lane = match &reader.content {
            content if !content.is_ready() => Some(&self.scans),
            // Such as a sidecar, or the file that `status` reads.
            content if content.len() <= 4096 => None,
            _ => Some(&self.reads),
        };
        let job = move |check: Check<'_>| {
            let read = || {
                check()?;
                reader.content.prepare(&mut |_, _| check())?;
                reader.read(offset, size as usize)
            };
            respond!(reply, read(), |data| reply.data(data.bytes()));
            let _ = answer(|| {
                reader.read_ahead();
                Ok(())
            });
        };
        match lane {
            Some(lane) => lane.run(request.request_id().0, job),
            None => job(&|| Ok(())),
        }
    }

    // Only scans: a page fault whose read failed would be a SIGBUS.
    fn interrupt(&self, _: &Request, interrupted: RequestId) -> Result<(), Errno> {
        self.scans.interrupt(interrupted.0);
        Ok(())
    }

    fn release(
        &self,
        _: &Request,
        _: INodeNo,
        handle: FileHandle,
        _: OpenFlags,
        _: Option<LockOwner>,
        _: bool,
        reply: ReplyEmpty,
    ) {
        done(reply, || self.volume.release(handle.0));
    }

    fn flush(&self, _: &Request, _: INodeNo, handle: FileHandle, _: LockOwner, reply: ReplyEmpty) {
        done(reply, || self.volume.flush(handle.0));
    }

    fn create(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        mode: u32,
        _: u32,
        flags: i32,
        _: bool,
        _: Owner,
        reply: ReplyCreate,
    ) {
        let name = name.to_owned();
        self.change(request, move |volume| {
            let create = || {
                let found = volume.create(parent.0, &name, mode)?;
                Ok((volume.open(found.inode, flags)?, file_attr(&found)))
            };
            respond!(reply, create(), |(opened, attr)| {
                let (handle, flags) = (FileHandle(opened.handle), open_flags(&opened));
                reply.created(&TTL, &attr, Generation(0), handle, flags);
            });
        });
    }

    fn mknod(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        mode: u32,
        _: u32,
        _: u32,
        _: Owner,
        reply: ReplyEntry,
    ) {
        let name = name.to_owned();
        self.change(request, move |volume| entry(reply, || volume.create(parent.0, &name, mode)));
    }

    fn mkdir(
        &self,
        _: &Request,
        parent: INodeNo,
        _: &OsStr,
        _: u32,
        _: u32,
        _: Owner,
        reply: ReplyEntry,
    ) {
        entry(reply, || Err(self.volume.refusal(parent.0)));
    }

    fn symlink(
        &self,
        _: &Request,
        parent: INodeNo,
        _: &OsStr,
        _: &Path,
        _: Owner,
        reply: ReplyEntry,
    ) {
        entry(reply, || Err(self.volume.refusal(parent.0)));
    }

    fn link(&self, _: &Request, _: INodeNo, parent: INodeNo, _: &OsStr, reply: ReplyEntry) {
        entry(reply, || Err(self.volume.refusal(parent.0)));
    }

    fn rmdir(&self, _: &Request, parent: INodeNo, _: &OsStr, reply: ReplyEmpty) {
        done(reply, || Err(self.volume.refusal(parent.0)));
    }

    fn unlink(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        let name = name.to_owned();
        self.change(request, move |volume| done(reply, || volume.remove(parent.0, &name)));
    }

    fn rename(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        new_parent: INodeNo,
        new_name: &OsStr,
        flags: RenameFlags,
        _: Option<Owner>,
        reply: ReplyEmpty,
    ) {
        if !RenameFlags::RENAME_NOREPLACE.contains(flags) {
            return reply.error(Errno::EINVAL);
        }
        let (from, to) = (name.to_owned(), new_name.to_owned());
        self.change(request, move |volume| {
            done(reply, || volume.rename((parent.0, &from), (new_parent.0, &to), flags.is_empty()));
        });
    }

    // A new owner is accepted and ignored: `cp -p`, `tar` and `rsync -a` set one when run as root.
    fn setattr(
        &self,
        request: &Request,
        inode: INodeNo,
        mode: Option<u32>,
        _: Option<u32>,
        _: Option<u32>,
        size: Option<u64>,
        atime: Option<TimeOrNow>,
        mtime: Option<TimeOrNow>,
        ctime: Option<SystemTime>,
        _: Option<FileHandle>,
        _: Option<SystemTime>,
        _: Option<SystemTime>,
        _: Option<SystemTime>,
        _: Option<BsdFileFlags>,
        _: bool,
        reply: ReplyAttr,
    ) {
        let modified = mtime.map(|time| match time {
            TimeOrNow::SpecificTime(time) => time,
            TimeOrNow::Now => SystemTime::now(),
        });
        // With the write-back cache, the kernel gives a present mtime as a copy of the ctime.
        let is_present =
            matches!(mtime, Some(TimeOrNow::Now)) || (modified.is_some() && modified == ctime);
        let is_touch = is_present && matches!(atime, Some(TimeOrNow::Now));
        let mode = mode.map(|mode| mode as u16);
        let edit = Edit { size, mode, modified, is_touch };
        self.change(request, move |volume| {
            respond!(reply, volume.edit(inode.0, edit), |found| reply
                .attr(&TTL, &file_attr(&found)));
        });
    }

    fn write(
        &self,
        _: &Request,
        inode: INodeNo,
        _: FileHandle,
        offset: u64,
        data: &[u8],
        flags: WriteFlags,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyWrite,
    ) {
        let is_write_back = flags.contains(WriteFlags::FUSE_WRITE_CACHE);
        respond!(reply, self.volume.write(inode.0, offset, data, is_write_back), |()| reply
            .written(data.len() as u32));
    }

    fn fallocate(
        &self,
        request: &Request,
        inode: INodeNo,
        _: FileHandle,
        offset: u64,
        length: u64,
        mode: i32,
        reply: ReplyEmpty,
    ) {
        self.change(request, move |volume| {
            done(reply, || match mode {
                0 => volume.extend(inode.0, offset + length),
                libc::FALLOC_FL_KEEP_SIZE => Ok(()),
                _ => Err(Error::errno(libc::EOPNOTSUPP)),
            });
        });
    }

    fn fsync(&self, _: &Request, inode: INodeNo, _: FileHandle, _: bool, reply: ReplyEmpty) {
        done(reply, || self.volume.sync(inode.0));
    }

    fn fsyncdir(&self, _: &Request, inode: INodeNo, _: FileHandle, _: bool, reply: ReplyEmpty) {
        done(reply, || self.volume.sync(inode.0));
    }

    fn statfs(&self, _: &Request, _: INodeNo, reply: ReplyStatfs) {
        const BLOCK: u32 = 4096;
        let (used, free) = self.volume.space();
        let (used, free) = (used.div_ceil(BLOCK.into()), free / u64::from(BLOCK));
        reply.statfs(used + free, free, free, 0, 0, BLOCK, 255, BLOCK);
    }
}
