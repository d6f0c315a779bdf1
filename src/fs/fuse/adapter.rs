//! The FUSE request handlers. They only translate: the behaviour is in
//! [`Volume`](crate::fs::Volume).

use std::ffi::OsStr;
use std::io;
use std::path::Path;
use std::time::SystemTime;

use fuser::{
    AccessFlags, BsdFileFlags, Errno, FileHandle, Filesystem, FopenFlags, Generation, INodeNo,
    InitFlags, KernelConfig, LockOwner, OpenFlags, Owner, RenameFlags, ReplyAttr, ReplyCreate,
    ReplyData, ReplyDirectory, ReplyDirectoryPlus, ReplyEmpty, ReplyEntry, ReplyOpen, ReplyStatfs,
    ReplyWrite, Request, RequestId, TimeOrNow, WriteFlags,
};

use super::callers::Until;
use super::dispatch::Adapter;
use super::reads::Read;
use super::replies::{TTL, done, entry, file_attr, open_flags, opened, respond};
use crate::error::{Error, Result};
use crate::fs::buffer::REQUEST_BYTES;
use crate::fs::errno::answer;
use crate::fs::reader::Latency;
use crate::fs::volume::InodeAttributes;
use crate::staging::NewAttributes;

/// The kernel's `max_background`, shared by read-ahead, write-back and releases. With the usual 16,
/// reads of a stalled source would fill it, and hold up those of every other file.
const BACKGROUND_REQUESTS: u16 = u16::MAX;
/// The kernel's `congestion_threshold`: above it, read-ahead that nobody waits for is skipped.
const CONGESTED: u16 = 12;

impl Filesystem for Adapter {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> io::Result<()> {
        let mut wanted = InitFlags::FUSE_DO_READDIRPLUS
            | InitFlags::FUSE_PARALLEL_DIROPS
            | InitFlags::FUSE_ABORT_ERROR
            | InitFlags::FUSE_DIRECT_IO_ALLOW_MMAP;
        // The kernel allows the write-back cache or passthrough, not both. Small writes need the
        // cache.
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
        // These fail only for zero.
        let _ = config.set_max_background(BACKGROUND_REQUESTS);
        let _ = config.set_congestion_threshold(CONGESTED);
        Ok(())
    }

    fn lookup(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let name = name.to_owned();
        self.look(request, parent, reply, ReplyEntry::error, move |volume, reply, ttl| {
            respond!(reply, volume.lookup(parent.0, &name), |found| {
                reply.entry(&ttl, &file_attr(&found), Generation(0));
            });
        });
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
        if self.volume.is_writable(inode.0) || self.volume.is_preview(inode.0) {
            flags = FopenFlags::empty();
        }
        reply.opened(FileHandle(0), flags);
    }

    fn readdir(
        &self,
        request: &Request,
        inode: INodeNo,
        _: FileHandle,
        offset: u64,
        reply: ReplyDirectory,
    ) {
        self.look(request, inode, reply, ReplyDirectory::error, move |volume, mut reply, _| {
            let add = |name: &OsStr, found: &InodeAttributes, next| {
                reply.add(INodeNo(found.inode), next, file_attr(found).kind, name)
            };
            respond!(reply, volume.list(inode.0, offset, add), |()| reply.ok());
        });
    }

    fn readdirplus(
        &self,
        request: &Request,
        inode: INodeNo,
        _: FileHandle,
        offset: u64,
        reply: ReplyDirectoryPlus,
    ) {
        let fail = ReplyDirectoryPlus::error;
        self.look(request, inode, reply, fail, move |volume, mut reply, ttl| {
            let add = |name: &OsStr, found: &InodeAttributes, next| {
                reply.add(INodeNo(found.inode), next, name, &ttl, &file_attr(found), Generation(0))
            };
            respond!(reply, volume.list(inode.0, offset, add), |()| reply.ok());
        });
    }

    fn open(&self, request: &Request, inode: INodeNo, flags: OpenFlags, _: bool, reply: ReplyOpen) {
        if flags.0 & libc::O_ACCMODE != libc::O_RDONLY {
            return self.change(request, reply, ReplyOpen::error, move |volume, reply| {
                respond!(reply, volume.open(inode.0, flags.0), |file| opened(
                    reply, inode, &file, None
                ));
            });
        }
        let slot = self.callers.hold(request, Until::Killed, reply, ReplyOpen::error);
        let volume = self.volume.clone();
        let backings = self.backings.clone();
        let job = move || match (answer(|| volume.open(inode.0, flags.0)), slot.take()) {
            (Ok(file), Some(reply)) => opened(reply, inode, &file, backings.as_deref()),
            (Err(code), Some(reply)) => reply.error(Errno::from_i32(code)),
            // The kernel will not release a handle that it never got.
            (Ok(file), None) => drop(answer(|| volume.release(file.handle))),
            (Err(_), None) => {}
        };
        if self.volume.checks_source(inode.0) { self.lanes.opens.run(job) } else { job() }
    }

