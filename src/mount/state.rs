//! What a daemon leaves in its user's state folder: a log, and how its last commit went.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use crate::error::{Error, Result};
use crate::format::names;
use crate::output::outcome::{Effect, Outcome};
use crate::storage;

/// The state file about an absolute path.
fn file(about: &Path, extension: &str) -> Option<PathBuf> {
    let name: String = storage::name_of(about).chars().take(40).collect();
    let digest = names::digest(about.as_os_str().as_bytes());
    Some(storage::state_folder()?.join(format!(
        "{}-{}.{extension}",
        names::escape(&name),
        &digest[..12]
    )))
}

/// Where the mount at `point` logs unless told otherwise.
pub(super) fn log_path(point: &Path) -> Result<PathBuf> {
    file(point, "log").ok_or_else(|| {
        Error::invalid("there is no writable folder for the log").with_hint("give --log FILE")
    })
}

/// The log of a mount that no longer answers.
pub(crate) fn left_log(point: &Path) -> Option<PathBuf> {
    file(point, "log").filter(|path| path.exists())
}

/// Saves or clears the last outcome for `out`, for a `wait` that comes after the spool is gone. It
/// only adds detail, so errors are ignored.
pub(super) fn set_outcome(out: &Path, outcome: Option<&Outcome>) {
    let _ = file(out, "json").map(|path| match outcome {
        Some(outcome) => std::fs::write(path, serde_json::json!(outcome).to_string()),
        None => std::fs::remove_file(path),
    });
}

pub(crate) fn last_outcome(out: &Path) -> Option<Outcome> {
    let outcome: Outcome = serde_json::from_slice(&std::fs::read(file(out, "json")?).ok()?).ok()?;
    (outcome.effect != Effect::Written || out.exists()).then_some(outcome)
}
