//! A GGUF model that is split into several files. Only the first has the model's metadata.

use std::sync::Arc;

use crate::checkpoint::Checkpoint;
use crate::error::{Error, Result};
use crate::format::gguf::{SPLIT_COUNT, SPLIT_NUMBER, SPLIT_TENSORS};

const GIVE_ALL: &str =
    "put all its files in one folder, named as in NAME-00001-of-00003.gguf, and give the first";

fn number(checkpoint: &Checkpoint, key: &str) -> Option<usize> {
    checkpoint.metadata.as_ref().filter(|_| checkpoint.is_gguf())?.get(key)?.parse().ok()
}

/// Whether the checkpoint is just one file of a split model.
pub(super) fn is_part(checkpoint: &Checkpoint) -> bool {
    checkpoint.origin.files().len() == 1
        && number(checkpoint, SPLIT_COUNT).is_some_and(|count| count > 1)
}

/// Removes the split number from each later file's metadata, where it would conflict with the
/// first.
pub(super) fn forget_numbers(parts: &mut [Checkpoint]) {
    for part in parts.iter_mut().filter(|part| number(part, SPLIT_NUMBER).is_some_and(|it| it > 0))
    {
        part.metadata =
            part.metadata.as_ref().map(|all| Arc::new(all.filtered(|key| key != SPLIT_NUMBER)));
    }
}

/// Fails if the checkpoint is a split model that lacks files or tensors.
pub(super) fn check_whole(checkpoint: &Checkpoint) -> Result<()> {
    let files = checkpoint.origin.files();
    let tensors = checkpoint.tensors.len() + checkpoint.unsupported.len();
    for (key, count, what) in
        [(SPLIT_COUNT, files.len(), "files"), (SPLIT_TENSORS, tensors, "tensors")]
    {
        if let Some((expected, first)) =
            number(checkpoint, key).filter(|&it| it > count).zip(files.first())
        {
            let first = first.location();
            let message = format!(
                "{first} is of a split GGUF model with {expected} {what}, of which there are {count}"
            );
            return Err(Error::invalid(message).with_hint(GIVE_ALL));
        }
    }
    Ok(())
}
