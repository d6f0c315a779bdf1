//! The kernel's table of mounts. Unlike `stat`, it answers for a dead mount too.
//!
//! A path need not be UTF-8, and the `procfs` crate fails on a table that has such a path.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use super::paths;
use crate::error::{Error, Result};
use crate::text::shown;

#[derive(Clone, Debug)]
pub(crate) struct Mount {
    id: String,
    /// The id of the mount that this one is mounted on.
    parent: String,
    pub point: PathBuf,
    /// `major:minor`, which is not used again until this mount is gone.
    pub device: String,
    pub file_system: String,
    pub source: PathBuf,
    pub owner: Option<u32>,
    /// Whether it is mounted read-only. A read-only safetfs mount has no staging.
    pub is_read_only: bool,
}

impl Mount {
    pub fn is_ours(&self) -> bool {
        self.file_system == "fuse.safetfs"
    }

    /// Whether its daemon is gone. Looking up an absent name always reaches the daemon, and is
    /// answered from memory; `stat` can be cached, and `statfs` waits for the spool's disk.
    pub fn is_dead(&self) -> bool {
        let absent = self.point.join(".absent").symlink_metadata();
        absent.is_err_and(|error| means_dead(error.raw_os_error()))
    }
}

/// Whether this errno, from any call on a mount, says that its daemon is gone.
pub(crate) fn means_dead(code: Option<i32>) -> bool {
    matches!(code, Some(libc::ENOTCONN | libc::ECONNABORTED))
}

/// The sysfs folder with a mount's settings, such as read-ahead. It disappears once the file system
/// is unmounted and none of its files is open.
pub(crate) fn settings_of(device: &str) -> PathBuf {
    Path::new("/sys/class/bdi").join(device)
}

/// Every mount, oldest first. Empty where there is no /proc.
pub(crate) fn all() -> Vec<Mount> {
    let table = std::fs::read("/proc/self/mountinfo").unwrap_or_default();
    table.split(|&byte| byte == b'\n').filter_map(parse_line).collect()
}

fn parse_line(line: &[u8]) -> Option<Mount> {
    let fields: Vec<_> = line.split(|&byte| byte == b' ').collect();
    let text = |field: &[u8]| String::from_utf8_lossy(field).into_owned();
    let [id, parent, device, _, point, .., b"-", file_system, source, options] = fields[..] else {
        return None;
    };
    Some(Mount {
        id: text(id),
        parent: text(parent),
        point: unescape(point),
        is_read_only: options.starts_with(b"ro,"),
        device: text(device),
        file_system: text(file_system),
        source: unescape(source),
        owner: text(options)
            .split(',')
            .find_map(|each| each.strip_prefix("user_id=")?.parse().ok()),
    })
}

/// Decodes a path from the table, where a space, tab, newline or backslash is written as `\` and
/// three octal digits.
fn unescape(field: &[u8]) -> PathBuf {
    let mut parts = field.split(|&byte| byte == b'\\');
    let mut bytes = parts.next().unwrap_or_default().to_vec();
    for part in parts {
        let (digits, rest) = part.split_at(part.len().min(3));
        bytes.push(digits.iter().fold(0, |value, digit| value << 3 | digit & 7));
        bytes.extend(rest);
    }
    OsString::from_vec(bytes).into()
}

/// Resolves `path` to the form that the mount table uses. `canonicalize` would fail on a dead
/// mount.
pub(crate) fn locate(path: &Path) -> Result<PathBuf> {
    Ok(paths::hops(&paths::absolute(path)?).last().unwrap_or_default())
}

/// Whether a file is on a safetfs mount.
#[cfg(feature = "python")]
pub(crate) fn is_in_ours(file: std::os::fd::BorrowedFd<'_>) -> bool {
    let Ok(rustix::fs::Stat { st_dev: device, .. }) = rustix::fs::fstat(file) else { return false };
    // A file system with no device of its own has major number 0.
    rustix::fs::major(device) == 0 && {
        let device = format!("0:{}", rustix::fs::minor(device));
        all().iter().any(|mount| mount.is_ours() && mount.device == device)
    }
}

/// Whether a file is on a safetfs mount, or on a FUSE mount that the table lacks because it is
/// detached or in another namespace.
#[cfg(feature = "python")]
pub(crate) fn may_be_in_ours(file: std::os::fd::BorrowedFd<'_>) -> bool {
    let Ok(rustix::fs::Stat { st_dev: device, .. }) = rustix::fs::fstat(file) else { return true };
    let is_fuse =
        || rustix::fs::fstatfs(file).is_ok_and(|it| i128::from(it.f_type) == super::local::FUSE);
    rustix::fs::major(device) == 0 && {
        let device = format!("0:{}", rustix::fs::minor(device));
        all().iter().find(|mount| mount.device == device).map_or_else(is_fuse, Mount::is_ours)
    }
}

/// The topmost mount at `point`, a path that [`locate`] has resolved.
pub(crate) fn at(point: &Path) -> Option<Mount> {
    all().into_iter().rfind(|mount| mount.point == point)
}

/// The mount that `point` is sure to lead to, judging by the table alone. A path in the table has
/// no symlinks, unless another mount has since covered one of its folders.
fn plainly_at<'a>(table: &'a [Mount], point: &Path) -> Option<&'a Mount> {
    let mount = table.iter().rfind(|mount| mount.point == point)?;
    let parent = |child: &&Mount| table.iter().find(|mount| mount.id == child.parent);
    // The root can be its own parent.
    let beneath: Vec<_> = std::iter::successors(Some(mount), parent).take(table.len()).collect();
    let mut on_the_way = table.iter().filter(|other| point.starts_with(&other.point));
    on_the_way.all(|other| beneath.iter().any(|each| each.id == other.id)).then_some(mount)
}

/// The safetfs mount at `path`. If that is spelt as in the table, no disk is touched.
pub(crate) fn ours_at(path: &Path) -> Result<Mount> {
    let table = all();
    let spelt = std::path::absolute(path).unwrap_or_default();
    if let Some(mount) = plainly_at(&table, &spelt).filter(|mount| mount.is_ours()) {
        return Ok(mount.clone());
    }
    let point = locate(path)?;
    at(&point).filter(Mount::is_ours).ok_or_else(|| {
        let around =
            all().into_iter().rfind(|mount| mount.is_ours() && point.starts_with(&mount.point));
        Error::invalid(format!("{} is not a safetfs mount", shown(path))).with_hint(match around {
            Some(mount) => format!("it is inside the mount {}", shown(&mount.point)),
            None => "`safetfs status` lists the mounts".to_owned(),
        })
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_covered_mount_is_not_taken_from_the_table() {
        let found = |mounts: &[(u32, u32, &str)], point| {
            let line = |(id, parent, point): &_| format!("{id} {parent} 0:1 / {point} rw - a b rw");
            let table: Vec<_> =
                mounts.iter().filter_map(|each| parse_line(line(each).as_bytes())).collect();
            plainly_at(&table, Path::new(point)).map(|mount| mount.id.clone())
        };
        let root = (1, 1, "/");
        let ours = (3, 1, "/a/m");
        assert_eq!(found(&[root, ours], "/a/./m/").unwrap(), "3");
        assert_eq!(found(&[root, ours, (4, 3, "/a/m")], "/a/m").unwrap(), "4");
        assert_eq!(found(&[root, ours], "/a/link/../m"), None);
        assert_eq!(found(&[root, ours, (4, 1, "/a")], "/a/m"), None);
        assert_eq!(found(&[root, (2, 1, "/a"), ours], "/a/m"), None);
    }
}
