//! F32, F16 and BF16 weights on HVX, read in their plain rows and multiplied in fp32.
//!
//! Before v79 that arithmetic is a unit off here and there, and has no infinity or NaN. Where it would show, a result is
//! computed again with the CPU's rounding, which takes about twenty times as long.

use super::chunk::Chunk;
use super::{Pass, Product};
use crate::hvx::{V, Vector, half_magnitudes};
use crate::math::{self, int};
use crate::ops::convert::from_f16;
use crate::staging::Scatter;
use crate::{CHIP, ieee};
use core::slice::Chunks;
use fastrpc_idl::{DataType, TileFormat};
use half::{bf16, f16};

/// No sum of products of smaller magnitudes can overflow.
const HUGE: f32 = (1u64 << 48) as f32;

/// Whether a row of activations needs the CPU's arithmetic: its results may be exact there, or may not be finite.
pub fn is_delicate(row: &[Vector]) -> bool {
    math::largest_magnitude(row).first() >= HUGE.to_bits() as i32 || math::are_counts(row)
}

/// Whether the first of some 16-bit weights are [counts](math::are_counts). Trained weights never are.
#[cold]
pub fn start_with_counts(data_type: DataType, stripes: &[Vector]) -> bool {
    let mut floats = [Vector::zero(); 2];
    widen_exactly(data_type, &stripes[..1], &mut floats);
    math::are_counts(&floats)
}

/// Copies rows of fp32 into `prepared`, from its row `first_row` on. For 16-bit weights, which widen into even and odd
/// columns, the rows are split likewise.
pub fn prepare(pass: &Pass, rows: Chunks<Vector>, first_row: usize, prepared: &Scatter) {
    let split = pass.weight_type != DataType::F32;
    for (row, values) in (first_row..).zip(rows) {
        let start = row * pass.row_pitch;
        for (index, &[a, b]) in values.as_chunks().0.iter().enumerate() {
            let [a, b] = if split { a.unzip_words(b) } else { [a, b] };
            prepared.set(start + 2 * index, a);
            prepared.set(start + 2 * index + 1, b);
        }
    }
}

/// Multiplies stripes of float weights by prepared rows on HVX, sharing each widened weight between two rows. A row's
/// result does not depend on the row that it goes with.
///
/// Before v79 that arithmetic is not IEEE's. So a result is computed again with IEEE's rounding, if its stripe has a huge
/// weight or its row is delicate: it is huge or not finite, or the CPU's sums of it may be exact.
pub fn multiply(pass: &Pass, mut product: Product, chunk: &Chunk) {
    let kernels: [Kernel; 2] = match pass.weight_type {
        DataType::F32 => [dot::<f32, 1>, dot::<f32, 2>],
        DataType::F16 => [dot::<f16, 1>, dot::<f16, 2>],
        DataType::BF16 => [dot::<bf16, 1>, dot::<bf16, 2>],
        other => panic!("weights cannot be {other}"),
    };
    let weights = product.weights.chunks(product.stripe_len);
    let stripes = product.stripes;
    let pitch = pass.row_pitch;
    let first_row = product.first_row;
    let mut group_start = 0;
    // A group has `1 << size` rows, which is one or two.
    let largest_size = 1;
    product.by_row_groups(largest_size, pitch, |size, rows, results| {
        for (stripe, weights) in weights.clone().enumerate() {
            let has_huge_weights = kernels[size](weights, rows, pitch, &mut results[stripe..], stripes);
            let is_delicate = |row: &usize| has_huge_weights || chunk.delicate.contains(first_row + group_start + row);
            for row in (0..1 << size).filter(|_| !CHIP.extended_qfloat).filter(is_delicate) {
                results[row * stripes + stripe] = dot_exactly(pass.weight_type, weights, &rows[row * pitch..]);
            }
        }
        group_start += 1 << size;
    });
}

/// Multiplies a stripe by one prepared row. Lane `n` gets the result for the stripe's row `n`. Each product and sum is rounded
/// to fp32 as IEEE has it, but the order of the sums is this kernel's own, so an inexact result may differ from the CPU's.
#[cold]
fn dot_exactly(data_type: DataType, stripe: &[Vector], values: &[Vector]) -> Vector {
    let mut results = Vector::zero();
    for weights in stripe.chunks(stripe.len() / TileFormat::ROWS) {
        // Each result enters at the top, and pushes the earlier ones down.
        results = results.align(dot_row_exactly(data_type, weights, values).cast(), size_of::<f32>());
    }
    results
}

/// Multiplies one row of `weights` by a prepared row, with IEEE's rounding at each step. Gives the sum in every lane.
#[inline(never)]
fn dot_row_exactly(data_type: DataType, weights: &[Vector], values: &[Vector]) -> V<f32> {
    /// So many vectors of fp32 are multiplied, and only then added up. The registers do not hold what both steps need at
    /// once.
    const PIECE: usize = 16;
    // The first is the sum so far.
    let mut terms = [Vector::zero(); 1 + PIECE];
    let weight_vectors = if data_type == DataType::F32 { PIECE } else { PIECE / 2 };
    for (weights, values) in weights.chunks(weight_vectors).zip(values.chunks(PIECE)) {
        let len = widen_exactly(data_type, weights, &mut terms[1..]);
        ieee::multiply_each(&mut terms[1..=len], values);
        terms[0] = ieee::add_each(V::zero(), &terms[..=len]).cast();
    }
    ieee::spread_sum(terms[0].cast())
}

