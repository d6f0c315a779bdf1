//! Finding the values that were finite and no longer are.
//!
//! This uses the old values while they are in memory. Reading them again would double the cost with
//! each edit in a chain.

use std::sync::Arc;

use multiversion::multiversion;

use super::Tensor;
use super::formula::Formula;
use super::overflow::Overflow;
use super::real::Real;
use crate::error::Result;
use crate::format::dtype::Dtype;

/// Lets `change` work on `values`, and fails if one that was finite no longer is. It is not inlined,
/// which keeps the locals of `change` out of the frames that a chain of edits piles up.
#[inline(never)]
pub(crate) fn watching<T: Real>(
    overflow: &Overflow,
    values: &mut [T],
    change: impl FnOnce(&mut [T]) -> Result<()>,
) -> Result<()> {
    let before = (!are_finite(values)).then(|| values.to_vec());
    change(values)?;
    overflow.check(|| before.map_or_else(|| !are_finite(values), |old| any_lost(&old, values)))
}

impl Tensor {
    /// Its values in the dtype `to`. Reading one that is not finite is reported to `overflow`.
    pub(crate) fn finite(&self, to: Dtype, overflow: &Arc<Overflow>) -> Self {
        if self.dtype() == Dtype::F64 {
            return checked::<f64>(self, to, overflow.clone());
        }
        checked::<f32>(self, to, overflow.clone())
    }
}

fn checked<T: Real>(tensor: &Tensor, to: Dtype, overflow: Arc<Overflow>) -> Tensor {
    let own = overflow.clone();
    let values =
        Formula::<T>::of(tensor).map(move |_, values| own.check_stored(|| !are_finite(values)));
    values.rounded(to, Some(overflow))
}

/// Whether a value is finite `before` and not `after`.
pub(super) fn any_lost<T: Real, U: Real>(before: &[T], after: &[U]) -> bool {
    before.iter().zip(after).any(|(old, new)| old.is_finite() && !new.is_finite())
}

#[multiversion(targets("x86_64+avx2"))]
pub(super) fn are_finite<T: Real>(values: &[T]) -> bool {
    // A loop that stopped early would not be vectorised.
    values.iter().fold(true, |all, value| all & value.is_finite())
}
