//! The running softmax of a pair of rows.
//!
//! Scores become integers, in 1024ths of ln 2. A row's running maximum is rounded up to a whole ln 2, so rescaling is by a
//! power of two and adds no error however long the cache is. Sums are fp32, and add the very weights that meet the values.

use crate::hvx::{V, Vector};
use crate::math::{self, float, int};
use fastrpc_idl::attention::STATISTICS;
use half::f16;

const UNIT: f32 = 1024.0;
/// Takes a score in natural units to an integer.
const NATURAL: f32 = UNIT * core::f32::consts::LOG2_E;
/// The maximum before any score.
const NONE: i32 = -1 << 30;
/// −∞ in a mask.
pub const MASKED: i16 = f16::NEG_INFINITY.to_bits() as i16;

/// Both maxima, both sums lane by lane, and both slopes in the layout of a tile.
pub type Statistics = [Vector; STATISTICS];

/// The statistics of two rows with these slopes and sinks, before any block.
#[inline(always)]
pub fn start(slopes: [V<f32>; 2], sinks: Option<[V<f32>; 2]>) -> Statistics {
    let slopes = crate::hvx::Q::narrow(slopes[0] * float(NATURAL), slopes[1] * float(NATURAL)).cast();
    let Some(sinks) = sinks else { return [int(NONE).cast(), int(NONE).cast(), V::zero(), V::zero(), slopes] };
    let scores = sinks.map(|sink| (sink.max(float(-1e5)).min(float(1e5)) * float(NATURAL)).get().truncate());
    let tops = scores.map(round_up);
    let weights = math::exp2_to_half(V::<i16>::saturate(scores[0] - tops[0], scores[1] - tops[1])).widen();
    let sums = weights.map(|weight| (weight * float(1.0 / 32.0)).get().cast());
    [tops[0].cast(), tops[1].cast(), sums[0], sums[1], slopes]
}

#[inline(always)]
fn round_up(score: V<i32>) -> V<i32> {
    (score.min(int(i32::MAX - 1023)) + int(1023)) & int(!1023)
}

/// Turns `scores` into `weights`, every 16th vector, and gives the factors by which each row's earlier sums shrink.
#[inline(never)]
pub fn advance(
    statistics: &mut Statistics,
    scores: &mut [[Vector; 2]],
    masks: [&[Vector]; 2],
    [cap, inverse_cap]: [f32; 2],
    weights: &mut [Vector],
) -> [V<f32>; 2] {
    if cap.to_bits() != 0 {
        for score in scores.as_flattened_mut() {
            *score = (math::tanh((score.cast() * float(inverse_cap)).get()) * float(cap)).get().cast();
        }
    }
    let [even_top, odd_top, even_sum, odd_sum, slopes] = *statistics;
    let earlier = [even_top.cast::<i32>(), odd_top.cast()];
    let (mut tops, lowest) = (earlier, V::<i16>::splat(f16::MIN.to_bits() as i16));
    let groups = scores.as_chunks_mut::<2>().0.iter_mut().zip(masks[0].iter().zip(masks[1]));
    for ((scores, (even, odd)), weights) in groups.zip(weights.chunks_mut(32)) {
        let masks = even.zip_halfwords(*odd);
        for stripe in 0..2 {
            // The weights' place keeps the mask until they are known.
            weights[16 * stripe] = masks[stripe];
            let biases = masks[stripe].cast::<i16>().min_unsigned(lowest).cast::<f16>().widening_mul(slopes.cast());
            for row in 0..2 {
                let score = (scores[stripe][row].cast() * float(UNIT) + biases[row]).get().truncate();
                (scores[stripe][row], tops[row]) = (score.cast(), tops[row].max(score));
            }
        }
    }
    let tops = tops.map(|top| round_up(top.spread_max(4)));
    let factors = [0, 1].map(|row| {
        let halvings = tops[row].saturating_sub(earlier[row]).shift_right(10);
        (int(127) - halvings).max(V::zero()).shift_left(23).cast::<f32>()
    });
    let mut sums = [(even_sum.cast() * factors[0]).get(), (odd_sum.cast() * factors[1]).get()];
    for ([even, odd], weights) in scores.iter().zip(weights.iter_mut().step_by(16)) {
        let gaps =
            V::<i16>::saturate(even.cast::<i32>().saturating_sub(tops[0]), odd.cast::<i32>().saturating_sub(tops[1]));
        let both = weights.cast::<i16>().equals(V::<i16>::splat(MASKED)).choose(V::zero(), math::exp2_to_half(gaps));
        let [even, odd] = both.to_q();
        (*weights, sums) = (both.cast(), [(even + sums[0]).get(), (odd + sums[1]).get()]);
    }
    *statistics = [tops[0].cast(), tops[1].cast(), sums[0].cast(), sums[1].cast(), slopes];
    factors
}

/// What a row's sums of values are finally multiplied by. A row with nothing unmasked gives zeros.
#[inline(always)]
pub fn share(statistics: &Statistics, row: usize) -> V<f32> {
    // The greatest weight is at least a half.
    let total = statistics[2 + row].cast::<f32>().spread_sum();
    total.below(float(1.0 / 64.0)).choose(V::zero(), math::reciprocal(total))
}
