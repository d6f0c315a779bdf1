//! Deciding what a SOURCE is, and which checkpoint a folder means.

use std::sync::Arc;

use super::candidates::{Candidates, is_passed_over};
use super::rank_files::{self, SavedOffsets};
use super::{gguf_set, hub_cache, pipeline, shards};
use crate::checkpoint::{Checkpoint, Origin};
use crate::container;
use crate::error::{Error, Result};
use crate::format::family::Family;
use crate::format::shard_index::ShardName;
use crate::storage::Location;
use crate::text::NameList;

/// Opens one source. `variant` chooses among the weights of a model's folder, and is otherwise
/// ignored.
pub(super) fn open(source: &Location, variant: Option<&str>) -> Result<Checkpoint> {
    if !source.is_folder() {
        return shards::open_file(source);
    }
    if let Some(checkpoint) = container::open_folder(source) {
        return checkpoint;
    }
    let folder = hub_cache::snapshot(source)?.unwrap_or_else(|| source.clone());
    let checkpoint = open_folder(&folder, variant)?;
    let origin = Origin { folder: Some(folder.resolved()?), ..checkpoint.origin };
    Ok(Checkpoint { origin, ..checkpoint })
}

/// If `checkpoint` is one file of a split GGUF model, the whole model.
pub(super) fn with_rest_of_set(checkpoint: Checkpoint) -> Result<Checkpoint> {
    let at = checkpoint.origin.files().first().map(|file| file.location());
    let Some(at) = at.filter(|_| gguf_set::is_part(&checkpoint)) else { return Ok(checkpoint) };
    let name = at.name();
    let Some(shard) = ShardName::parse_any(&name) else { return Ok(checkpoint) };
    let files: Vec<_> = (1..=shard.total).map(|number| at.beside(shard.sibling(number))).collect();
    shards::check_present(at, &files)?;
    shards::merge(shards::open_all(&files)?)
}

/// Opens a model's folder. It tries rank files, safetensors, PyTorch and then GGUF.
fn open_folder(folder: &Location, variant: Option<&str>) -> Result<Checkpoint> {
    if let Some(checkpoint) = open_ranks(folder)? {
        return Ok(checkpoint);
    }
    // A pipeline's loader never looks at the weights beside its index.
    if let Some(checkpoint) =
        pipeline::open(folder, pipeline::Parts::of_diffusers(folder)?, variant)?
    {
        return Ok(checkpoint);
    }
    let open = |found: &Candidates| match open_family(folder, found, variant)? {
        None if !found.is_empty() => Err(found.refusal(variant)),
        opened => Ok(opened),
    };
    let safetensors = Candidates::of(folder, Family::Safetensors)?;
    if let Some(checkpoint) = open(&safetensors)? {
        return Ok(checkpoint);
    }
    let torch = Candidates::of(folder, Family::Torch)?;
    let gguf = Candidates::of(folder, Family::Gguf)?;
    let opened = if torch.has_usual_name() { open(&torch)? } else { container::dcp::open(folder)? };
    if let Some(checkpoint) = opened {
        return Ok(checkpoint);
    }
    // Any other `.pt` or `.bin` may be no weights at all, but a tokenizer or a run's settings.
    match open(&torch) {
        Ok(Some(found)) if found.tensors.len() + found.unsupported.len() > 0 => Ok(found),
        Err(error) if gguf.is_empty() => Err(error),
        _ if gguf.is_empty()
            && let Some(found) = open_distributed_below(folder)? =>
        {
            Ok(found)
        }
        _ => open(&gguf)?.ok_or_else(|| {
            let mut all = [&safetensors, &torch, &gguf].into_iter().filter(|it| it.is_empty());
            all.find(|it| it.has_any_below()).unwrap_or(&safetensors).refusal(variant)
        }),
    }
}

/// Assembles a folder of per-rank safetensors files. `None` if it has any other safetensors file.
fn open_ranks(folder: &Location) -> Result<Option<Checkpoint>> {
    let mut files = folder.list()?;
    files.retain(|file| {
        !is_passed_over(&file.name()) && Family::Safetensors.translate(&file.name()).is_some()
    });
    let ranks: Option<Vec<_>> =
        files.iter().map(|file| rank_files::rank_in(&file.name())).collect();
    let Some(ranks) = ranks.filter(|ranks| !ranks.is_empty()) else { return Ok(None) };
    let parts = shards::open_all(&files)?;
    // The files of a job that had one rank are ordinary shards.
    let has_others = ranks.iter().any(|&rank| rank != ranks[0]);
    let corners = SavedOffsets::of(&parts).filter(|corners| has_others || !corners.are_all_zero());
    corners.map(|corners| corners.assemble(&parts)).transpose()
}

/// Opens the top-level weights, or failing those the modules that the folder lists as its parts.
fn open_family(
    folder: &Location,
    found: &Candidates,
    variant: Option<&str>,
) -> Result<Option<Checkpoint>> {
    let parts = pipeline::Parts::of(folder);
    let Some(mut checkpoint) = found.open(variant)? else {
        return pipeline::open(folder, parts?, variant);
    };
    match parts {
        Ok(parts) => {
            Arc::make_mut(&mut checkpoint.origin.layout).companion_folders.extend(parts.folders);
        }
        Err(error) => checkpoint.warnings.push(format!("its modules are unknown: {error}")),
    }
    Ok(Some(checkpoint))
}

/// The distributed checkpoint in a subfolder, if there is just one.
fn open_distributed_below(folder: &Location) -> Result<Option<Checkpoint>> {
    const MOST_FOLDERS: usize = 64;
    let folders =
        folder.list()?.into_iter().filter(|it| !it.name().starts_with('.') && it.is_folder());
    let found: Vec<_> = folders.take(MOST_FOLDERS).filter(container::dcp::is_one).collect();
    match &found[..] {
        [] => Ok(None),
        [only] => container::dcp::open(only),
        _ => {
            let names: NameList = found.iter().map(Location::name).collect();
            Err(Error::invalid(format!("{folder} has several distributed checkpoints: {names}"))
                .with_hint("give the subfolder that you mean"))
        }
    }
}
