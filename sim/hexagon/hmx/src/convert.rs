//! From an accumulator and a bias set to an output tile.

use std::array::from_fn;
use std::hint::select_unpredictable as select;

use crate::kernel::{self, Accumulator, with_simd};
use crate::layout::{CHANNELS, HALF_INFINITY, HALF_ONE, HALF_SIGN, Layout, TILE};
use crate::{Doubt, Refusal};

/// The low words of 32 columns' parameters, then their high words, as in memory.
pub(crate) type BiasSet = [u8; 256];

/// The 64 bits of one column.
fn parameters(set: &BiasSet, column: usize) -> u64 {
    let word = |index: usize| u64::from(u32::from_le_bytes(set.as_chunks().0[index]));
    word(CHANNELS + column) << 32 | word(column)
}

/// Some bits of a column's parameters.
#[derive(Clone, Copy)]
struct Field {
    lowest: u32,
    width: u32,
}

impl Field {
    const fn bits(highest: u32, lowest: u32) -> Self {
        Self { lowest, width: highest - lowest + 1 }
    }

    #[inline(always)]
    fn of(self, parameters: u64) -> u64 {
        parameters >> self.lowest & ((1 << self.width) - 1)
    }
}

/// The parameters of a float convert. Each number is an fp16, and further fraction bits below its own.
mod float {
    use super::Field;

    pub const SCALE: [Field; 2] = [Field::bits(15, 0), Field::bits(35, 32)];
    pub const OUTPUT_BIAS: [Field; 2] = [Field::bits(31, 16), Field::bits(39, 36)];
    pub const INPUT_BIAS: [Field; 2] = [Field::bits(63, 48), Field::bits(47, 43)];
    pub const SHAPE: Field = Field::bits(41, 40);
    pub const NEGATE: Field = Field::bits(42, 42);
}

/// The parameters of an integer convert.
mod integer {
    use super::Field;

    pub const INPUT_BIAS: Field = Field::bits(63, 32);
    /// E in the formulas below.
    pub const EXPONENT: Field = Field::bits(14, 10);
    /// S, from its high bit to its low. The first is stored inverted.
    const SCALE: [Field; 3] = [Field::bits(16, 16), Field::bits(9, 0), Field::bits(31, 31)];
    const SHAPE: [Field; 2] = [Field::bits(15, 15), Field::bits(18, 17)];
    pub const OUTPUT_BIAS: Field = Field::bits(30, 19);
    /// The `2x1` convert takes these two out of the output bias: more bits of S, and whether it rounds.
    pub const SCALE_EXTENSION: Field = Field::bits(30, 23);
    pub const ROUNDS: Field = Field::bits(22, 22);

    /// S, in which 2048 stands for 1.
    #[inline(always)]
    pub fn scale(parameters: u64) -> u64 {
        let [high, middle, low] = SCALE;
        high.of(!parameters) << 11 | middle.of(parameters) << 1 | low.of(parameters)
    }

    #[inline(always)]
    pub fn has_shape(parameters: u64) -> bool {
        SHAPE.iter().any(|field| field.of(parameters) != 0)
    }
}

/// Whether the fp16 with this high byte, which holds its whole exponent, is an infinity or a NaN.
fn is_not_finite(high_byte: u8) -> bool {
    u16::from(high_byte) << 8 & HALF_INFINITY == HALF_INFINITY
}

/// The offset in a set of a scale or bias that is an infinity or a NaN when read as a float.
pub(crate) fn first_not_finite(set: &BiasSet) -> Option<usize> {
    // Both halves of each low word are floats, and the top half of each high word.
    let high_words = 4 * CHANNELS;
    let mut floats = (0..high_words).step_by(2).chain((high_words + 2..set.len()).step_by(4));
    floats.find(|offset| is_not_finite(set[offset + 1]))
}

