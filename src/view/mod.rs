//! Content made from content.

mod cast;
pub(crate) mod index;
pub(crate) mod npy;
mod records;
pub(crate) mod slice;
pub(crate) mod strided;
