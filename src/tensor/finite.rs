//! Finding the values that were finite and no longer are.
//!
//! This uses the old values while they are in memory. Reading them again would double the cost with
//! each edit in a chain.

use multiversion::multiversion;

use super::overflow::Overflow;
use super::real::Real;
use crate::error::Result;

/// Lets `change` work on `values`, and fails if one that was finite no longer is. It is not inlined,
/// which keeps the locals of `change` out of the frames that a chain of edits piles up.
#[inline(never)]
pub(super) fn watching<T: Real>(
    overflow: &Overflow,
    values: &mut [T],
    change: impl FnOnce(&mut [T]) -> Result<()>,
) -> Result<()> {
    let before = (!are_finite(values)).then(|| values.to_vec());
    change(values)?;
    overflow.check(|| before.map_or_else(|| !are_finite(values), |old| any_lost(&old, values)))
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
