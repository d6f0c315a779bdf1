//! Finding the scale that fits each group of values best.
//!
//! Each search tries some scales near the obvious one, rounds the values by each, and fits a scale to
//! those codes by weighted least squares. The order of the arithmetic decides ties, and is ggml's.

use multiversion::multiversion;

use super::lanes::{Groups, Lanes, Mask};

/// A group whose values are all smaller than this counts as zeros.
pub(super) const NEGLIGIBLE: f32 = 1e-15;
/// The values that the codes of `IQ4_NL` and `IQ4_XS` stand for.
const LEVELS: [f32; 16] = [
    -127.0, -104.0, -83.0, -65.0, -49.0, -35.0, -22.0, -10.0, 1.0, 13.0, 25.0, 38.0, 53.0, 69.0,
    89.0, 113.0,
];

/// A value is about `scale` times its code, plus `offset`. No code is negative.
pub(super) struct Fit<const N: usize> {
    pub scale: Lanes,
    pub offset: Lanes,
    pub codes: Groups<N>,
}

/// The numbers of steps that a group's range is tried in: the top code, plus each of these.
#[derive(Clone, Copy)]
pub(super) struct Trials {
    pub first: f32,
    pub step: f32,
    pub count: u8,
    /// Whether errors count by their size, and not by their square.
    pub is_absolute: bool,
}

impl Trials {
    /// Those of every type, if it has an importance matrix.
    pub const FINE: Self = Self { first: -0.9, step: 0.05, count: 37, is_absolute: false };
}

/// Fits codes from 0 to `top`, with an offset that is never positive.
#[multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl", "x86_64+avx2"))]
pub(super) fn with_offset<const N: usize>(
    values: &Groups<N>,
    weights: &Groups<N>,
    top: f32,
    trials: Trials,
) -> Fit<N> {
    let [mut low, mut high] = [values[0]; 2];
    let (mut total, mut weighted) = (weights[0], weights[0] * values[0]);
    for (&value, &weight) in values.iter().zip(weights).skip(1) {
        low = value.below(low).pick(value, low);
        high = value.above(high).pick(value, high);
        (total, weighted) = (total + weight, weighted + weight * value);
    }
    low = low.above(0.0).pick(0.0, low);
    let has_range = high.above(low);
    let mut best =
        Candidate { low, factor: Lanes::all(top) / (high - low), offset: low, scale: low };
    best.scale = Lanes::all(1.0) / best.factor;
    let mut codes = best.codes(values, top);
    let mut least = best.error(values, weights, &codes, trials);
    for trial in 0..trials.count {
        let steps = trials.first + trials.step * f32::from(trial) + top;
        let (low, factor) = (best.offset, Lanes::all(steps) / (high - best.offset));
        let [mut sum, mut squares, mut products] = [Lanes::ZERO; 3];
        for ((code, &value), &weight) in codes.iter_mut().zip(values).zip(weights) {
            *code = (factor * (value - low)).codes(0.0, top);
            let part = weight * *code;
            (sum, squares, products) =
                (sum + part, squares + part * *code, products + part * value);
        }
        let determinant = total * squares - sum * sum;
        let scale = (total * products - weighted * sum) / determinant;
        let offset = (squares * weighted - sum * products) / determinant;
        let is_positive = offset.above(0.0);
        let scale = is_positive.pick(products / squares, scale);
        let tried = Candidate { low, factor, scale, offset: is_positive.pick(0.0, offset) };
        let error = tried.error(values, weights, &codes, trials);
        let is_better = determinant.above(0.0) & error.below(least);
        least = is_better.pick(error, least);
        best = Candidate {
            low: is_better.pick(low, best.low),
            factor: is_better.pick(factor, best.factor),
            scale: is_better.pick(tried.scale, best.scale),
            offset: is_better.pick(tried.offset, best.offset),
        };
    }
    best.factor = has_range.pick(best.factor, 0.0);
    Fit {
        scale: has_range.pick(best.scale, 0.0),
        offset: has_range.pick(best.offset, low),
        codes: best.codes(values, top),
    }
}

