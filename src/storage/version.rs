//! File versions, which all change detection compares.

use std::os::unix::fs::MetadataExt;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};

/// A file's size, mtime and optional fingerprint, as stored in spools. It has no inode number,
/// since those change when a folder moves to another disk, and on some file systems at any time.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Version {
    pub size: u64,
    /// Seconds and nanoseconds since 1970.
    pub mtime: (i64, i64),
    /// A digest of some of the bytes, or a tag that the store gives them. It tells apart two
    /// fine-tunes of one model where all times are equal, as in a container image.
    pub sample: Option<String>,
}

impl Version {
    pub fn modified(&self) -> SystemTime {
        let whole = Duration::from_secs(self.mtime.0.unsigned_abs());
        let time = if self.mtime.0 < 0 { UNIX_EPOCH - whole } else { UNIX_EPOCH + whole };
        time + Duration::from_nanos(self.mtime.1 as u64)
    }
}

impl From<&std::fs::Metadata> for Version {
    fn from(status: &std::fs::Metadata) -> Self {
        Self { size: status.size(), mtime: (status.mtime(), status.mtime_nsec()), sample: None }
    }
}
