//! F32, F16 and BF16 weights on HVX, read in their plain rows and multiplied in fp32.

use super::{Pass, Product};
use crate::hvx::{V, Vector};
use crate::staging::Scatter;
use core::slice::Chunks;
use fastrpc_idl::{DataType, TileFormat};
use half::{bf16, f16};

/// Copies rows of fp32. For 16-bit weights, which widen into even and odd columns, the rows are split likewise.
pub fn prepare(pass: &Pass, rows: Chunks<Vector>, first_row: usize, prepared: &Scatter) {
    let split = pass.weights.data_type != DataType::F32;
    for (row, values) in (first_row..).zip(rows) {
        let start = row * pass.row_pitch;
        for (index, &[a, b]) in values.as_chunks().0.iter().enumerate() {
            let [a, b] = if split { a.unzip_words(b) } else { [a, b] };
            prepared.set(start + 2 * index, a);
            prepared.set(start + 2 * index + 1, b);
        }
    }
}

/// Multiplies, sharing each widened weight between two rows. A row's result does not depend on its company.
pub fn multiply(pass: &Pass, product: Product) {
    let kernels: [Kernel; 2] = match pass.weights.data_type {
        DataType::F32 => [dot::<f32, 1>, dot::<f32, 2>],
        DataType::F16 => [dot::<f16, 1>, dot::<f16, 2>],
        DataType::BF16 => [dot::<bf16, 1>, dot::<bf16, 2>],
        other => panic!("weights cannot be {other}"),
    };
    let (weights, stripes, pitch) = (product.weights.chunks(product.stripe_len), product.stripes, pass.row_pitch);
    product.by_row_groups(1, pitch, |size, rows, results| {
        weights
            .clone()
            .enumerate()
            .for_each(|(stripe, weights)| kernels[size](weights, rows, pitch, &mut results[stripe..], stripes))
    });
}

/// A stripe, times prepared rows that are a pitch apart, into results that are another pitch apart.
type Kernel = fn(&[Vector], &[Vector], usize, &mut [Vector], usize);

/// A type of weights.
trait Float {
    /// Vectors that hold 64 of them.
    const VECTORS: usize;

    fn widen(vectors: &[Vector]) -> [V<f32>; 2];
}

macro_rules! floats {
    ($($ty:ty: |$vectors:ident| $widen:expr;)*) => {$(
        impl Float for $ty {
            const VECTORS: usize = size_of::<$ty>() / 2;

            #[inline(always)]
            fn widen($vectors: &[Vector]) -> [V<f32>; 2] {
                $widen
            }
        }
    )*};
}

floats! {
    f32: |vectors| [vectors[0].cast(), vectors[1].cast()];
    f16: |vectors| vectors[0].cast::<f16>().widen();
    bf16: |vectors| vectors[0].cast::<bf16>().widen();
}

/// A [`Kernel`]. It takes four weight rows at a time.
fn dot<T: Float, const ROWS: usize>(
    stripe: &[Vector],
    prepared: &[Vector],
    pitch: usize,
    results: &mut [Vector],
    result_pitch: usize,
) {
    let row_len = stripe.len() / TileFormat::ROWS;
    let steps = row_len / T::VECTORS;
    let rows: [&[[Vector; 2]]; ROWS] = core::array::from_fn(|row| &prepared[row * pitch..].as_chunks().0[..steps]);
    let mut partial = [[V::<f32>::zero(); TileFormat::ROWS / 4]; ROWS];
    for quad in 0..TileFormat::ROWS / 4 {
        let weights = [0, 1, 2, 3].map(|row| &stripe[(4 * quad + row) * row_len..][..steps * T::VECTORS]);
        let mut sums = [[V::<f32>::zero(); 4]; ROWS];
        for step in 0..steps {
            let weights = weights.map(|row| &row[step * T::VECTORS..][..T::VECTORS]);
            for (index, weights) in weights.into_iter().enumerate() {
                let [a, b] = T::widen(weights);
                for (sums, [x, y]) in sums.iter_mut().zip(rows.map(|row| row[step])) {
                    sums[index] = (a * x.cast() + sums[index] + b * y.cast()).get();
                }
            }
        }
        partial.iter_mut().zip(sums).for_each(|(partial, sums)| partial[quad] = fold(sums, 4));
    }
    for (row, [a, b, c, d, e, f, g, h]) in partial.into_iter().enumerate() {
        results[row * result_pitch] = merge(fold([a, b, c, d], 16), fold([e, f, g, h], 16), 64).cast();
    }
}

/// Adds neighbouring pieces of `bytes`. The sums of `a` take the even places, and those of `b` the odd ones.
///
/// Doing so for each size from 4 to 64 sums each of 32 vectors into a lane of its own.
#[inline(always)]
fn merge(a: V<f32>, b: V<f32>, bytes: usize) -> V<f32> {
    let [even, odd] = a.exchange(b, bytes);
    (even + odd).get()
}

#[inline(always)]
fn fold([a, b, c, d]: [V<f32>; 4], bytes: usize) -> V<f32> {
    merge(merge(a, b, bytes), merge(c, d, bytes), 2 * bytes)
}
