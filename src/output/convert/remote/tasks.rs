//! Sharing the shards of a remote output among workers.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::RemoteConversion;
use crate::output::packaging::Packaging;
use crate::output::sink::remote::Shard;
#[cfg(feature = "python")]
use crate::{
    checkpoint::Checkpoint,
    edit::Findings,
    error::{Error, Kind, Result},
    output::convert::conversion::SaveOptions,
    tensor::content::Progress,
};

/// What a worker needs to write one shard, besides the checkpoint.
#[derive(Serialize, Deserialize)]
struct Task {
    out: PathBuf,
    max_shard_size: Option<u64>,
    shard_digits: usize,
    allows_non_finite: bool,
    shard: Shard,
}

impl RemoteConversion {
    pub(super) fn task(&self, shard: Shard) -> String {
        let Packaging { max_shard_size, shard_digits, .. } = self.packaging;
        let allows_non_finite = self.options.allow.non_finite;
        let out = self.out.clone();
        let task = Task { out, max_shard_size, shard_digits, allows_non_finite, shard };
        serde_json::json!(task).to_string()
    }
}

/// Writes the shard of `checkpoint` that `task` names, as a worker. Gives its receipt.
#[cfg(feature = "python")]
pub(crate) fn do_task(
    checkpoint: &std::sync::Arc<Checkpoint>,
    task: &str,
    progress: Progress<'_>,
) -> Result<String> {
    let other_version = || {
        Error::invalid("a worker does not make the same files as the caller")
            .with_hint("install the same version of safetfs on every worker")
    };
    let task: Task = serde_json::from_str(task).map_err(|_| other_version())?;
    let allow = crate::Allow { non_finite: task.allows_non_finite, ..Default::default() };
    let options = SaveOptions { max_shard_size: task.max_shard_size, force: false, allow };
    let mut conversion = RemoteConversion::new(&task.out, &options).map_err(on_a_worker)?;
    conversion.packaging.shard_digits = task.shard_digits;
    let checkpoint = conversion.packaging.format.prepare(checkpoint, &mut Findings::default())?;
    let _permit = allow.permit(&checkpoint);
    let mut files = conversion.files_of(&conversion.output(&checkpoint)?)?.into_iter();
    let found = files.find(|(key, file)| *key == task.shard.key && file.len() == task.shard.size);
    let (_, content) = found.ok_or_else(other_version)?;
    task.shard
        .send(&conversion.destination, content, progress)
        .map_err(|it| on_a_worker(conversion.about(it)))
}

#[cfg(feature = "python")]
fn on_a_worker(error: Error) -> Error {
    if error.kind != Kind::Os(libc::EACCES) {
        return error;
    }
    error.and_hint(
        "each worker needs credentials of its own, and gets none from the output's address",
    )
}
