//! What the names of a GGUF's tensors say.

use crate::checkpoint::Checkpoint;
use crate::format::gguf::EMBEDDING;

/// Whether the tensors are named as llama.cpp names them.
pub(crate) fn has_its_names(checkpoint: &Checkpoint) -> bool {
    checkpoint.tensors.contains_key(EMBEDDING)
}

pub(super) fn layer_of(name: &str) -> Option<u64> {
    name.strip_prefix("blk.")?.split_once('.')?.0.parse().ok()
}

/// The names by layer, and then by the alphabet.
pub(crate) fn in_file_order(gguf: &Checkpoint) -> Vec<&str> {
    let mut names: Vec<_> = gguf.names().collect();
    names.sort_by_cached_key(|&name| (layer_of(name), name));
    names
}
