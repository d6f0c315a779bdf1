//! How a plan differs from its source, for people and for scripts.

use std::collections::{BTreeMap, HashSet};
use std::path::Path;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::interpret::{self, Plan, Problem};
use super::{RESUME, companion_plan};
use crate::checkpoint::Checkpoint;
use crate::error::{Error, Result};
use crate::tensor::Tensor;
use crate::write::revision::Revision;
use crate::write::target::Target;
use crate::write::unloadable;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Changes {
    pub added: Vec<String>,
    pub removed: Vec<String>,
    /// New names by old.
    pub renamed: BTreeMap<String, String>,
    /// Written, reshaped, retyped or replaced; by their new names.
    pub changed: Vec<String>,
    pub metadata: bool,
    /// The companions that were written, added or removed, by their paths in the folder.
    pub companions: Vec<String>,
}

impl Changes {
    /// What edits have made of a checkpoint since it was opened.
    pub fn of(checkpoint: &Checkpoint) -> Self {
        let (source, mut changes) = (checkpoint.opened(), Self::default());
        let mut is_kept = vec![false; source.tensors.len()];
        for (place, (name, tensor)) in checkpoint.tensors().enumerate() {
            let place = checkpoint.place_when_opened(place).inspect(|&old| is_kept[old] = true);
            let old = place.and_then(|place| source.tensors.get_index(place));
            changes.note(old.map(|(name, old)| (name.as_str(), old)), name, tensor);
        }
        let removed = source.tensors.keys().zip(is_kept).filter(|(_, is_kept)| !is_kept);
        changes.removed = removed.map(|(name, _)| name.clone()).collect();
        changes.metadata = !checkpoint.metadata().eq(source.metadata());
        changes.companions =
            companion_plan::differences(&source.companions, &checkpoint.companions);
        changes
    }

    fn note(&mut self, old: Option<(&str, &Tensor)>, name: &str, new: &Tensor) {
        let Some((old_name, old)) = old else { return self.added.push(name.to_owned()) };
        if old_name != name {
            self.renamed.insert(old_name.to_owned(), name.to_owned());
        }
        if old.spec != new.spec || !Arc::ptr_eq(&old.content, &new.content) {
            self.changed.push(name.to_owned());
        }
    }

    pub(super) fn between(source: &Checkpoint, plan: &Plan) -> Self {
        let mut changes = Self::default();
        let mut kept = HashSet::new();
        for (name, old_name, planned) in plan.lineage(source) {
            kept.extend(old_name);
            changes.note(old_name.map(|old| (old, &source.tensors[old])), name, &planned.tensor);
        }
        // A tensor whose file has a problem is missing from the plan, but has not been removed.
        let is_removed = |name: &&String| {
            !kept.contains(name.as_str()) && !plan.troubled.contains(name.as_str())
        };
        changes.removed = source.tensors.keys().filter(is_removed).cloned().collect();
        changes.metadata = !plan.metadata.iter().eq(source.metadata());
        if let Some(new) = &plan.companions {
            changes.companions = companion_plan::differences(&source.companions, new);
        }
        changes
    }
}

impl Plan {
    /// Each tensor with the source tensor that it continues, which no other one does: the one
    /// that its file began as, or else the one whose name it has taken.
    pub fn lineage<'a>(
        &'a self,
        source: &'a Checkpoint,
    ) -> impl Iterator<Item = (&'a str, Option<&'a str>, &'a interpret::Planned)> {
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
        let placed = self.lineage(source).map(|(name, old_name, planned)| {
            let place = old_name.and_then(|old_name| source.tensors.get_index_of(old_name));
            (place, (name.to_owned(), planned.tensor.clone()))
        });
        let mut placed: Vec<_> = placed.collect();
        placed.sort_by_key(|(place, _)| place.unwrap_or(usize::MAX));
        // `{}` stands both for no metadata and for empty metadata, so the source decides.
        let has_metadata =
            !self.metadata.is_empty() || source.metadata.as_deref() == Some(&self.metadata);
        let metadata = has_metadata.then(|| self.metadata.clone().into());
        let companions = self.companions.as_ref().unwrap_or(&source.companions).clone();
        Checkpoint { metadata, companions, ..source.with_tensors(placed) }
    }

    /// What to report once that has been written to `target`.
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
    /// Whether OUT has all of it already.
    pub committed: bool,
    pub ignored: Vec<String>,
    pub problems: Vec<Problem>,
}

impl Pending {
    pub fn check(&self) -> Result<()> {
        interpret::refuse(&self.problems)
    }
}

/// What a commit or an unmount did.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Outcome {
    /// `None` for a mount that had no staging, or was dead.
    pub output: Option<String>,
    #[serde(flatten)]
    pub effect: Effect,
    pub tensors: usize,
    pub nbytes: u64,
    /// With imports: how many of the source's tensors remain beside them.
    pub kept_beside_imports: Option<usize>,
    pub warnings: Vec<String>,
}

/// What became of the staged changes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(from = "EffectKeys", into = "EffectKeys")]
pub(crate) enum Effect {
    /// There was nothing new to write.
    #[default]
    Nothing,
    Written,
    Discarded,
    /// They stay in the spool, uncommitted.
    Kept,
}

/// An [`Effect`] in JSON. Scripts rely on these keys.
#[derive(Serialize, Deserialize)]
struct EffectKeys {
    written: bool,
    discarded: bool,
    kept: bool,
}

impl From<Effect> for EffectKeys {
    fn from(effect: Effect) -> Self {
        Self {
            written: effect == Effect::Written,
            discarded: effect == Effect::Discarded,
            kept: effect == Effect::Kept,
        }
    }
}

impl From<EffectKeys> for Effect {
    fn from(keys: EffectKeys) -> Self {
        match keys {
            EffectKeys { written: true, .. } => Self::Written,
            EffectKeys { kept: true, .. } => Self::Kept,
            EffectKeys { discarded: true, .. } => Self::Discarded,
            _ => Self::Nothing,
        }
    }
}

impl Outcome {
    pub fn written(checkpoint: &Checkpoint, target: &Target) -> Self {
        let mut warnings = unloadable::warnings(&Revision::of(checkpoint), target.max_shard_size);
        if target.is_folder() && !target.is_folder_of(checkpoint) {
            warnings.extend(checkpoint.companions.omissions());
        }
        Self {
            effect: Effect::Written,
            tensors: checkpoint.tensors.len(),
            nbytes: checkpoint.nbytes(),
            warnings,
            ..Self::nothing_written(&target.path)
        }
    }

    pub fn nothing_written(out: &Path) -> Self {
        Self { output: Some(out.to_string_lossy().into_owned()), ..Self::default() }
    }

    /// For whoever expected a commit, changes that were only kept are a failure.
    pub fn unless_kept(self) -> Result<Self> {
        if self.effect == Effect::Kept {
            return Err(Error::invalid("unmounted without committing")
                .with_hint(format!("the staged changes are kept: {RESUME}")));
        }
        Ok(self)
    }
}
