//! Setting and removing metadata keys.

use std::sync::Arc;

use indexmap::IndexSet;

use super::builder::Builder;
use super::findings::Findings;
use super::glob::Glob;
use crate::checkpoint::Checkpoint;
use crate::error::Result;

pub(super) fn apply(
    base: &Arc<Checkpoint>,
    values: &[(String, Option<String>)],
    findings: &mut Findings,
) -> Result<Arc<Checkpoint>> {
    let mut metadata = base.metadata.as_deref().cloned().unwrap_or_default();
    for (key, value) in values {
        match value {
            Some(value) => drop(metadata.insert(key, value)),
            None if metadata.get(key).is_some() => metadata = metadata.filtered(|it| it != key),
            None => {
                let glob = Glob::new(key)?;
                let keys: Vec<_> = metadata.iter().map(|(key, _)| key).collect();
                findings.mistakes.extend(glob.check("metadata key", keys.into_iter()).err());
                metadata = metadata.filtered(|it| !glob.matches(it));
            }
        }
    }
    let mut edited = Builder::new(base).finish(findings);
    edited.metadata = (!metadata.is_empty()).then(|| metadata.into());
    let keys = base.history.keys_set.iter().chain(values.iter().map(|(key, _)| key));
    edited.history.keys_set =
        Arc::new(keys.collect::<IndexSet<_>>().into_iter().cloned().collect());
    Ok(edited.into())
}

/// Removes the keys that `is_removed` picks, if there are any.
pub(super) fn remove_keys(checkpoint: &mut Checkpoint, is_removed: impl Fn(&str) -> bool) {
    if checkpoint.metadata().any(|(key, _)| is_removed(key)) {
        let kept = checkpoint.metadata.as_ref().map(|all| all.filtered(|key| !is_removed(key)));
        checkpoint.metadata = kept.filter(|kept| !kept.is_empty()).map(Arc::new);
    }
}
