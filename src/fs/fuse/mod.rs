//! The only code that knows fuser: a session with the kernel, and the adapter for its requests.

mod adapter;
mod callers;
mod dispatch;
mod eviction;
mod lanes;
mod reads;
mod replies;
mod truncations;

use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::Duration;

use fuser::{Config, MountOption, SessionACL};

use self::dispatch::Adapter;
pub(crate) use self::lanes::Lanes;
use self::lanes::THREADS;
use super::Volume;
use super::buffer::REQUEST_BYTES;

/// How often a session checks for disconnection. Waiting in `poll` would wake for every request.
const TICK: Duration = Duration::from_millis(200);

/// Whom the kernel lets into a mount.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Audience {
    #[default]
    Owner,
    OwnerAndRoot,
    Everyone,
}

/// The `-o` options that shape the session with the kernel. Each switch is named as its option is.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct SessionOptions {
    pub audience: Audience,
    pub auto_unmount: bool,
    pub default_permissions: bool,
    pub no_passthrough: bool,
    pub noatime: bool,
    pub noexec: bool,
}

/// A mount that the kernel has accepted. Its requests wait until [`Session::run`].
pub(crate) struct Session {
    inner: fuser::Session<Adapter>,
    volume: Arc<Volume>,
    pub lanes: Arc<Lanes>,
    crowding: Receiver<()>,
}

impl Session {
    pub fn mount(
        volume: Arc<Volume>,
        at: &Path,
        name: &str,
        options: SessionOptions,
    ) -> io::Result<Self> {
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
        config.acl = match options.audience {
            Audience::Owner => SessionACL::Owner,
            Audience::OwnerAndRoot => SessionACL::RootAndOwner,
            Audience::Everyone => SessionACL::All,
        };
        let checks_permissions = options.default_permissions || options.audience != Audience::Owner;
        let switches = [
            (options.noexec, MountOption::NoExec),
            (options.noatime, MountOption::NoAtime),
            (options.auto_unmount, MountOption::AutoUnmount),
            (checks_permissions, MountOption::DefaultPermissions),
        ];
        config
            .mount_options
            .extend(switches.into_iter().filter_map(|(is_on, option)| is_on.then_some(option)));

        let (crowded, crowding) = mpsc::sync_channel(0);
        let lanes = Arc::new(Lanes::new());
        let passthrough = !options.no_passthrough;
        let adapter = Adapter::new(volume.clone(), lanes.clone(), passthrough, crowded);
        Ok(Self { inner: fuser::Session::new(adapter, at, &config)?, volume, lanes, crowding })
    }

    /// Serves until the connection ends. Requests that are stuck then are left behind.
    pub fn run(self) -> io::Result<Disconnection> {
        let device = self.inner.as_fd().try_clone_to_owned()?;
        let notifier = self.inner.notifier();
        let for_evicting = device.try_clone()?;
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
        // fuser returns the same for an unmount and an abort. A read of the device tells them
        // apart.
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
