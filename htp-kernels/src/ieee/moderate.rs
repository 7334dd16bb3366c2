//! Exact sums and products in half the packets, for before v79. They hold only for *moderate* numbers: zero, and magnitudes
//! from 2^−62 to 2^62, whose results can be neither subnormal nor infinite. A [`Span`] says afterwards whether they did.

use super::{BIAS, F, FRACTION_BITS, I, INFINITY, LEADING_ONE, ONE};
use crate::hvx::{ALL_LANES, V};
use crate::math::int;

const SIGN: i32 = i32::MIN;
const FRACTION: i32 = LEADING_ONE - 1;
/// The bits of 1 are this far from those of the least and the greatest moderate number.
const REACH: i32 = 62 << FRACTION_BITS;

/// The extremes, in each lane, of the magnitudes that results have depended on.
#[derive(Clone, Copy)]
pub struct Span {
    most: I,
    /// The least magnitude, of which only the high halfword counts, without a sign. It is kept less 1, which makes zero
    /// the greatest, so that zero is never too small.
    least: V<i16>,
}

impl Span {
    #[inline(always)]
    pub fn empty() -> Self {
        Self { most: V::zero(), least: V::<i16>::splat(-1) }
    }

    /// Notes a magnitude that must not be too large, and one that must not be too small.
    #[inline(always)]
    fn include(&mut self, large: I, small: I) {
        self.most = self.most.max(large);
        self.least = self.least.min_unsigned((small - int(1)).cast());
    }

    /// Whether all the magnitudes that it has noted were zero or from 2^−62 to 2^62, so that the results were right. It
    /// waits for the scalar core, so keep it out of inner loops.
    #[inline(always)]
    pub fn is_moderate(self) -> bool {
        // Holding it at 1 keeps the words positive, and clears their low halfwords. Both extremes must be within reach
        // of 1.
        let least = self.least.min_unsigned(int(ONE).cast()).cast::<i32>();
        (self.most - int(ONE)).max(int(ONE) - least).spread_max(ALL_LANES).first() <= REACH
    }

    /// Gives `a + b` with the CPU's bits, provided that the larger is *moderate*: zero, or from 2^−62 to 2^62 in
    /// magnitude. It notes that magnitude, for `is_moderate` to check afterwards.
    #[inline(always)]
    pub fn add(&mut self, a: F, b: F) -> F {
        /// The larger operand becomes a whole number from this power of two on, with six bits below its significand.
        const TOP_BIT: i32 = 29;
        let most = a.magnitude().max(b.magnitude());
        let least = a.magnitude().min(b.magnitude());
        self.include(most, most);
        let is_b_larger = a.magnitude().below(b.magnitude());
        let larger = is_b_larger.choose(b, a);
        let smaller = is_b_larger.choose(a, b);

        // Adding to the exponents scales both alike, and the conversion to integers then aligns them.
        let lift = int(ONE + (TOP_BIT << FRACTION_BITS)) - (most & int(INFINITY));
        let big = (larger.cast() + lift).cast::<f32>().truncate();
        let small = (least + lift).max(V::zero());
        let kept = small.cast::<f32>().truncate();
        // The last bit is set if any was dropped, which is all that the rounding needs to know.
        let aligned = kept | (small - kept.to_f32().cast()).min(int(1));

        let sum = smaller.is_negative().choose(big - aligned, big + aligned);
        // The conversion rounds the sum, and the lift is taken off its exponent again.
        let nonzero = (sum.to_f32().cast() - lift).cast();
        // Only −0 and −0 make −0.
        most.equals(V::zero()).choose(a & b, sum.equals(V::zero()).choose(V::zero(), nonzero))
    }

    /// Gives `a × b` with the CPU's bits, provided that both are *moderate*: zero, or from 2^−62 to 2^62 in magnitude.
    /// It notes both magnitudes, for `is_moderate` to check afterwards.
    #[inline(always)]
    pub fn multiply(&mut self, a: F, b: F) -> F {
        /// Each significand moves up so far, to the top of a positive word.
        const SHIFT: u32 = 7;
        /// What the exponent of the high word is too high by, once both operands' have been added to it.
        const EXCESS: i32 = 2 * (BIAS + SHIFT as i32) - 32;
        let least = a.magnitude().min(b.magnitude());
        self.include(a.magnitude().max(b.magnitude()), least);

        // Of the 64-bit product the high word has all the bits that matter, once its last is set if the low word has
        // any. The conversion then rounds it.
        let significand = |x: F| ((x.cast() & int(FRACTION)) | int(LEADING_ONE)).shift_left(SHIFT);
        let [low, high] = significand(a).wide_mul(significand(b));
        let product = (high | low.abs().min(int(1))).to_f32();

        // The signs add up too, which is their exclusive or. What carries into them from the exponents, the excess
        // takes back. A zero's exponent field is 0, so with one nothing carries, and the sign is right as it is.
        let exponents = (a.cast() & int(!FRACTION)) + (b.cast() & int(!FRACTION));
        let nonzero = product.cast() + (exponents - int(EXCESS << FRACTION_BITS));
        least.equals(V::zero()).choose(exponents & int(SIGN), nonzero).cast()
    }
}
