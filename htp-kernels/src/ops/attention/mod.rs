//! Attention, as `fastrpc_idl::attention` lays it out.
//!
//! Queries, keys, weights and values all go into HMX's tiles, whichever engine multiplies them. `jobs` lists a thread's work, and
//! `transfers` moves its data. `cache` loads a block, and `unit` starts and finishes a state. Between the two, `block` takes a unit
//! through a block, by way of `product`, `mask`, `short` or `long` scores, `softmax` and `sums`.
//!
//! `guard` keeps out what fp16 cannot hold, and `oversized` scales what the other types of cache can.

mod block;
mod cache;
mod guard;
mod jobs;
mod long;
mod mask;
mod oversized;
mod product;
mod short;
mod softmax;
mod sums;
mod transfers;
mod unit;

use super::Context;
use crate::broadcast::Broadcast;
use crate::dma::{Stage, Transfers, stream};
use crate::failure::{Failure, failure};
use crate::hmx::{self, HmxQueue};
use crate::hvx::{V, Vector, fill_from};
use crate::monitor::Probe;
use crate::pool::{Assistant, Duties, Worker};
use crate::relay::{Relay, Slots};
use crate::tensor::Tensor;
use cache::Cached;
use core::mem::MaybeUninit;
use core::sync::atomic::AtomicBool;
use fastrpc_idl::VECTOR_BYTES;
use fastrpc_idl::attention::{Layout, Params};
use fastrpc_idl::matmul::HMX_TILE_VECTORS;
use fastrpc_idl::trace::Phase;
use guard::{Cells, Rows};
use half::f16;
use jobs::{Job, Jobs, Task};

/// Indices of the two halves of the cache.
const KEYS: usize = 0;
const VALUES: usize = 1;

/// What all threads know of the op.
struct Op<'a> {
    params: &'a Params,
    layout: &'a Layout,
    queries: &'a Tensor<'a>,
    cache: [&'a Tensor<'a>; 2],
    result: &'a Tensor<'a>,
    slopes: &'a Tensor<'a>,
    mask: Option<&'a Tensor<'a>>,
    sinks: Option<&'a Tensor<'a>>,
    hmx_queue: Option<&'a HmxQueue<'a>>,
    states: &'a Relay<'a, unit::Header>,
    blocks: &'a Broadcast<'a, Cached>,
}

/// Computes this process's sweeps of an attention op. After the five tensors that it always has come the mask and then the
/// sinks, if it has those. `slopes` has an fp32 for each head: ALiBi's factor for its mask, which is 1 without ALiBi.
///
/// The workers share two things in VTCM: the units' states, which they update block by block in order, and the blocks that
/// are loaded, which one or more of them write and all may read. The HMX thread is their assistant.
pub fn run(context: &mut Context, params: &Params, tensors: &[Tensor]) -> Result<(), Failure> {
    let [queries, keys, values, result, slopes, rest @ ..] = tensors else {
        return Err(failure!(Invalid, "attention cannot have {} tensors", tensors.len()));
    };
    let layout = &Layout::new(params, [keys.shape[0], values.shape[0]]);
    let state_count = params.states();
    let (bias, rest_of_vtcm) = context.vtcm.split_at_mut(HMX_TILE_VECTORS);
    let (states, rest_of_vtcm) = rest_of_vtcm.split_at_mut(state_count * layout.state());
    let (blocks, areas) = rest_of_vtcm.split_at_mut(params.resident as usize * layout.block());
    let unit = (params.hmx != 0).then(|| hmx::Unit::needed(context.hmx));
    let hmx_queue = unit.transpose()?.map(|unit| HmxQueue::new(unit, bias));
    let mut state_slots = Slots::new();
    let mut block_slots = [const { MaybeUninit::uninit() }; _];
    let op = Op {
        params,
        layout,
        queries,
        cache: [keys, values],
        result,
        slopes,
        mask: rest.first().filter(|_| params.masked != 0),
        sinks: rest.last().filter(|_| params.sinks != 0),
        hmx_queue: hmx_queue.as_ref(),
        states: &Relay::new(
            states,
            &mut state_slots,
            state_count,
            [layout.fixed.iter().sum(), layout.state()],
            params.blocks,
        ),
        blocks: &Broadcast::new(
            blocks,
            &mut block_slots,
            params.resident as usize,
            layout.tiles,
            [params.pieces(), params.units],
        ),
    };
    let serve = op.hmx_queue.map(|hmx_queue| |probe: Probe, duties: &mut Duties| hmx_queue.serve(probe, duties));
    let assistant = serve.as_ref().map(|serve| serve as &Assistant);
    let sweeps = context.units.clone();
    context.workers.run(params.threads as usize, areas, layout.thread(params), assistant, &|worker, area| {
        let (private, area) = area.split_at_mut(layout.private.iter().sum());
        let jobs = Jobs::new(&op, sweeps.clone(), worker.probe.track);
        let mut thread =
            Thread { op: &op, private, outliers: Cells::default(), rows: Rows::default(), failed: worker.failed };
        stream(worker, area, (params.slots as usize, layout.slot.iter().sum()), &mut thread, jobs);
    })?;
    context.hmx_ops += params.hmx;
    Ok(())
}

