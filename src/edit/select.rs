//! Keeping some tensors and removing the rest.

use std::collections::HashSet;
use std::sync::Arc;

use super::glob::Limits;
use super::{Edit, Findings, ties};
use crate::checkpoint::{Checkpoint, PickledValues};
use crate::error::Examples;
use crate::format::metadata::Metadata;

/// Keeps the tensors within its limits, and the plain values of a pickle that are.
pub(crate) struct Select(pub Limits);

impl Edit for Select {
    fn apply(&self, checkpoint: &Arc<Checkpoint>, findings: &mut Findings) -> Arc<Checkpoint> {
        let ties: Vec<_> = ties::of(checkpoint).collect();
        let names = checkpoint.names().chain(ties.iter().map(|&(tied, _)| tied));
        let names = names.chain(checkpoint.unserved.keys().map(String::as_str));
        let values = pickled_values(checkpoint);
        let names = names.chain(values.iter().map(|(_, path)| path.as_str()));
        findings.mistakes.extend(self.0.mistakes(&names));
        let kept = checkpoint.placed().filter(|(_, (name, _))| self.0.include(name));
        let mut selected = checkpoint.with_tensors(kept);
        Arc::make_mut(&mut selected.unserved).retain(|name, _| self.0.include(name));
        if selected.tensors.is_empty() && !findings.mistakes.is_empty() {
            return checkpoint.clone();
        }
        // A tie that outlived its tensor would pass to the next one of that name.
        let (mut untied, mut orphans) = (HashSet::new(), Examples::default());
        for (tied, stored) in ties {
            if !self.0.include(stored) || self.0.except.iter().any(|glob| glob.matches(tied)) {
                untied.insert(tied);
                if self.0.include(tied) {
                    orphans.push(tied);
                }
            }
        }
        let left_out = values.iter().filter(|(_, path)| !self.0.include(path));
        let removed: HashSet<_> = left_out.map(|&(key, _)| key).chain(untied).collect();
        if !removed.is_empty() {
            let kept = checkpoint.metadata().filter(|(key, _)| !removed.contains(key));
            let kept: Metadata = kept.map(|(key, value)| (key.into(), value.into())).collect();
            selected.metadata = (!kept.is_empty()).then(|| kept.into());
        }
        if !orphans.is_empty() {
            findings.warnings.push(format!(
                "the metadata ties {orphans} to tensors that are left out, so their values go too"
            ));
        }
        findings.warnings.extend(ties::pipeline_warning(checkpoint, |name| !self.0.include(name)));
        selected.into()
    }
}

/// The metadata keys that stand for a pickle's plain values, each with its path among the tensors.
fn pickled_values(checkpoint: &Checkpoint) -> Vec<(&str, String)> {
    let is_pickled = |key: &str| key != "format" && !checkpoint.keys_set.iter().any(|it| it == key);
    let keys = checkpoint.pickled.iter().flat_map(|PickledValues { prefix, values }| {
        values.iter().map(move |(key, _)| (key, format!("{prefix}{key}")))
    });
    keys.filter(|(key, _)| is_pickled(key)).collect()
}
