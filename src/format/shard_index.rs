//! `model.safetensors.index.json`, and the names of shards.

use std::path::{Component, Path, PathBuf};

use indexmap::IndexSet;
use serde::Deserialize;

use super::json::{self, Collected, Collector, NotString};
use super::string_map::StringMap;
use crate::error::{Defect, Result, quoted};

pub(crate) const EXTENSION: &str = ".safetensors";
pub(crate) const INDEX_EXTENSION: &str = ".safetensors.index.json";
/// Each shard is held open, and Linux gives a process about this many descriptors at most.
const MAX_SHARDS: usize = 1_000_000;
const REPAIR: &str = "repair the index, or give the shard files themselves";

#[derive(Debug, Default)]
pub(crate) struct ShardIndex {
    /// Relative to the index's folder and inside it, sorted.
    pub shards: IndexSet<PathBuf>,
    /// For each tensor, one of `shards`.
    pub tensors: StringMap,
}

impl ShardIndex {
    /// The place in `shards` of the one that a tensor is said to be in.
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

    let NotString::<Raw>(raw) =
        json::parse(&json::decode(bytes)?).map_err(|error| error.with_hint(REPAIR))?;
    let NotString(Collected(index)) = raw.weight_map.ok_or_else(|| {
        Defect::new("is JSON, but not a shard index: it has no \"weight_map\"")
            .with_hint("give a .safetensors file, its index, or the model's folder")
    })?;
    let mut index = index?;
    index.shards.sort_unstable();
    Ok(index)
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
