//! SwiGLU and GEGLU, straight from the sums of both products.
//!
//! Beside quantised weights, whose products on the CPU are good to about one part in a hundred, the sigmoid needs only one in
//! a thousand. That fits halfwords, which take two rows at once.

use super::{Access, GateForm, ROWS, argument};
use crate::graph::Value;
use crate::hvx::{V, narrow, op};
use crate::packet::Class;
use fastrpc_idl::matmul::gate::{GELU, GELU_UNITS, POWER_UNITS};
use half::f16;

type F = V<f32>;
type H = V<i16>;

const RESULTS: Access = Access::Pitched(0);
const SLAB_RESULTS: Access = Access::Dense(0, ROWS / 2);
const GATES: Access = Access::Dense(1, ROWS / 2);
const UPS: Access = Access::Dense(2, ROWS / 2);
const SCALES: Access = Access::Dense(3, ROWS);

/// The bits below the point of a power of two's exponent.
const POWER_FRACTION_BITS: u32 = 8;
/// Where the exponent of an fp32 lies in its high half.
const EXPONENT_SHIFT: u32 = 7;
/// The bits below the point of all other numbers.
const FRACTION_BITS: u32 = 15;

/// A minimax fit of `2^−x` from 0 to 1. These are the coefficients from `x` up, after a constant of 1.
const FALLING: [f32; 3] = [-0.691_83, 0.231_93, -0.040_16];
/// The same for `1 / (1 + x)`.
const RECIPROCAL: [f32; 4] = [-0.990_57, 0.890_48, -0.569_25, 0.169_59];

/// Records one iteration of SwiGLU, or of GEGLU if `is_gelu`, on `ROWS` rows of HMX's sums for the gate and the up products.
/// Gives the count of its accumulators, which is 0. The `form` `Floats` turns sums in fp16 into rows of fp32, `Integers` does
/// so with 16-bit integer sums, and `Slab` turns those into pairs of rows in bf16.
///
/// The gate's sums, times their row's scale and the loop's argument 0, are its value in the fixed point that the sigmoid
/// takes: [`POWER_UNITS`] or [`GELU_UNITS`]. Argument 1 scales the up product's sums, and also undoes that fixed point and
/// the sigmoid's 15 bits.
pub fn trace(is_gelu: bool, form: GateForm) -> usize {
    let load = |access: Access, rows: usize| {
        if form == GateForm::Floats { access.load(rows) } else { access.load::<i16>(rows).to_f16() }
    };
    // `rows` numbers the pairs of rows, and `half` is one row of a pair.
    for rows in 0..ROWS / 2 {
        // Scale the gates of two rows, and take their sigmoids together in halfwords.
        let scales: [F; 2] = [0, 1].map(|half| SCALES.load(2 * rows + half));
        // A vector of sums has two rows in alternate halfwords. Multiplying by one parts them, and makes them qfloats.
        let sums = load(GATES, rows).widening_mul(V::<f16>::splat(f16::ONE));
        let gates = [0, 1].map(|half| sums[half].times_in_place(scales[half] * argument(0)));
        // Both conversions saturate.
        let fixed: H = op(Class::Shift, "{d}.h={0}.hf", &[narrow(gates).0]);
        let magnitude = op(Class::Alu, "{d}.h=vabs({0}.h):sat", &[fixed.0]);
        let (share, exponents) = sigmoid(if is_gelu { gelu_power(magnitude) } else { magnitude }, fixed);

        // A result is gate × sigmoid × up. The sigmoid's exponent is taken off that of the row's scale.
        // `peek` loads that scale again, so that it needs no register meanwhile.
        let shared = load(UPS, rows).widening_mul(share.to_f16());
        let results = [0, 1].map(|half| {
            let operands = [SCALES.peek::<f32>(2 * rows + half).0, exponents[half]];
            let scale: F = op(Class::Alu, "{d}.uh=vsub({0}.uh,{1}.uh):sat", &operands);
            (gates[half] * (shared[half] * (scale * argument(1)))).get()
        });
        if form == GateForm::Slab {
            // Rounding the high half of a float's bits gives bf16.
            let text = "{d}.h=vround({0}.w,{1}.w):sat";
            SLAB_RESULTS.store::<i16>(rows, op(Class::Shift, text, &[results[1].0, results[0].0]));
        } else {
            (0..2).for_each(|half| RESULTS.store(2 * rows + half, results[half]));
        }
    }
    0
}

