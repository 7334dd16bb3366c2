//! User DMA: an engine for each thread.
//!
//! A transfer moves its bytes when it ends. For hazards it stays in flight until the program has seen that it ended, so a
//! missing wait is found whatever the timing.
//!
//! Now and then a transfer misses the TLB. As in Qualcomm's model, the engine then stalls, and nothing gets it going
//! again but a `dmpoll` or `dmwait` by its own thread, which takes the exception.

mod descriptor;
mod path;

use std::collections::VecDeque;
use std::ops::Range;

use hexagon_core::DmaOp;

use crate::Hazard;
use crate::machine::Machine;
use crate::memory::{Area, LINE, line, mark};
use crate::report::{Fault, Who};
use crate::thread::Wait;
use descriptor::{DONE_BYTE, Descriptor, LINK_BYTES};
pub(crate) use path::SharedPath;
use path::{PARTS, Stream};

/// A longer chain is taken for a circular one.
const MOST_QUEUED: usize = 8192;
/// The seed delays each transfer by less than this many cycles.
const JITTER: u64 = 32;
/// `dmpoll` gives a status in these bits, and above them the address of the descriptor in hand.
const STATUS_BITS: u32 = 15;
const IDLE: u32 = 0;
const RUNNING: u32 = 1;

#[derive(Clone, Copy)]
struct Transfer {
    /// Of its descriptor.
    address: u32,
    descriptor: Descriptor,
    /// The packet that started or linked it, which any fault is laid to.
    linked: Who,
}

impl Transfer {
    /// The destination, or else the source.
    fn side(&self, write: bool) -> Area {
        self.descriptor.sides[usize::from(write)]
    }
}

/// One thread's DMA engine.
#[derive(Default)]
pub(crate) struct Engine {
    /// The transfers in flight, oldest first.
    queue: VecDeque<Transfer>,
    /// How many at the front have ended without the program having seen it.
    ended: usize,
    /// Whether one has ended since the last `dmpoll`.
    ended_since_poll: bool,
    /// The bytes of the transfer in hand that will have gone when its stream ends. Short of all, it misses the TLB there.
    reach: u64,
    stalled: bool,
}

impl Engine {
    pub fn running(&self) -> bool {
        self.ended < self.queue.len()
    }

    /// Whether it waits for its thread to poll.
    pub fn is_stalled(&self) -> bool {
        self.stalled
    }
}

fn bad_descriptor(address: u32, why: &str) -> Fault {
    Fault::new(Hazard::DmaDescriptor, format!("the descriptor at {address:#010x} {why}"))
}

impl Machine {
    /// A DMA instruction. Gives the status, and what the thread must now wait for. `only_waits` says that the thread is in
    /// a loop that nothing but its engine can end.
    ///
    /// The engine's queue starts with the transfers that have `ended`. They count as in flight until the program has seen
    /// that, and are then retired. A poll also restarts an engine that a TLB miss has stalled.
    pub fn dma(&mut self, who: Who, op: DmaOp, only_waits: bool) -> Result<(u32, Option<Wait>), Fault> {
        if matches!(op, DmaOp::Poll | DmaOp::Wait) {
            self.refill_tlb(who.thread, who.now);
        }
        let engine = &mut self.threads[who.thread].engine;
        let current = engine.queue.get(engine.ended).map(|transfer| transfer.address);
        let last = current.and(engine.queue.back()).map(|transfer| transfer.address);
        match (op, current) {
            (DmaOp::Start(first), None) => self.queue_chain(who, first)?,
            (DmaOp::Start(first), Some(_)) => return Err(bad_descriptor(first, "is started on a running engine")),
            (DmaOp::Link(tail, next), _) => {
                if last.is_some_and(|last| last != tail) {
                    let why = format!("is linked to {tail:#010x}, which is not the end of this thread's running chain");
                    return Err(bad_descriptor(next, &why));
                }
                if !self.processes[who.process].space.poke(tail, &next.to_le_bytes()) {
                    return Err(bad_descriptor(tail, "is not in writable DDR"));
                }
                self.queue_chain(who, next)?;
            }
            (DmaOp::Poll, Some(current)) => {
                let wait = !std::mem::take(&mut engine.ended_since_poll) && only_waits;
                return Ok((current & !STATUS_BITS | RUNNING, wait.then_some(Wait::DmaTransfer)));
            }
            (DmaOp::Wait, Some(_)) => return Ok((IDLE, Some(Wait::DmaIdle))),
            (DmaOp::Poll | DmaOp::Wait | DmaOp::Pause, None) => self.retire(who.thread, usize::MAX),
            (DmaOp::Resume(0), None) => {}
            (DmaOp::Pause | DmaOp::Resume(_), _) => {
                return Err(Fault::new(Hazard::Instruction, "pausing and resuming a DMA chain is not simulated"));
            }
        }
        Ok((IDLE, None))
    }

