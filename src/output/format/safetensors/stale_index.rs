//! Noticing that a shard which is changed alone would no longer fit its folder's index.

use std::path::{Path, PathBuf};

use crate::checkpoint::Checkpoint;
use crate::error::Error;
use crate::format::shard_index::{self, ShardIndex};
use crate::storage::{self, folder_of, local};
use crate::tensor::content;
use crate::text::{NameList, shown};

/// The error for an index beside `shard` that would be wrong once `new` has replaced that.
pub(super) fn problem(shard: &Path, new: &Checkpoint) -> Option<Error> {
    indexes_of(shard).find_map(|(path, index, number)| fault_of(&path, &index, number, new))
}

/// The error for an index that lists `shard` with other tensors than `new`, which is from elsewhere.
pub(super) fn other_names(shard: &Path, new: &Checkpoint) -> Option<Error> {
    indexes_of(shard).find_map(|(path, index, number)| {
        let is_wrong =
            |name: &&str| (index.shard_of(name) == Some(number)) != new.tensors.contains_key(*name);
        let wrong: NameList = index.tensors.iter().map(|(name, _)| name).filter(is_wrong).collect();
        let [shard, path] = [shard, &path].map(shown);
        let message = format!("{shard} is a shard of {path}, which would be wrong on {wrong}");
        (!wrong.is_empty())
            .then(|| Error::invalid(message).with_hint("give another name, or remove that index"))
    })
}

/// The indexes beside a local shard that list it, each with the shard's position.
fn indexes_of(shard: &Path) -> impl Iterator<Item = (PathBuf, ShardIndex, usize)> {
    let is_index = |path: &PathBuf| {
        let name = storage::name_of(path);
        !name.starts_with('.') && name.contains(".safetensors.index.")
    };
    let paths = storage::list(folder_of(shard)).unwrap_or_default();
    paths.into_iter().filter(is_index).filter_map(|path| {
        let index =
            content::stored(&local::at(&path).open().ok()?).read_json(shard_index::parse).ok()?;
        let number = index.shards.get_index_of(Path::new(shard.file_name()?))?;
        Some((path, index, number))
    })
}

fn fault_of(path: &Path, index: &ShardIndex, number: usize, new: &Checkpoint) -> Option<Error> {
    let old = new.opened();
    let only_in = |one: &Checkpoint, other: &Checkpoint, is_listed: bool| -> NameList {
        let names = one.tensors.keys().filter(|&name| !other.tensors.contains_key(name));
        names.filter(|name| (index.shard_of(name) == Some(number)) == is_listed).collect()
    };
    let faults =
        [("would still list", only_in(old, new, true)), ("would omit", only_in(new, old, false))];
    let faults = faults.iter().filter(|(_, names)| !names.is_empty());
    let faults: Vec<_> = faults.map(|(fault, names)| format!("{fault} {names}")).collect();
    let fault = match &faults[..] {
        [] if old.nbytes() == new.nbytes() => return None,
        [] => "would have the old total size".to_owned(),
        faults => faults.join(", and "),
    };
    Some(
        Error::invalid(format!("{} {fault}", shown(path))).with_hint(
            "give the folder as both the source and the output, which keeps its index true",
        ),
    )
}
