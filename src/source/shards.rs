//! Several files as one namespace.

use std::collections::{BTreeSet, HashMap};
use std::fmt::Write as _;
use std::sync::Arc;

use super::{gguf_set, merged_metadata, ranks};
use crate::checkpoint::{Checkpoint, Component, Index, Layout, StoredIn, Unsupported};
use crate::container;
use crate::error::{Error, Kind, Result};
use crate::format::shard_index::{self, ShardIndex};
use crate::format::sniff;
use crate::storage::{BlobRef, Location, map_overlapping};
use crate::tensor::{Tensor, content};
use crate::text::{NameList, counted, quoted};

/// How many of the tensors that an index lists in vain are kept by name. One is enough to refuse
/// a write, and an index can list ten million.
const MOST_ABSENT: usize = 100_000;

/// Fails if `count` of `owner`'s `total` shards are missing. The error lists the first few
/// `missing`.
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

/// Fails if `owner` lacks any of its `shards`.
pub(super) fn check_present(owner: &Location, shards: &[Location]) -> Result<()> {
    let if_missing = |shard: &Location| Ok(shard.is_missing().then(|| shard.clone()));
    let missing = map_overlapping(shards, owner.is_remote(), if_missing)?.into_iter().flatten();
    check_complete(owner, missing.clone(), missing.count(), shards.len())
}

pub(super) fn open_all(shards: &[Location]) -> Result<Vec<Checkpoint>> {
    let Some(first) = shards.first() else { return Ok(Vec::new()) };
    let files: Vec<_> = first.store.open_all(shards)?.into_iter().zip(shards).collect();
    let open = |(file, at): &(BlobRef, &Location)| container::open_file(file, &at.to_string());
    map_overlapping(&files, first.is_remote(), open)
}

/// Opens a checkpoint file or a shard index, telling them apart by content and not by name.
pub(super) fn open_file(at: &Location) -> Result<Checkpoint> {
    let file = at.open()?;
    let whole = content::stored(&file);
    if sniff::is_json(&whole.read_start(sniff::LENGTH)?) {
        Listing::read(file, at)?.open()
    } else {
        container::open_file(&file, &at.to_string())
    }
}

/// A parsed shard index, with its file.
pub(super) struct Listing {
    file: BlobRef,
    at: Location,
    index: ShardIndex,
}

impl Listing {
    pub fn read(file: BlobRef, at: &Location) -> Result<Self> {
        let index = content::stored(&file).read_json(shard_index::parse);
        Ok(Self { index: index.map_err(|unusable| unusable.about(at))?, file, at: at.clone() })
    }

    fn shards(&self) -> impl ExactSizeIterator<Item = Location> + Clone {
        self.index.shards.iter().map(|shard| self.at.beside(shard))
    }

    pub fn has_shard(&self, file: &Location) -> bool {
        self.shards().any(|shard| shard.path == file.path)
    }

    /// Whether it names shards, none of which exists.
    pub fn is_stale(&self) -> bool {
        !self.index.shards.is_empty() && self.shards().all(|shard| shard.is_missing())
    }

    /// Opens its shards. Their headers are the truth: of two copies of a tensor, the one in the
    /// shard whose name sorts last counts, as in transformers.
    pub fn open(self) -> Result<Checkpoint> {
        let shards: Vec<_> = self.shards().collect();
        check_present(&self.at, &shards)?;
        let mut parts = open_all(&shards)?;
        let Self { file, at, index } = self;

        let [mut omitted, mut copies, mut misfiled, mut absent] = <[Finding; 4]>::default();
        let order = |number: usize| &index.shards[number];
        let mut winners = HashMap::new();
        for (number, part) in parts.iter().enumerate() {
            let is_in_other = |name: &&str| {
                index
                    .shard_of(name)
                    .is_some_and(|it| it != number && parts[it].tensors.contains_key(*name))
            };
            for name in part.names().filter(is_in_other) {
                let winner = winners
                    .entry(name.to_owned())
                    .or_insert(index.shard_of(name).unwrap_or(number));
                *winner = std::cmp::max_by_key(*winner, number, |&it| order(it));
            }
        }
        for (number, part) in parts.iter_mut().enumerate() {
            let mut tensors = std::mem::take(&mut part.tensors);
            let before = tensors.len();
            tensors.retain(|name, _| {
                if let Some(&winner) = winners.get(name) {
                    if winner != number {
                        copies.note(name, &[number, winner]);
                    }
                    return winner == number;
                }
                match index.shard_of(name) {
                    None => omitted.note(name, &[number]),
                    Some(chosen) if chosen == number => {}
                    Some(_) => misfiled.note(name, &[number]),
                }
                true
            });
            let components = &mut Arc::make_mut(&mut part.origin.layout).components;
            for shard in components.iter_mut().flat_map(|component| &mut component.files) {
                (shard.tensors, shard.has_unused_copies) = (tensors.len(), tensors.len() < before);
            }
            part.tensors = tensors;
        }
        let mut merged = merge(parts)?;
        let mut unsupported = Unsupported::clone(&merged.unsupported);
        let has =
            |name: &str| merged.tensors.contains_key(name) || merged.unsupported.contains_key(name);
        for (name, _) in index.tensors.iter().filter(|(name, _)| !has(name)) {
            absent.note(name, index.shard_of(name).as_slice());
            if unsupported.len() < MOST_ABSENT {
                let reason = "listed by the index and in no shard";
                unsupported.insert(name.to_owned(), reason.to_owned());
            }
        }
        merged.unsupported = unsupported.into();
        let conforms =
            [&omitted, &absent, &copies, &misfiled].iter().all(|each| each.names.is_empty());
        for (Finding { names, files }, what, place) in [
            (omitted, "omits tensors that its shards have, which are served", "in"),
            (absent, "lists tensors that no shard has", "said to be in"),
            (copies, "has shards with two copies of tensors, of which the last counts", "in"),
            (misfiled, "names the wrong shard for tensors, which are served", "found in"),
        ] {
            if !names.is_empty() {
                let files = files.iter().map(|&number| index.shards[number].to_string_lossy());
                let files: NameList = files.collect();
                merged.warnings.push(format!("{at} {what}: {names} ({place} {files})"));
            }
        }
        let values = Tensor::count_values(merged.tensors.values());
        if let Some(component) = Arc::make_mut(&mut merged.origin.layout).components.first_mut() {
            let blob = file.clone();
            let own = index.own;
            component.index = Some(Index { blob, own, values, is_required: false, conforms });
        }
        merged.origin.folder = Some(file.location().folder());
        merged.origin.stored_in =
            StoredIn::Shards { files: merged.origin.files().to_vec(), index: Some(file) };
        Ok(merged)
    }
}

