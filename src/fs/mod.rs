//! The tree, and serving it to the kernel.

mod buffer;
mod computed_ahead;
mod errno;
#[cfg(target_os = "linux")]
pub(crate) mod fuse;
mod inodes;
mod lane;
mod pattern;
mod previews;
mod reader;
mod tree;
mod volume;

pub(crate) use tree::Tree;
#[cfg(target_os = "linux")]
pub(crate) use volume::Volume;
