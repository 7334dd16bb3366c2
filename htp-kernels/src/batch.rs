//! Runs the ops of a batch in order.
//!
//! They run in *stints*, during which VTCM and the vector units are held. A stint ends early for another program that
//! wants them, and at a barrier that takes long, since whoever is awaited may need them too.

use crate::failure::{Failure, catch, failure};
use crate::fence::Fence;
use crate::monitor::{Probe, Tables};
use crate::ops::{self, Context};
use crate::os::mapping::Mappings;
use crate::pool::{Crew, Worker};
use crate::scout::Scout;
use crate::session::Shared;
use crate::tensor::Tensor;
use crate::{hmx, os};
use fastrpc_idl::batch::{BufferDesc, MAX_OP_TENSORS, OpDesc, Opcode, PAGE_BYTES, Reply, Request, WORDS_BUFFER};
use fastrpc_idl::matmul::QUANTISED_VECTORS;
use fastrpc_idl::trace::{OPS_TRACK, Phase, TICKS_PER_SECOND};
use heapless::Vec;

/// How long a stint lasts before it gives way: 2 ms. Two busy programs would otherwise change places after every op.
const STINT_TICKS: u32 = (TICKS_PER_SECOND * 2e-3) as u32;
/// The time that a waiting program gets to take VTCM, before it is asked for again.
const HAND_OVER_US: u64 = 100;

/// How far a batch has come. It outlasts a panic.
pub struct Progress<'a> {
    reply: &'a mut Reply,
    /// The cycle counter's low word when the last op ended.
    lap: u32,
    /// The timer's at the start.
    start: u32,
    /// With the buffer that it is on, which must stay mapped.
    fence: Option<(Fence, BufferDesc)>,
}

impl<'a> Progress<'a> {
    pub fn new(reply: &'a mut Reply) -> Self {
        Self { reply, lap: os::cycles(), start: os::ticks(), fence: None }
    }

    /// # Safety
    /// Only the dispatcher may call this, with its own worker, and it must call [`end`](Self::end) next.
    pub unsafe fn run(
        &mut self,
        shared: &Shared,
        worker: &mut Worker,
        mappings: &mut Mappings,
        request: &Request,
    ) -> Result<(), Failure> {
        // SAFETY: the tables do not outlive this call.
        let tables = &unsafe { shared.monitor.begin(request) }?;
        let (probe, vtcm, seat) = (worker.probe, &shared.vtcm, request.seat);
        mappings.begin(tables.buffers.len());
        if seat.members > 0 {
            let board = tables.buffers[seat.buffer as usize];
            assert!(board.bytes as usize >= PAGE_BYTES);
            let address = mappings.map(tables.buffers, seat.buffer as usize, &[board])?;
            // SAFETY: the board is among what every op needs, and `unmap` leaves it.
            self.fence = Some((unsafe { Fence::new(address, seat) }, board));
        }
        while let Some(op) = tables.ops.get(self.reply.ops_done as usize) {
            match Opcode::from_id(op.opcode) {
                Some(Opcode::Unmap) => probe.span(Phase::Map, 0, || self.unmap(op, tables, mappings)),
                Some(Opcode::Barrier) => {
                    let idle = || {
                        if vtcm.is_contested() {
                            vtcm.lend()
                        }
                    };
                    probe.span(Phase::Fence, 0, || self.fence().pass(op.units[0], idle))?;
                }
                _ => {
                    if vtcm.is_held() && vtcm.is_wanted() {
                        vtcm.lend();
                        os::thread::sleep(HAND_OVER_US);
                    }
                    // SAFETY: the caller's contract.
                    unsafe { self.stint(shared, worker, mappings, tables) }?;
                    continue;
                }
            }
            self.advance(shared);
        }
        Ok(())
    }

