//! What it takes to write a scheme, and the weights that are given to one.

use std::sync::Arc;

use serde_json::Value;

use super::rounding::largest_of_groups;
use crate::checkpoint::Loss;
use crate::error::{Error, Result};
use crate::format::dtype::Dtype;
use crate::load::scan::scan;
use crate::tensor::pass::Pass;
use crate::tensor::{Tensor, content};
use crate::text::quoted;

/// The tensors of a quantized layer, each with its name inside the layer. The codes come first, and
/// then their scales.
pub(crate) type Layer = Vec<(&'static str, Tensor)>;

pub(crate) struct Encoder {
    /// Its name after `--quantize`.
    pub name: &'static str,
    pub loader: Loader,
    /// What a weight's rows and columns have to be multiples of.
    pub multiples: [u64; 2],
    pub encode: fn(&Plain) -> Layer,
    /// Its `quantization_config`, given the modules that were left and the model's dtype.
    pub settings: fn(&[String], Dtype) -> Value,
}

/// What loads a scheme. Each has its own limits.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Loader {
    Fp8,
    CompressedTensors,
    Bitsandbytes,
    Comfy,
}

/// A matrix to quantize.
pub(crate) struct Plain {
    /// Its values, in F32 or a narrower float.
    pub(super) tensor: Tensor,
    pub(super) shape: [u64; 2],
    /// The largest magnitude in it and in the weights that a loader fuses it with.
    pub(super) largest: Arc<Pass<f32>>,
    pub loss: Arc<Loss>,
}

impl Plain {
    /// `weights` are matrices of floats that a loader fuses, or just one.
    pub fn fused(weights: Vec<(&str, Tensor)>) -> Vec<Self> {
        let narrowed =
            |it: Tensor| if it.dtype().fits_f32() { it } else { it.cast(Dtype::F32, None) };
        let weights = weights.into_iter().map(|(name, it)| (Loss::of(name), narrowed(it)));
        let (losses, tensors): (Vec<_>, Vec<_>) = weights.unzip();
        let source = content::concat(tensors.iter().map(|it| it.content.clone()));
        let own = (losses.clone(), tensors.clone());
        let largest = Pass::new(source, move |progress| {
            let (losses, tensors) = &own;
            let visit = |which: usize, first, count| {
                let largest = largest_of_groups(&tensors[which].read_f32(first, count)?, count)[0];
                check_finite(&losses[which].name, largest.into()).map(|()| largest)
            };
            let each = scan(&Vec::from_iter(tensors), visit, f32::max, progress)?;
            Ok(each.into_iter().fold(0.0, f32::max))
        });
        let plain = |(loss, tensor): (_, Tensor)| {
            let shape = [tensor.shape()[0], tensor.shape()[1]];
            Self { tensor, shape, largest: largest.clone(), loss }
        };
        losses.into_iter().zip(tensors).map(plain).collect()
    }
}

/// Fails unless `measure`, which depends on every value of a weight, is finite.
pub(crate) fn check_finite(name: &str, measure: f64) -> Result<()> {
    if measure.is_finite() {
        return Ok(());
    }
    let message = format!("{} has infinite or NaN values, which no code stands for", quoted(name));
    Err(Error::invalid(message)
        .with_hint("its training may have diverged: `safetfs check --values` finds them"))
}
