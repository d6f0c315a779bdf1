//! Writing a set of shards beside OUT, for a format that has no folder.
//!
//! A reader opens the first shard, and finds the others by its name. So an old first shard goes before
//! any other is replaced, and the new one comes last.

use std::path::PathBuf;

use crate::checkpoint::Checkpoint;
use crate::error::{Context, Error, Result};
use crate::output::disk::modes::ModeLimit;
use crate::output::disk::room;
use crate::output::refusals;
use crate::output::sink::{LocalSink, OutputEntry, Sink};
use crate::output::spool::{Spool, unsaved};
use crate::output::target::Target;
use crate::storage::{folder_of, name_of};
use crate::tensor::content::{ContentRef, Progress};
use crate::text::shown;

pub(super) struct Split(pub Vec<(Target, ContentRef)>);

impl Split {
    /// `None` if OUT is a folder, or all fits in one file.
    pub fn of(checkpoint: &Checkpoint, target: &Target) -> Result<Option<Self>> {
        let shards = target.packaging.split(checkpoint, &name_of(&target.path))?;
        let named = shards.into_iter().map(|(name, content)| {
            let mut own = target.clone();
            own.path.set_file_name(name);
            (own, content)
        });
        Ok(Some(Self(named.collect())).filter(|it| !it.0.is_empty()))
    }

    /// Fails unless every shard may be written.
    pub fn check(&self, checkpoint: &Checkpoint, out: &Target) -> Result<()> {
        if out.path.symlink_metadata().is_ok() {
            return Err(refusals::stays_beside_shards(&out.path));
        }
        for (shard, _) in &self.0 {
            if shard.is_in_place(checkpoint.opened())? {
                return Err(Error::invalid(format!("{} is the source", shown(&shard.path)))
                    .with_hint("give another name as the output"));
            }
            shard.check_spares_operands(checkpoint)?;
            shard.check(None)?;
            unsaved::check_no_dependents(&shard.path, checkpoint.opened(), None)?;
        }
        Ok(())
    }

    pub fn write(
        &self,
        checkpoint: &Checkpoint,
        out: &Target,
        spool: &Spool,
        progress: Progress<'_>,
    ) -> Result<()> {
        self.check(checkpoint, out)?;
        let contents: Vec<_> = self.0.iter().map(|(_, content)| content).collect();
        room::check(&contents, &out.path)?;
        let _permit = out.allow.permit(checkpoint);
        let folder = spool.output();
        out.disk.create_folder(&folder, 0o700).context("create", &folder)?;
        let limit = checkpoint.files_used().map(ModeLimit::of_blob).collect();
        let (mut done, total) = (0, contents.iter().map(|it| it.len()).sum());
        let mut sinks = Vec::new();
        for (shard, content) in &self.0 {
            let sink = sinks.push_mut(LocalSink::new(
                shard.clone(),
                folder.join(&*name_of(&shard.path)),
                None,
            ));
            let entry =
                OutputEntry { relative: PathBuf::new(), content: Some(content.clone()), limit };
            sink.put(&[entry], &mut |own, _| progress(done + own, total))?;
            done += content.len();
        }
        self.check(checkpoint, out)?;
        let first = &self.0[0].0.path;
        if first.symlink_metadata().is_ok() {
            out.disk.remove(first).context("replace", first)?;
            out.disk.sync_folder(folder_of(first))?;
        }
        sinks.iter_mut().rev().try_for_each(Sink::commit)
    }
}
