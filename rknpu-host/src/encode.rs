//! Turns rows of floats into what the NPU multiplies, each with a scale that the host applies to the sums.

use crate::chip::TILE_DEPTH;
use crate::execute::Scales;
use crate::float::power_of_two_within;
use crate::local::{self, with_row};
use crate::plan::Geometry;
use crate::product::Elements;
use crate::simd::{self, Partials};
use crate::{Matrix, Precision, int4};
use rayon::prelude::*;
use std::ops::Range;

/// The longest run of channels that one rotation mixes.
const ROTATION: usize = 512;
/// In fp16, a channel of weights within this many powers of two of the median is left as it is. A row keeps all its
/// bits over 21 of them.
const ORDINARY_OCTAVES: f64 = 6.0;
/// The most powers of two in a gain, which must be a normal `f32` and so must its inverse.
const MOST_OCTAVES: f64 = 126.0;

/// An fp16 row's largest value is put from this to twice this. Products of two such then sum far within fp32, and a value a
/// million times smaller is still normal.
const FP16_PEAK: f32 = 128.0;
const INT8_PEAK: f32 = i8::MAX as f32;
/// A smaller peak is taken as this, which keeps a row's scale and its inverse finite.
const LEAST_PEAK: f32 = 1e-35;
/// The least size that a channel is taken to have beside the largest, and the least share of its power that counts as its spread.
const LEAST_CHANNEL_SIZE: f64 = 1e-12;
const LEAST_SPREAD: f64 = 1.0 / 1024.0;

/// Which operand a row is of. It indexes an encoding's gains.
#[derive(Clone, Copy)]
pub enum Side {
    A,
    B,
}

/// How the rows of both operands are transformed and rounded.
pub enum Encoding {
    /// fp16. Each row is scaled by a power of two, so that no finite input overflows.
    ///
    /// A channel of huge activations and tiny weights, or the reverse, would push the rest of each row into subnormals.
    /// If the weights have such channels, these gains for A and for B make them ordinary.
    Half { gains: Option<[Vec<f32>; 2]> },
    /// The caller's integers, as they are.
    Exact,
    /// int8, or for weights int4, after two changes of basis that cancel in the product, and need no calibration set.
    ///
    /// Each channel is scaled until its weights are as large as any other's, and its activations by the inverse: a
    /// channel of huge activations and tiny weights becomes ordinary. Then Hadamard's matrix, with random signs,
    /// spreads what outliers remain over their neighbours. The gains, for A and for B, include signs and norms.
    ///
    /// For int4, the *lead* is their leading principal direction, rotated and of length 1. The host takes it out
    /// of both sides, and multiplies that part itself. An output head's rows have much of it in common, which would use up
    /// their few levels.
    Rotated { gains: [Vec<f32>; 2], lead: Option<Vec<f32>> },
}

/// What the host keeps of each column of a packed panel.
pub struct Columns {
    scales: Vec<f32>,
    /// Their amounts of the lead, if there is one.
    leads: Vec<f32>,
}

/// The dot product. It sums in lanes, so that it vectorises. Rows are whole groups of 32, so nothing is left over.
fn dot(a: &[f32], b: &[f32]) -> f32 {
    let pairs = a.as_chunks::<16>().0.iter().zip(b.as_chunks::<16>().0);
    pairs.fold([0.0; 16], |sums, (a, b)| std::array::from_fn(|lane| sums[lane] + a[lane] * b[lane])).iter().sum()
}

/// Applies each channel's gain, and then Hadamard's matrix to each run.
fn rotate(row: &mut [f32], gains: &[f32]) {
    rotations(row.len()).for_each(|run| simd::hadamard(&mut row[run.clone()], &gains[run]));
}

/// Gives `len` sums over the finite rows of `weights`. `add` gets each row, padded with zeros to `len`, and the sums to add
/// to.
///
/// Fixed batches, added in order, keep the result the same whatever the threads do.
fn channel_sums(weights: Matrix, len: usize, add: impl Fn(&mut [f32], &mut [f64]) + Sync) -> Vec<f64> {
    const BATCH: usize = 1024;
    let sum_batch = |batch: usize| {
        let mut row = vec![0.0; len];
        let mut sums = vec![0f64; len];
        for index in batch * BATCH..weights.rows.min((batch + 1) * BATCH) {
            weights.read(index, &mut row);
            if simd::peak(&row).is_finite() {
                add(&mut row, &mut sums);
            }
        }
        sums
    };
    let batches: Vec<_> = (0..weights.rows.div_ceil(BATCH)).into_par_iter().map(sum_batch).collect();
    (0..len).map(|channel| batches.iter().map(|sums| sums[channel]).sum()).collect()
}

