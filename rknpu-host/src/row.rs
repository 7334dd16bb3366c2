//! What lies between a layer's products, for one row at a time. These suit the passes of a
//! [pipeline](crate::Device::pipeline).
//!
//! They are written in lanes, so that they compile to NEON.

use crate::chip::TILE_DEPTH;
use crate::float::{self, EXPONENT_BIAS, FP16_BYTES, MANTISSA_BITS};
use crate::simd;
use half::f16;
use std::array::from_fn;
use std::f32::consts::{LN_2, LOG2_E};

const LANES: usize = 16;
/// Adding this leaves the nearest integer n in the low bits, with an exponent's bias. Shifted up, those are the bits of 2^n.
const ROUNDER: f32 = float::ROUNDER + EXPONENT_BIAS;

/// `a × b + c`, in one instruction where every processor has that.
#[inline(always)]
fn multiply_add(a: f32, b: f32, c: f32) -> f32 {
    if cfg!(target_arch = "aarch64") { a.mul_add(b, c) } else { a * b + c }
}

/// The sum of a term for each value. Lanes have sums of their own, as floats may not be reordered otherwise.
#[inline(always)]
fn sum_of(row: &[f32], term: impl Fn(f32) -> f32) -> f32 {
    let (groups, rest) = row.as_chunks::<LANES>();
    let lanes = groups.iter().fold([0.0; LANES], |sums, group| from_fn(|lane| sums[lane] + term(group[lane])));
    let quarters: [f32; 4] = from_fn(|lane| (lanes[lane] + lanes[lane + 4]) + (lanes[lane + 8] + lanes[lane + 12]));
    quarters.into_iter().chain(rest.iter().map(|&value| term(value))).sum()
}

/// The mean of the terms. Their sum may overflow where that does not.
#[inline(always)]
fn mean_of(row: &[f32], term: impl Fn(f32) -> f32 + Copy) -> f32 {
    match sum_of(row, term) {
        sum if sum.is_finite() => sum / row.len() as f32,
        _ => (row.iter().map(|&value| f64::from(term(value))).sum::<f64>() / row.len() as f64) as f32,
    }
}

/// `e^x`, with a relative error below 3e-7. It is 0 below −87.7, and infinite above 88.4.
#[inline(always)]
fn exp(x: f32) -> f32 {
    /// ln 2 in two parts, of which the first has so few bits that its multiples are exact.
    const LN_2_PARTS: [f32; 2] = [0.693_145_75, 1.428_606_8e-6];
    // e^x = 2^n × e^r, where n is the integer nearest to x / ln 2. Adding `ROUNDER` leaves n plus an exponent's bias in the
    // low bits, which shifted up are the bits of 2^n. At the ends of the clamp, those are zero and infinity.
    let x = x.clamp(-88.0, 89.0);
    let biased = multiply_add(x, LOG2_E, ROUNDER);
    let n = biased - ROUNDER;
    let r = multiply_add(n, -LN_2_PARTS[1], multiply_add(n, -LN_2_PARTS[0], x));

    // The series of e^r, from r^6 down. |r| is at most half of ln 2.
    let taylor = [1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0];
    let e_to_r = taylor.into_iter().fold(1.0 / 720.0, |sum, coefficient| multiply_add(sum, r, coefficient));
    e_to_r * f32::from_bits(biased.to_bits() << MANTISSA_BITS)
}

/// Adds another row.
pub fn add(row: &mut [f32], other: &[f32]) {
    row.iter_mut().zip(other).for_each(|(value, other)| *value += other);
}

/// Multiplies by another row.
pub fn multiply(row: &mut [f32], other: &[f32]) {
    row.iter_mut().zip(other).for_each(|(value, other)| *value *= other);
}

/// Multiplies by a number.
pub fn scale(row: &mut [f32], factor: f32) {
    row.iter_mut().for_each(|value| *value *= factor);
}

/// Divides by `√(mean(x²) + ε)`.
pub fn rms_norm(row: &mut [f32], epsilon: f32) {
    scale(row, (mean_of(row, |value| value * value) + epsilon).sqrt().recip());
}

/// Takes the mean away, and then does as [`rms_norm`].
pub fn layer_norm(row: &mut [f32], epsilon: f32) {
    let mean = mean_of(row, |value| value);
    row.iter_mut().for_each(|value| *value -= mean);
    rms_norm(row, epsilon);
}

/// A function of the form `x σ(…)`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Gate {
    /// `x σ(x)`.
    Silu,
    /// GELU, as its approximation with tanh.
    Gelu,
}

/// Applies the function to each value.
pub fn gate(row: &mut [f32], function: Gate) {
    /// `(1 + tanh z) / 2` is `σ(2z)`, and GELU's z is `√(2/π) × (x + 0.044715 x³)`.
    const LINEAR: f32 = 1.595_769;
    const CUBIC: f32 = LINEAR * 0.044_715;
    match function {
        Gate::Silu => row.iter_mut().for_each(|x| *x /= 1.0 + exp(-*x)),
        Gate::Gelu => row.iter_mut().for_each(|x| *x /= 1.0 + exp(*x * multiply_add(*x * *x, -CUBIC, -LINEAR))),
    }
}

