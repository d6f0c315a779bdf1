//! Keeping some tensors and removing the rest.

use std::sync::Arc;

use super::glob::Limits;
use super::{Edit, Findings, ties};
use crate::checkpoint::Checkpoint;
use crate::error::Examples;

/// Keeps the tensors within its limits.
pub(crate) struct Select(pub Limits);

impl Edit for Select {
    fn apply(&self, checkpoint: &Arc<Checkpoint>, findings: &mut Findings) -> Arc<Checkpoint> {
        findings.mistakes.extend(self.0.mistakes(&checkpoint.names()));
        let kept = checkpoint.placed().filter(|(_, (name, _))| self.0.include(name));
        let selected = checkpoint.with_tensors(kept);
        if selected.tensors.is_empty() && !findings.mistakes.is_empty() {
            return checkpoint.clone();
        }
        let orphans = ties::of(checkpoint)
            .filter(|(tied, stored)| self.0.include(tied) && !self.0.include(stored));
        let orphans: Examples = orphans.map(|(tied, _)| tied).collect();
        if !orphans.is_empty() {
            findings.warnings.push(format!(
                "the metadata ties {orphans} to tensors that are left out, so their values go too"
            ));
        }
        selected.into()
    }
}
