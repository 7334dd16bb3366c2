//! The rules of `definition.rs`, for several lanes at a time in 32-bit integers.
//!
//! Everything here is inlined into callers that pass constant flavours and formats. The only branches on data skip
//! the handling of extreme values when no lane has one.
//!
//! A condition is a mask, 0 or −1. So `x - mask` adds one where it holds, `x ^ mask` complements there, and `x >> 31` is the
//! mask of the negative lanes. A *sticky* bit is set if anything was lost below it.

use crate::Flavour;
use crate::format::{Format, INFINITY, Lane, NAN, OVERFLOW, Operation, Operator, SF};
use crate::simd::Words;

/// Bits kept below a result's last place: a half, and a bit that is set if anything lower is.
const GUARD: u32 = 2;
/// The leading 1 of an `f32`, just above its fraction.
const SF_ONE: i32 = 1 << SF.fraction;

/// Operands, whose values are ±`held` · 2^(`exponent` − fraction bits).
#[derive(Clone, Copy)]
pub(crate) struct Number<W> {
    /// The significand, negated where `deferred` is set.
    pub held: W,
    pub exponent: W,
    /// Masks, with the meanings they have in the definition.
    pub negative: W,
    pub deferred: W,
    /// A mask: has the exponent of infinity and NaN.
    pub topmost: W,
}

/// ⌊log₂⌋ of an integer from 1 to 2²⁴, and −127 for 0. AVX2 cannot count zeros, but it can convert.
#[inline(always)]
pub(crate) fn log2<W: Words>(value: W) -> W {
    (value.to_float() >> SF.fraction) - SF.bias()
}

impl<W: Words> Number<W> {
    /// Takes lanes of IEEE float or qfloat apart. `held` is the significand, negated where `deferred` is set. That,
    /// `negative` and `topmost` (which marks the exponent of infinity and NaN) are masks, of 0 or −1 in each lane.
    #[inline(always)]
    pub fn read(flavour: Flavour, format: Format, lane: Lane<W>) -> Self {
        let negative = lane.bits >> 31;
        let none = W::from(0);
        if format.ieee {
            let magnitude = lane.bits & format.magnitude();
            let field = (magnitude >> format.fraction).max(1);
            // Taking all but 1 off the exponent field leaves the leading 1. A subnormal has none, and loses nothing.
            let held = magnitude - ((field - 1) << format.fraction);
            let topmost = if flavour == Flavour::Extended { field.equals(format.top_field()) } else { none };
            return Self { held, exponent: field - format.bias(), negative, deferred: negative, topmost };
        }
        let exponent = format.read_exponent(flavour, lane);
        // The stored bits, with room for one more below them.
        let doubled = lane.bits >> (format.exponent_bits() - 1);
        if flavour == Flavour::Legacy {
            return Self { held: doubled | 1, exponent, negative, deferred: none, topmost: none };
        }
        let r_position = if format.width == 32 { 2 } else { 0 };
        let deferred = lane.hidden << (31 - r_position) >> 31;
        let l = lane.hidden >> (r_position + 1) & 1;
        // Where R is set the significand is n + 1, and is held negated. That is the complement of n.
        let held = (doubled & !1 | l) ^ deferred;
        Self { held, exponent, negative, deferred, topmost: exponent.equals(format.exponents(flavour).1) }
    }

    /// Masks of the lanes that are NaN, and of those that are infinite. Both have the top exponent, which `topmost` marks.
    /// A qfloat has them as the two outermost significands of each sign.
    #[inline(always)]
    pub fn specials(self, format: Format) -> (W, W) {
        let one = 1 << format.fraction;
        let (nan, infinite) = if format.ieee {
            (self.held.above(one), self.held.equals(one))
        } else {
            // Of either sign, the outermost code is held as −2, and the one inside it as just under 2.
            (self.held.equals(-2 * one), self.held.equals(2 * one - 1))
        };
        (nan & self.topmost, infinite & self.topmost)
    }

