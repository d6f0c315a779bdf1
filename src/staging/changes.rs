//! What a commit of the staged files would change.

use std::collections::HashSet;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::interpret::{self, Interpretation, Problem};
use crate::checkpoint::{Checkpoint, Derived};
use crate::error::Result;
use crate::output::changes::{Changes, companion_changes};
use crate::output::outcome::Outcome;
use crate::output::target::Target;

impl Changes {
    pub(super) fn between(source: &Checkpoint, plan: &Interpretation) -> Self {
        let mut changes = Self::default();
        let mut kept = HashSet::new();
        for (name, old_name, planned) in plan.lineage(source) {
            kept.extend(old_name);
            changes.note(old_name.map(|old| (old, &source.tensors[old])), name, &planned.tensor);
        }
        // A tensor whose file has a problem is missing from `plan`, but has not been removed.
        let is_removed = |name: &&String| {
            !kept.contains(name.as_str()) && !plan.troubled.contains(name.as_str())
        };
        changes.removed = source.tensors.keys().filter(is_removed).cloned().collect();
        changes.metadata = !plan.metadata.iter().eq(source.metadata());
        if let Some(new) = &plan.companions {
            changes.companions = companion_changes(&source.companions, new);
        }
        changes
    }
}

impl Interpretation {
    /// Pairs each tensor with its predecessor in the source: the tensor that its file began as, or
    /// else the one whose name it has taken. No source tensor is paired twice.
    pub fn lineage<'a>(
        &'a self,
        source: &'a Checkpoint,
    ) -> impl Iterator<Item = (&'a str, Option<&'a str>, &'a interpret::InterpretedTensor)> {
        let claimed: HashSet<_> =
            self.tensors.values().filter_map(|each| each.was.as_deref()).collect();
        let mut taken = HashSet::new();
        self.tensors.iter().map(move |(name, planned)| {
            let own = Some(name.as_str()).filter(|name| !claimed.contains(name));
            let old_name = planned.was.as_deref().or(own);
            let old_name =
                old_name.filter(|&old| source.tensors.contains_key(old) && taken.insert(old));
            (name.as_str(), old_name, planned)
        })
    }

    /// The checkpoint that a commit would write.
    pub fn checkpoint(&self, source: &Arc<Checkpoint>) -> Checkpoint {
        let derived = self.lineage(source).map(|(name, old_name, planned)| Derived {
            name: name.to_owned(),
            tensor: planned.tensor.clone(),
            input: old_name.and_then(|old_name| source.tensors.get_index_of(old_name)),
        });
        let mut derived: Vec<_> = derived.collect();
        derived.sort_by_key(|each| each.input.unwrap_or(usize::MAX));
        // `{}` stands both for no metadata and for empty metadata, so the source decides.
        let has_metadata =
            !self.metadata.is_empty() || source.metadata.as_deref() == Some(&self.metadata);
        let metadata = has_metadata.then(|| self.metadata.clone().into());
        let companions = self.companions.as_ref().unwrap_or(&source.companions).clone();
        let mut staged = Checkpoint { metadata, companions, ..source.derive(derived) };
        staged.history.overflows.add(&self.overflows);
        staged
    }

    /// The outcome to report once the checkpoint has been written to `target`.
    pub fn outcome(&self, source: &Arc<Checkpoint>, target: &Target) -> Outcome {
        let planned = || self.tensors.values();
        let has_imports = planned().any(|planned| planned.is_import);
        let kept = planned().filter(|each| !each.is_import && each.was.is_some()).count();
        let mut outcome = Outcome::written(&self.checkpoint(source), target);
        outcome.kept_beside_imports = (has_imports && !source.tensors.is_empty()).then_some(kept);
        outcome.warnings.splice(..0, self.warnings.iter().cloned());
        outcome
    }
}

/// What a commit would do now.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Pending {
    #[serde(flatten)]
    pub changes: Changes,
    /// Whether OUT already has all the staged changes.
    pub committed: bool,
    pub ignored: Vec<String>,
    pub problems: Vec<Problem>,
}

impl Pending {
    pub fn check(&self) -> Result<()> {
        interpret::refuse(&self.problems)
    }
}
