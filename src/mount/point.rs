//! Getting a mount point ready, and taking a mount off it.

use std::fs::{File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use crate::control;
use crate::error::{Context, Error, Kind, Result};
use crate::storage::{folder_of, mount_table};
use crate::text::{printable, shown};

const NO_MOUNT_NEEDED: &str = "`safetfs ls` and `safetfs cat` need no mount";
const INSTALL: &str = "install the fuse3 package, for example with `sudo apt install fuse3`";
/// How long to retry a busy unmount. A mount is briefly busy whenever `safetfs status`, `df` or
/// anything else looks at it.
const BUSY_GRACE: Duration = Duration::from_millis(400);

/// An empty folder to mount on. If it had to be created, dropping this removes it again.
pub(crate) struct Point {
    pub path: PathBuf,
    created: bool,
    _turn: Option<File>,
}

impl Point {
    pub fn prepare(given: &Path, warn: &dyn Fn(&str)) -> Result<Self> {
        let name = shown(given);
        let created = is_missing(given);
        if created {
            std::fs::create_dir_all(given).context("create the mount point", given)?;
        }
        let located = mount_table::locate(given)?;
        let turn = take_turn(folder_of(&located));
        if let Some(mount) = mount_table::at(&located)
            && mount.is_ours()
        {
            if !mount.is_dead() {
                let message = format!("{name} is busy: {} is mounted there", shown(&mount.source));
                return Err(Error::invalid(message)
                    .with_hint(format!("run `safetfs unmount {name}`, or choose another folder")));
            }
            unmount(&mount.point, true)?;
            warn(&format!("cleared a dead mount at {name}"));
        }
        let point = Self {
            path: given.canonicalize().context("use the mount point", given)?,
            created,
            _turn: turn,
        };
        let unfit = if !point.path.is_dir() {
            "is not a folder"
        } else if point.path.read_dir().context("use the mount point", given)?.next().is_some() {
            "is not empty, and mounting would hide its files"
        } else {
            return Ok(point);
        };
        Err(Error::invalid(format!("the mount point {name} {unfit}"))
            .with_hint("give an empty or new folder as the last path"))
    }

    pub fn keep(mut self) -> PathBuf {
        self.created = false;
        self.path.clone()
    }
}

/// Whether a mount point has to be created.
pub(super) fn is_missing(given: &Path) -> bool {
    matches!(given.try_exists(), Ok(false)) && !given.is_symlink()
}

/// Cleans up after a daemon that died while starting: its dead mount, and the folder if `created`.
pub(super) fn clear_up(given: &Path, created: bool) {
    let Ok(located) = mount_table::locate(given) else { return };
    let _turn = take_turn(folder_of(&located));
    if mount_table::at(&located).is_some_and(|mount| mount.is_ours() && mount.is_dead()) {
        let _ = unmount(&located, true);
    }
    if created {
        let _ = std::fs::remove_dir(&located);
    }
}

/// Locks the mount point's parent, so that two commands cannot both find it free and mount there.
/// Another program may hold the lock for its own reasons, so the wait is at most two seconds.
fn take_turn(parent: &Path) -> Option<File> {
    let lock = File::open(parent).ok()?;
    for _ in 0..400 {
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => {
                std::thread::sleep(Duration::from_millis(5));
            }
            _ => break,
        }
    }
    Some(lock)
}

impl Drop for Point {
    fn drop(&mut self) {
        if self.created {
            let _ = std::fs::remove_dir(&self.path);
        }
    }
}

/// Why mounting failed. The kernel's and fusermount3's own words seldom say what to do.
pub(crate) fn explain(point: &Path, cause: &io::Error) -> Error {
    let said = printable(cause.to_string().trim());
    let device = std::fs::OpenOptions::new().read(true).write(true).open("/dev/fuse");
    let (why, hint) = match device.map_err(|error| error.kind()) {
        Err(io::ErrorKind::PermissionDenied) => (
            "you may not open /dev/fuse".to_owned(),
            format!("ask for `sudo chmod 666 /dev/fuse`, its usual mode; {NO_MOUNT_NEEDED}"),
        ),
        Err(_) => (
            "there is no /dev/fuse".to_owned(),
            format!(
                "run `sudo modprobe fuse`, or start the container with `--device /dev/fuse \
                 --cap-add SYS_ADMIN`; {NO_MOUNT_NEEDED}"
            ),
        ),
        Ok(_) if cause.kind() == io::ErrorKind::NotFound => {
            ("fusermount3 is not installed".to_owned(), format!("{INSTALL}; {NO_MOUNT_NEEDED}"))
        }
        Ok(_) if said.contains("user_allow_other") => (
            "only root may let other users in".to_owned(),
            "add the line `user_allow_other` to /etc/fuse.conf, or leave the option out".to_owned(),
        ),
        Ok(_) if said.contains("write access") => {
            (said, "choose a mount point that you own".to_owned())
        }
        Ok(_) if said.contains("auto_unmount") || said.contains("AutoUnmount") => (
            "this fusermount3 allows auto_unmount only on a mount that others may use".to_owned(),
            "add allow_other, or leave auto_unmount out".to_owned(),
        ),
        // A missing capability is "Operation not permitted". This is a security module's refusal.
        Ok(_)
            if said.contains("fusermount") && said.contains("mount failed: Permission denied") =>
        {
            (
                said,
                format!(
                    "AppArmor may limit where fusermount3 mounts, as on Ubuntu 25.04 and later: choose \
                 a folder under your home, /mnt or /tmp, or allow this one in \
                 /etc/apparmor.d/local/fusermount3; {NO_MOUNT_NEEDED}"
                ),
            )
        }
        Ok(_) => (said, format!("a container needs `--cap-add SYS_ADMIN`; {NO_MOUNT_NEEDED}")),
    };
    Error::invalid(format!("cannot mount on {}: {why}", shown(point))).with_hint(hint)
}

