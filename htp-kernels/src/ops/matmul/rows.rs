//! Single rows of tiled weights, in fp32. A row's whole stripe is fetched, and one lane of it is unpacked.

use super::order::Order;
use crate::CHIP;
use crate::dma::{Rows, Stage, Transfers, stream};
use crate::failure::Failure;
use crate::hvx::{V, Vector, fence, unroll};
use crate::ieee;
use crate::math::int;
use crate::ops::Context;
use crate::pool::Worker;
use crate::tensor::Tensor;
use fastrpc_idl::trace::Phase;
use fastrpc_idl::{TileFormat, VECTOR_BYTES};
use htp_formats::{Format, with_format};

/// Fills this process's rows of `result` with the rows of `weights` that the I32 `ids` pick, in fp32. Without `ids` it
/// takes all rows in order. It panics at an id that is no row's.
///
/// `width` is the columns of a job, a multiple of those that the format unpacks at a time. A job fetches that much of the
/// stripe that its row is in.
pub fn run(
    context: &mut Context,
    [threads, width]: [u32; 2],
    weights: &Tensor,
    ids: Option<&Tensor>,
    result: &Tensor,
) -> Result<(), Failure> {
    let threads = threads as usize;
    let width = width as usize;
    let format = weights.data_type.tiles().expect("the weights are tiles");
    // `words` refreshes the core's cache of the ids, which is traced as a flush.
    let ids = context.workers.probe().span(Phase::Flush, 0, || ids.map(|ids| (ids, ids.words())));
    let stripe_len = format.stripe_bytes(width) / VECTOR_BYTES;
    let [columns, rows, ..] = weights.shape;
    // A slot has a job's tiles, and then its row of fp32. Each thread has two slots.
    let slot_len = stripe_len + width / 32;
    let units = context.units.clone();
    context.workers.run(threads, context.vtcm, 2 * slot_len, None, &|worker, area| {
        let [_, count, inner, outer] = result.shape;
        // `units` are this process's rows of the result, which `picks` lists by their indices along dimensions 1 to 3. Ids
        // and results have four bytes each.
        let picks = (0..outer).flat_map(|b| (0..inner).flat_map(move |a| (0..count).map(move |index| (index, a, b))));
        let jobs = picks.take(units.end).skip(units.start).flat_map(|(index, a, b)| {
            let id = ids.map_or(index as i32, |(ids, words)| words.at(ids.row([a, b, 0]) + 4 * index));
            assert!((id as usize) < rows, "row {id} is asked for, but there are {rows}");
            super::steps(columns, width).map(move |first| Job {
                stripe: weights.row([id as usize / TileFormat::ROWS, a, b]) + format.stripe_bytes(first),
                lane: id as usize % TileFormat::ROWS,
                result: result.row([index, a, b]) + 4 * first,
                columns: width.min(columns - first),
            })
        });
        // The threads take the jobs in turn, and `track` is this one's number.
        let jobs = jobs.skip(worker.probe.track).step_by(threads);
        stream(worker, area, (2, slot_len), &mut Unpack { weights, result, format, stripe_len }, jobs);
    })
}

/// Some columns of one row, with the offsets of their tiles and their results.
struct Job {
    stripe: usize,
    lane: usize,
    result: usize,
    columns: usize,
}

struct Unpack<'a> {
    weights: &'a Tensor<'a>,
    result: &'a Tensor<'a>,
    format: TileFormat,
    stripe_len: usize,
}

impl Stage for Unpack<'_> {
    type Job = Job;

    fn fetch(&self, job: &Job, transfers: &mut Transfers) {
        let bytes = self.format.stripe_bytes(job.columns);
        transfers.fetch(self.weights, Rows { offset: job.stripe, bytes, count: 1, at: 0, pitch: 0 });
    }

    fn compute(&mut self, job: &Job, slot: &mut [Vector], worker: &mut Worker) {
        let probe = worker.probe;
        let (stripe, row) = slot.split_at_mut(self.stripe_len);
        let row = &mut row[..job.columns / 32];
        probe.span(Phase::Expand, job.lane, || with_format!(self.format, F => unpack::<F>(stripe, job.lane, row)));
    }

    fn store(&self, job: &Job, transfers: &mut Transfers) {
        transfers.store(
            self.result,
            Rows { offset: job.result, bytes: 4 * job.columns, count: 1, at: self.stripe_len, pitch: 0 },
        );
    }
}

/// One row of a block, with the scale and the minimum of each column.
#[derive(Clone, Copy)]
struct Block {
    codes: V<f32>,
    scales: V<f32>,
    mins: V<f32>,
}

/// The most pairs of blocks that any format unpacks at once.
const MAX_PAIRS: usize = 8;
/// fp16's least number is two to the minus this.
const LEAST_F16: i32 = 24;

/// Fills `row` with the stripe's row number `lane` in fp32, a vector for each block. It takes `F::PAIRS` pairs of blocks at a
/// time, whose tiles fill whole vectors.
#[inline(never)]
fn unpack<F: Format>(stripe: &[Vector], lane: usize, row: &mut [Vector]) {
    let mut pairs = [[Block { codes: V::zero(), scales: V::zero(), mins: V::zero() }; 2]; MAX_PAIRS];
    for (tiles, row) in stripe.chunks_exact(F::VECTORS).zip(row.chunks_mut(2 * F::PAIRS)) {
        if F::TILES.columns() == 256 {
            // Unrolled, the code for such tiles would be long. Hiding the count of pairs keeps the compiler from unrolling
            // the loop.
            unpack_in_loop::<F>(tiles, lane, core::hint::black_box(&mut pairs[..F::PAIRS]));
        } else {
            unroll!(pair < F::PAIRS => unpack_pair::<F>(tiles, pair, lane, &mut pairs[pair]));
        }
        // MXFP4's scales are powers of two. The others are multiples of two to the minus `least_power`, from which
        // `dequantise` can tell their exact values.
        let least_power = (F::TILES != TileFormat::MXFP4).then_some(LEAST_F16 + F::FACTOR_FRACTION_BITS as i32);
        dequantise(pairs.as_flattened(), least_power, row);
    }
}

