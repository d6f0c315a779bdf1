//! How a mount names its source files, so that a reader can go to them itself.

use super::zip;
use crate::format::sniff;
use crate::format::tree_index::ListedFile;
use crate::storage::{BlobRef, Version, local};
use crate::tensor::content::{self, ContentRef};

/// A source file's size, mtime and inode, as an index lists them. `None` unless the file is local.
pub(crate) fn listed_file(blob: &BlobRef) -> Option<ListedFile> {
    let &Version { size, mtime: (mtime, mtime_nsec), .. } = blob.version();
    Some(ListedFile { size, mtime, mtime_nsec, inode: blob.inode()? })
}

/// A local source file's path, as an index lists it. `None` if it is not UTF-8, which JSON cannot
/// hold; readers then go through the mount.
pub(crate) fn listed_path(blob: &BlobRef) -> Option<&str> {
    blob.descriptor().and(blob.location().local_path()?.to_str())
}

/// Opens a mount's source file directly, if we may and it is unchanged since mounting. A zip
/// archive is returned only with checksum verification; otherwise reads go through the mount, which
/// verifies.
pub(super) fn reachable(path: &str, listed: &ListedFile) -> Option<ContentRef> {
    let blob = local::at(path).open().ok()?;
    let whole = (listed_file(&blob)? == *listed).then(|| content::stored(&blob))?;
    let start = whole.read_start(sniff::LENGTH).ok()?;
    if zip::is_zip(&start) {
        zip::with_checksums(&whole, &blob.location().to_string())
    } else {
        Some(whole)
    }
}
