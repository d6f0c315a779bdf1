//! Writing the values of a GGUF file's metadata.

use serde_json::Value as Json;

use super::cursor::Cursor;
use super::gguf::{self, ARRAY, STRING, ValueType};
use crate::error::{Result, Unusable};

const UINT16: u8 = 2;
const UINT32: u8 = 4;
const INT32: u8 = 5;
const FLOAT32: u8 = 6;
const BOOL: u8 = 7;
/// How the keys end that llama.cpp reads as floats, though people write whole numbers for them.
const OF_FLOATS: [&str; 8] =
    ["factor", "freq_base", "freq_base_swa", "epsilon", "scale", "softcapping", "temp", "_p"];

/// A value as it is stored, beginning with its type.
#[derive(Clone, PartialEq)]
pub(crate) struct Value(Vec<u8>);

/// A list of strings as it is stored.
#[derive(Default)]
pub(crate) struct Texts {
    bytes: Vec<u8>,
    count: usize,
}

pub(crate) fn push_text(bytes: &mut Vec<u8>, text: &str) {
    bytes.extend((text.len() as u64).to_le_bytes());
    bytes.extend(text.as_bytes());
}

impl Texts {
    pub fn push(&mut self, text: &str) {
        push_text(&mut self.bytes, text);
        self.count += 1;
    }

    pub fn iter(&self) -> impl Iterator<Item = &str> {
        let mut rest = &self.bytes[..];
        std::iter::from_fn(move || {
            let (length, after) = rest.split_first_chunk()?;
            rest = after;
            str::from_utf8(rest.split_off(..u64::from_le_bytes(*length) as usize)?).ok()
        })
    }
}

impl Value {
    fn one(kind: u8, bytes: &[u8]) -> Self {
        Self([&[kind, 0, 0, 0], bytes].concat())
    }

    fn list(kind: u8, count: usize, bytes: &[u8]) -> Self {
        Self(
            [&[ARRAY as u8, 0, 0, 0, kind, 0, 0, 0][..], &(count as u64).to_le_bytes(), bytes]
                .concat(),
        )
    }

    pub fn integers(all: impl AsRef<[i32]>) -> Self {
        Self::list(INT32, all.as_ref().len(), bytemuck::cast_slice(all.as_ref()))
    }

    pub fn floats(all: impl AsRef<[f32]>) -> Self {
        Self::list(FLOAT32, all.as_ref().len(), bytemuck::cast_slice(all.as_ref()))
    }

    /// The value of this type that `text` stands for in metadata, if there is one.
    pub fn parse(text: &str, ValueType { kind, is_array }: ValueType) -> Option<Self> {
        if u64::from(kind) == STRING && !is_array {
            return Some(text.into());
        }
        let json: Json = serde_json::from_str(text).ok()?;
        let items = if is_array { json.as_array()? } else { std::slice::from_ref(&json) };
        let mut bytes = Vec::new();
        items.iter().try_for_each(|item| push_item(&mut bytes, kind, item))?;
        Some(if is_array { Self::list(kind, items.len(), &bytes) } else { Self::one(kind, &bytes) })
    }

    /// Its text in metadata, and its type.
    pub fn read(&self) -> Result<(String, ValueType), Unusable> {
        let fetch = |offset: u64, buffer: &mut [u8]| {
            buffer.copy_from_slice(&self.0[offset as usize..][..buffer.len()]);
            Ok(())
        };
        gguf::value(
            &mut Cursor::new(&fetch, self.0.len() as u64, "value"),
            super::MAX_JSON_BYTES as usize,
        )
    }

    pub fn into_bytes(self) -> Vec<u8> {
        self.0
    }
}

fn push_item(bytes: &mut Vec<u8>, kind: u8, item: &Json) -> Option<()> {
    let whole = || item.as_number()?.as_i128();
    match kind {
        0 => bytes.extend(u8::try_from(whole()?).ok()?.to_le_bytes()),
        1 => bytes.extend(i8::try_from(whole()?).ok()?.to_le_bytes()),
        UINT16 => bytes.extend(u16::try_from(whole()?).ok()?.to_le_bytes()),
        3 => bytes.extend(i16::try_from(whole()?).ok()?.to_le_bytes()),
        UINT32 => bytes.extend(u32::try_from(whole()?).ok()?.to_le_bytes()),
        INT32 => bytes.extend(i32::try_from(whole()?).ok()?.to_le_bytes()),
        FLOAT32 => {
            bytes.extend(Some(item.as_f64()? as f32).filter(|it| it.is_finite())?.to_le_bytes());
        }
        BOOL => bytes.push(item.as_bool()?.into()),
        8 => push_text(bytes, item.as_str()?),
        10 => bytes.extend(item.as_u64()?.to_le_bytes()),
        11 => bytes.extend(item.as_i64()?.to_le_bytes()),
        12 => bytes.extend(item.as_f64()?.to_le_bytes()),
        _ => return None,
    }
    Some(())
}

impl ValueType {
    /// The type for a key that has none yet: the one that llama.cpp gives such keys and values.
    pub fn guess(key: &str, text: &str) -> Self {
        let string = Self { kind: STRING as u8, is_array: false };
        let is_number =
            ["alignment", "file_type", "quantization_version"].iter().any(|it| key.ends_with(it));
        let is_text = (key.starts_with("general.")
            && !key.contains(".sampling.")
            && !is_number
            && !text.starts_with('['))
            || (key.starts_with("tokenizer.chat_template") && !key.ends_with("templates"));
        let Some(json) = serde_json::from_str::<Json>(text).ok().filter(|_| !is_text) else {
            return string;
        };
        let is_array = json.is_array();
        let kinds: &[u8] = match &json {
            _ if OF_FLOATS.iter().any(|ending| key.ends_with(ending)) => &[FLOAT32],
            Json::Array(_) => &[STRING as u8, BOOL, INT32, 11, FLOAT32],
            _ => &[BOOL, UINT32, INT32, 10, 11, FLOAT32],
        };
        let mut types = kinds.iter().map(|&kind| Self { kind, is_array });
        types.find(|&it| Value::parse(text, it).is_some()).unwrap_or(string)
    }
}

impl From<&str> for Value {
    fn from(text: &str) -> Self {
        let mut value = Self::one(STRING as u8, &[]);
        push_text(&mut value.0, text);
        value
    }
}

impl From<Texts> for Value {
    fn from(texts: Texts) -> Self {
        Self::list(STRING as u8, texts.count, &texts.bytes)
    }
}

impl From<bool> for Value {
    fn from(flag: bool) -> Self {
        Self::one(BOOL, &[flag.into()])
    }
}

macro_rules! from_numbers {
    ($($number:ty: $kind:ident),*) => {$(
        impl From<$number> for Value {
            fn from(number: $number) -> Self {
                Self::one($kind, &number.to_le_bytes())
            }
        }
    )*};
}

from_numbers!(u16: UINT16, u32: UINT32, i32: INT32, f32: FLOAT32);
