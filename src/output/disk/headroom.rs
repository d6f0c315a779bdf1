//! Keeping free space on a disk while writing, by evicting from the cache of remote sources.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::storage::cache;
use crate::storage::space::Space;

/// The space kept free beyond a write, for other writers and the file system itself. The cache
/// stops growing well before this, so it does not refill what was just evicted.
const MARGIN: u64 = 128 << 20;
/// The bytes written between checks of the free space, each of which costs a request on NFS.
const STRIDE: u64 = 4 << 20;

/// Writes all of `bytes`, evicting from the cache if space is short. The cache may have grown since
/// the space was checked, and the size of a spool or a stream is not known beforehand.
pub(crate) fn write_at(file: &File, offset: u64, bytes: &[u8]) -> io::Result<()> {
    static WRITTEN: AtomicU64 = AtomicU64::new(0);
    let length = bytes.len() as u64;
    if WRITTEN.fetch_add(length, Relaxed) % STRIDE + length >= STRIDE {
        Space::of(file).inspect(|space| make_room(space, length));
    }
    let mut may_retry = true;
    loop {
        match file.write_all_at(bytes, offset) {
            // A quota shows only as this error. Retry once even if we free nothing, since another
            // thread may just have freed some.
            Err(cause) if may_retry && is_lack_of_room(&cause) => {
                may_retry = Space::of(file).is_some_and(|it| cache::reclaim(&it, margin(&it)) > 0);
            }
            result => return result,
        }
    }
}

fn is_lack_of_room(cause: &io::Error) -> bool {
    matches!(cause.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded)
}

pub(crate) fn make_room(space: &Space, bytes: u64) {
    let lacking = lack(space, bytes);
    if lacking > 0 {
        // Free extra, or the next write would have to evict again.
        cache::reclaim(space, lacking.saturating_add(margin(space) / 2));
    }
}

/// How much more would have to be free to write `bytes` and keep the margin.
pub(crate) fn lack(space: &Space, bytes: u64) -> u64 {
    bytes.saturating_add(margin(space)).saturating_sub(space.free)
}

fn margin(space: &Space) -> u64 {
    MARGIN.min(space.size / 40)
}
