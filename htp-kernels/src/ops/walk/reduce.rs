//! Kernels that reduce along rows. A row that is wider than a tile has its running values in the private vectors.

use super::{Place, Tile};
use crate::hvx::{ALL_LANES, LANE_BYTES, V, Vector, fence, fill_from, zero_from};
use crate::math::{self, float, int};
use crate::{CHIP, ieee};
use fastrpc_idl::VECTOR_BYTES;

type F = V<f32>;

/// The columns in a vector.
const LANES: usize = 32;

/// Adds a term for each of `values` to `total`, lane by lane. `term` takes a value and a sum, and gives the new sum.
///
/// The total starts afresh at a row's first column. At the row's end, every lane gets the sum of all.
#[inline(always)]
pub(super) fn accumulate(total: &mut Vector, at: &Place, values: &[Vector], term: impl Fn(F, F) -> F) {
    // Four separate sums keep each addition from waiting for the one before.
    let mut sums = [if at.first_column == 0 { V::zero() } else { total.cast() }, V::zero(), V::zero(), V::zero()];
    let (fours, rest) = values.as_chunks::<4>();
    for [a, b, c, d] in fours {
        sums = [term(a.cast(), sums[0]), term(b.cast(), sums[1]), term(c.cast(), sums[2]), term(d.cast(), sums[3])];
    }
    // The vectors are whole pairs, so two are left or none.
    if let [a, b] = *rest {
        [sums[0], sums[1]] = [term(a.cast(), sums[0]), term(b.cast(), sums[1])];
    }
    let sum = (sums[0] + sums[1] + (sums[2] + sums[3])).get();
    *total = if at.ends { sum.spread_sum() } else { sum }.cast();
}

/// Adds a piece of a row to its `total`, as [`accumulate`] does.
#[inline(never)]
pub(super) fn add_up(total: &mut Vector, at: &Place, values: &mut [Vector]) {
    zero_from(values, LANE_BYTES * at.columns);
    accumulate(total, at, values, |x, sum| (x + sum).get());
}

/// Adds the tile's part of a row to its `total`, which starts afresh at the first column, and at the row's end is in
/// every lane. Unlike in [`add_up`], each addition rounds as IEEE's does on every chip, though their order is not the
/// CPU's. So a sum of small whole numbers is exact, and can serve as a count.
#[inline(never)]
fn add_up_exactly(total: &mut Vector, at: &Place, values: &mut [Vector]) {
    if CHIP.extended_qfloat {
        return add_up(total, at, values);
    }
    zero_from(values, LANE_BYTES * at.columns);
    let sums = ieee::add_each(if at.first_column == 0 { F::zero() } else { total.cast() }, values);
    *total = if at.ends { ieee::spread_sum(sums) } else { sums }.cast();
}

/// Applies a function to an even number of vectors, in place.
#[inline(always)]
pub(super) fn update(values: &mut [Vector], function: impl Fn(F) -> F) {
    for [a, b] in values.as_chunks_mut().0 {
        (*a, *b) = (function(a.cast()).cast(), function(b.cast()).cast());
    }
}

/// `score`, but NaN where `x` is NaN or +∞. Either makes NaN of its whole row, and this NaN is the greatest in any row.
#[inline(always)]
fn nan_if_invalid(x: F, score: F) -> F {
    // A negative number's magnitude is lowered by one, which leaves only −∞ on the other side of the limit.
    let magnitude = x.magnitude() + x.cast::<i32>().shift_right(31);
    magnitude.below(float(f32::INFINITY).cast()).choose(score, float(f32::NAN))
}

/// Computes `Kernel::SoftMax`, in three *sweeps* along each row: for the greatest score, for the total of the
/// exponentials, and for the results. A tile with whole rows makes all three, and any other the one in `at.sweeps`.
///
/// A score is `x` times `constants[0]`, plus any mask times its slope. A sink is one more score, which has no result.
/// An operand that is NaN or +∞ makes NaN of its score, and so of its row.
#[inline(never)]
pub(super) fn softmax(Tile { inputs: [x, mask, slope, sink, ..], outputs: [y, _], private, at, args }: Tile) {
    let [top, total] = private.first_chunk_mut().expect("there is room for the statistics");
    let scale = float(args.constants[0]);
    let lowest = float(f32::NEG_INFINITY);
    for row in 0..at.rows {
        let x = x.row(row, at.len());
        let y = y.row(row, at.len());
        let sink =
            if sink.is_present() { nan_if_invalid(sink.first(row).cast(), sink.first(row).cast()) } else { lowest };

        // Make the scores, in the room of the results. A whole row needs that once, and a row in pieces in every sweep.
        if mask.is_present() {
            let slope = if slope.is_present() { slope.first(row).cast() } else { float(1.0) };
            for ((x, mask), y) in x.iter().zip(mask.row(row, at.len())).zip(&mut *y) {
                let x = x.cast::<f32>();
                let mask = mask.cast::<f32>();
                let score = math::sum(math::product(x, scale), math::product(mask, slope));
                *y = nan_if_invalid(mask, nan_if_invalid(x, score)).cast();
                fence();
            }
        } else {
            for (x, y) in x.iter().zip(&mut *y) {
                *y = nan_if_invalid(x.cast(), math::product(x.cast(), scale)).cast();
            }
        }

        // Find the greatest score, of which the sink is one. `rank` maps floats to integers in the same order.
        if at.sweeps.start == 0 {
            fill_from(y, LANE_BYTES * at.columns, lowest.cast());
            let start = if at.first_column == 0 { sink } else { top.cast() }.rank();
            *top = F::from_rank(y.iter().fold(start, |most, y| most.max(y.cast::<f32>().rank())).spread_max(ALL_LANES))
                .cast();
        }

        // Both later sweeps need the exponentials.
        let top = top.cast::<f32>();
        if at.sweeps.end > 1 {
            exponentiate(y, top);
        }
        if at.sweeps.contains(&1) {
            add_up_exactly(total, at, y);
        }
        if at.sweeps.end > 2 {
            // `share` is 1 over the total. A row in which all is masked, with no sink, is NaN too, as on the CPU.
            let has_top = top.magnitude().below(float(f32::INFINITY).cast());
            let share = has_top.choose(share_of_top(total.cast(), (sink - top).get()), float(f32::NAN));
            apportion(y, share);
        }
    }
}

