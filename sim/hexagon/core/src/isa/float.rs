//! Scalar floating point, with the steps from which software builds division, square root and `df` multiplication.

use super::Context;
use super::scalar::*;
use super::softfloat::{Class, DF, Format, NAN, Number, SF};
use crate::op::usr::{DIVIDE_BY_ZERO, INVALID, ROUNDING};
use std::cmp::Ordering::{self, Equal, Greater, Less};

const SF_BIAS: i64 = 127;
const SF_FRACTION: i64 = 23;
const ONE: i64 = SF_BIAS << SF_FRACTION;
/// An estimate has eight fraction bits, from this one on.
const ESTIMATE_SHIFT: i64 = SF_FRACTION - 8;

super::table! { scalar, c;
    "R=sfadd(R,R)" => |a: U, b: U| c.add(SF, a, b);
    "R=sfsub(R,R)" => |a: U, b: U| c.add(SF, a, b ^ SF.sign(true));
    "RR=dfadd(RR,RR)" => |a: D, b: D| c.add(DF, a, b);
    "RR=dfsub(RR,RR)" => |a: D, b: D| c.add(DF, a, b ^ DF.sign(true));
    "R=sfmpy(R,R)" => |a: U, b: U| c.multiply(SF, a, b);
    "R+=sfmpy(R,R)" => |x: U, a: U, b: U| c.fused(x, a, b, 0);
    "R-=sfmpy(R,R)" => |x: U, a: U, b: U| c.fused(x, a ^ SF.sign(true), b, 0);
    "R+=sfmpy(R,R):lib" => |x: U, a: U, b: U| c.fused_for_library(x, a, b);
    "R-=sfmpy(R,R):lib" => |x: U, a: U, b: U| c.fused_for_library(x, a ^ SF.sign(true), b);
    "R+=sfmpy(R,R,P):scale" =>
        |x: U, a: U, b: U, p: Sb| if adds_zero_to_zero(x, a, b) { x } else { c.fused(x, a, b, p[0]) };
    "R=sfmax(R,R)" => |a: U, b: U| c.extreme(SF, a, b, Greater);
    "R=sfmin(R,R)" => |a: U, b: U| c.extreme(SF, a, b, Less);
    "RR=dfmax(RR,RR)" => |a: D, b: D| c.extreme(DF, a, b, Greater);
    "RR=dfmin(RR,RR)" => |a: D, b: D| c.extreme(DF, a, b, Less);
    // The immediate is four bits of exponent, from the bias less 6 on, above six bits of fraction.
    "R=sfmake(R):pos" => |a: U| (121 << 23) + (a << 17);
    "R=sfmake(R):neg" => |a: U| ((121 << 23) + (a << 17)) | SF.sign(true);
    "RR=dfmake(R):pos" => |a: U| (1017 << 52) + (a << 46);
    "RR=dfmake(R):neg" => |a: U| ((1017 << 52) + (a << 46)) | DF.sign(true);

    "P=sfcmp.eq(R,R)" => |a: U, b: U| c.compare(SF, a, b) == Some(Equal);
    "P=sfcmp.gt(R,R)" => |a: U, b: U| c.compare(SF, a, b) == Some(Greater);
    "P=sfcmp.ge(R,R)" => |a: U, b: U| c.compare(SF, a, b).is_some_and(Ordering::is_ge);
    "P=sfcmp.uo(R,R)" => |a: U, b: U| c.compare(SF, a, b).is_none();
    "P=dfcmp.eq(RR,RR)" => |a: D, b: D| c.compare(DF, a, b) == Some(Equal);
    "P=dfcmp.gt(RR,RR)" => |a: D, b: D| c.compare(DF, a, b) == Some(Greater);
    "P=dfcmp.ge(RR,RR)" => |a: D, b: D| c.compare(DF, a, b).is_some_and(Ordering::is_ge);
    "P=dfcmp.uo(RR,RR)" => |a: D, b: D| c.compare(DF, a, b).is_none();
    "P=sfclass(R,R)" => |a: U, classes: U| classes >> SF.unpack(a).class as u8 & 1 != 0;
    "P=dfclass(RR,R)" => |a: D, classes: U| classes >> DF.unpack(a).class as u8 & 1 != 0;

    "RR=convert_sf2df(R)" => |a: U| c.convert(SF, a, DF, 0);
    "R=convert_df2sf(RR)" => |a: D| c.convert(DF, a, SF, 0);
    "R=convert_w2sf(R)" => |a: S| c.pack(SF, Number::integer(a.into()));
    "R=convert_d2sf(RR)" => |a: D| c.pack(SF, Number::integer(a.into()));
    "R=convert_uw2sf(R)" | "R=convert_ud2sf(RR)" => |a: Ud| c.pack(SF, Number::integer(a.into()));
    "RR=convert_w2df(R)" => |a: S| c.pack(DF, Number::integer(a.into()));
    "RR=convert_d2df(RR)" => |a: D| c.pack(DF, Number::integer(a.into()));
    "RR=convert_uw2df(R)" | "RR=convert_ud2df(RR)" => |a: Ud| c.pack(DF, Number::integer(a.into()));
    "R=convert_sf2w(R):*" => |a: U| c.integer(SF, a, i32::MIN.into(), i32::MAX.into());
    "R=convert_sf2uw(R):*" => |a: U| c.integer(SF, a, 0, u32::MAX.into());
    "RR=convert_sf2d(R):*" => |a: U| c.integer(SF, a, i64::MIN.into(), i64::MAX.into());
    "RR=convert_sf2ud(R):*" => |a: U| c.integer(SF, a, 0, u64::MAX.into());
    "R=convert_df2w(RR):*" => |a: D| c.integer(DF, a, i32::MIN.into(), i32::MAX.into());
    "R=convert_df2uw(RR):*" => |a: D| c.integer(DF, a, 0, u32::MAX.into());
    "RR=convert_df2d(RR):*" => |a: D| c.integer(DF, a, i64::MIN.into(), i64::MAX.into());
    "RR=convert_df2ud(RR):*" => |a: D| c.integer(DF, a, 0, u64::MAX.into());

    "R=sffixupn(R,R)" => |n: U, d: U| c.prepare_division(n, d).numerator;
    "R=sffixupd(R,R)" => |n: U, d: U| c.prepare_division(n, d).denominator;
    "R,P=sfrecipa(R,R)" => |n: U, d: U| c.prepare_division(n, d).estimate;
    "R=sffixupr(R)" => |a: U| c.prepare_root(a).radicand;
    "R,P=sfinvsqrta(R)" => |a: U| c.prepare_root(a).estimate;
    "RR=dfmpyfix(RR,RR)" => |a: D, b: D| c.balance_factor(a, b);
    // The parts of a product of 53-bit significands, in units of 2^31: low words with a sticky bit, and low by high.
    "RR=dfmpyll(RR,RR)" =>
        |a: Uw, b: Uw| (a[0].wrapping_mul(b[0]) as u64 >> 32 << 1) | u64::from(a[0].wrapping_mul(b[0]) as u32 != 0);
    "RR=dfmpylh(RR,RR)" => |a: Uw, b: Uw| (a[0] * (b[1] & 0xF_FFFF | 0x10_0000)) << 1;
    "RR+=dfmpyhh(RR,RR)" => |x: Ud, a: D, b: D| c.finish_product(x, a, b);
}