    #[inline(always)]
    fn negated_where(self, mask: W) -> Self {
        Self { negative: self.negative ^ mask, deferred: self.deferred ^ mask, ..self }
    }
}

/// A result before rounding, already negated where `deferred` is set, with [`GUARD`] bits below its last place.
#[derive(Clone, Copy)]
struct Unrounded<W> {
    held: W,
    exponent: W,
    deferred: W,
}

#[inline(always)]
fn choose<W: Words>(mask: W, yes: Lane<W>, no: Lane<W>) -> Lane<W> {
    Lane { bits: mask.select(yes.bits, no.bits), hidden: mask.select(yes.hidden, no.hidden) }
}

/// An instruction with a qfloat result, for as many lanes as `W` holds. A unary one adds −0, which normalises. Overflows,
/// infinities and NaNs are dealt with only if some lane may have one.
#[inline(always)]
pub(crate) fn compute<W: Words>(flavour: Flavour, operation: Operation, a: Lane<W>, b: Lane<W>) -> Lane<W> {
    let format = operation.result;
    let a = Number::read(flavour, operation.a, a);
    let b = Number::read(flavour, operation.b, b);

    // Every operator but the product is a sum.
    let none = W::from(0);
    let all = W::from(-1);
    let zero = Number {
        held: none,
        exponent: format.exponents(flavour).0.into(),
        negative: all,
        deferred: all,
        topmost: none,
    };
    let (a, b) = match operation.operator {
        Operator::Multiply | Operator::Add => (a, b),
        Operator::Subtract => (a, b.negated_where(all)),
        Operator::Normalise => (a, zero),
        Operator::Negate => (a.negated_where(all), zero),
        Operator::Absolute => (a.negated_where(a.negative), zero),
    };
    let multiplies = operation.operator == Operator::Multiply;
    let unrounded = if multiplies { multiply(flavour, operation, a, b) } else { add(flavour, format, a, b) };

    // Find which extremes can arise. A sum's exponent is at least an operand's, and a product of halves is well within
    // the range of 32 bits.
    let widens = operation.a.width < format.width;
    let may_underflow = multiplies && !widens;
    let near_overflow = if widens { none } else { unrounded.exponent.above(format.exponents(flavour).1 - 2) };
    let rare = (a.topmost | b.topmost | near_overflow).any();

    if flavour == Flavour::Legacy {
        let lane = round_legacy(format, unrounded, may_underflow);
        return if rare { saturate_legacy(format, unrounded, lane) } else { lane };
    }
    let unrounded = halve_if_big(format, unrounded);
    let lane = round_extended(format, unrounded, may_underflow);
    if rare { propagate(operation, a, b, overflow_extended(format, unrounded, lane)) } else { lane }
}

/// The products of some lanes before rounding, with `GUARD` bits below the last place. The lowest is sticky: it is set if
/// anything below it was lost. `long_product` gives the high bits of a product that does not fit in 32. An extended zero
/// gets the lowest exponent.
#[inline(always)]
fn multiply<W: Words>(flavour: Flavour, operation: Operation, a: Number<W>, b: Number<W>) -> Unrounded<W> {
    // Bring the product from the fraction bits that it has to those that are wanted, with a sticky bit for any that go.
    let have = 2 * operation.a.fraction;
    let want = operation.result.fraction + GUARD;
    let low = a.held * b.held;
    let product = if have < want {
        low << (want - have)
    } else {
        let excess = have - want;
        let high = if operation.a.width == 16 { low >> excess } else { long_product(a.held, b.held, low, excess) };
        let sticky = (low & ((1 << excess) - 1)).min(1);
        high | sticky
    };
    let exponent = a.exponent + b.exponent;
    let owed = a.deferred ^ b.deferred;
    if flavour == Flavour::Legacy {
        return Unrounded { held: product, exponent, deferred: owed };
    }
    let exponent = product.equals(0).select(operation.result.exponents(flavour).0, exponent);
    if operation.a.ieee && operation.b.ieee {
        return Unrounded { held: product, exponent, deferred: owed };
    }
    // The hardware defers a negation if the signs differ, and the other way round if both held significands are negative.
    // That may differ from the negation that the product owes.
    let deferred = a.negative ^ b.negative ^ (a.held & b.held) >> 31;
    Unrounded { held: product.negated_where(owed ^ deferred), exponent, deferred }
}

