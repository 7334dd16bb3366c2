//! Conversions between floats and integers of one width, in integer arithmetic. HVX has instructions for them only from v73.
//!
//! They give the very bits of those instructions. The usual trick, of adding a large number, would not: these chips' float
//! arithmetic is off by half a unit. They use no predicates, which `htp-packer` does not have.

use core::ops::{Add, BitAnd, BitOr, BitXor, Sub};

/// Signed integers that wrap, and that also hold the bits of a float as wide.
pub trait Lanes:
    Copy + Add<Output = Self> + Sub<Output = Self> + BitAnd<Output = Self> + BitOr<Output = Self> + BitXor<Output = Self>
{
    /// The width of a lane.
    const BITS: u32;
    /// The float's bits below its point.
    const FRACTION_BITS: u32;
    /// The place of the sign.
    const SIGN_BIT: u32 = Self::BITS - 1;
    /// The float's bits between those two.
    const EXPONENT_BITS: u32 = Self::SIGN_BIT - Self::FRACTION_BITS;
    /// The exponent of 1.0.
    const BIAS: i32 = (1 << (Self::EXPONENT_BITS - 1)) - 1;

    /// The low bits of `value` in every lane.
    fn constant(value: i32) -> Self;
    /// The magnitude. The least value stays as it is.
    fn wrapping_abs(self) -> Self;
    /// The zeros above the highest one.
    fn leading_zeros(self) -> Self;
    /// The lesser.
    fn min(self, other: Self) -> Self;
    /// The greater.
    fn max(self, other: Self) -> Self;
    /// Shifts each lane, and fills it with zeros.
    fn shift_left(self, bits: u32) -> Self;
    /// Shifts each lane, and keeps its sign.
    fn shift_right(self, bits: u32) -> Self;
    /// Shifts each lane, and fills it with zeros.
    fn shift_bits_right(self, bits: u32) -> Self;
    /// Shifts each lane by its own count. Zero stays zero, whatever that is.
    fn shift_left_by(self, bits: Self) -> Self;
    /// Likewise, and keeps the sign. A negative count may give anything.
    fn shift_right_by(self, bits: Self) -> Self;
}

/// The bits of the float that is nearest to an integer. A tie goes to the even one.
#[inline(always)]
pub fn to_float<L: Lanes>(integer: L) -> L {
    // The leading one and the fraction leave as many bits of a lane as the exponent has.
    let dropped_bits = L::EXPONENT_BITS;

    // Move the leading one into the sign bit. Read as a signed fraction, the result is then the float's fraction less 1.0.
    let magnitude = integer.wrapping_abs();
    let zeros = magnitude.leading_zeros();
    let normal = magnitude.shift_left_by(zeros);

    // Add just under half a unit, and one more if the last bit that is kept is odd. `is_odd` is then −1.
    let is_odd = normal.shift_left(L::FRACTION_BITS).shift_right(L::SIGN_BIT);
    let rounded = (normal + L::constant((1 << (dropped_bits - 1)) - 1) - is_odd).shift_right(dropped_bits);

    // The exponent is made one too high, since adding that negative fraction borrows one from it. A fraction that has rounded
    // up to zero borrows nothing, which is the carry that it needs.
    let exponent = (L::constant(L::BIAS + L::BITS as i32) - zeros).shift_left(L::FRACTION_BITS);
    let is_not_zero = normal.shift_right(L::SIGN_BIT);
    ((exponent + rounded) & is_not_zero) | (integer & L::constant(-1 << L::SIGN_BIT))
}

/// The integer of a float's bits. It rounds toward zero and saturates, and a NaN counts as the infinity of its sign.
#[inline(always)]
pub fn truncate<L: Lanes>(float: L) -> L {
    let least = L::constant(-1 << L::SIGN_BIT);

    // The significand starts with its leading one just below the sign, which is right for the greatest exponent that fits.
    let significand = (float.shift_left(L::EXPONENT_BITS) | least).shift_bits_right(1);
    // Doubling drops the sign.
    let exponent = (float + float).shift_bits_right(L::FRACTION_BITS + 1);
    // How far to shift the significand down. It is negative if the float is too large.
    let places = L::constant(L::BIAS + L::SIGN_BIT as i32 - 1) - exponent;
    let magnitude = significand.shift_right_by(places.min(L::constant(L::SIGN_BIT as i32)));

    // Negating is to take one off and then to flip all bits. Between the two, the greatest value stands for either limit.
    let is_negative = float.shift_right(L::SIGN_BIT);
    // This is the greatest integer if the float is too large, and otherwise the least, which changes nothing.
    let floor = places.shift_right(L::SIGN_BIT) ^ least;
    (magnitude + is_negative).max(floor) ^ is_negative
}