/// For each channel, the sum of the finite rows' squares.
pub fn channel_squares(weights: Matrix, len: usize) -> Vec<f64> {
    channel_sums(weights, len, |row, sums| {
        sums.iter_mut().zip(row).for_each(|(sum, weight)| *sum += f64::from(*weight).powi(2))
    })
}

/// Finds the lead of some int4 weights: the direction in which their rows are largest, once `rotate` has applied `gains`
/// and Hadamard's matrix. The host multiplies that part itself, so that it does not use up the weights' few levels.
///
/// It is their mean row, after one step of power iteration. Any direction gives right results, so it need not converge.
/// There is none if it has too little of the weights' power to be worth the host's work on every row and sum.
fn lead_of(weights: Matrix, gains: &[f32]) -> Option<Vec<f32>> {
    const LEAST_SHARE: f64 = 0.02;
    let mut direction = Vec::new();

    // The first round adds up the rows. The second weights each by its amount of that sum.
    for _ in 0..2 {
        let sums = channel_sums(weights, gains.len(), |row, sums| {
            rotate(row, gains);
            let amount = if direction.is_empty() { 1.0 } else { f64::from(dot(row, &direction)) };
            sums.iter_mut().zip(row).for_each(|(sum, weight)| *sum += amount * f64::from(*weight));
        });
        let length = sums.iter().map(|sum| sum * sum).sum::<f64>().sqrt();
        direction = sums.iter().map(|sum| if length.is_normal() { (sum / length) as f32 } else { 0.0 }).collect();
    }

    // The first sum is the power along the direction, and the second all of it.
    let powers = channel_sums(weights, gains.len(), |row, sums| {
        rotate(row, gains);
        sums[0] += f64::from(dot(row, &direction)).powi(2);
        sums[1] += row.iter().map(|&weight| f64::from(weight).powi(2)).sum::<f64>();
    });
    (powers[0] >= LEAST_SHARE * powers[1]).then_some(direction)
}

/// Takes a row's amount of the lead out of it, and gives that.
pub fn remove_lead(row: &mut [f32], direction: &[f32]) -> f32 {
    let amount = dot(row, direction);
    row.iter_mut().zip(direction).for_each(|(value, unit)| *value -= amount * unit);
    amount
}

/// The runs that are rotated: powers of two, longest first.
fn rotations(padded_depth: usize) -> impl Iterator<Item = Range<usize>> {
    let run = move |start: usize| {
        (start < padded_depth).then(|| start..start + ROTATION.min(1 << (padded_depth - start).ilog2()))
    };
    std::iter::successors(run(0), move |last| run(last.end))
}

local::rows!(FLOATS: f32, WHOLE: u8, BYTES: u8);

impl Encoding {
    pub fn has_lead(&self) -> bool {
        matches!(self, Self::Rotated { lead: Some(_), .. })
    }

    /// The fp16 encoding that suits some weights. If any channel's weights are far larger or smaller than the median, each
    /// channel gets a gain, a power of two by which A is multiplied and B divided. That leaves the product as it is, and
    /// keeps the rest of each row out of fp16's subnormals.
    pub fn half(weights: Matrix) -> Self {
        let squares = channel_squares(weights, weights.depth.next_multiple_of(TILE_DEPTH));
        // Each channel's root mean square, as a power of two; −∞ for a channel of zeros.
        let octave = |square: &f64| ((square / weights.rows.max(1) as f64).log2() / 2.0).round();
        let octaves = Vec::from_iter(squares[..weights.depth].iter().map(octave));

        // Gains are needed only if some channel is far from the median.
        let mut used = Vec::from_iter(octaves.iter().copied().filter(|octave| octave.is_finite()));
        let middle = used.len() / 2;
        let median = if used.is_empty() { 0.0 } else { *used.select_nth_unstable_by(middle, f64::total_cmp).1 };
        let is_ordinary = |octave: f64| (octave - median).abs() <= ORDINARY_OCTAVES;
        if octaves.iter().all(|&octave| is_ordinary(octave)) {
            return Self::Half { gains: None };
        }
        // Ordinary channels all get the median's gain. The gain is so small that even the least of them has weights of 1 or
        // more, so an activation becomes no larger than its products, and overflows only if they do. Each pair is A's gain
        // and B's. Where the weights are all zeros, A's is 0, so those activations do not set a row's scale.
        let gains = octaves.iter().map(|&octave| {
            let own = if is_ordinary(octave) { median } else { octave };
            let gain = (own - ORDINARY_OCTAVES - 1.0).clamp(-MOST_OCTAVES, MOST_OCTAVES).exp2() as f32;
            (if octave.is_finite() { gain } else { 0.0 }, gain.recip())
        });
        Self::Half { gains: Some(<(Vec<_>, Vec<_>)>::from_iter(gains).into()) }
    }

