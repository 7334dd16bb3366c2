//! Whether HMX's arithmetic will do for a chunk. If not, the op's group is computed again in another way.
//!
//! What HMX makes of an overflow or a NaN depends on the firmware, so it never meets one. The rows' scaling bounds each sum by the
//! weights, which are looked at before they are multiplied.
//!
//! What rounding has lost is judged by the results. The loss is bounded, and a row is *resolved* once one of its sums lies well
//! above that bound. Tiny weights leave a row unresolved in fp16. So, in either arithmetic, do huge activations whose own weights
//! are tiny, since they leave the other activations few bits.

use super::super::chunk::{Chunk, Segment};
use super::super::float;
use super::Pass;
use super::scaling::ROW_SUM;
use super::weights::{Extent, Rounding};
use crate::hvx::{ALL_LANES, Sums, V, Vector, half_magnitudes, largest_halfword, unroll};
use crate::math::{self, are_counts, int};
use crate::ops::Shortfall;
use crate::ops::row_set::RowSet;
use core::sync::atomic::{AtomicBool, Ordering::Relaxed};
use fastrpc_idl::DataType;
use fastrpc_idl::matmul::{Engine, HMX_TILE_ROWS as ROWS, HMX_TILE_VECTORS as TILE, MAX_CHUNK_ROWS, MAX_TARGETS};
use half::{bf16, f16};

/// In fp16, with room for rounding.
const LARGEST_FLOAT_WEIGHT: f32 = 60_000.0 / ROW_SUM as f32;
/// 256 times the 2^−25 that an operand can lose among fp16's subnormals.
const RESOLUTION: f32 = 1.0 / (1 << 17) as f32;

/// In integers, a stripe's largest weight must be zero or between these. A fine stripe passes through fp16, and has a narrower range.
pub const LEAST_WEIGHT: f32 = 1.0 / (1u64 << 40) as f32;
const LEAST_FINE_WEIGHT: f32 = 1.0 / (1 << 12) as f32;
const LARGEST_WEIGHT: f32 = 32_768.0;
/// Where a pair's largest weight may be zero. Before v79 a scale of zero widens to a number below this.
const AS_GOOD_AS_ZERO: f32 = 1e-30;

/// A pair of stripes is fine if the square of a column's largest bound over its mean bound is above this, on average. Weights from
/// one normal distribution give about 3. It picks an eighth of GPT-2's matrices, and none of SmolLM2's.
const UNEVENNESS: f32 = 5.0;
/// It is fine too if a column's least bound is below this share of its largest, on average: then some blocks get few steps.
const THINNESS: f32 = 1.0 / 16.0;

/// The sums that resolve a row. The usual sum is about 200, and the largest of a row 800. Rounding the weights costs each two or
/// three with 8 bits, and a half with 16, so a row that just passes is as good as the CPU's with one huge activation.
pub const LEAST_COARSE_SUM: u16 = 64;
const LEAST_FINE_SUM: u16 = 16;
/// Where a column's length is that of a few large blocks, small activations there leave the sums small, and cost the CPU nothing.
/// So those sums must be good to about 1% by themselves.
const LEAST_UNEVEN_SUM: u16 = 128;

/// With 8-bit activations, whose own rounding costs a sum two or three units.
pub const LEAST_BYTE_SUM: u16 = 16;

/// How many bits the weights of a pair of stripes get.
pub enum Grain {
    Coarse,
    /// With the least sum that resolves a row.
    Fine(u16),
}

/// What the threads have found out about one chunk.
#[derive(Default)]
pub struct Fit {
    is_beyond: AtomicBool,
    /// Whether some weights had only 8 bits.
    is_coarse: AtomicBool,
    /// Beside float weights: whether some row of activations is [counts](are_counts), and whether some row is not. The CPU
    /// may give exact results for counts, so a chunk that has nothing else goes to HVX.
    has_counts: AtomicBool,
    has_fractions: AtomicBool,
    /// A chunk with both kinds of row goes there only if the weights are counts too. An image's white patches are counts.
    has_counting_weights: AtomicBool,
    /// For each target.
    resolved: [RowSet<{ MAX_CHUNK_ROWS / ROWS }>; MAX_TARGETS],
}

