//! Several files as one namespace.

use std::fmt::Write as _;
use std::sync::Arc;

use crate::checkpoint::{Checkpoint, Origin};
use crate::container;
use crate::error::{Error, Examples, Kind, Result, counted, quoted};
use crate::format::shard_index;
use crate::format::string_map::StringMap;
use crate::storage::{BlobRef, Location};
use crate::tensor::{Tensor, content};

/// Fails if `owner` lacks `count` of its `total` shards. Only the first `missing` are looked at.
pub(super) fn check_complete(
    owner: &Location,
    missing: impl Iterator<Item = Location>,
    count: usize,
    total: usize,
) -> Result<()> {
    const LISTED: usize = 20;
    if count == 0 {
        return Ok(());
    }
    let total = counted(total, "shard");
    let mut message = format!("{owner} is missing {count} of {total}:");
    for path in missing.take(count.min(LISTED)) {
        let _ = write!(message, "\n  {path}");
    }
    if count > LISTED {
        let _ = write!(message, "\n  and {} more", count - LISTED);
    }
    Err(Error::new(Kind::Os(libc::ENOENT), message)
        .with_hint("finish the download, or copy them into that folder"))
}

pub(super) fn open_all(shards: &[Location]) -> Result<Vec<Checkpoint>> {
    let files = shards.first().map_or(Ok(Vec::new()), |first| first.store.open_all(shards))?;
    files.iter().zip(shards).map(|(file, at)| container::open_file(file, &at.to_string())).collect()
}

/// Opens the shards that an index names. Their headers are the truth: the index only decides
/// between two copies of a tensor.
pub(super) fn open_index(file: BlobRef, at: &Location) -> Result<Checkpoint> {
    let index = content::stored(&file).read_json(shard_index::parse);
    let index = index.map_err(|unusable| unusable.about(at))?;
    let shards = index.shards.iter().map(|shard| at.beside(shard));
    let missing = shards.clone().filter(Location::is_missing);
    check_complete(at, missing.clone(), missing.count(), shards.len())?;
    let mut parts = open_all(&shards.collect::<Vec<_>>())?;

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
            merged.warnings.push(format!("{at} {what}: {names}"));
        }
    }
    merged.folder = Some(file.location().folder());
    merged.origin = Origin::Shards { files: merged.origin.files().to_vec(), index: Some(file) };
    Ok(merged)
}

pub(super) fn merge(mut parts: Vec<Checkpoint>) -> Result<Checkpoint> {
    let mut merged = Checkpoint::empty();
    // The first part's tables are taken over, so that one large file is never held twice.
    if let Some(first) = parts.first_mut() {
        merged.tensors = std::mem::take(&mut first.tensors);
        merged.metadata = first.metadata.take();
    }
    merged.tensors.reserve_exact(parts.iter().map(|part| part.tensors.len()).sum());
    merged.origin = merged_origin(&parts);
    if let [only] = &parts[..] {
        merged.as_safetensors.clone_from(&only.as_safetensors);
    }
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
                let kept = Arc::make_mut(kept);
                for (key, value) in metadata.iter() {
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
        merged.warnings.extend(part.warnings);
    }
    if !conflicts.is_empty() {
        let keys: Examples = conflicts.iter().map(|(key, _)| key).collect();
        merged.warnings.push(format!("the files disagree on metadata; the first counts: {keys}"));
    }
    Ok(merged)
}

fn merged_origin(parts: &[Checkpoint]) -> Origin {
    let files: Vec<_> = parts.iter().flat_map(|part| part.origin.files()).cloned().collect();
    if parts.iter().any(|part| matches!(part.origin, Origin::RawFiles { .. })) {
        return Origin::RawFiles { other_files: files };
    }
    match &files[..] {
        [only] => Origin::File(only.clone()),
        _ => Origin::Shards { files, index: None },
    }
}

fn duplicate(name: &str, first: &Tensor, second: &Tensor) -> Error {
    let [first, second] = [first, second].map(|tensor| match tensor.content.inputs().first() {
        Some(input) => input.blob.location().to_string(),
        None => "a source".to_owned(),
    });
    Error::invalid(format!("duplicate tensor name: {} is in {first} and in {second}", quoted(name)))
        .with_hint("leave one of the files out, or use an index that picks a copy")
}
