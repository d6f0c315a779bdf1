//! The record of a conversion in place that took effect, but was interrupted before reporting so.
//!
//! While it exists, nothing else may change the checkpoint in place: that could be the same job,
//! run again in another form. Only the same conversion and `safetfs recover` remove it.

use std::path::Path;

use super::head::Head;
use super::journal::LeftJournal;
use super::{JOURNAL, NEXT_JOURNAL, OUTPUT};
use crate::edit::words::to_text;
use crate::error::{Error, Result};
use crate::storage::PathState;
use crate::text::shown;

pub(crate) struct ConversionRecord {
    pub head: Head,
    /// Whether the files match its result exactly. False if they match in all but their mtimes.
    pub is_certain: bool,
}

impl ConversionRecord {
    /// The record in `spool`, if `out` still has any of that conversion's result. Takes no lock.
    pub fn find(spool: &Path, out: &Path) -> Result<Option<Self>> {
        for name in [NEXT_JOURNAL, JOURNAL] {
            let head = LeftJournal::read_next(&spool.join(name))?.map(|left| left.head);
            if let Some(head) = head.filter(|head| head.is_conversion)
                && let Some(is_certain) = effect(&head, spool, out)?
            {
                return Ok(Some(Self { head, is_certain }));
            }
        }
        Ok(None)
    }

    /// Names its edits, for a message.
    pub fn edits(&self) -> String {
        let size = self.head.max_shard_size.map(|size| format!(" --max-shard-size={size}"));
        match (to_text(&self.head.edits) + &size.unwrap_or_default()).trim_start() {
            "" => "the edits of an interrupted save".to_owned(),
            text => format!("the edits {text}"),
        }
    }

    pub fn refusal(&self, out: &Path) -> Error {
        let out = shown(out);
        let had = if self.is_certain { "had" } else { "seems to have" };
        Error::invalid(format!(
            "an interrupted run {had} already changed {out}, with {}",
            self.edits()
        ))
        .with_hint(format!(
            "run `safetfs recover {out}` to accept that, then make only the edits that it lacks"
        ))
    }
}

/// Whether `out` has any of the conversion's result: `Some(true)` for an exact match, `Some(false)`
/// for a match in all but mtime, and otherwise `None`.
fn effect(head: &Head, spool: &Path, out: &Path) -> Result<Option<bool>> {
    let results: Vec<_> = head.sources.iter().cloned().map(PathState::File).collect();
    let Some(replacement) = &head.replacement else {
        let now = PathState::at(out)?;
        let is_like = results.iter().any(|it| now.is_like(it)) && !spool.join(OUTPUT).exists();
        return Ok(if results.contains(&now) { Some(true) } else { is_like.then_some(false) });
    };
    let mut effect = None;
    for (number, step) in replacement.steps.iter().enumerate() {
        let now = PathState::at(&out.join(&step.path))?;
        if results.contains(&now) {
            return Ok(Some(true));
        }
        let is_taken = !spool.join(OUTPUT).join(number.to_string()).exists();
        if is_taken && now != step.old && now.is_like(&step.new) && results.contains(&step.new) {
            effect = Some(false);
        }
    }
    Ok(effect)
}