impl Fit {
    /// Tells why HMX's results for a chunk do not stand, if they do not. It is known once all threads have finished.
    ///
    /// They stand if no operand was out of range, and every row is resolved for each target, which is one of the product's
    /// matrices. `Coarse` asks for another try with 16-bit weights, and `Range` for the group's fallback.
    pub fn shortfall(&self, pass: &Pass, chunk: &Chunk) -> Option<Shortfall> {
        let is_resolved = |target: usize| {
            let mut tiles = chunk.segments.iter().flat_map(tiles_of);
            tiles.all(|(tile, rows)| self.resolved[target].contains_all(tile, rows))
        };
        // The share names only the first of a gate's two targets.
        let mut targets = pass.share.parts().map(|(target, ..)| target).chain(pass.gated.then_some(1));
        // Counts are multiples of 1/256. The CPU's results for them may be exact, where HMX's would not be. So HMX will not do
        // if all rows but those of zeros are counts, or if some are and the weights are too.
        let is_counting = self.has_counts.load(Relaxed)
            && (!self.has_fractions.load(Relaxed) || self.has_counting_weights.load(Relaxed));
        if self.is_beyond() || is_counting {
            return Some(Shortfall::Range);
        }
        // Only 16-bit activations have finer weights to try.
        let shortfall = if self.is_coarse.load(Relaxed) && pass.engine == Engine::HmxInteger {
            Shortfall::Coarse
        } else {
            Shortfall::Range
        };
        (!targets.all(is_resolved)).then_some(shortfall)
    }

    /// Keeps HMX from multiplying any more.
    pub fn refuse(&self) {
        self.is_beyond.store(true, Relaxed);
    }

    #[inline(always)]
    pub fn is_beyond(&self) -> bool {
        self.is_beyond.load(Relaxed)
    }

    /// Notes whether each of two rows of activations is all counts, or has other fractions. Counts are multiples of 1/256,
    /// whose products with float weights may be exact on the CPU, and would not be on HMX. A row of zeros is neither.
    #[inline(never)]
    pub fn note_counts(&self, rows: [&[Vector]; 2]) {
        for row in rows {
            if !are_counts(row) {
                self.has_fractions.store(true, Relaxed);
            } else if math::largest_magnitude(row).first() != 0 {
                self.has_counts.store(true, Relaxed);
            }
        }
    }

    /// Refuses HMX if a weight of these stripes is too large for fp16's sums. Quantised weights come with a `rounding`, and
    /// are judged by their scales.
    ///
    /// Gives the least sum that resolves a row, as the bits of an fp16, or `None` if any thread has refused HMX. That sum is
    /// `RESOLUTION`, which is 256 times what an operand can lose among fp16's subnormals, times the most that such a loss is
    /// multiplied by.
    pub fn admit_floats(&self, pass: &Pass, rounding: Option<&Rounding>, stripes: &[&[Vector]]) -> Option<u16> {
        // The most that the rounding errors of one operand are multiplied by in a sum. Each row of activations is scaled so
        // that its magnitudes add up to at most `ROW_SUM`.
        let mut gain = ROW_SUM;
        for stripe in stripes {
            let largest = match (rounding, pass.weight_type) {
                (Some(rounding), _) => greatest(Extent::of(rounding, Some(stripe)).largest),
                (None, DataType::BF16) => bf16::from_bits(largest_halfword(stripe)).to_f32(),
                (None, _) => f16::from_bits(largest_halfword(stripe)).to_f32(),
            };
            if !(..=LARGEST_FLOAT_WEIGHT).contains(&largest) {
                self.refuse();
            }
            // Counts are multiples of 1/256. `has_counts` says that some row of activations is such. If the weights are too,
            // the CPU's result may be exact, and HMX's will not do. Only a stripe's first vector is looked at.
            if self.has_counts.load(Relaxed) && float::start_with_counts(pass.weight_type, stripe) {
                self.has_counting_weights.store(true, Relaxed);
            }
            // The weights' errors are multiplied by at most the row's sum. Those of the activations add up as a random walk.
            // The pass's `width` is its depth, in columns.
            let root_of_depth = 1 << pass.width.ilog2().div_ceil(2);
            gain = gain.max((largest * root_of_depth as f32) as u32);
        }
        (!self.is_beyond()).then(|| f16::from_f32(RESOLUTION * gain as f32).to_bits())
    }

