//! The only code that knows fuser: a session with the kernel, and the adapter for its requests.

mod adapter;
mod eviction;

use std::io;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver};

use fuser::{Config, MountOption, SessionACL};

use self::adapter::{Adapter, THREADS};
use super::Volume;
use super::buffer::REQUEST_BYTES;

/// A mount that the kernel has accepted. Its requests wait until [`Session::run`].
pub(crate) struct Session {
    inner: fuser::Session<Adapter>,
    volume: Arc<Volume>,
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
        let adapter = Adapter::new(volume.clone(), !flags.contains(&"no_passthrough"), crowded);
        Ok(Self { inner: fuser::Session::new(adapter, at, &config)?, volume, crowding })
    }

    /// Lets go of the mount in the process that has forked its daemon, without unmounting.
    pub fn leave(self) {
        let descriptor = self.inner.as_fd().as_raw_fd();
        std::mem::forget(self);
        // SAFETY: its owner has just been forgotten, so nothing uses or closes it again.
        drop(unsafe { OwnedFd::from_raw_fd(descriptor) });
    }

    /// Serves until the connection ends.
    pub fn run(self) -> io::Result<Disconnection> {
        let device = self.inner.as_fd().try_clone_to_owned()?;
        let (notifier, for_evicting) = (self.inner.notifier(), device.try_clone()?);
        std::thread::spawn(move || {
            for () in self.crowding {
                eviction::evict(&self.volume.inodes, &for_evicting, &notifier);
            }
        });
        self.inner.run()?;
        // fuser ends in the same way for both. The device still tells them apart.
        Ok(match rustix::io::read(device, &mut vec![0; 2 * REQUEST_BYTES as usize]) {
            Err(rustix::io::Errno::NODEV) => Disconnection::Unmounted,
            _ => Disconnection::Aborted,
        })
    }
}

pub(crate) enum Disconnection {
    Unmounted,
    Aborted,
}
