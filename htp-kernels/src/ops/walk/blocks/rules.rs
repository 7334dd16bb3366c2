//! How each type chooses its block. These are the blocks of ggml's CPU backend, with each operation rounded to fp32.
//!
//! Let `m` be the greatest magnitude in a block, or in a group if the type has factors. A quotient by zero counts as zero.
//!
//! | Type | Scale and factors | Levels |
//! |---|---|---|
//! | Q1_0 | The mean magnitude, summed in order | −1 below zero, else 1 |
//! | Q2_0, TQ1_0, TQ2_0 | `m` | Nearest to `x (1 / m)`; ties away from zero |
//! | MXFP4 | `2^(⌊log₂ m⌋ − 2)`, where the logarithm is an fp32 | The first with the least error |
//! | NVFP4 | `m / 6` as an E4M3. Ties go up, a subnormal stays one, and from 256 on it is 448 | Likewise |
//! | Q2_K, Q4_K, Q5_K | With `s` the greatest [fitted](super::fit) step and `t` the greatest factor, the scale is `s / t`, and a factor is nearest to `step (t / s)`. Likewise for how far the floors are below zero | Nearest to `(x + minimum) / step`, as both are stored |
//! | Q3_K, Q6_K | With `s` the first fitted step of the greatest magnitude and `t` the least factor, the scale is `1 / (t / s)`, and a factor is nearest to `step (t / s)` | Nearest to `x / step`, as it is stored |
//! | IQ4_XS | The scale is `s / t`, and a factor is nearest to `step (1 / scale)` | Nearest to `x (1 / step)`, before the scale is rounded to fp16; ties up |
//!
//! Other ties go to even. A group of a K-quant whose stored step is zero keeps the codes of its fit.
//! A block with an infinity or a NaN gets a scale of NaN, unless its type has no such thing.

use super::Values;
use super::fields::{E4M3_BIAS, E4M3_LEAST_NORMAL, E4M3_NAN, E4M3_SHIFT, E4M3_UNITS, EXPONENT_SHIFT, Fields, Levels};
use super::fit::{Group, Spans};
use super::real::{Real, extreme, greatest, real, whole};
use crate::hvx::{V, Vector};
use crate::math::int;
use core::f32::consts::LOG2_E;
use fastrpc_idl::DataType::*;
use htp_formats::FP4_VALUES;

type I = V<i32>;

/// The most groups in a block.
const MAX_GROUPS: usize = 16;

/// Quantises `values` into the `fields` of 32 blocks, one to a lane, by the rule that ggml's CPU backend has for their
/// type. The fields must start as zeros. `room` is 64 spare vectors.
#[inline(never)]
pub fn choose(fields: &mut Fields, values: &mut Values, room: &mut [Vector]) {
    // Each group of columns stores a small *factor* on its block's scale. The number after `room` is the greatest that
    // the type can store, or for signed factors the least. `Spans` has the trials of ggml's search: trial `k` of
    // `count` stretches a group's range over `first + 0.1 k` levels more than the greatest. With `squares` errors are
    // squared, and otherwise their magnitudes count. The last arm is Q3_K and IQ4_XS.
    match fields.data_type {
        Q1_0 => signs(fields, values),
        Q2_0 | TQ1_0 | TQ2_0 => ternary(fields, values),
        MXFP4 | NVFP4 => small_floats(fields, values),
        Q2_K => with_floors(fields, values, room, 15, &Spans { first: -0.5, count: 16, squares: false }),
        Q4_K => with_floors(fields, values, room, 63, &Spans { first: -1.0, count: 21, squares: true }),
        Q5_K => with_floors(fields, values, room, 63, &Spans { first: -0.5, count: 16, squares: true }),
        Q6_K => through_zero(fields, values, room, -128),
        _ => through_zero(fields, values, room, -32),
    }
    // A block with an infinity or a NaN gets a scale of NaN.
    if let Some(at) = fields.layout.scale {
        let is_finite = real(f32::INFINITY).exceeds(values.largest);
        fields.set_half(Some(at), is_finite.choose(fields.half(at), real(f32::NAN)));
    }
}

/// Q1_0: the scale is the mean magnitude, and the code is 0 below zero and otherwise 1.
#[inline(never)]
fn signs(fields: &mut Fields, values: &mut Values) {
    let columns = fields.data_type.block_columns();
    let mut sum = real(0.0);
    for column in 0..columns {
        let x = values.column(column);
        sum = sum + x.abs();
        fields.set_code(column, real(0.0).exceeds(x).choose_bits(int(0), int(1)));
    }
    fields.set_half(fields.layout.scale, sum / whole(columns as i32));
}

