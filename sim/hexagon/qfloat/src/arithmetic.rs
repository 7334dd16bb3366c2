//! The instructions with a qfloat result.

use crate::format::{HF, Operation, Operator, QF16, QF32, SF};
use crate::lanes::{build_qfloat, read};
use crate::simd::{Words, specialise};
use crate::{Flavour, Qfloat, Source, Vector, parallel};

/// Applies a qfloat operation to whole registers, `W::LANES` words at a time. A widening multiply takes the even operand
/// lanes if `parity` is 0 and the odd ones if it is 1. For any other operation `parity` is 0.
#[inline(always)]
fn compute<W: Words>(flavour: Flavour, operation: Operation, a: Source<'_>, b: Source<'_>, parity: u32) -> Qfloat {
    build_qfloat::<W>(
        operation.result,
        #[inline(always)]
        |first, half| {
            let a = read(a, operation.a, first, half + parity);
            let b = read(b, operation.b, first, half + parity);
            parallel::compute(flavour, operation, a, b)
        },
    )
}

/// The Rust type of an operand in the given format.
macro_rules! operand {
    (SF) => { &Vector };
    (HF) => { &Vector };
    (QF32) => { Source<'_> };
    (QF16) => { Source<'_> };
}

macro_rules! binary {
    ($($name:ident: $result:ident = $operator:ident($a:tt, $b:tt);)*) => {
        $(
            #[doc = concat!("`", stringify!($result = $operator($a, $b)), "`, lane by lane.")]
            pub fn $name(flavour: Flavour, u: operand!($a), v: operand!($b)) -> Qfloat {
                const OPERATION: Operation = Operation { operator: Operator::$operator, a: $a, b: $b, result: $result };
                specialise!(flavour, compute::<W>(flavour, OPERATION, u.into(), v.into(), 0))
            }
        )*
        #[cfg(test)]
        pub(crate) const BINARY: &[(Operation, crate::tests::Instruction<Qfloat>)] = &[$((
            Operation { operator: Operator::$operator, a: $a, b: $b, result: $result },
            |flavour, u, v| $name(flavour, crate::tests::pass!($a, u), crate::tests::pass!($b, v)),
        )),*];
    };
}

binary! {
    vadd_sf: QF32 = Add(SF, SF);
    vadd_qf32: QF32 = Add(QF32, QF32);
    vadd_qf32_mix: QF32 = Add(QF32, SF);
    vadd_hf: QF16 = Add(HF, HF);
    vadd_qf16: QF16 = Add(QF16, QF16);
    vadd_qf16_mix: QF16 = Add(QF16, HF);
    vsub_sf: QF32 = Subtract(SF, SF);
    vsub_qf32: QF32 = Subtract(QF32, QF32);
    vsub_qf32_mix: QF32 = Subtract(QF32, SF);
    vsub_sf_mix: QF32 = Subtract(SF, QF32);
    vsub_hf: QF16 = Subtract(HF, HF);
    vsub_qf16: QF16 = Subtract(QF16, QF16);
    vsub_qf16_mix: QF16 = Subtract(QF16, HF);
    vsub_hf_mix: QF16 = Subtract(HF, QF16);
    vmpy_qf32_sf: QF32 = Multiply(SF, SF);
    vmpy_qf32: QF32 = Multiply(QF32, QF32);
    vmpy_qf16_hf: QF16 = Multiply(HF, HF);
    vmpy_qf16: QF16 = Multiply(QF16, QF16);
    vmpy_qf16_mix_hf: QF16 = Multiply(QF16, HF);
}

macro_rules! widening {
    ($($name:ident($a:tt, $b:tt);)*) => {
        $(
            #[doc = concat!("`QF32 = Multiply", stringify!(($a, $b)), "`.")]
            /// The low register of the pair, which has the even lanes, comes first.
            pub fn $name(flavour: Flavour, u: operand!($a), v: operand!($b)) -> [Qfloat; 2] {
                const OPERATION: Operation = Operation { operator: Operator::Multiply, a: $a, b: $b, result: QF32 };
                specialise!(flavour, [
                    compute::<W>(flavour, OPERATION, u.into(), v.into(), 0),
                    compute::<W>(flavour, OPERATION, u.into(), v.into(), 1),
                ])
            }
        )*
        #[cfg(test)]
        pub(crate) const WIDENING: &[(Operation, crate::tests::Instruction<[Qfloat; 2]>)] = &[$((
            Operation { operator: Operator::Multiply, a: $a, b: $b, result: QF32 },
            |flavour, u, v| $name(flavour, crate::tests::pass!($a, u), crate::tests::pass!($b, v)),
        )),*];
    };
}

widening! {
    vmpy_qf32_hf(HF, HF);
    vmpy_qf32_qf16(QF16, QF16);
    vmpy_qf32_mix_hf(QF16, HF);
}

macro_rules! unary {
    ($($name:ident: $result:ident = $operator:ident($a:tt);)*) => {
        $(
            #[doc = concat!("`", stringify!($result = $operator($a)), "`, normalised. From v81.")]
            pub fn $name(u: operand!($a)) -> Qfloat {
                const OPERATION: Operation = Operation { operator: Operator::$operator, a: $a, b: $a, result: $result };
                specialise!(compute::<W>(Flavour::Extended, OPERATION, u.into(), u.into(), 0))
            }
        )*
        #[cfg(test)]
        pub(crate) const UNARY: &[(Operation, crate::tests::Instruction<Qfloat>)] = &[$((
            Operation { operator: Operator::$operator, a: $a, b: $a, result: $result },
            |_, u, _| $name(crate::tests::pass!($a, u)),
        )),*];
    };
}

unary! {
    vconv_qf32_sf: QF32 = Normalise(SF);
    vconv_qf32_qf32: QF32 = Normalise(QF32);
    vconv_qf16_hf: QF16 = Normalise(HF);
    vconv_qf16_qf16: QF16 = Normalise(QF16);
    vneg_qf32_sf: QF32 = Negate(SF);
    vneg_qf32_qf32: QF32 = Negate(QF32);
    vneg_qf16_hf: QF16 = Negate(HF);
    vneg_qf16_qf16: QF16 = Negate(QF16);
    vabs_qf32_sf: QF32 = Absolute(SF);
    vabs_qf32_qf32: QF32 = Absolute(QF32);
    vabs_qf16_hf: QF16 = Absolute(HF);
    vabs_qf16_qf16: QF16 = Absolute(QF16);
}
