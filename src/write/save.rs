//! Saving tensors that a program holds, as one canonical file.

use std::path::Path;

use super::output::Output;
use super::target::Target;
use crate::error::Result;
use crate::tensor::content::{ContentRef, Progress};

/// Replaces `path` atomically and durably.
pub(crate) fn save(path: &Path, content: ContentRef, progress: Progress<'_>) -> Result<()> {
    Output::of_file(content).commit(&Target::file(path)?, progress)
}