/// The names that a warning is about, and the numbers of the files concerned.
#[derive(Default)]
struct Finding {
    names: NameList,
    files: BTreeSet<usize>,
}

impl Finding {
    fn note(&mut self, name: &str, files: &[usize]) {
        self.names.push(name);
        self.files.extend(files);
    }
}

pub(super) fn merge(mut parts: Vec<Checkpoint>) -> Result<Checkpoint> {
    if let Some(joined) = ranks::join(&parts) {
        return joined;
    }
    gguf_set::forget_numbers(&mut parts);
    let (mut merged, disagreement) = join(parts)?;
    merged.warnings.extend(disagreement);
    Ok(merged)
}

/// Merges `parts` as [`merge`] does, but returns any warning about conflicting metadata separately.
pub(super) fn join(mut parts: Vec<Checkpoint>) -> Result<(Checkpoint, Option<String>)> {
    let mut merged = Checkpoint::empty();
    // The first part's table is taken over, so that one large file is never held twice.
    if let Some(first) = parts.first_mut() {
        merged.tensors = std::mem::take(&mut first.tensors);
    }
    merged.tensors.reserve_exact(parts.iter().map(|part| part.tensors.len()).sum());
    merged.origin.stored_in = merged_origin(&parts);
    if let [only] = &parts[..] {
        merged.origin.as_safetensors.clone_from(&only.origin.as_safetensors);
    }
    let (metadata, disagreement) = merged_metadata::of(&parts);
    let files = parts.iter().flat_map(|part| part.origin.layout.files()).cloned().collect();
    merged.metadata.clone_from(&metadata);
    let is_foreign = parts.iter().any(|part| part.origin.layout.is_foreign);
    let layout = if is_foreign { Layout::foreign } else { Layout::of };
    merged.origin.layout = layout(Component { files, metadata, ..Component::default() });
    merged.unsupported =
        Arc::new(parts.iter().flat_map(|part| (*part.unsupported).clone()).collect());
    for part in parts {
        for (name, tensor) in part.tensors {
            if let Some(earlier) = merged.tensors.get(&name) {
                return Err(duplicate(&name, earlier, &tensor));
            }
            merged.tensors.insert(name, tensor);
        }
        merged.origin.pickled.extend(part.origin.pickled);
        let types = part.origin.value_types.iter().map(|(key, kind)| (key.clone(), kind.clone()));
        Arc::make_mut(&mut merged.origin.value_types).extend(types);
        merged.warnings.extend(part.warnings);
        merged.origin.incomplete = merged.origin.incomplete.or(part.origin.incomplete);
        merged.origin.uncounted = merged.origin.uncounted.or(part.origin.uncounted);
        merged.origin.lacks_frozen |= part.origin.lacks_frozen;
        merged.origin.is_joined |= part.origin.is_joined;
    }
    Ok((merged, disagreement))
}

fn merged_origin(parts: &[Checkpoint]) -> StoredIn {
    let files: Vec<_> = parts.iter().flat_map(|part| part.origin.files()).cloned().collect();
    if parts.iter().any(|part| matches!(part.origin.stored_in, StoredIn::RawFiles { .. })) {
        return StoredIn::RawFiles { other_files: files };
    }
    match &files[..] {
        [only] => StoredIn::File(only.clone()),
        _ => StoredIn::Shards { files, index: None },
    }
}

fn duplicate(name: &str, first: &Tensor, second: &Tensor) -> Error {
    let [first, second] = [first, second].map(|tensor| match tensor.content.inputs().first() {
        Some(input) => input.blob.location().to_string(),
        None => "a source".to_owned(),
    });
    Error::invalid(format!("duplicate tensor name: {} is in {first} and in {second}", quoted(name)))
        .with_hint("if they are copies, leave one of the files out, or use an index that picks one")
        .and_hint(
            "if ranks of one job saved them, each may have only a part of it: join them with the \
             tool that saved them, or save with torch.distributed.checkpoint",
        )
}
