//! The folder for what safetfs remembers between a user's runs.

use std::fs::DirBuilder;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

/// Creates it if need be. `None` if there is no place for it.
pub(crate) fn state_folder() -> Option<PathBuf> {
    let uid = rustix::process::geteuid().as_raw();
    let variable = |name| std::env::var_os(name).map(PathBuf::from).filter(|p| p.is_absolute());
    let state = variable("XDG_STATE_HOME").or_else(|| Some(variable("HOME")?.join(".local/state")));
    let fallback = std::env::temp_dir().join(format!("safetfs-{uid}"));
    // Under sudo, HOME can be someone else's; in /tmp, anyone could have made the folder first.
    let is_ours = |path: &Path| path.symlink_metadata().is_ok_and(|s| s.is_dir() && s.uid() == uid);
    let state = state.filter(|state| {
        state.ancestors().find_map(|above| above.canonicalize().ok()).is_some_and(|p| is_ours(&p))
    });
    state.map(|state| state.join("safetfs")).into_iter().chain([fallback]).find(|folder| {
        DirBuilder::new().recursive(true).mode(0o700).create(folder).is_ok() && is_ours(folder)
    })
}
