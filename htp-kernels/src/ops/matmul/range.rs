//! Whether a product fits fp16, which HMX works in. One that does not is done again on HVX.
//!
//! What HMX makes of an overflow or a NaN depends on the firmware, so it never meets one. Each row of activations is scaled
//! so that its magnitudes add up to less than [`ROW_SUM`]. No result then overflows if no weight is above [`LARGEST_WEIGHT`],
//! which is looked at before the weights are multiplied.
//!
//! Underflow is judged by the results. An operand among fp16's subnormals is off by up to 2^−25, and what that does to a sum
//! is bounded. A row is *resolved* once one of its results lies well above that bound. Tiny weights leave a row unresolved,
//! and so do huge activations whose own weights are tiny, since they push the other activations into the subnormals.

use super::chunk::Chunk;
use super::{Pass, float};
use crate::hvx::{Q, V, Vector, fence, largest_halfword, unroll};
use crate::math::{abs, are_counts, float, int};
use crate::ops::row_set::RowSet;
use core::sync::atomic::{AtomicBool, Ordering::Relaxed};
use fastrpc_idl::DataType;
use fastrpc_idl::matmul::{HMX_TILE_VECTORS as TILE, MAX_CHUNK_ROWS, MAX_TARGETS};
use half::{bf16, f16};
use htp_formats::{Format, with_format};

/// The sum is at least half of this. Even in a row of 16,384 values, the usual one is then 100 times fp16's least normal number.
const ROW_SUM: u32 = 256;
/// With room for rounding.
const LARGEST_WEIGHT: f32 = 60_000.0 / ROW_SUM as f32;
/// 256 times the most that an operand loses among the subnormals.
const RESOLUTION: f32 = 1.0 / (1 << 17) as f32;

const FRACTION_BITS: u32 = 23;
const EXPONENT_MASK: i32 = 0xff << FRACTION_BITS;
/// The bits of 2^127. Before v79, an infinity in a sum is only a number that makes it about twice that.
const HUGE: i32 = 254 << FRACTION_BITS;
/// The bits of 2^−100. It keeps a row's scale and the inverse of that normal, when the row is all but zero.
const TINY: i32 = 27 << FRACTION_BITS;

/// What the threads have found out about one chunk.
#[derive(Default)]
pub struct Fit {
    is_beyond: AtomicBool,
    /// Beside float weights: whether some row of activations is [counts](are_counts), and whether some row is not. The CPU
    /// multiplies counts exactly, so a chunk that has nothing else goes to HVX.
    has_counts: AtomicBool,
    has_fractions: AtomicBool,
    /// A chunk with both kinds of row goes there only if the weights are counts too. An image's white patches are counts.
    has_counting_weights: AtomicBool,
    /// For each target.
    resolved: [RowSet<{ MAX_CHUNK_ROWS / 32 }>; MAX_TARGETS],
}

/// The powers of two that take a row into fp16's range and back.
pub struct RowScale {
    down: V<f32>,
    pub up: V<f32>,
    /// Clear if the row is not finite, so that HMX gets zeros.
    keep: Vector,
}

impl RowScale {
    /// Also gives the sum's exponent, as the bits of a float. The row has a multiple of 4 vectors.
    #[inline(always)]
    fn of(row: &[Vector]) -> (Self, V<i32>) {
        let add = |sum: V<f32>, four: &[Vector; 4]| {
            let [a, b, c, d] = four.map(|values| abs(values.cast()));
            (a + b + (c + d) + sum).get()
        };
        // Before v79 the lanes' sums differ in their last bit, which could give them different exponents.
        let sum = row.as_chunks().0.iter().fold(V::zero(), add).spread_sum().spread(0);
        let power = sum.cast() & int(EXPONENT_MASK);
        let up = power.max(int(TINY)) - int((ROW_SUM.ilog2() as i32 - 1) << FRACTION_BITS);
        // Exponents of reciprocals add up to twice the bias.
        let down = int(254 << FRACTION_BITS) - up;
        let keep = (power - int(HUGE)).shift_right(31).cast();
        (Self { down: down.cast(), up: up.cast(), keep }, power)
    }

    #[inline(always)]
    pub fn lower(&self, values: Vector) -> Q {
        (values & self.keep).cast::<f32>() * self.down
    }
}

impl Fit {
    /// Whether HMX's results stand. It is known once all threads have finished.
    pub fn holds(&self, pass: &Pass, chunk: &Chunk) -> bool {
        let is_resolved = |target: usize| {
            let tiles = chunk.segments.iter().flat_map(|segment| tiles_of(segment.first_row, segment.rows));
            tiles.into_iter().all(|(tile, rows)| self.resolved[target].contains_all(tile, rows))
        };
        let mut targets = pass.share.parts().map(|(target, ..)| target).chain(pass.gated.then_some(1));
        let is_counting = self.has_counts.load(Relaxed)
            && (!self.has_fractions.load(Relaxed) || self.has_counting_weights.load(Relaxed));
        !self.is_beyond.load(Relaxed) && !is_counting && targets.all(is_resolved)
    }

