//! The mathematical library, by the `libm` crate so that results do not depend on the host.

use super::{Call, Import, Outcome, Reply, returns};

fn single(call: &mut Call, function: impl Fn(f32, f32) -> f32) -> Reply {
    call.charge(call.machine.timing.libm);
    returns(function(f32::from_bits(call.r[0]), f32::from_bits(call.r[1])).to_bits())
}

fn double(call: &mut Call, function: impl Fn(f64, f64) -> f64) -> Reply {
    call.charge(3 * call.machine.timing.libm);
    Ok(Outcome::Return(function(f64::from_bits(call.wide(0)), f64::from_bits(call.wide(2))).to_bits()))
}

/// Takes pairs of names, for double and single precision: of functions of one float, of two, and of a float and an `int`.
/// That `int` comes in the place of the second float, so its bits are taken back out.
macro_rules! functions {
    (one: $($d1:ident $s1:ident),*; two: $($d2:ident $s2:ident),*; with_int: $($d3:ident $s3:ident),*) => {
        pub(super) const IMPORTS: &[Import] = &[
            $(
                (stringify!($s1), |c| single(c, |x, _| libm::$s1(x))),
                (stringify!($d1), |c| double(c, |x, _| libm::$d1(x))),
            )*
            $(
                (stringify!($s2), |c| single(c, libm::$s2)),
                (stringify!($d2), |c| double(c, libm::$d2)),
            )*
            $(
                (stringify!($s3), |c| single(c, |x, n| libm::$s3(x, n.to_bits() as i32))),
                (stringify!($d3), |c| double(c, |x, n| libm::$d3(x, n.to_bits() as i32))),
            )*
        ];
    };
}

functions! {
    one: exp expf, exp2 exp2f, expm1 expm1f, log logf, log2 log2f, log10 log10f, log1p log1pf, sqrt sqrtf, cbrt cbrtf,
        sin sinf, cos cosf, tan tanf, asin asinf, acos acosf, atan atanf, sinh sinhf, cosh coshf, tanh tanhf, erf erff,
        erfc erfcf, floor floorf, ceil ceilf, trunc truncf, round roundf, rint rintf, fabs fabsf;
    two: pow powf, atan2 atan2f, fmod fmodf, hypot hypotf, fmin fminf, fmax fmaxf, copysign copysignf;
    with_int: ldexp ldexpf, scalbn scalbnf
}
