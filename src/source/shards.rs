//! Several files as one namespace.

use std::fmt::Write as _;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::checkpoint::Checkpoint;
use crate::error::{Error, Examples, Kind, Result, counted, quoted, shown};
use crate::format::shard_index;
use crate::format::string_map::StringMap;
use crate::storage::{self, StoredFile, folder_of};
use crate::tensor::Tensor;

pub(crate) fn is_missing(path: &Path) -> bool {
    matches!(path.try_exists(), Ok(false))
}

/// Fails if `owner` lacks `count` of its `total` shards. Only the first `missing` are looked at.
pub(crate) fn check_complete(
    owner: &Path,
    missing: impl Iterator<Item = PathBuf>,
    count: usize,
    total: usize,
) -> Result<()> {
    const LISTED: usize = 20;
    if count == 0 {
        return Ok(());
    }
    let total = counted(total, "shard");
    let mut message = format!("{} is missing {count} of {total}:", shown(owner));
    for path in missing.take(count.min(LISTED)) {
        let _ = write!(message, "\n  {}", shown(&path));
    }
    if count > LISTED {
        let _ = write!(message, "\n  and {} more", count - LISTED);
    }
    Err(Error::new(Kind::Os(libc::ENOENT), message)
        .with_hint("finish the download, or copy them into that folder"))
}

pub(crate) fn open_all(paths: impl Iterator<Item = PathBuf>) -> Result<Vec<Checkpoint>> {
    let mut opener = storage::Opener::default();
    paths.map(|path| Checkpoint::from_file(opener.open(&path)?, &path)).collect()
}

/// Opens the shards that an index names. Their headers are the truth: the index only decides
/// between two copies of a tensor.
pub(crate) fn open_index(file: Arc<StoredFile>, path: &Path) -> Result<Checkpoint> {
    let index =
        file.content().read_json(shard_index::parse).map_err(|error| error.about(shown(path)))?;
    let paths = index.shards.iter().map(|shard| path.with_file_name(shard));
    let missing = paths.clone().filter(|path| is_missing(path));
    check_complete(path, missing.clone(), missing.count(), paths.len())?;
    let mut parts = open_all(paths)?;

    let [mut omitted, mut copies, mut misfiled] = <[Examples; 3]>::default();
    for number in 0..parts.len() {
        let mut tensors = std::mem::take(&mut parts[number].tensors);
        tensors.retain(|name, _| {
            match index.shard_of(name) {
                None => omitted.push(name),
                Some(chosen) if chosen == number => {}
                Some(chosen) if parts[chosen].tensors.contains_key(name) => {
                    copies.push(name);
                    return false;
                }
                Some(_) => misfiled.push(name),
            }
            true
        });
        parts[number].tensors = tensors;
    }
    let mut merged = merge(parts)?;
    let listed = index.tensors.iter().map(|(name, _)| name);
    let absent = listed.filter(|&name| !merged.tensors.contains_key(name)).collect();
    for (names, what) in [
        (omitted, "omits tensors that its shards have, which are served"),
        (absent, "lists tensors that no shard has"),
        (copies, "picks between two copies of tensors"),
        (misfiled, "names the wrong shard for tensors, which are served"),
    ] {
        if !names.is_empty() {
            merged.warnings.push(format!("{} {what}: {names}", shown(path)));
        }
    }
    merged.origin.folder = Some(folder_of(&file.path).to_owned());
    merged.origin.index = Some(file);
    Ok(merged)
}

pub(crate) fn merge(mut parts: Vec<Checkpoint>) -> Result<Checkpoint> {
    let mut merged = Checkpoint::empty();
    // The first part's tables are taken over, so that one large file is never held twice.
    if let Some(first) = parts.first_mut() {
        merged.tensors = std::mem::take(&mut first.tensors);
        merged.metadata = first.metadata.take();
    }
    merged.tensors.reserve_exact(parts.iter().map(|part| part.tensors.len()).sum());
    merged.origin.is_verbatim = matches!(&parts[..], [only] if only.origin.is_verbatim);
    let mut conflicts = StringMap::default();
    for part in parts {
        for (name, tensor) in part.tensors {
            if let Some(earlier) = merged.tensors.get(&name) {
                return Err(duplicate(&name, earlier, &tensor));
            }
            merged.tensors.insert(name, tensor);
        }
        match (&mut merged.metadata, part.metadata) {
            (Some(kept), Some(metadata)) => {
                for (key, value) in &metadata {
                    match kept.get(key) {
                        None => kept.insert(key, value),
                        Some(first) if first != value => conflicts.insert(key, ""),
                        Some(_) => None,
                    };
                }
            }
            (kept @ None, metadata) => *kept = metadata,
            (Some(_), None) => {}
        }
        merged.origin.is_unpacked |= part.origin.is_unpacked;
        merged.origin.files.extend(part.origin.files);
        merged.warnings.extend(part.warnings);
    }
    if !conflicts.is_empty() {
        let keys: Examples = conflicts.iter().map(|(key, _)| key).collect();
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