    /// The scales of two rows of fp32, the first of which is `first_row`.
    #[inline(always)]
    pub fn scale_rows(&self, pass: &Pass, first_row: usize, rows: [&[Vector]; 2]) -> [RowScale; 2] {
        let (even, even_power) = RowScale::of(rows[0]);
        let (odd, odd_power) = RowScale::of(rows[1]);
        // One trip to the scalar core brings both, as their low halves are empty.
        let both = (even_power | odd_power.shift_right(16)).first();
        let powers = [both & EXPONENT_MASK, both << 16];
        let may_be_counts = pass.tiles.is_none();
        if powers[0].max(powers[1]) >= HUGE || powers[0].min(powers[1]) == 0 || may_be_counts {
            self.note_rows(first_row, rows, powers, may_be_counts);
        }
        [even, odd]
    }

    #[cold]
    fn note_rows(&self, first_row: usize, rows: [&[Vector]; 2], powers: [i32; 2], may_be_counts: bool) {
        for ((row, values), power) in (first_row..).zip(rows).zip(powers) {
            match power {
                0 => self.resolved.iter().for_each(|resolved| resolved.insert(row)),
                HUGE.. => self.is_beyond.store(true, Relaxed),
                _ if may_be_counts && are_counts(values) => self.has_counts.store(true, Relaxed),
                _ => self.has_fractions.store(true, Relaxed),
            }
        }
    }

    /// If HMX may multiply by these stripes, and that is still of any use: the least result that resolves a row.
    pub fn admit_weights(&self, pass: &Pass, stripes: &[Vector]) -> Option<f16> {
        let largest = match (pass.tiles, pass.weights.data_type) {
            (Some(tiles), _) => with_format!(tiles, F => largest_in_tiles::<F>(stripes)),
            (None, DataType::BF16) => bf16::from_bits(largest_halfword(stripes)).to_f32(),
            (None, _) => f16::from_bits(largest_halfword(stripes)).to_f32(),
        };
        if !(..=LARGEST_WEIGHT).contains(&largest) {
            self.is_beyond.store(true, Relaxed);
        }
        if self.has_counts.load(Relaxed) && float::start_with_counts(pass.weights.data_type, stripes) {
            self.has_counting_weights.store(true, Relaxed);
        }
        // The weights' errors are multiplied by at most the row's sum. Those of the activations add up as a random walk.
        let root_of_depth = 1 << pass.width.ilog2().div_ceil(2);
        let gain = (largest * root_of_depth as f32) as u32;
        (!self.is_beyond.load(Relaxed)).then(|| f16::from_f32(RESOLUTION * gain.max(ROW_SUM) as f32))
    }

    /// Takes note of the rows that some `results` of a target resolve. The first stripe mostly does that for all.
    #[inline(never)]
    pub fn note_results(&self, target: usize, first_row: usize, rows: usize, results: &[Vector], least: f16) {
        for ((tile, rows), results) in tiles_of(first_row, rows).zip(results.as_chunks().0) {
            if !self.resolved[target].contains_all(tile, rows) {
                self.resolved[target].insert_all(tile, rows_that_reach(results, least));
            }
        }
    }
}

/// For each tile of some rows, which start a tile: its number, and a bit for each of the rows that it has.
fn tiles_of(first_row: usize, rows: usize) -> impl Iterator<Item = (usize, u32)> {
    (0..rows.div_ceil(32)).map(move |tile| (first_row / 32 + tile, u32::MAX >> (32 * (tile + 1)).saturating_sub(rows)))
}

/// A bit for each row of a tile that has a magnitude of at least `least`.
#[inline(never)]
fn rows_that_reach(tile: &[Vector; TILE], least: f16) -> u32 {
    // Each word has a halfword for each row of a pair. Both are compared in the high half.
    let least = int(i32::from(least.to_bits()) << 16);
    let (mut found, mut bit) = (V::<i32>::zero(), int(1));
    for pair in tile {
        for halves in [pair.cast::<i32>().shift_left(16), pair.cast()] {
            found = halves.cast::<f32>().magnitude().below(least).choose(found, found | bit);
            bit = bit + bit;
        }
    }
    found.spread_or().first() as u32
}

/// A bound on the weights' magnitudes, from their scales.
#[inline(never)]
fn largest_in_tiles<F: Format>(stripes: &[Vector]) -> f32 {
    let (mut scale, mut min) = (V::<i32>::zero(), V::<i32>::zero());
    let mut rest = stripes;
    while let Some((step, after)) = rest.split_at_checked(F::VECTORS) {
        unroll!(pair < F::PAIRS => unroll!(half < 2 => {
            unroll!(group < F::GROUPS => {
                let scales = F::scales(step, 2 * pair + half, group);
                scale = scale.max(scales.scale.get().magnitude());
                min = min.max(scales.min.cast::<f32>().magnitude());
            });
            if F::PAIRS > 1 && half == 1 {
                fence();
            }
        }));
        // If the compiler can count the steps, it overlaps them, and for that copies a scale and a minimum as qfloats.
        rest = if F::MINS { core::hint::black_box(after) } else { after };
    }
    let bound = (scale.cast::<f32>() * float(F::LARGEST_CODE.into()) + min.cast()).get().magnitude();
    f32::from_bits(bound.spread_max(4).first() as u32)
}
