//! Turns the sums of a pair of stripes into results.

use super::super::jobs::Job;
use super::weights::FACTORS;
use super::{LOW, Multiply, gate};
use crate::hvx::{Column, Sums, Terms, V, Vector, cells, unroll};
use crate::tensor::Tensor;
use fastrpc_idl::VECTOR_BYTES;
use fastrpc_idl::matmul::features::{DIRECT_ADDEND, DIRECT_RESULTS, FINITE_ADD, MAKES_SLAB, ROUGH_ADD};
use fastrpc_idl::matmul::{Engine, HMX_TILE_ROWS, HMX_TILE_VECTORS as TILE};

impl Multiply<'_> {
    /// Turns the sums that HMX has made of one pair of stripes, which are now `idle_sums`, into the results of a job's
    /// stripes from `first` on: two of them, or one with a gate. `least` is the least sum that resolves a row.
    ///
    /// The sums have three places, which `sums_at` finds: 0 and 1 for the stripes, and `LOW`, which is spare by the time
    /// that they are read.
    #[inline(never)]
    pub(super) fn finish(&mut self, job: &Job, first: usize, least: u16, slot: &mut [Vector]) {
        let pass = self.pass;
        let rows = job.segment.rows;
        if pass.engine == Engine::HmxBytes {
            // HMX has left each stripe's sums as high and low bytes, one place further on.
            for stripe in 0..2 {
                let (joined, bytes) = self.idle_sums.split_at_mut(pass.sums_at(stripe + 1));
                join_bytes(&bytes[..rows.next_multiple_of(2 * HMX_TILE_ROWS) / 2], &mut joined[pass.sums_at(stripe)..]);
            }
        }

        // Find each stripe's sums, with the scales of their rows and columns.
        let first_token = self.chunk.first_token(job.segment, 0);
        let reads_directly = self.reads_directly();
        let scales =
            &self.prepared.wait()[pass.scales_at() + job.segment.first_row..][..rows.next_multiple_of(HMX_TILE_ROWS)];
        let (all_sums, spare) = self.idle_sums.split_at_mut(pass.sums_at(LOW));
        let sums = |number: usize| Sums {
            tiles: &all_sums[pass.sums_at(number)..][..rows.div_ceil(HMX_TILE_ROWS) * TILE],
            scales,
            factors: if pass.is_integer() { all_sums[FACTORS + number] } else { V::<f32>::splat(1.0).cast() },
            is_integer: pass.is_integer(),
        };

        // Results go straight to a resident tensor, or else into the slot, from which DMA stores them. The last argument of
        // `resident` says whether one row serves all, which only a bias does.
        let (own_results, own_earlier) = cells(slot).split_at(pass.layout.results);
        let results = |stripe: usize| match pass.params.has(DIRECT_RESULTS) {
            true => resident(job.result(pass), job.first + stripe, (first_token, rows), false),
            false => Column::new(&own_results[stripe..], job.count, rows),
        };

        // `fit` looks at a segment's sums until it has seen all its rows resolved, for each target, which is one of the
        // product's matrices.
        let mut note = |target: usize, number: usize| {
            let segment = Some(job.segment.first_row);
            let note = || self.hmx.fit.note((target, job.segment), &sums(number), least, self.thread);
            if self.resolved[target] != segment && note() {
                self.resolved[target] = segment;
            }
        };

        if pass.gated {
            (0..2).for_each(|target| note(target, target));
            let Some(slab) = pass.operands.destination.filter(|_| pass.params.has(MAKES_SLAB)) else {
                return gate::apply(pass.params, &mut [sums(0), sums(1)], self.gate, &results(first));
            };
            // The gate's loop writes its results with no gaps, and the slab's tiles are a pitch apart. So they go by way of
            // the spare place.
            gate::apply_for_slab(&pass.params.gate, &mut [sums(0), sums(1)], rows, spare);
            let tiles = slab.cells((job.first + first) * TILE * VECTOR_BYTES);
            let tile_pitch = job.result(pass).shape[0] / 32 * TILE;
            for (number, tile) in spare.as_chunks::<TILE>().0[..rows.div_ceil(HMX_TILE_ROWS)].iter().enumerate() {
                Column::new(&tiles[number * tile_pitch..], 1, TILE).fill(tile);
            }
            return;
        }
        for stripe in first..job.count.min(first + 2) {
            // A bias is one row, which a pitch of 0 repeats.
            let earlier = job.earlier(pass).map(|earlier| match reads_directly {
                true => resident(earlier, job.first + stripe, (first_token, rows), job.has_bias(pass)),
                false => Column::new(&own_earlier[stripe..], if job.has_bias(pass) { 0 } else { job.count }, rows),
            });
            note(job.target, stripe - first);
            let sums = sums(stripe - first);
            // Over the first columns, what is added is a fused `ADD`'s operand. That sum is rounded as the CPU's is, unless
            // the plan allows less. Later it is the product so far, whose last place does not matter. `Finite` is `Rough` for
            // terms that are known to be finite. `params.first_column` is where this step starts in the weights' depth, as
            // for a slab, and `pass.first_column` is where the pass starts in the step.
            let is_first = pass.params.first_column == 0 && pass.first_column == 0;
            let terms = match is_first && !pass.params.has(ROUGH_ADD) {
                true => Terms::Exact,
                false if pass.params.has(FINITE_ADD) => Terms::Finite,
                false => Terms::Rough,
            };
            sums.widen(earlier.as_ref().map(|earlier| (earlier, terms)), &results(stripe));
        }
    }

    /// Whether what the products are added to is read where it is.
    pub(super) fn reads_directly(&self) -> bool {
        self.pass.params.has(if self.pass.first_column > 0 { DIRECT_RESULTS } else { DIRECT_ADDEND })
    }
}

/// Gives one stripe of a resident tensor, for so many `rows` from `first` on. A tensor that `is_one_row` repeats that.
#[inline(always)]
fn resident<'t>(tensor: &'t Tensor, stripe: usize, (first, rows): (usize, usize), is_one_row: bool) -> Column<'t> {
    let stride = if is_one_row { 0 } else { tensor.strides[0] };
    Column::new(tensor.cells(first * stride + stripe * VECTOR_BYTES), stride / VECTOR_BYTES, rows)
}

/// Joins HMX's sums of 8-bit activations: each tile of high bytes, and the tile of low bytes after it, make two tiles of
/// halfwords. A vector of bytes has four rows: its even bytes make one vector of two rows, and its odd bytes the next.
#[inline(never)]
fn join_bytes(bytes: &[Vector], halfwords: &mut [Vector]) {
    let both_tiles = bytes.as_chunks::<{ 2 * TILE }>().0.iter().zip(halfwords.as_chunks_mut::<{ 2 * TILE }>().0);
    for (bytes, halfwords) in both_tiles {
        // A tile has 16 vectors, and one `unroll!` repeats at most eight times.
        unroll!(half < 2 => unroll!(within < TILE / 2 => {
            let index = half * TILE / 2 + within;
            let [even, odd] = bytes[TILE + index].cast::<i16>().split_bytes(bytes[index].cast());
            (halfwords[2 * index], halfwords[2 * index + 1]) = (even.cast(), odd.cast());
        }));
    }
}

/// Adds the sums of a fine stripe's low bytes to those of its high bytes. Both are in the same units.
#[inline(never)]
pub fn add_low(high: &mut [Vector], low: &[Vector]) {
    for (high, low) in high.iter_mut().zip(low) {
        *high = (high.cast::<i16>() + low.cast()).cast();
    }
}
