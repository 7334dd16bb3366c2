//! The start and the end of a unit's state.

use super::guard::{NOT_FINITE, Rows};
use super::jobs::{Job, Owners};
use super::product::{clear_spare_rows, pair_at};
use super::softmax::{self, Statistics};
use super::{KEYS, Op, VALUES, oversized, parts, scores};
use crate::CHIP;
use crate::hvx::{self, Q, V, Vector, fill_from, half_magnitudes, map_strided, strided, strided_mut, zero_from};
use crate::math::float;
use core::sync::atomic::{AtomicU32, Ordering::Relaxed};
use fastrpc_idl::DataType;
use fastrpc_idl::matmul::HMX_TILE_VECTORS as TILE;
use half::f16;

/// The part of a state that the scalar core reads.
#[derive(Default)]
pub struct Header {
    pub poisoned: Rows,
    /// The queries that are [oversized](super::oversized).
    pub oversized: Rows,
    /// The bits of [`query_bound`](Self::query_bound).
    bound: AtomicU32,
}

impl Header {
    /// What a key's largest magnitude must be multiplied by, to bound its scores. No query's magnitudes add up to more.
    pub fn query_bound(&self) -> f32 {
        f32::from_bits(self.bound.load(Relaxed))
    }

    /// Starts on queries that are `pairs` of rows, `depth` tiles long.
    #[inline(never)]
    fn admit_queries(&self, tiles: &mut [Vector], pairs: usize, depth: usize) {
        self.poisoned.clear();
        let (largest, mut bound) = survey(tiles, pairs, depth);
        if largest >= NOT_FINITE {
            self.clear_queries(tiles, pairs, depth);
            bound = survey(tiles, pairs, depth).1;
        }
        self.bound.store(bound.to_bits(), Relaxed);
    }

    #[cold]
    fn clear_queries(&self, tiles: &mut [Vector], pairs: usize, depth: usize) {
        for row in 0..2 * pairs {
            // The rows of a pair have alternate halfwords.
            let own = V::<i32>::splat(0xffff << (16 * (row % 2))).cast::<u8>();
            let pair = &mut tiles[pair_at(row / 2, depth)..];
            let magnitudes = strided(pair, TILE, depth).map(|both| half_magnitudes(both & own));
            if magnitudes.fold(V::zero(), V::<i16>::max).greatest() >= NOT_FINITE {
                self.poisoned.insert(row);
                strided_mut(pair, TILE, depth).for_each(|both| *both = V::zero().blend(*both, own));
            }
        }
    }

    /// Poisons the rows of the heads whose sink is NaN. Each head has two vectors, and its sink starts the second.
    fn admit_sinks(&self, per_head: &[Vector], tokens: usize) {
        for (head, [_, sink]) in per_head.as_chunks().0.iter().enumerate() {
            if f32::from_bits(sink.cast::<i32>().first() as u32).is_nan() {
                (head * tokens..(head + 1) * tokens).for_each(|row| self.poisoned.insert(row));
            }
        }
    }
}

/// Sets up both parts of a state, from the rows of the queries and each head's slope and sink.
#[inline(never)]
pub fn start(op: &Op, job: &Job, query_rows: &mut [Vector], per_head: &[Vector], [fixed, running]: [&mut [Vector]; 2]) {
    let header = op.states.header(job.turn.slot);
    let [queries, slopes] = parts(fixed, op.layout.fixed);
    let [sums, statistics] = parts(running, op.layout.running);
    let rows = job.tokens * op.params.heads as usize;
    let (pairs, depth) = (rows.div_ceil(2), op.layout.widths[KEYS] / 32);

    pad_queries(op, rows, query_rows);
    tile_queries(op, rows, query_rows, queries);
    header.admit_queries(queries, pairs, depth);
    header.oversized.clear();
    if !header.poisoned.is_empty() && op.cache[KEYS].data_type == DataType::Q8_0 {
        // Those that are not finite are poisoned again.
        header.oversized.include(&header.poisoned);
        oversized::divide_queries(&header.oversized, &mut query_rows[..rows * depth], depth);
        tile_queries(op, rows, query_rows, queries);
        header.admit_queries(queries, pairs, depth);
    }

    zero_from(sums, 0);
    let (statistics, slopes) = (&mut statistics.as_chunks_mut().0[..pairs], &mut slopes[..pairs]);
    if op.params.plain != 0 && op.sinks.is_none() {
        // All heads start alike.
        fill_from(slopes, 0, V::<i16>::splat(f16::from_f32_const(scores::NATURAL).to_bits() as i16).cast());
        statistics.iter_mut().for_each(|statistics| *statistics = softmax::start(None));
        return;
    }
    let mut owners = Owners::of(op, job);
    for (slopes, statistics) in slopes.iter_mut().zip(statistics) {
        let heads = owners.next_pair().map(|(head, _)| head);
        let of_heads = |index: usize| heads.map(|head| per_head[2 * head + index].cast().spread(0));
        *slopes = scores::slopes(of_heads(0));
        *statistics = softmax::start(op.sinks.map(|_| of_heads(1)));
    }
    if op.sinks.is_some() {
        header.admit_sinks(per_head, job.tokens);
    }
}

