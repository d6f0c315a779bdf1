//! Tensors whose memory belongs to Python or to another library.

use std::sync::Arc;

use crate::error::{Error, Result};
use crate::format::dtype::Spec;
use crate::load::buffer::{Buffer, Memory};
use crate::tensor::content::ContentRef;
use crate::tensor::{Tensor, array};

/// Wraps an array in foreign memory as a tensor. `memory` is given the distance from the lowest
/// byte to the first element. `strides` are in bytes, and `None` for a dense array.
///
/// # Safety
///
/// Every element that the shape and the strides describe is within that memory.
pub(super) unsafe fn foreign(
    spec: Spec,
    strides: Option<&[i64]>,
    is_big_endian: bool,
    memory: impl FnOnce(u64) -> Arc<dyn Memory>,
) -> Result<Tensor> {
    let nbytes = spec
        .nbytes()
        .ok_or_else(|| Error::invalid(format!("{spec} is not a whole number of bytes")))?;
    let Some(strides) = strides.filter(|_| nbytes > 0) else {
        // SAFETY: a dense array has `nbytes` from its first element.
        return Ok(Tensor { spec, content: Arc::new(unsafe { Buffer::new(memory(0), nbytes) }) });
    };
    if spec.dtype.bits() < 8 || strides.len() != spec.shape.len() {
        return Err(Error::invalid(format!("{spec} cannot have the strides {strides:?}"))
            .with_hint("make the tensor contiguous"));
    }
    let reach = || spec.shape.iter().zip(strides).map(|(&size, stride)| (size as i64 - 1) * stride);
    let below = reach().map(|bytes| bytes.min(0).unsigned_abs()).sum::<u64>();
    let span = reach().map(i64::unsigned_abs).sum::<u64>() + spec.dtype.width();
    // SAFETY: the span runs from the array's lowest byte to its highest.
    let source: ContentRef = Arc::new(unsafe { Buffer::new(memory(below), span) });
    Ok(array::tensor(&source, spec, below, strides, is_big_endian))
}
