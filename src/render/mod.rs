//! A tensor in other forms: `.npy`, text, statistics and pictures.

mod npy;
mod picture;
pub(crate) mod stats;
mod text;

use crate::error::Result;
use crate::format::sidecar;
use crate::tensor::Tensor;
use crate::tensor::content::{self, ContentRef};

/// The content of `file_name` in a tensor's slice folder. The name is an index with an optional
/// suffix for the format.
pub(crate) fn slice_file(tensor: &Tensor, file_name: &str) -> Result<ContentRef> {
    let suffixes = [".stats.json", ".json", ".npy", ".txt", ".png"];
    let suffix =
        suffixes.into_iter().find(|suffix| file_name.ends_with(suffix)).unwrap_or_default();
    let index = &file_name[..file_name.len() - suffix.len()];
    let is_raw = matches!(suffix, "" | ".json");
    let slice = if is_raw { tensor.slice(index)? } else { tensor.decoded().slice(index)? };
    if !is_raw {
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
