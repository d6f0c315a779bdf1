//! Detecting that arithmetic has changed a finite value into an infinity or NaN.
//!
//! The check uses the old values while they are in memory. Reading them again would double the cost
//! with each edit in a chain.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use multiversion::multiversion;

use super::real::Real;

/// Lets `change` work on `values`, and sets `overflow` if one that was finite no longer is.
pub(super) fn watching<T: Real, R>(
    overflow: &AtomicBool,
    values: &mut [T],
    change: impl FnOnce(&mut [T]) -> R,
) -> R {
    let before = (!are_finite(values)).then(|| values.to_vec());
    let result = change(values);
    match before {
        Some(before) => compare(overflow, &before, values),
        None if are_finite(values) => {}
        None => overflow.store(true, Relaxed),
    }
    result
}

/// Sets `overflow` if a value is finite `before` and not `after`.
pub(super) fn compare<T: Real, U: Real>(overflow: &AtomicBool, before: &[T], after: &[U]) {
    if before.iter().zip(after).any(|(old, new)| old.is_finite() && !new.is_finite()) {
        overflow.store(true, Relaxed);
    }
}

#[multiversion(targets("x86_64+avx2"))]
pub(super) fn are_finite<T: Real>(values: &[T]) -> bool {
    // A loop that stopped early would not be vectorised.
    values.iter().fold(true, |all, value| all & value.is_finite())
}
