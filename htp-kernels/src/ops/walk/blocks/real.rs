//! fp32 whose operators round and compare as the CPU's do, so that a rule can be written as its formula.

use crate::CHIP;
use crate::hvx::{V, Vector};
use crate::ieee;
use crate::math::{self, float, int};
use core::ops::{Add, BitAnd, Div, Mul, Neg, Sub};

type F = V<f32>;
type I = V<i32>;

/// 32 lanes of fp32.
#[derive(Clone, Copy)]
pub struct Real(pub Vector);

/// All ones in each lane where something holds. Unlike a predicate, it is cheap to keep across a call.
#[derive(Clone, Copy)]
pub struct Mask(I);

impl Mask {
    /// Flags the lanes in which two words differ.
    #[inline(always)]
    pub fn differing(a: I, b: I) -> Self {
        Self(a.equals(b).choose(V::zero(), int(-1)))
    }

    /// Takes each lane from `then` where it holds, and from `otherwise` elsewhere.
    #[inline(always)]
    pub fn choose(self, then: Real, otherwise: Real) -> Real {
        Real(self.choose_bits(then.0, otherwise.0))
    }

    /// As `choose`, for words of any type.
    #[inline(always)]
    pub fn choose_bits<T>(self, then: V<T>, otherwise: V<T>) -> V<T> {
        then.blend(otherwise, self.0)
    }
}

impl BitAnd for Mask {
    type Output = Self;

    #[inline(always)]
    fn bitand(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }
}

#[inline(always)]
pub fn real(value: f32) -> Real {
    Real(float(value).cast())
}

/// A whole number in every lane.
#[inline(always)]
pub fn whole(value: i32) -> Real {
    real(value as f32)
}

impl Real {
    #[inline(always)]
    pub fn of_words(words: I) -> Self {
        Self(words.to_f32().cast())
    }

    #[inline(always)]
    pub fn bits(self) -> I {
        self.0.cast()
    }

    #[inline(always)]
    pub fn abs(self) -> Self {
        Self(math::abs(self.0.cast()).cast())
    }

    #[inline(never)]
    pub fn sqrt(self) -> Self {
        Self(ieee::sqrt(self.0.cast()).cast())
    }

    /// The nearest whole number, with ties to even, held between two. Beyond 2^22 it is any between them.
    #[inline(always)]
    pub fn nearest(self, least: i32, most: i32) -> I {
        /// In a sum with 1.5 × 2^23, the last bit counts ones.
        const ROUNDER: f32 = (3 << 22) as f32;
        let fraction = (self + real(ROUNDER)).bits() & int((1 << 23) - 1);
        (fraction - int(1 << 22)).max(int(least)).min(int(most))
    }

    /// Flags the lanes in which `self` is greater than `other`. The two zeros are equal, and nothing is greater or less
    /// than NaN.
    #[inline(never)]
    pub fn exceeds(self, other: Self) -> Mask {
        // Integers in the order of the values. A NaN ranks highest as `other` and lowest as `self`, so it never
        // compares.
        let rank = |x: F, of_nan: i32| {
            x.is_nan().choose(int(of_nan), x.is_negative().choose(V::zero() - x.magnitude(), x.magnitude()))
        };
        Mask(rank(other.0.cast(), i32::MAX).below(rank(self.0.cast(), i32::MIN)).choose(int(-1), V::zero()))
    }

    #[inline(always)]
    pub fn is_positive(self) -> Mask {
        self.exceeds(real(0.0))
    }

    #[inline(always)]
    pub fn is_not_zero(self) -> Mask {
        Mask::differing(self.abs().bits(), V::zero())
    }

    /// `dividend / self`, but zero where this is zero.
    #[inline(always)]
    pub fn dividing(self, dividend: Self) -> Self {
        self.is_not_zero().choose(dividend / self, real(0.0))
    }
}

/// Adds some terms in their order.
#[inline(always)]
pub fn total(terms: impl Iterator<Item = Real>) -> Real {
    terms.fold(real(0.0), Add::add)
}

/// The first that has the greatest magnitude, or zero.
#[inline(never)]
pub fn extreme(values: &[Vector]) -> Real {
    values.iter().fold(real(0.0), |most, &value| Real(value).abs().exceeds(most.abs()).choose(Real(value), most))
}

/// The greatest of `start` and some values.
#[inline(always)]
pub fn greatest(start: Real, values: impl Iterator<Item = Real>) -> Real {
    values.fold(start, |most, value| value.exceeds(most).choose(value, most))
}

// Before v79 an exact sum or product is dozens of instructions, so there it is a call. A quotient is one everywhere.

#[inline(never)]
fn sum(a: Real, b: Real) -> Real {
    Real(ieee::add(a.0.cast(), b.0.cast()).cast())
}

#[inline(never)]
fn product(a: Real, b: Real) -> Real {
    Real(ieee::multiply_with_subnormals(a.0.cast(), b.0.cast()).cast())
}

impl Add for Real {
    type Output = Self;

    #[inline(always)]
    fn add(self, other: Self) -> Self {
        if CHIP.extended_qfloat { Self(ieee::add(self.0.cast(), other.0.cast()).cast()) } else { sum(self, other) }
    }
}

impl Mul for Real {
    type Output = Self;

    #[inline(always)]
    fn mul(self, other: Self) -> Self {
        match CHIP.extended_qfloat {
            true => Self(ieee::multiply(self.0.cast(), other.0.cast()).cast()),
            false => product(self, other),
        }
    }
}

impl Div for Real {
    type Output = Self;

    #[inline(never)]
    fn div(self, other: Self) -> Self {
        Self(ieee::divide(self.0.cast(), other.0.cast()).cast())
    }
}

impl Neg for Real {
    type Output = Self;

    #[inline(always)]
    fn neg(self) -> Self {
        Self(math::negate(self.0.cast()).cast())
    }
}

impl Sub for Real {
    type Output = Self;

    #[inline(always)]
    fn sub(self, other: Self) -> Self {
        self.add(-other)
    }
}
