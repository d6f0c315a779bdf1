//! Setting and removing a metadata key.

use std::sync::Arc;

use indexmap::IndexSet;

use super::{Edit, Findings};
use crate::checkpoint::Checkpoint;
use crate::error::{Error, nearest, quoted};
use crate::format::metadata::Metadata;

/// Keys with their new values. `None` removes one.
pub(crate) struct SetMetadata(pub Vec<(String, Option<String>)>);

impl Edit for SetMetadata {
    fn apply(&self, checkpoint: &Arc<Checkpoint>, findings: &mut Findings) -> Arc<Checkpoint> {
        let mut metadata = checkpoint.metadata.as_deref().cloned().unwrap_or_default();
        for (key, value) in &self.0 {
            match value {
                Some(value) => drop(metadata.insert(key, value)),
                None if metadata.get(key).is_some() => metadata = without(&metadata, key),
                None => findings.mistakes.push(
                    Error::not_found(format!("the metadata has no key {}", quoted(key)))
                        .with_nearest(&nearest(key, metadata.iter().map(|(key, _)| key))),
                ),
            }
        }
        let metadata = (!metadata.is_empty()).then(|| metadata.into());
        let keys = checkpoint.keys_set.iter().chain(self.0.iter().map(|(key, _)| key));
        let keys_set = Arc::new(keys.collect::<IndexSet<_>>().into_iter().cloned().collect());
        Checkpoint { metadata, keys_set, ..checkpoint.with_tensors(checkpoint.placed()) }.into()
    }
}

fn without(metadata: &Metadata, removed: &str) -> Metadata {
    let kept = metadata.iter().filter(|&(key, _)| key != removed);
    kept.map(|(key, value)| (key.to_owned(), value.to_owned())).collect()
}
