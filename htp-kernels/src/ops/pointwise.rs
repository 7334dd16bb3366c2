//! The two halves of a [`Formula`], on whole pairs of vectors.

use crate::hvx::{self, V, Vector, unroll};
use crate::math::{self, abs, float, int, negate, product, signed_as};
use fastrpc_idl::pointwise::{Combine, Formula, Function};

type F = V<f32>;

/// Replaces each value by its function's.
pub fn apply(formula: &Formula, values: &mut [Vector]) {
    let [p0, p1, p2, p3] = formula.parameters;
    if formula.function == Function::Swish as u32 && p1 < f32::INFINITY {
        each::<2>(values, move |x| math::unless_nan(x, x.min(float(p1))));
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
    functions! {
        Abs: |x| abs(x),
        Sign: |x| x.is_zero().choose(V::zero(), signed_as(float(1.0), x)),
        Negate: |x| negate(x),
        Step: |x| x.is_positive().choose(float(1.0), V::zero()),
        Affine: |x| math::saturated(product(x, float(p0)) + float(p1), x, x),
        Clamp: |x| x.min(float(p1)).max(float(p0)),
        LeakyRelu: |x| x.is_positive().choose(x, product(x, float(p0))),
        Square: |x| product(x, x),
        Sqrt: |x| math::sqrt(x),
        Log: |x| math::log(x),
        Exp: |x| math::exp(x),
        Expm1 * 1: |x| math::expm1(x),
        Tanh * 1: |x| math::tanh(x),
        Sigmoid: |x| math::sigmoid(x),
        Softplus: |x| math::softplus(x),
        Swish * 3: |x| math::silu(x, float(p0 * math::FALLING)),
        Gelu: |x| math::gelu(x),
        GeluErf * 1: |x| math::gelu_erf(x),
        HardSigmoid: |x| hard_sigmoid(x),
        HardSwish: |x| product(x, hard_sigmoid(x)),
        Elu * 1: |x| x.is_positive().choose(x, math::expm1(x)),
        Xielu * 1: |x| {
            let lower = ((math::expm1(x.min(float(p3))) - x).get() * float(p0)).get();
            (x * float(p2) + x.is_positive().choose(((x * x).get() * float(p1)).get(), lower)).get()
        },
        Floor: |x| whole(x, x.is_negative().choose(ceiling(abs(x)), abs(x).truncate())),
        Ceil: |x| whole(x, x.is_negative().choose(abs(x).truncate(), ceiling(abs(x)))),
        Round: |x| whole(x, ((x.magnitude() + int(1 << 23)).cast::<f32>().truncate() + int(1)).shift_right(1)),
        Trunc: |x| whole(x, abs(x).truncate()),
    }
}

/// Combines `values` with `others` into `results`, as far as the shortest goes.
pub fn combine(formula: &Formula, values: &[Vector], others: &[Vector], results: &mut [Vector]) {
    let [_, limit, bias, _] = formula.parameters;
    macro_rules! combinations {
        ($($name:ident: |$a:ident, $b:ident| $value:expr,)*) => {
            match Combine::from_id(formula.combine) {
                Some(Combine::None) => hvx::copy(values, results),
                $(Some(Combine::$name) => both(values, others, results, #[inline(always)] move |$a: F, $b: F| $value),)*
                _ => panic!("unknown combination {}", formula.combine),
            }
        };
    }
    combinations! {
        Add: |a, b| math::saturated(a + b, a, b),
        Subtract: |a, b| math::saturated(a - b, a, b),
        Multiply: |a, b| product(a, b),
        Divide: |a, b| product(a, math::reciprocal(b)),
        MultiplyClamped: |a, b| product(a, (b.min(float(limit)).max(float(-limit)) + float(bias)).get()),
    }
}

/// As many vectors go at once as the registers hold, so that together they fill the packets.
#[inline(never)]
fn each<const WAYS: usize>(values: &mut [Vector], function: impl Fn(F) -> F) {
    let (groups, rest) = values.as_chunks_mut::<WAYS>();
    for group in groups {
        let mut results = *group;
        unroll!(way < WAYS => results[way] = function(results[way].cast()).cast());
        *group = results;
        hvx::fence();
    }
    for value in rest.iter_mut().filter(|_| WAYS > 2) {
        *value = function(value.cast()).cast();
        hvx::fence();
    }
}

#[inline(never)]
fn both(values: &[Vector], others: &[Vector], results: &mut [Vector], function: impl Fn(F, F) -> F) {
    for (([a, b], [c, d]), result) in
        values.as_chunks().0.iter().zip(others.as_chunks().0).zip(results.as_chunks_mut().0)
    {
        *result = [function(a.cast(), c.cast()).cast(), function(b.cast(), d.cast()).cast()];
    }
}

#[inline(always)]
fn hard_sigmoid(x: F) -> F {
    (x * float(1.0 / 6.0) + float(0.5)).get().min(float(1.0)).max(V::zero())
}

/// A magnitude, rounded up.
#[inline(always)]
fn ceiling(magnitude: F) -> V<i32> {
    let down = magnitude.truncate();
    down.to_f32().cast::<i32>().below(magnitude.cast()).choose(down + int(1), down)
}

/// `x` with a whole `magnitude`, unless it is so large that it has no fraction.
#[inline(always)]
fn whole(x: F, magnitude: V<i32>) -> F {
    x.magnitude().below(float((1 << 23) as f32).cast()).choose(signed_as(magnitude.to_f32(), x), x)
}