/// Q2_0, TQ1_0 and TQ2_0: the scale is the greatest magnitude. The codes 0, 1 and 2 stand for −1, 0 and 1, and a value
/// gets the nearest, with ties away from zero.
#[inline(never)]
fn ternary(fields: &mut Fields, values: &mut Values) {
    let columns = 0..fields.data_type.block_columns();
    let scale = greatest(real(0.0), columns.clone().map(|column| values.column(column).abs()));
    fields.set_half(fields.layout.scale, scale);
    // This is `1 / scale`, or zero for a scale of zero.
    let inverse = scale.dividing(real(1.0));
    for column in columns {
        let ratio = values.column(column) * inverse;
        let outer_code = ratio.is_positive().choose_bits(int(2), int(0));
        fields.set_code(column, real(0.5).exceeds(ratio.abs()).choose_bits(int(1), outer_code));
    }
    if fields.data_type == TQ1_0 {
        fields.finish_digits();
    }
}

/// Quantises blocks of MXFP4 and NVFP4. Each group of columns gets a scale, its *factor*, from its greatest magnitude.
/// A value then gets the first code with the least error. The search starts from code 0, which stands for zero.
#[inline(never)]
fn small_floats(fields: &mut Fields, values: &mut Values) {
    /// The codes from this on are the negatives of those before.
    const SIGN: usize = FP4_VALUES.len() / 2;
    for group in 0..fields.groups {
        let largest = extreme(values.columns(fields.columns(group)).0).abs();
        fields.set_factor(group, if fields.data_type == MXFP4 { power_of_two(largest) } else { e4m3(largest) });
        let step = fields.step(group);
        for column in fields.columns(group) {
            let x = values.column(column);
            let sign = x.is_positive().choose_bits(int(0), int(SIGN as i32));
            let mut code = V::zero();
            let mut least_error = x.abs();
            for (index, &level) in FP4_VALUES[..SIGN].iter().enumerate().skip(1) {
                let error = (whole(level.into()) * step - x.abs()).abs();
                let wins = least_error.exceeds(error);
                code = wins.choose_bits(sign + int(index as i32), code);
                least_error = wins.choose(error, least_error);
            }
            fields.set_code(column, code);
        }
    }
}

/// The byte of MXFP4's scale for a block with that `largest` magnitude: the biased exponent of
/// `2^(⌊log₂ largest⌋ − 2)`, or 0 if that would be negative.
#[inline(never)]
fn power_of_two(largest: Real) -> I {
    /// The exponent of FP4's greatest number, 6.
    const TOP_POWER: i32 = 2;
    let exponent = largest.bits().shift_right(EXPONENT_SHIFT);
    // The CPU's logarithm is an fp32, which just under a power of two rounds up to a whole number. To find where it
    // does, this follows the logarithm's tangent down from the next power, with the same rounding.
    let significand = Real(((largest.bits() & int((1 << EXPONENT_SHIFT) - 1)) | real(1.0).bits()).cast());
    // 127 is the exponent's bias, and `LOG2_E / 2` the slope of `log₂` at 2.
    let next_power = Real::of_words(exponent - int(127 - 1));
    let logarithm = next_power - (real(2.0) - significand) * real(LOG2_E / 2.0);
    (next_power.exceeds(logarithm).choose_bits(exponent, exponent + int(1)) - int(TOP_POWER)).max(V::zero())
}

/// The bits of NVFP4's scale for a group of columns with that `largest` magnitude: a sixth of it, as an E4M3, since 6
/// is FP4's greatest number. As in ggml, ties go up, a subnormal never rounds up to a normal number, and from 256 on it
/// is the greatest number, 448.
#[inline(never)]
fn e4m3(largest: Real) -> I {
    const TOP_LEVEL: f32 = 6.0;
    /// The bits of 256.
    const TOP_EXPONENT: i32 = 15 << 3;
    let factor = largest / real(TOP_LEVEL);
    let rounded = (factor.bits() + int(1 << (E4M3_SHIFT - 1))).shift_right(E4M3_SHIFT) - int(E4M3_BIAS);
    let normal = rounded.below(int(TOP_EXPONENT)).choose(rounded, int(E4M3_NAN - 1));
    let units = factor * real(E4M3_UNITS);
    let subnormal = (units + real(0.5)).0.cast::<f32>().truncate().min(int(E4M3_LEAST_NORMAL - 1));
    whole(E4M3_LEAST_NORMAL).exceeds(units).choose_bits(subnormal, normal)
}

/// Runs the search `fit` on each *group*, the columns of a block that share a step, and stores the codes that it finds.
/// `fit` is also given the group's number. `room` holds the group's codes and the weights of its errors meanwhile. Each
/// column is a vector, with a lane for each of 32 blocks. `trial` is room for the codes that are being tried, and
/// `levels` says which number each code stands for.
#[inline(never)]
fn fit_groups(fields: &mut Fields, values: &mut Values, room: &mut [Vector], fit: &mut dyn FnMut(usize, &mut Group)) {
    let (codes, rest) = room.split_at_mut(fields.layout.group);
    let weights = &mut rest[..codes.len()];
    for group in 0..fields.groups {
        let (values, trial) = values.columns(fields.columns(group));
        fit(group, &mut Group { levels: fields.levels, values, codes, trial, weights });
        fields.columns(group).zip(codes.iter()).for_each(|(column, code)| fields.set_code(column, code.cast()));
    }
}

