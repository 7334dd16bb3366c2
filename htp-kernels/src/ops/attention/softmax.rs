//! The softmax of a pair of rows, block by block.
//!
//! A block is weighed against its own greatest score, and then merged into the state. Each maximum is rounded up to a whole ln 2, so
//! rescaling is by a power of two and adds no error however long the cache is. Sums are fp32, and add the very weights that meet the
//! values.
//!
//! Weights, and all sums of them, are [`LIFT`] times too large. That keeps those that matter out of fp16's subnormals.

use super::product::Tile;
use super::scores::{HIDDEN, NATURAL, Peak, compress};
use crate::hmx::SHRINKAGE_BITS;
use crate::hvx::{Q, V, Vector, unroll};
use crate::math::{self, float, int};
use fastrpc_idl::attention::STATISTICS;
use fastrpc_idl::matmul::HMX_TILE_VECTORS as TILE;
use half::f16;

/// Steps of a long score in ln 2.
pub const UNIT: f32 = 1024.0;
/// The maximum before any score.
pub const NONE: i32 = -1 << 30;
/// The weight of a score that is its maximum.
pub const LIFT: f32 = (1 << SHRINKAGE_BITS) as f32;
/// How far below its maximum a long score has no weight left.
const REACH: i16 = (15 + SHRINKAGE_BITS as i16) * UNIT as i16;

/// Both maxima, as long scores, and both sums lane by lane.
pub type Statistics = [Vector; STATISTICS];

/// For each of the two rows, what a block's sums of values are multiplied by; then the same for those of the blocks before.
pub type Factors = [Vector; STATISTICS];

/// The statistics of two rows with these sinks, before any block.
#[inline(always)]
pub fn start(sinks: Option<[V<f32>; 2]>) -> Statistics {
    let Some(sinks) = sinks else { return [int(NONE).cast(), int(NONE).cast(), V::zero(), V::zero()] };
    let scores = sinks.map(|sink| compress(math::product(sink, float(NATURAL))));
    let tops = scores.map(round_up);
    let gaps = V::<i16>::saturate(scores[0] - tops[0], scores[1] - tops[1]);
    let sums =
        math::exp2_to_half(gaps + V::<i16>::splat(REACH)).widen().map(|weight| (weight * float(1.0 / 32.0)).get());
    [tops[0].cast(), tops[1].cast(), sums[0].cast(), sums[1].cast()]
}

#[inline(always)]
pub fn round_up(score: V<i32>) -> V<i32> {
    (score.min(int(i32::MAX - 1023)) + int(1023)) & int(!1023)
}

/// Turns `scores` into `weights`, and each pair's peak into its statistics. Each row of tiles has so many `stripes`.
#[inline(never)]
pub fn weigh(scores: &[Tile], stripes: usize, peaks: &mut [Peak], weights: &mut [Tile]) {
    let short = V::<i16>::splat;
    for (pair, peak) in peaks.iter_mut().enumerate() {
        let (row_of_tiles, at) = (pair / TILE * stripes..(pair / TILE + 1) * stripes, pair % TILE);
        let (top, is_short) = (peak[2].cast::<i16>(), peak[3].cast::<i16>());
        let reach = short(REACH / 2).blend(short(REACH), is_short);
        let weight = |scores: &Tile| {
            let score = scores[at].cast::<i16>();
            let height = score.equals(short(HIDDEN)).choose(V::zero(), reach.saturating_sub_unsigned(top - score));
            math::exp2_to_half(height + (height & is_short))
        };
        let mut sums = [V::<f32>::zero(); 2];
        // Four stripes fill the packets better than two.
        macro_rules! in_groups {
            ($ways:literal, $scores:expr, $weights:expr) => {{
                let (scores, other_scores) = $scores.as_chunks::<$ways>();
                let (weights, other_weights) = $weights.as_chunks_mut::<$ways>();
                for (scores, weights) in scores.iter().zip(weights) {
                    let mut all = [V::<f16>::zero(); $ways];
                    unroll!(way < $ways => all[way] = weight(&scores[way]));
                    unroll!(way < $ways => weights[way][at] = all[way].cast());
                    let mut terms = all[0].to_q();
                    unroll!(way < $ways - 1 => {
                        let [even, odd] = all[way + 1].to_q();
                        terms = [terms[0] + even, terms[1] + odd];
                    });
                    sums = [0, 1].map(|row| (terms[row] + sums[row]).get());
                }
                (other_scores, other_weights)
            }};
        }
        let (scores, weights) = in_groups!(4, scores[row_of_tiles.clone()], weights[row_of_tiles]);
        in_groups!(2, scores, weights);
        [peak[2], peak[3]] = sums.map(V::cast);
    }
}

/// Merges a block's statistics into the `running` ones, and replaces them with their [`Factors`].
#[inline(never)]
pub fn merge(running: &mut [Statistics], block: &mut [Statistics]) {
    for (running, block) in running.iter_mut().zip(block) {
        let (before, own) = (*running, *block);
        let [even, odd] = [0, 1].map(
            #[inline(always)]
            |row| {
                let top = before[row].cast::<i32>().max(own[row].cast());
                let factors = [before[row], own[row]].map(|lower| {
                    let halvings = top.saturating_sub(lower.cast()).shift_right((UNIT as u32).ilog2());
                    (int(127) - halvings).max(V::zero()).shift_left(23).cast::<f32>()
                });
                let sum = (before[2 + row].cast() * factors[0] + own[2 + row].cast() * factors[1]).get();
                [top.cast(), sum.cast(), factors[0].cast(), factors[1].cast()]
            },
        );
        *running = [even[0], odd[0], even[1], odd[1]];
        *block = [even[3], odd[3], even[2], odd[2]];
    }
}

/// Rescales a pair's sums of values, and adds a block's `terms`, which `scale` does the same for.
#[inline(always)]
pub fn accumulate<T>(factors: &Factors, terms: &[T], scale: impl Fn(&T) -> [Q; 2], sums: &mut [[Vector; 2]]) {
    let factors = [factors[2].cast::<f32>(), factors[3].cast()];
    for (terms, sums) in terms.as_chunks::<2>().0.iter().zip(sums.as_chunks_mut::<2>().0) {
        *sums = [0, 1].map(
            #[inline(always)]
            |stripe| {
                let terms = scale(&terms[stripe]);
                [0, 1].map(|row| (sums[stripe][row].cast() * factors[row] + terms[row]).get().cast())
            },
        );
    }
}

/// What the sums of values of up to 32 rows are finally multiplied by, a row to a lane. One with nothing unmasked gives zeros.
#[inline(never)]
pub fn shares(statistics: &[Statistics]) -> V<f32> {
    // Each transposition and sum trades lanes of one row for lanes of several.
    let join = |four: [V<f32>; 4], bytes| {
        let [a, b, c, d] = V::transpose(four, bytes);
        ((a + b) + (c + d)).get()
    };
    let (mut fours, last) = ([V::zero(); 8], statistics.len() - 1);
    unroll!(four < 8 => if 2 * four <= last {
        let [first, second] = [&statistics[2 * four], &statistics[last.min(2 * four + 1)]];
        fours[four] = join([first[2].cast(), first[3].cast(), second[2].cast(), second[3].cast()], 4);
    });
    let [a, b, c, d, e, f, g, h] = fours;
    let [low, high] = join([a, b, c, d], 16).exchange(join([e, f, g, h], 16), 64);
    let totals = (low + high).get();
    // The greatest weight is at least half of `LIFT`.
    totals.below(float(LIFT / 64.0)).choose(V::zero(), math::reciprocal(totals))
}