/// Unmounts `point`, retrying briefly if it is busy. A `lazy` unmount succeeds even with open
/// files.
pub(crate) fn unmount(point: &Path, lazy: bool) -> Result<()> {
    if keep_trying(point, lazy)? { Ok(()) } else { Err(busy(point, &users_of(point))) }
}

/// As [`unmount`], but it stops waiting at the `deadline`. The kernel finds a mount only by its
/// path, which can lead through a disk that has stalled. The unmount may then still happen later.
pub(crate) fn unmount_by(deadline: Instant, point: &Path, lazy: bool) -> Result<()> {
    let path = point.to_owned();
    let Some(is_unmounted) = control::by(deadline, move || keep_trying(&path, lazy)) else {
        let message = format!("cannot unmount {}: a disk does not answer", shown(point));
        return Err(Error::new(Kind::Os(libc::ETIMEDOUT), message).with_hint(
            "any staged changes are kept; run `safetfs unmount --keep` once it is back",
        ));
    };
    if is_unmounted? {
        return Ok(());
    }
    // Going through every process's mappings can outlast the deadline on a loaded machine.
    let path = point.to_owned();
    Err(busy(point, &control::by(deadline, move || users_of(&path)).unwrap_or_default()))
}

/// Returns false if the mount is still busy after [`BUSY_GRACE`].
fn keep_trying(point: &Path, lazy: bool) -> Result<bool> {
    let started = Instant::now();
    while !try_unmount(point, lazy)? {
        if started.elapsed() > BUSY_GRACE {
            return Ok(false);
        }
        std::thread::sleep(Duration::from_millis(2));
    }
    Ok(true)
}

/// Tries to unmount once, by system call or else with `fusermount3`. Returns false if it is busy.
fn try_unmount(point: &Path, lazy: bool) -> Result<bool> {
    #[cfg(target_os = "linux")]
    {
        use rustix::mount::UnmountFlags;
        let flags = if lazy { UnmountFlags::DETACH } else { UnmountFlags::empty() };
        match rustix::mount::unmount(point, flags) {
            Err(rustix::io::Errno::PERM) => {}
            Err(rustix::io::Errno::BUSY) => return Ok(false),
            result => return result.map(|()| true).context("unmount", point),
        }
    }
    let run = |helper| {
        let flags = if lazy { "-uz" } else { "-u" };
        Command::new(helper).args([flags, "--"]).arg(point).env("LC_ALL", "C").output()
    };
    let output = run("fusermount3").or_else(|_| run("fusermount")).map_err(|_| {
        let message = format!("cannot unmount {}: fusermount3 is not installed", shown(point));
        Error::invalid(message).with_hint(INSTALL)
    })?;
    match printable(String::from_utf8_lossy(&output.stderr).trim()) {
        _ if output.status.success() => Ok(true),
        said if said.ends_with("busy") => Ok(false),
        said => Err(Error::invalid(format!("cannot unmount {}: {said}", shown(point)))
            .with_hint("only the user who mounted it, or root, can unmount it")),
    }
}

fn busy(point: &Path, users: &[String]) -> Error {
    let users = match users.join(", ") {
        users if users.is_empty() => users,
        users => format!(", in use by {users}"),
    };
    Error::new(Kind::Os(libc::EBUSY), format!("{} is busy{users}; it stays mounted", shown(point)))
        .with_hint("close its files and `cd` out of it, then unmount again")
}

/// The processes that have their working directory in a mount, or a file of it open or mapped.
fn users_of(point: &Path) -> Vec<String> {
    let mapped = format!(" {}/", point.display());
    let user = |process: PathBuf| {
        let pid: u32 = process.file_name()?.to_str()?.parse().ok()?;
        let descriptors = process.join("fd").read_dir().ok()?.flatten().map(|entry| entry.path());
        let mut targets = descriptors.chain([process.join("cwd")]).flat_map(std::fs::read_link);
        let text = |name| std::fs::read_to_string(process.join(name)).unwrap_or_default();
        (targets.any(|target| target.starts_with(point)) || text("maps").contains(&mapped))
            .then(|| format!("{} (pid {pid})", printable(text("comm").trim())))
    };
    let processes = Path::new("/proc").read_dir().into_iter().flatten().flatten();
    processes.filter_map(|entry| user(entry.path())).take(8).collect()
}
