//! Conversion of plain rows to and from fp32, with the CPU's bits. Before v79 only integer arithmetic gives those for all numbers.

use crate::CHIP;
use crate::hvx::{Q, V, Vector, fence, half_magnitudes, unroll, window};
use crate::ieee::round_off;
use crate::math::{self, int};
use fastrpc_idl::{DataType, VECTOR_BYTES};
use half::f16;

const Q8_BYTES: usize = DataType::Q8_0.block_bytes();

/// Turns the elements at the start of `row` into the fp32 that fill it. Its length is even.
#[inline(never)]
pub fn to_f32(data_type: DataType, row: &mut [Vector]) {
    match data_type {
        DataType::F32 => {}
        DataType::I32 => row.iter_mut().for_each(|vector| *vector = vector.cast::<i32>().to_f32().cast()),
        DataType::F16 if CHIP.extended_qfloat => {
            for index in (0..row.len() / 2).rev() {
                [row[2 * index], row[2 * index + 1]] =
                    row[index].shuffle_halfwords().cast::<f16>().widen().map(V::cast);
            }
        }
        DataType::F16 => widen(row, from_f16),
        DataType::BF16 => widen(row, |halves| halves.shift_left(16)),
        DataType::Q8_0 => {
            for block in (0..row.len()).rev() {
                let (scale, codes) = q8_block(row, block);
                let [codes, _] = codes.unpack()[0].unpack();
                row[block] = (codes.to_f32() * from_f16(scale).cast()).get().cast();
            }
        }
        _ => panic!("{data_type} cannot be converted"),
    }
}

/// The way back.
#[inline(never)]
pub fn from_f32(data_type: DataType, row: &mut [Vector]) {
    match data_type {
        DataType::F32 => {}
        DataType::I32 => row.iter_mut().for_each(|vector| *vector = vector.cast::<f32>().truncate().cast()),
        DataType::F16 => {
            (0..row.len() / 2).for_each(|index| row[index] = narrow_pair([row[2 * index], row[2 * index + 1]]))
        }
        DataType::BF16 => narrow(row, |bits| {
            let rounded = (bits + int(0x7fff) + (bits.shift_right(16) & int(1))).shift_right(16);
            bits.cast::<f32>().is_nan().choose(bits.shift_right(16) | int(0x40), rounded)
        }),
        DataType::Q8_0 => quantise(row),
        _ => panic!("{data_type} cannot be converted"),
    }
}

/// Turns the Q8_0 blocks at the start of `row` into the fp16 that fill it.
pub fn q8_to_f16(row: &mut [Vector]) {
    dequantise(row, |codes| codes);
}

/// The same, times a power of two from 2^−14 to 1.
#[cold]
pub fn q8_to_scaled_f16(row: &mut [Vector], factor: f16) {
    let factor = V::<i16>::splat(factor.to_bits() as i16).cast();
    dequantise(row, |codes| codes.product(factor));
}

#[inline(always)]
fn dequantise(row: &mut [Vector], adjust: impl Fn(V<f16>) -> V<f16>) {
    for index in (0..row.len()).rev() {
        let ((first_scale, first), (second_scale, second)) = (q8_block(row, 2 * index), q8_block(row, 2 * index + 1));
        let [codes, _] = first.exchange(second, 32)[0].unpack();
        row[index] = adjust(codes.to_f16()).product(V::<i16>::pack(first_scale, second_scale).cast()).cast();
    }
}

/// A block's scale in the low half of every word, and its codes in the first bytes.
#[inline(always)]
fn q8_block(row: &[Vector], block: usize) -> (V<i32>, V<i8>) {
    let bytes = window(row, block * Q8_BYTES, Q8_BYTES);
    (bytes.cast().spread(0), bytes.rotate(2).cast())
}

