//! Converting a tensor to any dtype of numbers, integers included, as NumPy's `astype` does.

use super::Tensor;
use super::formula::Formula;
use super::overflow::Overflow;
use super::records::records;
use crate::error::{Error, Result};
use crate::format::dtype::{Dtype, Spec};

/// Stores `values` as the integer dtype `to`. NumPy would wrap those that do not fit.
pub(super) fn store_integers(
    values: impl Iterator<Item = i128>,
    to: Dtype,
    out: &mut [u8],
) -> Result<()> {
    let is_signed = matches!(to, Dtype::I8 | Dtype::I16 | Dtype::I32 | Dtype::I64);
    let least = if is_signed { -(1_i128 << (to.bits() - 1)) } else { 0 };
    let range = least..least + (1 << to.bits());
    for (out, value) in out.chunks_mut(to.width() as usize).zip(values) {
        if !range.contains(&value) {
            return Err(Error::invalid(format!("a value of a lazy tensor does not fit {to}"))
                .with_hint("choose a dtype with more range"));
        }
        out.copy_from_slice(&value.to_le_bytes()[..out.len()]);
    }
    Ok(())
}

impl Tensor {
    /// Floats are rounded to the nearest float, and towards zero to an integer.
    pub(crate) fn astype(&self, to: Dtype) -> Result<Self> {
        let from = self.dtype();
        if from == to {
            return Ok(self.clone());
        }
        self.check_has_values()?;
        if from == Dtype::C64 || !(to.is_castable() || to.is_integer()) {
            return Err(Error::invalid(format!("{from} cannot be converted to {to}"))
                .with_hint("real numbers convert to F64, F32, F16, BF16, integers and BOOL"));
        }
        let overflow = Overflow::unnamed();
        let watch = Some(overflow.clone());
        let converted = match (to.is_integer(), from.is_integer()) {
            (true, _) => self.as_integers(to),
            // Through F64, a large integer would be rounded twice.
            (false, true) if to == Dtype::F32 => {
                let own = self.clone();
                let read = move |first, count| {
                    Ok(own.read_integers(first, count)?.into_iter().map(|it| it as f32).collect())
                };
                Formula::new(self.shape(), &self.content, read).rounded(to, watch)
            }
            (false, true) => Formula::<f64>::of(self).rounded(to, watch),
            (false, false) => self.cast(to, watch),
        };
        converted.computed(self.steps(), overflow)
    }

    fn as_integers(&self, to: Dtype) -> Self {
        let own = self.clone();
        let width = to.width() as usize;
        let content = records(self.content.clone(), self.elements(), width, move |first, out| {
            let count = out.len() / width;
            if own.dtype().is_integer() && to != Dtype::Bool {
                return store_integers(own.read_integers(first, count)?.into_iter(), to, out);
            }
            let whole = |value: f64| match to {
                Dtype::Bool => (value != 0.0).into(),
                _ if value.is_nan() => i128::MAX,
                _ => value as i128,
            };
            store_integers(own.read_f64(first, count)?.into_iter().map(whole), to, out)
        });
        Self { spec: Spec::new(to, self.shape()), content }
    }
}
