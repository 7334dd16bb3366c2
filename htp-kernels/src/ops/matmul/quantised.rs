//! Quantised weights on HVX, in integers.
//!
//! Activations are quantised in blocks of 32, as ggml's Q8_0 but with fp32 scales. `vrmpy` then multiplies four columns of
//! all 32 weight rows by four activations from a scalar register, which leaves the one vector load of each packet to
//! the weights. Codes stay unsigned: the accumulator starts at `−ZERO` times the block's sum.
//!
//! A prepared row has one vector for each pair of blocks, which the scalar core reads as doublewords. For formats with
//! 16-bit activations a second vector follows each, with what rounding left over, in 256ths.

use super::formats::{Format, with_format};
use super::order::Order;
use super::{Kernel, Pass, Product};
use crate::hvx::{Permutation, Q, V, Vector, doublewords, fence, unroll};
use crate::staging::Scatter;
use core::slice::Chunks;
use fastrpc_idl::TileFormat;

// The doublewords of a prepared vector. The first eight are the codes; the others have a word for each block.
/// The blocks' scales.
const SCALES: usize = 8;
/// For each group, its sum: times `−ZERO` as an integer, or, for formats with minimums, times the scale as a float.
const SUMS: [usize; 2] = [9, 13];

/// Lane `4g + b` of the quantiser belongs to block `b`. This gathers each pair of blocks in its half of the vector.
static BY_PAIRS: Permutation = Permutation::of_words([
    0, 1, 4, 5, 8, 9, 12, 13, 16, 17, 20, 21, 24, 25, 28, 29, 2, 3, 6, 7, 10, 11, 14, 15, 18, 19, 22, 23, 26, 27, 30,
    31,
]);

/// Quantises rows of fp32 for weights of `format`.
pub fn prepare(pass: &Pass, format: TileFormat, rows: Chunks<Vector>, first_row: usize, prepared: &Scatter) {
    let (order, zero, mins, groups) = with_format!(format, F => (F::ORDER, F::ZERO, F::MINS, F::GROUPS));
    let (bytes, first_lanes) = (format.activation_bytes(), Vector::splat(0xff).align(V::zero(), 128 - 16));
    for (row, values) in (first_row..).zip(rows) {
        let start = row * (pass.blocking.columns as usize / 64);
        for (index, blocks) in values.as_chunks().0.iter().enumerate() {
            let set = |part: usize, codes: V<i8>, floats: V<f32>| {
                let [low, high] = arrange(order, codes, floats);
                prepared.set((start + 2 * index) * bytes + part, low);
                prepared.set((start + 2 * index + 1) * bytes + part, high);
            };
            let (fixed, mut scales) = quantise(blocks);
            let codes = V::<i8>::round_from(fixed);
            let mut sums = codes.word_sums();
            if bytes == 2 {
                let fine = V::<i8>::round_from(fixed.map(|value| value.shift_left(9).shift_right(1)));
                set(1, fine, V::zero());
                (sums, scales) = (sums.shift_left(8) + fine.word_sums(), (scales * V::<f32>::splat(1.0 / 256.0)).get());
            }
            for bytes in [16, 32, 64].into_iter().take(4 - groups) {
                sums = sums + sums.swap_pieces(bytes);
            }
            let sums = if mins { (sums.to_f32() * scales).get() } else { sums.times(-i16::from(zero)).cast() };
            set(0, codes, scales.blend(sums, first_lanes));
        }
    }
}

#[inline(always)]
fn arrange(order: &Order, codes: V<i8>, floats: V<f32>) -> [Vector; 2] {
    order.bytes.apply(codes.cast()).exchange(BY_PAIRS.apply(floats.cast()), 64)
}

/// Scales four blocks to ±127, with 23 fraction bits. Word `4g + b` of the four vectors has columns `4g` to `4g + 3` of
/// block `b`, and that of the last result has the block's scale.
#[inline(always)]
fn quantise(blocks: &[Vector; 4]) -> ([V<i32>; 4], V<f32>) {
    let [a, b, c, d] = V::transpose(blocks.map(Vector::cast::<f32>), 4);

    // The floor keeps the factor finite. Blocks that small lose their precision.
    let floor = V::<i32>::splat((127 - 90) << 23);
    let largest = a.magnitude().max(b.magnitude()).max(c.magnitude().max(d.magnitude())).max(floor).spread_max(16);
    // 127 × 2²³ / largest. The exponent is divided out as an integer, so that no size over- or underflows.
    let (fraction, one) = (V::<i32>::splat((1 << 23) - 1), V::<f32>::splat(1.0).cast());
    let significand = largest & fraction | one;
    let factor = (significand.cast::<f32>().reciprocal_of_significand() * V::<f32>::splat(127.0 * 8_388_608.0)).get();
    let factor = (factor.cast() - (largest - significand)).cast::<f32>();

    let fixed = [a, b, c, d].map(|values| (values * factor).get().truncate());
    (fixed, (largest.cast::<f32>() * V::<f32>::splat(1.0 / 127.0)).get())
}

/// Multiplies, sharing each unpacked tile among up to four rows. A row's result does not depend on its company.
pub fn multiply(pass: &Pass, format: TileFormat, product: Product) {
    let kernels: [Kernel; 3] = with_format!(format, F => [dot::<F, 1>, dot::<F, 2>, dot::<F, 4>]);
    product.by_row_groups(&kernels, pass.blocking.columns as usize / 64 * format.activation_bytes());
}

