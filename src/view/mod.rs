//! Content made from content.

pub(crate) mod array;
mod cast;
pub(crate) mod compare;
#[cfg(feature = "python")]
mod gather;
pub(crate) mod index;
mod locate;
#[cfg(feature = "python")]
mod nibbles;
pub(crate) mod npy;
mod picture;
mod records;
mod scan;
mod slice;
pub(crate) mod stats;
pub(crate) mod strided;
mod text;
pub(crate) mod transposed;
mod values;

use crate::checkpoint::Tensor;
use crate::checkpoint::content::{self, Shared};
use crate::error::Result;
use crate::format::sidecar;

/// The file of a tensor's slice folder that has this name: an index, and perhaps a suffix.
pub(crate) fn slice_file(tensor: &Tensor, file_name: &str) -> Result<Shared> {
    let suffixes = [".stats.json", ".json", ".npy", ".txt", ".png"];
    let suffix =
        suffixes.into_iter().find(|suffix| file_name.ends_with(suffix)).unwrap_or_default();
    let slice = tensor.slice(&file_name[..file_name.len() - suffix.len()])?;
    if !matches!(suffix, "" | ".json") {
        slice.check_has_values()?;
    }
    Ok(match suffix {
        ".json" => content::bytes(sidecar::to_file(&slice.spec, None)),
        ".npy" => npy::content(&slice),
        ".txt" => text::content(slice),
        ".stats.json" => stats::content(slice),
        ".png" => picture::content(slice)?,
        _ => slice.content,
    })
}
