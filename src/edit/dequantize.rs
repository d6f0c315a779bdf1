//! Replacing quantized weights by the floats that they stand for.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use super::cast::float_dtype;
use super::{Edit, Findings};
use crate::checkpoint::Checkpoint;
use crate::error::{Error, Result};
use crate::format::dtype::Dtype;

/// It holds a castable dtype.
pub(crate) struct Dequantize(Dtype);

impl Dequantize {
    pub fn new(spelling: &str) -> Result<Self> {
        float_dtype(spelling).map(Self)
    }
}

impl Edit for Dequantize {
    fn apply(&self, checkpoint: &Arc<Checkpoint>, findings: &mut Findings) -> Arc<Checkpoint> {
        if checkpoint.block_tensors().is_empty() {
            findings.mistakes.push(
                Error::invalid(
                    "there is nothing to dequantize: no tensor has a block type of GGUF",
                )
                .with_hint("leave --dequantize out; it knows no other kind of quantization"),
            );
        }
        let mut overflows = (*checkpoint.overflows).clone();
        let placed = checkpoint.placed().map(|(place, (name, mut tensor))| {
            if tensor.dtype().is_block() {
                let flag = Arc::<AtomicBool>::default();
                tensor = tensor.cast_watched(self.0, Some(flag.clone()));
                overflows.push((name.clone(), flag));
            }
            (place, (name, tensor))
        });
        let plain = checkpoint.with_tensors(placed);
        Checkpoint { overflows: overflows.into(), ..plain }.into()
    }
}
