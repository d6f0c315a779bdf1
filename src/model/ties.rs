//! Tied weights. `save_model` stores one tensor of each tied set, and names it in the metadata
//! under the name of each of the others.

use crate::checkpoint::Checkpoint;
use crate::text::NameList;

pub(crate) fn is_tie(checkpoint: &Checkpoint, (key, value): (&str, &str)) -> bool {
    key != "format"
        && checkpoint.tensors.contains_key(value)
        && !checkpoint.tensors.contains_key(key)
}

/// The ties, as pairs of a tied name and the name of the stored tensor.
pub(crate) fn of(checkpoint: &Checkpoint) -> impl Iterator<Item = (&str, &str)> {
    checkpoint.metadata().filter(|&pair| is_tie(checkpoint, pair))
}

/// A warning if `is_touched` holds for either name of a tie in a pipeline's component. Those names
/// lack the component's prefix, so edits do not update them.
pub(crate) fn pipeline_warning(
    checkpoint: &Checkpoint,
    is_touched: impl Fn(&str) -> bool,
) -> Option<String> {
    let mut stale = NameList::default();
    for component in checkpoint.origin.layout.components.iter().filter(|each| !each.name.is_empty())
    {
        for (key, value) in component.metadata.iter().flat_map(|metadata| metadata.iter()) {
            let [tied, stored] = [key, value].map(|name| format!("{}.{name}", component.name));
            if key != "format"
                && is_tie(checkpoint, (&tied, &stored))
                && (is_touched(&tied) || is_touched(&stored))
            {
                stale.push(&tied);
            }
        }
    }
    (!stale.is_empty()).then(|| {
        format!(
            "the metadata of a component ties {stale} to another tensor, and is not updated: edit \
             that component's folder alone"
        )
    })
}
