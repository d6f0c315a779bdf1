//! The header of a GGUF file.

use std::collections::HashMap;
use std::fmt::{self, Write as _};
use std::ops::Range;

use super::cursor::{Cursor, FINISH_THE_COPY};
use super::dtype::{Dtype, Spec};
use super::metadata::Metadata;
use super::{MAX_JSON_BYTES, json};
use crate::error::{Defect, Unusable};
use crate::text::quoted;

pub(crate) const MAGIC: &[u8] = b"GGUF";
/// The metadata key for a file's number in a split set, counted from 0.
pub(crate) const SPLIT_NUMBER: &str = "split.no";
pub(crate) const SPLIT_COUNT: &str = "split.count";
pub(crate) const SPLIT_TENSORS: &str = "split.tensors.count";
/// The tensor that every model of llama.cpp has.
pub(crate) const EMBEDDING: &str = "token_embd.weight";
/// ComfyUI's files store a convolution flat, and its shape under this key and its name.
pub(crate) const TRUE_SHAPE: &str = "comfy.gguf.orig_shape.";
const MAX_ENTRIES: u64 = 1_000_000;
/// The most dimensions that are accepted. ggml itself allows four.
const MAX_DIMENSIONS: u64 = 8;
const MAX_NESTING: usize = 8;
pub(super) const STRING: u64 = 8;
pub(super) const ARRAY: u64 = 9;

pub(crate) struct Header {
    /// The key-value pairs. A value that is not a string is kept as JSON text.
    pub metadata: Metadata,
    /// The type of each value, and where it is stored with that type.
    pub value_types: HashMap<String, (ValueType, Range<u64>)>,
    /// The tensors, sorted by data offset.
    pub tensors: Vec<TensorInfo>,
}

/// The type of a GGUF metadata value.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ValueType {
    /// The GGUF type id. For an array, it is the id of the elements.
    pub(super) kind: u8,
    pub(super) is_array: bool,
}

impl fmt::Display for ValueType {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        const NAMES: [&str; 13] = [
            "uint8", "int8", "uint16", "int16", "uint32", "int32", "float32", "bool", "string",
            "array", "uint64", "int64", "float64",
        ];
        // An empty array can name any type.
        let name = NAMES.get(usize::from(self.kind)).unwrap_or(&"unknown");
        write!(formatter, "{name}{}", if self.is_array { "[]" } else { "" })
    }
}

pub(crate) struct TensorInfo {
    pub name: String,
    /// The dtype and shape, or the ggml type id if that is unknown.
    pub spec: Result<Spec, u64>,
    /// The offset of the data from the start of the file.
    pub offset: u64,
}

/// Parses the header of a GGUF file of `length` bytes.
pub(crate) fn parse(cursor: &mut Cursor<'_>, length: u64) -> Result<Header, Unusable> {
    cursor.bytes(MAGIC.len() as u64)?;
    check_version(cursor.number(4)? as u32)?;
    let tensor_count = cursor.number(8)?;
    let key_count = cursor.number(8)?;
    if tensor_count.max(key_count) > MAX_ENTRIES {
        return Err(cursor.damage("it claims more than 1,000,000 tensors or keys"));
    }
    let mut metadata = Metadata::default();
    let mut room = MAX_JSON_BYTES as usize;
    let mut value_types = HashMap::new();
    for _ in 0..key_count {
        let key = text(cursor)?;
        let start = cursor.position();
        let (value, kind) = value(cursor, room)?;
        value_types.insert(key.clone(), (kind, start..cursor.position()));
        room = room.saturating_sub(value.len());
        if metadata.insert(&key, value).is_some() {
            return Err(cursor.damage(format_args!("the key {} is there twice", quoted(&key))));
        }
    }
    let mut tensors = (0..tensor_count).map(|_| entry(cursor)).collect::<Result<Vec<_>, _>>()?;
    let alignment = metadata.get("general.alignment").map_or(Some(32), |text| text.parse().ok());
    let alignment: u32 = alignment
        .filter(|&alignment| alignment > 0)
        .ok_or_else(|| cursor.damage("general.alignment is not a positive number"))?;
    let data = cursor.position().next_multiple_of(alignment.into());
    tensors.sort_by_key(|entry| entry.offset);
    place(&mut tensors, data, length)?;
    Ok(Header { metadata: metadata.compacted(), value_types, tensors })
}

/// Reads a type and its value, whose text may be `room` long.
pub(super) fn value(cursor: &mut Cursor<'_>, room: usize) -> Result<(String, ValueType), Unusable> {
    let mut kind = cursor.number(4)?;
    let is_array = kind == ARRAY;
    let mut value = String::new();
    match kind {
        STRING => value = text(cursor)?,
        ARRAY => kind = write_array(cursor, &mut value, (0, room))?,
        _ => write_json(cursor, kind, &mut value, (0, room))?,
    }
    Ok((value, ValueType { kind: kind as u8, is_array }))
}

