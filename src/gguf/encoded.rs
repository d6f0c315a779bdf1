//! A tensor whose blocks are computed as they are read.

use multiversion::multiversion;

use super::encode::encode;
use super::imatrix::Importance;
use crate::error::{Error, Result};
use crate::format::dtype::{Dtype, Spec};
use crate::quantized::check_finite;
use crate::tensor::Tensor;
use crate::tensor::records::{alongside, in_batches};
use crate::text::quoted;

/// About how many values are encoded at a time: few enough to stay in a core's cache.
const BATCH: u64 = 1 << 16;
/// The largest F16, which every type has for its scales.
const LARGEST: f32 = 65504.0;

/// `weight` must be of floats, in rows that are whole blocks of `dtype`.
pub(crate) fn encoded(
    name: &str,
    weight: &Tensor,
    dtype: Dtype,
    importance: Option<Importance>,
) -> Result<Tensor> {
    let (&[.., rows, columns], 1..) = (weight.shape(), weight.elements()) else {
        return Err(weight.misshapen(name, "a matrix"));
    };
    let weight =
        if weight.dtype() == Dtype::F64 { weight.cast(Dtype::F32, None) } else { weight.clone() };
    let spec = Spec::new(dtype, weight.shape());
    let width =
        dtype.bytes_of(columns).ok_or_else(|| weight.misshapen(name, "whole blocks"))? as usize;
    let inputs = importance
        .iter()
        .fold(weight.content.clone(), |own, it| alongside(&own, &it.sums.content, true));
    let (count, batch) = (weight.elements() / columns, BATCH.div_ceil(columns) as usize);
    let name = name.to_owned();
    let content = in_batches(inputs, count, width, batch, move |mut row, mut out| {
        // Each matrix of a stack has its own importance.
        while !out.is_empty() {
            let count = (out.len() / width).min((rows - row % rows) as usize);
            let values = weight.read_f32(row * columns, count * columns as usize)?;
            if !are_in_range(&values) {
                check_finite(&name, values.iter().copied().map(f64::from).sum())?;
                let name = quoted(&name);
                return Err(Error::invalid(format!(
                    "{name} has values beyond {LARGEST}, which {dtype} cannot hold"
                ))
                .with_hint("choose --quantize bf16"));
            }
            let importance =
                importance.as_ref().map(|it| it.of_matrix(row / rows, columns)).transpose()?;
            let now;
            (now, out) = out.split_at_mut(count * width);
            encode(dtype, &values, importance.as_deref(), now);
            row += count as u64;
        }
        Ok(())
    });
    Ok(Tensor { spec, content })
}

#[multiversion(targets("x86_64+avx2"))]
fn are_in_range(values: &[f32]) -> bool {
    values.iter().fold(true, |all, value| all & (value.abs() <= LARGEST))
}
