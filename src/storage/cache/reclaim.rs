//! Evicting cached data to free disk space for an output or a spool.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use arc_swap::ArcSwapOption;

use super::folder::Folder;
use super::room;
use crate::storage::options::RemoteOptions;
use crate::storage::space::Space;

/// The cache folders that this process has been given. Lock-free, because a `fork` could leave a
/// lock held.
static CHOSEN: ArcSwapOption<Vec<PathBuf>> = ArcSwapOption::const_empty();

pub(super) fn register(chosen: &Path) {
    CHOSEN.rcu(|known| {
        let others = known.iter().flat_map(|all| all.iter()).filter(|each| *each != chosen);
        Some(Arc::new(others.cloned().chain([chosen.to_owned()]).collect()))
    });
}

/// The caches on the file system of `space`, including the default cache even if no remote source
/// is open.
fn caches_in(space: &Space) -> Vec<Folder> {
    let mut chosen = CHOSEN.load().as_deref().cloned().unwrap_or_default();
    chosen.extend(RemoteOptions::default().cache_folder());
    let mut paths: Vec<_> = chosen.iter().filter_map(|each| each.canonicalize().ok()).collect();
    paths.sort();
    paths.dedup();
    let is_there = |folder: &Folder| Space::at(&folder.path).is_some_and(|its| its.is_same(space));
    paths.iter().map(|path| Folder::under(path)).filter(is_there).collect()
}

/// The bytes that [`reclaim`] could free.
pub(crate) fn reclaimable(space: &Space) -> u64 {
    caches_in(space).iter().filter_map(|folder| folder.usage(|_| true).ok()).sum()
}

/// Evicts at least `bytes` from the caches in `space`, or all that they have. Returns how much.
pub(crate) fn reclaim(space: &Space, bytes: u64) -> u64 {
    let mut freed = 0;
    for folder in caches_in(space) {
        let lacking = bytes.saturating_sub(freed);
        freed += room::evict(&folder, |total| total.saturating_sub(lacking)).unwrap_or(0);
    }
    freed
}
