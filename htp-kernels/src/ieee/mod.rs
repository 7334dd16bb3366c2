//! fp32 arithmetic with the CPU's bits, for results that may become an index or meet a comparison.
//!
//! HVX has no division or square root. Before v79 its sums and products are also up to a unit off, even where the true
//! result is a small whole number, and it knows no infinity or NaN. So these work on significands as integers, and leave
//! the rounding to the conversion from integers, which is right on every version.

pub mod moderate;

use crate::CHIP;
use crate::hvx::{V, Vector, fence};
use crate::math::{int, reciprocal_sqrt, signed_as};

type F = V<f32>;
type I = V<i32>;

const FRACTION_BITS: u32 = 23;
/// The exponent field of 1.
const EXPONENT_OF_ONE: i32 = 127;

/// The leading one of a significand, which is also the bits of the least normal number.
const LEADING_ONE: i32 = 1 << FRACTION_BITS;
/// A normal number is its significand times two to the power of its exponent field less this.
const BIAS: i32 = EXPONENT_OF_ONE + FRACTION_BITS as i32;
/// The bits of infinity, which are also the mask of the exponent.
const INFINITY: i32 = f32::INFINITY.to_bits() as i32;
/// This NaN is also the mask of a magnitude, which saves a register.
const NAN: i32 = i32::MAX;
const ONE: i32 = 1f32.to_bits() as i32;

/// The most that a word can be shifted by.
const MAX_SHIFT: i32 = 31;
/// A shift right by this leaves all ones for a negative word, and otherwise zero.
const SIGN_SHIFT: u32 = 31;
/// What the product of two significands, of 48 bits, loses to fit a word.
const DROPPED_BITS: u32 = 18;

/// A magnitude as `significand × 2^(exponent − BIAS)`.
struct Parts {
    exponent: I,
    significand: I,
}

impl Parts {
    /// Splits a magnitude. A subnormal keeps its short significand, and has the exponent 1.
    #[inline(always)]
    fn of(magnitude: I) -> Self {
        let exponent = magnitude.shift_right(FRACTION_BITS).max(int(1));
        // Taking all but 1 from the exponent field leaves the leading one. From a subnormal it takes nothing.
        Self { exponent, significand: magnitude - (exponent - int(1)).shift_left(FRACTION_BITS) }
    }

    /// Splits a magnitude that is not zero. The significand always has 24 bits, so a subnormal gets an exponent
    /// below 1.
    #[inline(always)]
    fn normalised(magnitude: I) -> Self {
        // A subnormal's bits count units of 2^(1 − BIAS). Converting that count normalises it, and the exponent then
        // takes the unit.
        let subnormal = magnitude.to_f32().cast() - int((BIAS - 1) << FRACTION_BITS);
        Self::of_normal(magnitude.below(int(LEADING_ONE)).choose(subnormal, magnitude))
    }

    /// Splits the bits of a magnitude, taking it for a normal number.
    #[inline(always)]
    fn of_normal(bits: I) -> Self {
        Self { exponent: bits.shift_right(FRACTION_BITS), significand: bits & int(LEADING_ONE - 1) | int(LEADING_ONE) }
    }

    /// The product of the significands without its [`DROPPED_BITS`], but with a [sticky bit](with_sticky_bit).
    #[inline(always)]
    fn times(&self, other: &Self) -> I {
        // The multiplication drops 31 bits, of which the shifts make up for 13.
        let rounded = self.significand.shift_left(7).times_fraction(other.significand.shift_left(6));
        // What the rounding changed is small, so the low words of the two products are enough to find it.
        let remainder = self.significand.wrapping_mul(other.significand) - rounded.shift_left(DROPPED_BITS);
        with_sticky_bit(rounded, remainder)
    }

    /// The significand as a float from 1 to 2.
    #[inline(always)]
    fn significand_as_float(&self) -> F {
        (self.significand | int(ONE)).cast()
    }
}