/// The codes that come of multiplying by `factor` from `low` on, and the line that was fitted to them.
struct Candidate {
    low: Lanes,
    factor: Lanes,
    scale: Lanes,
    offset: Lanes,
}

#[expect(clippy::inline_always, reason = "each caller is compiled for its own instructions")]
impl Candidate {
    #[inline(always)]
    fn codes<const N: usize>(&self, values: &Groups<N>, top: f32) -> Groups<N> {
        let mut codes = *values;
        for code in &mut codes {
            *code = (self.factor * (*code - self.low)).codes(0.0, top);
        }
        codes
    }

    #[inline(always)]
    fn error<const N: usize>(
        &self,
        values: &Groups<N>,
        weights: &Groups<N>,
        codes: &Groups<N>,
        trials: Trials,
    ) -> Lanes {
        let mut sum = Lanes::ZERO;
        for ((&code, &value), &weight) in codes.iter().zip(values).zip(weights) {
            let error = self.scale * code + self.offset - value;
            sum = sum + weight * if trials.is_absolute { error.abs() } else { error * error };
        }
        sum
    }
}

/// The first of each group's values that is furthest from zero.
#[expect(clippy::inline_always, reason = "each caller is compiled for its own instructions")]
#[inline(always)]
fn extreme<const N: usize>(values: &Groups<N>) -> Lanes {
    let mut found = Lanes::ZERO;
    for &value in values {
        found = value.abs().above(found.abs()).pick(value, found);
    }
    found
}

/// Fits `2 * half` codes, of which `half` stands for zero.
#[multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl", "x86_64+avx2"))]
pub(super) fn centred<const N: usize>(
    values: &Groups<N>,
    weights: &Groups<N>,
    half: f32,
) -> Fit<N> {
    let extreme = extreme(values);
    let [mut scale, mut gain, mut best] = [Lanes::ZERO; 3];
    for trial in [0_i8].into_iter().chain(-9..0).chain(1..10) {
        let factor = Lanes::all(-(half + 0.1 * f32::from(trial))) / extreme;
        let [mut products, mut squares] = [Lanes::ZERO; 2];
        for (&value, &weight) in values.iter().zip(weights) {
            let code = (factor * value).codes(-half, half - 1.0);
            (products, squares) =
                (products + weight * value * code, squares + weight * code * code);
        }
        if trial == 0 {
            scale = squares.differs_from(0.0).pick(products / squares, 0.0);
            (gain, best) = (scale * products, factor);
            continue;
        }
        let is_better = squares.above(0.0) & (products * products).above(gain * squares);
        scale = is_better.pick(products / squares, scale);
        gain = is_better.pick(scale * products, gain);
        best = is_better.pick(factor, best);
    }
    let is_zero = extreme.abs().below(NEGLIGIBLE);
    let mut codes = *values;
    for code in &mut codes {
        *code = is_zero.pick(0.0, (best * *code).codes(-half, half - 1.0) + half);
    }
    Fit { scale: is_zero.pick(0.0, scale), offset: Lanes::ZERO, codes }
}

