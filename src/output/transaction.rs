//! Replacing OUT by way of its spool, for a conversion or for a staging.
//!
//! All that is new is made durable in the spool first. Then the next journal says what OUT is about
//! to become. Only then does OUT change: by one rename, or by steps that a later run can finish.

use std::fs::File;

use super::disk::fingerprints::Fingerprints;
use super::files::Output;
use super::format::safetensors::revision::Revision;
use super::in_place::replacement::Replacement;
use super::in_place::{self, FolderEdit};
use super::sink::{LocalSink, Sink};
use super::spool::head::{Head, lasting_versions};
use super::spool::journal::Journal;
use super::spool::record::Record;
use super::spool::recovery::{promote, site};
use super::spool::{Spool, unsaved};
use super::target::Target;
use crate::checkpoint::Checkpoint;
use crate::container;
use crate::error::{Context, Result};
use crate::storage::local;
use crate::tensor::content::Progress;
use crate::text::shown;

/// What a transaction replaces.
pub(crate) struct Destination<'a> {
    pub target: &'a Target,
    /// The target's spool, already locked.
    pub spool: &'a Spool,
    /// Whether the target is the checkpoint's own source.
    pub is_in_place: bool,
    /// The stamp of an existing OUT that is ours to replace.
    pub ours: Option<Fingerprints>,
}

pub(crate) struct Transaction<'a> {
    target: &'a Target,
    spool: &'a Spool,
    source: &'a Checkpoint,
    method: Method,
    /// In place, the checkpoint that OUT will be.
    pub result: Option<Checkpoint>,
    has_begun: bool,
}

enum Method {
    /// A whole new OUT takes the place of the old.
    Rename(LocalSink),
    /// Only the changed files are replaced, in the source's own folder.
    Steps(Replacement),
}

impl<'a> Transaction<'a> {
    /// Writes all that is new, and leaves OUT as it is.
    pub fn prepare(
        revision: &Revision<'a>,
        Destination { target, spool, is_in_place, ours }: Destination<'a>,
        progress: Progress<'_>,
    ) -> Result<Self> {
        let source = revision.source;
        let _permit = target.allow.permit(revision.checkpoint);
        let prepared =
            |method, result| Self { target, spool, source, method, result, has_begun: false };
        if is_in_place && target.is_folder() {
            let edit = FolderEdit::of(revision, target)?;
            let (steps, result) = edit.write(&site(spool, target), progress)?;
            return Ok(prepared(Method::Steps(steps), Some(result)));
        }
        let new = spool.output();
        let mut sink = LocalSink::new(target.clone(), new.clone(), ours);
        Output::of(revision.checkpoint, &target.packaging)?.put_in(&mut sink, progress)?;
        sink.sync_folders()?;
        if !is_in_place {
            return Ok(prepared(Method::Rename(sink), None));
        }
        let file = local::adopt(File::open(&new).context("open", &new)?, &target.path)?;
        let result = container::open_file(&file, &shown(&target.path))?;
        let result = Checkpoint { companions: source.companions.clone(), ..result };
        Ok(prepared(Method::Rename(sink), Some(result)))
    }

    /// Whether OUT is already as it should be.
    pub fn is_empty(&self) -> bool {
        matches!(&self.method, Method::Steps(replacement) if replacement.steps.is_empty())
    }

    /// `head` as it will be once this is committed.
    pub fn next_head(&self, mut head: Head) -> Result<Head> {
        (head.committed, head.replacement) = match &self.method {
            Method::Rename(sink) => (Some(Fingerprints::of(sink.new_path())?), None),
            // The new source tells what was committed, and a stamp would walk the whole folder.
            Method::Steps(replacement) => {
                (Some(Fingerprints::default()), Some(replacement.clone()))
            }
        };
        if let Some(result) = &self.result {
            head.sources = lasting_versions(result)?;
        }
        Ok(head)
    }

    /// Durably writes `journal.next`, which takes effect the moment that OUT changes.
    pub fn record(&self, head: Head, records: &[Record]) -> Result<Journal> {
        let disk = &self.target.disk;
        let journal = Journal::create(disk, self.spool.next_journal(), head, records)?;
        disk.sync_folder(&self.spool.path)?;
        Ok(journal)
    }

    /// Replaces OUT. After a failure OUT is unchanged, unless the commit [has
    /// begun](Self::has_begun).
    pub fn commit(&mut self) -> Result<()> {
        unsaved::check_no_dependents(&self.target.path, self.source, Some(&self.spool.path))?;
        match &mut self.method {
            Method::Rename(sink) => sink.rename(),
            Method::Steps(replacement) => {
                let site = site(self.spool, self.target);
                in_place::check_files(self.source)?;
                replacement.add_hidden(&site)?;
                let finished = replacement.finish(&site);
                self.has_begun = finished.is_ok() || replacement.has_begun(&site)?;
                finished
            }
        }
    }

    /// Whether a commit that failed had taken a step, so that it can only be finished.
    pub fn has_begun(&self) -> bool {
        self.has_begun
    }

    /// Makes a commit durable, and removes the old files. A staging does this in `settle` instead.
    pub fn complete(self) -> Result<()> {
        match self.method {
            Method::Rename(mut sink) => sink.commit(),
            Method::Steps(_) => promote(self.spool, self.target),
        }
    }
}