/// Rewrites a bias set for floats from before v73 in the later form, by giving each column a scale of 1. A set has a low
/// word for each column, and then a high one. The old form has no scale, and is refused unless all is zero but an fp16 bias
/// in the top of each low word.
pub(crate) fn modernise(set: &BiasSet) -> Result<BiasSet, Refusal> {
    let mut modern = *set;
    for (index, word) in modern.as_chunks_mut::<4>().0.iter_mut().enumerate() {
        let value = u32::from_le_bytes(*word);
        let is_low = index < CHANNELS;
        let must_be_zero = if is_low { 0xFFFF } else { u32::MAX };
        if value & must_be_zero != 0 {
            let reason =
                "before v73 a set for floats has no scale, and only an fp16 bias in the top of a low word is modelled";
            return Err(Refusal::Field { operand: "bias word", value, reason });
        }
        if is_low {
            word[..2].copy_from_slice(&HALF_ONE.to_le_bytes());
        }
    }
    Ok(modern)
}

/// A number among a column's 64 bits of `parameters`: the fp16 in the field `half`, whose fraction goes on in the field
/// `extra`. The top exponent is read like any other, so there is no infinity or NaN.
#[inline(always)]
fn long_half(parameters: u64, [half, extra]: [Field; 2]) -> f64 {
    const HALF_FRACTION: u64 = 10;
    const HALF_BIAS: u64 = 15;
    const DOUBLE_BIAS: u64 = 1023;

    let half = half.of(parameters);
    let sign = Field::bits(15, 15).of(half);
    let exponent = Field::bits(14, 10).of(half);
    let leading_one = u64::from(exponent != 0) << HALF_FRACTION;
    let significand = (leading_one | Field::bits(9, 0).of(half)) << extra.width | extra.of(parameters);
    // The value of its last bit, with its sign, is a power of two, and so is made from those two fields of an `f64`.
    let unit_exponent = DOUBLE_BIAS + exponent.max(1) - HALF_BIAS - HALF_FRACTION - u64::from(extra.width);
    significand as f64 * f64::from_bits(sign << 63 | unit_exponent << 52)
}

/// Keeps `digits` significant bits, and sets the last if any were lost.
#[inline(always)]
fn cut(value: f64, digits: u32) -> f64 {
    let bits = value.to_bits();
    let lost = (1 << (f64::MANTISSA_DIGITS - digits)) - 1;
    // Adding the mask to the lost bits carries into the last kept bit unless they are all zero.
    f64::from_bits((bits | ((bits & lost) + lost)) & !lost)
}

/// Converts a float accumulator into a tile of fp16: `±scale · shape(sum + input bias) + output bias`, with each column's
/// parameters from `set`. With `clamp`, negative results become 0. `overflow` is the magnitude that stands for a result too
/// large, and the first such result is reported.
pub(crate) fn halves(
    sums: &Accumulator,
    set: &BiasSet,
    clamp: bool,
    overflow: u16,
    to: &mut [u8; TILE],
) -> Option<Doubt> {
    /// The unit keeps so many bits of a biased sum, besides its sign.
    const BIASED_DIGITS: u32 = 15;

    let columns: [u64; CHANNELS] = from_fn(|column| parameters(set, column));
    let input_bias = columns.map(|bits| long_half(bits, float::INPUT_BIAS));
    let output_bias = columns.map(|bits| long_half(bits, float::OUTPUT_BIAS));
    let scale =
        columns.map(|bits| long_half(bits, float::SCALE) * if float::NEGATE.of(bits) == 0 { 1.0 } else { -1.0 });
    // The shapes x, min(x, 0), max(x, 0) and |x| are a factor for each side of zero.
    let above = from_fn::<_, CHANNELS, _>(|n| scale[n] * [1.0, 0.0, 1.0, 1.0][float::SHAPE.of(columns[n]) as usize]);
    let below = from_fn::<_, CHANNELS, _>(|n| scale[n] * [1.0, 1.0, 0.0, -1.0][float::SHAPE.of(columns[n]) as usize]);
    let floor = if clamp { 0.0 } else { f64::NEG_INFINITY };

    // The elements in the order of the tile. Cutting them to `f32` leaves the rounding to fp16 as it would have been.
    let mut singles = [0f32; TILE / 2];
    with_simd(
        #[inline(always)]
        || {
            for (sums, to) in sums.0.as_chunks::<2>().0.iter().zip(singles.as_chunks_mut::<{ 2 * CHANNELS }>().0) {
                let mut rows = [[0f32; CHANNELS]; 2];
                for (sums, row) in sums.iter().zip(&mut rows) {
                    for n in 0..CHANNELS {
                        let biased = cut(sums[n] + input_bias[n], BIASED_DIGITS);
                        let value = select(biased < 0.0, biased * below[n], biased * above[n]) + output_bias[n];
                        row[n] = cut(select(value < floor, 0.0, value), f32::MANTISSA_DIGITS) as f32;
                    }
                }
                for (n, pair) in to.as_chunks_mut().0.iter_mut().enumerate() {
                    *pair = [rows[0][n], rows[1][n]];
                }
            }
        },
    );
    kernel::round_to_halves(&singles, to);

    // Any infinity is an overflow. Each gets the chip's pattern, and the first is reported.
    let (row, column) = Layout::Halves.position(kernel::first_not_finite(to, HALF_INFINITY)? as u32);
    for half in to.as_chunks_mut::<2>().0.iter_mut().filter(|half| is_not_finite(half[1])) {
        *half = (u16::from_le_bytes(*half) & HALF_SIGN | overflow).to_le_bytes();
    }
    Some(Doubt::Overflow { row, column })
}

