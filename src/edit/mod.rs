//! Edits. Each maps a checkpoint, companions included, to another, and reads no weights.

#[cfg(feature = "python")]
mod assign;
mod blend;
mod cast;
mod config;
mod dequantize;
mod glob;
mod lora;
mod metadata;
mod partner;
mod rename;
mod select;
mod ties;

use std::sync::Arc;

#[cfg(feature = "python")]
pub(crate) use self::assign::Assign;
pub(crate) use self::blend::{Blend, Other};
pub(crate) use self::cast::{Cast, CastEveryFloat};
pub(crate) use self::dequantize::Dequantize;
pub(crate) use self::glob::{Glob, Limits};
pub(crate) use self::lora::Lora;
pub(crate) use self::metadata::SetMetadata;
pub(crate) use self::partner::Partner;
pub(crate) use self::rename::Rename;
pub(crate) use self::select::Select;
use crate::checkpoint::Checkpoint;
use crate::error::{Error, Examples, Result};
use crate::tensor::chain::MAX_STEPS;

pub(crate) trait Edit: Send + Sync {
    /// After a mistake it still does what it can, so that the next edit's are found too.
    fn apply(&self, checkpoint: &Arc<Checkpoint>, findings: &mut Findings) -> Arc<Checkpoint>;
}

/// What edits have to say about a checkpoint.
#[derive(Default)]
pub(crate) struct Findings {
    /// With any of these, the result must not be used.
    pub mistakes: Vec<Error>,
    pub warnings: Vec<String>,
}

impl Findings {
    /// Passes on the warnings, and fails with all the mistakes.
    pub fn conclude(self, warn: &dyn Fn(&str)) -> Result<()> {
        self.warnings.iter().for_each(|warning| warn(warning));
        Error::all(self.mistakes)
    }
}

/// Edits in their order.
#[derive(Default)]
pub(crate) struct Edits {
    pub all: Vec<Box<dyn Edit>>,
    /// The options that gave them, by which a spool knows them again.
    pub words: Vec<String>,
    /// All that they will open.
    pub partners: Vec<Arc<Partner>>,
}

impl Edit for Edits {
    fn apply(&self, checkpoint: &Arc<Checkpoint>, findings: &mut Findings) -> Arc<Checkpoint> {
        self.all
            .iter()
            .fold(checkpoint.clone(), |so_far, edit| within_limit(&**edit, &so_far, findings))
    }
}

/// Applies an edit, unless that would make a tensor by too many steps.
fn within_limit(
    edit: &dyn Edit,
    checkpoint: &Arc<Checkpoint>,
    findings: &mut Findings,
) -> Arc<Checkpoint> {
    let edited = edit.apply(checkpoint, findings);
    let too_deep = edited.tensors().filter(|(_, tensor)| tensor.steps() > MAX_STEPS);
    let names: Examples = too_deep.map(|(name, _)| name).collect();
    if names.is_empty() {
        return edited;
    }
    let message =
        format!("tensors would be made by more than {MAX_STEPS} edits and slices: {names}");
    findings.mistakes.push(Error::invalid(message).with_hint(
        "save the result part of the way and go on from that file, or make many blends into one",
    ));
    checkpoint.clone()
}

impl Checkpoint {
    pub(crate) fn edited(
        self: &Arc<Self>,
        edit: &dyn Edit,
        warn: &dyn Fn(&str),
    ) -> Result<Arc<Self>> {
        let mut findings = Findings::default();
        let edited = within_limit(edit, self, &mut findings);
        findings.conclude(warn).map(|()| edited)
    }
}
