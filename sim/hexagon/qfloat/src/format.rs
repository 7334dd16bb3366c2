//! The number formats, and the bits of one lane.

use crate::Flavour;
use crate::simd::Words;

/// The bits of one lane, or of a group. A 16-bit lane is sign-extended, and has two hidden bits, L and R.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Lane<W> {
    pub bits: W,
    pub hidden: W,
}

/// How a lane is read or written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Format {
    /// Bits in a lane.
    pub width: u32,
    /// Bits of the significand after the binary point.
    pub fraction: u32,
    /// Sign and magnitude with a hidden leading 1, as against qfloat.
    pub ieee: bool,
}

pub(crate) const SF: Format = Format { width: 32, fraction: 23, ieee: true };
pub(crate) const HF: Format = Format { width: 16, fraction: 10, ieee: true };
pub(crate) const BF: Format = Format { width: 16, fraction: 7, ieee: true };
pub(crate) const QF32: Format = Format { width: 32, fraction: 23, ieee: false };
pub(crate) const QF16: Format = Format { width: 16, fraction: 10, ieee: false };

/// The nine exponent bits of an extended `qf32` hold the exponent plus this, modulo 512.
const WIDE_BIAS: i32 = 383;
/// Its lowest exponent. There are 512 from this one on.
const WIDE_LOWEST: i32 = -255;
const WIDE_MASK: i32 = 511;

impl Format {
    #[inline(always)]
    pub const fn exponent_bits(self) -> u32 {
        self.width - 1 - self.fraction
    }

    /// The largest value of the exponent field, which is also its mask.
    #[inline(always)]
    pub const fn top_field(self) -> i32 {
        (1 << self.exponent_bits()) - 1
    }

    #[inline(always)]
    pub const fn bias(self) -> i32 {
        self.top_field() / 2
    }

    /// All the bits of a lane but its sign.
    #[inline(always)]
    pub const fn magnitude(self) -> i32 {
        i32::MAX >> (32 - self.width)
    }

    /// An IEEE lane's positive infinity.
    #[inline(always)]
    pub const fn infinity(self) -> i32 {
        self.top_field() << self.fraction
    }

    /// Whether a hidden bit lengthens this qfloat's exponent.
    #[inline(always)]
    pub const fn is_wide(self, flavour: Flavour) -> bool {
        self.width == 32 && matches!(flavour, Flavour::Extended)
    }

    /// A qfloat's smallest and largest exponent.
    #[inline(always)]
    pub const fn exponents(self, flavour: Flavour) -> (i32, i32) {
        if self.is_wide(flavour) { (WIDE_LOWEST, WIDE_LOWEST + WIDE_MASK) } else { (-self.bias(), self.bias() + 1) }
    }

    /// One lane's share of [`crate::HIDDEN_RESET`]: L, and for 32 bits also E.
    #[inline(always)]
    pub const fn hidden_reset(self) -> i32 {
        if self.width == 32 { 0b1010 } else { 0b10 }
    }

    /// A qfloat's exponent, without its bias. That of an extended `qf32` is wide: a hidden bit makes it nine bits, whose
    /// codes wrap.
    #[inline(always)]
    pub fn read_exponent<W: Words>(self, flavour: Flavour, lane: Lane<W>) -> W {
        let field = lane.bits & self.top_field();
        if self.is_wide(flavour) {
            // E, hidden bit 1, goes on top. Counted from the lowest exponent's code, the codes no longer wrap.
            let nine_bits = field | (lane.hidden & 2) << 7;
            ((nine_bits - (WIDE_BIAS + WIDE_LOWEST)) & WIDE_MASK) + WIDE_LOWEST
        } else {
            field - self.bias()
        }
    }

    /// Lays out a legacy qfloat.
    #[inline(always)]
    pub fn legacy_lane<W: Words>(self, significand: W, exponent: W) -> Lane<W> {
        Lane {
            bits: significand << self.exponent_bits() | (exponent + self.bias()),
            hidden: self.hidden_reset().into(),
        }
    }

    /// Lays out an extended qfloat. `digits` is the significand followed by the bits L, R and Q.
    #[inline(always)]
    pub fn extended_lane<W: Words>(self, digits: W, exponent: W) -> Lane<W> {
        let biased = exponent + if self.width == 32 { WIDE_BIAS } else { self.bias() };
        Lane {
            bits: digits >> 3 << self.exponent_bits() | biased & self.top_field(),
            // L and R, then the ninth bit of the exponent, and then Q. A `qf16` has only the first two.
            hidden: if self.width == 32 { (digits & 6) << 1 | biased >> 7 & 2 | digits & 1 } else { digits >> 1 & 3 },
        }
    }

    /// Lays out [`NAN`], [`INFINITY`] or [`OVERFLOW`], negative where that mask is set.
    #[inline(always)]
    pub fn special_lane<W: Words>(self, lrq: W, negative: W) -> Lane<W> {
        // Each has the largest significand and the highest exponent. Complementing all its digits negates it.
        let digits = lrq | ((1 << self.fraction) - 1) << 3;
        self.extended_lane(digits ^ negative, self.exponents(Flavour::Extended).1.into())
    }
}

// The bits L, R and Q of the positive special values. An overflow is an inexact infinity.
pub(crate) const NAN: i32 = 0b111;
pub(crate) const INFINITY: i32 = 0b100;
pub(crate) const OVERFLOW: i32 = 0b101;

/// An operation with a qfloat result.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Operator {
    Add,
    Subtract,
    Multiply,
    /// The first operand plus −0. The rest ignore their second operand too.
    Normalise,
    Negate,
    Absolute,
}

/// An instruction with a qfloat result.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Operation {
    pub operator: Operator,
    pub a: Format,
    pub b: Format,
    pub result: Format,
}
