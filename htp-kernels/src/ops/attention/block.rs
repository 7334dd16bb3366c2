//! One block of one unit.

use super::product::{Product, Tile, pair_at};
use super::softmax::{self, MASKED, Statistics, UNIT};
use super::{Job, Op, parts};
use crate::hvx::{Q, V, Vector, fence, fill_from, strided, transpose_words, zero_from};
use crate::math::{self, float};
use crate::monitor::Probe;
use crate::ops::convert;
use core::ops::Range;
use fastrpc_idl::DataType;
use fastrpc_idl::attention::MAX_ROWS;
use fastrpc_idl::matmul::HMX_TILE_VECTORS as TILE;
use fastrpc_idl::trace::Phase;
use half::f16;

/// From this magnitude on, fp16 is too coarse for a score: its step is 4% of a weight. Such a block goes to HVX.
const SCORE_LIMIT: f16 = f16::from_f32_const(64.0);

#[inline(never)]
pub(super) fn attend(op: &Op, job: &Job, private: &mut [Vector], slot: &mut [Vector], probe: Probe) {
    let [queries, cached, weights, room, sums, statistics, pair_room] = parts(private, op.layout.private);
    let [keys, values, mask, query_rows, per_head, results] = parts(slot, op.layout.slot);
    let (statistics, pair_room) = (statistics.as_chunks_mut().0, pair_room.as_chunks_mut::<2>().0);
    let [key_tiles, value_tiles] = op.layout.widths.map(|width| width / 32);
    let rows = job.tokens * op.params.heads as usize;
    // In a paired unit, the rows from this one on belong to the second head of the cache.
    let (pairs, first_of_second) = (rows.div_ceil(2), rows >> op.params.paired);
    // Each row's head and token. A row with no partner pairs with itself.
    let mut owners = heapless::Vec::<_, { MAX_ROWS + 1 }>::new();
    owners.extend((0..op.params.heads as u16).flat_map(|head| (0..job.tokens as u16).map(move |token| (head, token))));
    _ = owners.push(owners[rows - 1]);
    let owners =
        |pair: usize| [0, 1].map(|row| owners[2 * pair + row]).map(|(head, token)| (head as usize, token as usize));

    if job.first_position == 0 {
        probe.span(Phase::Prepare, job.first_token, || {
            tile_queries(op, first_of_second, &mut query_rows[..rows * key_tiles], queries);
            zero_from(&mut sums[..2 * pairs * value_tiles], 0);
            for (pair, statistics) in statistics[..pairs].iter_mut().enumerate() {
                let of_heads = |index: usize| owners(pair).map(|(head, _)| per_head[2 * head + index].cast().spread(0));
                *statistics = softmax::start(of_heads(0), op.sinks.map(|_| of_heads(1)));
            }
        });
    }

    let (mask_pitch, head_masks) = (op.params.block as usize / 64, op.has_head_masks());
    let live = live_groups(op, job, mask, if head_masks { rows } else { job.tokens });
    if !live.is_empty() {
        let (positions, stripes) = (64 * live.start..job.positions.min(64 * live.end), 2 * live.len());
        probe.span(Phase::Expand, 0, || {
            let keys = clean(op, 0, keys, positions.clone());
            for stripe in (0..stripes).map(|stripe| stripe * key_tiles * TILE..(stripe + 1) * key_tiles * TILE) {
                transpose_words(&keys[stripe.clone()], &mut cached[stripe]);
            }
        });
        let scores = Product { rows: queries, pairs, depth: key_tiles, weights: cached, stripes };
        let tiles = op.desk.and_then(|desk| scores.on_hmx(desk, probe, room, SCORE_LIMIT));
        probe.span(Phase::HvxCompute, 0, || {
            for (pair, statistics) in statistics[..pairs].iter_mut().enumerate() {
                let masks = owners(pair).map(|(head, token)| {
                    let row =
                        if op.mask.is_none() { 0 } else { token + if head_masks { head * job.tokens } else { 0 } };
                    &mask[row * mask_pitch..][live.clone()]
                });
                let row_of_tiles = pair / TILE * stripes..(pair / TILE + 1) * stripes;
                let tiles = tiles.map(|tiles| &tiles[row_of_tiles.clone()]);
                let (weights, room) = (&mut weights.as_chunks_mut().0[row_of_tiles], &mut pair_room[..stripes]);
                let tops = match tiles {
                    Some(tiles) if op.params.cap[0].to_bits() == 0 => {
                        score_tiles(statistics, tiles, masks, room, (weights, pair))
                    }
                    _ => score_floats(op, &scores, statistics, tiles, masks, room, (weights, pair)),
                };
                softmax::weigh(statistics, tops, room, (weights, pair));
            }
            clear_spare_rows(weights, pairs, stripes);
        });

        probe.span(Phase::Expand, 1, || tile_values(clean(op, 1, values, positions), value_tiles / 2, stripes, cached));
        let mixed = Product { rows: weights, pairs, depth: stripes, weights: cached, stripes: value_tiles };
        // Depending on the firmware, an overflow gives infinity, NaN or the largest finite value.
        let tiles = op.desk.and_then(|desk| mixed.on_hmx(desk, probe, room, f16::MAX));
        probe.span(Phase::HvxCompute, 1, || {
            for (pair, statistics) in statistics[..pairs].iter().enumerate() {
                let sums = &mut sums.as_chunks_mut().0[pair * value_tiles..][..value_tiles];
                if let Some(tiles) = tiles {
                    let widen = |tile: &Tile| tile[pair % TILE].cast::<f16>().to_q();
                    softmax::accumulate(statistics, &tiles[pair / TILE * value_tiles..], widen, sums);
                } else {
                    mixed.on_hvx(pair, pair_room);
                    softmax::accumulate(statistics, pair_room, |rows| rows.map(|row| row.cast() * float(1.0)), sums);
                }
            }
        });
    }
    if job.last {
        probe.span(Phase::Output, job.first_token, || {
            finish(sums, statistics, [rows, first_of_second], value_tiles, results)
        });
    }
}

