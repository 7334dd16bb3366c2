//! The run loop.

use crate::op::usr::LPCFG;
use crate::op::{Kind, MicroOp, Packet, TRUE, flow, reg};
use crate::thread::vector_index;
use crate::{Bus, CodeCache, Fault, Hazard, Stop, Thread};

impl Thread {
    /// Runs packets until `budget` cycles have passed or something else stops it. At least one packet runs.
    pub fn run<B: Bus>(&mut self, code: &mut CodeCache, bus: &mut B, budget: u64) -> Stop<B::Error> {
        let start = self.at.now;
        self.at.deadline = start.saturating_add(budget);
        self.at.yielded = false;
        #[cfg(target_arch = "x86_64")]
        let result = if code.avx2 {
            // SAFETY: the cache sets `avx2` only when the processor has it.
            unsafe { self.run_with_avx2(code, bus) }
        } else {
            self.run_packets(code, bus)
        };
        #[cfg(not(target_arch = "x86_64"))]
        let result = self.run_packets(code, bus);
        self.counters.cycles += self.at.now - start;
        result.unwrap_or_else(|fault| Stop::Fault { pc: self.at.pc, fault })
    }

    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx2")]
    fn run_with_avx2<B: Bus>(&mut self, code: &mut CodeCache, bus: &mut B) -> Result<Stop<B::Error>, Fault<B::Error>> {
        self.run_packets(code, bus)
    }

    /// The simulator's inner loop. It runs packets, translating each on first use, until the deadline, a fault, or a
    /// function that the simulator implements itself. A micro-op with a handler computes, a guard skips `aux` micro-ops if its
    /// condition fails, and the others use the bus.
    #[inline(always)]
    fn run_packets<B: Bus>(&mut self, code: &mut CodeCache, bus: &mut B) -> Result<Stop<B::Error>, Fault<B::Error>> {
        let timing = code.config.timing;
        let mut pc = self.at.pc;
        loop {
            let Some(packet) = code.get(pc) else {
                code.fill(bus, pc)?;
                continue;
            };

            // Lowering has ordered the micro-ops so that each can write its result at once.
            let mut ops = code.ops[packet.first as usize..][..packet.op_count.into()].iter();
            while let Some(op) = ops.next() {
                if let Some(handler) = op.handler {
                    // SAFETY: the cache binds a handler that needs AVX2 only when the processor has it.
                    unsafe { handler(self, op) };
                    continue;
                }
                match op.kind {
                    Kind::Guard if self.word(op, 0) & 1 == 0 => _ = ops.nth(op.aux as usize - 1),
                    Kind::HostCall => return Ok(Stop::HostCall(pc)),
                    _ => self.access(op, bus).map_err(Fault::Bus)?,
                }
            }
            if let Some(hazard) = self.hazard {
                self.hazard = None;
                bus.hazard(&mut self.at, hazard).map_err(Fault::Bus)?;
            }

            // Count the packet. It stalls if it reads early a vector that the one before it wrote.
            let stall = if self.last_writes & packet.early_reads != 0 { timing.hvx_stall.into() } else { 0 };
            self.last_writes = packet.writes;
            self.at.now += u64::from(packet.cycles) + stall;
            self.counters.interlock_cycles += stall;
            self.counters.packets += 1;
            self.counters.hvx_packets += u64::from(packet.hvx);
            self.counters.hvx_macs += u64::from(packet.macs);
            self.worked |= packet.works;

            pc = pc.wrapping_add(packet.bytes.into());
            if packet.flow != 0 {
                pc = self.follow(packet, timing.taken_branch).unwrap_or(pc);
            }
            self.at.pc = pc;
            if self.at.now >= self.at.deadline {
                return Ok(if self.at.yielded { Stop::Yield } else { Stop::Budget });
            }
        }
    }

