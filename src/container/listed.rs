//! How a mount names its source files, so that a reader can go to them itself.

use super::zip;
use crate::format::sniff;
use crate::format::tree_index::ListedFile;
use crate::storage::{BlobRef, Version, local};
use crate::tensor::content::{self, ContentRef};

/// What an index says of a source file. `None` unless it is a local one.
pub(crate) fn listed_file(blob: &BlobRef) -> Option<ListedFile> {
    let &Version { size, mtime: (mtime, mtime_nsec), .. } = blob.version();
    Some(ListedFile { size, mtime, mtime_nsec, inode: blob.inode()? })
}

/// JSON cannot hold a path that is not UTF-8, so readers of such a file go through the tree.
pub(crate) fn listed_path(blob: &BlobRef) -> Option<&str> {
    blob.descriptor().and(blob.location().local_path()?.to_str())
}

/// A source file, if we may open it and it is still the one that was mounted. A zip archive comes
/// with its checksums, or else is left to the mount, which has them.
pub(super) fn reachable(path: &str, listed: &ListedFile) -> Option<ContentRef> {
    let blob = local::at(path).open().ok()?;
    let whole = (listed_file(&blob)? == *listed).then(|| content::stored(&blob))?;
    let start = whole.read_vec(0, sniff::LENGTH.min(whole.len())).ok()?;
    if zip::is_zip(&start) {
        zip::with_checksums(&whole, &blob.location().to_string())
    } else {
        Some(whole)
    }
}
