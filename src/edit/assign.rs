//! Adding and replacing tensors.

use std::sync::Arc;

use indexmap::IndexMap;

use super::{Edit, Findings};
use crate::checkpoint::Checkpoint;
use crate::format::layout;
use crate::tensor::Tensor;

/// One that replaces a tensor takes its place, and so its shard.
pub(crate) struct Assign(pub IndexMap<String, Tensor>);

impl Edit for Assign {
    fn apply(&self, checkpoint: &Arc<Checkpoint>, findings: &mut Findings) -> Arc<Checkpoint> {
        let checked = self.0.iter().map(|(name, new)| layout::check_storable(name, &new.spec));
        findings.mistakes.extend(checked.filter_map(Result::err));
        let old = checkpoint.placed().map(|(place, (name, tensor))| {
            let tensor = self.0.get(&name).cloned().unwrap_or(tensor);
            (place, (name, tensor))
        });
        let new = self.0.iter().filter(|(name, _)| !checkpoint.tensors.contains_key(*name));
        let new = new.map(|(name, tensor)| (None, (name.clone(), tensor.clone())));
        let mut assigned = checkpoint.with_tensors(old.chain(new));
        Arc::make_mut(&mut assigned.unserved).retain(|name, _| !self.0.contains_key(name));
        assigned.into()
    }
}