#[inline(never)]
fn quantise(row: &mut [Vector]) {
    // Blocks enter at the top of `recent`, which pushes the earlier ones down.
    let (mut recent, mut bytes) = (Vector::zero(), 0);
    for block in 0..row.len() {
        let values = row[block].cast::<f32>();
        let largest = values.magnitude().spread_max(4).cast::<f32>();
        let scale = scale_of(largest);
        let codes = codes(values, largest);
        let packed = scale.align(V::<i16>::pack(codes, codes).low_bytes().cast(), VECTOR_BYTES - 2);
        let room = VECTOR_BYTES - bytes % VECTOR_BYTES;
        if room <= Q8_BYTES {
            row[bytes / VECTOR_BYTES] = recent.align(packed, room);
        }
        (recent, bytes) = (recent.align(packed, Q8_BYTES), bytes + Q8_BYTES);
    }
    if !bytes.is_multiple_of(VECTOR_BYTES) {
        row[bytes / VECTOR_BYTES] = recent.rotate(VECTOR_BYTES - bytes % VECTOR_BYTES);
    }
}

/// It is a call, as the loop has no registers left for its constants.
#[inline(never)]
fn scale_of(largest: V<f32>) -> Vector {
    to_f16([(largest * math::float(1.0 / 127.0)).get().cast(); 2])
}

/// `values × (127 / largest)` as whole numbers. Integers do fp32's two roundings on the way, since they decide the ties,
/// and in a block that came from fp16 or bf16 those are common.
#[inline(always)]
fn codes(values: V<f32>, largest: V<f32>) -> V<i32> {
    let significand = |x: V<f32>| (x.cast() & int(0x7f_ffff)) | int(1 << 23);
    let (divisor, exponent) = (significand(largest), values.magnitude().shift_right(23));
    // The quotient is 127 × 2^(40 + extra) / divisor, of 24 bits. That dividend wraps to zero in a word.
    let extra = int(127 << 17).below(divisor).choose(int(1), V::zero());
    let inverse = (divisor | int(127 << 23)).cast::<f32>().reciprocal_of_significand();
    let guess = (inverse * (math::float((127 << 17) as f32).cast() + extra.shift_left(23)).cast()).get().truncate();
    let excess = (guess.wrapping_mul(divisor).to_f32() * inverse).get().truncate();
    let quotient = guess - (excess + int(1 << 22)).shift_right(23);

    let product = significand(values).shift_left(6).times_fraction(quotient.shift_left(7));
    let spare = product.below(int(1 << 29)).choose(int(5), int(6));
    let shift = int(22) + extra + largest.cast::<i32>().shift_right(23) - exponent - spare;
    let magnitude = round_off(round_off(product, spare), shift.min(int(30)));
    exponent.equals(V::zero()).choose(V::zero(), values.is_negative().choose(V::zero() - magnitude, magnitude))
}

#[inline(always)]
fn widen(row: &mut [Vector], convert: impl Fn(V<i32>) -> V<i32>) {
    for index in (0..row.len() / 2).rev() {
        let [lower, upper] = row[index].cast::<i16>().unpack();
        [row[2 * index], row[2 * index + 1]] = [convert(lower).cast(), convert(upper).cast()];
    }
}

#[inline(always)]
fn narrow(row: &mut [Vector], convert: impl Fn(V<i32>) -> V<i32>) {
    for index in 0..row.len() / 2 {
        row[index] = V::<i16>::pack(convert(row[2 * index].cast()), convert(row[2 * index + 1].cast())).cast();
    }
}

/// The bits of fp32 for the fp16 in each word's low half.
#[inline(always)]
pub fn from_f16(halves: V<i32>) -> V<i32> {
    let magnitude = halves & int(0x7fff);
    let normal = magnitude.shift_left(13) + magnitude.below(int(0x7c00)).choose(int(112 << 23), int(224 << 23));
    let subnormal = (magnitude.to_f32().cast() - int(24 << 23)).max(V::zero());
    magnitude.below(int(0x400)).choose(subnormal, normal) | (halves.shift_left(16) & int(i32::MIN))
}

