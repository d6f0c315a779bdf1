//! Reading the header of a `.safetensors` file.

use std::borrow::Cow;
use std::collections::HashSet;
use std::fmt;

use serde::Deserialize;
use serde::de::{self, Deserializer, MapAccess, Visitor};

use super::cursor::FINISH_THE_COPY;
use super::dtype::{Dtype, Spec};
use super::json::{self, NotString, Shape};
use super::metadata::{self, Metadata};
use super::{MAX_JSON_BYTES, METADATA_KEY, sniff};
use crate::error::{Defect, Result};
use crate::text::{NameList, counted, quoted};

/// The bytes before the header, which give its length.
pub(crate) const PREFIX: u64 = 8;
/// The most tensor entries that may be written as arrays. serde accepts an entry as a bare array of
/// its three values, as the safetensors crate does. The format has no such entries, and a header
/// full of them would need twice the memory of any other.
const MAX_ARRAY_ENTRIES: usize = 100_000;
const DAMAGED: &str = "the file is damaged or its writer is at fault: download or export it again";

#[derive(Debug)]
pub(crate) struct Header {
    pub metadata: Option<Metadata>,
    /// The tensors, sorted by data offset.
    pub entries: Vec<HeaderEntry>,
    /// Warnings, each worded to follow the file's name.
    pub warnings: Vec<String>,
}

#[derive(Debug)]
pub(crate) struct HeaderEntry {
    pub name: String,
    pub spec: Spec,
    /// The offset of the data from the end of the header.
    pub start: u64,
    pub end: u64,
}

/// The header's length, from the first bytes of a file of `file_length` bytes.
pub(crate) fn length(start: &[u8], file_length: u64) -> Result<u64, Defect> {
    let claimed = start.first_chunk().map(|bytes| u64::from_le_bytes(*bytes));
    let opens_object = start.get(PREFIX as usize).is_none_or(|byte| b"{ \t\r\n\xEF".contains(byte));
    // A valid length can look like any magic number, so sniff only if the length is implausible.
    if !(opens_object && claimed.is_some_and(|length| (1..=MAX_JSON_BYTES).contains(&length)))
        && let Some(foreign) = sniff::foreign(start)
    {
        return Err(foreign);
    }
    let Some(length) = claimed else {
        return Err(truncated(PREFIX - file_length, "at least "));
    };
    if length > MAX_JSON_BYTES && !opens_object {
        return Err(Defect::new("is not a safetensors file: it does not begin with a header")
            .with_hint(
                "look at it with `file` or `head`; a failed download may hold an error message",
            ));
    }
    if length > MAX_JSON_BYTES {
        let message = format!("has a header of {length} bytes, over the limit of 100,000,000");
        return Err(Defect::new(message).with_hint("have its writer split it into shards"));
    }
    if PREFIX + length > file_length {
        return Err(truncated(PREFIX + length - file_length, "at least "));
    }
    Ok(length)
}

fn truncated(missing: u64, qualifier: &str) -> Defect {
    Defect::new(format!("is truncated: {qualifier}{} missing", counted(missing, "byte")))
        .with_hint(FINISH_THE_COPY)
}

/// Parses a header that `data_length` bytes follow.
pub(crate) fn parse(bytes: &[u8], data_length: u64) -> Result<Header, Defect> {
    let header = parse_json(bytes).and_then(|mut header| {
        let end = check_layout(&mut header)?;
        Ok((header, end))
    });
    let (mut header, end) = header.map_err(|error| match error.hint {
        Some(_) => error,
        None => error.with_hint(DAMAGED),
    })?;
    if end > data_length {
        return Err(truncated(end - data_length, ""));
    }
    if end < data_length {
        let extra = counted(data_length - end, "trailing byte");
        header.warnings.push(format!("has {extra} after its last tensor"));
    }
    Ok(header)
}