/// Scores a pair of rows straight from HMX's tiles.
#[inline(never)]
fn score_tiles(
    statistics: &Statistics,
    tiles: &[Tile],
    masks: [&[Vector]; 2],
    scores: &mut [[Vector; 2]],
    weights: (&mut [Tile], usize),
) -> [V<i32>; 2] {
    let (unit, row) = (V::<i16>::splat(f16::from_f32_const(UNIT).to_bits() as i16).cast(), weights.1 % TILE);
    let widen = |tiles: &&[Tile; 2], _: &_, stripe: usize| tiles[stripe][row].cast::<f16>().widening_mul(unit);
    softmax::score(statistics, tiles.as_chunks().0.iter(), widen, masks, scores, weights)
}

/// The same by way of fp32, from HVX or through the soft cap.
#[inline(never)]
fn score_floats(
    op: &Op,
    product: &Product,
    statistics: &Statistics,
    tiles: Option<&[Tile]>,
    masks: [&[Vector]; 2],
    scores: &mut [[Vector; 2]],
    weights: (&mut [Tile], usize),
) -> [V<i32>; 2] {
    match tiles {
        Some(tiles) => {
            for (to, tile) in scores.iter_mut().zip(tiles) {
                *to = tile[weights.1 % TILE].cast::<f16>().widen().map(V::cast);
                fence();
            }
        }
        None => product.on_hvx(weights.1, scores),
    }
    if op.params.cap[0].to_bits() != 0 {
        softmax::cap(scores, op.params.cap);
    }
    let widen = |(): &(), rows: &[[Vector; 2]; 2], stripe: usize| rows[stripe].map(|row| row.cast() * float(UNIT));
    softmax::score(statistics, core::iter::repeat(()), widen, masks, scores, weights)
}

/// Scales rows of fp32 into tiles.
fn tile_queries(op: &Op, first_of_second: usize, rows: &mut [Vector], tiles: &mut [Vector]) {
    let (len, columns, scale) = (op.layout.widths[0] / 32, op.queries.shape[0], float(op.params.scale));
    let mut pairs = 0;
    for both in rows.chunks_mut(2 * len) {
        for (index, row) in (2 * pairs..).zip(both.chunks_mut(len)) {
            zero_from(row, 4 * columns);
            if let ([a, b, c, d], true) = (row, index >= first_of_second) {
                (*c, *d) = (*a, *b);
                zero_from(core::slice::from_mut(a), 0);
                zero_from(core::slice::from_mut(b), 0);
            }
        }
        let (even, odd) = (&both[..len], &both[both.len() - len..]);
        for ((even, odd), tile) in even.iter().zip(odd).zip(tiles[pair_at(pairs, len)..].iter_mut().step_by(TILE)) {
            *tile = Q::narrow(even.cast() * scale, odd.cast() * scale).cast();
        }
        pairs += 1;
    }
    clear_spare_rows(tiles, pairs, len);
}

