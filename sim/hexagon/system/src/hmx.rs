//! The matrix unit as threads see it: its lock, its place in time, and the buffers that it is using.

use std::collections::VecDeque;
use std::ops::Range;

use hexagon_core::HmxWord;
use hmx_sim::{Capabilities, Doubt, Mode, Operation, Unit, Word};

use crate::machine::Machine;
use crate::memory::{Area, VTCM_BASE, mark};
use crate::report::{Fault, Who};
use crate::thread::Wait;
use crate::{Chip, Hazard};

/// The seed delays the effect of each operation by less than this many cycles.
const JITTER: u64 = 16;

/// An operation that has been issued.
struct Pending {
    operation: Operation,
    issuer: Who,
    /// When it takes effect.
    due: u64,
}

/// The matrix unit of one NPU.
pub(crate) struct Hmx {
    capabilities: Capabilities,
    unit: Box<Unit>,
    /// The thread that holds the lock.
    pub owner: Option<usize>,
    /// When the unit will have done all that it was given.
    free: u64,
    /// The mode of the last multiply, whose sums a store converts.
    mode: Mode,
    /// Operations that have not taken effect.
    queue: VecDeque<Pending>,
    /// Operands since the owner's last `syncht`, each with the packet that named it.
    operands: Vec<(Area, u32)>,
}

impl Hmx {
    /// The chip's matrix unit, idle and unlocked.
    pub fn new(chip: Chip) -> Hmx {
        let capabilities = Capabilities { version: chip.version(), float: chip.has_fp16_hmx() };
        let unit = Box::new(Unit::new(capabilities));
        Hmx {
            capabilities,
            unit,
            owner: None,
            free: 0,
            mode: Mode::Float,
            queue: VecDeque::new(),
            operands: Vec::new(),
        }
    }

    /// Gives a thread the lock. It may rely on nothing that the unit held before.
    pub fn lock(&mut self, thread: usize) {
        self.owner = Some(thread);
        self.unit.forget();
    }
}

impl Machine {
    /// Issues the HMX instructions of a packet. Gives the cycles for which the thread waits for the unit to take them.
    pub fn issue_hmx(&mut self, who: Who, words: &[HmxWord]) -> Result<u64, Fault> {
        let npu = self.processes[who.process].npu;
        if self.npus[npu].hmx.owner != Some(who.thread) {
            return Err(Fault::new(Hazard::HmxUse, "an HMX instruction on a thread that does not hold the HMX lock"));
        }
        if !self.processes[who.process].hmx_powered {
            return Err(Fault::new(Hazard::HmxUse, "an HMX instruction while HMX has no power"));
        }

        // Decode the operation, and mark its operands as in use.
        let words: Vec<_> = words.iter().map(|&HmxWord { word, rs, rt }| Word { word, rs, rt }).collect();
        let vtcm = VTCM_BASE..VTCM_BASE + self.config.vtcm_bytes;
        let operation = Operation::plan(self.npus[npu].hmx.capabilities, &words, vtcm)
            .map_err(|refusal| Fault::new(Hazard::HmxUse, refusal.to_string()))?;
        let cycles = self.hmx_cycles(npu, &operation);
        for range in operation.reads() {
            self.use_operand(who, Area::flat(range.start, range.end - range.start), false)?;
        }
        if let Some(range) = operation.writes() {
            self.use_operand(who, Area::flat(range.start, range.end - range.start), true)?;
        }
        self.stats.hmx_busy_cycles += cycles;
        self.stats.hmx_macs += operation.multiply_adds();
        if operation.products().is_some_and(|(mode, _)| !matches!(mode, Mode::Float)) {
            self.stats.hmx_integer_macs += operation.multiply_adds();
        }

        // It starts once the unit is free, and takes effect only after its end.
        let late = self.random(JITTER);
        let hmx = &mut self.npus[npu].hmx;
        let start = hmx.free.max(who.now);
        hmx.free = start + cycles;
        hmx.queue.push_back(Pending { operation, issuer: who, due: hmx.free + late });
        Ok(start - who.now)
    }

    /// How long an operation that is issued now occupies the matrix unit. A multiply is slowed by the share of DMA's
    /// bandwidth that is in use. The time of a store depends on the last multiply's mode, which is remembered here. All
    /// else is free.
    fn hmx_cycles(&mut self, npu: usize, operation: &Operation) -> u64 {
        let npu = &mut self.npus[npu];
        let timing = &self.timing.hmx;
        if let Some((mode, products)) = operation.products() {
            npu.hmx.mode = mode;
            let each = match mode {
                Mode::Float => timing.fp16,
                Mode::Integer => timing.integer,
                Mode::IntegerDeep => timing.integer_deep,
            };
            let slowdown = 1.0 + timing.beside_dma * npu.dma.load();
            return (f64::from(products) * each * slowdown).round() as u64;
        }
        match (operation.writes(), npu.hmx.mode) {
            (None, _) => 0,
            (Some(_), Mode::Float) => timing.fp16_store,
            (Some(_), _) => timing.integer_store,
        }
    }