fn parse_json(mut bytes: &[u8]) -> Result<Header, Defect> {
    let mut warnings = Vec::new();
    if let Some(rest) = bytes.strip_prefix(json::BOM) {
        warnings.push("has a byte order mark (BOM) before its header".to_owned());
        bytes = rest;
    }
    let padding = bytes.iter().rev().take_while(|byte| b"\0 \t\r\n".contains(byte)).count();
    let (bytes, padding) = bytes.split_at(bytes.len() - padding);
    if padding.contains(&0) {
        warnings.push("has a header padded with NUL bytes instead of spaces".to_owned());
    }
    let text = str::from_utf8(bytes)
        .map_err(|cause| Defect::new(format!("has a header that is not UTF-8: {cause}")))?;
    if json::openings(text).filter(|&opening| opening == (b'[', 1)).count() > MAX_ARRAY_ENTRIES {
        return Err(Defect::new("describes more than 100,000 tensors as arrays, not objects"));
    }
    let NotString::<RawHeader<'_>>(raw) = json::parse(text)?;

    let metadata = metadata::Parsed::new(raw.metadata)?;
    warnings.extend(metadata.iter().flat_map(metadata::Parsed::warnings));
    let mut lower_case = NameList::default();
    let mut entries = Vec::with_capacity(raw.entries.len());
    for (name, entry) in raw.entries {
        let dtype = Dtype::from_name(&entry.dtype).ok_or_else(|| {
            let name = quoted(&name);
            let dtype = quoted(&entry.dtype);
            Defect::new(format!("gives tensor {name} the unknown dtype {dtype}"))
                .with_hint(format!("a newer safetfs may know it; this one reads {}", Dtype::list()))
        })?;
        if dtype.name() != entry.dtype {
            lower_case.push(&name);
        }
        let NotString((NotString(start), NotString(end))) = entry.data_offsets;
        entries.push(HeaderEntry { name, spec: Spec::new(dtype, entry.shape.0.0), start, end });
    }
    if !lower_case.is_empty() {
        warnings.push(format!("spells a dtype in lower case, for {lower_case}"));
    }
    Ok(Header { metadata: metadata.map(|parsed| parsed.metadata), entries, warnings })
}

/// Sorts the entries, checks that they tile the data, and returns where they end.
fn check_layout(header: &mut Header) -> Result<u64, Defect> {
    let mut names = HashSet::with_capacity(header.entries.len());
    if let Some(twin) = header.entries.iter().find(|entry| !names.insert(&entry.name)) {
        return Err(Defect::new(format!("has a duplicate tensor name: {}", quoted(&twin.name))));
    }
    header.entries.sort_by_key(|entry| (entry.start, entry.end));

    let mut end = 0;
    let mut last = "";
    let mut gap_bytes = 0;
    let mut after_gap = NameList::default();
    let mut misplaced = NameList::default();
    for entry in &header.entries {
        let wrong_size = |how: Defect| {
            Defect::new(format!("has a wrong size: tensor {} {how}", quoted(&entry.name)))
        };
        let length = entry.end.checked_sub(entry.start).ok_or_else(|| {
            wrong_size(Defect::new("has data_offsets that end before they start"))
        })?;
        entry.spec.check_length(length).map_err(wrong_size)?;
        if entry.start < end && length == 0 {
            misplaced.push(&entry.name);
            continue;
        }
        if entry.start < end {
            let last = quoted(last);
            let name = quoted(&entry.name);
            return Err(Defect::new(format!("has tensors that overlap: {last} and {name}")));
        }
        if entry.start > end {
            gap_bytes += entry.start - end;
            after_gap.push(&entry.name);
        }
        (end, last) = (entry.end, &entry.name);
    }
    if gap_bytes > 0 {
        let bytes = counted(gap_bytes, "unused byte");
        header.warnings.push(format!("has gaps in its data: {bytes} before {after_gap}"));
    }
    if !misplaced.is_empty() {
        header.warnings.push(format!("places empty tensors inside other tensors: {misplaced}"));
    }
    Ok(end)
}

struct RawHeader<'a> {
    metadata: metadata::Raw,
    entries: Vec<(String, RawEntry<'a>)>,
}

#[derive(Deserialize)]
#[serde(expecting = "an object with dtype, shape and data_offsets")]
struct RawEntry<'a> {
    #[serde(borrow)]
    dtype: Cow<'a, str>,
    shape: NotString<Shape>,
    data_offsets: NotString<(NotString<u64>, NotString<u64>)>,
}

impl<'de> Deserialize<'de> for RawHeader<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Collect;
        impl<'de> Visitor<'de> for Collect {
            type Value = RawHeader<'de>;
            fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                formatter.write_str("an object of tensors")
            }
            fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
                let mut metadata = None;
                let mut entries = Vec::new();
                while let Some(key) = map.next_key::<String>()? {
                    if key != METADATA_KEY {
                        let NotString(entry) = json::value_of(&mut map, &key)?;
                        entries.push((key, entry));
                    } else if metadata.replace(json::value_of(&mut map, &key)?).is_some() {
                        return Err(de::Error::duplicate_field(METADATA_KEY));
                    }
                }
                Ok(RawHeader { metadata: metadata.flatten(), entries })
            }
        }
        deserializer.deserialize_map(Collect)
    }
}
