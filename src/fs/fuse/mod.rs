//! The only code that knows fuser: a session with the kernel, and the adapter for its requests.

mod adapter;
mod callers;
mod eviction;
mod lanes;
mod reads;

use std::io;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::Duration;

use fuser::{Config, MountOption, SessionACL};

use self::adapter::Adapter;
pub(crate) use self::lanes::Lanes;
use self::lanes::THREADS;
use super::Volume;
use super::buffer::REQUEST_BYTES;

/// How often a session looks whether it has ended. Waiting in `poll` would wake for every request.
const TICK: Duration = Duration::from_millis(200);

/// A mount that the kernel has accepted. Its requests wait until [`Session::run`].
pub(crate) struct Session {
    inner: fuser::Session<Adapter>,
    volume: Arc<Volume>,
    pub lanes: Arc<Lanes>,
    crowding: Receiver<()>,
}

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
        if volume.tree.staging.is_none() {
            config.mount_options.push(MountOption::RO);
        }
        for &flag in flags {
            config.mount_options.push(match flag {
                "ro" | "no_passthrough" => continue,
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

        let (crowded, crowding) = mpsc::sync_channel(0);
        let (lanes, passthrough) = (Arc::new(Lanes::new()), !flags.contains(&"no_passthrough"));
        let adapter = Adapter::new(volume.clone(), lanes.clone(), passthrough, crowded);
        Ok(Self { inner: fuser::Session::new(adapter, at, &config)?, volume, lanes, crowding })
    }

    /// Lets go of the mount in the process that has forked its daemon, without unmounting.
    pub fn leave(self) {
        let descriptor = self.inner.as_fd().as_raw_fd();
        std::mem::forget(self);
        // SAFETY: its owner has just been forgotten, so nothing uses or closes it again.
        drop(unsafe { OwnedFd::from_raw_fd(descriptor) });
    }

    /// Serves until the connection ends. Requests that are stuck then are left behind.
    pub fn run(self) -> io::Result<Disconnection> {
        let device = self.inner.as_fd().try_clone_to_owned()?;
        let (notifier, for_evicting) = (self.inner.notifier(), device.try_clone()?);
        std::thread::spawn(move || {
            for () in self.crowding {
                eviction::evict(&self.volume.inodes, &for_evicting, &notifier);
            }
        });
        let (sender, served) = mpsc::channel();
        std::thread::spawn(move || sender.send(self.inner.run()));
        loop {
            // Looking first leaves a whole tick for the last requests to reach their lanes.
            let has_ended = is_disconnected(&device);
            match served.recv_timeout(TICK) {
                Err(RecvTimeoutError::Timeout) if !has_ended => {}
                Err(RecvTimeoutError::Timeout) => break,
                result => break result.map_err(io::Error::other)??,
            }
        }
        // fuser ends in the same way for both. The device still tells them apart.
        Ok(match rustix::io::read(device, &mut vec![0; 2 * REQUEST_BYTES as usize]) {
            Err(rustix::io::Errno::NODEV) => Disconnection::Unmounted,
            _ => Disconnection::Aborted,
        })
    }
}

fn is_disconnected(device: &OwnedFd) -> bool {
    let mut asked = libc::pollfd { fd: device.as_raw_fd(), events: 0, revents: 0 };
    // SAFETY: it is given one `pollfd`, which outlives the call.
    unsafe { libc::poll(&raw mut asked, 1, 0) == 1 }
}

pub(crate) enum Disconnection {
    Unmounted,
    Aborted,
}