    /// Queues the descriptor at `address`, and all that follow it by their links.
    fn queue_chain(&mut self, who: Who, mut address: u32) -> Result<(), Fault> {
        while address != 0 {
            let space = &self.processes[who.process].space;
            let word = |n: u32| space.peek_word(address.wrapping_add(4 * n));
            let count = descriptor::word_count(word(descriptor::CONTROL as u32).unwrap_or(0));
            if !address.is_multiple_of(4 * count) {
                return Err(bad_descriptor(address, &format!("is not aligned to {} bytes", 4 * count)));
            }
            let mut words = [0; 8];
            for n in 0..count {
                words[n as usize] = word(n).ok_or_else(|| bad_descriptor(address, "is not in mapped DDR"))?;
            }
            let descriptor =
                Descriptor::decode(words, self.config.chip.soc()).map_err(|why| bad_descriptor(address, &why))?;
            self.queue_transfer(Transfer { address, descriptor, linked: who })?;
            address = words[descriptor::LINK];
        }
        Ok(())
    }

    /// Checks a transfer that has just been linked, both its source and its destination, and adds it to its thread's
    /// engine. That starts it at once if it is idle. The first `ended` transfers of its queue are done, but the program has
    /// not seen so.
    fn queue_transfer(&mut self, transfer: Transfer) -> Result<(), Fault> {
        let who = transfer.linked;
        let engine = &self.threads[who.thread].engine;
        if engine.queue.range(engine.ended..).any(|queued| queued.address == transfer.address) {
            return Err(bad_descriptor(transfer.address, "is linked while it is still queued"));
        }
        if engine.queue.len() - engine.ended >= MOST_QUEUED {
            return Err(bad_descriptor(transfer.address, &format!("follows {MOST_QUEUED} queued ones")));
        }
        // A program that never looks at what has ended must not make the queue grow without bound.
        self.retire(who.thread, (engine.queue.len() + 1).saturating_sub(MOST_QUEUED));
        self.check_side(&transfer, false)?;
        self.check_side(&transfer, true)?;
        self.count_in_flight(&transfer, 1);
        // Accesses to this line now take the slow path, which notices a look at the done bit.
        self.processes[who.process].cache.set((transfer.address / LINE) as usize, line::DESCRIPTOR);
        let engine = &mut self.threads[who.thread].engine;
        let idle = !engine.running();
        engine.queue.push_back(transfer);
        if idle {
            self.start_transfer(who.thread, 0);
        }
        Ok(())
    }

    /// Checks the destination (`write`) or the source of a new transfer against memory, the caches, HMX and other
    /// transfers.
    fn check_side(&mut self, transfer: &Transfer, write: bool) -> Result<(), Fault> {
        let who = transfer.linked;
        let area = transfer.side(write);
        // VTCM's marks, and the counts that each region of DDR keeps, tell cheaply whether another transfer may be in the way.
        let busy = if self.in_vtcm(area.address) {
            if transfer.descriptor.bypasses(write) && !self.config.chip.soc().dma_bypass_in_vtcm {
                return Err(bad_descriptor(transfer.address, "bypasses the caches in VTCM, which faults before v73"));
            }
            let marks = self.claim_vtcm(who, area, write, "DMA")?;
            if marks & mark::HMX != 0 {
                let by_dma = true;
                self.check_hmx(who, area, write, by_dma)?;
            }
            marks & !mark::HMX != 0
        } else {
            self.dma_pointer(who.process, area, write)?;
            if self.config.checks {
                self.before_transfer(who, area, write, transfer.descriptor.bypasses(write))?;
            }
            let region = self.processes[who.process].space.region(area.address, 1);
            region.is_some_and(|region| region.dma_may_race(write))
        };
        // An ordered transfer waits for its own engine's earlier ones, so it cannot race with those.
        let ordered = transfer.descriptor.is_ordered().then_some(who.thread);
        match busy.then(|| self.conflict(who.process, area, write, ordered)).flatten() {
            Some(other) => self.report_conflict(who, Hazard::DmaOrder, "DMA", (area, write), other),
            None => Ok(()),
        }
    }

