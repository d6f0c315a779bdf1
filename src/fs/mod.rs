//! The tree, and serving it to the kernel.

mod access;
mod buffer;
mod errno;
#[cfg(target_os = "linux")]
pub(crate) mod fuse;
mod index_json;
mod inodes;
mod lane;
mod model_folder;
mod node;
mod reader;
mod rendition;
mod tree;
mod volume;

pub(crate) use tree::{Attributes, Tree};
#[cfg(target_os = "linux")]
pub(crate) use volume::Volume;
