//! Casting every float tensor to one dtype.

use std::sync::Arc;

use super::Edit;
use crate::checkpoint::Checkpoint;
use crate::error::Result;
use crate::format::dtype::Dtype;
use crate::tensor::Tensor;

/// Holds a castable dtype.
pub(crate) struct Cast(pub Dtype);

impl Edit for Cast {
    fn apply(&self, checkpoint: &Arc<Checkpoint>) -> Result<Arc<Checkpoint>> {
        let is_changed = |tensor: &Tensor| tensor.dtype().is_castable() && tensor.dtype() != self.0;
        if !checkpoint.tensors.values().any(is_changed) {
            return Ok(checkpoint.clone());
        }
        let cast =
            checkpoint.tensors().map(|(name, tensor)| (name.to_owned(), tensor.cast(self.0)));
        Ok(checkpoint.with_tensors(cast.collect()).into())
    }
}
