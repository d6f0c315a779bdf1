//! Tied weights. `save_model` stores one tensor of each tied set, and names it in the metadata
//! under the name of each of the others.

use crate::checkpoint::Checkpoint;

pub(super) fn is_tie(checkpoint: &Checkpoint, (key, value): (&str, &str)) -> bool {
    key != "format"
        && checkpoint.tensors.contains_key(value)
        && !checkpoint.tensors.contains_key(key)
}

/// Each name that has no tensor of its own, with that of the tensor that stands for it.
pub(super) fn of(checkpoint: &Checkpoint) -> impl Iterator<Item = (&str, &str)> {
    checkpoint.metadata().filter(|&pair| is_tie(checkpoint, pair))
}
