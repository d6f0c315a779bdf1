//! Whoever waits for a mount to start.

use std::path::Path;

use crate::error::Result;

/// The terminal, or for a daemon in the background the command that forked it.
pub(crate) trait Caller {
    fn warn(&self, message: &str);

    /// Says that the process `pid` serves `point`. A daemon that cannot say so undoes its mount.
    fn announce(&self, point: &Path, pid: u32) -> Result<()>;

    /// Sets whether this process is killed when the caller dies. Fails if the caller is already
    /// gone.
    fn die_with_caller(&self, _is_shared: bool) -> Result<()> {
        Ok(())
    }
}
