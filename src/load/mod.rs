//! Reading tensors into memory, on several threads.

pub(crate) mod buffer;
mod handle;
#[cfg(feature = "python")]
pub(crate) mod host;
pub(crate) mod parallel;
