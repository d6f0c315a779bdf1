//! Closing the file descriptors that would keep another process waiting.

use std::fs::File;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::io::{FdFlags, fcntl_getfd};

/// Each open descriptor, with what it leads to.
fn all() -> impl Iterator<Item = (RawFd, Vec<u8>)> {
    Path::new("/proc/self/fd").read_dir().into_iter().flatten().flatten().filter_map(|entry| {
        let target = entry.path().read_link().ok()?.as_os_str().as_bytes().to_vec();
        Some((entry.file_name().to_str()?.parse().ok()?, target))
    })
}

/// Takes over the descriptors that came from the process's caller, but for the standard three.
///
/// # Safety
/// The process has no other thread, and calls this only once.
pub(super) unsafe fn inherited() -> Vec<OwnedFd> {
    let take = |(number, _)| {
        // SAFETY: it is open, since it was just listed and there is no other thread. All of ours
        // are close-on-exec, so one that is not was inherited, and nothing here owns it.
        unsafe {
            (fcntl_getfd(BorrowedFd::borrow_raw(number)) == Ok(FdFlags::empty()))
                .then(|| OwnedFd::from_raw_fd(number))
        }
    };
    all().filter(|(number, _)| *number >= 3).filter_map(take).collect()
}

/// Closes `/dev/fuse` and the sockets just before exiting. A stalled source can hang the exit,
/// which would leave the kernel and the commands waiting on them.
pub(super) fn hang_up() {
    let Ok(null) = File::options().read(true).write(true).open("/dev/null") else { return };
    let is_connection = |target: &[u8]| target == b"/dev/fuse" || target.starts_with(b"socket:");
    for (number, _) in all().filter(|(_, target)| is_connection(target)) {
        // SAFETY: the number stays open, so its owner can still use and close it. Nothing that is
        // done from here on, by a thread that may have reused it, is ever acknowledged.
        unsafe { libc::dup2(null.as_raw_fd(), number) };
    }
}