/// Chooses a K-quant's codes again, now that each group's step and minimum have been rounded to what the block can
/// store. A value is `step × level − minimum`. A group whose step is zero keeps the codes that it has.
#[inline(never)]
fn recode(fields: &mut Fields, values: &mut Values) {
    for group in 0..fields.groups {
        let step = fields.step(group);
        let minimum = fields.minimum(group);
        for column in fields.columns(group) {
            let code = fields.levels.nearest((values.column(column) + minimum) / step);
            fields.set_code(column, step.is_not_zero().choose_bits(code, fields.code(column)));
        }
    }
}

/// Quantises blocks of Q2_K, Q4_K and Q5_K. It fits `step × level + floor` to each group of columns, by the trials in
/// `spans`, each of which stretches the group's range over a few tenths of a level more or less. The floor, negated, is
/// the group's minimum.
///
/// The steps are stored as whole factors, up to `top_factor`, of one scale for the block, and the minimums as factors
/// of another. The codes are then chosen again for what is stored.
#[inline(never)]
fn with_floors(fields: &mut Fields, values: &mut Values, room: &mut [Vector], top_factor: i32, spans: &Spans) {
    let Levels::Whole { most, .. } = fields.levels else { unreachable!("these types have whole levels") };
    let mut steps = [V::zero(); MAX_GROUPS];
    let mut minimums = [V::zero(); MAX_GROUPS];
    fit_groups(fields, values, room, &mut |number, group| {
        let line = group.fit_with_floor(most, spans);
        steps[number] = line.step.0;
        minimums[number] = (-line.floor).0;
    });
    share_scale(fields, &steps[..fields.groups], top_factor, 0, fields.layout.scale);
    share_scale(fields, &minimums[..fields.groups], top_factor, fields.groups, fields.layout.min_scale);
    recode(fields, values);
}

/// Stores some `numbers`, one for each group of a block's columns, as whole multiples of one fp16 scale, so that the
/// greatest is `top_factor` times that. The scale goes to the block's byte `at`, and the multiples to its factors from
/// number `first` on. `at` is an `Option` as it is in a layout, where `None` means that the type has no such scale, and
/// nothing is stored.
#[inline(never)]
fn share_scale(fields: &mut Fields, numbers: &[Vector], top_factor: i32, first: usize, at: Option<usize>) {
    let largest = greatest(real(0.0), numbers.iter().copied().map(Real));
    fields.set_half(at, largest / whole(top_factor));
    // This is `top_factor / largest`, or zero if all are zero.
    let ratio = largest.dividing(whole(top_factor));
    for (index, &number) in (first..).zip(numbers) {
        fields.set_factor(index, (ratio * Real(number)).nearest(0, top_factor));
    }
}

/// Quantises blocks of Q3_K, Q6_K and IQ4_XS, whose values are `step × level`. It fits a step to each group of columns.
/// The steps are stored as whole factors of one scale for the block, at which the step of the greatest magnitude gets
/// the negative `least_factor`. The codes are then chosen again for what is stored.
#[inline(never)]
fn through_zero(fields: &mut Fields, values: &mut Values, room: &mut [Vector], least_factor: i32) {
    let mut steps = [V::zero(); MAX_GROUPS];
    fit_groups(fields, values, room, &mut |number, group| steps[number] = group.fit_through_zero().0);
    let steps = &steps[..fields.groups];

    // The scale, and what turns a step into its factor. One is the inverse of the other, and ggml's types differ in
    // which is rounded first. `a.dividing(b)` is `b / a`, or zero if `a` is.
    let widest = extreme(steps);
    let is_indexed = fields.data_type == IQ4_XS;
    let (scale, ratio) = if is_indexed {
        let scale = widest / whole(least_factor);
        (scale, scale.dividing(real(1.0)))
    } else {
        let ratio = widest.dividing(whole(least_factor));
        (ratio.dividing(real(1.0)), ratio)
    };
    fields.set_half(fields.layout.scale, scale);

    // A block of zeros gets factors of 0, except in Q3_K. That gets only zero bytes, which there stand for the least
    // factor.
    let blank_factor = int(if fields.data_type == Q3_K { least_factor } else { 0 });
    for (group, &step) in steps.iter().enumerate() {
        let factor = (ratio * Real(step)).nearest(least_factor, -least_factor - 1);
        fields.set_factor(group, widest.is_not_zero().choose_bits(factor, blank_factor));
    }
    if !is_indexed {
        return recode(fields, values);
    }
    for group in 0..fields.groups {
        // IQ4_XS chooses its codes by the scale as it was before the rounding to fp16.
        let inverse = (scale * fields.factor(group)).dividing(real(1.0));
        for column in fields.columns(group) {
            fields.set_code(column, fields.levels.nearest(inverse * values.column(column)));
        }
    }
}
