//! What one lane computes, in exact integers and with every case spelled out.
//!
//! This is the reference, and the place to learn the rules. Tests hold [`crate::parallel`], which is what runs, to it.

use std::cmp::Ordering;

use crate::Flavour;
use crate::format::{Format, INFINITY, NAN, OVERFLOW, Operation, Operator};
use crate::simd::One;

pub(crate) type Lane = crate::format::Lane<One>;

/// Bits kept below a result's last place: enough for any product, and for any addend that can affect more than the
/// direction of rounding.
const GUARD: u32 = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Class {
    Finite,
    Infinite,
    Nan,
}

/// An operand, whose value is `significand` · 2^(`exponent` − fraction bits).
#[derive(Clone, Copy, Debug)]
struct Number {
    class: Class,
    significand: i64,
    exponent: i32,
    /// The top bit of the lane, which also tells the zeros apart.
    negative: bool,
    /// The hardware works on the negated significand and owes a negation. True of negative IEEE operands, and of
    /// extended qfloats whose R bit is set.
    deferred: bool,
    /// Where the unrounded value lay, compared with this one.
    residue: Ordering,
}

impl Number {
    /// Takes one lane of IEEE float or qfloat apart, into an exact significand and exponent. `residue` is the side of that
    /// on which the value lay before it was rounded, which only an extended `qf32` knows: it was inexact if Q differs from
    /// R.
    fn read(flavour: Flavour, format: Format, lane: Lane) -> Self {
        let (One(bits), One(hidden)) = (lane.bits, lane.hidden);
        let negative = bits < 0;
        let mut number = Self { negative, deferred: false, ..Self::negative_zero(0) };
        if format.ieee {
            let field = bits >> format.fraction & format.top_field();
            let fraction = bits & ((1 << format.fraction) - 1);
            let magnitude = i64::from(fraction | i32::from(field != 0) << format.fraction);
            number.significand = negate_if(negative, magnitude);
            number.exponent = field.max(1) - format.bias();
            number.deferred = negative;
            if flavour == Flavour::Extended && field == format.top_field() {
                number.class = if fraction == 0 { Class::Infinite } else { Class::Nan };
            }
            return number;
        }

        // A qfloat's significand has one more bit than is stored: a 1 on a legacy chip, and otherwise L, to which R is added.
        let stored = i64::from(bits >> format.exponent_bits());
        number.exponent = format.read_exponent(flavour, lane).0;
        if flavour == Flavour::Legacy {
            number.significand = 2 * stored + 1;
            return number;
        }
        let pair = if format.width == 32 { hidden >> 2 } else { hidden };
        let l = pair & 2 != 0;
        let r = pair & 1 != 0;
        number.significand = 2 * stored + i64::from(l) + i64::from(r);
        number.deferred = r;
        if format.width == 32 && r != (hidden & 1 != 0) {
            number.residue = if r { Ordering::Less } else { Ordering::Greater };
        }
        // The two outermost codes on each side, at the top exponent, are NaN and infinity.
        if number.exponent == format.exponents(flavour).1 {
            let code = 4 * stored + 2 * i64::from(l) + i64::from(r);
            number.class = match (4 << format.fraction) - if negative { !code } else { code } {
                1 => Class::Nan,
                2 => Class::Infinite,
                _ => Class::Finite,
            };
        }
        number
    }

    /// −0 at that exponent, as a negative IEEE operand is read. Adding it changes no value, so unary operations are such
    /// sums.
    fn negative_zero(exponent: i32) -> Self {
        Self {
            class: Class::Finite,
            significand: 0,
            exponent,
            negative: true,
            deferred: true,
            residue: Ordering::Equal,
        }
    }

    fn negated(self) -> Self {
        Self { significand: -self.significand, negative: !self.negative, deferred: !self.deferred, ..self }
    }

    /// The significand as the hardware holds it.
    fn held(self) -> i64 {
        negate_if(self.deferred, self.significand)
    }

    fn is(self, class: Class, negative: bool) -> bool {
        self.class == class && self.negative == negative
    }
}

fn negate_if(condition: bool, value: i64) -> i64 {
    if condition { -value } else { value }
}

/// A result before rounding: `value` · 2^(`exponent` − fraction bits − [`GUARD`]).
struct Exact {
    value: i64,
    exponent: i32,
    /// Round the negated value, then complement the bits.
    deferred: bool,
}