    /// Decides whether the weights of a pair of stripes are fine or coarse on integer HMX, from their extents: the largest,
    /// least and mean bound that the blocks' scales put on each column's weights. They are fine if those are uneven, or if
    /// the caller `wants_fine`, and then come with the least sum that resolves a row.
    ///
    /// A column here is one of HMX's, and so a row of the weights. HMX is refused if any column's largest weight is too large,
    /// or is below `LEAST_WEIGHT` without being as good as zero. Fine weights pass through fp16, so the pair's largest must then
    /// also reach `LEAST_FINE_WEIGHT`, or be as good as zero. Gives `None` if any thread has refused HMX.
    #[inline(never)]
    pub fn admit_integers(&self, [first, second]: [&Extent; 2], wants_fine: bool) -> Option<Grain> {
        const COLUMNS: f32 = 32.0;
        // How far each column is beyond `UNEVENNESS`, and beyond `THINNESS`. Either sum over the columns is positive for a
        // pair that needs 16 bits. Columns of zeros count for neither.
        let excess = |extent: &Extent| {
            let is_zero = extent.largest.magnitude().below(math::float(AS_GOOD_AS_ZERO).cast());
            let spread = (extent.largest * math::reciprocal_above(extent.mean, AS_GOOD_AS_ZERO)).get();
            let thinness = (extent.least * math::reciprocal_above(extent.largest, AS_GOOD_AS_ZERO)).get();
            let uneven = (spread * spread + math::float(-UNEVENNESS)).get();
            [uneven, (math::float(THINNESS) - thinness).get()].map(|excess| is_zero.choose(V::zero(), excess))
        };
        let ([a, b], [c, d]) = (excess(first), excess(second));
        let [uneven, thin] = [(a + c).get(), (b + d).get()].map(V::spread_sum);
        // A sum counts as positive above 1/32, a small margin that is a choice. As integers, the bits of negative floats are
        // below those of any positive one.
        let is_uneven = math::float(1.0 / COLUMNS)
            .cast::<i32>()
            .below(uneven.cast::<i32>().max(thin.cast()))
            .choose(int(1), V::zero());

        let largest = largest_weights(first, second);
        // Reading a vector into a scalar register is slow, so one read brings both: `is_uneven` takes the place of the
        // largest weight's lowest bit.
        let both = (largest.spread_max(ALL_LANES) & int(!1) | is_uneven).first();
        let largest = f32::from_bits(both as u32);
        let is_fine = both & 1 != 0 || wants_fine;
        let is_too_small = is_fine && (AS_GOOD_AS_ZERO..LEAST_FINE_WEIGHT).contains(&largest);
        if !(..LARGEST_WEIGHT).contains(&largest) || is_too_small {
            self.refuse();
        }
        if !is_fine {
            self.is_coarse.store(true, Relaxed);
        }
        let least = if both & 1 != 0 { LEAST_UNEVEN_SUM } else { LEAST_FINE_SUM };
        (!self.is_beyond()).then_some(if is_fine { Grain::Fine(least) } else { Grain::Coarse })
    }

    /// Refuses a pair of stripes that cannot be rounded for 8-bit activations.
    #[inline(never)]
    pub fn admit_bytes(&self, [first, second]: [&Extent; 2]) {
        if !(..LARGEST_WEIGHT).contains(&greatest(largest_weights(first, second).cast())) {
            self.refuse();
        }
    }

    /// Notes which of a segment's rows are resolved, because one stripe's `sums` for them reach `least`. `target` says
    /// which of the product's matrices the stripe is of. The first stripe mostly resolves all rows. Says whether all were
    /// resolved before this call.
    #[inline(never)]
    pub fn note(&self, (target, segment): (usize, &Segment), sums: &Sums, least: u16, thread: usize) -> bool {
        const USUAL_THREADS: usize = 6;
        let mut was_resolved = true;
        // The threads get their first sums at about one time. Each starts at a tile of its own, and then mostly finds that
        // the others have done the rest.
        let count = segment.rows.div_ceil(ROWS);
        let start = (thread * count.div_ceil(USUAL_THREADS)).min(count);
        for index in (start..count).chain(0..start) {
            let (tile, rows) = tile_of(segment, index);
            if !self.resolved[target].contains_all(tile, rows) {
                self.resolved[target].insert_all(tile, rows_that_reach(&sums.skip_rows(index * ROWS), least, rows));
                was_resolved = false;
            }
        }
        was_resolved
    }
}

