//! The one place where errors become errno.

use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::error::{Error, Kind, Result};

/// Runs one request. An errno cannot carry a reason, so the log gets it; and a panic fails this
/// request alone.
pub(super) fn answer<T>(request: impl FnOnce() -> Result<T>) -> Result<T, i32> {
    let error = match catch_unwind(AssertUnwindSafe(request)) {
        Ok(Ok(value)) => return Ok(value),
        Ok(Err(error)) => error,
        Err(_) => return Err(libc::EIO),
    };
    let code = match error.kind {
        Kind::Os(code) => code,
        Kind::NotFound => libc::ENOENT,
        Kind::Usage => libc::EINVAL,
        Kind::Invalid => libc::EIO,
        Kind::OutOfMemory => libc::ENOMEM,
        Kind::Interrupted => libc::EINTR,
    };
    if error.report() != Error::errno(code).report() {
        log::warn!("{}", error.report());
    }
    Err(code)
}