    /// The simulator's pointer to a transfer's destination (`write`) or source, valid for its whole extent. In DDR, all of
    /// that must be mapped, and writable if it is written.
    fn dma_pointer(&self, process: usize, area: Area, write: bool) -> Result<*mut u8, Fault> {
        let process = &self.processes[process];
        if self.in_vtcm(area.address) {
            // Its end was checked when it was linked.
            return Ok(self.npus[process.npu].vtcm.host(area.address));
        }
        let region = process.space.region(area.address, area.extent()).filter(|region| region.writable || !write);
        region.map(|_| process.space.host(area.address)).ok_or_else(|| {
            let (verb, kind) = if write { ("writes", "writable") } else { ("reads", "mapped") };
            let extent = area.extent();
            let address = area.address;
            Fault::new(Hazard::Unmapped, format!("DMA {verb} {extent} bytes at {address:#010x}, not all {kind}"))
        })
    }

    /// Adds `by`, which is 1 or −1, to the counts of transfers that read this one's source and that write its destination.
    /// VTCM has such counts in each line's mark, and DDR for each mapped region. They tell cheaply whether an access may
    /// race with DMA.
    fn count_in_flight(&mut self, transfer: &Transfer, by: i32) {
        if !self.config.checks {
            return;
        }
        for (side, unit) in [mark::DMA_READER, mark::DMA_WRITER].into_iter().enumerate() {
            let area = transfer.descriptor.sides[side];
            let in_vtcm = self.in_vtcm(area.address);
            let process = &mut self.processes[transfer.linked.process];
            if in_vtcm {
                self.npus[process.npu].vtcm.mark(area, |mark| mark.wrapping_add_signed(unit as i32 * by));
            } else if let Some(region) = process.space.region_mut(area.address, 1) {
                region.dma[side] = region.dma[side].saturating_add_signed(by);
            }
        }
    }

    /// A transfer in flight that an access to `area` would race with, and whether it writes there.
    fn conflict(&self, process: usize, area: Area, write: bool, except: Option<usize>) -> Option<(Transfer, bool)> {
        let threads = self.threads.iter().filter(|&(id, thread)| thread.process == process && Some(id) != except);
        threads.flat_map(|(_, thread)| &thread.engine.queue).find_map(|transfer| {
            let writes = transfer.side(true).meets(&area);
            (writes || (write && transfer.side(false).meets(&area))).then_some((*transfer, writes))
        })
    }

    /// Reports that an access by `user` (the core, HMX or DMA) to `area` races with `other`, a transfer in flight. Each
    /// comes with whether it writes there.
    fn report_conflict(
        &mut self,
        who: Who,
        hazard: Hazard,
        user: &str,
        (area, write): (Area, bool),
        (other, other_writes): (Transfer, bool),
    ) -> Result<(), Fault> {
        self.hazard(who, hazard, |machine| {
            let verb = |write| if write { "writes" } else { "reads" };
            let theirs = other.side(other_writes);
            format!(
                "{user} {} {:#010x} before the end was seen of a transfer that {} it ({} rows of {} bytes at {:#010x}, linked in {})",
                verb(write),
                area.address,
                verb(other_writes),
                theirs.rows,
                theirs.width,
                theirs.address,
                machine.processes[who.process].locate(other.linked.pc),
            )
        })
    }

    /// Reports an access by the core or HMX that races with a transfer.
    pub fn check_transfers(&mut self, who: Who, area: Area, write: bool, user: &str) -> Result<(), Fault> {
        match self.conflict(who.process, area, write, None) {
            Some(other) => self.report_conflict(who, Hazard::DmaInFlight, user, (area, write), other),
            None => Ok(()),
        }
    }

