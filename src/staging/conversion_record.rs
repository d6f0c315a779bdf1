//! The proof that a conversion in place has taken effect, though its user was never told so.
//!
//! While it stands, nothing else may change the checkpoint in place: that could be the same job, run
//! again in another form. Only the same conversion and `safetfs recover` remove it.

use std::path::Path;

use super::journal::{Head, LeftJournal};
use super::spool::{JOURNAL, NEXT_JOURNAL};
use crate::error::{Error, Result, printable, shown};
use crate::storage::Found;

pub(super) struct ConversionRecord(pub Head);

impl ConversionRecord {
    /// The record in `spool`, if `out` still has any of that conversion's result. Takes no lock.
    pub fn find(spool: &Path, out: &Path) -> Result<Option<Self>> {
        for name in [NEXT_JOURNAL, JOURNAL] {
            let head = LeftJournal::read_next(&spool.join(name))?.map(|left| left.head);
            if let Some(head) = head.filter(|head| head.is_conversion)
                && has_taken_effect(&head, out)?
            {
                return Ok(Some(Self(head)));
            }
        }
        Ok(None)
    }

    /// Names its edits, for a message.
    pub fn edits(&self) -> String {
        match &self.0.edits[..] {
            [] => "the edits of an interrupted save".to_owned(),
            words => format!("the edits {}", printable(&shell_words::join(words))),
        }
    }

    pub fn refusal(&self, out: &Path) -> Error {
        let out = shown(out);
        Error::invalid(format!(
            "an interrupted run had already changed {out}, with {}",
            self.edits()
        ))
        .with_hint(format!(
            "run `safetfs recover {out}` to accept that, then make only the edits that it lacks"
        ))
    }
}

fn has_taken_effect(head: &Head, out: &Path) -> Result<bool> {
    let Some(replacement) = &head.replacement else {
        return head.committed.as_ref().map_or(Ok(false), |stamp| stamp.matches(out));
    };
    for step in &replacement.steps {
        if let Found::File(now) = Found::at(&out.join(&step.path))?
            && head.sources.contains(&now)
        {
            return Ok(true);
        }
    }
    Ok(false)
}