/// An integer accumulator's cell, which wraps. Adding 1.5 · 2⁵² leaves the integer, modulo 2³², in the low word.
#[inline(always)]
fn cell(sum: f64) -> i32 {
    (sum + (3u64 << 51) as f64).to_bits() as i32
}

/// Converts an integer accumulator into a tile of 16-bit results, as the `2x1` store does for activations that were split
/// into two rows of bytes. It adds a 256th of each even row's sum to the odd row's, and writes about
/// `(that + input bias) · 2^(E − 16) · S / 2048`, truncated unless [`integer::ROUNDS`] is set. E and S are the column's
/// exponent and scale in `set`. With `clamp` the result saturates, and otherwise it wraps.
pub(crate) fn halfwords(sums: &Accumulator, set: &BiasSet, clamp: bool, to: &mut [u8; TILE]) -> Result<(), Refusal> {
    /// The bits of the intermediate below its point. 1 stands for 65,536 steps of the result.
    const FRACTION: u32 = 24;
    /// The scale has this many bits below its point, eight more than for bytes.
    const SCALE_FRACTION: u32 = 19;
    const DROPPED: u32 = FRACTION + SCALE_FRACTION - u16::BITS;

    for column in 0..CHANNELS {
        let bits = parameters(set, column);
        if integer::has_shape(bits) {
            let reason = "the shape of an integer convert is not modelled";
            return Err(Refusal::Field { operand: "bias word", value: bits as u32, reason });
        }
        let input_bias = i64::from(integer::INPUT_BIAS.of(bits) as i32);
        let exponent = integer::EXPONENT.of(bits);
        let scale = integer::scale(bits) << integer::SCALE_EXTENSION.width | integer::SCALE_EXTENSION.of(bits);
        let rounding = (integer::ROUNDS.of(bits) << (DROPPED - 1)) as i64;
        for (row, [low, high]) in sums.0.as_chunks().0.iter().enumerate() {
            let sum = i64::from(cell(high[column])) + i64::from(cell(low[column]) >> 8) + input_bias;
            let shifted = sum << exponent >> (32 - FRACTION);
            // A value keeps one bit above its point. All higher ones become a sign, and a bit that tells of any more than that.
            let beyond = shifted >> (FRACTION + 1);
            let side = match (sum < 0, beyond) {
                (true, -1) => -1,
                (true, _) => -2,
                (false, 0) => 0,
                (false, _) => 1,
            };
            let kept = side << (FRACTION + 1) | shifted & ((2 << FRACTION) - 1);
            let value = (kept * scale as i64 + rounding) >> DROPPED;
            let value = if clamp { value.clamp(0, u16::MAX.into()) } else { value } as u16;
            to[Layout::Halves.offset(row, column)..][..2].copy_from_slice(&value.to_le_bytes());
        }
    }
    Ok(())
}