/// The reference for one lane of an instruction with a qfloat result. A unary one ignores `b`, and adds −0 so as to
/// normalise.
pub(crate) fn compute(flavour: Flavour, operation: Operation, a: Lane, b: Lane) -> Lane {
    let a = Number::read(flavour, operation.a, a);
    let b = Number::read(flavour, operation.b, b);
    let zero = Number::negative_zero(operation.result.exponents(flavour).0);
    match operation.operator {
        Operator::Multiply => multiply(flavour, operation, a, b),
        Operator::Add => add(flavour, operation.result, a, b),
        Operator::Subtract => add(flavour, operation.result, a, b.negated()),
        Operator::Normalise => add(flavour, operation.result, a, zero),
        Operator::Negate => add(flavour, operation.result, a.negated(), zero),
        Operator::Absolute => add(flavour, operation.result, if a.negative { a.negated() } else { a }, zero),
    }
}

/// The reference for one lane of a qfloat product, which is formed exactly and then rounded. `deferred` says that the
/// hardware rounds the negated value, and complements the bits afterwards. Zero times infinity is a NaN.
fn multiply(flavour: Flavour, operation: Operation, a: Number, b: Number) -> Lane {
    let format = operation.result;
    let negative = a.negative != b.negative;
    let value = (a.significand * b.significand) << (format.fraction + GUARD - 2 * operation.a.fraction);
    let exponent = a.exponent + b.exponent;
    match (a.class, b.class) {
        _ if flavour == Flavour::Legacy => {
            round_legacy(format, Exact { value, exponent, deferred: a.deferred != b.deferred })
        }
        (Class::Finite, Class::Finite) => {
            let exponent = if value == 0 { format.exponents(flavour).0 } else { exponent };
            round_extended(format, Exact { value, exponent, deferred: negative != (a.held() < 0 && b.held() < 0) })
        }
        (Class::Nan, _) | (_, Class::Nan) => special(format, NAN, negative),
        _ => special(format, if value == 0 { NAN } else { INFINITY }, negative),
    }
}

/// The reference for one lane of a qfloat sum, in `format`. The operands are aligned at one exponent, with `GUARD` bits
/// below the last place, and their sum is rounded. The negation is deferred only if both operands defer theirs.
fn add(flavour: Flavour, format: Format, a: Number, b: Number) -> Lane {
    if a.class != Class::Finite || b.class != Class::Finite {
        let either = |class, negative| a.is(class, negative) || b.is(class, negative);
        let plus = either(Class::Infinite, false);
        let minus = either(Class::Infinite, true);
        return if either(Class::Nan, false) || plus && minus {
            special(format, NAN, false)
        } else if either(Class::Nan, true) {
            special(format, NAN, true)
        } else {
            special(format, INFINITY, minus)
        };
    }

    // The operand with the larger exponent is normalised, but not below the other's exponent. The sum never is.
    let (high, low) = if a.exponent > b.exponent { (a, b) } else { (b, a) };
    let exponent = if high.significand == 0 {
        low.exponent
    } else {
        let length = |value: i64| (i64::BITS - value.leading_zeros()) as i32;
        let digits = match flavour {
            Flavour::Legacy => length(high.significand.abs()),
            Flavour::Extended => {
                length(if high.held() < 0 { !high.held() } else { high.held() }) - i32::from(a.negative != b.negative)
            }
        };
        low.exponent.max(high.exponent + digits - 1 - format.fraction as i32)
    };
    let align = |n: Number| n.significand << (n.exponent - exponent + GUARD as i32).clamp(0, 63);
    let sum = Exact { value: align(a) + align(b), exponent, deferred: a.deferred && b.deferred };
    match flavour {
        Flavour::Legacy => round_legacy(format, sum),
        Flavour::Extended => round_extended(format, sum),
    }
}

