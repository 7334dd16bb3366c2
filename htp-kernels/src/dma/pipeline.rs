//! The multi-buffered pipeline that every op streams its data through.

use super::Transfers;
use crate::hvx::Vector;
use crate::pool::Worker;
use fastrpc_idl::matmul::MAX_SLOTS;
use fastrpc_idl::trace::Phase;
use heapless::Deque;

/// What an op does with each job. A slot's results leave while its next inputs arrive, so the two must not overlap.
pub trait Stage {
    /// What tells one job from another, such as its place in the tensors.
    type Job;

    /// Asks for a job's inputs.
    fn fetch(&self, job: &Self::Job, transfers: &mut Transfers);

    /// Works on the slot, once they are there.
    fn compute(&mut self, job: &Self::Job, slot: &mut [Vector], worker: &mut Worker);

    /// Sends the job's results out.
    fn store(&self, _job: &Self::Job, _transfers: &mut Transfers) {}
}

/// Takes `jobs` through `stage`, in so many `slots` of `slot_len` vectors at the start of `area`.
///
/// While one slot is computed on, the others are being stored and refilled. All transfers are done on return.
pub fn stream<S: Stage>(
    worker: &mut Worker,
    mut area: &mut [Vector],
    (slots, slot_len): (usize, usize),
    stage: &mut S,
    mut jobs: impl Iterator<Item = S::Job>,
) {
    assert!((1..=MAX_SLOTS).contains(&slots), "a pipeline cannot have {slots} slots");
    let probe = worker.probe;

    // Start a fetch into every slot. A *flight* is a slot whose transfers are under way.
    let mut flights = Deque::<_, MAX_SLOTS>::new();
    for job in jobs.by_ref().take(slots) {
        let slot = area.split_off_mut(..slot_len).expect("the slots fit in their area");
        // SAFETY: the loop below pops every flight. A panic ends all of this thread's work, after which the pool drains the
        // queue.
        let flight = unsafe { worker.dma.push(slot, |transfers| stage.fetch(&job, transfers)) };
        _ = flights.push_back((flight, Some(job)));
    }

    // Take the slots in turn. One without a job was only waiting for its last results to leave.
    while let Some((flight, job)) = flights.pop_front() {
        let slot = probe.span(Phase::Dma, 0, || worker.dma.pop(flight));
        let Some(job) = job else { continue };
        worker.carry();
        stage.compute(&job, slot, worker);
        let next = jobs.next();
        let exchange = |transfers: &mut Transfers| {
            stage.store(&job, transfers);
            next.iter().for_each(|next| stage.fetch(next, transfers));
        };
        // SAFETY: as above.
        let flight = unsafe { worker.dma.push(slot, exchange) };
        // One was just taken out, so there is room.
        _ = flights.push_back((flight, next));
        // The heartbeat tells the host that the DSP is still at work.
        probe.beat(None);
    }
}
