//! The two halves of a [`Formula`], on whole pairs of vectors.

use crate::CHIP;
use crate::hvx::{self, V, Vector, unroll};
use crate::ieee::{self, moderate::Span};
use crate::math::{self, abs, float, int, negate, product, signed_as};
use fastrpc_idl::pointwise::{Combine, Formula, Function};

type F = V<f32>;

/// Vectors that an exact sum or product takes at once. Before v79 one needs most of the registers.
const EXACT_WAYS: usize = if CHIP.extended_qfloat { 2 } else { 1 };

/// Applies the formula's function to each fp32 of `values`, in place. `fastrpc_idl::pointwise::Function` says what the
/// parameters `p0` to `p3` are to each function. The constant of `each` is how many vectors go at once.
pub fn apply(formula: &Formula, values: &mut [Vector]) {
    let [p0, p1, p2, p3] = formula.parameters;
    // Swish first holds its operand below any limit.
    if formula.function == Function::Swish as u32 && p1 < f32::INFINITY {
        each::<2>(values, move |x| math::unless_nan(x, x.min(float(p1))));
    }
    if formula.function == Function::Affine as u32 {
        each::<EXACT_WAYS>(values, move |x| ieee::multiply(x, float(p0)));
        // Without a bias, ggml only multiplies, which keeps the sign of a zero.
        if p1 != 0.0 {
            each::<EXACT_WAYS>(values, move |x| ieee::add(x, float(p1)));
        }
        return;
    }
    if formula.function == Function::Xielu as u32 {
        // It is `p2 x`, plus `p1 x²` above zero, or else `p0 × lower`.
        return each::<1>(values, move |x| {
            let lower = (math::expm1(x.min(float(p3))) - x).get();
            xielu_terms(x, lower, [p0, p1, p2])
        });
    }
    if [Function::Sin as u32, Function::Cos as u32].contains(&formula.function) {
        let quarter = formula.function == Function::Cos as u32;
        return each::<1>(values, move |x| math::sin(x, quarter));
    }
    macro_rules! functions {
        ($($name:ident $(* $ways:literal)?: |$x:ident| $value:expr,)*) => {
            match Function::from_id(formula.function) {
                Some(Function::Identity) => {}
                $(Some(Function::$name) => each::<{ 2 $(* $ways / 2)? }>(values, #[inline(always)] move |$x: F| $value),)*
                _ => panic!("unknown function {}", formula.function),
            }
        };
    }
    // Two vectors go at once, unless a number after the name says otherwise.
    functions! {
        Abs: |x| abs(x),
        Sign: |x| x.is_nan().choose(V::zero(), x.is_zero().choose(V::zero(), signed_as(float(1.0), x))),
        Negate: |x| negate(x),
        Step: |x| x.is_nan().choose(V::zero(), x.is_positive().choose(float(1.0), V::zero())),
        // As in the CPU's comparisons, a NaN becomes the upper bound here, and zero in `Relu` and `LeakyRelu`.
        Clamp: |x| x.is_nan().choose(float(p1), x.min(float(p1))).max(float(p0)),
        Relu: |x| relu(x),
        LeakyRelu * 1: |x| x.is_nan().choose(V::zero(), x.is_positive().choose(x, ieee::multiply(x, float(p0)))),
        Square * 1: |x| ieee::multiply(x, x),
        Sqrt * 1: |x| ieee::sqrt(x),
        Log: |x| math::log(x),
        Exp: |x| math::exp(x),
        Expm1 * 1: |x| math::expm1(x),
        Tanh * 1: |x| math::tanh(x),
        Sigmoid * 1: |x| math::sigmoid(x),
        Softplus: |x| math::softplus(x),
        // `FALLING` is −log₂ e with 23 fraction bits, which `silu` wants in its slope.
        Swish * 3: |x| math::silu(x, float(p0 * math::FALLING)),
        Gelu: |x| math::gelu(x),
        GeluErf * 1: |x| math::gelu_erf(x),
        HardSigmoid: |x| hard_sigmoid(x),
        HardSwish * 1: |x| ieee::multiply(x, hard_sigmoid(x)),
        Elu * 1: |x| x.is_positive().choose(x, math::expm1(x)),
        // `whole` gives an integer magnitude the sign of `x`, or gives `x` itself if that is too large to have a
        // fraction.
        Floor: |x| whole(x, x.is_negative().choose(ceiling(abs(x)), abs(x).truncate())),
        Ceil: |x| whole(x, x.is_negative().choose(abs(x).truncate(), ceiling(abs(x)))),
        // Adding to the exponent doubles the magnitude, so this is ⌊(⌊2 |x|⌋ + 1) / 2⌋.
        Round: |x| whole(x, ((x.magnitude() + int(1 << 23)).cast::<f32>().truncate() + int(1)).shift_right(1)),
        Trunc: |x| whole(x, abs(x).truncate()),
    }
}

/// Combines `values` with `others` into `results`, as far as the shortest goes.
/// `values` have been through the formula's function already. The limit and the bias are those of `GateClamped`.
pub fn combine(formula: &Formula, values: &[Vector], others: &[Vector], results: &mut [Vector]) {
    let [_, limit, bias, _] = formula.parameters;
    macro_rules! combinations {
        ($($name:ident * $ways:tt: |$a:ident, $b:ident| $value:expr,)*) => {
            match Combine::from_id(formula.combine) {
                Some(Combine::None) => hvx::copy(values, results),
                // From v79 on, a sweep adds all but the last few vectors. `exactly` rounds as the CPU does, and takes a
                // quick and a general form of the operation.
                Some(Combine::Add) => {
                    let done = if CHIP.extended_qfloat { hvx::add_by_sweep(values, others, results) } else { 0 };
                    exactly(&values[done..], &others[done..], &mut results[done..], Span::add, ieee::add)
                }
                Some(Combine::Subtract) => exactly(
                    values,
                    others,
                    results,
                    #[inline(always)] |span, a, b| span.add(a, negate(b)),
                    #[inline(always)] |a, b| ieee::add(a, negate(b)),
                ),
                Some(Combine::Multiply) => exactly(values, others, results, Span::multiply, ieee::multiply),
                $(Some(Combine::$name) => {
                    both::<$ways>(values, others, results, #[inline(always)] move |$a: F, $b: F| $value)
                })*
                _ => panic!("unknown combination {}", formula.combine),
            }
        };
    }
    // The number after a name is the vectors that go at once.
    combinations! {
        Divide * 1: |a, b| {
            // The compiler would overlap two, which the registers do not hold.
            hvx::fence();
            ieee::divide(a, b)
        },
        Rectify * EXACT_WAYS: |a, b| {
            let open = relu(a);
            // Where the gate is shut the result is zero, even if `b` is not finite.
            let other = open.is_zero().choose(V::zero(), b);
            hvx::fence();
            ieee::multiply(open, other)
        },
        Gate * 2: |a, b| product(a, b),
        GateClamped * 2: |a, b| {
            let clamped = math::unless_nan(b, b.min(float(limit)).max(float(-limit)));
            product(a, math::sum(clamped, float(bias)))
        },
    }
}

/// Replaces each of an even number of vectors by its `function`.
///
/// `WAYS` go at once, which is as many as the registers hold, so that together they fill the packets.
#[inline(never)]
fn each<const WAYS: usize>(values: &mut [Vector], function: impl Fn(F) -> F) {
    let (groups, rest) = values.as_chunks_mut::<WAYS>();
    for group in groups {
        let mut results = *group;
        unroll!(way < WAYS => results[way] = function(results[way].cast()).cast());
        *group = results;
        hvx::fence();
    }
    // The vectors are whole pairs, so only more than two ways can leave any over.
    for value in rest.iter_mut().filter(|_| WAYS > 2) {
        *value = function(value.cast()).cast();
        hvx::fence();
    }
}

/// Sets `results` to a function of `values` and `others`, `WAYS` vectors at a time, as far as all have so many.
#[inline(never)]
fn both<const WAYS: usize>(values: &[Vector], others: &[Vector], results: &mut [Vector], function: impl Fn(F, F) -> F) {
    let operands = values.as_chunks::<WAYS>().0.iter().zip(others.as_chunks::<WAYS>().0);
    for ((values, others), results) in operands.zip(results.as_chunks_mut::<WAYS>().0) {
        let mut group = *values;
        unroll!(way < WAYS => group[way] = function(group[way].cast(), others[way].cast()).cast());
        *results = group;
    }
}

/// Sets `results` to a function of `values` and `others`, rounded as the CPU does. `general` serves for all numbers.
/// Before v79 there is a `quick` form too, which holds only for *moderate* ones: zero, and magnitudes from 2^−62 to
/// 2^62. Each run of `BLOCK` vectors tries that first, and is done again if its `Span`, the range of the magnitudes
/// that mattered, shows others. `general` takes `EXACT_WAYS` vectors at once.
#[inline(always)]
fn exactly(
    values: &[Vector],
    others: &[Vector],
    results: &mut [Vector],
    quick: impl Fn(&mut Span, F, F) -> F + Copy,
    general: impl Fn(F, F) -> F + Copy,
) {
    /// Vectors that are checked together, and the fewest that repay a check.
    const BLOCK: usize = 128;
    const FEWEST: usize = 8;
    if CHIP.extended_qfloat || results.len() < FEWEST {
        return both::<EXACT_WAYS>(values, others, results, general);
    }
    for ((values, others), results) in values.chunks(BLOCK).zip(others.chunks(BLOCK)).zip(results.chunks_mut(BLOCK)) {
        if !both_moderate(values, others, results, quick) {
            both::<EXACT_WAYS>(values, others, results, general);
        }
    }
}

/// Sets `results` to a function of `values` and `others`, two vectors at a time. The function notes in a `Span` the
/// magnitudes that matter: both operands' for a product, and the larger one's for a sum. Says whether those were all zero or
/// from 2^−62 to 2^62. If not, the results may be wrong.
#[inline(never)]
fn both_moderate(
    values: &[Vector],
    others: &[Vector],
    results: &mut [Vector],
    function: impl Fn(&mut Span, F, F) -> F,
) -> bool {
    let mut span = Span::empty();
    let operands = values.as_chunks::<2>().0.iter().zip(others.as_chunks::<2>().0);
    for (([a, c], [b, d]), results) in operands.zip(results.as_chunks_mut::<2>().0) {
        let first = function(&mut span, a.cast(), b.cast());
        let second = function(&mut span, c.cast(), d.cast());
        [results[0], results[1]] = [first.cast(), second.cast()];
    }
    span.is_moderate()
}

#[inline(always)]
fn relu(x: F) -> F {
    // As an integer, a negative number is negative too.
    let positive = x.cast::<i32>().max(V::zero());
    // A NaN, whose bits are above those of infinity, becomes zero too.
    float(f32::INFINITY).cast::<i32>().below(positive).choose(V::zero(), positive).cast()
}

/// `beta x`, plus `alpha_p x²` above zero, or else `alpha_n lower`. It is a call, as the loop has no registers left.
#[inline(never)]
fn xielu_terms(x: F, lower: F, [alpha_n, alpha_p, beta]: [f32; 3]) -> F {
    let bend = x.is_positive().choose(product(product(x, float(alpha_p)), x), product(lower, float(alpha_n)));
    math::sum(bend, product(x, float(beta)))
}

/// `x / 6 + ½`, held between 0 and 1. It is exact where it is level, and at 0. A NaN gives 0.
#[inline(always)]
fn hard_sigmoid(x: F) -> F {
    let slope = x.is_zero().choose(float(0.5), (x * float(1.0 / 6.0) + float(0.5)).get());
    let level = x.is_nan().choose(V::zero(), x.is_negative().choose(V::zero(), float(1.0)));
    x.magnitude().below(float(3.0).cast()).choose(slope.min(float(1.0)).max(V::zero()), level)
}

/// A magnitude, rounded up.
#[inline(always)]
fn ceiling(magnitude: F) -> V<i32> {
    let down = magnitude.truncate();
    down.to_f32().cast::<i32>().below(magnitude.cast()).choose(down + int(1), down)
}

/// The integer `magnitude` as a float with the sign of `x`, or `x` itself if that is so large that it has no fraction.
#[inline(always)]
fn whole(x: F, magnitude: V<i32>) -> F {
    x.magnitude().below(float((1 << 23) as f32).cast()).choose(signed_as(magnitude.to_f32(), x), x)
}