/// Zeroes the rows that fill up the last row of tiles, so that their results pass every check.
fn clear_spare_rows(tiles: &mut [Vector], pairs: usize, len: usize) {
    if !pairs.is_multiple_of(TILE) {
        (0..len).for_each(|tile| zero_from(&mut tiles[pair_at(pairs, len) + tile * TILE..][..TILE - pairs % TILE], 0));
    }
}

/// Masks what lies beyond the cache, and gives the groups of 64 positions from the first unmasked to the last.
fn live_groups(op: &Op, job: &Job, mask: &mut [Vector], rows: usize) -> Range<usize> {
    let (pitch, groups, masked) = (op.params.block as usize / 64, job.positions.div_ceil(64), V::<i16>::splat(MASKED));
    if op.mask.is_none() {
        zero_from(&mut mask[..groups], 0);
        fill_from(&mut mask[..groups], 2 * job.positions, masked.cast());
        return 0..groups;
    }
    if !job.positions.is_multiple_of(64) {
        (0..rows).for_each(|row| fill_from(&mut mask[row * pitch..][..groups], 2 * job.positions, masked.cast()));
    }
    let is_live = |&group: &usize| {
        let differences =
            strided(&mask[group..], pitch, rows).fold(V::zero(), |bits, mask| bits | (mask.cast() ^ masked));
        differences.min_unsigned(V::<i16>::splat(1)).greatest() != 0
    };
    let Some(first) = (0..groups).find(is_live) else { return 0..0 };
    first..1 + (first + 1..groups).rfind(is_live).unwrap_or(first)
}

/// Some rows of the keys (0) or the values (1) in fp16, padded with zeros to multiples of 64 both ways.
fn clean<'a>(op: &Op, which: usize, rows: &'a mut [Vector], positions: Range<usize>) -> &'a [Vector] {
    let (tensor, pitch) = (op.cache[which], op.layout.widths[which] / 64);
    let rows = &mut rows[positions.start * pitch..positions.end.next_multiple_of(64) * pitch];
    let (present, absent) = rows.split_at_mut(positions.len() * pitch);
    if tensor.data_type == DataType::Q8_0 {
        present.chunks_mut(pitch).for_each(convert::q8_to_f16);
    }
    if !tensor.shape[0].is_multiple_of(64) {
        present.chunks_mut(pitch).for_each(|row| zero_from(row, 2 * tensor.shape[0]));
    }
    zero_from(absent, 0);
    rows
}

/// Turns rows of `pitch` vectors into stripes that are `depth` tiles deep.
#[inline(never)]
fn tile_values(rows: &[Vector], pitch: usize, depth: usize, tiles: &mut [Vector]) {
    for column in 0..pitch {
        let (lower, upper) = tiles[2 * column * depth * TILE..][..2 * depth * TILE].split_at_mut(depth * TILE);
        let [even, odd] = [0, 1].map(|row| strided(&rows[row * pitch + column..], 2 * pitch, depth * TILE));
        for ((lower, upper), (even, odd)) in lower.iter_mut().zip(upper).zip(even.zip(odd)) {
            [*lower, *upper] = even.zip_halfwords(odd);
        }
    }
}

fn finish(
    sums: &[Vector],
    statistics: &[Statistics],
    [rows, first_of_second]: [usize; 2],
    len: usize,
    results: &mut [Vector],
) {
    for row in 0..rows {
        let share = softmax::share(&statistics[row / 2], row % 2);
        let skipped = if row < first_of_second { 0 } else { len / 2 };
        for (sums, result) in
            sums.as_chunks::<2>().0[row / 2 * len..][skipped..len].iter().zip(&mut results[row * len..][..len])
        {
            *result = math::product(sums[row % 2].cast(), share).cast();
        }
    }
}