/// Operands scaled so that Newton's iteration stays in range.
struct Division {
    numerator: i64,
    denominator: i64,
    /// About 1 / denominator, and the power of two that undoes the scaling of the quotient.
    estimate: (i64, i64),
}

/// The same for a square root.
struct Root {
    radicand: i64,
    /// About 1 / its root, and the power of two that undoes the scaling.
    estimate: (i64, i64),
}

/// Whether `x + a * b` has a zero `x` and a zero factor, and is no invalid operation.
fn adds_zero_to_zero(x: i64, a: i64, b: i64) -> bool {
    let [x, a, b] = [x, a, b].map(|bits| SF.unpack(bits).class);
    x == Class::Zero
        && [a, b].contains(&Class::Zero)
        && ![a, b].iter().any(|c| matches!(c, Class::Infinite | Class::Nan))
}

/// An estimate in (0.5, 1] as the eight fraction bits that the hardware looks up.
fn eight_bits(estimate: f64) -> i64 {
    (512.0 * estimate).round() as i64 - 256
}

impl Context {
    fn add(&mut self, format: Format, a: i64, b: i64) -> i64 {
        let [a, b] = [a, b].map(|bits| self.read(format, bits));
        let sum = self.sum(a, b);
        self.pack(format, sum)
    }

    fn multiply(&mut self, format: Format, a: i64, b: i64) -> i64 {
        let [a, b] = [a, b].map(|bits| self.read(format, bits));
        let product = self.product(a, b);
        self.pack(format, product)
    }

