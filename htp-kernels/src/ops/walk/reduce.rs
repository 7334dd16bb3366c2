//! Kernels that reduce along rows. A row that is wider than a tile has its running values in the private vectors.

use super::{Place, Tile};
use crate::hvx::{V, Vector, fill_from, map_strided, zero_from};
use crate::math::{self, float, int};

type F = V<f32>;

/// Stands for −∞ in a softmax. Sums and differences of it do not overflow.
const LOWEST: f32 = -1e37;

/// Adds a term for each of `values` to `total`, lane by lane.
#[inline(always)]
fn accumulate(total: &mut Vector, at: &Place, values: &[Vector], term: impl Fn(F, F) -> F) {
    let mut sums = [if at.first_column == 0 { V::zero() } else { total.cast() }, V::zero(), V::zero(), V::zero()];
    let (fours, rest) = values.as_chunks::<4>();
    for [a, b, c, d] in fours {
        sums = [term(a.cast(), sums[0]), term(b.cast(), sums[1]), term(c.cast(), sums[2]), term(d.cast(), sums[3])];
    }
    if let [a, b] = *rest {
        [sums[0], sums[1]] = [term(a.cast(), sums[0]), term(b.cast(), sums[1])];
    }
    let sum = (sums[0] + sums[1] + (sums[2] + sums[3])).get();
    *total = if at.ends { sum.spread_sum() } else { sum }.cast();
}

#[inline(never)]
fn add_up(total: &mut Vector, at: &Place, values: &mut [Vector]) {
    zero_from(values, 4 * at.columns);
    accumulate(total, at, values, |x, sum| (x + sum).get());
}

#[inline(always)]
fn update(values: &mut [Vector], function: impl Fn(F) -> F) {
    for [a, b] in values.as_chunks_mut().0 {
        (*a, *b) = (function(a.cast()).cast(), function(b.cast()).cast());
    }
}

pub(super) fn normalise(Tile { inputs: [x, weight, ..], outputs: [y, _], private, at, args }: Tile) {
    let ([factor, epsilon, floor], centred) = (args.constants, args.words[0] != 0);
    let [sum, squares] = private.first_chunk_mut().expect("there is room for the sums");
    let sweeps = |sweep: u8| at.sweeps.contains(&(sweep + u8::from(centred)));
    for row in 0..at.rows {
        let (x, y) = (x.row(row, at.len()), y.row(row, at.len()));
        if centred && at.sweeps.start == 0 {
            add_up(sum, at, x);
        }
        if centred && at.sweeps.end > 1 {
            let mean = (sum.cast() * float(factor)).get();
            update(x, |x| (x - mean).get());
        }
        if sweeps(0) {
            zero_from(x, 4 * at.columns);
            accumulate(squares, at, x, |x, sum| (x * x + sum).get());
        }
        if !sweeps(1) {
            continue;
        }
        let power = (squares.cast() * float(factor) + float(epsilon)).get().max(float(floor));
        let scale =
            power.magnitude().below(float(f32::INFINITY).cast()).choose(math::reciprocal_sqrt(power), V::zero());
        if weight.is_present() {
            let weigh = |[x, weight]: [Vector; 2]| ((x.cast() * scale).get() * weight.cast()).get().cast();
            map_strided([x, weight.row(row, at.len())], 1, (y, 1), at.len(), weigh);
        } else {
            x.iter().zip(y).for_each(|(x, y)| *y = (x.cast() * scale).get().cast());
        }
    }
}

pub(super) fn softmax(Tile { inputs: [x, mask, slope, sink, ..], outputs: [y, _], private, at, args }: Tile) {
    let [top, total] = private.first_chunk_mut().expect("there is room for the statistics");
    let (scale, lowest) = (float(args.constants[0]), float(LOWEST));
    for row in 0..at.rows {
        let (x, y) = (x.row(row, at.len()), y.row(row, at.len()));
        let sink = if sink.is_present() { sink.first(row).cast() } else { lowest };
        if mask.is_present() {
            let slope = if slope.is_present() { slope.first(row).cast() } else { float(1.0) };
            for ((x, mask), y) in x.iter().zip(mask.row(row, at.len())).zip(&mut *y) {
                let (x, mask) = (x.cast::<f32>().max(lowest), mask.cast::<f32>());
                *y = mask.below(lowest).choose(lowest, (x * scale + mask * slope).get()).cast();
            }
        } else {
            x.iter().zip(&mut *y).for_each(|(x, y)| *y = (x.cast::<f32>().max(lowest) * scale).get().cast());
        }
        if at.sweeps.start == 0 {
            fill_from(y, 4 * at.columns, lowest.cast());
            let start = if at.first_column == 0 { sink } else { top.cast() }.rank();
            *top = F::from_rank(y.iter().fold(start, |most, y| most.max(y.cast::<f32>().rank())).spread_max(4)).cast();
        }
        let top = top.cast::<f32>();
        if at.sweeps.end > 1 {
            update(
                y,
                #[inline(always)]
                |y| math::exp_of_number((y - top).get()),
            );
        }
        if at.sweeps.contains(&1) {
            add_up(total, at, y);
        }
        if at.sweeps.end > 2 {
            let share = math::reciprocal((total.cast() + math::exp_of_number((sink - top).get())).get());
            update(y, |y| (y * share).get());
        }
    }
}

pub(super) fn sum(Tile { inputs: [x, ..], outputs: [y, _], private, at, .. }: Tile) {
    for row in 0..at.rows {
        add_up(&mut private[0], at, x.row(row, at.len()));
        y.row(row, 1)[0] = private[0];
    }
}

pub(super) fn running_sum(Tile { inputs: [x, ..], outputs: [y, _], private, at, .. }: Tile) {
    for row in 0..at.rows {
        let mut carry = if at.first_column == 0 { F::zero() } else { private[0].cast() };
        for (x, y) in x.row(row, at.len()).iter().zip(y.row(row, at.len())) {
            let add_earlier = |sums: F, bytes: usize| (sums + F::zero().align(sums, 128 - bytes)).get();
            let sums = ([4, 8, 16, 32, 64].into_iter().fold(x.cast(), add_earlier) + carry).get();
            (*y, carry) = (sums.cast(), sums.spread(31));
        }
        private[0] = carry.cast();
    }
}

pub(super) fn argmax(Tile { inputs: [x, ..], outputs: [y, _], private, at, .. }: Tile) {
    for row in 0..at.rows {
        let x = x.row(row, at.len());
        // The lowest rank that there is.
        fill_from(x, 4 * at.columns, int(-1).cast());
        let (mut best, mut place) = match at.first_column {
            0 => (int(i32::MIN + 1), V::zero()),
            _ => (private[0].cast(), private[1].cast()),
        };
        let mut column = V::<i32>::LANES + int(at.first_column as i32);
        for x in x {
            let rank = x.cast::<f32>().rank();
            (best, place, column) = (best.max(rank), rank.below(best).choose(place, column), column + int(32));
        }
        (private[0], private[1]) = (best.cast(), place.cast());
        y.row(row, 1)[0] = best.equals(best.spread_max(4)).choose(place, V::zero()).spread_max(4).cast();
    }
}
