//! Outputs that hold what was asked for, but that a stock loader will not open.

use super::revision::Revision;
use crate::format::metadata::BY_TENSOR;
use crate::format::weights_name::{ADAPTER_STEM, MODEL_STEMS};
use crate::text::NameList;

pub(crate) fn warnings(revision: &Revision<'_>, max_shard_size: Option<u64>) -> Vec<String> {
    let mut warnings = Vec::from_iter(unlisted_tensors(revision));
    warnings.extend(max_shard_size.and_then(|limit| unwanted_shards(revision, limit)));
    warnings
}

/// Warns of sharding a file that loaders expect whole. They look for an index only under the usual
/// file stems.
fn unwanted_shards(revision: &Revision<'_>, limit: u64) -> Option<String> {
    let source = revision.source;
    let new = revision.checkpoint;
    let [component] = &source.origin.layout.components[..] else { return None };
    let naming = component.naming();
    let needs_one_file = naming.stem == ADAPTER_STEM
        || (source.origin.folder.is_some() && !MODEL_STEMS.contains(&&*naming.stem));
    let is_split = !component.is_sharded() && new.tensors.len() > 1 && new.nbytes() > limit;
    (needs_one_file && is_split).then(|| {
        let file = naming.file();
        let index = naming.index();
        format!(
            "a loader that opens {file} will not look for {index}: leave out --max-shard-size to \
             keep one file"
        )
    })
}

/// Warns of new tensors missing from the metadata list that `torch.distributed.checkpoint` reads.
fn unlisted_tensors(revision: &Revision<'_>) -> Option<String> {
    let source = revision.source;
    let new = revision.checkpoint;
    let list = new.metadata.as_ref()?.get(BY_TENSOR)?;
    let is_unedited = source.metadata.as_ref()?.get(BY_TENSOR)? == list;
    let unlisted: NameList =
        new.tensors.keys().filter(|name| !source.tensors.contains_key(*name)).collect();
    (is_unedited && !unlisted.is_empty()).then(|| {
        format!(
            "the metadata {BY_TENSOR} does not list {unlisted}: edit or remove that key, or \
             torch.distributed.checkpoint cannot read them"
        )
    })
}
