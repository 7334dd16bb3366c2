//! Conversions to IEEE formats and to integers.

use crate::format::{BF, Format, HF, Lane, QF16, QF32, SF};
use crate::lanes::{build, read};
use crate::parallel::{Number, log2, to_ieee};
use crate::simd::{Words, specialise};
use crate::{Flavour, Source, Vector};

/// Converts to IEEE. When narrowing, the even lanes come from the first of `sources` and the odd from the second.
#[inline(always)]
fn convert<W: Words>(flavour: Flavour, from: Format, to: Format, sources: [Source<'_>; 2]) -> Vector {
    build::<W>(
        to,
        #[inline(always)]
        |first, half| to_ieee(flavour, from, to, read(sources[half as usize], from, first, half)),
    )
}

/// `Vd.sf = Vu.qf32`.
pub fn vconv_sf_qf32(flavour: Flavour, u: Source<'_>) -> Vector {
    specialise!(flavour, convert::<W>(flavour, QF32, SF, [u, u]))
}

/// `Vd.hf = Vu.qf16`.
pub fn vconv_hf_qf16(flavour: Flavour, u: Source<'_>) -> Vector {
    specialise!(flavour, convert::<W>(flavour, QF16, HF, [u, u]))
}

/// `Vd.hf = Vuu.qf32`. The low register of the pair gives the even lanes.
pub fn vconv_hf_qf32(flavour: Flavour, low: Source<'_>, high: Source<'_>) -> Vector {
    specialise!(flavour, convert::<W>(flavour, QF32, HF, [low, high]))
}

/// `Vd.bf = Vuu.qf32`, from v81. The low register of the pair gives the even lanes.
pub fn vconv_bf_qf32(low: Source<'_>, high: Source<'_>) -> Vector {
    specialise!(convert::<W>(Flavour::Extended, QF32, BF, [low, high]))
}

/// Evaluates `$body` for each `$lane` of `$u`.
macro_rules! map {
    ($format:ident, $u:ident, |$lane:ident| $body:expr) => {
        specialise!(build::<W>(
            $format,
            #[inline(always)]
            |first, half| {
                let $lane: Lane<W> = read($u.into(), $format, first, half);
                $body
            }
        ))
    };
}

/// `Vd.sf = Vu.w`, to nearest even.
pub fn vconv_sf_w(u: &Vector) -> Vector {
    map!(SF, u, |lane| lane.bits.to_float())
}

/// `Vd.hf = Vu.h`, to nearest even.
pub fn vconv_hf_h(u: &Vector) -> Vector {
    map!(HF, u, |lane| integer_to_half(lane.bits))
}

/// The fp16 nearest to each 16-bit integer. None is subnormal or too large, so this is its `f32` with the exponent's bias
/// changed and the last 13 bits rounded off.
#[inline(always)]
fn integer_to_half<W: Words>(integer: W) -> W {
    const DROPPED: u32 = SF.fraction - HF.fraction;
    const UNDER_HALF: i32 = (1 << (DROPPED - 1)) - 1;
    const REBIAS: i32 = (SF.bias() - HF.bias()) << SF.fraction;

    let single = integer.abs().to_float();
    // With the last kept bit, a tie carries only from an odd number. Zero alone comes out negative, and is put right.
    let rounded = (single + (single >> DROPPED & 1) + (UNDER_HALF - REBIAS)) >> DROPPED;
    rounded.max(0) | integer & !HF.magnitude()
}

/// IEEE lanes as integers of the same width. Infinity and NaN saturate like any other large number. It rounds to `nearest`
/// even, or else toward zero. The lanes are read by the legacy rules, which know no special values.
#[inline(always)]
fn to_integer<W: Words>(format: Format, lane: Lane<W>, nearest: bool) -> W {
    let Number { held, exponent, negative, .. } = Number::read(Flavour::Legacy, format, lane);
    let dropped = (W::from(format.fraction as i32) - exponent).max(0);
    // Half of the last place if the kept part is odd, and just under half if it is even: a tie goes to even.
    let bias = (W::from(1).shift_left(dropped) - 1 + (held.shift_right(dropped) & 1)) >> 1;
    let whole = if nearest { held + bias } else { held }.shift_right(dropped);
    let whole = whole.shift_left((exponent - format.fraction as i32).max(0));
    // The complement of the largest integer is the least.
    exponent.above(format.width as i32 - 2).select(negative ^ format.magnitude(), whole.negated_where(negative))
}

/// `Vd.w = Vu.sf`: toward zero, saturating.
pub fn vconv_w_sf(u: &Vector) -> Vector {
    map!(SF, u, |lane| to_integer(SF, lane, false))
}

/// `Vd.h = Vu.hf`: toward zero, saturating.
pub fn vconv_h_hf(u: &Vector) -> Vector {
    map!(HF, u, |lane| to_integer(HF, lane, false))
}

/// `Vd.h = Vu.hf:rnd`, from v81: to nearest even, saturating.
pub fn vconv_h_hf_rnd(u: &Vector) -> Vector {
    map!(HF, u, |lane| to_integer(HF, lane, true))
}

/// ⌊log₂|x|⌋ in a lane of the same width: the least integer for zero, the greatest for NaN, one less for infinity.
#[inline(always)]
fn logarithm<W: Words>(format: Format, lane: Lane<W>) -> W {
    let number = Number::read(Flavour::Extended, format, lane);
    let finite = number.exponent + log2(number.held.abs()) - format.fraction as i32;
    let (nan, infinite) = number.specials(format);
    // `infinite` is a mask, so adding it takes one off.
    (nan | infinite).select(infinite + format.magnitude(), number.held.equals(0).select(!format.magnitude(), finite))
}

/// `vilog2(Vu.sf)`, from v81.
pub fn vilog2_sf(u: &Vector) -> Vector {
    map!(SF, u, |lane| logarithm(SF, lane))
}

/// `vilog2(Vu.hf)`, from v81. The results are halfwords.
pub fn vilog2_hf(u: &Vector) -> Vector {
    map!(HF, u, |lane| logarithm(HF, lane))
}

/// `vilog2(Vu.qf32)`, from v81.
pub fn vilog2_qf32(u: Source<'_>) -> Vector {
    map!(QF32, u, |lane| logarithm(QF32, lane))
}

/// `vilog2(Vu.qf16)`, from v81. The results are halfwords.
pub fn vilog2_qf16(u: Source<'_>) -> Vector {
    map!(QF16, u, |lane| logarithm(QF16, lane))
}
