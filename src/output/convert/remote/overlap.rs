//! A remote output that is, holds or lies within what it is made from.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use crate::checkpoint::Checkpoint;
use crate::error::{Error, Result};
use crate::output::convert::editing::folder_of;
use crate::output::refusals;
use crate::output::sink::remote::Replacement;
use crate::storage::remote::Destination;
use crate::storage::{BlobRef, Location};
use crate::tensor::content::ContentRef;
use crate::text::shown;

pub(super) struct Overlap<'a> {
    destination: &'a Destination,
    out: PathBuf,
    replacement: &'a Replacement,
    /// The keys that are written or removed.
    touched: HashSet<&'a str>,
}

impl<'a> Overlap<'a> {
    pub fn new(
        destination: &'a Destination,
        files: &'a [(String, ContentRef)],
        replacement: &'a Replacement,
    ) -> Self {
        let touched = files.iter().map(|(key, _)| key).chain(&replacement.removed);
        let out = destination.address_of(&destination.key).into();
        Self { destination, out, replacement, touched: touched.map(String::as_str).collect() }
    }

    fn touches(&self, file: &BlobRef) -> bool {
        self.destination.key_of(file.home()).is_some_and(|key| self.touched.contains(key))
    }

    /// Fails if the output would destroy what it is made of, unless it replaces its own source in one
    /// step. Returns whether it does that.
    pub fn check(&self, checkpoint: &Checkpoint, is_folder: bool) -> Result<bool> {
        let out = shown(&self.out);
        let source = checkpoint.opened();
        let is_own = |file: &BlobRef| source.own_files().any(|own| own.home() == file.home());
        let mut operands = checkpoint.history.operand_files.iter();
        if let Some(file) = operands.find(|it| self.touches(it) && !is_own(it)) {
            return Err(refusals::holds_operand(&self.out, file.home()));
        }
        let folder = folder_of(source).filter(|(_, home)| is_folder && *home == self.out);
        let is_beside = |file: &BlobRef| is_folder && file.home().parent() == Some(&self.out);
        if folder.is_none() && !source.own_files().any(|file| self.touches(file) || is_beside(file))
        {
            return Ok(false);
        }
        if !self.destination.is_atomic() && (is_folder || self.touched.len() > 1) {
            return Err(Error::invalid(format!(
                "the output {out} holds the source, and a bucket cannot replace several objects in one step"
            ))
            .with_hint("give a new folder: in S3, the server copies what has not changed"));
        }
        if is_folder && (folder.is_none() || source.origin.lacks_shards()) {
            return Err(Error::invalid(format!(
                "the source is only a part of what the output {out} holds"
            ))
            .with_hint("give the same file or folder as both, or a new output"));
        }
        if !is_folder && source.origin.is_sharded() && self.touched.len() == 1 {
            return Err(refusals::is_source_shard(&self.out));
        }
        self.check_current(source, folder.map(|(folder, _)| folder)).map(|()| true)
    }

    /// Fails unless the source's weights, and all that is replaced or removed, are as it saw them.
    fn check_current(&self, source: &Checkpoint, folder: Option<&Location>) -> Result<()> {
        let own = source.own_files().filter_map(|file| {
            Some((self.destination.key_of(file.home())?, file.version().sample.clone()))
        });
        let touched = self.touched.iter().filter_map(|&key| {
            let path = Path::new(key).strip_prefix(&self.destination.key).ok()?;
            Some((key, folder?.join(path).status().ok().and_then(|it| it.version.sample)))
        });
        for (key, then) in own.chain(touched) {
            if self.replacement.seen.get(key).map(|now| &now.tag) != then.as_ref() {
                return Err(Error::replaced(shown(Path::new(&self.destination.address_of(key)))));
            }
        }
        Ok(())
    }
}
