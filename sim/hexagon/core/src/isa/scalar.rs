//! Argument and result types of the scalar tables. Every lane is widened to `i64`, so arithmetic on it is exact.

use super::{Argument, Context, Outcome, modifier};
use crate::Thread;
use crate::op::{MicroOp, TRUE, usr};
use crate::thread::Origin;

macro_rules! arguments {
    ($($(#[$doc:meta])* $name:ident: $value:ty = |$bits:ident: $read:ident| $convert:expr;)*) => {$(
        $(#[$doc])*
        pub struct $name;

        impl Argument for $name {
            type Value<'a> = $value;

            #[inline(always)]
            fn get(thread: &Thread, op: &MicroOp, n: usize) -> $value {
                let $bits = thread.$read(op, n);
                $convert
            }
        }
    )*};
}

arguments! {
    /// A signed word.
    S: i64 = |x: word| (x as i32).into();
    /// An unsigned word.
    U: i64 = |x: word| x.into();
    /// A signed doubleword.
    D: i64 = |x: double| x as i64;
    /// An unsigned doubleword.
    Ud: u64 = |x: double| x;
    /// Bit 0 of a predicate.
    Flag: bool = |x: word| x & 1 != 0;
    /// A shift count: seven bits, signed.
    Count: i64 = |x: word| signed(x.into(), 7);
    /// Signed bytes.
    Sb: [i64; 8] = |x: double| unpack(x, true);
    /// Unsigned bytes.
    Ub: [i64; 8] = |x: double| unpack(x, false);
    /// Signed halfwords.
    Sh: [i64; 4] = |x: double| unpack(x, true);
    /// Unsigned halfwords.
    Uh: [i64; 4] = |x: double| unpack(x, false);
    /// Signed words.
    Sw: [i64; 2] = |x: double| unpack(x, true);
    /// Unsigned words.
    Uw: [i64; 2] = |x: double| unpack(x, false);
}

impl Outcome for i64 {
    #[inline(always)]
    fn put(self, thread: &mut Thread, op: &MicroOp, _: Origin) {
        thread.put_double(op, self as u64);
    }
}

impl Outcome for u64 {
    #[inline(always)]
    fn put(self, thread: &mut Thread, op: &MicroOp, _: Origin) {
        thread.put_double(op, self);
    }
}

impl Outcome for u32 {
    #[inline(always)]
    fn put(self, thread: &mut Thread, op: &MicroOp, _: Origin) {
        thread.put_word(op, self);
    }
}

impl Outcome for bool {
    #[inline(always)]
    fn put(self, thread: &mut Thread, op: &MicroOp, _: Origin) {
        thread.put_word(op, if self { TRUE } else { 0 });
    }
}

/// A value and a predicate.
impl Outcome for (i64, i64) {
    #[inline(always)]
    fn put(self, thread: &mut Thread, op: &MicroOp, _: Origin) {
        thread.put_double(op, self.0 as u64);
        thread.r[usize::from(op.dst[2])] = self.1 as u32 & TRUE;
    }
}

#[inline(always)]
fn unpack<const N: usize>(bits: u64, is_signed: bool) -> [i64; N] {
    let width = 64 / N as i64;
    std::array::from_fn(|i| {
        let lane = (bits >> (i as i64 * width)) as i64;
        if is_signed { signed(lane, width) } else { lane & ones(width) }
    })
}

/// A doubleword of `lanes` lanes.
#[inline(always)]
fn pack(lanes: usize, mut lane: impl FnMut(usize) -> i64) -> i64 {
    let width = 64 / lanes;
    (0..lanes).fold(0, |all, i| all | (lane(i) & ones(width as i64)) << (i * width))
}

/// A doubleword of eight bytes.
#[inline(always)]
pub fn bytes(lane: impl FnMut(usize) -> i64) -> i64 {
    pack(8, lane)
}

/// A doubleword of four halfwords.
#[inline(always)]
pub fn halves(lane: impl FnMut(usize) -> i64) -> i64 {
    pack(4, lane)
}

/// A doubleword of two words.
#[inline(always)]
pub fn words(lane: impl FnMut(usize) -> i64) -> i64 {
    pack(2, lane)
}

/// A word of `count` lanes.
#[inline(always)]
pub fn word_of(count: usize, mut lane: impl FnMut(usize) -> i64) -> i64 {
    pack(2 * count, |i| if i < count { lane(i) } else { 0 })
}

/// A predicate with `8 / lanes` bits for each lane.
#[inline(always)]
pub fn flags(lanes: usize, test: impl Fn(usize) -> bool) -> i64 {
    (0..8).fold(0, |all, bit| all | i64::from(test(bit * lanes / 8)) << bit)
}

#[inline(always)]
pub fn sum(terms: usize, term: impl Fn(usize) -> i64) -> i64 {
    (0..terms).map(term).sum()
}

/// `width` one bits, for a width from 0 to 64.
#[inline(always)]
pub fn ones(width: i64) -> i64 {
    ((1i128 << width) - 1) as i64
}

/// The low `width` bits, sign-extended; 0 if there are none.
#[inline(always)]
pub fn signed(x: i64, width: i64) -> i64 {
    if width == 0 { 0 } else { x << (64 - width) >> (64 - width) }
}

/// Shifts left by a count from −64 to 64; a negative count shifts right.
#[inline(always)]
pub fn shift(x: impl Into<i128>, count: i64) -> i64 {
    let x = x.into();
    (if count >= 0 { x << count } else { x >> -count }) as i64
}

impl Context {
    #[inline(always)]
    pub fn has(&self, modifier: u32) -> bool {
        self.modifiers & modifier != 0
    }

    /// Clamps, and notes an overflow in `USR`.
    #[inline(always)]
    pub fn clamp(&mut self, x: i128, low: i64, high: i64) -> i64 {
        let clamped = x.clamp(low.into(), high.into());
        self.usr |= usr::SATURATED * u32::from(clamped != x);
        clamped as i64
    }

    /// Saturates to a signed number of `width` bits.
    #[inline(always)]
    pub fn sat(&mut self, x: impl Into<i128>, width: i64) -> i64 {
        self.clamp(x.into(), !ones(width - 1), ones(width - 1))
    }

    /// Saturates to an unsigned number of `width` bits.
    #[inline(always)]
    pub fn usat(&mut self, x: i64, width: i64) -> i64 {
        self.clamp(x.into(), 0, ones(width))
    }

    /// [`Self::sat`] if the instruction says `:sat`.
    #[inline(always)]
    pub fn fit(&mut self, x: i64, width: i64) -> i64 {
        if self.has(modifier::SATURATE) { self.sat(x, width) } else { x }
    }

    /// [`Self::usat`] if the instruction says `:sat`.
    #[inline(always)]
    pub fn ufit(&mut self, x: i64, width: i64) -> i64 {
        if self.has(modifier::SATURATE) { self.usat(x, width) } else { x }
    }

    /// Half of `1 << bits` if the instruction says `:rnd`.
    #[inline(always)]
    pub fn rounding(&self, bits: i64) -> i64 {
        i64::from(self.has(modifier::ROUND)) << (bits - 1)
    }

    /// Applies `:<<1`.
    #[inline(always)]
    pub fn scale(&self, x: i64) -> i64 {
        x << u32::from(self.has(modifier::DOUBLE))
    }

    /// Applies `+=` or `-=`.
    #[inline(always)]
    pub fn accumulate(&self, total: i64, term: i64) -> i64 {
        if self.has(modifier::SUBTRACT) { total.wrapping_sub(term) } else { total.wrapping_add(term) }
    }

    /// Halves, with the rounding of `:rnd` or `:crnd`.
    #[inline(always)]
    pub fn halve(&self, x: i64) -> i64 {
        // A tie, which is an odd `x`, goes up under `:crnd` only if its half would be odd too.
        (x + self.rounding(1) + i64::from(self.has(modifier::CONVERGENT) && x & 3 == 3)) >> 1
    }
}
