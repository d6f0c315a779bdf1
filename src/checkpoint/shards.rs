//! Several files as one namespace.

use std::fmt::Write as _;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::storage::{StoredFile, folder_of};
use super::{Checkpoint, Tensor};
use crate::error::{Error, Kind, Result, counted, quoted, shown, some_of};
use crate::format::shard_index;

/// Opens every shard of `owner`, or lists all that are missing.
pub(super) fn open_all(paths: &[PathBuf], owner: &Path) -> Result<Vec<Checkpoint>> {
    let missing: Vec<_> = paths.iter().filter(|p| matches!(p.try_exists(), Ok(false))).collect();
    if !missing.is_empty() {
        let total = counted(paths.len(), "shard");
        let mut message = format!("{} is missing {} of {total}:", shown(owner), missing.len());
        for path in missing {
            let _ = write!(message, "\n  {}", shown(path));
        }
        return Err(Error::new(Kind::Os(libc::ENOENT), message)
            .with_hint("finish the download, or copy them into that folder"));
    }
    paths.iter().map(|path| Checkpoint::from_file(StoredFile::open(path)?, path)).collect()
}

/// Opens the shards that an index names. Their headers are the truth: the index only decides
/// between two copies of a tensor.
pub(super) fn open_index(file: Arc<StoredFile>, path: &Path) -> Result<Checkpoint> {
    let index =
        file.content().read_json(shard_index::parse).map_err(|error| error.about(shown(path)))?;
    let paths: Vec<_> = index.shards.iter().map(|shard| path.with_file_name(shard)).collect();
    let mut parts = open_all(&paths, path)?;

    let (mut omitted, mut absent, mut copies, mut misfiled) = (vec![], vec![], vec![], vec![]);
    for number in 0..parts.len() {
        let mut tensors = std::mem::take(&mut parts[number].tensors);
        tensors.retain(|name, _| {
            match index.tensors.get(name) {
                None => omitted.push(name.clone()),
                Some(&chosen) if chosen == number => {}
                Some(&chosen) if parts[chosen].tensors.contains_key(name) => {
                    copies.push(name.clone());
                    return false;
                }
                Some(_) => misfiled.push(name.clone()),
            }
            true
        });
        parts[number].tensors = tensors;
    }
    let mut merged = merge(parts)?;
    absent.extend(index.tensors.into_keys().filter(|name| !merged.tensors.contains_key(name)));
    for (names, what) in [
        (omitted, "omits tensors that its shards have, which are served"),
        (absent, "lists tensors that no shard has"),
        (copies, "picks between two copies of tensors"),
        (misfiled, "names the wrong shard for tensors, which are served"),
    ] {
        if !names.is_empty() {
            merged.warnings.push(format!("{} {what}: {}", shown(path), some_of(&names)));
        }
    }
    merged.origin.folder = Some(folder_of(&file.path).to_owned());
    merged.origin.index = Some(file);
    Ok(merged)
}

pub(super) fn merge(parts: Vec<Checkpoint>) -> Result<Checkpoint> {
    let mut merged = Checkpoint::empty();
    merged.tensors.reserve(parts.iter().map(|part| part.tensors.len()).sum());
    merged.origin.is_verbatim = matches!(&parts[..], [only] if only.origin.is_verbatim);
    let mut conflicts = indexmap::IndexSet::new();
    for part in parts {
        for (name, tensor) in part.tensors {
            if let Some(earlier) = merged.tensors.get(&name) {
                return Err(duplicate(&name, earlier, &tensor));
            }
            merged.tensors.insert(name, tensor);
        }
        if let Some(metadata) = part.metadata {
            let kept = merged.metadata.get_or_insert_default();
            for (key, value) in metadata {
                if *kept.entry(key.clone()).or_insert_with(|| value.clone()) != value {
                    conflicts.insert(key);
                }
            }
        }
        merged.origin.is_unpacked |= part.origin.is_unpacked;
        merged.origin.files.extend(part.origin.files);
        merged.warnings.extend(part.warnings);
    }
    if !conflicts.is_empty() {
        let keys = some_of(&Vec::from_iter(conflicts));
        merged.warnings.push(format!("the files disagree on metadata; the first counts: {keys}"));
    }
    Ok(merged)
}

fn duplicate(name: &str, first: &Tensor, second: &Tensor) -> Error {
    let [first, second] = [first, second].map(|tensor| {
        tensor.content.extent(0).map_or("a source".to_owned(), |extent| shown(&extent.file.path))
    });
    Error::invalid(format!("duplicate tensor name: {} is in {first} and in {second}", quoted(name)))
        .with_hint("leave one of the files out, or use an index that picks a copy")
}
