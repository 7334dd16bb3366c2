//! Conversion of plain rows to and from fp32, in place, with the CPU's bits. Before v79 only integer arithmetic gives those.

use crate::ARCH;
use crate::hvx::{Q, V, Vector, window};
use crate::math::{self, int};
use fastrpc_idl::{DataType, VECTOR_BYTES};
use half::f16;

const Q8_BYTES: usize = DataType::Q8_0.block_bytes();

/// Turns the elements at the start of `row` into the fp32 that fill it. Its length is even.
pub fn to_f32(data_type: DataType, row: &mut [Vector]) {
    match data_type {
        DataType::F32 => {}
        DataType::I32 => row.iter_mut().for_each(|vector| *vector = vector.cast::<i32>().to_f32().cast()),
        DataType::F16 if ARCH >= 79 => {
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
pub fn from_f32(data_type: DataType, row: &mut [Vector]) {
    match data_type {
        DataType::F32 => {}
        DataType::I32 => row.iter_mut().for_each(|vector| *vector = vector.cast::<f32>().truncate().cast()),
        DataType::F16 if ARCH >= 79 => {
            for index in 0..row.len() / 2 {
                let [lower, upper] = [0, 1].map(|half| row[2 * index + half].cast() * math::float(1.0));
                row[index] = Q::narrow(lower, upper).deal_halfwords().cast();
            }
        }
        DataType::F16 => narrow(row, to_f16),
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
    for index in (0..row.len()).rev() {
        let ((first_scale, first), (second_scale, second)) = (q8_block(row, 2 * index), q8_block(row, 2 * index + 1));
        let [codes, _] = first.exchange(second, 32)[0].unpack();
        row[index] = codes.to_f16().product(V::<i16>::pack(first_scale, second_scale).cast()).cast();
    }
}

/// A block's scale in the low half of every word, and its codes in the first bytes.
#[inline(always)]
fn q8_block(row: &[Vector], block: usize) -> (V<i32>, V<i8>) {
    let bytes = window(row, block * Q8_BYTES, Q8_BYTES);
    (bytes.cast().spread(0), bytes.rotate(2).cast())
}

fn quantise(row: &mut [Vector]) {
    // Blocks enter at the top of `recent`, which pushes the earlier ones down.
    let (mut recent, mut bytes) = (Vector::zero(), 0);
    for block in 0..row.len() {
        let values = row[block].cast::<f32>();
        let largest = values.magnitude().spread_max(4).cast::<f32>();
        let scale = to_f16((largest * math::float(1.0 / 127.0)).get().cast());
        let codes = codes(values, largest);
        let packed =
            scale.shift_left(16).cast().align(V::<i16>::pack(codes, codes).low_bytes(), VECTOR_BYTES - 2).cast();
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

/// Drops from 1 to 30 `bits` of a number that is not negative, rounding to the nearest and ties to even.
#[inline(always)]
fn round_off(number: V<i32>, bits: V<i32>) -> V<i32> {
    let almost_half = int(1).shift_right_by(int(1) - bits) - int(1);
    (number + almost_half + (number.shift_right_by(bits) & int(1))).shift_right_by(bits)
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

/// The way back, rounding to the nearest and ties to even.
#[inline(always)]
fn to_f16(bits: V<i32>) -> V<i32> {
    let magnitude = bits & int(i32::MAX);
    let exponent = magnitude.shift_right(23).min(int(113));
    // For a subnormal result this leaves the significand with its leading one, to be shifted further.
    let (unshifted, shift) = (magnitude - (exponent - int(1)).shift_left(23), (int(126) - exponent).min(int(30)));
    let rounded = round_off(unshifted, shift);
    bits.cast::<f32>().is_nan().choose(int(0x7e00), rounded.min(int(0x7c00))) | (bits.shift_right(16) & int(0x8000))
}
