//! What a mount was asked to be.

use std::path::PathBuf;

use crate::error::{Error, Result, quoted};

/// The `-o` options that go to the kernel.
const PASSED: &[&str] = &[
    "allow_other",
    "allow_root",
    "auto_unmount",
    "default_permissions",
    "noatime",
    "noexec",
    "ro",
];
/// Those that mount(8) and fstab add, which mean nothing here. A mount is always `nodev,nosuid`.
const IGNORED: &[&str] = &[
    "",
    "_netdev",
    "async",
    "atime",
    "auto",
    "defaults",
    "dev",
    "exec",
    "group",
    "lazytime",
    "noauto",
    "nodev",
    "nodiratime",
    "nofail",
    "nosuid",
    "nouser",
    "owner",
    "relatime",
    "rw",
    "strictatime",
    "suid",
    "user",
    "users",
];

#[derive(Debug, Default)]
pub(crate) struct Options {
    pub sources: Vec<PathBuf>,
    pub mount_point: PathBuf,
    pub foreground: bool,
    pub direct_io: bool,
    pub log: Option<PathBuf>,
    pub kernel_flags: Vec<&'static str>,
}

impl Options {
    /// Takes in one `-o` option.
    pub fn set(&mut self, option: &str) -> Result<()> {
        let (key, value) = option.split_once('=').map_or((option, None), |(k, v)| (k, Some(v)));
        match (key.replace('-', "_").as_str(), value) {
            ("direct_io", None) => self.direct_io = true,
            ("log", Some(path)) => self.log = Some(path.into()),
            ("user" | "comment", Some(_)) => {}
            _ if key.starts_with("x-") || IGNORED.contains(&option) => {}
            _ => self.kernel_flags.push(PASSED.iter().find(|&&flag| flag == option).ok_or_else(
                || {
                    Error::usage(format!("unknown mount option {}", quoted(option))).with_hint(
                        format!("the options are {}, direct_io and log=FILE", PASSED.join(", ")),
                    )
                },
            )?),
        }
        Ok(())
    }
}