/// Gives `a + b`, rounded as the CPU does. From v79 on HVX does that itself. Before, it adds the significands as
/// integers.
#[inline(always)]
pub fn add(a: F, b: F) -> F {
    /// Extra bits below the significands. They leave a word just room for the sum.
    const GUARD_BITS: u32 = 6;
    if CHIP.extended_qfloat {
        return (a + b).get();
    }

    // Order the operands. The larger gives the result its sign, and the exponent to count from.
    let larger = a.magnitude().below(b.magnitude()).choose(b, a);
    let most = a.magnitude().max(b.magnitude());
    let least = a.magnitude().min(b.magnitude());
    let big = Parts::of(most);
    let small = Parts::of(least);

    // Align the smaller. Its last bit is set if any was shifted out, which is all that the rounding needs to know.
    let distance = (big.exponent - small.exponent).min(int(MAX_SHIFT));
    let wide = small.significand.shift_left(GUARD_BITS);
    let kept = wide.shift_right_by(distance);
    let aligned = kept | (wide - kept.shift_right_by(V::zero() - distance)).min(int(1));

    // All ones if the signs differ, so that the smaller is negated.
    let differs = (a ^ b).cast::<i32>().shift_right(SIGN_SHIFT);
    let sum = big.significand.shift_left(GUARD_BITS) + ((aligned ^ differs) - differs);

    // The sum counts units of 2^(exponent − BIAS − GUARD_BITS). The conversion rounds it, and the exponent then takes
    // the unit.
    let normal = sum.to_f32().cast() + (big.exponent - int(BIAS + GUARD_BITS as i32)).shift_left(FRACTION_BITS);
    // A subnormal sum is exact, and its bits count units of 2^(1 − BIAS).
    let subnormal = sum.shift_right_by(int(1 + GUARD_BITS as i32) - big.exponent);
    let magnitude = normal.below(int(LEADING_ONE)).choose(subnormal, normal.min(int(INFINITY)));
    // Only −0 and −0 make −0.
    let finite = sum.equals(V::zero()).choose(signed_as(V::zero(), a & b), signed_as(magnitude.cast(), larger));

    // An infinity or a NaN is the larger operand, and passes through. Only ∞ − ∞ makes a new NaN.
    let opposed_infinities = least.equals(int(INFINITY)).choose(differs & int(NAN), V::zero());
    most.below(int(INFINITY)).choose(finite, larger | opposed_infinities.cast())
}

/// Adds some fp32 to `start`, lane by lane.
#[inline(never)]
pub fn add_each(start: F, terms: &[Vector]) -> F {
    terms.iter().fold(start, |sum, term| {
        fence();
        add(sum, term.cast())
    })
}

/// The sum of all lanes, in every lane.
#[inline(never)]
pub fn spread_sum(terms: F) -> F {
    combine_lanes(terms, |sums, bytes| sums.rotate(bytes))
}

/// Adds to each lane the one that `moved` brings from a lane away, then from two, and so on up to sixteen. `moved` is
/// given that distance in bytes.
#[inline(always)]
pub fn combine_lanes(mut sums: F, moved: impl Fn(F, usize) -> F) -> F {
    // Unrolled, five exact sums would be a lot of code, and more than the registers hold.
    // Hiding the first distance keeps the compiler from unrolling.
    let first_step = if CHIP.extended_qfloat { 4 } else { core::hint::black_box(4) };
    for bytes in core::iter::successors(Some(first_step), |bytes| Some(2 * bytes)).take_while(|&bytes| bytes <= 64) {
        sums = add(sums, moved(sums, bytes));
    }
    sums
}

/// Multiplies some fp32 by as many `factors`.
#[inline(never)]
pub fn multiply_each(values: &mut [Vector], factors: &[Vector]) {
    for (value, factor) in values.iter_mut().zip(factors) {
        *value = multiply(value.cast(), factor.cast()).cast();
        fence();
    }
}

