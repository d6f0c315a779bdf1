//! Giving tensors what a GGUF keeps apart from them: a true shape, or a scale.

use crate::checkpoint::Checkpoint;
use crate::error::{Error, Result};
use crate::format::dtype::{Dtype, Spec};
use crate::format::gguf::TRUE_SHAPE;
use crate::format::json;
use crate::text::quoted;

/// Gives the tensors of a GGUF model their true shapes, and NVFP4 the scale of the whole tensor.
pub(super) fn completed(mut checkpoint: Checkpoint) -> Result<Checkpoint> {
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
