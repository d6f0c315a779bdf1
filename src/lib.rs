//! Converting, merging, quantizing, comparing and mounting model checkpoints.
//!
//! Most people want the `safetfs` command. The library reads the same sources: open a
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
//!
//! An [`Edit`] reads nothing until the result is read or saved.
//!
//! ```
//! use safetfs::{Checkpoint, Dtype, Edit, NameFilter, Renaming, SaveOptions};
//!
//! let edited = Checkpoint::open("examples/tiny.safetensors")?.edit(&[
//!     Edit::Rename(Renaming::new("^embed", "wte")?),
//!     Edit::Cast { dtype: Dtype::F16, filter: NameFilter::default() },
//! ])?;
//! let folder = tempfile::tempdir()?;
//! let out = folder.path().join("half.safetensors");
//! edited.save(&out, &SaveOptions::default())?;
//! assert_eq!(Checkpoint::open(out)?.tensor("wte.weight")?.dtype(), Dtype::F16);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

// Mounting is for Linux alone; elsewhere, what only a mount uses is left unused.
#![cfg_attr(not(target_os = "linux"), allow(dead_code))]

#[cfg(not(all(unix, target_pointer_width = "64", target_endian = "little")))]
compile_error!("safetfs needs a 64-bit, little-endian Unix");

// Each module imports only from those above it.
mod text;

mod error;

mod progress;

mod format;

mod storage;

mod tensor;

mod load;

mod merge;

mod checkpoint;

mod container;

mod source;

mod model;

mod quantized;

mod check;

mod gguf;

mod edit;

mod plan;

mod render;

mod compare;

pub mod gpu_export;

mod output;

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

pub use check::Allow;
pub use checkpoint::Checkpoint;
#[doc(hidden)]
pub use cli::run as run_command_line;
pub use edit::{Edit, ExpertForm, LayerList, NameFilter, Operand, Renaming, Setting};
pub use error::{Error, Result};
pub use format::dtype::Dtype;
pub use merge::MergeMethod;
pub use output::SaveOptions;
pub use tensor::Tensor;
