//! Content made from content.

pub(crate) mod array;
mod cast;
pub(crate) mod index;
mod locate;
pub(crate) mod npy;
mod records;
pub(crate) mod slice;
mod strided;
