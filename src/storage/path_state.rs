//! What a local path holds, in a form that can be stored and compared later.

use std::io::{self, ErrorKind};
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::local;
use super::version::Version;
use crate::error::{Error, Result};

/// What a path leads to.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum PathState {
    #[default]
    Nothing,
    Folder,
    File(Version),
}

impl PathState {
    pub fn at(path: &Path) -> Result<Self> {
        match path.metadata() {
            Err(cause) if is_absence(&cause) => Ok(Self::Nothing),
            Err(cause) => Err(Error::io("inspect", path, &cause)),
            Ok(status) if status.is_dir() => Ok(Self::Folder),
            Ok(_) => local::at(path).open()?.lasting_version().map(Self::File),
        }
    }

    /// Whether both are files with the same size and sample, ignoring mtime, as a copy and its
    /// original are. Files that differ in only a few bytes can match too.
    pub fn is_like(&self, other: &Self) -> bool {
        matches!((self, other), (Self::File(one), Self::File(other))
            if (one.size, &one.sample) == (other.size, &other.sample))
    }

    pub fn is_file(&self) -> bool {
        matches!(self, Self::File(_))
    }
}

/// Whether an error means only that nothing is at the path.
pub(crate) fn is_absence(cause: &io::Error) -> bool {
    matches!(cause.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory)
}
