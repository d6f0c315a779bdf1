//! Casting float tensors to one dtype.

use std::sync::Arc;

use super::glob::Limits;
use super::{Edit, Findings, config};
use crate::checkpoint::Checkpoint;
use crate::error::{Error, Result, quoted};
use crate::format::dtype::Dtype;
use crate::quantized::Scales;
use crate::tensor::Tensor;

/// The cast of `as/`, which changes every float tensor and nothing else. It holds a castable dtype.
pub(crate) struct CastEveryFloat(pub Dtype);

impl Edit for CastEveryFloat {
    fn apply(&self, checkpoint: &Arc<Checkpoint>, _: &mut Findings) -> Arc<Checkpoint> {
        if !checkpoint.tensors.values().any(|tensor| is_changed(tensor, self.0)) {
            return checkpoint.clone();
        }
        let all = checkpoint.placed();
        let cast = all.map(|(place, (name, tensor))| (place, (name, tensor.cast(self.0))));
        checkpoint.with_tensors(cast).into()
    }
}

fn is_changed(tensor: &Tensor, to: Dtype) -> bool {
    (tensor.dtype().is_castable() || tensor.dtype().is_block()) && tensor.dtype() != to
}

/// The cast of a model. It leaves the scales of quantized weights alone, and updates the config.
pub(crate) struct Cast {
    dtype: Dtype,
    limits: Limits,
}

impl Cast {
    pub fn new(spelling: &str, limits: Limits) -> Result<Self> {
        Ok(Self { dtype: float_dtype(spelling)?, limits })
    }
}

/// A dtype that floats can be cast to.
pub(super) fn float_dtype(spelling: &str) -> Result<Dtype> {
    // Variants are named so.
    let dtype = Dtype::from_spelling(&spelling.to_ascii_lowercase().replace("fp", "f")).ok();
    dtype.filter(|dtype| dtype.is_castable()).ok_or_else(|| {
        Error::usage(format!("floats cannot be cast to {}", quoted(spelling)))
            .with_hint("give bf16, f16, f32 or f64")
    })
}

impl Edit for Cast {
    fn apply(&self, checkpoint: &Arc<Checkpoint>, findings: &mut Findings) -> Arc<Checkpoint> {
        findings.mistakes.extend(self.limits.mistakes(&checkpoint.names()));
        let (scales, mut overflows) = (Scales::of(checkpoint), (*checkpoint.overflows).clone());
        let placed = checkpoint.placed().map(|(place, (name, mut tensor))| {
            if is_changed(&tensor, self.dtype)
                && self.limits.include(&name)
                && !scales.include(&name)
            {
                tensor = tensor.cast_watched(self.dtype, Some(overflows.watch(&name))).edited();
            }
            (place, (name, tensor))
        });
        let mut cast = checkpoint.with_tensors(placed);
        cast.overflows = overflows.into();
        config::set_dtype(&mut cast, self.dtype, &mut findings.warnings);
        cast.into()
    }
}
