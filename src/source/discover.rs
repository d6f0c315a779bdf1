//! Deciding what a SOURCE is, and which checkpoint a folder means.

use std::sync::Arc;

use super::candidates::Candidates;
use super::ranks;
use super::{distributed, gguf_set, hub_cache, pipeline, shards};
use crate::checkpoint::Checkpoint;
use crate::container;
use crate::error::Result;
use crate::format::family::Family;
use crate::format::shard_name::ShardName;
use crate::storage::Location;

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
    let mut checkpoint = open_folder(&folder, variant)?;
    // Ranks can have their companions in a subfolder.
    let home = checkpoint.origin.folder.as_ref().unwrap_or(&folder);
    checkpoint.origin.folder = Some(home.resolved()?);
    Ok(checkpoint)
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
    if let Some(checkpoint) = distributed::open_safetensors(folder)? {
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
        return unless_placeholders(folder, checkpoint);
    }
    let torch = Candidates::of(folder, Family::Torch)?;
    let gguf = Candidates::of(folder, Family::Gguf)?;
    if torch.has_usual_name()
        && let Some(checkpoint) = open(&torch)?
    {
        return unless_placeholders(folder, checkpoint);
    }
    if let Some(checkpoint) = distributed::open(folder)? {
        return Ok(checkpoint);
    }
    // Any other `.pt` or `.bin` may be no weights at all, but a tokenizer or a run's settings.
    let loose = open(&torch).map(|it| it.filter(|it| it.tensors.len() + it.unsupported.len() > 0));
    let is_settled =
        loose.as_ref().is_ok_and(|it| it.as_ref().is_some_and(|it| !is_of_trainer(it)));
    if !is_settled
        && gguf.is_empty()
        && let Some(below) = distributed::only_below(folder)?
    {
        let mut checkpoint = open_folder(&below, variant)?;
        if !checkpoint.origin.is_joined {
            checkpoint.origin.folder = Some(below.resolved()?);
        }
        return Ok(checkpoint);
    }
    match loose {
        Ok(Some(found)) => Ok(found),
        Err(error) if gguf.is_empty() => Err(error),
        _ => open(&gguf)?.ok_or_else(|| {
            let mut all = [&safetensors, &torch, &gguf].into_iter().filter(|it| it.is_empty());
            all.find(|it| it.has_any_below()).unwrap_or(&safetensors).refusal(variant)
        }),
    }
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

/// A ZeRO-3 job that saves its model without gathering it writes empty weights. If its ranks' files
/// are beside those, they have the real ones.
fn unless_placeholders(folder: &Location, mut checkpoint: Checkpoint) -> Result<Checkpoint> {
    if !checkpoint.has_placeholders() {
        return Ok(checkpoint);
    }
    if !checkpoint.origin.layout.is_adapter()
        && let Some(mut ranks) = distributed::open_zero(folder)?
    {
        ranks.warnings.push(format!(
            "the weights in {folder} are empty, as ZeRO-3 leaves them, so its ranks' are taken"
        ));
        return Ok(ranks);
    }
    ranks::note_placeholders(&mut checkpoint, folder);
    Ok(checkpoint)
}

/// Whether this is what verl or Megatron saves beside the folder of the weights.
fn is_of_trainer(checkpoint: &Checkpoint) -> bool {
    let mut files = checkpoint.origin.files().iter();
    files.all(|file| ["data.pt", "common.pt"].contains(&&*file.location().name()))
}
