//! Scalar integer multiplies.

use super::Context;
use super::modifier::{CONJUGATE, HIGH};
use super::scalar::*;

super::table! { scalar, c;
    "R=mpyi(R,R)" | "R=+mpyi(R,R)" => |a: S, b: S| (a * b) as u32;
    "R=-mpyi(R,R)" => |a: S, b: S| -a * b;
    "R+=mpyi(R,R)" | "R=add(R,mpyi(R,R))" => |x: S, a: S, b: S| (x + a * b) as u32;
    "RR=mpy(R,R)" => |a: S, b: S| a * b;
    "RR=mpyu(R,R)" => |a: U, b: U| a.wrapping_mul(b);
    "R=mpyu(R,R)" => |a: U, b: U| a.wrapping_mul(b) >> 32;
    "R=mpysu(R,R)" => |a: S, b: U| (a * b) >> 32;
    "R*=mpy(R,R)" => |x: S, a: S, b: S| c.fit(c.accumulate(x, (a * b + c.rounding(32)) >> (33 - c.scale(1))), 32);
    "R=mpy(R,H):*" => |a: S, b: S| c.sat((c.scale(a * b) + c.rounding(16)) >> 16, 32);
    "R*=mpy(H,H)" => |x: S, a: S, b: S| c.fit(c.accumulate(x, c.scale(a * b)) + c.rounding(16), 32);
    "RR*=mpy(H,H)" => |x: D, a: S, b: S| c.accumulate(x, c.scale(a * b) + c.rounding(16));
    "R*=mpyu(H,H)" | "RR*=mpyu(H,H)" => |x: D, a: Uh, b: Uh| c.accumulate(x, c.scale(a[0] * b[0]));
    "RR=pmpyw(R,R)" => |a: U, b: U| carryless(a, b);
    "RR=vpmpyh(R,R)" => |a: Uh, b: Uh| halves(|i| carryless(a[i % 2], b[i % 2]) >> (i / 2 * 16));

    "RR*=vmpybu(R,R)" => |x: Sh, a: Ub, b: Ub| halves(|i| x[i] + a[i] * b[i]);
    "RR*=vmpybsu(R,R)" => |x: Sh, a: Sb, b: Ub| halves(|i| x[i] + a[i] * b[i]);
    "RR*=vdmpybsu(RR,RR)" => |x: Sh, a: Sb, b: Ub| halves(|i| c.sat(x[i] + dot(2, &a, &b, i), 16));
    "RR*=vrmpybu(RR,RR)" => |x: Sw, a: Ub, b: Ub| words(|i| x[i] + dot(4, &a, &b, i));
    "RR*=vrmpybsu(RR,RR)" => |x: Sw, a: Sb, b: Ub| words(|i| x[i] + dot(4, &a, &b, i));
    "RR*=vmpyh(R,R)" => |x: Sw, a: Sh, b: Sh| words(|i| c.total(x[i], a[i] * b[i]));
    "RR*=vmpyhsu(R,R)" => |x: Sw, a: Sh, b: Uh| words(|i| c.total(x[i], a[i] * b[i]));
    "RR*=vmpyeh(RR,RR)" => |x: Sw, a: Sh, b: Sh| words(|i| c.total(x[i], a[2 * i] * b[2 * i]));
    "RR*=vdmpy(RR,RR)" => |x: Sw, a: Sh, b: Sh| words(|i| c.total(x[i], dot(2, &a, &b, i)));
    // The forms with packed results always round: they start from 0x8000, half of the 16 bits that they drop.
    "R=vmpyh(R,R):*" => |a: Sh, b: Sh| word_of(2, |i| c.total(0x8000, a[i] * b[i]) >> 16);
    "R=vdmpy(RR,RR):*" => |a: Sh, b: Sh| word_of(2, |i| c.total(0x8000, dot(2, &a, &b, i)) >> 16);
    "RR=vrmpyh(RR,RR)" => |a: Sh, b: Sh| dot(4, &a, &b, 0);
    "RR*=vmpyweh(RR,RR)" => |x: Sw, a: Sw, b: Sh| words(|i| c.high_total(x[i], a[i] * b[2 * i]));
    "RR*=vmpywoh(RR,RR)" => |x: Sw, a: Sw, b: Sh| words(|i| c.high_total(x[i], a[i] * b[2 * i + 1]));
    "RR*=vmpyweuh(RR,RR)" => |x: Sw, a: Sw, b: Uh| words(|i| c.high_total(x[i], a[i] * b[2 * i]));
    "RR*=vmpywouh(RR,RR)" => |x: Sw, a: Sw, b: Uh| words(|i| c.high_total(x[i], a[i] * b[2 * i + 1]));
    "RR=vrmpyweh(RR,RR):*" => |a: Sw, b: Sh| c.scale(a[0] * b[0] + a[1] * b[2]);
    "RR=vrmpywoh(RR,RR):*" => |a: Sw, b: Sh| c.scale(a[0] * b[1] + a[1] * b[3]);

    "RR*=cmpy(R,R)" => |x: Sw, a: Sh, b: Sh| words(|i| c.total(x[i], c.complex(&a, &b)[i]));
    "R=cmpy(R,R):*" => |a: Sh, b: Sh| word_of(2, |i| c.total(0x8000, c.complex(&a, &b)[i]) >> 16);
    "RR=cmpyr(R,R)" => |a: Sh, b: Sh| c.complex(&a, &b)[0];
    "RR=cmpyi(R,R)" => |a: Sh, b: Sh| c.complex(&a, &b)[1];
    "R=cmpyrwh(RR,R):*" => |a: Sw, b: Sh| c.sat((c.complex(&a, &b)[0] + 0x4000) >> 15, 32);
    "R=cmpyiwh(RR,R):*" => |a: Sw, b: Sh| c.sat((c.complex(&a, &b)[1] + 0x4000) >> 15, 32);
    "RR*=vcmpyr(RR,RR)" => |x: Sw, a: Sh, b: Sh| words(|i| c.total(x[i], c.complex(&a[2 * i..], &b[2 * i..])[0]));
    "RR*=vcmpyi(RR,RR)" => |x: Sw, a: Sh, b: Sh| words(|i| c.total(x[i], c.complex(&a[2 * i..], &b[2 * i..])[1]));
    "RR=vrcmpyr(RR,RR):*" => |a: Sh, b: Sh| c.complex(&a, &b)[0] + c.complex(&a[2..], &b[2..])[0];
    "RR=vrcmpyi(RR,RR):*" => |a: Sh, b: Sh| c.complex(&a, &b)[1] + c.complex(&a[2..], &b[2..])[1];
    "RR*=vrcmpys(RR,RR)" => |x: Sw, a: Sh, b: Sh| words(|i| c.total(x[i], c.weighted(a, b, i)));
    "R=vrcmpys(RR,RR):*" => |a: Sh, b: Sh| word_of(2, |i| c.total(0x8000, c.weighted(a, b, i)) >> 16);
}