    /// # Safety
    /// As for [`run`](Self::run).
    unsafe fn stint<'s>(
        &mut self,
        shared: &'s Shared,
        worker: &mut Worker,
        mappings: &mut Mappings,
        tables: &Tables,
    ) -> Result<(), Failure> {
        // SAFETY: this is the one dispatcher, and both slices are out of use when this call returns.
        let (vtcm, cached) = unsafe {
            let vtcm =
                shared.vtcm.take().map_err(|code| failure!(Resource, "another program keeps VTCM ({code:#x})"))?;
            (vtcm, core::slice::from_raw_parts_mut(shared.cached.as_ptr(), QUANTISED_VECTORS))
        };
        let (probe, start) = (worker.probe, os::ticks());
        // SAFETY: this is the one dispatcher. It cancels below, in `compute`, and after a panic.
        let mut scout = unsafe { Scout::new(&shared.pool, vtcm) };
        let mut ops = |crew, scout: &mut Scout<'s>| {
            let hmx = hmx::Unit::of(&shared.vtcm);
            let mut context = Context { crew, vtcm: &mut [], cached, hmx, pieces: None, units: 0..0, hmx_ops: 0 };
            while let Some(op) = tables.ops.get(self.reply.ops_done as usize) {
                probe.beat(Some(self.reply.ops_done as usize));
                match Opcode::from_id(op.opcode) {
                    Some(Opcode::Unmap) => {
                        scout.cancel();
                        probe.span(Phase::Map, 0, || self.unmap(op, tables, mappings))
                    }
                    Some(Opcode::Barrier) => {
                        let wanted = || shared.vtcm.is_wanted();
                        if !probe.span(Phase::Fence, 0, || self.fence().try_pass(op.units[0], wanted))? {
                            break;
                        }
                    }
                    _ => self.compute(&mut context, scout, op, tables, mappings)?,
                }
                self.reply.hmx_ops += core::mem::take(&mut context.hmx_ops);
                self.advance(shared);
                if shared.vtcm.is_wanted() && os::ticks().wrapping_sub(start) > STINT_TICKS {
                    break;
                }
            }
            Ok(())
        };
        let muster = |crew| {
            let outcome = catch(|| ops(crew, &mut scout)).flatten();
            let cancelled = if scout.is_waiting() { catch(|| scout.cancel()) } else { Ok(()) };
            outcome.and(cancelled)
        };
        // SAFETY: this is the one dispatcher, and a panic is caught.
        unsafe { Crew::muster(&shared.pool, worker, muster) }
    }

    fn compute<'c, 's: 'c>(
        &self,
        context: &mut Context<'c, '_>,
        scout: &mut Scout<'s>,
        op: &OpDesc,
        tables: &Tables,
        mappings: &mut Mappings,
    ) -> Result<(), Failure> {
        let descs = &tables.tensors[op.tensors[0] as usize..op.tensors[1] as usize];
        let buffers = || descs.iter().filter(|desc| desc.buffer != WORDS_BUFFER).map(|desc| desc.buffer as usize);
        let mut tensors = Vec::<_, MAX_OP_TENSORS>::new();
        for desc in descs {
            let index = desc.buffer as usize;
            let base = match mappings.find(tables.buffers, index) {
                Some(base) => base,
                None if desc.buffer == WORDS_BUFFER => 0,
                None => context.crew.probe().span(Phase::Map, index, || {
                    scout.cancel();
                    self.map(index, &mut buffers(), tables, mappings)
                })?,
            };
            // SAFETY: what an op needs stays mapped until it ends.
            let tensor = unsafe { Tensor::new(desc, tables, base) }?;
            tensors.push(tensor).map_err(|_| failure!(Invalid, "{} tensors are too many", descs.len()))?;
        }
        context.units = op.units[0] as usize..op.units[1] as usize;
        let current = self.reply.ops_done as usize;
        scout.look_ahead(current, tables, mappings);
        // SAFETY: the feed leaves that part alone, and the last op's borrow of it has ended.
        (context.vtcm, context.pieces) = (unsafe { &mut *scout.vtcm() }, scout.pieces(current));
        ops::run(context, op.opcode, &tables.words[op.params as usize..], &tensors)?;
        scout.pass(current);
        Ok(())
    }

    /// Maps one of the buffers that an op `uses`.
    #[cold]
    fn map(
        &self,
        index: usize,
        uses: &mut dyn Iterator<Item = usize>,
        tables: &Tables,
        mappings: &mut Mappings,
    ) -> Result<usize, Failure> {
        let mut needed = Vec::<_, { MAX_OP_TENSORS + 1 }>::from_iter(self.fence.as_ref().map(|fence| fence.1));
        for &buffer in uses.filter_map(|index| tables.buffers.get(index)) {
            // An op with too many tensors is refused before it runs.
            _ = (!needed.contains(&buffer)).then(|| needed.push(buffer));
        }
        mappings.map(tables.buffers, index, &needed)
    }

    fn unmap(&self, op: &OpDesc, tables: &Tables, mappings: &mut Mappings) {
        let buffers = bytemuck::cast_slice(&tables.words[op.params as usize..][..2 * op.units[1] as usize]);
        assert!(self.fence.as_ref().is_none_or(|(_, board)| !buffers.contains(board)), "the board must stay mapped");
        mappings.remove(buffers);
    }

    fn fence(&mut self) -> &mut Fence {
        &mut self.fence.as_mut().expect("a batch with barriers has a board").0
    }

    /// Counts an op as done. All time since the one before is its own.
    fn advance(&mut self, shared: &Shared) {
        let start = self.lap;
        let index = self.reply.ops_done as usize;
        Probe::new(&shared.monitor, OPS_TRACK).span_from(start, Phase::Op, index);
        self.reply.ops_done += 1;
        self.count_cycles();
    }

    /// Measures in laps, so that the cycle counter's low word is enough.
    fn count_cycles(&mut self) {
        let start = core::mem::replace(&mut self.lap, os::cycles());
        self.reply.cycles += u64::from(self.lap.wrapping_sub(start));
    }

    /// Completes the reply. A failure releases the other members of the board.
    pub fn end(mut self, outcome: Result<(), Failure>) {
        if let Err(failure) = outcome {
            self.fence.iter().for_each(|(fence, _)| fence.fail());
            self.reply.status = failure.status as u32;
            self.reply.message_bytes = failure.message().len() as u32;
            self.reply.message[..failure.message().len()].copy_from_slice(failure.message().as_bytes());
        }
        self.count_cycles();
        self.reply.ticks = os::ticks().wrapping_sub(self.start);
    }
}
