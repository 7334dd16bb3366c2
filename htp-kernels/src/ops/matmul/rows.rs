//! Single rows of tiled weights, in fp32. A row's whole stripe is fetched, and one lane of it is unpacked.
//!
//! The tiles of Q4_K and Q5_K have their scales multiplied out into fp16. A scale and a minimum nearly cancel, which makes
//! that rounding show in single weights, so here they come from the original bytes that are kept beside the tiles.

use super::order::Order;
use crate::CHIP;
use crate::dma::{Rows, Stage, Transfers, stream};
use crate::failure::Failure;
use crate::hvx::{V, Vector, fence, unroll};
use crate::ieee;
use crate::math::int;
use crate::ops::Context;
use crate::ops::convert::{from_f16, nearest_f16};
use crate::pool::Worker;
use crate::tensor::Tensor;
use fastrpc_idl::trace::Phase;
use fastrpc_idl::{DataType, TileFormat, VECTOR_BYTES};
use htp_formats::{Format, with_format};

/// `width` is the columns of a job: whole steps.
pub fn run(
    context: &mut Context,
    [threads, width]: [u32; 2],
    [weights, kept]: [&Tensor; 2],
    ids: &Tensor,
    result: &Tensor,
) -> Result<(), Failure> {
    let (threads, width, format) =
        (threads as usize, width as usize, weights.data_type.tiles().expect("the weights are tiles"));
    let words = context.crew.probe().span(Phase::Flush, 0, || ids.words());
    let stripe_len = format.stripe_bytes(width) / VECTOR_BYTES;
    let ([columns, rows, ..], slot_len) = (weights.shape, stripe_len + width / 64 + width / 32);
    let kept = matches!(weights.data_type, DataType::Q4_K | DataType::Q5_K).then_some(kept);
    let units = context.units.clone();
    context.crew.run(threads, context.vtcm, 2 * slot_len, None, &|worker, area| {
        let [count, inner, outer, _] = ids.shape;
        let picks = (0..outer).flat_map(|b| (0..inner).flat_map(move |a| (0..count).map(move |index| (index, a, b))));
        let jobs = picks.take(units.end).skip(units.start).flat_map(|(index, a, b)| {
            let id = words.at(ids.row([a, b, 0]) + 4 * index);
            assert!((id as usize) < rows, "row {id} is asked for, but there are {rows}");
            super::steps(columns, width).map(move |first| Job {
                stripe: weights.row([id as usize / TileFormat::ROWS, a, b]) + format.stripe_bytes(first),
                kept: kept.map_or(0, |kept| kept.row([id as usize / TileFormat::ROWS, a, b]) + 2 * first),
                lane: id as usize % TileFormat::ROWS,
                result: result.row([index, a, b]) + 4 * first,
                columns: width.min(columns - first),
            })
        });
        let jobs = jobs.skip(worker.probe.track).step_by(threads);
        stream(
            worker,
            area,
            (2, slot_len),
            &mut Unpack { weights, kept, result, format, stripe_len, results_at: stripe_len + width / 64 },
            jobs,
        );
    })
}

/// Some columns of one row, with the offsets of their tiles, their kept bytes and their results.
struct Job {
    stripe: usize,
    kept: usize,
    lane: usize,
    result: usize,
    columns: usize,
}

struct Unpack<'a> {
    weights: &'a Tensor<'a>,
    /// Two bytes for each column of a stripe.
    kept: Option<&'a Tensor<'a>>,
    result: &'a Tensor<'a>,
    format: TileFormat,
    stripe_len: usize,
    results_at: usize,
}

impl Stage for Unpack<'_> {
    type Job = Job;

    fn fetch(&self, job: &Job, transfers: &mut Transfers) {
        let bytes = self.format.stripe_bytes(job.columns);
        transfers.fetch(self.weights, Rows { offset: job.stripe, bytes, count: 1, at: 0, pitch: 0 });
        if let Some(kept) = self.kept {
            transfers.fetch(
                kept,
                Rows { offset: job.kept, bytes: 2 * job.columns, count: 1, at: self.stripe_len, pitch: 0 },
            );
        }
    }

    fn compute(&mut self, job: &Job, slot: &mut [Vector], worker: &mut Worker) {
        let probe = worker.probe;
        let (fetched, row) = slot.split_at_mut(self.results_at);
        let (stripe, kept) = fetched.split_at(self.stripe_len);
        let row = &mut row[..job.columns / 32];
        probe.span(Phase::Expand, job.lane, || {
            with_format!(self.format, F => unpack::<F>(stripe, job.lane, self.kept.is_none(), row));
            if self.kept.is_some() {
                apply_kept_scales(kept, job.lane, row);
            }
        });
    }

    fn store(&self, job: &Job, transfers: &mut Transfers) {
        transfers.store(
            self.result,
            Rows { offset: job.result, bytes: 4 * job.columns, count: 1, at: self.results_at, pitch: 0 },
        );
    }
}

