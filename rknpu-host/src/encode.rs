//! Turns rows of floats into what the NPU multiplies, each with a scale that the host applies to the sums.

use crate::plan::Geometry;
use crate::product::Elements;
use crate::{Matrix, Precision, int4, simd};
use rayon::prelude::*;
use std::cell::Cell;
use std::ops::Range;

/// The longest run of channels that one rotation mixes.
const ROTATION: usize = 512;

#[derive(Clone, Copy)]
pub enum Side {
    A,
    B,
}

pub enum Encoding {
    /// fp16, scaled by a power of two, so that no finite input overflows or sinks into subnormals.
    Half,
    /// The caller's integers, as they are.
    Exact,
    /// int8, or for weights int4, after two changes of basis that cancel in the product, and need no calibration set.
    ///
    /// Each channel is scaled until its weights are as large as any other's, and its activations by the inverse: a
    /// channel of huge activations and tiny weights becomes ordinary. Then Hadamard's matrix, with random signs,
    /// spreads what outliers remain over their neighbours. The gains, for A and for B, include signs and norms.
    Rotated { gains: [Vec<f32>; 2] },
}

/// The runs that are rotated: powers of two, longest first.
fn rotations(padded_depth: usize) -> impl Iterator<Item = Range<usize>> {
    let run = move |start: usize| {
        (start < padded_depth).then(|| start..start + ROTATION.min(1 << (padded_depth - start).ilog2()))
    };
    std::iter::successors(run(0), move |last| run(last.end))
}

/// Lends a row of this thread's, so that steady work allocates nothing.
fn with_row<T: Clone + Default, R>(
    store: &'static std::thread::LocalKey<Cell<Vec<T>>>,
    len: usize,
    work: impl FnOnce(&mut [T]) -> R,
) -> R {
    let mut row = store.take();
    row.resize(len, T::default());
    let result = work(&mut row);
    store.set(row);
    result
}

thread_local! {
    static FLOATS: Cell<Vec<f32>> = const { Cell::new(Vec::new()) };
    static WHOLE: Cell<Vec<u8>> = const { Cell::new(Vec::new()) };
    static BYTES: Cell<Vec<u8>> = const { Cell::new(Vec::new()) };
}

impl Encoding {
    /// The rotated encoding that suits some weights.
    pub fn rotated(weights: Matrix, padded_depth: usize) -> Self {
        // Fixed batches, added in order, keep the result the same whatever the threads do.
        const BATCH: usize = 1024;
        let squares = |batch: usize| {
            let (mut row, mut sums) = (vec![0.0; padded_depth], vec![0f64; padded_depth]);
            for index in batch * BATCH..weights.rows.min((batch + 1) * BATCH) {
                weights.read(index, &mut row);
                if simd::peak(&row).is_finite() {
                    sums.iter_mut().zip(&row).for_each(|(sum, &weight)| *sum += f64::from(weight).powi(2));
                }
            }
            sums
        };
        let batches: Vec<_> = (0..weights.rows.div_ceil(BATCH)).into_par_iter().map(squares).collect();
        let norms: Vec<f64> =
            (0..padded_depth).map(|k| batches.iter().map(|sums| sums[k]).sum::<f64>().sqrt()).collect();
        let largest = norms.iter().copied().fold(f64::MIN_POSITIVE, f64::max);

        let mut signs = fastrand::Rng::with_seed(0);
        let mut gains = [vec![0.0; padded_depth], vec![0.0; padded_depth]];
        for run in rotations(padded_depth) {
            for channel in run.clone().filter(|&channel| norms[channel] > 0.0) {
                let size = (norms[channel] / largest).max(1e-12);
                let common = if signs.bool() { 1.0 } else { -1.0 } / (run.len() as f64).sqrt();
                (gains[0][channel], gains[1][channel]) = ((common * size) as f32, (common / size) as f32);
            }
        }
        Self::Rotated { gains }
    }

    pub fn is_exact(&self) -> bool {
        matches!(self, Self::Exact)
    }

    /// Writes one padded row, and returns its scale. A row that is not finite becomes zeros with a scale of NaN.
    pub fn row(&self, matrix: Matrix, side: Side, precision: Precision, index: usize, out: &mut [u8]) -> f32 {
        if let Elements::Integers(all) = matrix.elements {
            let values = &all[index * matrix.depth..][..matrix.depth];
            if precision == Precision::Int4 {
                int4::pack(values.iter().copied(), out);
            } else {
                out[..matrix.depth].copy_from_slice(bytemuck::cast_slice(values));
                out[matrix.depth..].fill(0);
            }
            return 1.0;
        }
        with_row(&FLOATS, matrix.depth.next_multiple_of(32), |row| {
            matrix.read(index, row);
            if let Self::Rotated { gains } = self {
                rotations(row.len()).for_each(|run| simd::hadamard(&mut row[run.clone()], &gains[side as usize][run]));
            }
            // The floor keeps the factors below finite.
            let peak = simd::peak(row).clamp(1e-35, f32::INFINITY);
            if !peak.is_finite() {
                out.fill(0);
                f32::NAN
            } else if let Self::Half = self {
                let scale = f32::from_bits(peak.to_bits() & 0x7f80_0000) / 128.0;
                simd::to_fp16(row, scale.recip(), out);
                scale
            } else if let (Precision::Int4, Side::B) = (precision, side) {
                int4::quantise(row, peak, out)
            } else if precision == Precision::Int4 {
                with_row(&WHOLE, row.len(), |whole| {
                    simd::to_int8(row, int4::MAX_SPLIT / peak, whole);
                    int4::split(bytemuck::cast_slice(whole), out);
                });
                peak / int4::MAX_SPLIT
            } else {
                simd::to_int8(row, 127.0 / peak, out);
                peak / 127.0
            }
        })
    }

    /// Packs some columns' weights as `[slice of K][tiles]`, and gives each real column's scale.
    pub fn panel(&self, matrix: Matrix, geometry: Geometry, columns: Range<usize>, out: &mut [u8], scales: &mut [f32]) {
        let precision = geometry.precision;
        with_row(&BYTES, geometry.row_bytes(), |row| {
            for (local, column) in columns.clone().enumerate() {
                if column < matrix.rows {
                    scales[local] = self.row(matrix, Side::B, precision, column, row);
                } else {
                    row.fill(0);
                }
                for slice in geometry.slices() {
                    let bytes = precision.bytes(slice.start)..precision.bytes(slice.end);
                    precision.tile().scatter(local, &row[bytes.clone()], &mut out[bytes.start * columns.len()..]);
                }
            }
        });
    }
}
