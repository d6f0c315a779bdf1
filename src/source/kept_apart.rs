//! Giving tensors what their checkpoint keeps apart from them: a true shape, or a scale.

use super::shards;
use crate::checkpoint::{Checkpoint, StoredIn};
use crate::error::{Error, Result};
use crate::format::dtype::{Dtype, Spec};
use crate::format::gguf::TRUE_SHAPE;
use crate::format::json;
use crate::storage::Location;
use crate::text::quoted;

/// Gives the tensors of a GGUF model their true shapes, and NVFP4 the scale of the whole tensor.
pub(super) fn of_gguf(mut checkpoint: Checkpoint) -> Result<Checkpoint> {
    let metadata = checkpoint.metadata.clone().filter(|_| checkpoint.is_gguf());
    for (key, shape) in metadata.iter().flat_map(|it| it.iter()) {
        let tensor = key.strip_prefix(TRUE_SHAPE).and_then(|it| checkpoint.tensors.get_mut(it));
        let Some(tensor) = tensor else { continue };
        let spec = json::parse::<Vec<u64>>(shape).ok().map(|it| Spec::new(tensor.dtype(), it));
        let spec = spec.filter(|it| it.elements() == Some(tensor.elements()));
        tensor.spec = spec.ok_or_else(|| {
            Error::invalid(format!("{} is no shape for {}", quoted(key), tensor.spec))
                .with_hint("download the file again")
        })?;
    }
    let blocks = checkpoint.tensors().filter(|(_, tensor)| tensor.dtype() == Dtype::NVFP4);
    let scaled = blocks.filter_map(|(name, tensor)| {
        let scale = scale_beside(name)?;
        Some(
            tensor
                .with_scale(checkpoint.tensors.get(&scale)?, &scale)
                .map(|it| (name.to_owned(), it)),
        )
    });
    let scaled = scaled.collect::<Result<Vec<_>>>()?;
    checkpoint.tensors.extend(scaled);
    Ok(checkpoint)
}

/// The name of the scale that llama.cpp multiplies a weight of NVFP4 by.
pub(super) fn scale_beside(weight: &str) -> Option<String> {
    Some(format!("{}scale", weight.strip_suffix("weight")?))
}

/// HunyuanVideo keeps the scales of `NAME.pt` in `NAME_map.pt`. This adds them, as ComfyUI names them.
pub(super) fn with_map_of_scales(mut checkpoint: Checkpoint) -> Result<Checkpoint> {
    let has_fp8 = checkpoint.tensors.values().any(|it| it.dtype().is_small_float());
    let map = checkpoint
        .origin
        .files()
        .first()
        .filter(|_| has_fp8 && checkpoint.origin.layout.is_foreign);
    let Some(at) = map.and_then(|file| map_beside(file.location())) else { return Ok(checkpoint) };
    if !matches!(checkpoint.origin.stored_in, StoredIn::File(_)) || !at.exists()? {
        return Ok(checkpoint);
    }
    let mut map = shards::open_file(&at)?;
    let named = std::mem::take(&mut map.tensors).into_iter().map(|(module, scale)| {
        let mut modules = [format!("module.{module}"), module.clone()].into_iter();
        let found = modules.find(|it| checkpoint.tensors.contains_key(&format!("{it}.weight")));
        let found = found.ok_or_else(|| {
            Error::invalid(format!(
                "{at} has a scale for {}, which the weights lack",
                quoted(&module)
            ))
            .with_hint("move that file away, if it is not of these weights")
        });
        Ok((format!("{}.scale_weight", found?), scale))
    });
    map.tensors = named.collect::<Result<_>>()?;
    let folder = checkpoint.origin.folder.take();
    let mut joined = shards::merge(vec![checkpoint, map])?;
    joined.origin.folder = folder;
    Ok(joined)
}

fn map_beside(weights: &Location) -> Option<Location> {
    Some(weights.beside(map_name(&weights.name())?))
}

pub(super) fn map_name(weights: &str) -> Option<String> {
    Some(format!("{}_map.pt", weights.strip_suffix(".pt")?))
}
