//! One block for one unit.

use super::cache::Cached;
use super::guard::{NOT_FINITE, Readers, Rows};
use super::jobs::{Job, Owners};
use super::mask::Masks;
use super::product::{Product, Tile, clear_spare_rows};
use super::scores::{self, LARGE_BIAS, Long, Peak};
use super::softmax::{self, Factors, LIFT, Statistics};
use super::{KEYS, Op, Thread, VALUES, oversized, parts, unit};
use crate::hmx::Scale;
use crate::hvx::{self, Q, V, Vector, fence, largest_halfword};
use crate::math::float;
use crate::monitor::Probe;
use core::ops::Range;
use fastrpc_idl::matmul::HMX_TILE_VECTORS as TILE;
use fastrpc_idl::trace::Phase;
use half::f16;

/// What the outliers among the values are divided by, so that their sums fit fp16. A block has fewer positions than this.
const VALUE_DIVISOR: f32 = 1024.0;

/// A unit at a block, of which it sees something.
struct Block<'a> {
    op: &'a Op<'a>,
    probe: Probe<'a>,
    header: &'a unit::Header,
    cached: &'a [Cached; 2],
    readers: Readers<'a>,
    owners: Owners,
    pairs: usize,
    /// The stripes of 32 positions that are seen, which are whole groups.
    live: Range<usize>,
    /// Those that see an outlier, or have scores that HMX does not resolve.
    unusual_rows: &'a Rows,
    /// Room for a changed copy of the keys or the values, and for a pair of rows in fp32.
    copy: &'a mut [Vector],
    pair_room: &'a mut [[Vector; 2]],
}

#[inline(never)]
pub(super) fn attend(thread: &mut Thread, job: &Job, slot: &mut [Vector], probe: Probe) {
    let Thread { op, ref mut private, ref cached, ref rows, failed } = *thread;
    let [keys, values, copy, weights, room, biases, statistics, pair_room] = parts(private, op.layout.private);
    let [operands, results] = parts(slot, op.layout.slot);
    let [mask, ..] = parts(operands, op.layout.operands);
    let pairs = (job.tokens * op.params.heads as usize).div_ceil(2);
    let statistics = &mut statistics.as_chunks_mut().0[..pairs];

    let masks = Masks::new(op, job, mask);
    let groups = masks.live(job.positions.div_ceil(64));
    let ticket = op.states.join(job.turn, failed);
    let mut block = Block {
        op,
        probe,
        header: op.states.header(job.turn.slot),
        cached,
        readers: Readers { heads: op.params.heads as usize, tokens: job.tokens, shape: cached[KEYS].shape, masks },
        owners: Owners::of(op, job),
        pairs,
        live: 2 * groups.start..2 * groups.end,
        unusual_rows: rows,
        copy,
        pair_room: pair_room.as_chunks_mut().0,
    };

    // Only the merging has to wait for the blocks before.
    if !groups.is_empty() {
        let (queries, slopes) = ticket.fixed().split_at(op.layout.fixed[0]);
        block.score([queries, slopes, keys], [biases, weights], room.as_chunks_mut().0, statistics);
        block.mix((weights, values), room, statistics);
    }
    ticket.update(|running| {
        let [sums, running] = parts(running, op.layout.running);
        let running = &mut running.as_chunks_mut().0[..pairs];
        if !groups.is_empty() {
            probe.span(Phase::HvxCompute, 2, || block.merge([weights, values], room, statistics, (running, sums)));
        }
        if job.is_last {
            probe.span(Phase::Output, job.first_token, || unit::finish(op, job, sums, running, results));
        }
    });
}