fn check_version(version: u32) -> Result<(), Defect> {
    match (version, version.swap_bytes()) {
        (2 | 3, _) => Ok(()),
        (_, 1..=3) => Err(Defect::new("is a big-endian GGUF file")
            .with_hint("make it little-endian with `gguf-convert-endian FILE little`")),
        _ => Err(Defect::new(format!("is a GGUF file of version {version}"))
            .with_hint("safetfs reads versions 2 and 3: convert the model again")),
    }
}

fn text(cursor: &mut Cursor<'_>) -> Result<String, Unusable> {
    Ok(String::from_utf8_lossy(cursor.counted(8)?).into_owned())
}

/// Reads one value and appends it to `out` as JSON. `depth` counts the enclosing arrays, and `room`
/// limits the length of `out`.
fn write_json(
    cursor: &mut Cursor<'_>,
    kind: u64,
    out: &mut String,
    (depth, room): (usize, usize),
) -> Result<(), Unusable> {
    let _ = match kind {
        0 => write!(out, "{}", cursor.number(1)?),
        1 => write!(out, "{}", i8::from_le_bytes(cursor.array()?)),
        2 => write!(out, "{}", cursor.number(2)?),
        3 => write!(out, "{}", i16::from_le_bytes(cursor.array()?)),
        4 => write!(out, "{}", cursor.number(4)?),
        5 => write!(out, "{}", i32::from_le_bytes(cursor.array()?)),
        6 => out.write_str(&json::float(f32::from_le_bytes(cursor.array()?))),
        7 => write!(out, "{}", cursor.number(1)? != 0),
        STRING => out.write_str(&json::string(&text(cursor)?)),
        ARRAY if depth < MAX_NESTING => {
            write_array(cursor, out, (depth, room))?;
            Ok(())
        }
        ARRAY => return Err(cursor.damage("its arrays are nested more than 8 deep")),
        10 => write!(out, "{}", cursor.number(8)?),
        11 => write!(out, "{}", i64::from_le_bytes(cursor.array()?)),
        12 => out.write_str(&json::float(f64::from_le_bytes(cursor.array()?))),
        _ => return Err(cursor.damage(format_args!("a value has the unknown type {kind}"))),
    };
    if out.len() > room {
        return Err(Defect::new("has metadata of more than 100,000,000 bytes as text")
            .with_hint("that is the limit: write it again with less")
            .into());
    }
    Ok(())
}

/// Reads an array and appends it to `out` as JSON. Returns the type id of its elements.
fn write_array(
    cursor: &mut Cursor<'_>,
    out: &mut String,
    (depth, room): (usize, usize),
) -> Result<u64, Unusable> {
    let kind = cursor.number(4)?;
    let count = cursor.number(8)?;
    cursor.check_room(count)?;
    out.push('[');
    for number in 0..count {
        out.extend((number > 0).then_some(','));
        write_json(cursor, kind, out, (depth + 1, room))?;
    }
    out.push(']');
    Ok(kind)
}

/// Reads the description of a tensor. Its offset is still from the start of the data.
fn entry(cursor: &mut Cursor<'_>) -> Result<TensorInfo, Unusable> {
    let name = text(cursor)?;
    let rank = cursor.number(4)?;
    if rank > MAX_DIMENSIONS {
        return Err(cursor.damage(format_args!("{} has {rank} dimensions", quoted(&name))));
    }
    let mut shape = (0..rank).map(|_| cursor.number(8)).collect::<Result<Vec<_>, _>>()?;
    shape.reverse();
    let kind = cursor.number(4)?;
    let offset = cursor.number(8)?;
    let spec = Dtype::from_ggml(kind).map(|dtype| Spec::new(dtype, shape)).ok_or(kind);
    if let Ok(spec) = &spec {
        let row = spec.shape.last().copied().unwrap_or(1);
        if spec.dtype.bytes_of(row).and(spec.nbytes()).is_none() {
            let name = quoted(&name);
            return Err(cursor.damage(format_args!("{name} cannot be {spec}")));
        }
    }
    Ok(TensorInfo { name, spec, offset })
}

/// Makes the offsets count from the start of the file, and checks them.
fn place(tensors: &mut [TensorInfo], data: u64, length: u64) -> Result<(), Defect> {
    let mut end = 0;
    for TensorInfo { name, spec, offset } in tensors {
        let size = spec.as_ref().ok().and_then(Spec::nbytes).unwrap_or(0);
        *offset = offset.saturating_add(data);
        if size > 0 && *offset < end {
            return Err(Defect::new(format!(
                "is damaged: {} overlaps another tensor",
                quoted(name)
            ))
            .with_hint("download or copy it again"));
        }
        end = if size > 0 { offset.saturating_add(size) } else { end };
    }
    if end > length {
        let message = format!("is truncated: {} bytes missing", end - length);
        return Err(Defect::new(message).with_hint(FINISH_THE_COPY));
    }
    Ok(())
}
