//! The results of a [`Volume`](crate::fs::Volume), as the kernel takes them.

use std::collections::HashMap;
use std::time::Duration;

use fuser::{
    BackingId, Errno, FileAttr, FileHandle, FileType, FopenFlags, Generation, INodeNo, ReplyEmpty,
    ReplyEntry, ReplyOpen,
};
use parking_lot::Mutex;

use crate::error::Result;
use crate::fs::buffer::REQUEST_BYTES;
use crate::fs::errno::answer;
use crate::fs::volume::{Caching, InodeAttributes, Opened};

/// How long the kernel may cache entries and attributes. Outside `preview/`, every change goes
/// through the kernel, so they never go stale.
pub(super) const TTL: Duration = Duration::from_hours(24 * 365);

/// Each inode's passthrough backing file. All opens of an inode must be served in the same way, so
/// the first one's answer is kept.
pub(super) type Backings = Mutex<HashMap<INodeNo, Option<BackingId>>>;

/// Replies to a request with its result, or with its errno.
macro_rules! respond {
    ($reply:ident, $request:expr, |$value:pat_param| $success:expr) => {
        match answer(|| $request) {
            Ok($value) => $success,
            Err(code) => $reply.error(Errno::from_i32(code)),
        }
    };
}
pub(super) use respond;

pub(super) fn file_attr(found: &InodeAttributes) -> FileAttr {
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

pub(super) fn open_flags(opened: &Opened) -> FopenFlags {
    let flush = if opened.needs_flush { FopenFlags::empty() } else { FopenFlags::FOPEN_NOFLUSH };
    flush
        | match opened.caching {
            Caching::Keep => FopenFlags::FOPEN_KEEP_CACHE,
            Caching::Drop => FopenFlags::empty(),
            Caching::Direct => FopenFlags::FOPEN_DIRECT_IO,
        }
}

pub(super) fn entry(reply: ReplyEntry, request: impl FnOnce() -> Result<InodeAttributes>) {
    respond!(reply, request(), |found| reply.entry(&TTL, &file_attr(&found), Generation(0)));
}

pub(super) fn done(reply: ReplyEmpty, request: impl FnOnce() -> Result<()>) {
    respond!(reply, request(), |()| reply.ok());
}

pub(super) fn opened(
    reply: ReplyOpen,
    inode: INodeNo,
    opened: &Opened,
    backings: Option<&Backings>,
) {
    let handle = FileHandle(opened.handle);
    let whole = opened.whole.as_ref().and_then(|whole| whole.descriptor());
    if let (Some(file), Some(backings)) = (whole, backings) {
        let mut backings = backings.lock();
        // This needs privilege, and a source that is not itself on a stacked file system.
        let backing = backings.entry(inode).or_insert_with(|| reply.open_backing(file).ok());
        if let Some(backing) = backing {
            return reply.opened_passthrough(handle, FopenFlags::FOPEN_NOFLUSH, backing);
        }
    }
    reply.opened(handle, open_flags(opened));
}