    /// Delays HMX because a thread has run vector code during `cycles`, if that thread holds its lock. Work that runs
    /// beside such code takes longer by the share `beside_hvx` of its own time.
    pub fn slow_hmx(&mut self, thread: usize, cycles: Range<u64>) {
        let hmx = &mut self.npus[self.threads[thread].npu].hmx;
        if hmx.owner == Some(thread) {
            let overlap = hmx.free.min(cycles.end).saturating_sub(cycles.start);
            // Only part of the overlap was the unit's own time: the rest is the delay.
            let beside_hvx = self.timing.hmx.beside_hvx;
            hmx.free += (overlap as f64 * beside_hvx / (1.0 + beside_hvx)).round() as u64;
        }
    }

    /// Checks an operand that HMX is to read or `write` against the DMA transfers in flight, and marks its lines of VTCM as
    /// in HMX's use. It is listed with its packet's address, for reports and to take the marks off again.
    fn use_operand(&mut self, who: Who, area: Area, write: bool) -> Result<(), Fault> {
        if self.claim_vtcm(who, area, write, "HMX")? & !mark::HMX != 0 {
            self.check_transfers(who, area, write, "HMX")?;
        }
        let npu = &mut self.npus[self.processes[who.process].npu];
        let flag = if write { mark::HMX_WRITES } else { mark::HMX_READS };
        // An operand whose lines all have the flag is listed already, so a loop over the same tiles adds nothing.
        let new = std::cell::Cell::new(false);
        npu.vtcm.mark(area, |mark| {
            new.set(new.get() | (mark & flag == 0));
            mark | flag
        });
        if new.get() {
            npu.hmx.operands.push((area, who.pc));
        }
        Ok(())
    }

    /// Carries out the queued HMX operations that take effect by `time`. A doubt, which is something that a chip might do
    /// otherwise, is reported as a hazard of the packet that issued the operation.
    pub fn run_hmx(&mut self, npu: usize, time: u64) -> Result<(), Fault> {
        while let Some(pending) = self.npus[npu].hmx.queue.pop_front_if(|pending| pending.due <= time) {
            let Pending { operation, issuer: who, .. } = pending;
            let npu = &mut self.npus[npu];
            let outcome = npu.hmx.unit.execute(&operation, npu.vtcm.bytes());
            let outcome = match outcome {
                Ok(None) => Ok(()),
                Ok(Some(doubt)) => {
                    let value = matches!(doubt, Doubt::NotFinite { .. } | Doubt::Overflow { .. });
                    self.hazard(who, if value { Hazard::HmxValue } else { Hazard::HmxState }, |_| doubt.to_string())
                }
                Err(refusal) => Err(Fault::new(Hazard::HmxUse, refusal.to_string())),
            };
            outcome.map_err(|fault| fault.or_by(who))?;
        }
        Ok(())
    }

    /// Finishes all of HMX's queued work if this thread holds its lock, as `syncht` does, after which its operands are free
    /// for others. Gives the cycles that the thread waits.
    pub fn sync_hmx(&mut self, who: Who) -> Result<u64, Fault> {
        let npu = self.processes[who.process].npu;
        if self.npus[npu].hmx.owner != Some(who.thread) {
            return Ok(0);
        }
        self.run_hmx(npu, u64::MAX)?;
        self.clear_operands(npu);
        Ok(self.npus[npu].hmx.free.saturating_sub(who.now))
    }

    /// Takes HMX's marks off all its operands.
    fn clear_operands(&mut self, npu: usize) {
        let npu = &mut self.npus[npu];
        for (area, _) in npu.hmx.operands.drain(..) {
            npu.vtcm.mark(area, |mark| mark & !mark::HMX);
        }
    }

    /// Takes the HMX lock from a thread, if it has it, drops its unfinished work, and wakes the threads that may want the
    /// lock.
    pub fn drop_hmx(&mut self, thread: usize, time: u64) {
        let npu = self.threads[thread].npu;
        if self.npus[npu].hmx.owner.take_if(|owner| *owner == thread).is_some() {
            self.npus[npu].hmx.queue.clear();
            self.clear_operands(npu);
            self.wake_all(time, |thread| thread.waits_for() == Some(Wait::Resource));
        }
    }

    /// Handles an access by the core, or by `dma`, to an `area` that HMX is using. The core's accesses on the thread that
    /// holds the lock just wait until HMX is done. Any other is a hazard. If that does not stop the process, HMX's work is
    /// finished first.
    pub fn check_hmx(&mut self, who: Who, area: Area, write: bool, dma: bool) -> Result<(), Fault> {
        let npu = self.processes[who.process].npu;
        if self.npus[npu].hmx.owner == Some(who.thread) && !dma {
            let thread = &mut self.threads[who.thread];
            thread.held_until = thread.held_until.max(self.npus[npu].hmx.free);
            return self.run_hmx(npu, u64::MAX);
        }
        self.hazard(who, Hazard::HmxInFlight, |machine| {
            let operand = machine.npus[npu].hmx.operands.iter().rfind(|(operand, _)| operand.meets(&area));
            let place = machine.processes[who.process].locate(operand.map_or(0, |&(_, pc)| pc));
            let user = if dma { "DMA" } else { "the core" };
            let verb = if write { "writes" } else { "reads" };
            format!("{user} {verb} {:#010x}, an HMX operand in {place}, before that thread's syncht", area.address)
        })?;
        self.run_hmx(npu, u64::MAX)?;
        self.clear_operands(npu);
        Ok(())
    }
}