    /// `bits` · 2^`power` in another format, or the same.
    fn convert(&mut self, from: Format, bits: i64, to: Format, power: i64) -> i64 {
        let number = self.read(from, bits);
        self.pack(to, number.scaled(power))
    }

    /// (`x` + `a` · `b`) · 2^`power`, rounded once.
    fn fused(&mut self, x: i64, a: i64, b: i64, power: i64) -> i64 {
        let [x, a, b] = [x, a, b].map(|bits| self.read(SF, bits));
        let product = self.product(a, b);
        let sum = self.sum(x, product);
        self.pack(SF, sum.scaled(power))
    }

    /// `x + a · b` on the bits of singles, as the `:lib` form of `sfmpy` computes it. It rounds to nearest and raises no
    /// flag. An overflow gives the largest finite number, whose bits are one less than infinity's, and ∞ − ∞ gives 0.
    fn fused_for_library(&mut self, x: i64, a: i64, b: i64) -> i64 {
        let usr = self.usr;
        self.usr &= !ROUNDING;
        let result = if adds_zero_to_zero(x, a, b) { x } else { self.fused(x, a, b, 0) };
        let [x, a, b] = [x, a, b].map(|bits| SF.unpack(bits));
        let product = self.product(a, b);
        self.usr = usr;
        match (x.class, product.class) {
            (Class::Infinite, Class::Infinite) if x.negative != product.negative => 0,
            (Class::Infinite, _) | (_, Class::Infinite) => result,
            _ => result - i64::from(SF.unpack(result).class == Class::Infinite),
        }
    }

    /// What `sffixupn`, `sffixupd` and `sfrecipa` give for the singles `n / d`, from which software divides by Newton's
    /// iteration: both operands, scaled to keep that in range, and an estimate of the reciprocal with the power of two that
    /// undoes the scaling. The limits on the exponents, the powers and the estimate's set low bit are the instructions'
    /// own, as QEMU's `target/hexagon` has them.
    fn prepare_division(&mut self, n: i64, d: i64) -> Division {
        let top = self.read(SF, n);
        let bottom = self.read(SF, d);
        let negative = top.negative != bottom.negative;

        // With a zero, an infinity or a NaN, the numerator becomes the quotient, and the iteration leaves it so.
        let settled = |numerator, rest| Division { numerator, denominator: rest, estimate: (rest, 0) };
        match (top.class, bottom.class) {
            (Class::Nan, _) | (_, Class::Nan) => return settled(NAN, NAN),
            (Class::Infinite, Class::Infinite) | (Class::Zero, Class::Zero) => {
                self.usr |= INVALID;
                return settled(NAN, NAN);
            }
            (Class::Infinite, _) => return settled(SF.infinity(negative), ONE),
            (_, Class::Zero) => {
                self.usr |= DIVIDE_BY_ZERO;
                return settled(SF.infinity(negative), ONE);
            }
            (Class::Zero, _) | (_, Class::Infinite) => return settled(SF.sign(negative), ONE),
            _ => {}
        }

        // Scale the operands apart if the quotient is near an end of the range, or together if one of them is. The limits
        // are on biased exponents, and the first two are on the quotient's.
        let n_field = SF.exponent_field(n);
        let d_field = SF.exponent_field(d);
        let (n_power, d_power) = match n_field - d_field + SF_BIAS {
            ..=23 => (64, -64),
            231.. => (-32, 32),
            _ if n_field <= 25 => (64, 64),
            _ if d_field <= 1 => (32, 32),
            _ if d_field > 252 => (-32, -32),
            _ => (0, 0),
        };
        let numerator = self.convert(SF, n, SF, n_power);
        let denominator = self.convert(SF, d, SF, d_power);

        // The hardware's table has the reciprocal of the middle of each interval that seven fraction bits name. Two entries
        // are near ties, and round the other way.
        let fraction = match denominator >> 16 & 0x7F {
            112 => 17,
            127 => 0,
            index => eight_bits(1.0 / (1.0 + (index as f64 + 0.5) / 128.0)),
        };
        // The exponent is negated, and one less because the estimate of the fraction is below 1.
        let exponent = (2 * SF_BIAS - 1 - SF.exponent_field(denominator)) & 0xFF;
        let estimate = SF.sign(bottom.negative) | exponent << SF_FRACTION | fraction << ESTIMATE_SHIFT | 1;
        Division { numerator, denominator, estimate: (estimate, d_power - n_power) }
    }

