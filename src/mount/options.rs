//! The options of a mount.

use std::path::PathBuf;

use crate::check::Allow;
use crate::edit::Edit;
#[cfg(target_os = "linux")]
use crate::error::{Error, Result};
#[cfg(target_os = "linux")]
use crate::format::size::{parse_cache_size, parse_size};
#[cfg(target_os = "linux")]
use crate::fs::fuse::{Audience, SessionOptions};
use crate::plan::SavedPlan;
use crate::source::OpenSettings;
use crate::staging::LeftChanges;
#[cfg(target_os = "linux")]
use crate::text::quoted;

const KNOWN: &str = "the options are allow_other, allow_root, auto_unmount, default_permissions, \
    no_passthrough, noatime, noexec, ro, direct_io, force, log=FILE, variant=NAME, ranks=N, \
    anonymous, cache=DIR, cache_size=SIZE, allow=WHAT, output=OUT and max_shard_size=SIZE";
/// The options that mount(8) and fstab add, which mean nothing here. A mount is always `nodev,nosuid`.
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

#[derive(Default)]
pub(crate) struct Options {
    /// The paths or URLs to mount. Empty for `create`.
    pub sources: Vec<PathBuf>,
    pub opening: OpenSettings,
    /// What to serve in place of `sources`, which then only name it.
    pub plan: Option<SavedPlan>,
    pub edits: Vec<Edit>,
    pub mount_point: PathBuf,
    pub foreground: bool,
    pub direct_io: bool,
    pub log: Option<PathBuf>,
    #[cfg(target_os = "linux")]
    pub session: SessionOptions,
    /// Whether `ro` was asked for. A mount with no output is read-only in any case.
    pub read_only: bool,
    pub output: Option<PathBuf>,
    pub max_shard_size: Option<u64>,
    pub force: bool,
    pub allow: Allow,
    pub left_changes: LeftChanges,
}

#[cfg(target_os = "linux")]
impl Options {
    /// Applies one `-o` option.
    pub fn set(&mut self, option: &str) -> Result<()> {
        let (key, value) = option.split_once('=').map_or((option, None), |(k, v)| (k, Some(v)));
        match (key.replace('-', "_").as_str(), value) {
            ("direct_io", None) => self.direct_io = true,
            ("log", Some(path)) => self.log = Some(path.into()),
            ("variant", Some(name)) => self.opening.variant = Some(name.into()),
            ("ranks", Some(count)) if let Ok(count) = count.parse() => {
                self.opening.ranks = Some(count);
            }
            ("anonymous", None) => self.opening.remote.anonymous = true,
            ("cache", Some(path)) => self.opening.remote.cache = Some(path.into()),
            ("cache_size", Some(size)) => {
                self.opening.remote.cache_size = Some(parse_cache_size(size)?);
            }
            ("output", Some(path)) => self.output = Some(path.into()),
            ("max_shard_size", Some(size)) => self.max_shard_size = Some(parse_size(size)?),
            ("force", None) => self.force = true,
            ("allow", Some(word)) => self.allow = self.allow.and(word)?,
            ("user" | "comment", Some(_)) => {}
            _ if key.starts_with("x-") || IGNORED.contains(&option) => {}
            _ => match option {
                "allow_other" => self.session.audience = Audience::Everyone,
                "allow_root" => self.session.audience = Audience::OwnerAndRoot,
                "auto_unmount" => self.session.auto_unmount = true,
                "default_permissions" => self.session.default_permissions = true,
                "no_passthrough" => self.session.no_passthrough = true,
                "noatime" => self.session.noatime = true,
                "noexec" => self.session.noexec = true,
                "ro" => self.read_only = true,
                _ => {
                    // A URL may hold a password.
                    let name = if option.contains("://") { key } else { option };
                    let message = format!("unknown mount option {}", quoted(name));
                    return Err(Error::usage(message).with_hint(KNOWN));
                }
            },
        }
        Ok(())
    }

    pub(super) fn check(&self) -> Result<()> {
        let LeftChanges { discard, no_resume } = self.left_changes;
        let is_writing = self.force || discard || no_resume || self.max_shard_size.is_some();
        if self.output.is_none() && is_writing {
            return Err(Error::usage(
                "--force, --discard, --no-resume and --max-shard-size need an output",
            )
            .with_hint("add --output OUT"));
        }
        if self.output.is_some() && self.read_only {
            return Err(Error::usage("a mount with an output cannot be read-only")
                .with_hint("leave out `-o ro`"));
        }
        Ok(())
    }
}
