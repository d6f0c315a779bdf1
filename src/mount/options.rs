//! What a mount was asked to be.

use std::path::PathBuf;

use crate::error::{Error, Result, quoted};

/// The `-o` options that shape the session with the kernel.
const PASSED: &[&str] = &[
    "allow_other",
    "allow_root",
    "auto_unmount",
    "default_permissions",
    "no_passthrough",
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
    "sync",
    "dirsync",
    "diratime",
    "nosymfollow",
    "nostrictatime",
    "norelatime",
    "nolazytime",
    "nomand",
    "silent",
    "loud",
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
    pub flags: Vec<&'static str>,
    pub output: Option<PathBuf>,
    pub max_shard_size: Option<u64>,
    pub force: bool,
    pub discard: bool,
}

impl Options {
    /// Takes in one `-o` option.
    pub fn set(&mut self, option: &str) -> Result<()> {
        let (key, value) = option.split_once('=').map_or((option, None), |(k, v)| (k, Some(v)));
        match (key.replace('-', "_").as_str(), value) {
            ("direct_io", None) => self.direct_io = true,
            ("log", Some(path)) => self.log = Some(path.into()),
            ("output", Some(path)) => self.output = Some(path.into()),
            ("max_shard_size", Some(size)) => self.max_shard_size = Some(parse_size(size)?),
            ("force", None) => self.force = true,
            ("user" | "comment", Some(_)) => {}
            _ if key.starts_with("x-") || IGNORED.contains(&option) => {}
            _ => self.flags.push(PASSED.iter().find(|&&flag| flag == option).ok_or_else(
                || {
                    Error::usage(format!("unknown mount option {}", quoted(option))).with_hint(
                        format!("the options are {}, direct_io, force, log=FILE, output=OUT and max_shard_size=SIZE", PASSED.join(", ")),
                    )
                },
            )?),
        }
        Ok(())
    }

    pub(super) fn check(&self) -> Result<()> {
        if self.output.is_none() && (self.force || self.discard || self.max_shard_size.is_some()) {
            return Err(Error::usage("--force, --discard and --max-shard-size need an output")
                .with_hint("add --output OUT"));
        }
        if self.output.is_some() && self.flags.contains(&"ro") {
            return Err(Error::usage("a mount with an output cannot be read-only")
                .with_hint("leave out `-o ro`"));
        }
        Ok(())
    }
}

/// `5GB` is decimal and `5GiB` binary, as in transformers.
pub(crate) fn parse_size(text: &str) -> Result<u64> {
    let size = text.parse::<bytesize::ByteSize>().ok().map(|size| size.0).filter(|&size| size > 0);
    size.ok_or_else(|| {
        Error::usage(format!("{} is not a size such as 5GB or 500MiB", quoted(text)))
    })
}