    /// The encoding in int8 or int4 that suits some weights. Each channel gets a gain that makes its weights as large as
    /// any other's, with the inverse for its activations. Both are then rotated, by Hadamard's matrix on runs of channels,
    /// which spreads outliers. All that cancels in the product.
    ///
    /// `padded_depth` is the length of a row with its padding. Only int4 may get a lead, a direction that the rows of
    /// weights have in common, and which the host multiplies itself.
    pub fn rotated(weights: Matrix, precision: Precision, padded_depth: usize) -> Self {
        // Find each channel's size.
        let mut norms = channel_squares(weights, padded_depth);
        if precision == Precision::Int4 {
            // What the rows have in common goes with the lead, so only their spread counts.
            let add = |row: &mut [f32], sums: &mut [f64]| {
                sums.iter_mut().zip(row).for_each(|(sum, weight)| *sum += f64::from(*weight))
            };
            for (squares, sum) in norms.iter_mut().zip(channel_sums(weights, padded_depth, add)) {
                *squares = (*squares - sum * sum / weights.rows as f64).max(*squares * LEAST_SPREAD);
            }
        }
        norms.iter_mut().for_each(|norm| *norm = norm.sqrt());
        let largest = norms.iter().copied().fold(f64::MIN_POSITIVE, f64::max);

        // A is multiplied by that and B divided. Both get the same random sign, and the factor that makes Hadamard's
        // matrix orthonormal.
        // The seed is fixed, so the same weights always get the same encoding. Channels of zeros keep gains of 0.
        let mut signs = fastrand::Rng::with_seed(0);
        let mut gains = [vec![0.0; padded_depth], vec![0.0; padded_depth]];
        for run in rotations(padded_depth) {
            for channel in run.clone().filter(|&channel| norms[channel] > 0.0) {
                let size = (norms[channel] / largest).max(LEAST_CHANNEL_SIZE);
                let common = if signs.bool() { 1.0 } else { -1.0 } / (run.len() as f64).sqrt();
                gains[Side::A as usize][channel] = (common * size) as f32;
                gains[Side::B as usize][channel] = (common / size) as f32;
            }
        }
        let lead = (precision == Precision::Int4).then(|| lead_of(weights, &gains[Side::B as usize])).flatten();
        Self::Rotated { gains, lead }
    }

    pub fn is_exact(&self) -> bool {
        matches!(self, Self::Exact)
    }

    /// Whether rows that are encoded for one also suit the other.
    pub fn is_same(&self, other: &Self) -> bool {
        std::ptr::eq(self, other) || matches!((self, other), (Self::Half { gains: None }, Self::Half { gains: None }))
    }

    /// Encodes row `index` of a matrix into `out`, padded, and gives the scales that its sums will need. `side` says
    /// whether it is of the activations or of the weights.
    ///
    /// Integers are stored as they are. A row that is not finite becomes zeros with a scale of NaN.
    pub fn row(&self, matrix: Matrix, side: Side, geometry: Geometry, index: usize, out: &mut [u8]) -> Scales {
        if let Elements::Integers(all) = matrix.elements {
            let values = &all[index * matrix.depth..][..matrix.depth];
            if geometry.precision == Precision::Int4 {
                int4::pack(values.iter().copied(), out);
            } else {
                out[..matrix.depth].copy_from_slice(bytemuck::cast_slice(values));
                out[matrix.depth..].fill(0);
            }
            return Scales::of(1.0);
        }
        with_row(&FLOATS, geometry.padded_depth(), |row| {
            matrix.read(index, row);
            self.floats(row, side, geometry, out)
        })
    }

