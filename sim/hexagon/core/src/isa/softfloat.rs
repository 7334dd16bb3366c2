//! IEEE 754 arithmetic with the rounding mode and sticky flags of `USR`. Every NaN result is all ones.

use super::Context;
use super::scalar::ones;
use crate::op::usr::{DOWNWARD, INEXACT, INVALID, OVERFLOW, ROUNDING, TO_NEAREST, UNDERFLOW, UPWARD};
use std::cmp::Ordering;

pub const NAN: i64 = -1;
/// A sum is worked out with this many bits: more than any product has, and few enough to leave room for a carry and a sign.
const SUM_BITS: i64 = 120;

/// An IEEE binary format, by the widths of its fields.
#[derive(Clone, Copy)]
pub struct Format {
    exponent: i64,
    fraction: i64,
}

pub const SF: Format = Format { exponent: 8, fraction: 23 };
pub const DF: Format = Format { exponent: 11, fraction: 52 };

/// In the order of the bits that `sfclass` and `dfclass` test.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Class {
    Zero,
    Normal,
    Subnormal,
    Infinite,
    Nan,
}

/// ±`significand` · 2^`exponent`, unless it is infinite or NaN. An exact intermediate result counts as normal.
#[derive(Clone, Copy)]
pub struct Number {
    pub class: Class,
    pub negative: bool,
    pub significand: u128,
    pub exponent: i64,
}

impl Format {
    pub fn sign(self, negative: bool) -> i64 {
        i64::from(negative) << (self.exponent + self.fraction)
    }

    pub fn infinity(self, negative: bool) -> i64 {
        self.sign(negative) | ones(self.exponent) << self.fraction
    }

    pub fn exponent_field(self, bits: i64) -> i64 {
        bits >> self.fraction & ones(self.exponent)
    }

    /// The exponent of a subnormal's last bit.
    fn least_exponent(self) -> i64 {
        1 - ones(self.exponent - 1) - self.fraction
    }

    /// Takes a float's bits apart, into its class, its sign, and an integer significand with the exponent of its last bit.
    pub fn unpack(self, bits: i64) -> Number {
        let field = self.exponent_field(bits);
        let fraction = bits & ones(self.fraction);
        let class = match (field, fraction) {
            (0, 0) => Class::Zero,
            (0, _) => Class::Subnormal,
            _ if field < ones(self.exponent) => Class::Normal,
            (_, 0) => Class::Infinite,
            _ => Class::Nan,
        };
        Number {
            class,
            negative: bits & self.sign(true) != 0,
            significand: (fraction | i64::from(field != 0) << self.fraction) as u128,
            exponent: self.least_exponent() + (field - 1).max(0),
        }
    }
}

impl Number {
    const NAN: Self = Self { class: Class::Nan, negative: true, significand: 0, exponent: 0 };

    pub fn integer(value: i128) -> Self {
        let class = if value == 0 { Class::Zero } else { Class::Normal };
        Self { class, negative: value < 0, significand: value.unsigned_abs(), exponent: 0 }
    }

    pub fn scaled(self, power: i64) -> Self {
        Self { exponent: self.exponent + power, ..self }
    }

    /// The exponent just above its leading bit.
    fn top(self) -> i64 {
        self.exponent + 128 - i64::from(self.significand.leading_zeros())
    }

    /// Its magnitude in units of 2^`exponent`, with the low bit set if anything was lost.
    fn in_units(self, exponent: i64) -> u128 {
        match exponent - self.exponent {
            _ if self.significand == 0 => 0,
            drop @ ..=0 => self.significand << -drop,
            drop @ ..128 => self.significand >> drop | u128::from(self.significand << (128 - drop) != 0),
            _ => 1,
        }
    }
}

impl Context {
    /// Unpacks an operand, and flags a signalling NaN.
    pub fn read(&mut self, format: Format, bits: i64) -> Number {
        let number = format.unpack(bits);
        if number.class == Class::Nan && bits >> (format.fraction - 1) & 1 == 0 {
            self.usr |= INVALID;
        }
        number
    }

    fn invalid(&mut self) -> Number {
        self.usr |= INVALID;
        Number::NAN
    }

    /// The exact product. Infinity times zero is a NaN, and raises the invalid flag.
    pub fn product(&mut self, a: Number, b: Number) -> Number {
        let class = match (a.class, b.class) {
            (Class::Nan, _) | (_, Class::Nan) => Class::Nan,
            (Class::Infinite, Class::Zero) | (Class::Zero, Class::Infinite) => return self.invalid(),
            (Class::Infinite, _) | (_, Class::Infinite) => Class::Infinite,
            (Class::Zero, _) | (_, Class::Zero) => Class::Zero,
            _ => Class::Normal,
        };
        let significand = a.significand * b.significand;
        let exponent = a.exponent + b.exponent;
        Number { class, negative: a.negative != b.negative, significand, exponent }
    }

