//! Noticing that a shard which is changed alone would no longer fit its folder's index.

use std::path::Path;

use crate::checkpoint::Checkpoint;
use crate::error::Error;
use crate::format::shard_index;
use crate::storage::{self, folder_of, local};
use crate::tensor::content;
use crate::text::{NameList, shown};

/// The error for an index beside `shard` that would be wrong once `new` has replaced that.
pub(super) fn problem(shard: &Path, new: &Checkpoint) -> Option<Error> {
    let is_index = |path: &Path| {
        let name = storage::name_of(path);
        !name.starts_with('.') && name.contains(".safetensors.index.")
    };
    let paths = storage::list(folder_of(shard)).unwrap_or_default();
    let mut indexes = paths.iter().filter(|path| is_index(path));
    indexes.find_map(|index| fault_of(index, shard, new.opened(), new))
}

fn fault_of(path: &Path, shard: &Path, old: &Checkpoint, new: &Checkpoint) -> Option<Error> {
    let index =
        content::stored(&local::at(path).open().ok()?).read_json(shard_index::parse).ok()?;
    let number = index.shards.get_index_of(Path::new(shard.file_name()?))?;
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
