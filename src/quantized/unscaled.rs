//! FP8 tensors that were cast with no scale, whose codes are therefore their values.

use std::collections::HashSet;

use super::part::method_of;
use super::scales::{Scales, module_and_leaf};
use crate::checkpoint::Checkpoint;

/// Their names. It leaves out any whose scale an edit has dropped, or may be in another shard.
pub(crate) fn unscaled_fp8<'a>(
    checkpoint: &'a Checkpoint,
    scales: &Scales<'a>,
) -> HashSet<&'a str> {
    let fp8 = checkpoint.tensors().filter(|(_, it)| it.dtype().is_fp8());
    let mut names: HashSet<_> =
        fp8.map(|(name, _)| name).filter(|name| !scales.is_scale(name)).collect();
    if names.is_empty() || checkpoint.origin.lacks_shards() {
        return HashSet::new();
    }
    let opened = checkpoint.opened();
    let scaled_before = Scales::of(opened).scaled_modules(opened);
    let scaled = scales.scaled_modules(checkpoint);
    for component in &checkpoint.origin.layout.components {
        if !matches!(method_of(checkpoint, component), Ok(None)) {
            let prefix = component.prefix();
            names.retain(|name| !name.starts_with(&prefix));
        }
    }
    names.retain(|name| {
        let (old_module, _) = module_and_leaf(checkpoint.name_when_opened(name));
        !scaled_before.contains(old_module) && !scaled.contains(module_and_leaf(name).0)
    });
    names
}