/// Gives `a × b`, rounded as the CPU does. A subnormal operand may lose bits, and before v79 a subnormal operand or
/// result counts as zero.
#[inline(always)]
pub fn multiply(a: F, b: F) -> F {
    if CHIP.extended_qfloat {
        return (a * b).get();
    }
    let most = a.magnitude().max(b.magnitude());
    let least = a.magnitude().min(b.magnitude());
    // A significand is a whole number of 24 bits, so `BIAS` is 127 + 23. To fit a word, `times` drops the low 18 bits
    // of their product, the `DROPPED_BITS`.
    let product = Parts::of_normal(most).times(&Parts::of_normal(least));

    // The significands' product, as a float, still lacks both operands' exponents, and its own is too high by
    // `2 × BIAS − DROPPED_BITS`. Each `excess` adds one exponent and takes off half of that. The smaller comes first,
    // so that the sum saturates only if the result overflows.
    let excess = |magnitude: I| int((BIAS - DROPPED_BITS as i32 / 2) << FRACTION_BITS) - (magnitude & int(INFINITY));
    let bits = product.to_f32().cast::<i32>();
    let bits = bits.saturating_sub(excess(least)).saturating_sub(excess(most)).min(int(INFINITY));

    // Flush subnormals to zero. An infinity or a NaN passes through, except that 0 × ∞ is NaN.
    let finite = bits.min(least).below(int(LEADING_ONE)).choose(V::zero(), bits);
    let magnitude = most.below(int(INFINITY)).choose(finite, least.equals(V::zero()).choose(int(NAN), most));
    signed_as(magnitude.cast(), a ^ b)
}

/// Gives `a × b` with the CPU's bits, also for subnormals. It is longer than [`multiply`].
#[inline(always)]
pub fn multiply_with_subnormals(a: F, b: F) -> F {
    let most = a.magnitude().max(b.magnitude());
    let least = a.magnitude().min(b.magnitude());
    let x = Parts::normalised(most);
    let y = Parts::normalised(least);
    // Each operand is `significand × 2^(exponent − BIAS)`, and `times` drops the low `DROPPED_BITS` of their product.
    let finite = round(x.times(&y), x.exponent + y.exponent - int(2 * BIAS - DROPPED_BITS as i32));

    // An infinity or a NaN passes through, except that 0 × ∞ is NaN.
    let is_finite = most.below(int(INFINITY));
    let magnitude =
        least.equals(V::zero()).choose(is_finite.choose(V::zero(), int(NAN)), is_finite.choose(finite, most));
    signed_as(magnitude.cast(), a ^ b)
}

/// Gives `a / b`, rounded as the CPU does.
#[inline(always)]
pub fn divide(a: F, b: F) -> F {
    /// Fraction bits in the quotient of the significands: one more than the result needs, even if that is below 1.
    const QUOTIENT_BITS: u32 = 25;
    let dividend = a.magnitude();
    let divisor = b.magnitude();
    let x = Parts::normalised(dividend);
    let y = Parts::normalised(divisor);
    let inverse = y.significand_as_float().reciprocal_of_significand();

    // Guess x × 2^QUOTIENT_BITS / y in floats, where `inverse` is 2^FRACTION_BITS / y. The guess is within 40, so its
    // remainder fits a word, though the terms of that wrap round.
    let guess = (x.significand.shift_left(QUOTIENT_BITS - FRACTION_BITS).to_f32() * inverse).get().truncate();
    let remainder = x.significand.shift_left(QUOTIENT_BITS) - guess.wrapping_mul(y.significand);

    // Dividing the remainder in turn brings the guess within 1. It is then doubled, to make room for the sticky bit.
    let correction = nearest(remainder, inverse, FRACTION_BITS);
    let remainder = remainder - correction.wrapping_mul(y.significand);
    let quotient = with_sticky_bit((guess + correction).shift_left(1), remainder);
    let finite = round(quotient, x.exponent - y.exponent - int(QUOTIENT_BITS as i32 + 1));

    // The quotient is zero for 0 / y and x / ∞, and infinite for x / 0 and ∞ / y. Both are true of 0 / 0 and of ∞ / ∞,
    // which are NaN, as is anything with a NaN in it.
    let is_zero = dividend.min(int(INFINITY) - divisor).equals(V::zero());
    let is_infinite = divisor.min(int(INFINITY) - dividend).equals(V::zero());
    let magnitude = is_infinite.choose(is_zero.choose(int(NAN), int(INFINITY)), is_zero.choose(V::zero(), finite));
    signed_as(int(INFINITY).below(dividend.max(divisor)).choose(int(NAN), magnitude).cast(), a ^ b)
}

