//! Noticing that a shard which was committed alone no longer fits its folder's index.

use std::path::Path;

use crate::checkpoint::Checkpoint;
use crate::format::shard_index;
use crate::storage::{self, folder_of, local};
use crate::tensor::content;
use crate::text::{NameList, shown};

/// A warning for each index beside `shard` that its change from `old` to `new` makes stale.
pub(crate) fn warnings(shard: &Path, old: &Checkpoint, new: &Checkpoint) -> Vec<String> {
    let is_index = |path: &Path| {
        let name = storage::name_of(path);
        !name.starts_with('.') && name.contains(".safetensors.index.")
    };
    let paths = storage::list(folder_of(shard)).unwrap_or_default();
    let indexes = paths.iter().filter(|path| is_index(path));
    indexes.filter_map(|index| warning(index, shard, old, new)).collect()
}

fn warning(path: &Path, shard: &Path, old: &Checkpoint, new: &Checkpoint) -> Option<String> {
    let index =
        content::stored(&local::at(path).open().ok()?).read_json(shard_index::parse).ok()?;
    let number = index.shards.get_index_of(Path::new(shard.file_name()?))?;
    let only_in = |one: &Checkpoint, other: &Checkpoint, is_listed: bool| -> NameList {
        let names = one.tensors.keys().filter(|&name| !other.tensors.contains_key(name));
        names.filter(|name| (index.shard_of(name) == Some(number)) == is_listed).collect()
    };
    let faults = [("still lists", only_in(old, new, true)), ("omits", only_in(new, old, false))];
    let faults = faults.iter().filter(|(_, names)| !names.is_empty());
    let faults: Vec<_> = faults.map(|(fault, names)| format!("{fault} {names}")).collect();
    let fault = match &faults[..] {
        [] if old.nbytes() == new.nbytes() => return None,
        [] => "has the old total size".to_owned(),
        faults => faults.join(", and "),
    };
    Some(format!(
        "{} no longer fits {}: it {fault}. To keep an index up to date, give its folder as both \
         the source and the output",
        shown(path),
        shown(shard)
    ))
}