    /// Handles the core's access to a cache line that has held DMA descriptors. A store must not change a queued one, but
    /// for its link. A load of the done bit shows the program that a transfer has ended, so that no longer counts as in
    /// flight.
    pub fn touch_descriptor(&mut self, who: Who, address: u32, len: u32, write: bool) -> Result<(), Fault> {
        let covers = |from: u32, to: u32| address < to && from < address + len;
        if write {
            let engine = &self.threads[who.thread].engine;
            let mut queued = engine.queue.range(engine.ended..);
            if let Some(hit) = queued.find(|t| covers(t.address + LINK_BYTES, t.address + t.descriptor.size())) {
                return Err(bad_descriptor(hit.address, "is changed while it is queued"));
            }
            return Ok(());
        }
        // Reading the done bit of a transfer that has ended shows the end of all before it, too.
        let seen = self.threads.iter().filter(|(_, thread)| thread.process == who.process).find_map(|(id, thread)| {
            let mut ended = thread.engine.queue.range(..thread.engine.ended);
            // A reused descriptor's done bit speaks of its latest transfer only.
            let index = ended.rposition(|t| covers(t.address + DONE_BYTE, t.address + DONE_BYTE + 1))?;
            Some((id, index + 1))
        });
        if let Some((thread, count)) = seen {
            self.retire(thread, count);
        }
        Ok(())
    }

    /// Forgets up to `count` of the thread's oldest transfers that have ended. Until then they count as in flight, so that
    /// a missing wait is a hazard whatever the timing.
    fn retire(&mut self, thread: usize, count: usize) {
        for _ in 0..count.min(self.threads[thread].engine.ended) {
            let engine = &mut self.threads[thread].engine;
            engine.ended -= 1;
            if let Some(transfer) = engine.queue.pop_front() {
                self.count_in_flight(&transfer, -1);
            }
        }
    }

    /// Drops all of a thread's transfers, done or not.
    pub fn cancel_transfers(&mut self, thread: usize) {
        self.npus[self.threads[thread].npu].dma.cancel(thread);
        for transfer in std::mem::take(&mut self.threads[thread].engine).queue {
            self.count_in_flight(&transfer, -1);
        }
    }

    /// Has the thread's DMA engine begin its next transfer, if it has one, no sooner than cycle `not_before`. About one in
    /// `period` misses the TLB at a random byte, and so at first gets only that far.
    fn start_transfer(&mut self, thread: usize, not_before: u64) {
        let engine = &self.threads[thread].engine;
        let Some(&transfer) = engine.queue.get(engine.ended) else { return };
        let bytes = transfer.descriptor.bytes();
        let period = self.config.dma_miss_period;
        let misses = period > 0 && self.random(period.into()) == 0;
        let reach = if misses { self.random(bytes) } else { bytes };
        self.start_stream(thread, 0..reach, not_before.max(transfer.linked.now + self.timing.dma_latency));
    }

    /// The thread has polled, and so takes the exception of a stalled engine. The transfer then goes on to its end.
    fn refill_tlb(&mut self, thread: usize, time: u64) {
        let engine = &mut self.threads[thread].engine;
        if std::mem::take(&mut engine.stalled) {
            let rest = engine.reach..engine.queue[engine.ended].descriptor.bytes();
            self.start_stream(thread, rest, time + self.timing.system_call + self.timing.dma_latency);
        }
    }

