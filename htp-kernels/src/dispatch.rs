//! The dispatcher: takes requests from the packet queue, has `batch` run them, and replies.

use crate::dma::Ring;
use crate::failure::{catch, failure};
use crate::os::mapping::Mappings;
use crate::pool::Worker;
use crate::session::Shared;
use crate::{batch, os};
use bytemuck::Zeroable;
use core::sync::atomic::Ordering::SeqCst;
use fastrpc_idl::batch::{Reply, Request};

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
                packets.send(&dispatcher.answer(&request)).map(|()| vtcm.is_contested() || packets.callbacks)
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
        let mut batch = batch::Progress::new(&mut reply);
        // SAFETY: this is the one dispatcher.
        let outcome = catch(|| unsafe { batch.run(self.shared, &mut self.worker, &mut self.mappings, request) });
        batch.end(outcome.flatten());
        (reply.mapped_pages, reply.refused_pages) = (self.mappings.mapped_pages, self.mappings.refused_pages);
        reply.events = self.shared.monitor.finish();
        reply
    }
}
