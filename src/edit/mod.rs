//! Edits. Each maps a checkpoint, companions included, to another, and reads no tensor data.

mod cast;

use std::sync::Arc;

pub(crate) use self::cast::Cast;
use crate::checkpoint::Checkpoint;
use crate::error::Result;

pub(crate) trait Edit: Send + Sync {
    /// Gives the same checkpoint back if there is nothing to change.
    fn apply(&self, checkpoint: &Arc<Checkpoint>) -> Result<Arc<Checkpoint>>;
}