    fn read(
        &self,
        request: &Request,
        inode: INodeNo,
        handle: FileHandle,
        offset: u64,
        size: u32,
        _: OpenFlags,
        owner: Option<LockOwner>,
        reply: ReplyData,
    ) {
        let reader = match answer(|| self.volume.reader(handle.0)) {
            Ok(reader) => reader,
            Err(code) => return reply.error(Errno::from_i32(code)),
        };
        let needs_scan = !reader.content.is_ready();
        // A scan can take minutes, so Ctrl-C has to get through to a program that handles it. Only
        // a read that comes straight from a system call has an owner; a page fault has none.
        let until = if needs_scan && owner.is_some() { Until::Signalled } else { Until::Killed };
        let reply = self.callers.hold(request, until, reply, ReplyData::error);
        let read = Read { offset, size: size as usize, reply };
        match reader.latency {
            Latency::Scan if needs_scan => {
                if self.scans.join(handle, read) {
                    let scans = self.scans.clone();
                    self.lanes.scans.run(move || scans.run(handle, &reader));
                }
            }
            Latency::Memory | Latency::Scan => read.serve(&reader),
            Latency::Spool => self.lanes.spool.run(move || read.serve(&reader)),
            Latency::Source => {
                let _ = answer(|| {
                    reader.announce(offset, size as usize);
                    Ok(())
                });
                let under_way = reader.is_staged().then(|| self.truncations.begin_read(inode));
                self.lanes.reads.run(move || {
                    read.serve(&reader);
                    drop(under_way);
                });
            }
        }
    }

    // The kernel tells only of a caller's first signal, and a fatal one may follow. After `EAGAIN`
    // fuser asks again, at least once a second, for as long as the request is unanswered.
    fn interrupt(&self, _: &Request, interrupted: RequestId) -> Result<(), Errno> {
        if self.callers.interrupt(interrupted) { Ok(()) } else { Err(Errno::EAGAIN) }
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
        self.scans.stop(handle);
        let volume = self.volume.clone();
        let job = move || done(reply, || volume.release(handle.0));
        if self.volume.is_writer(handle.0) { self.lanes.spool.run(job) } else { job() }
    }

    fn flush(
        &self,
        request: &Request,
        _: INodeNo,
        handle: FileHandle,
        _: LockOwner,
        reply: ReplyEmpty,
    ) {
        if self.volume.is_writer(handle.0) {
            self.save(request, reply, move |volume| volume.flush(handle.0));
        } else {
            reply.ok();
        }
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
        self.change(request, reply, ReplyCreate::error, move |volume, reply| {
            let create = || {
                let found = volume.create(parent.0, &name, mode)?;
                Ok((volume.open(found.inode, flags)?, file_attr(&found)))
            };
            respond!(reply, create(), |(opened, attr)| {
                let handle = FileHandle(opened.handle);
                let flags = open_flags(&opened);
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
        self.change(request, reply, ReplyEntry::error, move |volume, reply| {
            entry(reply, || volume.create(parent.0, &name, mode));
        });
    }

    fn mkdir(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        _: u32,
        _: u32,
        _: Owner,
        reply: ReplyEntry,
    ) {
        let name = name.to_owned();
        self.change(request, reply, ReplyEntry::error, move |volume, reply| {
            entry(reply, || volume.create_folder(parent.0, &name));
        });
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

    fn rmdir(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        self.unlink(request, parent, name, reply);
    }

    fn unlink(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        let name = name.to_owned();
        self.change(request, reply, ReplyEmpty::error, move |volume, reply| {
            done(reply, || volume.remove(parent.0, &name));
        });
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
        let from = name.to_owned();
        let to = new_name.to_owned();
        self.change(request, reply, ReplyEmpty::error, move |volume, reply| {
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
        // With the write-back cache, the kernel sends an mtime of "now" as a copy of the ctime.
        let is_present =
            matches!(mtime, Some(TimeOrNow::Now)) || (modified.is_some() && modified == ctime);
        let is_touch = is_present && matches!(atime, Some(TimeOrNow::Now));
        let mode = mode.map(|mode| mode as u16);
        let edit = NewAttributes { size, mode, modified, is_touch };
        let change = self.change_later(request, reply, ReplyAttr::error, move |volume, reply| {
            respond!(reply, volume.edit(inode.0, edit), |found| reply
                .attr(&TTL, &file_attr(&found)));
        });
        if size.is_some() { self.truncations.after_reads(inode, change) } else { change() }
    }

    fn write(
        &self,
        request: &Request,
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
        let slot = self.callers.hold(request, Until::Killed, reply, ReplyWrite::error);
        let volume = self.volume.clone();
        self.lanes.spool.run_on(data, move |data| {
            let Some(reply) = slot.take() else { return };
            respond!(reply, volume.write(inode.0, offset, data, is_write_back), |()| reply
                .written(data.len() as u32));
        });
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
        self.change(request, reply, ReplyEmpty::error, move |volume, reply| {
            done(reply, || match mode {
                0 => volume.extend(inode.0, offset + length),
                libc::FALLOC_FL_KEEP_SIZE => Ok(()),
                _ => Err(Error::errno(libc::EOPNOTSUPP)),
            });
        });
    }

    fn fsync(&self, request: &Request, inode: INodeNo, _: FileHandle, _: bool, reply: ReplyEmpty) {
        self.save(request, reply, move |volume| volume.sync(inode.0));
    }

    fn fsyncdir(
        &self,
        request: &Request,
        inode: INodeNo,
        _: FileHandle,
        _: bool,
        reply: ReplyEmpty,
    ) {
        self.save(request, reply, move |volume| volume.sync(inode.0));
    }

    fn statfs(&self, request: &Request, _: INodeNo, reply: ReplyStatfs) {
        const BLOCK: u32 = 4096;
        let slot = self.callers.hold(request, Until::Killed, reply, ReplyStatfs::error);
        let volume = self.volume.clone();
        self.lanes.spool.run(move || {
            let (used, free) = volume.space();
            let used = used.div_ceil(BLOCK.into());
            let free = free / u64::from(BLOCK);
            if let Some(reply) = slot.take() {
                reply.statfs(used + free, free, free, 0, 0, BLOCK, 255, BLOCK);
            }
        });
    }
}
