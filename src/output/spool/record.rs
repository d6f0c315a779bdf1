//! The lines of a journal after its head, and the state of a staged file that they hold.

use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use rangemap::RangeSet;
use serde::{Deserialize, Serialize};

use crate::format::dtype::Spec;

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Record {
    /// A daemon took the spool. Its writes wait in this page cache, as `Disk::page_cache_id` names it.
    Start {
        #[serde(rename = "boot")]
        cache: String,
    },
    /// A file is new, or is now in this state. Its edits add to those that it had.
    Put {
        name: Arc<str>,
        file: Box<StagedFile>,
    },
    Rename {
        from: Arc<str>,
        to: Arc<str>,
    },
    Remove {
        name: Arc<str>,
    },
    /// The size and mtime that a companion had before its first staged change in place.
    Seen {
        name: Arc<str>,
        file: Option<(u64, Time)>,
    },
    /// OUT has everything up to here.
    Committed,
}

impl Record {
    pub fn is_change(&self) -> bool {
        !matches!(self, Self::Start { .. } | Self::Seen { .. })
    }

    /// The files that it changes.
    pub fn names(&self) -> Vec<&Arc<str>> {
        match self {
            Self::Put { name, .. } | Self::Remove { name } => vec![name],
            Self::Rename { from, to } => vec![from, to],
            Self::Start { .. } | Self::Seen { .. } | Self::Committed => Vec::new(),
        }
    }
}

/// All that the journal keeps of a file.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct StagedFile {
    pub size: u64,
    pub base: Option<Base>,
    /// How many bytes of the base are visible. Past that, unedited bytes read as zeros.
    pub base_length: u64,
    /// The number of the sparse file in the spool that has the edits, at their own offsets.
    pub data: Option<u64>,
    pub edits: Arc<RangeSet<u64>>,
    /// Whether some edits may not have reached the disk.
    pub unsynced: bool,
    /// The permission bits, or `None` if they were never set.
    pub mode: Option<u16>,
    pub mtime: Time,
    pub history: FileHistory,
}

/// What a file started as: mostly, a part of the source.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Base {
    Tensor(Arc<str>),
    Sidecar(Arc<str>),
    Metadata,
    /// A small file that came from a source which has since been replaced.
    Text(Arc<str>),
    /// The source's companion of the same name. Any change copies it first, so no journal has this.
    Companion,
    /// It is not a file, but a folder of companions.
    Folder,
}

/// Why a file's bytes may not be what its writer meant.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Doubt {
    Open,
    /// It was open when the daemon stopped.
    Interrupted,
    WriteFailed,
    /// The machine or the disk stopped before its data was known to be on the disk.
    PowerLoss,
}

/// What happened to a file, as far as that bears on its meaning.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct FileHistory {
    /// The source tensor that it began as.
    pub was: Option<(Arc<str>, Spec)>,
    /// When it was last written, by the directory's clock; 0 for never.
    pub written: u64,
    /// When it was last renamed, likewise.
    pub moved: u64,
    /// For a sidecar, the source tensor that it described when it or the tensor's file was renamed.
    pub partner: Option<Arc<str>>,
    pub doubt: Option<Doubt>,
}

/// Seconds and nanoseconds since 1970.
pub(crate) type Time = (i64, u32);

pub(crate) fn to_time(time: SystemTime) -> Time {
    const SECOND: i128 = 1_000_000_000;
    let nanoseconds = match time.duration_since(UNIX_EPOCH) {
        Ok(after) => after.as_nanos() as i128,
        Err(before) => -(before.duration().as_nanos() as i128),
    };
    (nanoseconds.div_euclid(SECOND) as i64, nanoseconds.rem_euclid(SECOND) as u32)
}

pub(crate) fn from_time((seconds, nanoseconds): Time) -> SystemTime {
    let whole = Duration::from_secs(seconds.unsigned_abs());
    let time =
        if seconds < 0 { UNIX_EPOCH.checked_sub(whole) } else { UNIX_EPOCH.checked_add(whole) };
    time.and_then(|t| t.checked_add(Duration::from_nanos(nanoseconds.into()))).unwrap_or(UNIX_EPOCH)
}
