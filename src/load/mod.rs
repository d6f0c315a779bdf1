//! Reading tensors into memory, on several threads.

pub(crate) mod buffer;
pub(crate) mod fill;
mod handle;
#[cfg(feature = "python")]
pub(crate) mod host;
pub(crate) mod parallel;
pub(crate) mod scan;