/// Converts an even number of vectors of fp32 into the start of `to`.
#[inline(never)]
pub fn copy_to_f16(from: &[Vector], to: &mut [Vector]) {
    /// The fewest pairs that repay a check of the results.
    const FEWEST: usize = 8;
    let pairs = from.as_chunks::<2>().0;
    let to = &mut to[..pairs.len()];
    if CHIP.extended_qfloat {
        return narrow_pairs::<4>(pairs, to, narrow_pair);
    }
    if pairs.len() >= FEWEST {
        let mut largest = V::<i16>::zero();
        narrow_pairs::<4>(
            pairs,
            to,
            #[inline(always)]
            |pair| {
                let halves = narrow_within_range(pair);
                largest = largest.max(half_magnitudes(halves));
                halves
            },
        );
        if largest.greatest() < f16::INFINITY.to_bits() {
            return;
        }
    }
    narrow_pairs::<2>(pairs, to, narrow_pair);
}

/// As many pairs go at once as the registers hold.
#[inline(always)]
fn narrow_pairs<const WAYS: usize>(
    pairs: &[[Vector; 2]],
    to: &mut [Vector],
    mut narrow: impl FnMut([Vector; 2]) -> Vector,
) {
    let ((groups, rest), (halves, other_halves)) = (pairs.as_chunks::<WAYS>(), to.as_chunks_mut::<WAYS>());
    for (pairs, to) in groups.iter().zip(halves) {
        unroll!(way < WAYS => to[way] = narrow(pairs[way]));
        fence();
    }
    for (pair, to) in rest.iter().zip(other_halves) {
        *to = narrow(*pair);
        fence();
    }
}

/// As [`to_f16`], by the qfloats of before v79. What should be infinity or NaN has the exponent of those, and any fraction.
///
/// Their product with 1 moves a tie a unit away from zero, and nothing else onto or across one. So a number and the one just
/// below it convert alike unless it is a tie. Then they differ by 1, and the even one is the greater less any odd bit.
#[inline(always)]
fn narrow_within_range([lower, upper]: [Vector; 2]) -> Vector {
    let convert = |lower: V<i32>, upper: V<i32>| {
        Q::narrow(lower.cast() * math::float(1.0), upper.cast() * math::float(1.0)).cast::<i16>()
    };
    let away = convert(lower.cast(), upper.cast());
    let toward = convert(lower.cast() - int(1), upper.cast() - int(1));
    (away & (toward | V::<i16>::splat(!1))).deal_halfwords().cast()
}

/// Two vectors of fp32 as one of fp16, with the CPU's bits.
#[inline(always)]
fn narrow_pair(both: [Vector; 2]) -> Vector {
    if !CHIP.extended_qfloat {
        return to_f16(both);
    }
    let [lower, upper] = both.map(|values| values.cast() * math::float(1.0));
    Q::narrow(lower, upper).deal_halfwords().cast()
}

/// The bits of fp16 for those of fp32, rounding to the nearest and ties to even. It works on halfwords, 64 at once.
#[inline(always)]
fn to_f16(both: [Vector; 2]) -> Vector {
    let ([lower, upper], short) = (both.map(V::cast), V::<i16>::splat);
    let (high, low, one) = (V::<i16>::pack_high(lower, upper), V::<i16>::pack(lower, upper), short(1));
    let magnitude = high & short(0x7fff);
    let exponent = magnitude.shift_bits_right(7);
    // Fifteen bits from the leading one on. The last is set if any beyond it is.
    let significand = ((magnitude & short(0x7f)) | short(0x80)).shift_left(7) | low.shift_bits_right(9);
    let significand = significand | (low & short(0x1ff)).min_unsigned(one);
    let dropped = short(113).saturating_sub_unsigned(exponent) + short(4);
    let almost_half = short(0x7fff).shift_bits_right_by(short(16) - dropped);
    let rounded =
        (significand + almost_half + (significand.shift_bits_right_by(dropped) & one)).shift_bits_right_by(dropped);
    let finite = exponent.saturating_sub_unsigned(short(113)).min_unsigned(short(30)).shift_left(10) + rounded;
    let bits = exponent.below(short(102)).choose(V::zero(), finite.min_unsigned(short(0x7c00)));
    (short(0x7f80).below(magnitude | low.min_unsigned(one)).choose(short(0x7e00), bits) | (high ^ magnitude)).cast()
}