    /// Starts those `bytes` of the engine's current transfer on the path to memory, whose bandwidth the NPU's engines
    /// share. Their time on it is counted in `PARTS` of a cycle. Apart from that, the engine needs a least time for each
    /// row, and the seed adds a small delay. Side 0 is the source, and side 1 the destination.
    fn start_stream(&mut self, thread: usize, bytes: Range<u64>, not_before: u64) {
        let engine = &self.threads[thread].engine;
        let timing = &self.timing;
        let descriptor = engine.queue[engine.ended].descriptor;
        let count = bytes.end - bytes.start;
        let rows = count.div_ceil(descriptor.sides[0].width.into());

        // Find their time with the path to themselves. DDR has a rate for bytes and one for rows, and the slower decides.
        let in_ddr = |write: bool| !self.in_vtcm(descriptor.sides[usize::from(write)].address);
        let cycles = if in_ddr(false) || in_ddr(true) {
            let is_cached = [false, true].into_iter().any(|write| in_ddr(write) && !descriptor.bypasses(write));
            let share = if is_cached { timing.dma_cached_share } else { 1.0 };
            (timing.cycles_to_move(count, timing.dma_mb_per_s) / share).max((rows * timing.dma_shared_row) as f64)
        } else {
            count as f64 / timing.dma_vtcm_bytes_per_cycle as f64
        };
        let row_time = rows * timing.dma_engine_row;
        let start = not_before + self.random(JITTER);
        let left = ((cycles * PARTS as f64) as u64).max(1);
        self.threads[thread].engine.reach = bytes.end;
        self.npus[self.threads[thread].npu].dma.add(Stream { thread, start, left, earliest_end: start + row_time });
    }

    /// Handles the NPU's next DMA event, which is due at `time`: an engine starts to move bytes, or stops. It stops after
    /// `reach` bytes of its transfer, which is short of all if it has missed the TLB. The data is copied only at the very
    /// end.
    pub fn dma_event(&mut self, npu: usize, time: u64) {
        let Some(thread) = self.npus[npu].dma.advance(time) else { return };
        let engine = &mut self.threads[thread].engine;
        let transfer = engine.queue[engine.ended];
        let reach = engine.reach;

        // The stream has ended, at a TLB miss or at the end of its transfer. The descriptor tells of either.
        let missed = reach < transfer.descriptor.bytes();
        let outcome = if missed {
            engine.stalled = true;
            self.stats.dma_misses += 1;
            Ok(())
        } else {
            engine.ended += 1;
            engine.ended_since_poll = true;
            self.move_bytes(&transfer)
        };
        if let Err(fault) = outcome.and_then(|()| self.write_back(&transfer, reach)) {
            return self.crash(transfer.linked, fault);
        }
        if !missed {
            self.start_transfer(thread, time + self.timing.dma_gap);
        }

        // A thread asleep in a polling loop looks again. One in `dmwait` takes a miss at once, and wakes only at the end.
        match self.threads[thread].waits_for() {
            Some(Wait::DmaTransfer) => self.resume(thread, time),
            Some(Wait::DmaIdle) if missed => self.refill_tlb(thread, time),
            Some(Wait::DmaIdle) if !self.threads[thread].engine.running() => {
                self.retire(thread, usize::MAX);
                self.resume(thread, time);
            }
            _ => {}
        }
        self.note_activity();
    }

    /// Writes into a transfer's descriptor that `moved` bytes have gone. Word 0, the link, is left as the program has it.
    fn write_back(&mut self, transfer: &Transfer, moved: u64) -> Result<(), Fault> {
        let words = transfer.descriptor.written_back(moved).map(u32::to_le_bytes);
        let changed = &words.as_flattened()[LINK_BYTES as usize..transfer.descriptor.size() as usize];
        match self.processes[transfer.linked.process].space.poke(transfer.address + LINK_BYTES, changed) {
            true => Ok(()),
            false => Err(bad_descriptor(transfer.address, "is not in writable DDR")),
        }
    }

    /// Copies all rows of a transfer that has ended, and counts it. Cached copies of a destination in DDR may become stale.
    fn move_bytes(&mut self, transfer: &Transfer) -> Result<(), Fault> {
        let [source, destination] = transfer.descriptor.sides;
        let process = transfer.linked.process;
        let from = self.dma_pointer(process, source, false)?;
        let to = self.dma_pointer(process, destination, true)?;
        for row in 0..source.rows as usize {
            // SAFETY: both pointers are valid for the extents of their areas.
            unsafe {
                let to = to.add(row * destination.stride as usize);
                to.copy_from(from.add(row * source.stride as usize), source.width as usize);
            }
        }
        if self.config.checks && !self.in_vtcm(destination.address) {
            self.after_transfer(process, destination, transfer.descriptor.bypasses(true));
        }
        self.stats.dma_bytes += transfer.descriptor.bytes();
        self.stats.dma_transfers += 1;
        Ok(())
    }
}