    /// Encodes a padded row of floats into `out`, and gives the scales that its sums will need. `side` says whether it is
    /// of the activations or of the weights. `row` is overwritten.
    ///
    /// A row that is not finite becomes zeros with a scale of NaN. A row of A that meets int4 is rounded to 8 bits, and
    /// written as two rows of nibbles.
    pub fn floats(&self, row: &mut [f32], side: Side, geometry: Geometry, out: &mut [u8]) -> Scales {
        // First make the changes of basis that cancel in the product: a gain for each channel, and for integers Hadamard's
        // matrix. `amount` is the row's part along the lead, a direction that is taken out for the host to multiply itself.
        // The row is then rounded with one scale.
        let mut amount = 0.0;
        if let Self::Half { gains: Some(gains) } = self {
            row.iter_mut().zip(&gains[side as usize]).for_each(|(value, gain)| *value *= gain);
        } else if let Self::Rotated { gains, lead } = self {
            rotate(row, &gains[side as usize]);
            amount = lead.as_ref().map_or(0.0, |direction| remove_lead(row, direction));
        }
        // Unlike `max`, `clamp` keeps a NaN.
        let peak = simd::peak(row).clamp(LEAST_PEAK, f32::INFINITY);
        let scale = match (geometry.precision, side) {
            _ if !peak.is_finite() => {
                out.fill(0);
                f32::NAN
            }
            (Precision::Fp16, _) => {
                // The peak is put between 128 and 256, so that sums stay within fp32 and far smaller values are still normal.
                let scale = power_of_two_within(peak) / FP16_PEAK;
                simd::to_fp16(row, scale.recip(), out);
                scale
            }
            (Precision::Int8, _) => {
                simd::to_int8(row, INT8_PEAK / peak, out);
                peak / INT8_PEAK
            }
            // `WHOLE` is this thread's buffer for the row in int8, before it is split.
            (Precision::Int4, Side::A) => with_row(&WHOLE, row.len(), |whole| {
                simd::to_int8(row, int4::MAX_SPLIT / peak, whole);
                int4::split(bytemuck::cast_slice(whole), out);
                peak / int4::MAX_SPLIT
            }),
            (Precision::Int4, Side::B) => int4::quantise(row, peak, geometry, out),
        };
        Scales { scale, lead: amount }
    }

    /// Encodes some columns' weights into `out`, slice after slice, each in the NPU's tiles of weights. A column is a row
    /// of `matrix`. Those beyond its last are padding, which gets zeros and no scale.
    ///
    /// It gives what the host needs to finish their sums: each column's scale, and its part along the lead, if there is
    /// one. That is a direction which the rows of int4 weights have in common. The host takes it out and multiplies it
    /// itself, so that it does not use up their few levels.
    pub fn panel(&self, matrix: Matrix, geometry: Geometry, columns: Range<usize>, out: &mut [u8]) -> Columns {
        let precision = geometry.precision;
        let mut kept = Vec::with_capacity(columns.len());
        with_row(&BYTES, geometry.row_bytes(), |row| {
            for (local, column) in columns.clone().enumerate() {
                if column < matrix.rows {
                    kept.push(self.row(matrix, Side::B, geometry, column, row));
                } else {
                    row.fill(0);
                }
                for slice in geometry.slices() {
                    let bytes = precision.bytes(slice.start)..precision.bytes(slice.end);
                    precision.tile().scatter(local, &row[bytes.clone()], &mut out[bytes.start * columns.len()..]);
                }
            }
        });
        let leads = kept.iter().filter(|_| self.has_lead()).map(|column| column.lead).collect();
        Columns { scales: kept.iter().map(|column| column.scale).collect(), leads }
    }

    /// Adds up a row's partial sums for one panel, and applies the scales of the row and of the columns, into `out`.
    /// Products of the caller's own integers are not scaled, and `out` then gets the bits of int32.
    pub fn finish(&self, partials: Partials, row: Scales, columns: &Columns, out: &mut [f32]) {
        match self {
            Self::Exact => simd::sum_exact(partials, bytemuck::cast_slice_mut(out)),
            Self::Half { .. } => simd::sum_fp32(partials, row.scale, &columns.scales, out),
            Self::Rotated { .. } => {
                simd::sum_int32(partials, row.scale, &columns.scales, out);
                // Add the product along the lead, the direction that was taken out of both operands before they were
                // rounded. Without a lead, `leads` is empty.
                out.iter_mut().zip(&columns.leads).for_each(|(out, amount)| *out += row.lead * amount);
            }
        }
    }
}
