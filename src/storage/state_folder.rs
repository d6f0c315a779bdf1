//! The folder for what safetfs remembers between a user's runs.

use std::fs::DirBuilder;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use rustix::process::geteuid;

/// The user's state folder, created if missing. `None` if no location is usable.
pub(crate) fn state_folder() -> Option<PathBuf> {
    places().find(|folder| {
        DirBuilder::new().recursive(true).mode(0o700).create(folder).is_ok() && is_ours(folder)
    })
}

/// The state folders that earlier runs have created.
pub(crate) fn existing_state_folders() -> impl Iterator<Item = PathBuf> {
    places().filter(|folder| is_ours(folder))
}

/// The candidate locations, in order of preference.
fn places() -> impl Iterator<Item = PathBuf> {
    let variable = |name| std::env::var_os(name).map(PathBuf::from).filter(|p| p.is_absolute());
    let state = variable("XDG_STATE_HOME").or_else(|| Some(variable("HOME")?.join(".local/state")));
    let state = state.filter(|state| {
        state.ancestors().find_map(|above| above.canonicalize().ok()).is_some_and(|p| is_ours(&p))
    });
    let fallback = std::env::temp_dir().join(format!("safetfs-{}", geteuid().as_raw()));
    state.map(|state| state.join("safetfs")).into_iter().chain([fallback])
}

/// Whether `path` is a folder that this user owns. Under sudo, HOME can be someone else's; in /tmp,
/// anyone could have made the folder first.
fn is_ours(path: &Path) -> bool {
    path.symlink_metadata().is_ok_and(|it| it.is_dir() && it.uid() == geteuid().as_raw())
}
