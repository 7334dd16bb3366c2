//! The fields of 32 blocks, one to a lane, and the numbers that they stand for.

use super::real::{Real, real};
use crate::hvx::{V, Vector};
use crate::math::int;
use crate::ops::convert::{self, quantise};
use core::ops::Range;
use fastrpc_idl::DataType::{self, *};
use fastrpc_idl::blocks::{Layout, Parts};
use htp_formats::{FP4_VALUES, Table};

type I = V<i32>;

const WORD_BITS: usize = 32;
const HALF_BITS: usize = 16;
/// A float's exponent starts at this bit.
pub const EXPONENT_SHIFT: u32 = 23;
/// An E4M3 is the top of an fp32 from this bit on, but for the bias of its exponent.
pub const E4M3_SHIFT: u32 = 20;
/// What that bias takes from those bits.
pub const E4M3_BIAS: i32 = (127 - 7) << 3;
/// E4M3's least number is the inverse of this, and those below `E4M3_LEAST_NORMAL` count it.
pub const E4M3_UNITS: f32 = 512.0;
pub const E4M3_LEAST_NORMAL: i32 = 8;
/// It is also the mask of a magnitude.
pub const E4M3_NAN: i32 = 0x7f;

/// The digits of a byte of TQ1_0 make a number below this.
const TERNARY_RANGE: i32 = 243;
/// What each digit counts for in that number, and what brings it to the top of the byte.
const POWERS_OF_THREE: [i16; 5] = [1, 3, 9, 27, 81];
/// A block of TQ1_0 starts with so many bytes of digits.
const TERNARY_BYTES: usize = 52;

/// How a code stands for a *level*, which is what its group's step multiplies.
#[derive(Clone, Copy)]
pub enum Levels {
    /// Consecutive whole numbers.
    Whole {
        least: i32,
        most: i32,
    },
    /// −1 and 1.
    Signs,
    Iq4,
    Fp4,
}

impl Levels {
    /// The *levels* of a type that has a layout, which are the numbers that its codes stand for before they are scaled.
    /// The types that are not named here are MXFP4 and NVFP4.
    ///
    /// `most` is the greatest level that quantising gives. Q2_0 and TQ2_0 have a fourth code, which is read as 2 but never
    /// written, since their scale is the block's greatest magnitude.
    fn of(data_type: DataType) -> Self {
        let whole = |least, most| Self::Whole { least, most };
        match data_type {
            Q1_0 => Self::Signs,
            Q2_0 | TQ1_0 | TQ2_0 => whole(-1, 1),
            Q2_K => whole(0, 3),
            Q3_K => whole(-4, 3),
            Q4_K => whole(0, 15),
            Q5_K => whole(0, 31),
            Q6_K => whole(-32, 31),
            IQ4_XS => Self::Iq4,
            _ => Self::Fp4,
        }
    }

    /// The number that each code stands for, before it is scaled.
    #[inline(never)]
    pub fn level(&self, codes: I) -> Real {
        /// A table's entries have no sign, so each is its level plus this.
        const FP4_ZERO: u8 = 128;
        static FP4_TABLE: Table = Table::new(FP4_VALUES, FP4_ZERO);
        Real::of_words(match *self {
            Self::Whole { least, .. } => codes + int(least),
            Self::Signs => codes + codes - int(1),
            Self::Iq4 => quantise::iq4_levels(codes),
            Self::Fp4 => {
                (codes.cast::<u8>().look_up(V::from_bytes(FP4_TABLE.0)).cast() & int(0xff)) - int(FP4_ZERO.into())
            }
        })
    }

    /// The code of the nearest level, for the types that search.
    #[inline(never)]
    pub fn nearest(&self, value: Real) -> I {
        match *self {
            Self::Whole { least, most } => value.nearest(least, most) - int(least),
            _ => quantise::iq4_codes(&[value.0.cast()])[0],
        }
    }
}

