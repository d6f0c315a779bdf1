//! What every JSON input shares: its limits, its text encodings and its error messages.

use std::borrow::Cow;
use std::fmt;
use std::marker::PhantomData;

use serde::de::{self, Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};

use super::{MAX_DIMENSIONS, MAX_JSON_BYTES};
use crate::error::{Error, Result, printable, quoted};

const MAX_DEPTH: usize = 128;
pub(crate) const BOM: &[u8] = b"\xEF\xBB\xBF";

/// Refuses a length over the limit, before anything is allocated for it.
pub(crate) fn check_length(length: u64) -> Result<()> {
    if length > MAX_JSON_BYTES {
        return Err(Error::invalid(format!(
            "has {length} bytes of JSON, over the limit of 100,000,000"
        )));
    }
    Ok(())
}

/// The text of a file as editors save it: UTF-8 or UTF-16, with or without a BOM.
pub(crate) fn decode(bytes: &[u8]) -> Result<Cow<'_, str>> {
    let utf16 = |bytes: &[u8], unit: fn([u8; 2]) -> u16| {
        let (pairs, rest) = bytes.as_chunks::<2>();
        let text: Result<String, _> = char::decode_utf16(pairs.iter().copied().map(unit)).collect();
        text.ok().filter(|_| rest.is_empty()).map(Cow::Owned)
    };
    match bytes {
        [0xFF, 0xFE, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xFE, 0xFF, rest @ ..] => utf16(rest, u16::from_be_bytes),
        [1..=0x7F, 0, ..] => utf16(bytes, u16::from_le_bytes),
        [0, 1..=0x7F, ..] => utf16(bytes, u16::from_be_bytes),
        _ => str::from_utf8(bytes.strip_prefix(BOM).unwrap_or(bytes)).ok().map(Cow::Borrowed),
    }
    .ok_or_else(|| Error::invalid("is not UTF-8 or UTF-16 text").with_hint("save it as UTF-8"))
}

/// The bytes of `text` that are outside strings, with their positions.
fn structure(text: &str) -> impl Iterator<Item = (usize, u8)> {
    let (mut in_string, mut escaped) = (false, false);
    text.bytes().enumerate().filter(move |&(_, byte)| {
        let was_in_string = in_string;
        in_string ^= byte == b'"' && !escaped;
        escaped = was_in_string && byte == b'\\' && !escaped;
        !was_in_string && !in_string
    })
}

/// Parses `text`. Errors are predicates.
pub(crate) fn parse<'a, T: Deserialize<'a>>(text: &'a str) -> Result<T> {
    // serde_json's own limit does not cover the values that it skips.
    let mut depth = 0_usize;
    for (_, byte) in structure(text) {
        match byte {
            b'[' | b'{' if depth == MAX_DEPTH => {
                return Err(Error::invalid(format!("has JSON nested over {MAX_DEPTH} deep")));
            }
            b'[' | b'{' => depth += 1,
            b']' | b'}' => depth = depth.saturating_sub(1),
            _ => {}
        }
    }
    serde_json::from_str(text).map_err(|cause| {
        let what = if cause.is_data() { "has unexpected JSON" } else { "has invalid JSON" };
        let cause: String = cause.to_string().chars().take(600).collect();
        Error::invalid(format!("{what}: {}", printable(&cause)))
    })
}

/// Valid JSON `text` without the whitespace between its tokens. Numbers keep their spelling.
pub(crate) fn compact(text: &str) -> String {
    let (mut out, mut kept) = (String::with_capacity(text.len()), 0);
    for (at, _) in structure(text).filter(|(_, byte)| byte.is_ascii_whitespace()) {
        out.push_str(&text[kept..at]);
        kept = at + 1;
    }
    out + &text[kept..]
}

/// `text` as a JSON string.
pub(crate) fn string(text: &str) -> String {
    serde_json::Value::from(text).to_string()
}

/// Reads the value of `key`, and names that key if it fails.
pub(crate) fn value_of<'de, A: MapAccess<'de>, T: Deserialize<'de>>(
    map: &mut A,
    key: &str,
) -> Result<T, A::Error> {
    map.next_value().map_err(|cause| de::Error::custom(format!("{}: {cause}", quoted(key))))
}

/// An object's members in order, repeated keys included: a map would hide those.
pub(crate) struct Members<T>(pub Vec<(String, T)>);

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Members<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Collect<T>(PhantomData<T>);
        impl<'de, T: Deserialize<'de>> Visitor<'de> for Collect<T> {
            type Value = Members<T>;
            fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                formatter.write_str("an object")
            }
            fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
                let mut members = Vec::new();
                while let Some(key) = map.next_key::<String>()? {
                    let value = value_of(&mut map, &key)?;
                    members.push((key, value));
                }
                Ok(Members(members))
            }
        }
        deserializer.deserialize_map(Collect(PhantomData))
    }
}

/// A shape, refused at the first dimension too many.
pub(crate) struct Shape(pub Vec<u64>);

impl<'de> Deserialize<'de> for Shape {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Collect;
        impl<'de> Visitor<'de> for Collect {
            type Value = Shape;
            fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                formatter.write_str("a shape such as [2, 3]")
            }
            fn visit_seq<A: SeqAccess<'de>>(self, mut sizes: A) -> Result<Shape, A::Error> {
                let mut shape = Vec::new();
                while let Some(size) = sizes.next_element()? {
                    if shape.len() == MAX_DIMENSIONS {
                        let limit = format!("more than {MAX_DIMENSIONS} dimensions");
                        return Err(de::Error::custom(limit));
                    }
                    shape.push(size);
                }
                Ok(Shape(shape))
            }
        }
        deserializer.deserialize_seq(Collect)
    }
}