/// A [`Kernel`].
fn dot<F: Format, const ROWS: usize>(
    stripe: &[Vector],
    prepared: &[Vector],
    pitch: usize,
    results: &mut [Vector],
    result_pitch: usize,
) {
    let (steps, step_len) = (stripe.len() / F::VECTORS, F::PAIRS * F::BYTES);
    let rows: [&[Vector]; ROWS] = core::array::from_fn(|row| &prepared[row * pitch..][..steps * step_len]);
    let mut totals = [V::<f32>::zero(); ROWS];

    // A lone row would wait for each float result, so its sums are scaled during the next dot products.
    // Longer steps leave no registers for that.
    let overlap = ROWS == 1 && F::PAIRS == 1;
    let mut late = (&stripe[..F::VECTORS], [&[0; 16]; ROWS], [[V::zero(); ROWS]; 2]);
    // The first late sums are zero. Before v79 a qfloat product with zero is not, so a mask drops it.
    let mut started = V::<i32>::zero();
    let scale_late = |(step, floats, sums): (_, _, [_; 2]), group: usize, totals: &mut [V<f32>; ROWS]| {
        let first = terms::<F, ROWS>(step, 0, group, floats, sums[0]);
        let second = terms::<F, ROWS>(step, 1, group, floats, sums[1]);
        totals[0] = (first[0] + second[0] + totals[0]).get();
    };
    for (index, step) in stripe.chunks_exact(F::VECTORS).enumerate() {
        // All checks come first. One in between would let the compiler sink the arithmetic past the fences.
        let rows = rows.map(|row| &row[index * step_len..][..step_len]);
        unroll!(pair < F::PAIRS => {
            let parts = rows.map(|row| [0, F::BYTES - 1].map(|part| doublewords(&row[pair * F::BYTES + part])));
            let (block, floats) = (2 * pair, parts.map(|[first, _]| first));
            unroll!(group < F::GROUPS => {
                if overlap {
                    scale_late(late, (group + F::GROUPS - 1) % F::GROUPS, &mut totals);
                    if group == 0 && crate::ARCH < 79 {
                        totals[0] = (totals[0].cast() & core::mem::replace(&mut started, V::<i32>::splat(-1))).cast();
                    }
                    let first = sums::<F, ROWS>(step, block, group, parts);
                    late = (step, floats, [first, sums::<F, ROWS>(step, block + 1, group, parts)]);
                } else {
                    let first = terms::<F, ROWS>(step, block, group, floats, sums::<F, ROWS>(step, block, group, parts));
                    if F::PAIRS * F::BYTES > 1 && ROWS > 2 {
                        fence();
                    }
                    let second = sums::<F, ROWS>(step, block + 1, group, parts);
                    let second = terms::<F, ROWS>(step, block + 1, group, floats, second);
                    unroll!(row < ROWS => totals[row] = (first[row] + second[row] + totals[row]).get());
                }
                if F::PAIRS > 1 || ROWS * F::GROUPS * F::BYTES > 4 {
                    fence();
                }
            });
        });
    }
    if overlap {
        scale_late(late, F::GROUPS - 1, &mut totals);
    }
    unroll!(row < ROWS => results[row * result_pitch] = totals[row].cast());
}

/// One half of a doubleword of a prepared vector.
#[inline(always)]
fn word(vector: &[u64; 16], doubleword: usize, half: usize) -> u32 {
    (vector[doubleword] >> (32 * half)) as u32
}

/// For each row, the integer product over the columns of a block that share their scales.
#[inline(always)]
fn sums<F: Format, const ROWS: usize>(
    step: &[Vector],
    block: usize,
    group: usize,
    parts: [[&[u64; 16]; 2]; ROWS],
) -> [V<i32>; ROWS] {
    // The sum of the last byte's products, which have the least weight, is the one that starts from the offset.
    let mut sums = [[V::<i32>::zero(); 2]; ROWS];
    if !F::MINS {
        unroll!(row < ROWS => sums[row][F::BYTES - 1] = V::<i32>::splat(word(parts[row][0], SUMS[group], block % 2) as i32));
    }
    unroll!(part < 8 / F::GROUPS => {
        let index = group * 4 + part;
        let codes = F::codes(step, block, index);
        unroll!(row < ROWS => unroll!(byte < F::BYTES => {
            let four = word(parts[row][byte % 2], block % 2 * 4 + index / 2, index % 2);
            sums[row][byte % 2] = sums[row][byte % 2].add_dot(codes, four);
        }));
    });
    sums.map(|[coarse, fine]| if F::BYTES == 2 { fine.add_shifted(coarse, 8) } else { coarse })
}

/// Scales the [`sums`] of a block's group.
#[inline(always)]
fn terms<F: Format, const ROWS: usize>(
    step: &[Vector],
    block: usize,
    group: usize,
    floats: [&[u64; 16]; ROWS],
    sums: [V<i32>; ROWS],
) -> [Q; ROWS] {
    let splat = |row: usize, doubleword| V::<i32>::splat(word(floats[row], doubleword, block % 2) as i32).cast();
    let scales = F::scales(step, block, group);
    let mut terms = [scales.scale; ROWS];
    unroll!(row < ROWS => {
        let term = sums[row].to_f32() * splat(row, SCALES) * scales.scale;
        terms[row] = if F::MINS { term + scales.min * splat(row, SUMS[group]) } else { term };
    });
    terms
}
