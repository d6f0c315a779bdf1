//! The `__metadata__` of a checkpoint: strings by key, in their order.

use indexmap::IndexMap;
use serde_json::value::RawValue;

use super::json::{self, Members};
use crate::error::{Error, Result, some_of};

pub(crate) type Metadata = IndexMap<String, String>;

/// Where metadata stands among the files of tensors.
pub(crate) const FILE_NAME: &str = "__metadata__.json";

/// Metadata, and the ways in which its JSON departed from the format.
pub(crate) struct Parsed {
    pub metadata: Metadata,
    not_strings: Vec<String>,
    repeated: Vec<String>,
}

impl Parsed {
    /// A value that is not a string becomes its JSON text. Of a repeated key, the last counts.
    pub fn new(members: Members<&RawValue>) -> Result<Self> {
        let mut parsed = Self { metadata: Metadata::new(), not_strings: vec![], repeated: vec![] };
        for (key, raw) in members.0 {
            let value = if raw.get().starts_with('"') {
                json::parse(raw.get())?
            } else {
                parsed.not_strings.push(key.clone());
                json::compact(raw.get())
            };
            if parsed.metadata.insert(key.clone(), value).is_some() {
                parsed.repeated.push(key);
            }
        }
        Ok(parsed)
    }

    pub fn warnings(&self) -> impl Iterator<Item = String> {
        [
            (&self.not_strings, "has metadata values that are not strings, shown as JSON text"),
            (&self.repeated, "repeats metadata keys, of which the last counts"),
        ]
        .into_iter()
        .filter(|(keys, _)| !keys.is_empty())
        .map(|(keys, what)| format!("{what}: {}", some_of(keys)))
    }
}

/// The text of `metadata.json`: one key to a line, for `grep`, `sed` and `diff`.
pub(crate) fn to_file(metadata: Option<&Metadata>) -> String {
    format!("{:#}\n", serde_json::json!(metadata.unwrap_or(&Metadata::new())))
}

/// Parses such a file as a person has edited it. Errors are predicates.
pub(crate) fn from_file(bytes: &[u8]) -> Result<Metadata> {
    let text = json::decode(bytes)?;
    let members = json::parse::<Option<_>>(&text)
        .map_err(|error| error.with_hint(r#"write one JSON object, such as {"format": "pt"}"#))?;
    let parsed = Parsed::new(members.unwrap_or(Members(Vec::new())))?;
    if !parsed.repeated.is_empty() {
        return Err(Error::invalid(format!("repeats keys: {}", some_of(&parsed.repeated)))
            .with_hint("keep one value for each"));
    }
    Ok(parsed.metadata)
}
