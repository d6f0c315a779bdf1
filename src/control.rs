//! The versioned channel between commands and a daemon.
//!
//! A daemon describes itself in an unlisted file at the root of its mount. Whoever can reach the
//! mount can thus find its daemon, and no registry of mounts can go stale.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::error::{Context, Error, Result, shown};
use crate::fs::CARD_NAME;

/// Raised only for a change that an older command or daemon would misread.
pub(crate) const VERSION: u32 = 1;

/// What a daemon says of itself. Paths are text, for people.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Card {
    pub version: u32,
    pub pid: u32,
    pub sources: Vec<String>,
    pub tensors: usize,
    pub nbytes: u64,
    /// `None` when it logs to its terminal.
    pub log: Option<String>,
}

impl Card {
    pub fn read(mount_point: &Path) -> Result<Self> {
        let path: PathBuf = mount_point.join(CARD_NAME);
        let bytes = std::fs::read(path).context("reach the daemon of", mount_point)?;
        let card = serde_json::from_slice::<Self>(&bytes).ok();
        card.filter(|card| card.version == VERSION).ok_or_else(|| {
            Error::invalid(format!("{} is served by another safetfs release", shown(mount_point)))
                .with_hint("use that release's commands, or unmount it with `fusermount3 -u`")
        })
    }
}
