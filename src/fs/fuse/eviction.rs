//! Asking the kernel to forget slices, which it otherwise does only when short of memory itself.

use std::ffi::OsStr;
use std::os::fd::OwnedFd;

use fuser::{INodeNo, Notifier};

use crate::fs::inodes::Inodes;

/// Asks the kernel to forget unused slice inodes. It must not run on a request's thread, since the
/// kernel holds the folder's lock during a look-up.
pub(super) fn evict(inodes: &Inodes, device: &OwnedFd, notifier: &Notifier) {
    if inodes.numbers().chunks(4096).try_for_each(|numbers| prune(device, numbers)).is_ok() {
        return;
    }
    // The fallback before Linux 6.18. Each call waits for the folder's lock, so steady look-ups can
    // outrun it.
    for (folder, name) in inodes.names() {
        let _ = notifier.inval_entry(INodeNo(folder), OsStr::new(&*name));
    }
}

/// Sends `FUSE_NOTIFY_PRUNE`, which fuser lacks. It drops those of the inodes that are not in use.
fn prune(device: &OwnedFd, numbers: &[u64]) -> rustix::io::Result<()> {
    const PRUNE: u64 = 9;
    let count = numbers.len() as u64;
    // In little-endian words: the length and the code, no request, the count, and a spare.
    let head = [(8 * (4 + count)) | PRUNE << 32, 0, count, 0];
    let message: Vec<_> = head.iter().chain(numbers).flat_map(|word| word.to_le_bytes()).collect();
    rustix::io::write(device, &message).map(drop)
}