/// Rounds to fp16, into two bytes for each value.
pub fn to_halves(row: &[f32], out: &mut [u8]) {
    let (whole, rest) = row.split_at(row.len() / TILE_DEPTH * TILE_DEPTH);
    let (out, out_rest) = out.split_at_mut(FP16_BYTES * whole.len());
    simd::to_fp16(whole, 1.0, out);
    out_rest.as_chunks_mut().0.iter_mut().zip(rest).for_each(|(to, &from)| *to = f16::from_f32(from).to_le_bytes());
}

/// RoPE's angles for one token.
#[derive(Clone, Copy)]
pub struct Turns<'a> {
    /// One for each pair of values that turns. The rest of a head stays as it is.
    pub cosines: &'a [f32],
    /// As many as those.
    pub sines: &'a [f32],
    /// Whether a pair is two neighbours. Otherwise it is the same place in two halves.
    pub are_neighbours: bool,
}

impl Turns<'_> {
    /// Rotates each pair of one head's values by its angle.
    pub fn apply(self, head: &mut [f32]) {
        let angles = self.cosines.iter().zip(self.sines);
        let turn = |x: f32, y: f32, (cos, sin): (&f32, &f32)| [x * cos - y * sin, x * sin + y * cos];
        if self.are_neighbours {
            head.as_chunks_mut()
                .0
                .iter_mut()
                .zip(angles)
                .for_each(|(pair @ &mut [x, y], angle)| *pair = turn(x, y, angle));
        } else {
            let (first, second) = head.split_at_mut(self.cosines.len());
            first.iter_mut().zip(second).zip(angles).for_each(|((x, y), angle)| [*x, *y] = turn(*x, *y, angle));
        }
    }
}

/// The greatest value that is a number.
pub(crate) fn greatest(row: &[f32]) -> f32 {
    let (groups, rest) = row.as_chunks::<LANES>();
    let lanes =
        groups.iter().fold([f32::NEG_INFINITY; LANES], |most, group| from_fn(|lane| most[lane].max(group[lane])));
    lanes.iter().chain(rest).copied().fold(f32::NEG_INFINITY, f32::max)
}

/// Replaces each value by `e^(value − shift)`, as closely as fp16 needs, and gives the sum of those. No value may exceed the
/// shift.
pub(crate) fn exponentiate(row: &mut [f32], shift: f32) -> f32 {
    /// e to this power is far less than fp16 has.
    const FLOOR: f32 = -60.0;
    /// The series of 2^r: (ln 2)^i / i!, from i = 4 down.
    const TAYLOR: [f32; 5] = [0.009_618_129, 0.055_504_11, 0.240_226_5, LN_2, 1.0];
    let power = |value: f32| {
        // e^x = 2^n × 2^r, where n is the integer nearest to x / ln 2. Adding `ROUNDER` leaves n plus an exponent's bias in
        // the low bits, which shifted up are the bits of 2^n. Unlike `max`, the comparison keeps a NaN.
        let x = if value - shift < FLOOR { FLOOR } else { value - shift };
        let biased = multiply_add(x, LOG2_E, ROUNDER);
        let r = multiply_add(x, LOG2_E, ROUNDER - biased);
        let two_to_r = TAYLOR[1..].iter().fold(TAYLOR[0], |sum, &coefficient| multiply_add(sum, r, coefficient));
        two_to_r * f32::from_bits(biased.to_bits() << MANTISSA_BITS)
    };
    row.iter_mut().for_each(|value| *value = power(*value));
    sum_of(row, |value| value)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_exponential_is_close_everywhere_and_right_at_the_ends() {
        for x in (-87_000..88_000).map(|step| step as f32 / 1000.0) {
            assert!((f64::from(exp(x)) / f64::from(x).exp() - 1.0).abs() < 3e-7, "{x}");
        }
        assert_eq!(
            [f32::NEG_INFINITY, -90.0, 0.0, 90.0, f32::MAX].map(exp),
            [0.0, 0.0, 1.0, f32::INFINITY, f32::INFINITY]
        );
        assert!(exp(f32::NAN).is_nan());
    }

    #[test]
    fn the_weights_of_a_softmax_are_closer_than_fp16() {
        let scores = Vec::from_iter((0..32_000).map(|step| 5.0 - step as f32 / 1000.0));
        let mut weights = scores.clone();
        exponentiate(&mut weights, 5.0);
        for (score, weight) in scores.into_iter().zip(weights) {
            assert!((f64::from(weight) / f64::from(score - 5.0).exp() - 1.0).abs() < 1e-4, "{score}");
        }
        assert!(exponentiate(&mut [f32::NAN; LANES], 0.0).is_nan());
        assert!(exponentiate(&mut [f32::NEG_INFINITY; LANES], 0.0) < 1e-20);
    }

    #[test]
    fn a_norm_survives_a_sum_of_squares_beyond_fp32() {
        for len in [1, 15, 16, 100] {
            let mut row = vec![1e19; len];
            rms_norm(&mut row, 0.0);
            assert!(row.iter().all(|value| (value - 1.0).abs() < 1e-6), "{row:?}");
        }
    }
}
