//! The one place where errors become errno.

use crate::error::{Kind, Result, catching_panics};

/// Runs one request and converts its error to an errno. The reason, which an errno cannot carry, is
/// logged. A panic fails only this request.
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