    /// Where a packet with a branch or the end of a hardware loop goes, or `None` for the next packet. A taken branch costs
    /// `branch_cycles`. The field `LPCFG` counts down the trips of a pipelined loop's prologue.
    #[inline(always)]
    fn follow(&mut self, packet: &Packet, branch_cycles: u32) -> Option<u32> {
        if let Some(target) = self.branch.take() {
            self.at.now += u64::from(branch_cycles);
            return Some(target);
        }

        // A pipelined loop sets p3 once its prologue has run.
        let usr = &mut self.r[usize::from(reg::USR)];
        if packet.flow & flow::END_LOOP0 != 0 && *usr & LPCFG != 0 {
            *usr -= 1 << LPCFG.trailing_zeros();
            if *usr & LPCFG == 0 {
                self.r[usize::from(reg::P0 + 3)] = TRUE;
            }
        }
        // The inner loop comes first, and the outer goes round only when that has ended.
        for (end, start, count) in [(flow::END_LOOP0, reg::SA0, reg::LC0), (flow::END_LOOP1, reg::SA1, reg::LC1)] {
            if packet.flow & end != 0 && self.r[usize::from(count)] > 1 {
                self.r[usize::from(count)] -= 1;
                return Some(self.r[usize::from(start)]);
            }
        }
        None
    }

    /// Runs a micro-op that uses the bus. Source 2 is the data of a store, and source 3 its mask. A vector's address is source
    /// 0, aligned by the mask in `aux`. Vector loads and stores are noted, so that a qfloat that went through memory is
    /// recognised.
    #[inline(always)]
    fn access<B: Bus>(&mut self, op: &MicroOp, bus: &mut B) -> Result<(), B::Error> {
        match op.kind {
            Kind::LoadByte => self.load(op, bus, 1).map(|value| self.put_word(op, value as i8 as u32)),
            Kind::LoadUnsignedByte => self.load(op, bus, 1).map(|value| self.put_word(op, value as u32)),
            Kind::LoadHalf => self.load(op, bus, 2).map(|value| self.put_word(op, value as i16 as u32)),
            Kind::LoadUnsignedHalf => self.load(op, bus, 2).map(|value| self.put_word(op, value as u32)),
            Kind::LoadWord => self.load(op, bus, 4).map(|value| self.put_word(op, value as u32)),
            Kind::LoadDouble => self.load(op, bus, 8).map(|value| self.put_double(op, value)),
            Kind::StoreByte => self.store(op, bus, 1, (self.word(op, 2) as u8).into()),
            Kind::StoreHalf => self.store(op, bus, 2, (self.word(op, 2) as u16).into()),
            Kind::StoreWord => self.store(op, bus, 4, self.word(op, 2).into()),
            Kind::StoreDouble => self.store(op, bus, 8, self.double(op, 2)),
            Kind::LoadVector => {
                let address = self.word(op, 0) & op.aux;
                let index = vector_index(op.dst[0]);
                self.v[index].0 = *bus.load_vector(&mut self.at, address)?;
                self.note_load(address, index);
                Ok(())
            }
            Kind::StoreVector | Kind::StoreMasked => {
                let address = self.word(op, 0) & op.aux;
                let index = vector_index(op.src[2][0]);
                self.note_store(address, index);
                let mask = (op.kind == Kind::StoreMasked).then_some(&self.v[vector_index(op.src[3][0])].0);
                bus.store_vector(&mut self.at, address, &self.v[index].0, mask)
            }
            Kind::Device(device) => self.device(device, op, bus),
            Kind::Compute | Kind::Guard | Kind::HostCall => Ok(()),
        }
    }

    #[inline(always)]
    fn load<B: Bus>(&mut self, op: &MicroOp, bus: &mut B, size: u32) -> Result<u64, B::Error> {
        let address = self.aligned(self.address(op), size, bus)?;
        bus.load(&mut self.at, address, size)
    }

    #[inline(always)]
    fn store<B: Bus>(&mut self, op: &MicroOp, bus: &mut B, size: u32, value: u64) -> Result<(), B::Error> {
        let address = self.aligned(self.address(op), size, bus)?;
        bus.store(&mut self.at, address, size, value)
    }

    #[inline(always)]
    fn address(&self, op: &MicroOp) -> u32 {
        self.word(op, 0).wrapping_add(self.word(op, 1).wrapping_shl(op.aux))
    }

    /// Passes `address` on, after reporting it if it is misaligned.
    #[inline(always)]
    pub(crate) fn aligned<B: Bus>(&mut self, address: u32, size: u32, bus: &mut B) -> Result<u32, B::Error> {
        if address & (size - 1) != 0 {
            std::hint::cold_path();
            bus.hazard(&mut self.at, Hazard::Misaligned { address, size })?;
        }
        Ok(address)
    }
}
