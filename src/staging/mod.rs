//! Writing checkpoints: a writable directory, what it means, and committing it.
//!
//! docs/design.md has the spool's format and the commit protocol.

mod changes;
mod commit;
mod copy;
mod directory;
mod disk;
mod durability;
mod file;
mod fingerprint;
mod interpret;
mod journal;
mod operations;
mod output;
mod pack;
mod resume;
#[cfg(feature = "python")]
pub(crate) mod save;
mod spool;
mod target;

use std::sync::Arc;

use parking_lot::{Condvar, Mutex, RwLock};

pub(crate) use self::changes::{Outcome, Pending};
use self::directory::Directory;
use self::journal::{Journal, Record};
pub(crate) use self::operations::Edit;
pub(crate) use self::pack::pack;
use self::spool::Spool;
pub(crate) use self::spool::{Report, Watcher};
pub(crate) use self::target::Target;
use crate::checkpoint::companions::Companions;
use crate::error::Result;

/// How to get back to the changes in a spool.
pub(crate) const RESUME: &str = "run the same mount command, without --discard, to resume";

/// A copy-on-write copy of a checkpoint's `tensors/` folder, kept in a spool.
pub(crate) struct Staging {
    pub target: Target,
    /// Whether a commit replaces the source itself.
    is_in_place: bool,
    companions: Arc<Companions>,
    pub spool: Spool,
    /// Shared by whatever changes the directory, and held alone by a commit. Taken before `state`.
    gate: RwLock<()>,
    state: Mutex<State>,
    /// Signalled when a writer lets go of a file.
    released: Condvar,
}

struct State {
    directory: Directory,
    journal: Journal,
}

impl State {
    /// Every change goes this way, so the journal always rebuilds the directory.
    fn record(&mut self, record: Record) -> Result<()> {
        self.journal.append(&record)?;
        self.directory.apply(record)
    }
}
