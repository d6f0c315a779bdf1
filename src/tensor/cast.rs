//! Casts between float dtypes.

use std::sync::Arc;

use super::Tensor;
use super::formula::Formula;
use super::overflow::Overflow;
use crate::format::dtype::Dtype::{self, F64};

impl Dtype {
    pub(crate) fn is_castable(self) -> bool {
        matches!(self, Self::F64 | Self::F32 | Self::F16 | Self::BF16)
    }
}

impl Tensor {
    pub(crate) fn is_changed_by_cast(&self, to: Dtype) -> bool {
        (self.dtype().is_castable() || self.dtype().is_block()) && self.dtype() != to
    }

    /// This tensor in another float dtype, decoded if need be. One that has no floats passes
    /// unchanged. A finite value that becomes infinite is reported to `overflow`.
    pub(crate) fn cast(&self, to: Dtype, overflow: Option<Arc<Overflow>>) -> Self {
        if self.dtype().is_block() {
            return self.decoded().cast(to, overflow);
        }
        if self.dtype() == to || !(self.dtype().is_castable() || self.dtype().is_small_float()) {
            return self.clone();
        }
        Self::elementwise(vec![self.clone()], |inputs| inputs[0].converted(to, overflow))
    }

    /// Converts the values to `to`, which must be castable. This tensor must hold floats.
    pub(crate) fn converted(&self, to: Dtype, overflow: Option<Arc<Overflow>>) -> Self {
        if self.dtype() == F64 {
            Formula::<f64>::of(self).rounded(to, overflow)
        } else {
            Formula::<f32>::of(self).rounded(to, overflow)
        }
    }
}
