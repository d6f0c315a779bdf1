//! What every kind of ranks' files shares: that none is missing, and the checkpoint that they make.

use std::collections::BTreeSet;
use std::sync::Arc;

use indexmap::IndexMap;

use crate::checkpoint::{Checkpoint, Component, Layout, Origin, StoredIn, Unsupported};
use crate::error::{Error, Kind, Result};
use crate::format::metadata::Metadata;
use crate::storage::Location;
use crate::tensor::Tensor;
use crate::text::NameList;

pub(super) fn file_of(part: &Checkpoint) -> Option<&Location> {
    Some(part.origin.files().first()?.location())
}

/// What messages call one rank's file.
pub(super) fn label(part: &Checkpoint) -> String {
    file_of(part).map_or_else(|| "a source".into(), Location::to_string)
}

/// Fails unless `ranks` has each number below `total` once. `what` says which files they are.
pub(super) fn check_all_there(ranks: &[u32], total: u64, what: &str) -> Result<()> {
    const LISTED: usize = 8;
    let found: BTreeSet<_> = ranks.iter().copied().map(u64::from).collect();
    if found.len() < ranks.len() || found.last().is_some_and(|&last| last >= total) {
        let message = format!("there are more files {what} than the {total} of one save");
        return Err(Error::invalid(message)
            .with_hint("an earlier run with more ranks may have left some: move those away"));
    }
    let count = total - found.len() as u64;
    if count == 0 {
        return Ok(());
    }
    let missing = (0..total).filter(|rank| !found.contains(rank)).take(LISTED);
    let missing = missing.map(|rank| rank.to_string()).collect::<Vec<_>>().join(", ");
    let ranks = if count == 1 { "rank" } else { "ranks" };
    let more = if count > LISTED as u64 { " and more" } else { "" };
    let message = format!("the files {what} lack {ranks} {missing}{more}, of {total} in all");
    Err(Error::new(Kind::Os(libc::ENOENT), message).with_hint(
        "each machine may have saved to its own disk: copy all their files into one folder",
    ))
}

/// The checkpoint of whole `tensors` that are stored in the files of `parts`.
pub(super) fn checkpoint(
    parts: &[Checkpoint],
    tensors: IndexMap<String, Tensor>,
    metadata: Option<Arc<Metadata>>,
) -> Checkpoint {
    let files = parts.iter().flat_map(|part| part.origin.files()).cloned().collect();
    let layout = Layout::foreign(Component { metadata: metadata.clone(), ..Component::default() });
    let origin =
        Origin { is_joined: true, ..Origin::new(StoredIn::Shards { files, index: None }, layout) };
    Checkpoint { metadata, tensors, origin, ..Checkpoint::empty() }
}

/// Records the tensors that cannot be read, and warns of them.
pub(super) fn leave_out(checkpoint: &mut Checkpoint, unsupported: Unsupported) {
    if !unsupported.is_empty() {
        let names: NameList = unsupported.keys().collect();
        checkpoint.warnings.push(format!("tensors that cannot be read are left out: {names}"));
    }
    checkpoint.unsupported = Arc::new(unsupported);
}
