//! Other processes that write whole shards of an output. We have no scheduler of our own.

use crate::error::Result;

/// Gives the receipts that have come since its last call, each with its task's number. It waits for
/// a moment at most. Dropping it cancels the tasks that have not begun.
pub(crate) type Receipts = Box<dyn FnMut() -> Result<Vec<(usize, String)>>>;

pub(crate) trait Workers: Sync {
    /// Has `do_task` called with each of `tasks`, and the same checkpoint. No task holds a secret.
    #[cfg_attr(not(feature = "remote"), expect(dead_code))]
    fn start(&self, tasks: Vec<String>) -> Result<Receipts>;
}
