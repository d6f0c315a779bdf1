//! Quantizing the scales of a block's groups, which share a scale of their own.

use super::lanes::{byte, nearest};
use super::search::NEGLIGIBLE;

/// The scale of `scales`, and their codes from 0 to `top`, by the largest alone.
pub(super) fn by_largest<const G: usize>(scales: &[f32; G], top: f32) -> (f32, [u8; G]) {
    let largest = largest(scales);
    let factor = if largest > 0.0 { top / largest } else { 0.0 };
    (largest / top, scales.map(|scale| byte(factor * scale)))
}

fn largest(scales: &[f32]) -> f32 {
    scales.iter().fold(0.0, |largest, &scale| if scale > largest { scale } else { largest })
}

/// The first of `scales` that is furthest from zero.
pub(super) fn extreme(scales: &[f32]) -> f32 {
    scales.iter().fold(0.0, |found, &scale| if scale.abs() > found.abs() { scale } else { found })
}

/// As [`by_largest`], for the least weighted error.
#[expect(clippy::float_cmp, reason = "codes are whole numbers")]
pub(super) fn by_search<const G: usize>(
    scales: &[f32; G],
    weights: &[f32; G],
    top: f32,
) -> (f32, [u8; G]) {
    let largest = largest(scales);
    if largest < NEGLIGIBLE {
        return (0.0, [0; G]);
    }
    let pairs = || scales.iter().copied().zip(weights.iter().copied());
    let error = |factor: f32, code_of: &dyn Fn(f32) -> f32| {
        pairs().fold(0.0, |sum, (scale, weight)| {
            let error = scale - 1.0 / factor * code_of(factor * scale);
            sum + weight * error * error
        })
    };
    let capped = |value| nearest(value).min(top);
    let mut factor = top / largest;
    let mut least = error(factor, &|value| f32::from(byte(value)));
    for trial in (-4..0_i8).chain(1..5) {
        let tried = (0.1 * f32::from(trial) + top) / largest;
        let error = error(tried, &capped);
        if error < least {
            (least, factor) = (error, tried);
        }
    }
    let mut codes = [0; G];
    let (mut products, mut squares) = (0.0, 0.0);
    for (stored, (scale, weight)) in codes.iter_mut().zip(pairs()) {
        let code = capped(factor * scale);
        *stored = byte(code);
        (products, squares) = (products + weight * scale * code, squares + weight * code * code);
    }
    for _ in 0..5 {
        let before = codes;
        for (stored, (scale, weight)) in codes.iter_mut().zip(pairs()) {
            let code = f32::from(*stored);
            let others = products - weight * scale * code;
            let other_squares = squares - weight * code * code;
            let new = capped(scale * other_squares / others);
            let new_products = others + weight * scale * new;
            let new_squares = other_squares + weight * new * new;
            let gains = new_products * new_products * squares > products * products * new_squares;
            if others > 0.0 && other_squares > 0.0 && new != code && gains {
                (*stored, products, squares) = (byte(new), new_products, new_squares);
            }
        }
        if codes == before {
            break;
        }
    }
    (if squares > 0.0 { products / squares } else { 0.0 }, codes)
}