/// Unpacks row `lane` of all the pairs of blocks in `tiles`. Unrolled, the code for 256 columns would be long. The pairs
/// differ only in offsets and shifts.
#[inline(never)]
fn unpack_in_loop<F: Format>(tiles: &[Vector], lane: usize, pairs: &mut [[Block; 2]]) {
    let tiles = &tiles[..F::VECTORS];
    for (pair, blocks) in pairs.iter_mut().enumerate().take(F::PAIRS) {
        unpack_pair::<F>(tiles, pair, lane, blocks);
    }
}

/// Unpacks row `lane` of both blocks of a `pair`, from some `tiles` of a stripe.
#[inline(always)]
fn unpack_pair<F: Format>(tiles: &[Vector], pair: usize, lane: usize, blocks: &mut [Block; 2]) {
    // Interleaved, the blocks would need more registers than there are, and a qfloat must not be spilled.
    blocks[0] = unpack_block::<F>(tiles, 2 * pair, lane);
    fence();
    blocks[1] = unpack_block::<F>(tiles, 2 * pair + 1, lane);
    fence();
}

/// Unpacks one row of one `block`, from some `tiles` of a stripe that fill whole vectors. There each of the 32 rows
/// has a `lane`. In the result each column has one, and the codes have the format's zero point taken off.
#[inline(always)]
fn unpack_block<F: Format>(tiles: &[Vector], block: usize, lane: usize) -> Block {
    // The row's codes are a word in each of eight vectors. Each word enters at the top, and pushes the earlier ones down.
    let mut words = Vector::zero();
    unroll!(index < 8 => words = words.align(F::codes(tiles, block, index).rotate(4 * lane), 4));
    // The 32 codes are now the last 32 bytes. They move to the start and widen to words, whose sign extension the mask
    // drops.
    let [codes, _] = words.rotate(96).cast::<i8>().unpack()[0].unpack();
    let codes = ((codes & int(0xff)) - int(F::ZERO.into())).to_f32();
    // A block has one scale, or one for each group of 16 columns. Each group sets the lanes from its own first on.
    let (mut scales, mut mins) = (V::zero(), V::zero());
    unroll!(group < F::GROUPS => {
        let of_rows = F::scales(tiles, block, group);
        let is_earlier = V::<i32>::LANES.below(int(16 * group as i32));
        scales = is_earlier.choose(scales, of_rows.scale.get().spread(lane));
        mins = is_earlier.choose(mins, of_rows.min.cast().spread(lane));
    });
    // The scales need no such reordering: no order takes a column out of its group.
    Block { codes: Order::of::<F>().natural[block % 2].apply(codes.cast()).cast(), scales, mins }
}

/// Before v79, widening a scale leaves an error in its last places. This takes that away again.
///
/// A scale is an fp16 times a factor of up to 128, and so a multiple of two to the minus `least_power`. If there is no
/// `least_power`, it is a power of two.
#[inline(always)]
fn exact_scale(widened: V<f32>, least_power: Option<i32>) -> V<f32> {
    /// No scale has more than 18 significant bits, so these are zero.
    const SPARE_BITS: i32 = 0x3f;
    /// Below this the fp16 may have been subnormal, and the error then reaches further up.
    const SMALL: f32 = 1.0 / 128.0;
    const FRACTION_BITS: u32 = 23;

    let magnitude = widened.magnitude();
    let mut exact = (magnitude + int(SPARE_BITS / 2)) & int(!SPARE_BITS);
    if let Some(least_power) = least_power {
        // Round a small scale to the nearest such multiple. Adding to the exponent counts it in halves of one, and the
        // `max` keeps zero from going negative on the way back.
        let halves = (magnitude + int((least_power + 1) << FRACTION_BITS)).cast::<f32>().truncate();
        let whole = (halves + int(1)).shift_right(1).to_f32();
        let small = (whole.cast() - int(least_power << FRACTION_BITS)).max(V::zero());
        exact = magnitude.below(int(SMALL.to_bits().cast_signed())).choose(small, exact);
    }
    (exact | (widened.cast() ^ magnitude)).cast()
}

/// Fills `row` with `codes × scales + mins`, a vector for each block, rounded as the CPU does.
///
/// Before v79 the scales are a little off from their widening. They are multiples of two to the minus `least_power`, or
/// else powers of two, from which their stored values are found again.
#[inline(never)]
fn dequantise(blocks: &[Block], least_power: Option<i32>, row: &mut [Vector]) {
    let as_stored = |widened| if CHIP.extended_qfloat { widened } else { exact_scale(widened, least_power) };
    for (values, block) in row.iter_mut().zip(blocks) {
        *values = ieee::multiply(block.codes, as_stored(block.scales)).cast();
        fence();
        *values = ieee::add(values.cast(), as_stored(block.mins)).cast();
        fence();
    }
}
