//! Where the files of an output go.

mod local;
#[cfg(feature = "remote")]
pub(crate) mod remote;

use std::path::PathBuf;

pub(crate) use self::local::LocalSink;
use super::disk::modes::ModeLimit;
use crate::error::Result;
use crate::tensor::content::{ContentRef, Progress};

/// A file or a folder of an output.
pub(crate) struct OutputEntry {
    /// The path within the output, which is empty for the output itself.
    pub relative: PathBuf,
    /// The file's content, or `None` for a folder.
    pub content: Option<ContentRef>,
    /// The permission limit from its sources, apart from the files that `content` reads.
    pub limit: ModeLimit,
}

/// A destination for one output. Until the commit, a reader finds whatever was there before.
pub(crate) trait Sink {
    /// Fails, before any long work, if files of these contents could not be committed.
    fn check(&self, contents: &[&ContentRef]) -> Result<()>;

    /// Stores the entries. A folder is given before what is in it.
    fn put(&mut self, entries: &[OutputEntry], progress: Progress<'_>) -> Result<()>;

    /// Publishes all the stored entries as the output, durably. No reader gets only some of them.
    fn commit(&mut self) -> Result<()>;

    /// Removes what was put and is not committed. An error says what is left for the user to remove.
    fn abort(&mut self) -> Result<()>;
}
