//! What every conversion does and gives, wherever its OUT is.

use std::path::Path;
use std::sync::Arc;

use serde::Serialize;

use crate::check::Allow;
use crate::checkpoint::Checkpoint;
use crate::edit::Edit;
use crate::error::Result;
use crate::output::changes::Changes;
use crate::output::disk::room::Room;
use crate::output::outcome::Outcome;
use crate::output::spool::{Report, Spool};
use crate::output::workers::Workers;
use crate::source::OpenSettings;
use crate::tensor::content::Progress;

/// How a checkpoint is saved.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct SaveOptions {
    /// Splits a folder into shards of at most this many bytes.
    pub max_shard_size: Option<u64>,
    /// Allows another file than the source to be replaced, and any remote file or model.
    pub force: bool,
    /// The faults that are written all the same.
    pub allow: Allow,
}

pub(crate) trait Conversion {
    /// Opens and edits a source, and reports together all errors that would stop
    /// [`Conversion::run`]. A dry run changes nothing, and only warns of a lack of space.
    fn open(
        &mut self,
        sources: &[&Path],
        opening: &OpenSettings,
        edits: &[Edit],
        is_dry_run: bool,
        warn: &dyn Fn(&str),
    ) -> Result<Opened>;

    /// Writes the checkpoint that [`Conversion::open`] gave.
    fn run(&self, checkpoint: &Checkpoint, progress: Progress<'_>) -> Result<Done>;

    /// Checks and writes a checkpoint that is already edited.
    fn save(
        &mut self,
        checkpoint: &Arc<Checkpoint>,
        workers: Option<&dyn Workers>,
        progress: Progress<'_>,
    ) -> Result<Done>;

    fn changes(&self, checkpoint: &Checkpoint) -> Changes;

    /// What a run reports once it has written `checkpoint`.
    fn outcome(&self, checkpoint: &Checkpoint) -> Outcome;
}

/// What a conversion finds when it opens its source.
pub(crate) enum Opened {
    /// An interrupted run has made these edits in place.
    AlreadyDone(Box<Done>),
    Ready {
        checkpoint: Arc<Checkpoint>,
        forecast: Forecast,
        warnings: Vec<String>,
    },
}

/// A conversion whose output is complete. Its record stays until the user has been told so.
#[must_use]
pub(crate) struct Done {
    pub outcome: Outcome,
    pub(super) spool: Option<Spool>,
    /// Whether another run could make the edits a second time.
    pub is_in_place: bool,
}

impl Done {
    /// Removes any spool. Gives a warning if it cannot.
    pub fn conclude(self) -> Option<String> {
        let spool = self.spool?;
        let removed = spool.remove();
        spool.report(&Report::Ended(Ok(self.outcome)));
        removed.err().map(|error| format!("the output is complete, but {error}"))
    }
}

/// What a conversion would write and remove.
pub(crate) struct Forecast {
    pub files: Vec<WrittenFile>,
    /// The paths that it would remove from a folder.
    pub removed: Vec<String>,
    /// `None` for a remote output.
    pub room: Option<Room>,
}

impl Forecast {
    pub fn check_room(&self, out: &Path) -> Result<()> {
        self.room.map_or(Ok(()), |room| room.check(out))
    }
}

#[derive(Serialize)]
pub(crate) struct WrittenFile {
    pub path: String,
    pub nbytes: u64,
    /// For a remote file, its size less what the server copies by itself.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub nbytes_to_send: Option<u64>,
}