/// `a · b >> shift` for 25-bit factors and a shift of 21, without leaving 32-bit lanes. A binary32 product is within
/// 9 of it, and `low`, the product modulo 2³², has its last 11 bits.
#[inline(always)]
fn long_product<W: Words>(a: W, b: W, low: W, shift: u32) -> W {
    let estimate = a.float_product(b, 1.0 / (1 << shift) as f32);
    // The error is under 2³¹, so it is the same as its value modulo 2³².
    let error = low - (estimate << shift);
    estimate + (error >> shift)
}

/// The sums of some lanes before rounding, with `GUARD` bits below the last place. The lowest is sticky: it is set if
/// anything below it was lost. Conditions are masks of 0 or −1, so adding one takes 1 off where it holds.
#[inline(always)]
fn add<W: Words>(flavour: Flavour, format: Format, a: Number<W>, b: Number<W>) -> Unrounded<W> {
    let deferred = a.deferred & b.deferred;

    // The sum's exponent is the one that normalises the operand with the larger exponent, but not below the other's.
    let a_is_high = a.exponent.above(b.exponent);
    let top = a.exponent.max(b.exponent);
    let bottom = a.exponent.min(b.exponent);
    let held = a_is_high.select(a.held, b.held);
    let leading = match flavour {
        Flavour::Legacy => log2(held.abs()),
        // A negative significand counts as its complement, and operands of unlike signs get one more place.
        Flavour::Extended => log2(held ^ held >> 31).max(-1) + (a.negative ^ b.negative),
    };
    let exponent = held.equals(0).select(bottom, bottom.max(top + leading - format.fraction as i32));

    // Align both at that exponent. A negation that only one of them owes is made now.
    let a = a.held.negated_where(a.deferred ^ deferred) << GUARD;
    let b = b.held.negated_where(b.deferred ^ deferred) << GUARD;
    // The larger operand moves right by at most one place, and then exactly.
    let high = (a_is_high.select(a, b) >> 1).shift_left(top - exponent + 1);
    let low = a_is_high.select(b, a);
    let distance = exponent - bottom;
    let kept = low.shift_right(distance);
    let sticky = kept.shift_left(distance).equals(low) + 1;
    Unrounded { held: high + (kept | sticky), exponent, deferred }
}

/// A mask of the significands outside [−`limit`, `limit`).
#[inline(always)]
fn outside<W: Words>(format: Format, held: W, limit: i32) -> W {
    (held ^ held >> 31).above((limit << (format.fraction + GUARD)) - 1)
}

/// Rounds some lanes to legacy qfloat, whose significand always ends in an implied 1. So it picks the nearest odd multiple
/// of the last place, at this exponent or the next. A significand of 2 or more is halved, and a zero or an underflow
/// becomes the smallest number. Overflows are left to `saturate_legacy`. A mask is 0 or −1, so subtracting one adds 1 where
/// it holds.
#[inline(always)]
fn round_legacy<W: Words>(format: Format, unrounded: Unrounded<W>, may_underflow: bool) -> Lane<W> {
    let Unrounded { held, exponent, deferred } = unrounded;
    let lowest = format.exponents(Flavour::Legacy).0;
    let mut halve = outside(format, held, 2);
    let mut vanishes = held.equals(0);
    if may_underflow {
        halve = halve | exponent.below(lowest);
        vanishes = vanishes | exponent.below(lowest - 1);
    }

    // With its guard bits, `held` is in quarters of a place. A span of four places has odd multiples at 4 and 12 quarters.
    // From 7 to 10, the middle is nearer, which is an odd multiple at the next exponent.
    let quarters = held & 15;
    let between = quarters.above(6) & quarters.below(11);
    // What is stored is twice the number of the span, and one more for its upper multiple. Halving doubles the span.
    let halved = (held >> 4 & !1) - (held & 31).above(16);
    let kept = between.select(held >> 4, (held >> 3 & !1) - quarters.above(10));
    let stored = halve.select(halved, kept);
    let stored = if may_underflow { vanishes.select(held >> 31, stored) } else { stored };
    format.legacy_lane(stored ^ deferred, vanishes.select(lowest, exponent - (halve | between)))
}