/// Gives `√x`. An exact root is found exactly. Another is rounded the wrong way only if it is within a millionth of a
/// unit in the last place of a tie.
#[inline(always)]
pub fn sqrt(x: F) -> F {
    let Parts { exponent, significand } = Parts::normalised(x.magnitude());
    // An odd power of two goes into the significand, which then stands for a number from 1 to 4.
    let power = exponent - int(EXPONENT_OF_ONE);
    // `0 − (power & 1)` is all ones for an odd power, so only then is the significand doubled.
    let square = significand + (significand & (V::zero() - (power & int(1))));
    let inverse = reciprocal_sqrt((square.to_f32().cast() - int(FRACTION_BITS as i32 * LEADING_ONE)).cast());

    // The significand of the root is √(square × 2^FRACTION_BITS), which is `square × inverse`. One step of Newton's
    // method adds remainder / (2 × guess), with a remainder that is exact.
    let guess = (square.to_f32() * inverse).get().truncate();
    let remainder = square.shift_left(FRACTION_BITS) - guess.wrapping_mul(guess);
    let root = guess + nearest(remainder, inverse, FRACTION_BITS + 1);
    // The root's leading one adds 1 to the exponent.
    let finite = root + (power.shift_right(1) + int(EXPONENT_OF_ONE - 1)).shift_left(FRACTION_BITS);

    // Both zeros are their own roots. Anything else with a sign has none, and +∞ and NaN pass through.
    let positive = x.magnitude().below(int(INFINITY)).choose(finite.cast(), x);
    x.is_zero().choose(x, x.is_negative().choose(int(NAN).cast(), positive))
}

/// The whole number that is nearest to `number × factor / 2^bits`.
#[inline(always)]
fn nearest(number: I, factor: F, bits: u32) -> I {
    ((number.to_f32() * factor).get().truncate() + int(1 << (bits - 1))).shift_right(bits)
}

/// Prepares a number for rounding. It must miss the truth by less than 1, on the side that `remainder` has.
///
/// Gives the truth rounded down, with its last bit set if that was not exact. That *sticky* bit tells a tie from a
/// number just above one.
#[inline(always)]
fn with_sticky_bit(number: I, remainder: I) -> I {
    // The shift gives −1 where the number is too high.
    (number + remainder.shift_right(SIGN_SHIFT)) | remainder.abs().min(int(1))
}

/// The bits of `number × 2^power`, rounded to the nearest and ties to even. The number has from 26 to 30 bits.
#[inline(always)]
fn round(number: I, power: I) -> I {
    /// It is past the powers at which all results are zero or infinite, and keeps the exponent within a word.
    const POWER_LIMIT: i32 = 200;
    let negated_power = (V::zero() - power).min(int(POWER_LIMIT)).max(int(-POWER_LIMIT));
    // The conversion rounds a normal result. A subnormal one counts units of 2^(1 − BIAS), where `BIAS` is 127 + 23,
    // and is rounded by hand.
    let normal = number.to_f32().cast::<i32>().saturating_sub(negated_power.shift_left(FRACTION_BITS));
    let subnormal = round_off(number, (negated_power - int(BIAS - 1)).min(int(MAX_SHIFT)));
    normal.below(int(LEADING_ONE)).choose(subnormal, normal.min(int(INFINITY)))
}

/// Drops from 1 to 31 `bits` of a number below 2^30 that is not negative, rounding to the nearest and ties to even.
#[inline(always)]
pub fn round_off(number: I, bits: I) -> I {
    // A shift right by 1 − bits goes left, and makes half of the last unit that is kept. Adding just under that carries
    // whatever is above a tie. Adding the last kept bit too carries a tie if that bit is odd.
    let almost_half = int(1).shift_right_by(int(1) - bits) - int(1);
    (number + almost_half + (number.shift_right_by(bits) & int(1))).shift_right_by(bits)
}
