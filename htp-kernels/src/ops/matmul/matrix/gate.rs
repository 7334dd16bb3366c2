//! Combines the two products of a gate.
//!
//! Beside 8-bit weights, whose products are good to about one part in a hundred, SiLU and GELU need only one in two thousand.
//! That fits halfwords, and so takes a third of the packets.

use super::results::Sums;
use crate::hvx::{Column, V, Vector, cells};
use crate::math::{float, int, product};
use crate::ops::pointwise;
use core::f32::consts::LOG2_E;
use fastrpc_idl::matmul::HMX_TILE_ROWS as ROWS;
use fastrpc_idl::pointwise::{Combine, Formula, Function};

type F = V<f32>;
type H = V<i16>;

/// Bits below the point of the power of two that a sigmoid is made from. It reaches 128, beyond which fp32 has only zero.
const POWER_FRACTION_BITS: u32 = 9;
/// What takes an exponent of `e` to such a power.
const TO_POWER: f32 = LOG2_E * (1 << POWER_FRACTION_BITS) as f32;
/// GELU is `x sigmoid(x (a + b x²))`, with these.
const GELU: [f32; 2] = [1.595_769, 1.595_769 * 0.044_715];
/// From here on its sigmoid is 0 or 1, and further on the cube could overflow.
const GELU_LIMIT: f32 = 16.0;

/// Chebyshev fits from 0 to 1, lowest power first: of `2^−x` half a step later, since `x` is truncated, and of `1 / (1 + x)`.
const FALLING: [f32; 4] = [0.999_27, -0.690_84, 0.230_64, -0.039_46];
const RECIPROCAL: [f32; 5] = [0.999_7, -0.984_83, 0.865_89, -0.532_86, 0.152_25];

/// `room` has a tile's rows, three times over.
#[inline(never)]
pub fn apply(formula: &Formula, [gate, up]: [Sums; 2], room: &mut [Vector], results: Column) {
    let [slope, limit, ..] = formula.parameters;
    let is_plain = gate.is_integer && formula.combine == Combine::Gate as u32;
    let is_swish =
        is_plain && formula.function == Function::Swish as u32 && limit == f32::INFINITY && slope < GELU_LIMIT;
    let is_gelu = is_plain && formula.function == Function::Gelu as u32;
    let [gates, ups, combined] = room.as_chunks_mut::<ROWS>().0 else { panic!("a gate lacks its room") };
    for first in super::super::steps(results.rows(), ROWS) {
        let rows = ROWS.min(results.rows() - first);
        gate.rows(first, rows).widen(None, Column::new(cells(gates), 1, rows));
        up.rows(first, rows).widen(None, Column::new(cells(ups), 1, rows));
        // The rows go in fours. What an earlier tile has left beyond them is as good as any.
        for row in rows..rows.next_multiple_of(4) {
            (gates[row], ups[row]) = (gates[0], ups[0]);
        }
        let len = rows.next_multiple_of(4);
        if is_swish {
            quickly::<false>(&gates[..len], ups, combined, slope);
        } else if is_gelu {
            quickly::<true>(&gates[..len], ups, combined, slope);
        } else {
            pointwise::apply(formula, &mut gates[..len]);
            pointwise::combine(formula, &gates[..len], ups, combined);
        }
        results.part(first, rows).fill(combined);
    }
}

/// Each gate times its sigmoid, times the value beside it. All are finite, and so is their product.
#[inline(never)]
fn quickly<const IS_GELU: bool>(gates: &[Vector], ups: &[Vector], results: &mut [Vector], slope: f32) {
    let power = |gate: F| {
        let magnitude = gate.magnitude();
        if !IS_GELU {
            return (magnitude.cast::<f32>() * float(slope * TO_POWER)).get().truncate();
        }
        let x = magnitude.min(float(GELU_LIMIT).cast()).cast::<f32>();
        (((x * x).get() * float(GELU[1] * TO_POWER) + float(GELU[0] * TO_POWER)).get() * x).get().truncate()
    };
    let two = |gates: [Vector; 2], ups: [Vector; 2]| {
        let [even, odd] = gates.map(Vector::cast::<f32>);
        let [even_share, odd_share] =
            sigmoid(H::saturate_unsigned(power(even), power(odd)), H::high_halves(even.cast(), odd.cast()));
        let gated = |gate: F, share: F, up: Vector| product((gate * up.cast()).get(), share).cast::<u8>();
        [gated(even, even_share, ups[0]), gated(odd, odd_share, ups[1])]
    };
    let fours = gates.as_chunks::<4>().0.iter().zip(ups.as_chunks::<4>().0);
    for ((gates, ups), results) in fours.zip(results.as_chunks_mut::<4>().0) {
        let [a, b] = two([gates[0], gates[1]], [ups[0], ups[1]]);
        let [c, d] = two([gates[2], gates[3]], [ups[2], ups[3]]);
        *results = [a, b, c, d];
    }
}

/// `1 / (1 + 2^∓power)` for the even and the odd lanes, where the upper sign goes with `signs` that are not negative.
///
/// With `e = 2^−power`, that is `1 / (1 + e)` or `e / (1 + e)`. The whole part of the power goes straight into the second's exponent,
/// so a gate that is all but shut keeps its precision.
#[inline(always)]
fn sigmoid(power: H, signs: H) -> [F; 2] {
    /// A halfword's 15 bits below the point are 31 in the top of a word.
    const FIXED_POINT: i16 = 31;
    /// Where the exponent of an fp32 lies in its high half.
    const EXPONENT_SHIFT: u32 = 7;
    let whole = power.shift_bits_right(POWER_FRACTION_BITS);
    let fraction = power.shift_left(15 - POWER_FRACTION_BITS) & H::splat(i16::MAX);
    let falling = polynomial(fraction, FALLING);
    let share = polynomial(falling.shift_bits_right_by(whole.min_unsigned(H::splat(15))), RECIPROCAL);

    let is_shut = signs.below(V::zero());
    let significands = is_shut.choose(share.times_fraction(falling), share).to_high_halves();
    let exponents =
        (is_shut.choose(whole, V::zero()) + H::splat(FIXED_POINT)).shift_left(EXPONENT_SHIFT).to_high_halves();
    [0, 1].map(|half| (significands[half].to_f32().cast() - exponents[half]).max(int(0)).cast())
}

/// All numbers have 15 bits below the point.
#[inline(always)]
fn polynomial<const N: usize>(x: H, coefficients: [f32; N]) -> H {
    let fixed = |index: usize| H::splat((coefficients[index] * 32_768.0) as i16);
    (0..N - 1).rev().fold(fixed(N - 1), |sum, index| sum.times_fraction(x) + fixed(index))
}
