//! An NPU's VTCM, and the marks that tell which of its lines DMA and HMX are using.

use super::{Access, Area, Block, LINE, Zeroed};
use crate::Hazard;
use crate::machine::Machine;
use crate::report::{Fault, Who};

/// Where every session sees VTCM.
pub(crate) const VTCM_BASE: u32 = 0xFE00_0000;

/// A line's mark: two counts of transfers and two flags. A mark only prompts a look at the exact ranges.
pub(crate) mod mark {
    /// One transfer that reads the line. Their count has bits 0 to 14.
    pub const DMA_READER: u32 = 1;
    /// One transfer that writes it. Their count has bits 15 to 29.
    pub const DMA_WRITER: u32 = 1 << 15;
    pub const HMX_READS: u32 = 1 << 30;
    pub const HMX_WRITES: u32 = 1 << 31;
    pub const HMX: u32 = HMX_READS | HMX_WRITES;

    /// The marks that stand in the way of an access.
    #[inline]
    pub const fn against(write: bool) -> u32 {
        // Anything disturbs a write, and only writers disturb a read. The difference is the mask of the writers' count.
        if write { u32::MAX } else { (HMX_READS - DMA_WRITER) | HMX_WRITES }
    }
}

pub(crate) struct Vtcm {
    pub block: Block,
    pub marks: Zeroed<u32>,
}

impl Vtcm {
    pub fn new(bytes: u32) -> Option<Vtcm> {
        Some(Vtcm { block: Block::new(bytes as usize)?, marks: Zeroed::new((bytes / LINE) as usize)? })
    }

    /// The host's pointer for an address in VTCM.
    pub fn host(&self, address: u32) -> *mut u8 {
        self.block.start().wrapping_add((address - VTCM_BASE) as usize)
    }

    pub fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: the block is that long, and the host program has no pointer to it.
        unsafe { std::slice::from_raw_parts_mut(self.block.start(), self.block.len()) }
    }

    /// Applies `change` to the mark of each line of `area`.
    pub fn mark(&mut self, area: Area, change: impl Fn(u32) -> u32) {
        for run in (Area { address: area.address - VTCM_BASE, ..area }).line_runs() {
            self.marks[run].iter_mut().for_each(|mark| *mark = change(*mark));
        }
    }

    /// The union of the marks on `area`.
    pub fn marks_on(&self, area: Area) -> u32 {
        let runs = (Area { address: area.address - VTCM_BASE, ..area }).line_runs();
        runs.fold(0, |all, run| self.marks[run].iter().fold(all, |all, mark| all | mark))
    }
}

impl Machine {
    pub fn in_vtcm(&self, address: u32) -> bool {
        address.wrapping_sub(VTCM_BASE) < self.config.vtcm_bytes
    }

    /// Checks that the session holds all of `area`, which starts in VTCM, for an access by `user` (the core, HMX or DMA).
    /// Gives the marks on its lines that conflict with the access: those of any DMA or HMX use for a `write`, and of their
    /// writes for a read.
    pub fn claim_vtcm(&mut self, who: Who, area: Area, write: bool, user: &str) -> Result<u32, Fault> {
        let offset = u64::from(area.address - VTCM_BASE);
        let extent = area.extent();
        if offset + extent > u64::from(self.config.vtcm_bytes) {
            let text = format!("{user} touches {extent} bytes at {:#010x}, past the end of VTCM", area.address);
            return Err(Fault::new(Hazard::Unmapped, text));
        }
        let mut held = self.resources.iter().map(|(_, r)| r).filter(|r| r.process == who.process && r.held);
        if !held.any(|r| u64::from(r.offset) <= offset && offset + extent <= u64::from(r.offset + r.size)) {
            self.hazard(who, Hazard::VtcmReleased, |_| {
                format!("{user} touches VTCM at {:#010x}, which this session does not hold", area.address)
            })?;
        }
        Ok(self.npus[self.processes[who.process].npu].vtcm.marks_on(area) & mark::against(write))
    }

    /// Checks an access of the core to VTCM, against DMA and HMX where the marks on its lines show that they are using
    /// them. Gives the simulator's pointer, valid for `len` bytes.
    pub fn touch_vtcm(&mut self, who: Who, address: u32, len: u32, access: Access) -> Result<*mut u8, Fault> {
        let area = Area::flat(address, len);
        let marks = self.claim_vtcm(who, area, access.write, "the core")?;
        if marks & !mark::HMX != 0 {
            self.check_transfers(who, area, access.write, "the core")?;
        }
        if marks & mark::HMX != 0 {
            let by_dma = false;
            self.check_hmx(who, area, access.write, by_dma)?;
        }
        Ok(self.npus[self.processes[who.process].npu].vtcm.host(address))
    }

    /// Reports a hazard if DMA or HMX has a mark on any of these bytes of VTCM, which are being released.
    pub fn check_vtcm_unused(&mut self, who: Who, address: u32, len: u32) -> Result<(), Fault> {
        let marks = self.npus[self.processes[who.process].npu].vtcm.marks_on(Area::flat(address, len));
        if marks == 0 {
            return Ok(());
        }
        let user = if marks & mark::HMX != 0 { "HMX work" } else { "a DMA transfer" };
        self.hazard(who, Hazard::VtcmReleased, |_| format!("VTCM is released before the end of {user} in it was seen"))
    }

    /// Checks a scalar access, or one by the C library, to any address. In VTCM, that is slow and a hazard. Gives the
    /// simulator's pointer to the bytes, and the cycles of stall.
    pub fn touch_scalar(&mut self, who: Who, address: u32, len: u32, access: Access) -> Result<(*mut u8, u64), Fault> {
        if !self.in_vtcm(address) {
            return self.touch(who, address, len, access);
        }
        self.hazard(who, Hazard::ScalarVtcm, |_| format!("scalar {} VTCM at {address:#010x}", access.verb()))?;
        let stall = self.timing.scalar_vtcm * u64::from(len.div_ceil(LINE));
        Ok((self.touch_vtcm(who, address, len, access)?, stall))
    }
}
