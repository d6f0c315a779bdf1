//! The one place where errors become errno.

use crate::error::{Kind, Result, catching_panics};

/// Runs one request. An errno cannot carry a reason, so the log gets it; and a panic fails this
/// request alone.
pub(super) fn answer<T>(request: impl FnOnce() -> Result<T>) -> Result<T, i32> {
    let error = match catching_panics(request) {
        Ok(value) => return Ok(value),
        Err(error) => error,
    };
    let code = match error.kind {
        Kind::Os(code) => code,
        Kind::NotFound | Kind::BadSlice => libc::ENOENT,
        Kind::Usage => libc::EINVAL,
        Kind::Invalid => libc::EIO,
        Kind::OutOfMemory => libc::ENOMEM,
        Kind::Interrupted => libc::EINTR,
    };
    if error.has_explanation() {
        log::warn!("{}", error.report());
    }
    Err(code)
}
