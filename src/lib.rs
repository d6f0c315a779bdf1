//! Safetensors checkpoints as directories.
//!
//! Most people want the `safetfs` command. The library gives the same read path: open a
//! [`Checkpoint`], pick or slice a [`Tensor`], and read just the bytes that you need.
//!
//! ```
//! let checkpoint = safetfs::Checkpoint::open("examples/tiny.safetensors")?;
//! let rows = checkpoint.tensor("embed.weight")?.slice("0:2")?;
//! assert_eq!(rows.shape(), [2, 8]);
//! let mut bytes = vec![0; rows.nbytes() as usize];
//! rows.read_at(0, &mut bytes)?;
//! # Ok::<(), safetfs::Error>(())
//! ```

// Mounting is for Linux alone; elsewhere, what only a mount uses is left unused.
#![cfg_attr(not(target_os = "linux"), allow(dead_code))]

#[cfg(not(all(unix, target_pointer_width = "64", target_endian = "little")))]
compile_error!("safetfs needs a 64-bit, little-endian Unix");

// Each module imports only from those above it.
mod error;

mod format;

mod storage;

mod tensor;

mod checkpoint;

mod container;

mod source;

mod quantized;

mod edit;

mod load;

mod render;

pub mod gpu_export;

mod write;

mod staging;

mod fs;

mod control;

mod mount;

mod cli;

#[cfg(feature = "python")]
mod python;

#[cfg(test)]
mod conformance;
#[cfg(any(test, fuzzing))]
#[doc(hidden)]
pub mod oracles;
#[cfg(test)]
mod testing;

pub use checkpoint::Checkpoint;
#[doc(hidden)]
pub use cli::run as run_command_line;
pub use error::{Error, Result};
pub use format::dtype::Dtype;
pub use tensor::Tensor;