/// Corrects `lane`, the rounding of `unrounded` to legacy qfloat, where the exponent is the highest or beyond. An overflow
/// gets the largest significand of its sign. Any other gets the nearest odd multiple of the last place: `held` is in
/// quarters of a place, and each span of 16 has such multiples at 4 and 12.
#[inline(always)]
fn saturate_legacy<W: Words>(format: Format, unrounded: Unrounded<W>, lane: Lane<W>) -> Lane<W> {
    let Unrounded { held, exponent, deferred } = unrounded;
    let highest = format.exponents(Flavour::Legacy).1;
    let overflows = outside(format, held, 2) | exponent.above(highest);
    let saturated = held >> 31 ^ ((1 << format.fraction) - 1);
    // There is no next exponent, so the middle of a span is no candidate here.
    let nearest = (held >> 3 & !1) - (held & 15).above(8);
    let stored = overflows.select(saturated, nearest);
    let replacement = format.legacy_lane(stored ^ deferred, highest.into());
    choose(exponent.below(highest) | held.equals(0), lane, replacement)
}

/// Brings a significand of 2 or more back into range, and keeps its sticky bit.
#[inline(always)]
fn halve_if_big<W: Words>(format: Format, Unrounded { held, exponent, deferred }: Unrounded<W>) -> Unrounded<W> {
    let big = outside(format, held, 2);
    Unrounded { held: big.select(held >> 1 | held & 1, held), exponent: exponent - big, deferred }
}

/// Rounds some lanes to extended qfloat. The significand is truncated, and the two guard bits below it become the hidden
/// bits R and Q, which record the rounding. Overflows are left to `overflow_extended`.
#[inline(always)]
fn round_extended<W: Words>(format: Format, unrounded: Unrounded<W>, may_underflow: bool) -> Lane<W> {
    let Unrounded { held, exponent, deferred } = unrounded;
    // Below a half, the guard bits are already R and Q. Above it, 11 must become 10. A tie, 10, stays so where L is odd, and
    // becomes 01 where it is even. This table has those flips, two bits for each value of L and the guard bits.
    const FLIPS: i32 = 0b01_00_00_00_01_11_00_00;
    let digits = held ^ W::from(FLIPS).shift_right((held & 7) << 1) & 3;
    if !may_underflow {
        return format.extended_lane(digits ^ deferred, exponent);
    }
    let lowest = format.exponents(Flavour::Extended).0;
    // An underflow leaves only Q: a zero that is inexact, complemented if it is negative.
    format.extended_lane(exponent.below(lowest).select(held >> 31 ^ 1, digits) ^ deferred, exponent.max(lowest))
}

/// Replaces the lanes that are too large with infinity.
#[inline(always)]
fn overflow_extended<W: Words>(format: Format, unrounded: Unrounded<W>, lane: Lane<W>) -> Lane<W> {
    let Unrounded { held, exponent, deferred } = unrounded;
    let overflows = (exponent - outside(format, held, 1)).above(format.exponents(Flavour::Extended).1);
    choose(overflows, format.special_lane(OVERFLOW.into(), held >> 31 ^ deferred), lane)
}

