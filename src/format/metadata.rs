//! The `__metadata__` of a checkpoint: strings by key, in their order.

use std::collections::HashSet;
use std::sync::Arc;

use serde_json::value::RawValue;

use super::json::{self, Collected, Collector, NotString};
use super::string_map::StringMap;
use crate::error::{Defect, Result};
use crate::text::NameList;

pub(crate) type Metadata = StringMap;

/// The name of the file that holds the metadata in a folder of tensor files.
pub(crate) const FILE_NAME: &str = "__metadata__.json";

/// Metadata, and the ways in which its JSON departed from the format.
#[derive(Default)]
pub(crate) struct Parsed {
    pub metadata: Metadata,
    not_strings: NameList,
    repeated: NameList,
}

/// The JSON of metadata, which may be `null`.
pub(crate) type Raw = Option<NotString<Collected<Parsed>>>;

impl<'de> Collector<'de> for Parsed {
    type Value = &'de RawValue;

    /// Adds a pair. A value that is not a string becomes its JSON text, and the last duplicate
    /// wins.
    fn add(&mut self, key: &str, raw: &RawValue) -> Result<(), Defect> {
        let value = if raw.get().starts_with('"') {
            json::parse(raw.get())?
        } else {
            self.not_strings.push(key);
            json::compact(raw.get())
        };
        if self.metadata.insert(key, value).is_some() {
            self.repeated.push(key);
        }
        Ok(())
    }
}

impl Parsed {
    pub fn new(raw: Raw) -> Result<Option<Self>, Defect> {
        let Some(NotString(Collected(parsed))) = raw else { return Ok(None) };
        parsed.map(|parsed| Some(Self { metadata: parsed.metadata.compacted(), ..parsed }))
    }

    pub fn warnings(&self) -> impl Iterator<Item = String> {
        [
            (&self.not_strings, "has metadata values that are not strings, shown as JSON text"),
            (&self.repeated, "repeats metadata keys, of which the last counts"),
        ]
        .into_iter()
        .filter(|(keys, _)| !keys.is_empty())
        .map(|(keys, what)| format!("{what}: {keys}"))
    }
}

/// A change to the merged metadata of all shards, which can be replayed on each shard's metadata.
pub(crate) struct MetadataChange<'a> {
    old: Option<&'a Arc<Metadata>>,
    new: Option<&'a Arc<Metadata>>,
    /// The keys that are new or have a new value.
    set: Vec<(&'a str, &'a str)>,
}

impl<'a> MetadataChange<'a> {
    /// The difference between `old` and `new`. `keys_set` count as changed, even if they have their
    /// old values.
    pub fn between(
        old: Option<&'a Arc<Metadata>>,
        new: Option<&'a Arc<Metadata>>,
        keys_set: &[String],
    ) -> Self {
        let keys_set: HashSet<_> = keys_set.iter().map(String::as_str).collect();
        let pairs = new.filter(|_| !is_shared(old, new)).into_iter().flat_map(|new| new.iter());
        let set = pairs.filter(|&(key, value)| {
            keys_set.contains(key) || old.and_then(|old| old.get(key)) != Some(value)
        });
        Self { old, new, set: set.collect() }
    }

    /// Applies the change to `own`, the metadata of one of the files that were merged.
    pub fn apply(&self, own: Option<&Arc<Metadata>>) -> Option<Arc<Metadata>> {
        if is_shared(self.old, self.new) {
            return own.cloned();
        }
        if is_shared(self.old, own) {
            return self.new.cloned();
        }
        let new = self.new?;
        let mut result = Metadata::default();
        let kept = own.into_iter().flat_map(|own| own.iter());
        for (key, value) in kept.filter(|(key, _)| new.get(key).is_some()) {
            result.insert(key, value);
        }
        for (key, value) in &self.set {
            result.insert(key, value);
        }
        (!result.is_empty() || own.is_some_and(|own| own.is_empty())).then(|| result.into())
    }
}

fn is_shared(left: Option<&Arc<Metadata>>, right: Option<&Arc<Metadata>>) -> bool {
    left.map(Arc::as_ptr) == right.map(Arc::as_ptr)
}

/// The text of `metadata.json`: one key to a line, for `grep`, `sed` and `diff`.
pub(crate) fn to_file(metadata: Option<&Metadata>) -> String {
    let text = serde_json::to_string_pretty(metadata.unwrap_or(&Metadata::default()));
    let mut text = text.unwrap_or_default() + "\n";
    text.shrink_to_fit();
    text
}

/// Parses a metadata file that a user may have edited.
pub(crate) fn from_file(bytes: &[u8]) -> Result<Metadata, Defect> {
    let text = json::decode(bytes)?;
    let raw = json::parse(&text)
        .map_err(|error| error.with_hint(r#"write one JSON object, such as {"format": "pt"}"#))?;
    let parsed = Parsed::new(raw)?.unwrap_or_default();
    if !parsed.repeated.is_empty() {
        return Err(Defect::new(format!("repeats keys: {}", parsed.repeated))
            .with_hint("keep one value for each"));
    }
    Ok(parsed.metadata)
}

/// The metadata key under which `torch.distributed.checkpoint` keeps an object with a member for
/// each tensor. It cannot read a file in which a tensor has no member.
pub(crate) const BY_TENSOR: &str = "DCP_SHARDING_INFO";