/// Gives the bits of the largest weight in each lane of two stripes, where a lane is one row of weights. A row that is not
/// zero, but too small to be scaled to integers, gets infinity's, so that the caller finds it out of range.
#[inline(always)]
fn largest_weights(first: &Extent, second: &Extent) -> V<i32> {
    let of = |extent: &Extent| {
        let bits = extent.largest.magnitude();
        let unless_zero =
            bits.below(math::float(AS_GOOD_AS_ZERO).cast()).choose(bits, math::float(f32::INFINITY).cast());
        bits.below(math::float(LEAST_WEIGHT).cast()).choose(unless_zero, bits)
    };
    of(first).max(of(second))
}

/// The greatest magnitude in any lane.
fn greatest(values: V<f32>) -> f32 {
    f32::from_bits(values.magnitude().spread_max(ALL_LANES).first() as u32)
}

/// A segment's tile with that `index`: its number in the chunk, and a bit for each of the rows that it has.
#[inline(always)]
fn tile_of(segment: &Segment, index: usize) -> (usize, u32) {
    (segment.first_row / ROWS + index, u32::MAX >> (ROWS * (index + 1)).saturating_sub(segment.rows))
}

fn tiles_of(segment: &Segment) -> impl Iterator<Item = (usize, u32)> {
    (0..segment.rows.div_ceil(ROWS)).map(|index| tile_of(segment, index))
}

/// A bit for each of a tile's `wanted` rows that is resolved: the magnitude of a sum is at least `least`, or its
/// activations were all zero. Other rows may have one too. For sums in fp16, `least` is the bits of an fp16.
#[inline(never)]
fn rows_that_reach(sums: &Sums, least: u16, wanted: u32) -> u32 {
    /// So many vectors go at once, each with a pair of rows.
    const WAYS: usize = 8;
    let least = V::<i16>::splat(least as i16);
    let mut found = V::<i16>::zero(); // A word has a halfword for each row of a pair, which gathers a bit per pair.
    let mut bit = V::<i16>::splat(1);
    for pairs in sums.tiles[..TILE].as_chunks::<WAYS>().0 {
        let mut magnitudes = *pairs;
        if sums.is_integer {
            unroll!(way < WAYS => magnitudes[way] = pairs[way].cast::<i16>().magnitudes().cast());
        } else {
            unroll!(way < WAYS => magnitudes[way] = half_magnitudes(pairs[way]).cast());
        }
        unroll!(way < WAYS => {
            found = found | magnitudes[way].cast::<i16>().below(least).choose(V::zero(), bit);
            bit = bit + bit;
        });
    }
    let reached = interleave_halves(found.cast::<i32>().spread_or().first() as u32);
    if wanted & !reached == 0 { reached } else { reached | rows_of_zeros(sums) }
}

/// Interleaves a word's two halves: bit `n` of the low one goes to bit `2n`, and bit `n` of the high one to bit `2n + 1`.
#[inline(always)]
fn interleave_halves(word: u32) -> u32 {
    // Each round exchanges the middle quarters of pieces that are half as long as those of the round before.
    [(8, 0x0000_ff00), (4, 0x00f0_00f0), (2, 0x0c0c_0c0c), (1, 0x2222_2222)].into_iter().fold(
        word,
        |word, (apart, second_quarters)| {
            let difference = (word ^ (word >> apart)) & second_quarters;
            word ^ difference ^ (difference << apart)
        },
    )
}

/// Gives a bit for each of the first tile's rows whose scale is zero, which means that its activations all were. In fp16 with
/// no norm, a row also counts as such if its magnitudes add up to less than fp32's least normal number.
#[inline(never)]
fn rows_of_zeros(sums: &Sums) -> u32 {
    let mut found = V::<i32>::zero();
    let mut bit = int(1);
    for scale in sums.scales.iter().take(ROWS) {
        found = scale.cast::<i32>().equals(V::zero()).choose(found | bit, found);
        bit = bit + bit;
    }
    found.spread_or().first() as u32
}
