//! Writing the header of a `.safetensors` file.

use std::cmp::Reverse;
use std::io::Write as _;

use super::dtype::{Dtype, Spec};
use super::header::PREFIX;
use super::metadata::Metadata;
use super::{MAX_DIMENSIONS, MAX_JSON_BYTES, METADATA_KEY, json};
use crate::error::{Error, Result};
use crate::text::quoted;

/// The unit in which file systems share extents.
pub(crate) const BLOCK: u64 = 4096;

/// The data alignment that the header's padding of spaces achieves.
#[derive(Clone, Copy)]
pub(crate) enum Padding {
    /// The data starts on a multiple of 8, as safetensors has it.
    Canonical,
    /// The data starts at this offset, modulo [`BLOCK`].
    Like(u64),
}

/// The sort key for safetensors' tensor order. Putting the widest dtype first aligns every tensor.
pub(crate) fn canonical_order(name: &str, dtype: Dtype) -> impl Ord {
    (Reverse(dtype), name)
}

/// Serializes the length prefix and header for `tensors`, whose data must follow in this order.
pub(crate) fn header<'a>(
    metadata: Option<&Metadata>,
    tensors: impl Iterator<Item = (&'a str, &'a Spec)>,
    padding: Padding,
) -> Result<Vec<u8>> {
    let mut bytes = vec![0; PREFIX as usize];
    bytes.push(b'{');
    if let Some(metadata) = metadata {
        let _ = write!(bytes, "\"{METADATA_KEY}\":");
        let _ = serde_json::to_writer(&mut bytes, metadata);
        bytes.push(b',');
    }
    let mut end = 0;
    for (name, spec) in tensors {
        check_storable(name, spec)?;
        if spec.dtype.is_block() {
            return Err(holds_no_blocks(format_args!("{} is {}", quoted(name), spec.dtype)));
        }
        let start = end;
        end += spec.nbytes().unwrap_or_default();
        let name = json::string(name);
        let dtype = spec.dtype;
        let shape = serde_json::json!(spec.shape);
        let _ = write!(
            bytes,
            r#"{name}:{{"dtype":"{dtype}","shape":{shape},"data_offsets":[{start},{end}]}},"#
        );
    }
    bytes.pop_if(|last| *last == b',');
    bytes.push(b'}');
    let length = bytes.len() as u64;
    let length = match padding {
        Padding::Canonical => length.next_multiple_of(8),
        Padding::Like(offset) => length + offset.wrapping_sub(length) % BLOCK,
    };
    if length - PREFIX > MAX_JSON_BYTES {
        return Err(Error::invalid(format!(
            "the header would have {length} bytes, over the limit of 100,000,000"
        ))
        .with_hint(
            "write a folder of shards instead, with --max-shard-size, or shorten the metadata",
        ));
    }
    bytes.resize(length as usize, b' ');
    bytes[..PREFIX as usize].copy_from_slice(&(length - PREFIX).to_le_bytes());
    Ok(bytes)
}

/// The error for writing GGUF block types to safetensors. `which` names the tensors.
pub(crate) fn holds_no_blocks(which: impl std::fmt::Display) -> Error {
    Error::invalid(format!("a safetensors file cannot hold the block types of GGUF: {which}"))
        .with_hint("give --dequantize bf16, or f16 or f32; in Python, call .dequantize(\"bf16\")")
}

/// Refuses a tensor that would make its file unreadable.
pub(crate) fn check_storable(name: &str, spec: &Spec) -> Result<()> {
    if name == METADATA_KEY {
        return Err(Error::invalid(format!("a tensor cannot be named {METADATA_KEY}"))
            .with_hint("give it another name"));
    }
    if spec.shape.len() > MAX_DIMENSIONS {
        let name = quoted(name);
        return Err(Error::invalid(format!("{name} has more than {MAX_DIMENSIONS} dimensions")));
    }
    Ok(())
}
