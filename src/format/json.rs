//! What every JSON input shares: its limits, its text encodings and its error messages.

use std::borrow::Cow;
use std::fmt;
use std::marker::PhantomData;

use encoding_rs::{Encoding, UTF_8};
use serde::de::value::{MapAccessDeserializer, SeqAccessDeserializer};
use serde::de::{self, Deserialize, Deserializer, IntoDeserializer, MapAccess, SeqAccess, Visitor};

use super::{MAX_DIMENSIONS, MAX_JSON_BYTES};
use crate::error::{Defect, Result};
use crate::text::{printable, quoted, shortened};

const MAX_DEPTH: usize = 128;
pub(crate) const BOM: &[u8] = b"\xEF\xBB\xBF";

/// Refuses a length over the limit, before anything is allocated for it.
pub(crate) fn check_length(length: u64) -> Result<(), Defect> {
    if length > MAX_JSON_BYTES {
        return Err(Defect::new(format!(
            "has {length} bytes of JSON, over the limit of 100,000,000"
        )));
    }
    Ok(())
}

/// The text of a file as editors save it: UTF-8, or the encoding that its BOM names.
pub(crate) fn decode(bytes: &[u8]) -> Result<Cow<'_, str>, Defect> {
    let (encoding, bom_length) = Encoding::for_bom(bytes).unwrap_or((UTF_8, 0));
    encoding
        .decode_without_bom_handling_and_without_replacement(&bytes[bom_length..])
        .ok_or_else(|| Defect::new("is not UTF-8 or UTF-16 text").with_hint("save it as UTF-8"))
}

/// The bytes of `text` that are outside strings, with their positions.
pub(super) fn structure(text: &str) -> impl Iterator<Item = (usize, u8)> {
    let mut in_string = false;
    let mut escaped = false;
    text.bytes().enumerate().filter(move |&(_, byte)| {
        let was_in_string = in_string;
        in_string ^= byte == b'"' && !escaped;
        escaped = was_in_string && byte == b'\\' && !escaped;
        !was_in_string && !in_string
    })
}

/// Yields each opening bracket or brace, with its nesting depth.
pub(crate) fn openings(text: &str) -> impl Iterator<Item = (u8, usize)> {
    let mut depth = 0_usize;
    structure(text).filter_map(move |(_, byte)| {
        let around = depth;
        match byte {
            b'[' | b'{' => depth += 1,
            b']' | b'}' => depth = depth.saturating_sub(1),
            _ => {}
        }
        (depth > around).then_some((byte, around))
    })
}

/// Parses JSON `text`, with a limit on nesting and on the length of error messages.
pub(crate) fn parse<'a, T: Deserialize<'a>>(text: &'a str) -> Result<T, Defect> {
    // serde_json's own limit does not cover the values that it skips.
    if openings(text).any(|(_, around)| around == MAX_DEPTH) {
        return Err(Defect::new(format!("has JSON nested over {MAX_DEPTH} deep")));
    }
    serde_json::from_str(text).map_err(|cause| {
        let what = if cause.is_data() { "has unexpected JSON" } else { "has invalid JSON" };
        let cause: String = cause.to_string().chars().take(600).collect();
        Defect::new(format!("{what}: {}", printable(&cause)))
    })
}

/// Valid JSON `text` without the whitespace between its tokens. Numbers keep their spelling.
pub(crate) fn compact(text: &str) -> String {
    let mut out = String::with_capacity(text.len());
    let mut kept = 0;
    for (at, _) in structure(text).filter(|(_, byte)| byte.is_ascii_whitespace()) {
        out.push_str(&text[kept..at]);
        kept = at + 1;
    }
    out + &text[kept..]
}

/// `text` as a JSON string.
pub(crate) fn string(text: &str) -> String {
    serde_json::to_string(text).unwrap_or_default()
}

