//! `model.safetensors.index.json`.

use std::fmt::{Display, Write as _};
use std::path::{Component, Path, PathBuf};

use indexmap::IndexSet;
use serde::Deserialize;
use serde_json::value::RawValue;

use super::json::{self, Collected, Collector, NotString};
use super::members::Members;
use super::string_map::StringMap;
use crate::error::{Defect, Result};
use crate::text::quoted;

pub(crate) const EXTENSION: &str = ".safetensors";
const SHORT_EXTENSION: &str = ".sft";
pub(crate) const INDEX_EXTENSION: &str = ".safetensors.index.json";
/// The most shards in an index. Each is held open, and Linux allows about this many descriptors.
const MAX_SHARDS: usize = 1_000_000;
const REPAIR: &str = "repair the index, or give the shard files themselves";

/// `.safetensors` or `.sft`, if the name ends in one.
pub(crate) fn extension_of(file_name: &str) -> Option<&'static str> {
    [EXTENSION, SHORT_EXTENSION].into_iter().find(|extension| file_name.ends_with(extension))
}

#[derive(Debug, Default)]
pub(crate) struct ShardIndex {
    /// The sorted shard paths, relative to the index's folder and inside it.
    pub shards: IndexSet<PathBuf>,
    /// For each tensor, one of `shards`.
    pub tensors: StringMap,
    pub own: OwnKeys,
}

/// Every member of an index except `weight_map`. Values are JSON text, so numbers keep their
/// spelling.
#[derive(Clone, Debug, Default)]
pub(crate) struct OwnKeys {
    metadata: StringMap,
    others: StringMap,
}

impl<'de> Collector<'de> for OwnKeys {
    type Value = &'de RawValue;

    fn add(&mut self, key: &str, value: &RawValue) -> Result<(), Defect> {
        match key {
            "weight_map" => {}
            "metadata" => self.metadata = Members::parse(value.get()).unwrap_or_default(),
            _ => drop(self.others.insert(key, json::compact(value.get()))),
        }
        Ok(())
    }
}

impl ShardIndex {
    /// The position in `shards` of the shard that the index lists for a tensor.
    pub fn shard_of(&self, name: &str) -> Option<usize> {
        self.shards.get_index_of(Path::new(self.tensors.get(name)?))
    }
}

impl Collector<'_> for ShardIndex {
    type Value = String;

    fn add(&mut self, name: &str, file: String) -> Result<(), Defect> {
        let path = inside_folder(&file).ok_or_else(|| {
            let file = quoted(&file);
            Defect::new(format!("has a shard path that leaves its folder: {file}"))
                .with_hint("move the shard beside the index, and list it by its file name")
        })?;
        let earlier = self.tensors.insert(name, path.to_string_lossy());
        if earlier.is_some_and(|earlier| Path::new(&earlier) != path) {
            let message = format!("has a duplicate tensor name: {}", quoted(name));
            return Err(Defect::new(message).with_hint(REPAIR));
        }
        self.shards.insert(path);
        if self.shards.len() > MAX_SHARDS {
            return Err(Defect::new("names more than 1,000,000 shards").with_hint(REPAIR));
        }
        Ok(())
    }
}

/// Parses an index.
pub(crate) fn parse(bytes: &[u8]) -> Result<ShardIndex, Defect> {
    #[derive(Deserialize)]
    #[serde(expecting = "an object with a weight_map")]
    struct Raw {
        weight_map: Option<NotString<Collected<ShardIndex>>>,
    }

    let text = json::decode(bytes)?;
    let NotString::<Raw>(raw) = json::parse(&text).map_err(|error| error.with_hint(REPAIR))?;
    let NotString(Collected(index)) = raw.weight_map.ok_or_else(|| {
        Defect::new("is JSON, but not a shard index: it has no \"weight_map\"")
            .with_hint("give a .safetensors file, its index, or the model's folder")
    })?;
    let mut index = index?;
    index.shards.sort_unstable();
    if let Ok(Collected(own)) = json::parse(&text) {
        index.own = own?;
    }
    Ok(index)
}

/// Serializes an index. It always has `metadata`, which transformers requires.
///
/// `values` holds the tensors' total element count when `own` was read, and now. `total_parameters`
/// leaves out buffers, which a file does not mark, so it is adjusted by the difference.
pub(crate) fn to_file<'a>(
    homes: impl IntoIterator<Item = (&'a str, &'a str)>,
    own: &OwnKeys,
    total_size: u64,
    values: [u64; 2],
) -> String {
    let mut metadata = own.metadata.clone();
    metadata.insert("total_size", total_size.to_string());
    if let Some(old) = metadata.get("total_parameters").and_then(|old| old.parse::<u64>().ok()) {
        let new = old.saturating_add(values[1]).checked_sub(values[0]).unwrap_or(values[1]);
        metadata.insert("total_parameters", new.to_string());
    }
    let homes: std::collections::BTreeMap<_, _> = homes.into_iter().collect();
    let homes = object(homes.into_iter().map(|(name, file)| (name, json::string(file))), "  ");
    let metadata = object(metadata.iter(), "  ");
    let members = [("metadata", &*metadata)].into_iter().chain(own.others.iter());
    object(members.chain([("weight_map", &*homes)]), "") + "\n"
}

/// Formats a JSON object with one member to a line. The values are JSON text.
fn object<'a>(members: impl Iterator<Item = (&'a str, impl Display)>, indent: &str) -> String {
    let mut text = "{".to_owned();
    for (key, value) in members {
        let comma = if text.len() > 1 { "," } else { "" };
        let _ = write!(text, "{comma}\n{indent}  {}: {value}", json::string(key));
    }
    let _ = write!(text, "\n{indent}}}");
    text
}

/// Normalizes a relative path, or returns `None` if it leaves its folder. Only the text is checked,
/// because the shards in a Hugging Face cache are symlinks to elsewhere.
pub(crate) fn inside_folder(file: &str) -> Option<PathBuf> {
    let parts = Path::new(file).components().filter(|part| *part != Component::CurDir);
    let path: PathBuf = parts.collect();
    let is_plain = path.components().all(|part| matches!(part, Component::Normal(_)));
    (is_plain && path.file_name().is_some() && !file.contains('\0')).then_some(path)
}