/// Turns codes into weights. Each 256 columns have sixteen kept bytes, each for 32 rows together.
#[inline(never)]
fn apply_kept_scales(kept: &[Vector], lane: usize, row: &mut [Vector]) {
    for (kept, row) in kept.as_chunks::<4>().0.iter().zip(row.chunks_mut(8)) {
        let byte = |index: usize| {
            let word = kept[index / 4].cast::<i32>().spread(index % 4 * 8 + lane / 4);
            word.shift_right(lane as u32 % 4 * 8) & int(0xff)
        };
        let [scale, min] = [0, 2].map(|index| from_f16(byte(index) | byte(index + 1).shift_left(8)).cast::<f32>());
        for (group, values) in row.iter_mut().enumerate() {
            let factor = |is_min: usize| {
                let own = byte(4 + 4 * is_min + group % 4);
                let low = byte(12 + group % 4).shift_right(4 * is_min as u32) & int(15);
                if group < 4 { own & int(63) } else { low | own.shift_right(6).shift_left(4) }.to_f32()
            };
            *values = (((factor(0) * scale).get() * values.cast()).get() - (factor(1) * min).get()).get().cast();
            fence();
        }
    }
}

/// One row of a block, with the scale and the minimum of each column.
#[derive(Clone, Copy)]
struct Block {
    codes: V<f32>,
    scales: V<f32>,
    mins: V<f32>,
}

/// The most blocks in a step of any format.
const MAX_BLOCKS: usize = 8;

/// Gives the weights if `scaled`, else their codes.
#[inline(never)]
fn unpack<F: Format>(stripe: &[Vector], lane: usize, scaled: bool, row: &mut [Vector]) {
    const { assert!(2 * F::PAIRS <= MAX_BLOCKS) };
    let mut blocks = [Block { codes: V::zero(), scales: V::zero(), mins: V::zero() }; MAX_BLOCKS];
    for (step, row) in stripe.chunks_exact(F::VECTORS).zip(row.chunks_mut(2 * F::PAIRS)) {
        unroll!(block < 2 * F::PAIRS => {
            blocks[block] = unpack_block::<F>(step, block, lane);
            // Interleaved, the blocks would need more registers than there are, and a qfloat must not be spilled.
            fence();
        });
        if scaled || !F::MINS {
            dequantise(&blocks, !matches!(F::TILES, TileFormat::MXFP4 | TileFormat::Q2_K), row);
        } else {
            row.iter_mut().zip(&blocks).for_each(|(values, block)| *values = block.codes.cast());
        }
    }
}

#[inline(always)]
fn unpack_block<F: Format>(step: &[Vector], block: usize, lane: usize) -> Block {
    // Each word of the row enters at the top, and pushes the earlier ones down.
    let mut words = Vector::zero();
    unroll!(index < 8 => words = words.align(F::codes(step, block, index).rotate(4 * lane), 4));
    let [codes, _] = words.rotate(96).cast::<i8>().unpack()[0].unpack();
    let codes = ((codes & int(0xff)) - int(F::ZERO.into())).to_f32();
    let (mut scales, mut mins) = (V::zero(), V::zero());
    unroll!(group < F::GROUPS => {
        let of_rows = F::scales(step, block, group);
        let is_earlier = V::<i32>::LANES.below(int(16 * group as i32));
        scales = is_earlier.choose(scales, of_rows.scale.get().spread(lane));
        mins = is_earlier.choose(mins, of_rows.min.cast().spread(lane));
    });
    // The scales need no such reordering: formats with two groups have their columns in the natural order.
    Block { codes: Order::of::<F>().natural[block % 2].apply(codes.cast()).cast(), scales, mins }
}

/// Fills `row` with `codes × scales + mins`, with the CPU's bits. `were_f16` tells how the scales are stored.
#[inline(never)]
fn dequantise(blocks: &[Block], were_f16: bool, row: &mut [Vector]) {
    /// A scale that was no fp16 is a power of two, or an fp16 times four bits, so these bits of it are zero.
    const SPARE_BITS: i32 = 0xff;
    // Before v79, widening left an error in the last place, or in many if the fp16 was subnormal.
    let as_stored = |widened: V<f32>| match (CHIP.extended_qfloat, were_f16) {
        (true, _) => widened,
        (false, true) => nearest_f16(widened),
        (false, false) => ((widened.cast() + int(SPARE_BITS / 2)) & int(!SPARE_BITS)).cast(),
    };
    for (values, block) in row.iter_mut().zip(blocks) {
        *values = ieee::multiply(block.codes, as_stored(block.scales)).cast();
        fence();
        *values = ieee::add(values.cast(), as_stored(block.mins)).cast();
        fence();
    }
}
