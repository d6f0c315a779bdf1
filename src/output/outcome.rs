//! What a commit, a conversion or an unmount did.

use std::path::Path;

use serde::{Deserialize, Serialize};

use super::target::Target;
use crate::checkpoint::{Checkpoint, LossReport};
use crate::error::{Error, Result};

/// How to get back to the changes in a spool.
pub(crate) const RESUME: &str = "run the same mount command, without --discard, to resume";

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Outcome {
    /// The output's path. `None` for a mount that had no staging, or was dead.
    pub output: Option<String>,
    #[serde(flatten)]
    pub effect: Effect,
    pub tensors: usize,
    pub nbytes: u64,
    /// With imports: how many of the source's tensors remain beside them.
    pub kept_beside_imports: Option<usize>,
    pub warnings: Vec<String>,
    /// What `--quantize` has cost.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub quantized: Option<LossReport>,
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
        let warnings = target
            .is_folder()
            .then(|| checkpoint.companions.warnings(target.is_folder_of(checkpoint)));
        Self::written_to(checkpoint, &target.path, warnings.unwrap_or_default())
    }

    pub fn written_to(checkpoint: &Checkpoint, out: &Path, warnings: Vec<String>) -> Self {
        Self {
            effect: Effect::Written,
            tensors: checkpoint.tensors.len(),
            nbytes: checkpoint.nbytes(),
            warnings,
            quantized: LossReport::of(&checkpoint.newly_quantized()),
            ..Self::nothing_written(out)
        }
    }

    pub fn nothing_written(out: &Path) -> Self {
        Self { output: Some(out.to_string_lossy().into_owned()), ..Self::default() }
    }

    /// Turns [`Effect::Kept`] into an error, for callers that expected a commit.
    pub fn unless_kept(self) -> Result<Self> {
        if self.effect == Effect::Kept {
            return Err(Error::invalid("unmounted without committing")
                .with_hint(format!("the staged changes are kept: {RESUME}")));
        }
        Ok(self)
    }
}
