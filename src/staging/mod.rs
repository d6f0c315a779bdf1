//! A writable directory of tensors: what it holds, what that means, and committing it.

mod changes;
mod commit;
mod companion_index;
mod companion_plan;
mod companions;
mod directory;
mod durability;
mod file;
mod holds;
mod interpret;
mod operations;
mod pack;
mod preview;
mod rebase;
mod recorder;
mod resume;
#[cfg(test)]
mod tests;
mod version_2;
mod writing;

use std::sync::atomic::AtomicBool;

use parking_lot::{Condvar, Mutex, RwLock};

pub(crate) use self::changes::Pending;
pub(crate) use self::companion_index::TOP as COMPANIONS;
use self::directory::Directory;
pub(crate) use self::holds::{Claim, Hold};
pub(crate) use self::pack::pack;
pub(crate) use self::resume::LeftChanges;
pub(crate) use self::writing::NewAttributes;
use crate::output::disk::Disk;
use crate::output::spool::Spool;
use crate::output::spool::journal::Journal;
use crate::output::target::Target;

/// A copy-on-write copy of a checkpoint's `tensors/` folder and of its companions, kept in a spool.
///
/// Its locks are taken in the order in which they stand here.
pub(crate) struct Staging {
    pub target: Target,
    /// Whether a commit replaces the source itself.
    is_in_place: bool,
    pub spool: Spool,
    /// Locked for reading by calls that begin a change, and for writing by a commit.
    commit_lock: RwLock<()>,
    /// Locked for reading by writes, and for writing by a truncation, which would otherwise cut off
    /// a write in progress.
    resizing: RwLock<()>,
    /// Serializes syncs, since the kernel reports a failed write-back to only one of them.
    syncing: Mutex<()>,
    /// Held, through a [`recorder::Recorder`], by whatever changes a file.
    journal: Mutex<Journal>,
    /// The files in memory. Never locked during I/O, so that a stalled disk stalls no listing.
    directory: Mutex<Directory>,
    /// Signalled when a writer lets go of a file.
    released: Condvar,
    /// Whether the staging has ended and refuses all changes. Set with the journal locked.
    has_ended: AtomicBool,
}

impl Staging {
    fn disk(&self) -> &dyn Disk {
        &*self.target.disk
    }

    /// Whether a commit replaces only some files, of the source's own folder.
    pub fn is_folder_in_place(&self) -> bool {
        self.is_in_place && self.target.is_folder()
    }
}