/// Turns `weights` into fp32 at the start of `floats`, and gives the count of vectors that it has written. A vector of
/// 16-bit weights makes one of its even columns and one of its odd ones.
#[inline(never)]
fn widen_exactly(data_type: DataType, weights: &[Vector], floats: &mut [Vector]) -> usize {
    if data_type == DataType::F32 {
        crate::hvx::copy(weights, floats);
        return weights.len();
    }
    for (halves, floats) in weights.iter().zip(floats.as_chunks_mut().0) {
        // Widening as bf16 only moves each halfword to the top of a word, from where an fp16 is taken down again.
        let [even, odd] = halves.cast::<bf16>().widen().map(V::cast::<i32>);
        *floats = match data_type {
            DataType::F16 => [even, odd].map(|high| from_f16(high.shift_right(16) & int(0xffff)).cast()),
            _ => [even.cast(), odd.cast()],
        };
    }
    2 * weights.len()
}

/// A stripe, times prepared rows that are a pitch apart, into results that are another pitch apart. Before v79 it says whether
/// any weight is so large that it needs the CPU's arithmetic.
type Kernel = fn(&[Vector], &[Vector], usize, &mut [Vector], usize) -> bool;

/// A type of weights.
trait Float {
    /// Vectors that hold 64 of them.
    const VECTORS: usize;
    /// The bits of the least magnitude that is huge, in the high half of a word.
    const HUGE: u16;

    fn widen(vectors: &[Vector]) -> [V<f32>; 2];
}

macro_rules! floats {
    ($($ty:ty, huge $huge:expr, |$vectors:ident| $widen:expr;)*) => {$(
        impl Float for $ty {
            const VECTORS: usize = size_of::<$ty>() / 2;
            const HUGE: u16 = $huge.to_bits();

            #[inline(always)]
            fn widen($vectors: &[Vector]) -> [V<f32>; 2] {
                $widen
            }
        }
    )*};
}

floats! {
    f32, huge bf16::from_f32_const(HUGE), |vectors| [vectors[0].cast(), vectors[1].cast()];
    f16, huge f16::INFINITY, |vectors| vectors[0].cast::<f16>().widen();
    bf16, huge bf16::from_f32_const(HUGE), |vectors| vectors[0].cast::<bf16>().widen();
}

/// Multiplies a `stripe` by so many `ROWS` of `prepared`, which are `pitch` vectors apart. Each row's results are one
/// vector, with a lane for each weight row, and those are `result_pitch` apart. It takes four weight rows at a time.
///
/// Before v79 it says whether any weight is so large that it needs the CPU's arithmetic. From v79 on it gives false.
fn dot<T: Float, const ROWS: usize>(
    stripe: &[Vector],
    prepared: &[Vector],
    pitch: usize,
    results: &mut [Vector],
    result_pitch: usize,
) -> bool {
    let row_len = stripe.len() / TileFormat::ROWS;
    let steps = row_len / T::VECTORS;
    let rows: [&[[Vector; 2]]; ROWS] = core::array::from_fn(|row| &prepared[row * pitch..].as_chunks().0[..steps]);
    let mut partial = [[V::<f32>::zero(); TileFormat::ROWS / 4]; ROWS];
    let mut largest = V::<i16>::zero();
    for quad in 0..TileFormat::ROWS / 4 {
        let weights = [0, 1, 2, 3].map(|row| &stripe[(4 * quad + row) * row_len..][..steps * T::VECTORS]);
        let mut sums = [[V::<f32>::zero(); 4]; ROWS];
        for step in 0..steps {
            let weights = weights.map(|row| &row[step * T::VECTORS..][..T::VECTORS]);
            for (index, weights) in weights.into_iter().enumerate() {
                let [a, b] = T::widen(weights);
                if !CHIP.extended_qfloat {
                    // The high half of an fp32 is enough to tell whether it is huge.
                    let high_halves =
                        if T::VECTORS == 2 { weights[0].zip_odd_halfwords(weights[1]) } else { weights[0] };
                    largest = largest.max(half_magnitudes(high_halves));
                }
                for (sums, [x, y]) in sums.iter_mut().zip(rows.map(|row| row[step])) {
                    sums[index] = (a * x.cast() + sums[index] + b * y.cast()).get();
                }
            }
        }
        // Each weight row's sum is still spread over a vector. Merging pieces of 4 bytes here, and so on up to 64 below,
        // gathers it into one lane.
        partial.iter_mut().zip(sums).for_each(|(partial, sums)| partial[quad] = fold(sums, 4));
    }
    for (row, [a, b, c, d, e, f, g, h]) in partial.into_iter().enumerate() {
        results[row * result_pitch] = merge(fold([a, b, c, d], 16), fold([e, f, g, h], 16), 64).cast();
    }
    !CHIP.extended_qfloat && largest.greatest() >= T::HUGE
}

/// Adds neighbouring pieces of `bytes`. The sums of `a` take the even places, and those of `b` the odd ones.
///
/// Doing so for each size from 4 to 64 sums each of 32 vectors into a lane of its own.
#[inline(always)]
fn merge(a: V<f32>, b: V<f32>, bytes: usize) -> V<f32> {
    let [even, odd] = a.exchange(b, bytes);
    (even + odd).get()
}

/// Merges four vectors into one, by adding neighbouring pieces of `bytes` and then of twice that.
#[inline(always)]
fn fold([a, b, c, d]: [V<f32>; 4], bytes: usize) -> V<f32> {
    merge(merge(a, b, bytes), merge(c, d, bytes), 2 * bytes)
}
