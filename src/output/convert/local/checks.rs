//! The checks that can refuse a conversion.

use std::path::Path;

use super::LocalConversion;
use crate::checkpoint::Checkpoint;
use crate::error::{Error, Kind, Result};
use crate::format::shard_name::ShardName;
use crate::output::convert::editing::unwritable;
use crate::output::disk::fingerprints::Fingerprints;
use crate::output::in_place;
use crate::output::spool::conversion_record::ConversionRecord;
use crate::output::spool::head::lasting_versions;
use crate::output::spool::unsaved;
use crate::storage;
use crate::text::shown;

impl LocalConversion {
    /// Adds to `mistakes` every reason why `checkpoint` cannot be written to OUT.
    pub(super) fn check(&self, checkpoint: &Checkpoint, mistakes: &mut Vec<Error>) {
        let source = checkpoint.opened();
        mistakes.extend(unwritable(checkpoint, &self.target.packaging));
        mistakes.extend(self.target.check_spares_operands(checkpoint).err());
        if !self.target.is_folder_of(source) {
            mistakes.extend(self.check_output(source).err());
        }
        let out = &self.target.path;
        mistakes.extend(unsaved::check_nothing_staged(out, source).err());
        if self.target.is_in_place(source).unwrap_or(false) {
            let is_same_job = |record: &ConversionRecord| self.is_same_job(record);
            mistakes.extend(unsaved::check_not_converted(out, source, &is_same_job).err());
        }
    }

    /// Rewrites the hint of an `ESTALE` error. A file that changed during a conversion is someone
    /// else's work, so the user should reopen it and not move it away.
    pub(super) fn if_overtaken(&self, error: Error) -> Error {
        if error.kind != Kind::Os(libc::ESTALE) {
            return error;
        }
        error.with_hint(format!(
            "nothing was written: open {} again, and see whether it still needs your edits",
            shown(&self.target.path)
        ))
    }

    /// Checks that OUT may be replaced. If OUT is the source, returns the stamp that it must still
    /// match when it is replaced.
    pub(super) fn check_output(&self, source: &Checkpoint) -> Result<Option<Fingerprints>> {
        let mut ours = None;
        if self.target.is_in_place(source)? {
            check_not_replaced(source)?;
            ours = lasting_versions(source)?.pop().map(Fingerprints::of_file);
        } else {
            self.check_not_a_sibling(source)?;
        }
        self.target.check(ours.as_ref())?;
        self.target.check_writable()?;
        Ok(ours)
    }

    /// Refuses an OUT that is another shard of the source, as happens when
    /// `convert model/*.safetensors` is run with no OUT.
    fn check_not_a_sibling(&self, source: &Checkpoint) -> Result<()> {
        let out = &self.target.path;
        let name = storage::name_of(&self.target.path);
        let Some(shard) = ShardName::parse(&name).filter(|_| out.exists()) else { return Ok(()) };
        let is_sibling = |file: &Path| {
            let number = ShardName::parse(&storage::name_of(file)).map(|other| other.number);
            number.is_some_and(|number| file == out.with_file_name(shard.sibling(number)))
        };
        let mut files = source.origin.files().iter().filter_map(|f| f.location().local_path());
        if !files.any(is_sibling) {
            return Ok(());
        }
        Err(Error::invalid(format!("the output {} is a shard of the source's model", shown(out)))
            .with_hint("the last path is the output: add one, and give the folder as the source"))
    }
}

pub(super) fn check_not_replaced(source: &Checkpoint) -> Result<()> {
    let Some(path) = in_place::first_replaced(source)? else { return Ok(()) };
    Err(Error::replaced(shown(path)))
}