/// Converts an integer accumulator into bytes, row after row: about `(sum + input bias) · 2^(E − 24) · S / 2048`,
/// truncated. E and S are the column's exponent and scale in `set`. With `clamp` the result saturates, and otherwise it
/// wraps.
///
/// The hardware shifts the sum to an intermediate of 13 bits and a sign before it scales it. `cvt.ub` adds half a step to
/// that (`centred`), and the stores that convert by themselves do not.
pub(crate) fn bytes(sums: &Accumulator, set: &BiasSet, clamp: bool, centred: bool) -> Result<[u8; TILE], Refusal> {
    /// The exponent that leaves a sum unshifted.
    const NEUTRAL_EXPONENT: u64 = 20;
    /// The intermediate is in range from minus this to just below it.
    const RANGE: i32 = 1 << 13;
    /// The scaled value has 12 bits, of which the byte is the top eight.
    const LARGEST: i32 = (1 << 12) - 1;

    let columns: [u64; CHANNELS] = from_fn(|column| parameters(set, column));
    if let Some(&bits) = columns.iter().find(|&&bits| integer::has_shape(bits) || integer::OUTPUT_BIAS.of(bits) != 0) {
        let reason = "the shape and output bias of an integer convert are not modelled";
        return Err(Refusal::Field { operand: "bias word", value: bits as u32, reason });
    }
    let input_bias = columns.map(|bits| integer::INPUT_BIAS.of(bits) as i32);
    let left = columns.map(|bits| integer::EXPONENT.of(bits).saturating_sub(NEUTRAL_EXPONENT) as u32);
    let right = columns.map(|bits| NEUTRAL_EXPONENT.saturating_sub(integer::EXPONENT.of(bits)) as u32);
    let (least, most) = if clamp { (0, LARGEST) } else { (i32::MIN, i32::MAX) };
    let scale = columns.map(|bits| integer::scale(bits) as i32);

    let mut result = [0; TILE];
    with_simd(
        #[inline(always)]
        || {
            for (sums, to) in sums.0.iter().zip(result.as_chunks_mut::<CHANNELS>().0) {
                let mut row = [0; CHANNELS];
                for n in 0..CHANNELS {
                    let sum = cell(sums[n]).wrapping_add(input_bias[n]);
                    // Both are below 32 already. The masks tell the compiler so.
                    let left = left[n] & 31;
                    let right = right[n] & 31;
                    // What is out of range keeps its side and its low 13 bits. Limiting it first prevents an overflow.
                    let low = sum >> right << left & (RANGE - 1);
                    let side = (sum >> right).clamp(-RANGE - 1, RANGE) << left;
                    let shifted = (side & !(RANGE - 1)).clamp(-2 * RANGE, RANGE) | low;
                    // This is in half steps, so the shift drops one bit more than the 11 below the point of the scale.
                    let value = ((2 * shifted + i32::from(centred & (shifted != 0))) * scale[n]) >> 12;
                    row[n] = value.max(least).min(most) >> 4;
                }
                to.iter_mut().zip(row).for_each(|(to, value)| *to = value as u8);
            }
        },
    );
    Ok(result)
}

/// Writes a tile of bytes, given row after row, in `layout`. Unless that is the same, each 128 bytes hold four rows, with a
/// word for each channel.
pub(crate) fn arrange(rows: &[u8; TILE], layout: Layout, to: &mut [u8; TILE]) {
    if layout == Layout::ByteRows {
        return to.copy_from_slice(rows);
    }
    for (rows, to) in rows.as_chunks::<128>().0.iter().zip(to.as_chunks_mut::<128>().0) {
        for (n, word) in to.as_chunks_mut::<4>().0.iter_mut().enumerate() {
            *word = from_fn(|row| rows[row * CHANNELS + n]);
        }
    }
}