    /// What `sffixupr` and `sfinvsqrta` give for the single `a`, from which software iterates to a square root: the
    /// radicand, perhaps scaled, and an estimate of its inverse root with the power of two that undoes the scaling. The
    /// limit on the exponent, and the −∞ for +∞, are the instructions' own.
    fn prepare_root(&mut self, a: i64) -> Root {
        let number = self.read(SF, a);
        let settled = |radicand, estimate| Root { radicand, estimate: (estimate, 0) };
        match number.class {
            Class::Nan => return settled(NAN, NAN),
            Class::Zero => return settled(a, ONE),
            _ if number.negative => {
                self.usr |= INVALID;
                return settled(NAN, NAN);
            }
            Class::Infinite => return settled(SF.infinity(true), SF.infinity(true)),
            _ => {}
        }

        // A tiny radicand is scaled up, so that the iteration's remainders stay normal.
        let power = if SF.exponent_field(a) <= 24 { 64 } else { 0 };
        let radicand = self.convert(SF, a, SF, power);

        // Six fraction bits and the exponent's parity name an interval within [1, 4). The table has its middle's value.
        let exponent = SF.exponent_field(radicand) - SF_BIAS;
        let middle = (1.0 + ((radicand >> 17 & 0x3F) as f64 + 0.5) / 64.0) * (1 + (exponent & 1)) as f64;
        let fraction = eight_bits(1.0 / middle.sqrt());
        let field = SF_BIAS - 1 - (exponent >> 1);
        Root { radicand, estimate: (field << SF_FRACTION | fraction << ESTIMATE_SHIFT, -power / 2) }
    }

    /// `dfmpyfix`, which prepares the double `a` for a product with `b`. If one factor is subnormal and the other has an
    /// exponent field of 512 or more, the first is scaled by 2^52 and the second by 2^−52, so both are normal and the
    /// product is the same. It gives only the new `a`, so software runs it once for each factor.
    fn balance_factor(&mut self, a: i64, b: i64) -> i64 {
        let can_shrink = |bits| DF.unpack(bits).class == Class::Normal && DF.exponent_field(bits) >= 512;
        let subnormal = |bits| DF.unpack(bits).class == Class::Subnormal;
        if subnormal(a) && can_shrink(b) {
            self.convert(DF, a, DF, 52)
        } else if can_shrink(a) && subnormal(b) {
            self.convert(DF, a, DF, -52)
        } else {
            a
        }
    }

    /// `dfmpyhh`, the last step of a product of doubles that software builds from the 32-bit words of their significands.
    /// It adds the product of the high words to `partial`, which is the other three products in units of 2^31, and rounds.
    fn finish_product(&mut self, partial: u64, a: i64, b: i64) -> i64 {
        let [a, b] = [a, b].map(|bits| self.read(DF, bits));
        let mut product = self.product(a, b);
        if product.class == Class::Normal {
            product.significand = (((a.significand >> 32) * (b.significand >> 32)) << 33) + u128::from(partial);
            product.exponent += 31;
            if a.class == Class::Subnormal || b.class == Class::Subnormal {
                // After `dfmpyfix`, a subnormal factor means that the product vanishes. Any value far below the range will do.
                product.significand = 1;
                product.exponent = -4096;
            }
        }
        self.pack(DF, product)
    }
}