impl Op<'_> {
    /// Whether each head has a mask of its own.
    fn has_head_masks(&self) -> bool {
        // The first period is the mask's count of heads.
        self.params.mask_periods[0].get() > 1
    }
}

/// Cuts an area into parts of these lengths.
fn parts<const N: usize>(mut area: &mut [Vector], lens: [usize; N]) -> [&mut [Vector]; N] {
    lens.map(|len| area.split_off_mut(..len).expect("the parts fit in their area"))
}

/// What a thread keeps from one job to the next.
struct Thread<'a> {
    op: &'a Op<'a>,
    private: &'a mut [Vector],
    /// Room for the keys that are too large for HMX, which depends on the unit in hand.
    outliers: Cells,
    /// Room for the rows that leave the usual path.
    rows: Rows,
    failed: &'a AtomicBool,
}

impl Stage for Thread<'_> {
    type Job = Job;

    fn fetch(&self, job: &Job, transfers: &mut Transfers) {
        self.op.fetch(job, transfers);
    }

    /// Does a job's task. A load puts some positions of the keys or the values into the block's tiles, which are looked over
    /// once all positions are there. The other tasks set up the unit's state, or take the unit through the block, or do both.
    /// `job.issue` names the room of the block's tiles, and `job.turn` the unit's state and the block's turn at it.
    fn compute(&mut self, job: &Job, slot: &mut [Vector], worker: &mut Worker) {
        let probe = worker.probe;
        let load = |half: usize, rows: &mut [Vector]| {
            let write = |cached: &Cached, tiles: &_| {
                probe.span(Phase::Expand, half, || cached.load(self.op, half, job, rows, tiles))
            };
            self.op.blocks.write((job.issue, half), self.failed, write, |cached, tiles| {
                cached.finish(self.op, half, job, tiles);
                // HMX adds up the softmax's weights by multiplying them by a stripe of ones, which follows the keys. No
                // later block overwrites that, so it is written only in round 0, the first use of this room. Without HMX
                // the stripe is empty.
                if half == KEYS && job.issue.round == 0 {
                    let one = V::<i16>::splat(f16::ONE.to_bits() as i16);
                    fill_from(tiles, (tiles.len() - self.op.layout.ones) * VECTOR_BYTES, one.cast());
                }
            })
        };
        match job.task {
            Task::LoadKeys => return load(KEYS, slot),
            Task::LoadValues => return load(VALUES, slot),
            Task::Start | Task::StartAndAttend => self.op.states.open(job.turn, self.failed, |fixed, running| {
                let [queries, _, per_head] = parts(slot, self.op.layout.operands);
                probe.span(Phase::Prepare, job.first_token, || {
                    unit::start(self.op, job, queries, per_head, [fixed, running])
                })
            }),
            Task::Attend => {}
        }
        if job.task != Task::Start {
            let op = self.op;
            let failed = self.failed;
            op.blocks.read(job.issue, failed, |cached, tiles| block::attend(self, job, (cached, tiles), slot, probe));
        }
    }

    fn store(&self, job: &Job, transfers: &mut Transfers) {
        self.op.store(job, transfers);
    }
}
