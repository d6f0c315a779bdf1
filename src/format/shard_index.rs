//! `model.safetensors.index.json`, and the names of shards.

use std::path::{Component, Path, PathBuf};

use indexmap::IndexMap;
use serde::Deserialize;

use super::json::{self, Members};
use crate::error::{Error, Result, quoted};

pub(crate) const EXTENSION: &str = ".safetensors";
pub(crate) const INDEX_EXTENSION: &str = ".safetensors.index.json";

#[derive(Debug)]
pub(crate) struct ShardIndex {
    /// Relative to the index's folder and inside it, sorted.
    pub shards: Vec<PathBuf>,
    /// For each tensor, its place in `shards`.
    pub tensors: IndexMap<String, usize>,
}

/// Parses an index. Errors are predicates.
pub(crate) fn parse(bytes: &[u8]) -> Result<ShardIndex> {
    #[derive(Deserialize)]
    #[serde(expecting = "an object with a weight_map")]
    struct Raw {
        weight_map: Option<Members<String>>,
    }
    const REPAIR: &str = "repair the index, or give the shard files themselves";

    let raw: Raw = json::parse(&json::decode(bytes)?).map_err(|error| error.with_hint(REPAIR))?;
    let members = raw.weight_map.ok_or_else(|| {
        Error::invalid("is JSON, but not a shard index: it has no \"weight_map\"")
            .with_hint("give a .safetensors file, its index, or the model's folder")
    })?;
    let mut tensors = IndexMap::with_capacity(members.0.len());
    let mut shards = indexmap::IndexSet::new();
    for (name, file) in members.0 {
        let path = inside_folder(&file).ok_or_else(|| {
            let file = quoted(&file);
            Error::invalid(format!("has a shard path that leaves its folder: {file}"))
                .with_hint("move the shard beside the index, and list it by its file name")
        })?;
        let shard = shards.insert_full(path).0;
        if tensors.get(&name).is_some_and(|&earlier| earlier != shard) {
            let message = format!("has a duplicate tensor name: {}", quoted(&name));
            return Err(Error::invalid(message).with_hint(REPAIR));
        }
        tensors.insert(name, shard);
    }
    let mut sorted = shards.clone();
    sorted.sort();
    let places: Vec<_> = shards.iter().filter_map(|path| sorted.get_index_of(path)).collect();
    tensors.values_mut().for_each(|shard| *shard = places[*shard]);
    Ok(ShardIndex { shards: sorted.into_iter().collect(), tensors })
}

/// The text of an index. transformers needs its `metadata`.
pub(crate) fn to_file<'a>(
    homes: impl IntoIterator<Item = (&'a str, String)>,
    total: u64,
) -> String {
    let homes: std::collections::BTreeMap<_, _> = homes.into_iter().collect();
    format!("{:#}\n", serde_json::json!({"metadata": {"total_size": total}, "weight_map": homes}))
}

/// Judged by its text alone: the shards of a Hugging Face cache are symlinks to elsewhere.
fn inside_folder(file: &str) -> Option<PathBuf> {
    let parts = Path::new(file).components().filter(|part| *part != Component::CurDir);
    let path: PathBuf = parts.collect();
    let is_plain = path.components().all(|part| matches!(part, Component::Normal(_)));
    (is_plain && path.file_name().is_some() && !file.contains('\0')).then_some(path)
}

/// A file name such as `model-00001-of-00003.safetensors`.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct ShardName<'a> {
    pub stem: &'a str,
    pub number: u32,
    pub total: u32,
    pub digits: usize,
}

impl<'a> ShardName<'a> {
    pub fn parse(file_name: &'a str) -> Option<Self> {
        let (rest, total) = file_name.strip_suffix(EXTENSION)?.rsplit_once("-of-")?;
        let (stem, number) = rest.rsplit_once('-')?;
        let value = |text: &str| {
            let is_number = text.len() <= 6 && text.bytes().all(|byte| byte.is_ascii_digit());
            text.parse().ok().filter(|_| is_number)
        };
        Some(Self { stem, number: value(number)?, total: value(total)?, digits: number.len() })
    }

    /// The name of another shard of the same set.
    pub fn sibling(&self, number: u32) -> String {
        let Self { stem, total, digits, .. } = *self;
        format!("{stem}-{number:0digits$}-of-{total:0digits$}{EXTENSION}")
    }
}
