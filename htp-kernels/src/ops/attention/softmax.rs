//! The softmax of a *band*, block by block. A band is the 32 rows of a row of tiles.
//!
//! A block is weighed against its own greatest score, and then merged into the state. Each maximum is rounded up to a whole ln 2, so
//! rescaling is by a power of two and adds no error however long the cache is. The totals add the very weights that meet the
//! values: on HMX, they are the product with a stripe of ones.
//!
//! Weights, and all sums of them, are [`LIFT`] times too large. That keeps those that matter out of fp16's subnormals.

use super::long::{NATURAL, compress};
use super::product::Tile;
use crate::hmx::FULL_SHRINKAGE_BITS;
use crate::hvx::{self, V, Vector, fence};
use crate::math::{self, float, int};
use fastrpc_idl::attention::{QUAD, STATISTICS};
use fastrpc_idl::matmul::HMX_TILE_VECTORS as TILE;
use half::f16;

/// The steps of a long score in one ln 2.
pub const UNIT: f32 = 1024.0;
/// The maximum before any score.
pub const NONE: i32 = -1 << 30;
/// The weight of a score that is its maximum.
pub const LIFT: f32 = (1 << FULL_SHRINKAGE_BITS) as f32;
/// How far below its maximum a long score has no weight left. It takes 15 halvings to bring 1 below fp16's normal
/// numbers, and the rest undo [`LIFT`].
pub const REACH: i16 = (15 + FULL_SHRINKAGE_BITS as i16) * UNIT as i16;

const F32_BIAS: i32 = 127;
const F32_FRACTION_BITS: u32 = 23;

/// A number for each row of a band: a vector for the even rows and one for the odd, in which lane `n` belongs to pair `n`.
pub type ByRow<T> = [V<T>; 2];

/// The maxima of a band as long scores, and then its totals of weights, both [by row](ByRow).
pub type Statistics = [Vector; STATISTICS];

/// What a band's scores in a block are weighed against.
pub struct Peaks {
    /// Each row's greatest score, as a long one that is rounded up.
    pub tops: ByRow<i32>,
    /// The halfword that stands for a score with no weight left. Word `n` has those of pair `n`.
    pub floors: V<i16>,
    /// In the same layout, how many fraction bits a row's halfwords have less than a long score.
    pub shifts: V<i16>,
}

/// What a band's sums of values are multiplied by in a merge.
pub struct Factors {
    /// The factors of the block's sums.
    pub own: ByRow<f32>,
    /// The factors of the sums of the blocks before.
    pub earlier: ByRow<f32>,
}

/// `all`, but with `one` in the lane of a pair.
#[inline(always)]
pub fn with_lane<T>(all: V<T>, pair: usize, one: V<T>) -> V<T> {
    V::<i32>::LANES.equals(int(pair as i32)).choose(one, all)
}

/// Finds the greatest halfword in each row of a tile. Word `n` gets those of pair `n`.
///
/// `signed` turns a vector into signed halfwords that are in the right order.
#[inline(always)]
pub fn greatest_by_pair(tile: &Tile, signed: impl Fn(Vector) -> V<i16>) -> V<i16> {
    // The tile's 16 vectors are reduced to one. Each join takes the greater of neighbouring pieces of `bytes`, and
    // interleaves the outcomes of two vectors. The pieces double from 4 bytes to 32.
    let join = |first: V<i16>, second: V<i16>, bytes: usize| {
        let [even, odd] = first.exchange(second, bytes);
        even.max(odd)
    };
    let join_four = |[a, b, c, d]: [V<i16>; 4], bytes: usize| join(join(a, b, bytes), join(c, d, bytes), 2 * bytes);
    let fours = [0, 1, 2, 3].map(
        #[inline(always)]
        |four| join_four(tile.as_chunks().0[four].map(&signed), 4),
    );
    let halves = join_four(fours, 16);
    // Each pair is left with two words, half a vector apart.
    halves.max(halves.rotate(4 * TILE))
}

/// Gives the statistics of a band before any block: the maxima of its even and its odd rows, and then their totals. Without
/// `sinks` there is no maximum and no total yet. A sink counts as one score that has no value. The maxima are long scores,
/// to which `NATURAL` converts.
#[inline(always)]
pub fn start(sinks: Option<ByRow<f32>>) -> Statistics {
    let Some(sinks) = sinks else { return [int(NONE).cast(), int(NONE).cast(), V::zero(), V::zero()] };
    let scores = sinks.map(|sink| compress(math::product(sink, float(NATURAL))));
    let tops = scores.map(round_up);
    // The total is the sink's own weight. That is worked out from its height above the score at which no weight is left,
    // which lies `REACH` below the maximum. The gaps, `REACH` and the argument of `exp2_to_half` are all in 1024ths of ln 2,
    // as long scores are.
    let gaps = V::<i16>::saturate(scores[0] - tops[0], scores[1] - tops[1]);
    let totals = math::exp2_to_half(gaps + V::<i16>::splat(REACH)).widen();
    [tops[0].cast(), tops[1].cast(), totals[0].cast(), totals[1].cast()]
}