/// The dot product of the `group`th run of `n` lanes.
fn dot(n: usize, a: &[i64], b: &[i64], group: usize) -> i64 {
    sum(n, |k| a[n * group + k] * b[n * group + k])
}

/// The product of two polynomials over GF(2).
fn carryless(a: i64, b: i64) -> i64 {
    (0..32).fold(0, |product, bit| product ^ ((b >> bit & 1) * (a << bit)))
}

impl Context {
    /// A 32-bit lane of a multiply-accumulate, with all its modifiers.
    fn total(&mut self, accumulator: i64, product: i64) -> i64 {
        self.fit(self.accumulate(accumulator, self.scale(product)), 32)
    }

    /// The same for a 48-bit product, of which the top 32 bits count.
    fn high_total(&mut self, accumulator: i64, product: i64) -> i64 {
        self.sat(accumulator + ((self.scale(product) + self.rounding(16)) >> 16), 32)
    }

    /// The real and imaginary parts of the product of the complex numbers that start `a` and `b`.
    fn complex(&self, a: &[i64], b: &[i64]) -> [i64; 2] {
        let imaginary = if self.has(CONJUGATE) { -b[1] } else { b[1] };
        [a[0] * b[0] - a[1] * imaginary, a[1] * b[0] + a[0] * imaginary]
    }

    /// One part of the sum of two complex numbers, weighted by the halves of one word of `b`.
    fn weighted(&self, a: [i64; 4], b: [i64; 4], part: usize) -> i64 {
        let weights = if self.has(HIGH) { &b[2..] } else { &b[..2] };
        a[part] * weights[0] + a[2 + part] * weights[1]
    }
}
