//! Comparisons, minimum and maximum. All take IEEE operands.
//!
//! A legacy chip has no NaN: those patterns are magnitudes beyond infinity.

use crate::format::{BF, Format, HF, SF};
use crate::lanes::{build, read};
use crate::simd::{WORDS, Words, specialise};
use crate::{Flavour, Predicate, Vector};

#[derive(Clone, Copy)]
struct Operand<W> {
    bits: W,
    magnitude: W,
    /// Masks.
    negative: W,
    nan: W,
}

#[inline(always)]
fn operand<W: Words>(flavour: Flavour, format: Format, vector: &Vector, first: usize, half: u32) -> Operand<W> {
    let bits: W = read(vector.into(), format, first, half).bits;
    let magnitude = bits & format.magnitude();
    let nan = if flavour == Flavour::Extended { magnitude.above(format.infinity()) } else { W::from(0) };
    Operand { bits, magnitude, negative: bits >> 31, nan }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Test {
    Greater,
    Equal,
}

/// Compares two vectors of IEEE floats, lane by lane. The predicate has a bit for each byte, which is set in the lanes that
/// pass `test`. A NaN passes none.
#[inline(always)]
fn compare<W: Words>(flavour: Flavour, format: Format, u: &Vector, v: &Vector, test: Test) -> Predicate {
    let masks = build(
        format,
        #[inline(always)]
        |first, half| {
            let a = operand::<W>(flavour, format, u, first, half);
            let b = operand::<W>(flavour, format, v, first, half);
            // Signed magnitudes are in the order of their numbers, and both zeros become 0.
            let x = a.magnitude.negated_where(a.negative);
            let y = b.magnitude.negated_where(b.negative);
            (if test == Test::Greater { x.above(y) } else { x.equals(y) }) & ((a.nan | b.nan) ^ -1)
        },
    );
    let mut predicate = 0;
    for first in (0..WORDS).step_by(W::LANES) {
        predicate |= Predicate::from(W::load(&masks, first).byte_signs()) << (4 * first);
    }
    predicate
}

/// The larger or smaller of each pair of lanes of IEEE floats, with −0 below +0. If just one is a NaN, that is the result.
#[inline(always)]
fn extreme<W: Words>(flavour: Flavour, format: Format, u: &Vector, v: &Vector, larger: bool) -> Vector {
    build(
        format,
        #[inline(always)]
        |first, half| {
            let a = operand::<W>(flavour, format, u, first, half);
            let b = operand::<W>(flavour, format, v, first, half);
            // Complementing a negative magnitude, unlike negating it, keeps −0 below +0.
            let x = a.magnitude ^ a.negative;
            let y = b.magnitude ^ b.negative;
            let a_wins = (a.nan ^ b.nan).select(a.nan, if larger { x.above(y) } else { x.below(y) });
            a_wins.select(a.bits, b.bits)
        },
    )
}

/// `vcmp.gt(Vu.sf, Vv.sf)`.
pub fn vgtsf(flavour: Flavour, u: &Vector, v: &Vector) -> Predicate {
    specialise!(flavour, compare::<W>(flavour, SF, u, v, Test::Greater))
}

/// `vcmp.gt(Vu.hf, Vv.hf)`.
pub fn vgthf(flavour: Flavour, u: &Vector, v: &Vector) -> Predicate {
    specialise!(flavour, compare::<W>(flavour, HF, u, v, Test::Greater))
}

/// `vcmp.gt(Vu.bf, Vv.bf)`, which knows no NaN on any chip.
pub fn vgtbf(u: &Vector, v: &Vector) -> Predicate {
    specialise!(compare::<W>(Flavour::Legacy, BF, u, v, Test::Greater))
}

/// `vcmp.eq(Vu.sf, Vv.sf)`, from v81.
pub fn veqsf(u: &Vector, v: &Vector) -> Predicate {
    specialise!(compare::<W>(Flavour::Extended, SF, u, v, Test::Equal))
}

/// `vcmp.eq(Vu.hf, Vv.hf)`, from v81.
pub fn veqhf(u: &Vector, v: &Vector) -> Predicate {
    specialise!(compare::<W>(Flavour::Extended, HF, u, v, Test::Equal))
}

/// `vmax(Vu.sf, Vv.sf)`.
pub fn vmax_sf(flavour: Flavour, u: &Vector, v: &Vector) -> Vector {
    specialise!(flavour, extreme::<W>(flavour, SF, u, v, true))
}

/// `vmin(Vu.sf, Vv.sf)`.
pub fn vmin_sf(flavour: Flavour, u: &Vector, v: &Vector) -> Vector {
    specialise!(flavour, extreme::<W>(flavour, SF, u, v, false))
}

/// `vmax(Vu.hf, Vv.hf)`.
pub fn vmax_hf(flavour: Flavour, u: &Vector, v: &Vector) -> Vector {
    specialise!(flavour, extreme::<W>(flavour, HF, u, v, true))
}

/// `vmin(Vu.hf, Vv.hf)`.
pub fn vmin_hf(flavour: Flavour, u: &Vector, v: &Vector) -> Vector {
    specialise!(flavour, extreme::<W>(flavour, HF, u, v, false))
}