/// Replaces each score by `e^(score − top)`, where `top` is its row's greatest.
#[inline(never)]
fn exponentiate(scores: &mut [Vector], top: F) {
    // Before v79, a number less itself is not quite zero.
    update(
        scores,
        #[inline(always)]
        |score| score.cast::<i32>().equals(top.cast()).choose(float(1.0), math::exp_of_number((score - top).get())),
    );
}

/// Multiplies a softmax's exponentials by `share`, which is 1 over their total. Ones and zeros give exact results even
/// before v79, so that a row whose greatest scores leave nothing to the others is exact. `powers` must be an even
/// number of vectors, as a tile's row always is.
#[inline(never)]
fn apportion(powers: &mut [Vector], share: F) {
    let weight = |power: Vector| {
        let is_whole = power.cast::<i32>().equals(float(1.0).cast());
        is_whole.choose(share, math::product(power.cast(), share)).cast()
    };
    for [a, b] in powers.as_chunks_mut().0 {
        (*a, *b) = (weight(*a), weight(*b));
        fence();
    }
}

/// The weight of a softmax's greatest score, given the `total` of its exponentials, and how far its sink lies above that score.
#[inline(never)]
fn share_of_top(total: F, sink: F) -> F {
    let whole = ieee::add(total, math::exp_of_number(sink));
    fence();
    ieee::divide(float(1.0), whole)
}

/// Computes `Kernel::Sum`. A row's total so far is in the first private vector, and is complete at the row's end.
#[inline(never)]
pub(super) fn sum(Tile { inputs: [x, ..], outputs: [y, _], private, at, .. }: Tile) {
    for row in 0..at.rows {
        add_up_exactly(&mut private[0], at, x.row(row, at.len()));
        y.row(row, 1)[0] = private[0];
    }
}

/// Gives each column the sum of its row up to there. The first private vector carries that sum from one tile of a row
/// to the next. One is enough, as the planner cuts rows only in tiles that have a single row.
#[inline(never)]
pub(super) fn running_sum(Tile { inputs: [x, ..], outputs: [y, _], private, at, .. }: Tile) {
    for row in 0..at.rows {
        let mut carry = if at.first_column == 0 { F::zero() } else { private[0].cast() };
        for (x, y) in x.row(row, at.len()).iter().zip(y.row(row, at.len())) {
            // Adding the lanes 1 before, then 2 before, and so on, gives each lane the sum of all up to it. Zeros come
            // in from below.
            let within = ieee::combine_lanes(x.cast(), |sums, bytes| F::zero().align(sums, VECTOR_BYTES - bytes));
            let sums = ieee::add(within, carry);
            (*y, carry) = (sums.cast(), sums.spread(LANES - 1));
        }
        private[0] = carry.cast();
    }
}

/// Finds the column of each row's greatest value. Among equals it takes the last, as the CPU does.
#[inline(never)]
pub(super) fn argmax(Tile { inputs: [x, ..], outputs: [y, _], private, at, .. }: Tile) {
    for row in 0..at.rows {
        let x = x.row(row, at.len());
        // Pad with the bits that have the lowest rank. `best` starts just above that, so the padding never wins.
        fill_from(x, LANE_BYTES * at.columns, int(-1).cast());
        // Each lane's best rank and its column. The private vectors carry them from one tile of a row to the next.
        let (mut best, mut place) = match at.first_column {
            0 => (int(i32::MIN + 1), V::zero()),
            _ => (private[0].cast(), private[1].cast()),
        };
        let mut column = V::<i32>::LANES + int(at.first_column as i32);
        for x in x {
            // The two zeros are equal.
            let rank = x.cast::<f32>().is_zero().choose(V::zero(), x.cast::<f32>().rank());
            let new_best = best.max(rank);
            place = rank.below(best).choose(place, column);
            best = new_best;
            column = column + int(LANES as i32);
        }
        (private[0], private[1]) = (best.cast(), place.cast());
        // Each lane has its own best. Of those that have the row's, take the greatest column.
        y.row(row, 1)[0] =
            best.equals(best.spread_max(ALL_LANES)).choose(place, V::zero()).spread_max(ALL_LANES).cast();
    }
}
