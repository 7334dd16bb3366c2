//! What a core keeps from one task to the next.

use crate::cbuf::Contents;
use crate::mac::Input;
use crate::registers::Registers;
use crate::stage::{TABLE_ENTRIES, Tables};
use std::ops::Range;

const LUT_ACCESS: u16 = 0x4100;
const LUT_DATA: u16 = 0x4104;
/// S_POINTER's settings that make tasks alternate between the sets, and that start again from the first.
const ALTERNATE: u32 = 0xe;
const RESTART: u32 = 0x30;
/// The registers that change sets together, with their bit of the enable word: CNA with CORE, DPU, DPU_RDMA, PPU and
/// PPU_RDMA.
const BLOCKS: [(Range<u16>, u32); 5] =
    [(0..0x4000, 0x01), (0x4000..0x5000, 0x08), (0x5000..0x6000, 0x10), (0x6000..0x7000, 0x20), (0x7000..0x8000, 0x40)];

pub struct Core {
    /// The set that each block's next task writes and runs from, and the other. They outlive jobs.
    sets: [Registers; 2],
    /// How often the sets have changed.
    turns: usize,
    pub tables: Tables,
    /// The table and the entry that the next write goes to, if they are being written.
    cursor: Option<(usize, usize)>,
    /// The input of the last product.
    pub last_input: Option<Input>,
    /// What the last product left in the banks.
    pub cbuf: Option<Contents>,
    /// The input of a product with so many kernels that int8 fails after it.
    pub too_wide: Option<Input>,
    /// Whether an RK3576 has stopped writing results.
    pub is_mute: bool,
}

impl Default for Core {
    /// An NPU core as it powers up: its registers and look-up tables are zeros, and no earlier task has left anything
    /// behind.
    fn default() -> Self {
        Self {
            sets: Default::default(),
            turns: 0,
            tables: [[0; TABLE_ENTRIES]; 2],
            cursor: None,
            last_input: None,
            cbuf: None,
            too_wide: None,
            is_mute: false,
        }
    }
}

impl Core {
    /// Nobody has reported that a reset undoes a product that was too wide, so here only a power-down does.
    pub fn reset(&mut self) {
        *self = Self { too_wide: self.too_wide, is_mute: self.is_mute, ..Self::default() };
    }

    /// The set that the next task runs from.
    pub fn registers(&self) -> &Registers {
        &self.sets[0]
    }

    /// The number of the set that the last task ran from.
    pub fn last_set(&self) -> usize {
        (self.turns + 1) % 2
    }

    /// Moves the blocks that a task's `enable` bits name on to their other set of registers. Each has two, so that one can
    /// be written while the other runs. Its S_POINTER says whether they alternate, or restart and must be written again.
    pub fn change_sets(&mut self, enable: u32) -> Result<(), String> {
        let [now, next] = &mut self.sets;
        for (block, _) in BLOCKS.iter().filter(|(_, bit)| enable & bit != 0) {
            // Each block's second register is its S_POINTER. Those of the CNA and CORE are the kernel's.
            let policy = if block.start == 0 { ALTERNATE } else { now.get(block.start + 4)? };
            match policy {
                ALTERNATE => now.swap(next, block),
                // Which set the next task then meets is not established.
                RESTART => [&mut *now, &mut *next].into_iter().for_each(|set| set.forget(block)),
                policy => return Err(format!("the register-set policy {policy:#x} is not simulated")),
            }
        }
        self.turns += 1;
        Ok(())
    }

    /// Writes a register in the current set. Two registers also load the DPU's look-up tables, one entry after another.
    /// `prefetched` says whether the command was read while the task before was running (ping-pong).
    pub fn write(&mut self, offset: u16, value: u32, prefetched: bool) -> Result<(), String> {
        match (offset, &mut self.cursor) {
            (LUT_ACCESS, cursor) => {
                // Bit 17 asks for writes, bit 16 picks the table, and the low ten bits the first entry.
                let is_write = value >> 17 == 1;
                *cursor = is_write.then_some((value as usize >> 16 & 1, value as usize & 0x3ff))
            }
            (LUT_DATA, Some(_)) if prefetched => {
                return Err("a chain that loads a table stalls with ping-pong on".into());
            }
            (LUT_DATA, Some((table, index))) => {
                *self.tables[*table].get_mut(*index).ok_or("a table has only 513 entries")? = value as i16;
                *index += 1;
            }
            _ => {}
        }
        self.sets[0].set(offset, value);
        Ok(())
    }
}