/// Pads `count` rows of fp32 with zeros. Where heads are joined, each goes to the columns of its own.
#[inline(always)]
fn pad_queries(op: &Op, count: usize, rows: &mut [Vector]) {
    let (len, columns) = (op.layout.widths[KEYS] / 32, op.queries.shape[0]);
    if columns == 32 * len {
        return;
    }
    let own_len = len >> op.params.joined;
    for (cached_head, rows) in rows[..count * len].chunks_mut((count >> op.params.joined) * len).enumerate() {
        for row in rows.chunks_mut(len) {
            zero_from(row, 4 * columns);
            if cached_head > 0 {
                let (start, own) = row.split_at_mut(cached_head * own_len);
                hvx::copy(&start[..own_len], own);
                zero_from(&mut start[..own_len], 0);
            }
        }
    }
}

/// Scales `count` rows of fp32 into tiles.
#[inline(never)]
fn tile_queries(op: &Op, count: usize, rows: &[Vector], tiles: &mut [Vector]) {
    let (len, scale) = (op.layout.widths[KEYS] / 32, float(op.params.scale));
    let narrow = |[even, odd]: [Vector; 2]| Q::narrow(even.cast() * scale, odd.cast() * scale).cast();
    for first in (0..count).step_by(32) {
        let (pairs, tiles) = ((count - first).min(32) / 2, &mut tiles[pair_at(first / 2, len)..]);
        for tile in (0..len).filter(|_| pairs > 0) {
            let even = &rows[first * len + tile..];
            map_strided([even, &even[len..]], 2 * len, (&mut tiles[tile * TILE..], 1), pairs, narrow);
        }
    }
    // A row with no partner pairs with itself. If the compiler saw that, it would multiply once and copy the qfloat.
    if count % 2 == 1 {
        let last = &rows[(count - 1) * len..];
        map_strided([last, core::hint::black_box(last)], 1, (&mut tiles[pair_at(count / 2, len)..], TILE), len, narrow);
    }
    clear_spare_rows(tiles, count.div_ceil(2), len);
}

/// The queries' largest magnitude, and the sum over their columns of each one's largest.
#[inline(never)]
fn survey(tiles: &[Vector], pairs: usize, depth: usize) -> (u16, f32) {
    let (mut most, mut bound) = (V::<i16>::zero(), V::<f32>::zero());
    let tiles = &tiles.as_chunks::<TILE>().0[..pairs.div_ceil(TILE) * depth];
    for column in 0..depth {
        let vectors = tiles[column..].iter().step_by(depth).flatten();
        let by_column = vectors.copied().map(half_magnitudes).fold(V::zero(), V::<i16>::max);
        most = most.max(by_column);
        let [even, odd] = by_column.cast::<f16>().widen();
        bound = (even.max(odd) + bound).get();
    }
    (most.greatest(), f32::from_bits(bound.spread_sum().cast::<i32>().first() as u32))
}

/// Divides the rows' sums of values by their sums of weights.
#[inline(never)]
pub fn finish(op: &Op, job: &Job, sums: &[Vector], statistics: &[Statistics], results: &mut [Vector]) {
    let rows = job.tokens * op.params.heads as usize;
    let len = op.layout.widths[VALUES] / 32;
    let own_len = len >> op.params.joined;
    let (sums, rows_each) = (sums.as_chunks::<2>().0, rows >> op.params.joined);
    for first in (0..rows).step_by(32) {
        let count = (rows - first).min(32);
        let shares = softmax::shares(&statistics[first / 2..(first + count).div_ceil(2)]);
        let (sums, results) = (&sums[first / 2 * len..], &mut results[first * len..][..count * len]);
        let whole_pairs = if op.params.joined == 0 { count / 2 } else { 0 };
        for pair in 0..whole_pairs {
            let (sums, results) = (&sums[pair * len..][..len], &mut results[2 * pair * len..][..2 * len]);
            let shares = [shares.spread(2 * pair), shares.spread(2 * pair + 1)];
            let (even, odd) = results.split_at_mut(len);
            let twos = even.as_chunks_mut::<2>().0.iter_mut().zip(odd.as_chunks_mut::<2>().0);
            for ((even, odd), &[first, second]) in twos.zip(sums.as_chunks::<2>().0) {
                [*even, *odd] = [0, 1].map(
                    #[inline(always)]
                    |row| [first[row], second[row]].map(|sum| apportion(sum, shares[row])),
                );
            }
        }
        // Where heads are joined, each row takes the columns of its own.
        for row in 2 * whole_pairs..count {
            let cached_head = (1..1 << op.params.joined).filter(|head| first + row >= head * rows_each).count();
            let share = shares.spread(row);
            for (sums, result) in
                sums[row / 2 * len + cached_head * own_len..][..own_len].iter().zip(&mut results[row * len..])
            {
                *result = apportion(sums[row % 2], share);
            }
        }
    }
    let poisoned = &op.states.header(job.turn.slot).poisoned;
    if !poisoned.is_empty() {
        poison(poisoned, &mut results[..rows * len], len);
    }
}

/// Both are finite, and far from overflowing. A row that saw nothing has a share of zero, which before v79 is not quite that.
#[inline(always)]
fn apportion(sum: Vector, share: V<f32>) -> Vector {
    let product = (sum.cast() * share).get();
    if CHIP.extended_qfloat {
        product.cast()
    } else {
        sum.cast::<f32>().magnitude().min(share.cast()).equals(V::zero()).choose(V::zero(), product.cast())
    }
}

/// Makes NaN of some rows, which have `len` vectors.
#[cold]
fn poison(poisoned: &Rows, results: &mut [Vector], len: usize) {
    let rows = results.chunks_mut(len).enumerate();
    rows.filter(|&(row, _)| poisoned.contains(row)).for_each(|(_, row)| fill_from(row, 0, float(f32::NAN).cast()));
}
