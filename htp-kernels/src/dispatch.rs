//! The dispatcher: takes requests from the packet queue, runs their ops in order and replies.

use crate::dma::Ring;
use crate::failure::{Failure, catch, failure};
use crate::monitor::{Probe, Tables};
use crate::ops::{self, Context};
use crate::os::mapping::Mappings;
use crate::pool::{Crew, Worker};
use crate::session::Shared;
use crate::tensor::Tensor;
use crate::{hmx, os};
use bytemuck::Zeroable;
use core::sync::atomic::Ordering::SeqCst;
use fastrpc_idl::batch::{Command, MAX_OP_TENSORS, OpDesc, Reply, Request};
use fastrpc_idl::matmul::QUANTISED_VECTORS;
use fastrpc_idl::trace::{OPS_TRACK, Phase};

/// How long VTCM is kept for a next batch.
const LINGER_US: u32 = 10_000;
/// How often an idle dispatcher looks whether it should stop.
const IDLE_US: u32 = 50_000;

/// The life of the dispatcher's thread.
///
/// # Safety
/// A session must have one such thread, and a thread for every other seat of its pool.
pub unsafe fn serve(shared: &Shared) {
    let mut ring = Ring::new();
    let worker = shared.pool.worker(&mut ring, &shared.monitor, 0);
    let mut dispatcher = Dispatcher { shared, worker, mappings: Mappings::default() };
    let (packets, vtcm, stopping) = (&shared.packets, &shared.vtcm, || shared.stopping.load(SeqCst));
    while !stopping() {
        let outcome = match packets.receive(if vtcm.is_held() { LINGER_US } else { IDLE_US }, stopping) {
            Ok(Some(request)) => {
                packets.send(&dispatcher.answer(&request)).map(|()| vtcm.is_wanted() || packets.callbacks)
            }
            Ok(None) => Ok(true),
            Err(code) => Err(code),
        };
        match outcome {
            Ok(true) => vtcm.lend(),
            Ok(false) => {}
            // With no way to reply, the host learns of this by its deadline.
            Err(code) => {
                os::log(failure!(Resource, "the packet queue failed with {code:#x}").message());
                break;
            }
        }
    }
    vtcm.lend();
}

/// Made by [`serve`] alone, so there is one for each session.
struct Dispatcher<'a> {
    shared: &'a Shared,
    worker: Worker<'a>,
    mappings: Mappings,
}

impl Dispatcher<'_> {
    fn answer(&mut self, request: &Request) -> Reply {
        let mut reply = Reply { sequence: request.sequence, ..Reply::zeroed() };
        let (mut clock, start) = (Clock(os::cycles()), os::ticks());
        if let Err(failure) = catch(|| self.execute(request, &mut reply, &mut clock)).flatten() {
            reply.status = failure.status as u32;
            reply.message_bytes = failure.message().len() as u32;
            reply.message[..failure.message().len()].copy_from_slice(failure.message().as_bytes());
        }
        reply.events = self.shared.monitor.finish();
        reply.cycles += clock.lap();
        reply.ticks = os::ticks().wrapping_sub(start);
        reply
    }

    fn execute(&mut self, request: &Request, reply: &mut Reply, clock: &mut Clock) -> Result<(), Failure> {
        // SAFETY: the tables do not outlive this call.
        let tables = unsafe { self.shared.monitor.begin(request) }?;
        match Command::from_id(request.command) {
            Some(Command::Run) => self.run(&tables, reply, clock),
            Some(Command::Unmap) => {
                self.mappings.remove(tables.buffers);
                Ok(())
            }
            _ => Err(failure!(Invalid, "unknown command {}", request.command)),
        }
    }

    fn run(&mut self, tables: &Tables, reply: &mut Reply, clock: &mut Clock) -> Result<(), Failure> {
        let (shared, probe) = (self.shared, self.worker.probe);
        let addresses = probe.span(Phase::Map, 0, || self.mappings.resolve(tables.buffers))?;
        let run = |context: &mut Context, op: &OpDesc| {
            let descs = &tables.tensors[op.tensors[0] as usize..op.tensors[1] as usize];
            let mut tensors = heapless::Vec::<_, MAX_OP_TENSORS>::new();
            for desc in descs {
                // SAFETY: the buffers stay mapped until the next request.
                let tensor = unsafe { Tensor::new(desc, tables, &addresses) }?;
                tensors.push(tensor).map_err(|_| failure!(Invalid, "{} tensors are too many", descs.len()))?;
            }
            ops::run(context, op.opcode, &tables.words[op.params as usize..], &tensors)
        };
        // SAFETY: this is the one dispatcher, and both slices are out of use when this call returns.
        let (vtcm, cached) = unsafe {
            let vtcm =
                shared.vtcm.take().map_err(|code| failure!(Resource, "another program keeps VTCM ({code:#x})"))?;
            (vtcm, core::slice::from_raw_parts_mut(shared.cached.as_ptr(), QUANTISED_VECTORS))
        };
        let batch = |crew| {
            let mut context = Context { crew, vtcm, cached, hmx: hmx::Unit::of(&shared.vtcm), hmx_ops: 0 };
            tables.ops.iter().enumerate().try_for_each(|(index, op)| {
                probe.beat(Some(index));
                catch(|| Probe::new(&shared.monitor, OPS_TRACK).span(Phase::Op, index, || run(&mut context, op)))
                    .flatten()?;
                (reply.ops_done, reply.hmx_ops) = (index as u32 + 1, context.hmx_ops);
                reply.cycles += clock.lap();
                Ok(())
            })
        };
        // SAFETY: this is the one dispatcher, and each op's panic is caught.
        unsafe { Crew::muster(&shared.pool, &mut self.worker, batch) }
    }
}

/// Measures in laps, so that the cycle counter's low word is enough.
struct Clock(u32);

impl Clock {
    fn lap(&mut self) -> u64 {
        let start = core::mem::replace(&mut self.0, os::cycles());
        self.0.wrapping_sub(start).into()
    }
}
