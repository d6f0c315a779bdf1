//! A file in a mount's `model/`, read from the files in which its bytes are stored.

use std::collections::HashMap;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use rustix::fs::fstat;

use super::listed::reachable;
use super::stored_runs::{List, RUNS_PREFIX, Run, VERSION};
use crate::checkpoint::Checkpoint;
use crate::storage::{BlobRef, local, mount_table};
use crate::tensor::content::{self, ContentRef, Extent};

/// A map from a mounted file's byte ranges to its source files. An unreachable source is `None`.
struct Shortcut {
    runs: Vec<Run>,
    sources: Vec<Option<ContentRef>>,
}

impl Shortcut {
    /// Reads the run list that the daemon keeps beside `file`. `None` for a file outside `model/`,
    /// or in an outdated preview.
    fn of(file: &BlobRef) -> Option<Self> {
        let held = file.descriptor().filter(|&held| mount_table::is_in_ours(held))?;
        let path = std::fs::read_link(format!("/proc/self/fd/{}", held.as_raw_fd())).ok()?;
        let beside = path.with_file_name(format!("{RUNS_PREFIX}{}", file.inode()?));
        let list = local::at(beside).open().ok()?;
        // Another mount may have taken the path, and has the same inode numbers.
        if fstat(list.descriptor()?).ok()?.st_dev != fstat(held).ok()?.st_dev {
            return None;
        }
        let text = content::stored(&list).read_vec(0, list.version().size).ok()?;
        let List { version, files, runs } = serde_json::from_slice(&text).ok()?;
        let sources = files.iter().map(|(path, listed)| reachable(path, listed));
        (version == VERSION).then(|| Self { runs, sources: sources.collect() })
    }

    fn find(&self, wanted: &Extent) -> Option<ContentRef> {
        let place = self.runs.partition_point(|run| run.0 <= wanted.offset).checked_sub(1)?;
        let Run(start, length, file, offset) = self.runs[place];
        let source = self.sources.get(file)?.as_ref()?;
        let skip = wanted.offset - start;
        (skip + wanted.length <= length && offset.checked_add(length)? <= source.len())
            .then(|| content::range(source, offset + skip, wanted.length))
    }
}

/// The same checkpoint, with tensors read directly from a mount's source files wherever those hold
/// the same bytes.
pub(crate) fn past_mounts(checkpoint: &Arc<Checkpoint>) -> Arc<Checkpoint> {
    let files = checkpoint.origin.files().iter();
    let shortcuts: HashMap<_, _> =
        files.filter_map(|file| Some((Arc::as_ptr(file).addr(), Shortcut::of(file)?))).collect();
    if shortcuts.is_empty() {
        return checkpoint.clone();
    }
    let find = |run: Extent| shortcuts.get(&Arc::as_ptr(&run.blob).addr())?.find(&run);
    let mut direct = Checkpoint::clone(checkpoint);
    for tensor in direct.tensors.values_mut() {
        if let Some(content) = tensor.content.plain().and_then(find) {
            tensor.content = content;
        }
    }
    direct.into()
}