/// Corrects the result `lane` where an operand is infinite or NaN. It becomes a NaN for a NaN, for zero times infinity and
/// for a sum of opposite infinities, and otherwise an infinity. Conditions are masks of 0 or −1.
#[inline(always)]
fn propagate<W: Words>(operation: Operation, a: Number<W>, b: Number<W>, lane: Lane<W>) -> Lane<W> {
    let (a_nan, a_infinite) = a.specials(operation.a);
    let (b_nan, b_infinite) = b.specials(operation.b);
    let either_nan = a_nan | b_nan;
    let (nan, negative) = if operation.operator == Operator::Multiply {
        (either_nan | a.held.equals(0) | b.held.equals(0), a.negative ^ b.negative)
    } else {
        // NaNs outrank infinities. Among the operands of the highest rank present, any positive one sets the sign.
        let a_counts = either_nan.select(a_nan, a_infinite);
        let b_counts = either_nan.select(b_nan, b_infinite);
        let negative = a_counts.select(a.negative, -1) & b_counts.select(b.negative, -1);
        (either_nan | a_infinite & b_infinite & (a.negative ^ b.negative), negative)
    };
    let special = operation.result.special_lane(nan.select(NAN, INFINITY), negative);
    choose(either_nan | a_infinite | b_infinite, special, lane)
}

/// Converts some lanes from qfloat to IEEE, to nearest even. Conditions are masks of 0 or −1.
#[inline(always)]
pub(crate) fn to_ieee<W: Words>(flavour: Flavour, from: Format, to: Format, lane: Lane<W>) -> W {
    let number = Number::read(flavour, from, lane);
    // The conversion to `f32` is exact, and normalises.
    let normal = number.held.abs().to_float();
    let field = (normal >> SF.fraction) + number.exponent + (to.bias() - SF.bias() - from.fraction as i32);
    let mut fraction = (normal & (SF_ONE - 1)) << GUARD;
    if from.is_wide(flavour) {
        // If the hidden bits R and Q differ, the exact value lay just above the held significand, which breaks a tie.
        let inexact = (lane.hidden >> 2 ^ lane.hidden) & 1;
        fraction = fraction + inexact.negated_where(number.held >> 31);
    }
    let sign = number.negative & !to.magnitude();
    // The bits that a normal result drops.
    let normal_drop = SF.fraction + GUARD - to.fraction;

    // Nearly always, each lane is zero or normal. What a legacy chip has for zero is its smallest number.
    let zero = match flavour {
        Flavour::Legacy => number.held.abs().equals(1) & number.exponent.equals(from.exponents(flavour).0),
        Flavour::Extended => number.held.equals(0),
    };
    if !((field.below(1) | field.above(to.top_field() - 1)) & (zero ^ -1)).any() {
        let rounded = if to.fraction == SF.fraction {
            normal & (SF_ONE - 1)
        } else {
            // Just under a half, and the last kept bit: a tie goes to even.
            (fraction + (fraction >> normal_drop & 1) + ((1 << (normal_drop - 1)) - 1)) >> normal_drop
        };
        return ((field << to.fraction) + rounded) & (zero ^ -1) | sign;
    }

    // Otherwise some lane is extreme. A subnormal drops one more bit for each step by which its field is below 1.
    let significand = fraction + (SF_ONE << GUARD);
    let normal_drop = normal_drop as i32;
    let dropped = (W::from(1 + normal_drop) - field).max(normal_drop).min(30);
    let bias = W::from(1).shift_left(dropped - 1) - 1 + (significand.shift_right(dropped) & 1);
    let rounded = (significand + bias).shift_right(dropped);

    // The leading 1, and a carry out of the fraction, add to the exponent field.
    let limit = if flavour == Flavour::Legacy { to.magnitude() } else { to.infinity() };
    let below = (field.max(1).min(to.top_field()) - 1) << to.fraction;
    let mut magnitude = field.above(to.top_field()).select(limit, below + rounded.min(W::from(limit) - below));
    if flavour == Flavour::Extended {
        magnitude = zero.select(0, number.specials(from).0.select(to.magnitude(), magnitude));
    }
    magnitude | sign
}
