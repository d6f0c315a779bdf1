//! Writing an output: its layout, copying its bytes, and putting it in place in one step.

pub(crate) mod copy;
pub(crate) mod disk;
mod foreseen;
mod headroom;
pub(crate) mod in_place;
mod modes;
pub(crate) mod output;
pub(crate) mod replacement;
pub(crate) mod revision;
mod rewrite;
pub(crate) mod rollback;
pub(crate) mod room;
#[cfg(feature = "python")]
pub(crate) mod save;
pub(crate) mod serialize;
pub(crate) mod stale_index;
pub(crate) mod stamp;
pub(crate) mod target;
pub(crate) mod unloadable;
pub(crate) mod weights;
#[cfg(feature = "python")]
pub(crate) mod writer;
