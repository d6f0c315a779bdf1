//! Casting float tensors to one dtype.

use std::sync::Arc;

use serde::{Deserialize, Deserializer, de};

use super::builder::Builder;
use super::config;
use super::filter::NameFilter;
use super::findings::Findings;
use crate::checkpoint::Checkpoint;
use crate::error::{Error, Result};
use crate::format::dtype::Dtype;
use crate::quantized::Scales;
use crate::text::quoted;

/// Parses a dtype that floats can be cast to. It can also be spelt as in a file's variant, `fp16`.
pub(crate) fn float_dtype(spelling: &str) -> Result<Dtype> {
    let dtype = Dtype::from_spelling(&spelling.to_ascii_lowercase().replace("fp", "f")).ok();
    dtype.filter(|dtype| dtype.is_castable()).ok_or_else(|| {
        Error::usage(format!("floats cannot be cast to {}", quoted(spelling)))
            .with_hint("give bf16, f16, f32 or f64")
    })
}

pub(super) fn deserialize_dtype<'de, D: Deserializer<'de>>(from: D) -> Result<Dtype, D::Error> {
    float_dtype(&String::deserialize(from)?).map_err(|error| de::Error::custom(error.report()))
}

pub(super) fn apply(
    base: &Arc<Checkpoint>,
    dtype: Dtype,
    filter: &NameFilter,
    findings: &mut Findings,
) -> Result<Arc<Checkpoint>> {
    float_dtype(dtype.name())?;
    findings.mistakes.extend(filter.mistakes(&base.names()));
    let scales = Scales::of(base);
    let mut builder = Builder::new(base);
    for (name, tensor) in base.tensors() {
        if tensor.is_changed_by_cast(dtype) && filter.includes(name) && !scales.include(name) {
            let overflow = builder.overflow_flag(name);
            builder.set(name, tensor.cast_watched(dtype, Some(overflow)).edited());
        }
    }
    let mut cast = builder.finish(findings);
    config::set_dtype(&mut cast, dtype, &mut findings.warnings);
    Ok(cast.into())
}