/// Rounds an exact result to a legacy qfloat, whose significand always ends in an implied 1. So it picks the nearest odd
/// multiple of the last place, at this exponent or the next. `value` has `GUARD` bits below that place.
fn round_legacy(format: Format, Exact { value, exponent, deferred }: Exact) -> Lane {
    let (lowest, highest) = format.exponents(Flavour::Legacy);
    let value = negate_if(deferred, value);
    let place = 1i64 << GUARD;
    let two = (2 * place) << format.fraction;
    let big = !(-two..two).contains(&value);
    // Each span of four places has two odd multiples, at 1 and 3. What is stored is the multiple without its last bit.
    let nearest = |place: i64| 2 * value.div_euclid(4 * place) + i64::from(value.rem_euclid(4 * place) > 2 * place);

    let (stored, exponent) = if value == 0 {
        // There is no zero, so the smallest number stands for it.
        (0, lowest)
    } else if exponent + i32::from(big) > highest {
        // An overflow saturates, and an underflow gives the smallest number of its sign.
        (if value < 0 { -1 << format.fraction } else { (1 << format.fraction) - 1 }, highest)
    } else if exponent < lowest - 1 {
        (-i64::from(value < 0), lowest)
    } else if big || exponent < lowest {
        (nearest(2 * place), exponent + 1)
    } else if exponent < highest && (3 * place / 2 + 1..=5 * place / 2).contains(&value.rem_euclid(4 * place)) {
        // The middle of the span is nearer, and that is an odd multiple at the next exponent.
        (value.div_euclid(4 * place), exponent + 1)
    } else {
        (nearest(place), exponent)
    };
    format.legacy_lane(One(if deferred { !stored } else { stored } as i32), One(exponent))
}

/// Rounds an exact result to an extended qfloat. The significand is truncated, and the hidden bit R records the increment
/// that rounding to nearest even calls for. `value` has `GUARD` bits below its last place.
fn round_extended(format: Format, Exact { value, mut exponent, deferred }: Exact) -> Lane {
    let (lowest, highest) = format.exponents(Flavour::Extended);
    let negative = value < 0;
    let value = negate_if(deferred, value);
    let mut place = 1i64 << GUARD;
    let within = |limit: i64| (-limit << format.fraction..limit << format.fraction).contains(&value);

    // A significand of 2 or more is halved. Beyond the range of exponents lie an infinity and an inexact zero.
    if !within(2 * place) && exponent < highest {
        place *= 2;
        exponent += 1;
    }
    if exponent > highest || exponent == highest && !within(place) {
        return special(format, OVERFLOW, negative);
    }
    if exponent < lowest {
        return format.extended_lane(One(if negative { !1 } else { 1 }), One(lowest));
    }

    // The digits are the truncated significand, then R, and then Q.
    let whole = value.div_euclid(place);
    let rest = value.rem_euclid(place);
    let r = 2 * rest > place || 2 * rest == place && whole & 1 != 0;
    let digits = (whole as i32) << 2 | i32::from(r) << 1 | i32::from(r != (rest != 0));
    format.extended_lane(One(if deferred { !digits } else { digits }), One(exponent))
}

fn special(format: Format, lrq: i32, negative: bool) -> Lane {
    format.special_lane(One(lrq), One(-i32::from(negative)))
}

/// The reference for one lane of a conversion from qfloat to IEEE. It rounds to nearest, and a tie goes to even unless the
/// operand's `residue` tells on which side its unrounded value lay.
pub(crate) fn to_ieee(flavour: Flavour, from: Format, to: Format, lane: Lane) -> One {
    let number = Number::read(flavour, from, lane);
    let all_ones = to.magnitude();
    let magnitude = match number.class {
        Class::Nan => all_ones,
        Class::Infinite => to.infinity(),
        Class::Finite if number.significand == 0 => 0,
        Class::Finite => {
            // Find how many bits lie below the last place of the result, which may be subnormal.
            let scale = number.exponent - from.fraction as i32;
            let size = number.significand.abs();
            let exponent = (scale + size.ilog2() as i32).max(1 - to.bias());
            let dropped = exponent - to.fraction as i32 - scale;
            let size = size << (-dropped).max(0);
            let place = 1 << dropped.clamp(0, 32);
            // What looks like a tie is none if the operand was itself rounded.
            let residue = if number.negative { number.residue.reverse() } else { number.residue };
            let tie = residue.then(if size / place % 2 == 1 { Ordering::Greater } else { Ordering::Less });
            let rounded = size / place + i64::from((2 * (size % place)).cmp(&place).then(tie).is_gt());
            // The leading 1, and a carry out of the fraction, add to the exponent field.
            let bits = (i64::from(exponent + to.bias() - 1) << to.fraction) + rounded;
            bits.min(i64::from(if flavour == Flavour::Legacy { all_ones } else { to.infinity() })) as i32
        }
    };
    One(if number.negative { magnitude | !all_ones } else { magnitude })
}