/// GELU's power is `x (a + b x²)`. It takes `x` in `GELU_UNITS`, and gives the power in `POWER_UNITS`.
fn gelu_power(x: H) -> H {
    let one = (1 << FRACTION_BITS) as f32;
    let [a, b] = GELU.map(|factor| factor * POWER_UNITS / GELU_UNITS);
    let quadratic = times_constant(times(x, x), b * (one / GELU_UNITS).powi(2));
    times(x, op(Class::Alu, "{d}.h=vadd({0}.h,{1}.h):sat", &[quadratic.0, H::splat(fixed(a)).0]))
}

/// Records a sigmoid in base 2, in 16-bit fixed point. `power` is its argument's magnitude in 256ths, and `signs` has its
/// sign. With `e = 2^−power`, it is `1 / (1 + e)`, or `e / (1 + e)` where the sign is negative.
///
/// It gives a fraction of 15 bits, and the exponents of the powers of two by which that is still to be divided. For a
/// negative sign those are the whole part of the power, so a tiny result keeps its precision. They come as two vectors, for
/// the even lanes and the odd ones, in the bits where an fp32 has its exponent.
fn sigmoid(power: H, signs: H) -> (H, [Value; 2]) {
    let shift = |text: &str, value: H, bits: u32| op::<i16>(Class::Shift, text, &[value.0, Value::Number(bits)]);
    let left = |value: H, bits: u32| shift("{d}.h=vasl({0}.h,{1})", value, bits);
    let right = |value: H, bits: u32| shift("{d}.h=vasr({0}.h,{1})", value, bits);

    // `e` is 2^−fraction, shifted right by the whole part. `share` is then 1 / (1 + e).
    // `power` is a magnitude in 256ths. A shift by 15 leaves nothing of a fraction, so none need be longer.
    let whole = right(power, POWER_FRACTION_BITS);
    let falling = polynomial(left(power, FRACTION_BITS - POWER_FRACTION_BITS) & H::splat(i16::MAX), &FALLING);
    let places: H = op(Class::Alu, "{d}.h=vmin({0}.h,{1}.h)", &[whole.0, H::splat(FRACTION_BITS as i16).0]);
    let share = polynomial(op(Class::Shift, "{d}.h=vlsr({0}.h,{1}.h)", &[falling.0, places.0]), &RECIPROCAL);

    // `is_shut` is all ones for a negative gate. XOR with the largest fraction then gives the least halfword, which
    // loses to `falling`; otherwise it gives that largest fraction, which stands for 1 and wins.
    let is_shut = right(signs, FRACTION_BITS);
    let numerator = op(Class::Alu, "{d}.h=vmax({0}.h,{1}.h)", &[falling.0, (is_shut ^ H::splat(i16::MAX)).0]);
    // This file's `EXPONENT_SHIFT` is 7, where an fp32's exponent lies within its high halfword.
    let exponents = left(whole & is_shut, EXPONENT_SHIFT);
    // These put the even lanes' exponents, and the odd lanes', in the high halves of words.
    let spread = ["{d}.h=vshuffe({0}.h,{1}.h)", "{d}.h=vshuffo({0}.h,{1}.h)"];
    (times(share, numerator), spread.map(|text| op::<i16>(Class::Alu, text, &[exponents.0, H::zero().0]).0))
}

/// Computes `1 + c₀ x + c₁ x² + …` by Horner's rule, in fractions.
fn polynomial(x: H, coefficients: &[f32]) -> H {
    let add = |sum: H, term: f32| op(Class::Alu, "{d}.h=vadd({0}.h,{1}.h)", &[sum.0, H::splat(fixed(term)).0]);
    let (&highest, lower) = coefficients.split_last().expect("there are some");
    add(lower.iter().rev().fold(times_constant(x, highest), |sum, &term| times(add(sum, term), x)), 1.0)
}

/// Converts a fraction to 15 bits. It saturates, so that one is the largest fraction.
fn fixed(fraction: f32) -> i16 {
    (fraction * (1 << FRACTION_BITS) as f32) as i16
}

fn times(a: H, b: H) -> H {
    op(Class::Multiplier, "{d}.h=vmpy({0}.h,{1}.h):<<1:rnd:sat", &[a.0, b.0])
}

fn times_constant(value: H, fraction: f32) -> H {
    // The instruction takes a factor for the even lanes and one for the odd, from the halves of a word.
    let both_halves = u32::from(fixed(fraction) as u16) * 0x1_0001;
    op(Class::Multiplier, "{d}.h=vmpy({0}.h,{1}.h):<<1:rnd:sat", &[value.0, Value::Number(both_halves)])
}