/// 32 blocks. Vector `n` has word `n` of each.
pub struct Fields<'a> {
    pub data_type: DataType,
    pub layout: &'static Layout,
    pub levels: Levels,
    pub groups: usize,
    pub words: &'a mut [Vector],
}

impl<'a> Fields<'a> {
    #[inline(never)]
    pub fn new(data_type: DataType, words: &'a mut [Vector]) -> Self {
        let layout = Layout::of(data_type).expect("the type has a layout");
        let groups = data_type.block_columns() >> layout.group.trailing_zeros();
        Self { data_type, layout, levels: Levels::of(data_type), groups, words }
    }

    /// The columns of a group.
    #[inline(always)]
    pub fn columns(&self, group: usize) -> Range<usize> {
        group * self.layout.group..(group + 1) * self.layout.group
    }

    /// Reads a range of bits of each block. It must be within one word.
    #[inline(never)]
    fn bits(&self, bits: &Range<usize>) -> I {
        let word = self.words[bits.start / WORD_BITS].cast::<i32>();
        word.shift_right((bits.start % WORD_BITS) as u32) & int((1 << bits.len()) - 1)
    }

    /// Sets a range of bits of each block, within one word, to the low bits of a number.
    #[inline(never)]
    fn set_bits(&mut self, bits: &Range<usize>, number: I) {
        let shift = (bits.start % WORD_BITS) as u32;
        let word = &mut self.words[bits.start / WORD_BITS];
        *word = number.shift_left(shift).cast().blend(*word, int(((1 << bits.len()) - 1) << shift));
    }

    /// Reads a number whose low and high bits lie in different places of each block.
    #[inline(always)]
    fn number(&self, [low, high]: &Parts) -> I {
        self.bits(low).add_shifted(self.bits(high), low.len() as u32)
    }

    #[inline(always)]
    fn set_number(&mut self, [low, high]: &Parts, number: I) {
        self.set_bits(low, number);
        self.set_bits(high, number.shift_right(low.len() as u32));
    }

    /// The code of a column in each of 32 blocks, one to a lane.
    #[inline(never)]
    pub fn code(&self, column: usize) -> I {
        if self.data_type != TQ1_0 {
            return self.number(&self.layout.code(column));
        }
        // TQ1_0 keeps up to five digits of base 3 in a byte, as a fraction of 256. Multiplying by a power of three, modulo
        // 256, drops the digits before this one. One more factor of three lifts it above the point.
        let (byte, digit) = ternary_place(column);
        (self.bits(&byte).times(POWERS_OF_THREE[digit]) & int(0xff)).times(3).shift_right(8)
    }

    /// Sets the code of a column. For TQ1_0, each must be set just once, from zero, before
    /// [`finish_digits`](Self::finish_digits).
    /// The first digit of a byte is its highest.
    #[inline(never)]
    pub fn set_code(&mut self, column: usize, code: I) {
        if self.data_type != TQ1_0 {
            return self.set_number(&self.layout.code(column), code);
        }
        let (byte, digit) = ternary_place(column);
        self.set_bits(&byte, self.bits(&byte) + code.times(POWERS_OF_THREE[POWERS_OF_THREE.len() - 1 - digit]));
    }

    /// Turns the number `n` in each byte of TQ1_0's digits into the fraction that is stored, ⌈256 n / 243⌉.
    pub fn finish_digits(&mut self) {
        for byte in (0..TERNARY_BYTES).map(|byte| 8 * byte..8 * byte + 8) {
            // With just under half the divisor added, rounding to the nearest rounds up.
            let dividend = self.bits(&byte).shift_left(8) + int(TERNARY_RANGE / 2);
            self.set_bits(&byte, dividend.times_fraction(int(i32::MAX / TERNARY_RANGE)));
        }
    }

    /// What is added to a factor to store it.
    #[inline(always)]
    fn factor_bias(&self) -> I {
        int(if matches!(self.data_type, Q3_K | IQ4_XS) { 32 } else { 0 })
    }