/// The shortest text that round-trips `number`. Infinities and NaN are spelt as Python's `json`
/// does.
pub(crate) fn float(number: impl serde::Serialize + Into<f64> + Copy) -> String {
    match number.into() {
        f64::INFINITY => "Infinity".to_owned(),
        f64::NEG_INFINITY => "-Infinity".to_owned(),
        other if other.is_nan() => "NaN".to_owned(),
        _ => serde_json::to_string(&number).unwrap_or_default(),
    }
}

/// Reads the value of `key`, and names that key if it fails.
pub(crate) fn value_of<'de, A: MapAccess<'de>, T: Deserialize<'de>>(
    map: &mut A,
    key: &str,
) -> Result<T, A::Error> {
    map.next_value().map_err(|cause| de::Error::custom(format!("{}: {cause}", quoted(key))))
}

/// Deserializes a `T` that is never a JSON string, keeping errors short. serde would quote a whole
/// misplaced string, at up to six bytes per input byte, so `T` sees only the string's start.
pub(crate) struct NotString<T>(pub T);

impl<'de, T: Deserialize<'de>> Deserialize<'de> for NotString<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Forward<T>(PhantomData<T>);
        impl<'de, T: Deserialize<'de>> Visitor<'de> for Forward<T> {
            type Value = T;
            fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                formatter.write_str("a value")
            }
            fn visit_str<E: de::Error>(self, text: &str) -> Result<T, E> {
                T::deserialize(shortened(text, 40).into_deserializer())
            }
            fn visit_unit<E: de::Error>(self) -> Result<T, E> {
                T::deserialize(().into_deserializer())
            }
            fn visit_bool<E: de::Error>(self, value: bool) -> Result<T, E> {
                T::deserialize(value.into_deserializer())
            }
            fn visit_u64<E: de::Error>(self, value: u64) -> Result<T, E> {
                T::deserialize(value.into_deserializer())
            }
            fn visit_i64<E: de::Error>(self, value: i64) -> Result<T, E> {
                T::deserialize(value.into_deserializer())
            }
            fn visit_f64<E: de::Error>(self, value: f64) -> Result<T, E> {
                T::deserialize(value.into_deserializer())
            }
            fn visit_seq<A: SeqAccess<'de>>(self, items: A) -> Result<T, A::Error> {
                T::deserialize(SeqAccessDeserializer::new(items))
            }
            fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<T, A::Error> {
                T::deserialize(MapAccessDeserializer::new(map))
            }
        }
        deserializer.deserialize_any(Forward(PhantomData)).map(Self)
    }
}

/// Takes an object's members one at a time, repeated keys included: a map would hide those.
pub(crate) trait Collector<'de>: Default {
    type Value: Deserialize<'de>;

    fn add(&mut self, key: &str, value: Self::Value) -> Result<(), Defect>;
}

/// A collector that has been given all of an object, or the first error that it returned.
pub(crate) struct Collected<C>(pub Result<C, Defect>);

impl<'de, C: Collector<'de>> Deserialize<'de> for Collected<C> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Collect<C>(C);
        impl<'de, C: Collector<'de>> Visitor<'de> for Collect<C> {
            type Value = Collected<C>;
            fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                formatter.write_str("an object")
            }
            fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self::Value, A::Error> {
                let mut added = Ok(());
                while let Some(key) = map.next_key::<String>()? {
                    let value = value_of(&mut map, &key)?;
                    added = added.and_then(|()| self.0.add(&key, value));
                }
                Ok(Collected(added.map(|()| self.0)))
            }
        }
        deserializer.deserialize_map(Collect(C::default()))
    }
}

/// A shape. Parsing stops with an error as soon as it exceeds `MAX_DIMENSIONS`.
pub(crate) struct Shape(pub Box<[u64]>);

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
                while let Some(NotString(size)) = sizes.next_element()? {
                    if shape.len() == MAX_DIMENSIONS {
                        let limit = format!("more than {MAX_DIMENSIONS} dimensions");
                        return Err(de::Error::custom(limit));
                    }
                    shape.push(size);
                }
                Ok(Shape(shape.into()))
            }
        }
        deserializer.deserialize_seq(Collect)
    }
}