/// Rounds long scores up to a whole ln 2, without overflow.
#[inline(always)]
pub fn round_up(score: V<i32>) -> V<i32> {
    const FRACTION: i32 = UNIT as i32 - 1;
    (score.min(int(i32::MAX - FRACTION)) + int(FRACTION)) & int(!FRACTION)
}

/// Turns the `scores` of a band's first so many `pairs` into `weights`.
#[inline(always)]
pub fn weigh(scores: &[Tile], pairs: usize, peaks: &Peaks, weights: &mut [Tile]) {
    hvx::weigh_quads(scores, pairs.div_ceil(QUAD), [&peaks.floors, &peaks.shifts], weights);
}

/// A band's totals, from HMX's shrunk product of its weights with ones. Every column of that has them.
#[inline(never)]
pub fn totals_of_product(tile: &Tile) -> ByRow<f32> {
    let lift = V::<i16>::splat(f16::from_f32_const(LIFT).to_bits() as i16);
    greatest_by_pair(tile, V::cast).cast::<f16>().widening_mul(lift.cast()).map(|total| total.get())
}

/// Adds up each row of the softmax's `weights` on HVX, for a band's first so many `pairs`. The tiles come in twos, as
/// positions go in groups of 64. Gives a vector for the even rows and one for the odd, in which lane `n` belongs to pair `n`.
#[inline(never)]
pub fn totals_of_weights(weights: &[Tile], pairs: usize) -> ByRow<f32> {
    let mut totals = [V::zero(); 2];
    for pair in 0..pairs.min(TILE) {
        let mut sums = [V::<f32>::zero(); 2];
        for [first, second] in weights.as_chunks().0 {
            let [first, second] = [first, second].map(|tile| tile[pair].cast::<f16>().to_q());
            sums = [0, 1].map(|row| (first[row] + second[row] + sums[row]).get());
            fence();
        }
        totals = [0, 1].map(|row| with_lane(totals[row], pair, sums[row].spread_sum()));
    }
    totals
}

/// Merges a block's statistics into the `running` ones, and gives the factors that bring both sums of values to the new
/// maxima.
///
/// Both have the maxima of the even and the odd rows in vectors 0 and 1, and their totals of weights in vectors 2 and 3. A
/// maximum is a long score that is a whole number of ln 2, or `UNIT`s, so each factor is a power of two.
#[inline(never)]
pub fn merge(running: &mut Statistics, block: &Statistics) -> Factors {
    let before = *running;
    let own = *block;
    let [even, odd] = [0, 1].map(
        #[inline(always)]
        |row| {
            let top = before[row].cast::<i32>().max(own[row].cast());
            let factors = [before[row], own[row]].map(|lower| {
                let halvings = top.saturating_sub(lower.cast()).shift_right((UNIT as u32).ilog2());
                // 2^−halvings, made as an exponent field. Beyond fp32's range the field is 0, and so is the factor.
                (int(F32_BIAS) - halvings).max(V::zero()).shift_left(F32_FRACTION_BITS).cast::<f32>()
            });
            let total = (before[2 + row].cast() * factors[0] + own[2 + row].cast() * factors[1]).get();
            (top.cast(), total.cast(), factors)
        },
    );
    let (even_top, even_total, [even_earlier, even_own]) = even;
    let (odd_top, odd_total, [odd_earlier, odd_own]) = odd;
    *running = [even_top, odd_top, even_total, odd_total];
    Factors { own: [even_own, odd_own], earlier: [even_earlier, odd_earlier] }
}

/// What a band's sums of values are finally multiplied by: one over each row's total, from the last two vectors of its
/// `statistics`. A row with nothing unmasked gives zeros.
#[inline(never)]
pub fn shares(statistics: &Statistics) -> ByRow<f32> {
    // A band has pairs for only half of the lanes, so one reciprocal serves both rows.
    let [totals, _] = statistics[2].cast::<f32>().exchange(statistics[3].cast(), 4 * TILE);
    // The greatest weight is at least half of `LIFT`, so a total far below that is of a row that has seen nothing.
    let shares = totals.below(float(LIFT / 64.0)).choose(V::zero(), math::reciprocal(totals));
    [shares, shares.rotate(4 * TILE)]
}