    /// Decodes a *factor* of each of 32 blocks, one to a lane. That is the small number which a group of columns has of
    /// its own, and which multiplies the block's scale. The groups' factors for the scale come first, and then those
    /// for the scale of the minimums.
    #[inline(never)]
    pub fn factor(&self, index: usize) -> Real {
        let stored = self.number(&self.layout.factor(index));
        // Levels of FP4 are doubled to make them whole, so its factors are halved.
        match self.data_type {
            Q1_0 | Q2_0 | TQ1_0 | TQ2_0 => real(1.0),
            // Q6_K's is a signed byte.
            Q6_K => Real::of_words(stored.shift_left(24).shift_right(24)),
            // MXFP4's is 2^(stored − 128), which is subnormal for 0 and 1.
            MXFP4 => {
                let subnormal = (stored + int(1)).shift_left(EXPONENT_SHIFT - 2);
                Real(stored.below(int(2)).choose(subnormal, (stored - int(1)).shift_left(EXPONENT_SHIFT)).cast())
            }
            // NVFP4's is an E4M3. ggml takes no heed of the sign, and reads the positive NaN as zero.
            NVFP4 => {
                let magnitude = stored.equals(int(E4M3_NAN)).choose(V::zero(), stored & int(E4M3_NAN));
                let normal = (magnitude + int(E4M3_BIAS)).shift_left(E4M3_SHIFT);
                let subnormal = Real::of_words(magnitude) * real(1.0 / E4M3_UNITS);
                Real(magnitude.below(int(E4M3_LEAST_NORMAL)).choose(subnormal.0, normal.cast())) * real(0.5)
            }
            _ => Real::of_words(stored - self.factor_bias()),
        }
    }

    /// Sets a factor to a whole number, or to the bits of a small float.
    #[inline(never)]
    pub fn set_factor(&mut self, index: usize, factor: I) {
        self.set_number(&self.layout.factor(index), factor + self.factor_bias());
    }

    /// The fp16 at the byte `at` of each block.
    #[inline(never)]
    pub fn half(&self, at: usize) -> Real {
        Real(convert::from_f16(self.bits(&(8 * at..8 * at + HALF_BITS))).cast())
    }

    /// Rounds a number into the fp16 at a byte, if the type has that.
    #[inline(never)]
    pub fn set_half(&mut self, at: Option<usize>, value: Real) {
        let Some(at) = at else { return };
        let mut pair = [value.0; 2];
        convert::from_f32(F16, &mut pair);
        self.set_bits(&(8 * at..8 * at + HALF_BITS), pair[0].cast::<i16>().unpack()[0]);
    }

    /// What the levels of a group of columns are multiplied by: any scale of the block, times the group's own factor.
    #[inline(never)]
    pub fn step(&self, group: usize) -> Real {
        self.layout.scale.map_or(real(1.0), |at| self.half(at)) * self.factor(group)
    }

    /// What is taken from a group's levels once they are multiplied by its step. It is zero for a type without
    /// minimums.
    #[inline(never)]
    pub fn minimum(&self, group: usize) -> Real {
        self.layout.min_scale.map_or(real(0.0), |at| self.half(at) * self.factor(self.groups + group))
    }
}

/// Where a block of TQ1_0 keeps a column: the range of bits of its byte, and which of that byte's digits of base 3 it
/// is, from the highest down.
///
/// The bytes come in runs of 32, 16 and 4. Consecutive columns go along a run before they take its next digit.
#[inline(always)]
fn ternary_place(column: usize) -> (Range<usize>, usize) {
    // The first two runs have five digits in a byte, and the last has four. So they start at the columns 0, 160 and 240.
    let (first_byte, run) = match column {
        ..160 => (0, 32usize),
        160..240 => (32, 16),
        _ => (48, 4),
    };
    let index = column - first_byte * POWERS_OF_THREE.len();
    let byte = first_byte + (index & (run - 1));
    (8 * byte..8 * byte + 8, index >> run.trailing_zeros())
}
