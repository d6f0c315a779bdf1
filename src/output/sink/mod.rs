//! Where the files of an output go.

mod local;

use std::path::PathBuf;

pub(crate) use self::local::LocalSink;
use super::disk::modes::ModeLimit;
use crate::error::Result;
use crate::tensor::content::{ContentRef, Progress};

/// A file or a folder of an output.
pub(crate) struct OutputEntry {
    /// Empty for the output itself.
    pub relative: PathBuf,
    /// `None` for a folder.
    pub content: Option<ContentRef>,
    /// What its sources allow, apart from those that `content` is read from.
    pub limit: ModeLimit,
}

/// Takes one output. Until the commit, a reader finds whatever was there before.
pub(crate) trait Sink {
    /// Fails, before any long work, if files of these contents could not be committed.
    fn check(&self, contents: &[&ContentRef]) -> Result<()>;

    /// Stores an entry. A folder is given before what is in it.
    fn put(&mut self, entry: &OutputEntry, progress: Progress<'_>) -> Result<()>;

    /// Makes all that was put the output, in one step, and durably.
    fn commit(&mut self) -> Result<()>;

    /// Removes what was put and is not committed, as far as it can.
    fn abort(&mut self);
}