/// As [`centred`], weighing values by their squares. It tries one scale, and then moves single codes.
#[multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl", "x86_64+avx2"))]
pub(super) fn centred_by_moves<const N: usize>(values: &Groups<N>, half: f32) -> Fit<N> {
    let extreme = extreme(values);
    let factor = Lanes::all(-half) / extreme;
    let mut codes = *values;
    let [mut products, mut squares] = [Lanes::ZERO; 2];
    for (code, &value) in codes.iter_mut().zip(values) {
        let weight = value * value;
        *code = (factor * value).codes(-half, half - 1.0);
        (products, squares) = (products + weight * value * *code, squares + weight * *code * *code);
    }
    for _ in 0..5 {
        let mut has_moved = Mask::NONE;
        for (code, &value) in codes.iter_mut().zip(values) {
            let weight = value * value;
            let others = products - weight * value * *code;
            let other_squares = squares - weight * *code * *code;
            let new = (value * other_squares / others).codes(-half, half - 1.0);
            let new_products = others + weight * value * new;
            let new_squares = other_squares + weight * new * new;
            let gains =
                (new_products * new_products * squares).above(products * products * new_squares);
            let moves =
                others.above(0.0) & new.differs_from(*code) & new_squares.above(0.0) & gains;
            *code = moves.pick(new, *code);
            products = moves.pick(new_products, products);
            squares = moves.pick(new_squares, squares);
            has_moved = has_moved | moves;
        }
        if !has_moved.is_any() {
            break;
        }
    }
    let is_zero = extreme.abs().below(NEGLIGIBLE);
    for code in &mut codes {
        *code = is_zero.pick(0.0, *code + half);
    }
    let scale = is_zero.pick(0.0, squares.above(0.0).pick(products / squares, 0.0));
    Fit { scale, offset: Lanes::ZERO, codes }
}

/// What `table` has for the nearest of the `LEVELS`. A tie goes to the higher.
#[expect(clippy::inline_always, reason = "each caller is compiled for its own instructions")]
#[inline(always)]
fn by_level(value: Lanes, table: &[f32; 16]) -> Lanes {
    let mut found = Lanes::all(table[15]);
    for level in (0..15).rev() {
        found =
            value.below(f32::midpoint(LEVELS[level], LEVELS[level + 1])).pick(table[level], found);
    }
    found
}

/// Fits a scale for the `LEVELS`.
#[multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl", "x86_64+avx2"))]
pub(super) fn scale_of_levels(values: &Groups<32>, weights: &Groups<32>) -> Lanes {
    let extreme = extreme(values);
    let [mut scale, mut gain] = [Lanes::ZERO; 2];
    for trial in [None].into_iter().chain((-7..=7_i8).map(Some)) {
        let factor = match trial {
            None => Lanes::all(1.0) / (-extreme / LEVELS[0]),
            Some(trial) => Lanes::all(f32::from(trial) + LEVELS[0]) / extreme,
        };
        let [mut products, mut squares] = [Lanes::ZERO; 2];
        for (&value, &weight) in values.iter().zip(weights) {
            let level = by_level(factor * value, &LEVELS);
            let part = weight * level;
            (products, squares) = (products + part * value, squares + part * level);
        }
        let mut is_better = squares.above(0.0);
        if trial.is_some() {
            is_better = is_better & (products * products).above(gain * squares);
        }
        scale = is_better.pick(products / squares, scale);
        gain = is_better.pick(scale * products, gain);
    }
    extreme.abs().below(NEGLIGIBLE).pick(0.0, scale)
}

/// The numbers of the `LEVELS` that are nearest to the values, at this scale.
#[multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl", "x86_64+avx2"))]
pub(super) fn levels(values: &Groups<32>, scale: Lanes) -> Groups<32> {
    let numbers = std::array::from_fn(|number| number as f32);
    let factor = scale.differs_from(0.0).pick(Lanes::all(1.0) / scale, 0.0);
    let mut codes = *values;
    for code in &mut codes {
        *code = by_level(factor * *code, &numbers);
    }
    codes
}

/// Rounds the values again, by the scale and the offset that are stored. Where that scale is zero, the
/// codes stay. `zero` is the code that stands for the offset.
#[multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl", "x86_64+avx2"))]
pub(super) fn round_again<const N: usize>(
    fit: &mut Fit<N>,
    values: &Groups<N>,
    zero: f32,
    top: f32,
) {
    let has_scale = fit.scale.differs_from(0.0);
    for (code, &value) in fit.codes.iter_mut().zip(values) {
        let new = ((value - fit.offset) / fit.scale).codes(-zero, top - zero) + zero;
        *code = has_scale.pick(new, *code);
    }
}
