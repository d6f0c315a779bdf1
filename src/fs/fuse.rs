//! The adapter to fuser. It only translates: the behaviour is in [`Volume`].

use std::ffi::OsStr;
use std::io;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use fuser::{
    AccessFlags, Config, Errno, FileAttr, FileHandle, FileType, Filesystem, FopenFlags, Generation,
    INodeNo, InitFlags, KernelConfig, LockOwner, MountOption, OpenFlags, ReplyAttr, ReplyData,
    ReplyDirectory, ReplyDirectoryPlus, ReplyEmpty, ReplyEntry, ReplyOpen, ReplyStatfs, Request,
    SessionACL,
};

use super::Volume;
use super::errno::answer;
use super::volume::{Caching, Found};

/// Nothing changes except through the kernel, so it may keep what it has learnt.
const TTL: Duration = Duration::from_hours(24 * 365);
/// The largest request, and the block size that tools are told to use.
const REQUEST_BYTES: u32 = 1 << 20;
/// Enough to keep a disk's queue busy while some wait for it.
const THREADS: usize = 8;

/// A mount that the kernel has accepted. Its requests wait until [`Session::run`].
pub(crate) struct Session(fuser::Session<Adapter>);

impl Session {
    /// `flags` are options of mount(8), already checked.
    pub fn mount(volume: Arc<Volume>, at: &Path, name: &str, flags: &[&str]) -> io::Result<Self> {
        let mut config = Config::default();
        config.n_threads = Some(THREADS);
        // `MountOption::Subtype` is lost when root mounts without fusermount3.
        config.mount_options = vec![
            MountOption::FSName(name.to_owned()),
            MountOption::CUSTOM("subtype=safetfs".to_owned()),
        ];
        for &flag in flags {
            config.mount_options.push(match flag {
                "ro" => MountOption::RO,
                "noexec" => MountOption::NoExec,
                "noatime" => MountOption::NoAtime,
                "auto_unmount" => MountOption::AutoUnmount,
                "default_permissions" => MountOption::DefaultPermissions,
                "allow_other" | "allow_root" => {
                    let all = flag == "allow_other";
                    config.acl = if all { SessionACL::All } else { SessionACL::RootAndOwner };
                    MountOption::DefaultPermissions
                }
                other => MountOption::CUSTOM(other.to_owned()),
            });
        }
        fuser::Session::new(Adapter(volume), at, &config).map(Self)
    }

    /// Lets go of the mount in the process that has forked its daemon, without unmounting.
    pub fn leave(self) {
        let descriptor = self.0.as_fd().as_raw_fd();
        std::mem::forget(self);
        // SAFETY: its owner has just been forgotten, so nothing uses or closes it again.
        drop(unsafe { OwnedFd::from_raw_fd(descriptor) });
    }

    /// Serves until the connection ends.
    pub fn run(self) -> io::Result<()> {
        self.0.run()
    }
}

struct Adapter(Arc<Volume>);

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

impl Filesystem for Adapter {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> io::Result<()> {
        let wanted = InitFlags::FUSE_DO_READDIRPLUS
            | InitFlags::FUSE_PARALLEL_DIROPS
            | InitFlags::FUSE_DIRECT_IO_ALLOW_MMAP;
        // Neither can fail: the kernel has offered the first, and the second is within range.
        let _ = config.add_capabilities(wanted & config.capabilities());
        let _ = config.set_max_write(REQUEST_BYTES);
        Ok(())
    }

    fn lookup(&self, _: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        respond!(reply, self.0.lookup(parent.0, name), |found| {
            reply.entry(&TTL, &file_attr(&found), Generation(0));
        });
    }

    fn forget(&self, _: &Request, inode: INodeNo, lookups: u64) {
        self.0.forget(inode.0, lookups);
    }

    fn getattr(&self, _: &Request, inode: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        respond!(reply, self.0.attributes(inode.0), |found| reply.attr(&TTL, &file_attr(&found)));
    }

    fn access(&self, _: &Request, inode: INodeNo, mask: AccessFlags, reply: ReplyEmpty) {
        respond!(reply, self.0.access(inode.0, mask.bits()), |()| reply.ok());
    }

    fn opendir(&self, _: &Request, _: INodeNo, _: OpenFlags, reply: ReplyOpen) {
        reply.opened(FileHandle(0), FopenFlags::FOPEN_CACHE_DIR | FopenFlags::FOPEN_KEEP_CACHE);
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
        respond!(reply, self.0.list(inode.0, offset, add), |()| reply.ok());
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
        respond!(reply, self.0.list(inode.0, offset, add), |()| reply.ok());
    }

    fn open(&self, _: &Request, inode: INodeNo, flags: OpenFlags, _: bool, reply: ReplyOpen) {
        respond!(reply, self.0.open(inode.0, flags.0), |(handle, caching)| {
            let flags = match caching {
                Caching::Keep => FopenFlags::FOPEN_KEEP_CACHE,
                Caching::Drop => FopenFlags::empty(),
                Caching::Direct => FopenFlags::FOPEN_DIRECT_IO,
            };
            reply.opened(FileHandle(handle), flags | FopenFlags::FOPEN_NOFLUSH);
        });
    }

    fn read(
        &self,
        _: &Request,
        _: INodeNo,
        handle: FileHandle,
        offset: u64,
        size: u32,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        respond!(reply, self.0.reader(handle.0), |reader| {
            respond!(reply, reader.read(offset, size as usize), |data| reply.data(data.bytes()));
            let _ = answer(|| {
                reader.read_ahead();
                Ok(())
            });
        });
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
        self.0.release(handle.0);
        reply.ok();
    }

    fn statfs(&self, _: &Request, _: INodeNo, reply: ReplyStatfs) {
        const BLOCK: u32 = 4096;
        let (used, free) = self.0.space();
        let (used, free) = (used.div_ceil(BLOCK.into()), free / u64::from(BLOCK));
        reply.statfs(used + free, free, free, 0, 0, BLOCK, 255, BLOCK);
    }
}