impl Block<'_> {
    /// The queries times the live ones among some `keys`.
    fn by_keys<'p>(&self, queries: &'p [Vector], keys: &'p [Vector]) -> Product<'p> {
        let depth = self.cached[KEYS].shape.across;
        let weights = &keys[self.live.start * depth * TILE..];
        Product { rows: queries, pairs: self.pairs, depth, weights, pitch: depth * TILE, stripes: self.live.len() }
    }

    /// The weights times the live ones among some `values`.
    fn by_values<'p>(&self, weights: &'p [Vector], values: &'p [Vector]) -> Product<'p> {
        let shape = self.cached[VALUES].shape;
        let (depth, values) = (self.live.len(), &values[self.live.start * TILE..]);
        Product {
            rows: weights,
            pairs: self.pairs,
            depth,
            weights: values,
            pitch: shape.along * TILE,
            stripes: shape.across,
        }
    }

    /// Leaves in `copy` the `tiles` of one half of the block, with zeros for the cells that are not kept.
    #[cold]
    fn copy_some(&mut self, half: usize, tiles: &[Vector], is_kept: &dyn Fn(usize) -> bool) {
        let shape = self.cached[half].shape;
        hvx::copy(&tiles[..shape.len()], self.copy);
        shape.leave_out(self.copy, &mut (0..shape.cells()).filter(|&cell| !is_kept(cell)));
    }

    /// Fills `scores` and `peaks`. It works in `biases` and `room`.
    #[inline(never)]
    fn score(
        &mut self,
        [queries, slopes, keys]: [&[Vector]; 3],
        [biases, room]: [&mut [Vector]; 2],
        scores: &mut [Tile],
        peaks: &mut [Peak],
    ) {
        let Self { op, probe, header, cached: [cached, _], unusual_rows: hvx_rows, .. } = *self;
        let stripes = self.live.len();
        let masks = self.readers.masks.from(self.live.start / 2);
        self.cached.iter().for_each(|half| self.readers.find(&half.spoilt, &header.poisoned));

        let mut largest_bias = 0;
        let mut convert_mask = || largest_bias = probe.span(Phase::Prepare, 0, || masks.to_biases(stripes / 2, biases));
        hvx_rows.clear();
        let products = op.desk.map(|desk| {
            cached.find_outliers(keys, header.query_bound());
            self.readers.find(&cached.outliers, hvx_rows);
            self.readers.find(&cached.oversized, hvx_rows);
            if !header.oversized.is_empty() {
                hvx_rows.include(&header.oversized);
            }
            if !cached.outliers.is_empty() {
                self.copy_some(KEYS, keys, &|cell| !cached.outliers.contains(cell));
            }
            let safe_keys = if cached.outliers.is_empty() { keys } else { &*self.copy };
            self.by_keys(queries, safe_keys).on_hmx(desk, probe, Scale::One, room, &mut convert_mask)
        });
        if products.is_none() {
            convert_mask();
        }
        if largest_bias >= NOT_FINITE {
            self.poison_by_mask(masks);
        }

        probe.span(Phase::HvxCompute, 0, || {
            let is_short = products.is_some() && op.params.plain != 0 && largest_bias < LARGE_BIAS;
            if let Some(products) = products {
                let largest = if is_short {
                    scores::shorten(op, products, stripes, (masks.within(biases), self.owners), scores, peaks)
                } else {
                    largest_halfword(products.as_flattened())
                };
                if scores::is_coarse(op, largest) {
                    scores::find_coarse_rows(op, products, [self.pairs, stripes], (masks, self.owners), hvx_rows);
                }
            }
            if is_short && hvx_rows.is_empty() {
                return;
            }
            let product = self.by_keys(queries, keys);
            let mut owners = self.owners;
            for (pair, peak) in peaks.iter_mut().enumerate() {
                let long = Long { op, slopes: slopes[pair], masks: owners.next_pair().map(|owner| masks.of(owner)) };
                let (row_of_tiles, at) = (pair / TILE * stripes..(pair / TILE + 1) * stripes, pair % TILE);
                let (scores, room) = (&mut scores[row_of_tiles.clone()], &mut self.pair_room[..stripes]);
                let on_hvx = [0, 1].map(|row| products.is_none() || hvx_rows.contains(2 * pair + row));
                if let Some(products) = products.filter(|_| !is_short && on_hvx != [true; 2]) {
                    let tops = long.of_tiles(&products[row_of_tiles], at, room);
                    scores::narrow(room, tops, [true; 2], (scores, at), peak);
                }
                if on_hvx != [false; 2] {
                    product.on_hvx(pair, room);
                    if !header.oversized.is_empty() || !cached.oversized.is_empty() {
                        oversized::restore_scores(room, self.live.start, pair, &header.oversized, &cached.oversized);
                    }
                    let tops = long.of_floats(room);
                    scores::narrow(room, tops, on_hvx, (scores, at), peak);
                }
            }
        });
    }

    #[cold]
    fn poison_by_mask(&self, masks: Masks) {
        let spoilt = self.readers.rows().filter(|&(_, owner)| masks.is_spoilt(owner, self.live.len() / 2));
        spoilt.for_each(|(row, _)| self.header.poisoned.insert(row));
    }

    #[inline(always)]
    fn has_large_values(&self) -> bool {
        !self.cached[VALUES].outliers.is_empty() || !self.cached[VALUES].oversized.is_empty()
    }

    /// Turns the scores in `room` into `weights`. HMX, if it is used, then multiplies those by the values, into the same room. If some
    /// values are large, `copy` gets the others, which alone count.
    #[inline(never)]
    fn mix(&mut self, (weights, values): (&mut [Vector], &[Vector]), room: &mut [Vector], peaks: &mut [Peak]) {
        let Self { op, probe, cached: [_, cached], .. } = *self;
        if self.has_large_values() {
            self.copy_some(VALUES, values, &|cell| !cached.outliers.contains(cell) && !cached.oversized.contains(cell));
        }
        let stripes = self.live.len();
        let weigh = |scores: &[Vector], peaks: &mut [Peak], weights: &mut [Vector]| {
            probe.span(Phase::HvxCompute, 1, || {
                softmax::weigh(scores.as_chunks().0, stripes, peaks, weights.as_chunks_mut().0);
                clear_spare_rows(weights, peaks.len(), stripes);
            })
        };
        let Some(desk) = op.desk else { return weigh(room, peaks, weights) };

        // HMX takes most of the rows while the last are weighed, unless its results would reach their scores.
        let early = if cached.shape.across <= stripes { self.pairs.saturating_sub(1) / TILE * TILE } else { 0 };
        let usual = if self.has_large_values() { &*self.copy } else { values };
        let (early_peaks, late_peaks) = peaks.split_at_mut(early);
        let (early_weights, late_weights) = weights.split_at_mut(early * stripes);
        let (early_room, late_scores) = room.split_at_mut(early * stripes);
        let mut weigh_late = || weigh(late_scores, late_peaks, late_weights);
        if early == 0 {
            weigh_late();
        } else {
            weigh(early_room, early_peaks, early_weights);
            Product { pairs: early, ..self.by_values(early_weights, usual) }.on_hmx(
                desk,
                probe,
                Scale::Shrunk,
                early_room,
                &mut weigh_late,
            );
        }
        let late = Product { pairs: self.pairs - early, ..self.by_values(late_weights, usual) };
        late.on_hmx(desk, probe, Scale::Shrunk, &mut room[early * cached.shape.across..], &mut || {});
    }

    /// Merges the block into the state. It follows [`mix`](Self::mix).
    #[inline(never)]
    fn merge(
        &mut self,
        [weights, values]: [&[Vector]; 2],
        room: &mut [Vector],
        own: &mut [Statistics],
        (running, sums): (&mut [Statistics], &mut [Vector]),
    ) {
        let len = self.cached[VALUES].shape.across;
        let sums = sums.as_chunks_mut::<2>().0;
        softmax::merge(running, own);
        if self.op.desk.is_some() {
            add_tiles(room.as_chunks().0, len, own, sums);
        } else {
            let product = self.by_values(weights, if self.has_large_values() { self.copy } else { values });
            for (pair, factors) in own.iter().enumerate() {
                product.on_hvx(pair, self.pair_room);
                let scale = |rows: &[Vector; 2]| [0, 1].map(|row| rows[row].cast::<f32>() * factors[row].cast());
                softmax::accumulate(factors, self.pair_room, scale, &mut sums[pair * len..][..len]);
            }
        }
        if self.has_large_values() {
            self.add_outliers([weights, values], room, own, sums);
            self.add_oversized([weights, values], own, sums);
        }
    }

    /// Adds the products of the outliers among the values, for the rows that see any.
    #[cold]
    fn add_outliers(
        &mut self,
        [weights, values]: [&[Vector]; 2],
        room: &mut [Vector],
        factors: &[Factors],
        sums: &mut [[Vector; 2]],
    ) {
        let Self { cached: [_, cached], unusual_rows: rows, .. } = *self;
        rows.clear();
        self.readers.find(&cached.outliers, rows);
        let Some(desk) = self.op.desk.filter(|_| !rows.is_empty()) else { return };
        self.copy_some(VALUES, values, &|cell| cached.outliers.contains(cell) && !cached.oversized.contains(cell));
        let divisor = V::<i16>::splat(f16::from_f32_const(1.0 / VALUE_DIVISOR).to_bits() as i16).cast();
        for halves in &mut self.copy[..cached.shape.len()] {
            *halves = halves.cast::<f16>().product(divisor).cast();
            fence();
        }
        let products = self.by_values(weights, self.copy).on_hmx(desk, self.probe, Scale::Shrunk, room, &mut || {});
        let len = cached.shape.across;
        for (pair, half) in rows.iter().map(|row| (row / 2, row % 2)) {
            for (tile, sums) in products[pair / TILE * len..][..len].iter().zip(&mut sums[pair * len..]) {
                let [even, odd] = tile[pair % TILE].cast::<f16>().widen();
                add_scaled(
                    &mut sums[half],
                    if half == 0 { even } else { odd },
                    VALUE_DIVISOR * LIFT,
                    factors[pair][half],
                );
            }
        }
    }

    /// The same for the oversized ones, which are multiplied on HVX.
    #[cold]
    fn add_oversized(&mut self, [weights, values]: [&[Vector]; 2], factors: &[Factors], sums: &mut [[Vector; 2]]) {
        let Self { cached: [_, cached], unusual_rows: rows, .. } = *self;
        rows.clear();
        self.readers.find(&cached.oversized, rows);
        if rows.is_empty() {
            return;
        }
        self.copy_some(VALUES, values, &|cell| cached.oversized.contains(cell));
        let product = self.by_values(weights, self.copy);
        let len = cached.shape.across;
        for (pair, half) in rows.iter().map(|row| (row / 2, row % 2)) {
            product.on_hvx(pair, self.pair_room);
            for (terms, sums) in self.pair_room.iter().zip(&mut sums[pair * len..][..len]) {
                add_scaled(&mut sums[half], terms[half].cast(), oversized::DIVISOR, factors[pair][half]);
            }
        }
    }
}

/// Adds HMX's `products`, whose rows have `len` tiles.
#[inline(never)]
fn add_tiles(products: &[Tile], len: usize, factors: &[Factors], sums: &mut [[Vector; 2]]) {
    let mut sums = &mut sums[..factors.len() * len];
    for (row_of_tiles, factors) in factors.chunks(TILE).enumerate() {
        let products = &products[row_of_tiles * len..][..len];
        for (at, factors) in (0..TILE).zip(factors) {
            // This also makes up for HMX's shrinking.
            let own = Q::narrow(factors[0].cast() * float(LIFT), factors[1].cast() * float(LIFT));
            let sums = sums.split_off_mut(..len).expect("each pair has its sums");
            softmax::accumulate(factors, products, |tile: &Tile| tile[at].cast::<f16>().widening_mul(own), sums);
        }
    }
}

/// It is a call, so that no loop around it holds a qfloat.
#[inline(never)]
fn add_scaled(sum: &mut Vector, terms: V<f32>, gain: f32, factor: Vector) {
    *sum = ((terms * float(gain)).get() * factor.cast() + sum.cast::<f32>()).get().cast();
}
