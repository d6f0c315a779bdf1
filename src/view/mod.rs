//! Content made from content.

pub(crate) mod index;
pub(crate) mod slice;
pub(crate) mod strided;