    /// The sum, with enough bits to round correctly.
    pub fn sum(&mut self, a: Number, b: Number) -> Number {
        // When opposites cancel, IEEE gives −0 only in rounding downward.
        let zero = Number { negative: self.usr & ROUNDING == DOWNWARD, ..Number::integer(0) };
        match (a.class, b.class) {
            (Class::Nan, _) | (_, Class::Nan) => Number::NAN,
            (Class::Infinite, Class::Infinite) if a.negative != b.negative => self.invalid(),
            (Class::Zero, Class::Zero) if a.negative != b.negative => zero,
            (Class::Infinite, _) | (_, Class::Zero) => a,
            (_, Class::Infinite) | (Class::Zero, _) => b,
            _ => {
                let exponent = a.top().max(b.top()) - SUM_BITS;
                let [a, b] = [a, b].map(|n| n.in_units(exponent) as i128 * if n.negative { -1 } else { 1 });
                if a + b == 0 { zero } else { Number::integer(a + b).scaled(exponent) }
            }
        }
    }

    /// The magnitude of a finite number in whole units of 2^`exponent`, rounded, and whether that was inexact. It rounds
    /// toward zero if `chop` is set, and otherwise by the mode in `USR`.
    fn round(&self, number: Number, exponent: i64, chop: bool) -> (u128, bool) {
        let quarters = number.in_units(exponent - 2);
        let whole = quarters >> 2;
        // 1 is anything below a half, 2 exactly a half, and 3 anything above.
        let rest = quarters & 3;
        let up = match self.usr & ROUNDING {
            _ if chop => false,
            TO_NEAREST => rest + (whole & 1) > 2,
            _ => rest != 0 && self.outward(number),
        };
        (whole + u128::from(up), rest != 0)
    }

    /// Whether a directed rounding mode takes this number away from zero.
    fn outward(&self, number: Number) -> bool {
        self.usr & ROUNDING == if number.negative { DOWNWARD } else { UPWARD }
    }

    /// Rounds a number to the bits of `format`, by the mode in the status register `USR`, and raises that register's flags.
    pub fn pack(&mut self, format: Format, number: Number) -> i64 {
        match number.class {
            Class::Nan => return NAN,
            Class::Infinite => return format.infinity(number.negative),
            Class::Zero => return format.sign(number.negative),
            _ => {}
        }

        // The exponent of the last place. A subnormal has a higher one than its size would give it.
        let natural = number.top() - format.fraction - 1;
        let exponent = natural.max(format.least_exponent());
        let (significand, inexact) = self.round(number, exponent, false);
        if inexact {
            self.usr |= INEXACT | if natural < exponent { UNDERFLOW } else { 0 };
        }
        // The leading bit, and any carry out of it, add to the exponent field.
        let magnitude = (i128::from(exponent - format.least_exponent()) << format.fraction) + significand as i128;
        if magnitude < format.infinity(false).into() {
            return format.sign(number.negative) | magnitude as i64;
        }

        // A mode that rounds this number inward stops at the largest finite one, whose bits are one less than infinity.
        self.usr |= OVERFLOW | INEXACT;
        format.infinity(number.negative) - i64::from(self.usr & ROUNDING != TO_NEAREST && !self.outward(number))
    }

    /// Converts a float's `bits` to an integer from `low` to `high`. What is out of range saturates and a NaN gives all
    /// ones, and both raise the invalid flag. So does every negative number if the result is unsigned.
    pub fn integer(&mut self, format: Format, bits: i64, low: i128, high: i128) -> i64 {
        let number = format.unpack(bits);
        let limit = if number.negative { low } else { high };
        // A magnitude of over 65 bits fits no integer, and might not fit the arithmetic here.
        let in_reach = number.class != Class::Infinite && number.top() <= 65 && limit != 0;
        let result = match number.class {
            Class::Zero => return 0,
            Class::Nan => NAN,
            _ if in_reach => {
                let (magnitude, inexact) = self.round(number, 0, self.has(super::modifier::CHOP));
                if magnitude <= limit.unsigned_abs() {
                    self.usr |= if inexact { INEXACT } else { 0 };
                    return (magnitude as i128 * limit.signum()) as i64;
                }
                limit as i64
            }
            _ => limit as i64,
        };
        self.usr |= INVALID;
        result
    }

    /// Compares the bits of two floats. It is `None` if either is NaN, and the zeros are equal.
    pub fn compare(&mut self, format: Format, a: i64, b: i64) -> Option<Ordering> {
        let [a, b] = [a, b].map(|bits| {
            let number = self.read(format, bits);
            let magnitude = bits & ones(format.exponent + format.fraction);
            (number.class != Class::Nan).then_some(if number.negative { -magnitude } else { magnitude })
        });
        Some(a?.cmp(&b?))
    }

    /// The maximum of two floats if `wanted` is `Greater`, or the minimum if it is `Less`. −0 is below +0, and a number
    /// beats a NaN.
    pub fn extreme(&mut self, format: Format, a: i64, b: i64, wanted: Ordering) -> i64 {
        let [x, y] = [a, b].map(|bits| format.unpack(bits));
        match self.compare(format, a, b) {
            Some(order) if order.then(y.negative.cmp(&x.negative)) == wanted => a,
            None if x.class != Class::Nan => a,
            None if y.class == Class::Nan => NAN,
            _ => b,
        }
    }
}
