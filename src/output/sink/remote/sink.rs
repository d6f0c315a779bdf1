//! The sink itself, which sends the files or has workers do that.

use std::path::Path;

use serde::{Deserialize, Serialize};

use super::bucket::BucketUploader;
use super::hub::HubUploader;
use super::replacement::Replacement;
use super::uploader::{File, Uploader};
use crate::error::{Error, Result};
use crate::output::format;
use crate::output::sink::{OutputEntry, Sink};
use crate::output::workers::Receipts;
use crate::storage::remote::{Destination, Writable, prefix_of};
use crate::tensor::checked::{Slices, verify};
use crate::tensor::content::{ContentRef, Progress};
use crate::text::{in_units, shown};

/// Gives shards to workers, if there are any.
type HandOut<'a> = &'a dyn Fn(Vec<Shard>) -> Option<Result<Receipts>>;

pub(crate) struct RemoteSink<'a> {
    uploader: Box<dyn Uploader>,
    /// The key that the entries' paths start from.
    root: String,
    replacement: &'a Replacement,
    hand_out: HandOut<'a>,
    files: Vec<File>,
}

/// A file of weights for a worker to send.
#[derive(Serialize, Deserialize)]
pub(crate) struct Shard {
    pub key: String,
    pub size: u64,
    ticket: String,
}

impl Shard {
    /// Sends it, and gives its receipt.
    #[cfg(feature = "python")]
    pub fn send(
        self,
        to: &Destination,
        content: ContentRef,
        progress: Progress<'_>,
    ) -> Result<String> {
        let mut file = File { key: self.key, content, ticket: self.ticket, receipt: String::new() };
        send(&*uploader_for(to), &mut [&mut file], progress)?;
        Ok(file.receipt)
    }
}

fn uploader_for(destination: &Destination) -> Box<dyn Uploader> {
    match &destination.store {
        Writable::Bucket(bucket) => Box::new(BucketUploader::new(bucket.clone())),
        Writable::Repository(repository) => Box::new(HubUploader(repository.clone())),
    }
}

pub(crate) fn bytes_to_send(destination: &Destination, content: &ContentRef) -> u64 {
    uploader_for(destination).bytes_to_send(content)
}

pub(crate) fn check_size(destination: &Destination, content: &ContentRef) -> Result<()> {
    check_fits(&*uploader_for(destination), content)
}

fn check_fits(uploader: &dyn Uploader, content: &ContentRef) -> Result<()> {
    if content.len() <= uploader.largest_file() {
        return Ok(());
    }
    let [size, limit] = [content.len(), uploader.largest_file()].map(in_units);
    Err(Error::invalid(format!("a file would have {size}, and the limit there is {limit}"))
        .with_hint("write a folder or a GGUF in shards, with --max-shard-size"))
}

/// The key of a path from `root`, which itself has the empty path.
pub(crate) fn key_of(root: &str, path: &Path) -> Result<String> {
    let text = path.to_str().ok_or_else(|| {
        Error::invalid(format!("the name of {} is not UTF-8", shown(path))).with_hint("rename it")
    })?;
    let key = if text.is_empty() { root.to_owned() } else { prefix_of(root) + text };
    Destination::check_key(&key).map_err(|error| error.during(shown(path)))?;
    Ok(key)
}

fn send(uploader: &dyn Uploader, files: &mut [&mut File], progress: Progress<'_>) -> Result<()> {
    uploader.send(files, progress)?;
    let total = files.iter().map(|file| file.content.len()).sum();
    verify(files.iter().map(|it| &it.content), Slices::Verified, &mut |_, _| {
        progress(total, total)
    })?;
    progress(total, total)
}

impl<'a> RemoteSink<'a> {
    pub fn new(
        destination: &Destination,
        root: String,
        replacement: &'a Replacement,
        hand_out: HandOut<'a>,
    ) -> Self {
        Self { uploader: uploader_for(destination), root, replacement, hand_out, files: Vec::new() }
    }
}

impl Sink for RemoteSink<'_> {
    fn check(&self, contents: &[&ContentRef]) -> Result<()> {
        contents.iter().try_for_each(|content| check_fits(&*self.uploader, content))
    }

    fn put(&mut self, entries: &[OutputEntry], progress: Progress<'_>) -> Result<()> {
        for OutputEntry { relative, content, .. } in entries {
            let Some(content) = content.clone() else { continue };
            let key = key_of(&self.root, relative)?;
            self.files.push(File { key, content, ticket: String::new(), receipt: String::new() });
        }
        let total = self.files.iter().map(|file| file.content.len()).sum();
        self.uploader.begin(&mut self.files, self.replacement, &mut || progress(0, total))?;
        let (mut shards, mut own): (Vec<_>, Vec<_>) =
            self.files.iter_mut().partition(|file| format::of_file(&file.key).is_some());
        let describe = |file: &&mut File| Shard {
            key: file.key.clone(),
            size: file.content.len(),
            ticket: file.ticket.clone(),
        };
        match (self.hand_out)(shards.iter().map(describe).collect()) {
            Some(receipts) => collect(receipts?, &mut shards, progress)?,
            None => own.append(&mut shards),
        }
        send(&*self.uploader, &mut own, progress)
    }

    fn commit(&mut self) -> Result<()> {
        self.uploader.publish(&self.files, self.replacement)
    }

    fn abort(&mut self) -> Result<()> {
        self.uploader.abort(self.replacement)
    }
}

/// Waits until every shard has a receipt.
fn collect(mut receipts: Receipts, shards: &mut [&mut File], progress: Progress<'_>) -> Result<()> {
    let total = shards.iter().map(|file| file.content.len()).sum();
    let mut done = 0;
    while shards.iter().any(|file| file.receipt.is_empty()) {
        for (number, receipt) in receipts()? {
            shards[number].receipt = receipt;
            done += shards[number].content.len();
        }
        progress(done, total)?;
    }
    Ok(())
}
