//! What a remote sink needs of each kind of store.

use serde::de::DeserializeOwned;

use super::replacement::Replacement;
use crate::error::{Error, Result};
use crate::tensor::ahead::Pulse;
use crate::tensor::content::{ContentRef, Progress};

/// A file of an output. Its ticket and its receipt are text, since they may go between processes.
#[derive(Clone)]
pub(super) struct File {
    pub key: String,
    pub content: ContentRef,
    /// What is needed to send it, from [`Uploader::begin`]. It holds no secret.
    pub ticket: String,
    /// What is needed to publish it, from [`Uploader::send`].
    pub receipt: String,
}

impl File {
    pub fn parsed_receipt<T: DeserializeOwned>(&self) -> Result<T> {
        serde_json::from_str(&self.receipt).map_err(|_| {
            Error::invalid("a worker's answer cannot be read")
                .with_hint("install the same version of safetfs on every worker")
        })
    }
}

pub(super) trait Uploader {
    fn largest_file(&self) -> u64;

    /// The size of `content`, less what the server can copy by itself.
    fn bytes_to_send(&self, content: &ContentRef) -> u64 {
        content.len()
    }

    /// Gives each file its ticket. It fails without the permissions that the whole job needs.
    fn begin(
        &mut self,
        files: &mut [File],
        replacement: &Replacement,
        pulse: Pulse<'_>,
    ) -> Result<()>;

    /// Sends the files, and gives each its receipt. Any process can do this for any of them.
    fn send(&self, files: &mut [&mut File], progress: Progress<'_>) -> Result<()>;

    fn publish(&mut self, files: &[File], replacement: &Replacement) -> Result<()>;

    /// Removes what was sent and is not published.
    fn abort(&mut self, replacement: &Replacement) -> Result<()>;
}
