//! How a mount names its source files, so that a reader can go to them itself.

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

/// A source file, if we may open it and it is still the one that was mounted.
pub(super) fn reachable(path: &str, listed: &ListedFile) -> Option<ContentRef> {
    let blob = local::at(path).open().ok()?;
    (listed_file(&blob)? == *listed).then(|| content::stored(&blob))
}
