//! The tree, and serving it to the kernel.

mod access;
#[cfg(target_os = "linux")]
mod buffer;
mod errno;
#[cfg(target_os = "linux")]
pub(crate) mod fuse;
mod index_json;
mod inodes;
#[cfg(target_os = "linux")]
mod lane;
mod model_folder;
mod node;
#[cfg(target_os = "linux")]
mod reader;
mod rendition;
mod tree;
#[cfg(target_os = "linux")]
mod volume;

pub(crate) use tree::{Attributes, Tree};
#[cfg(target_os = "linux")]
pub(crate) use volume::Volume;
