//! A core's command fetcher and its two register sets.

use crate::config::{Driver, Soc};
use crate::conv::Conv;
use crate::cost::Work;
use crate::dpu::Dpu;
use crate::memory::WindowId;
use crate::stage::{TABLE_ENTRIES, Tables};
use crate::state::State;

const NEXT_ADDRESS: u16 = 0x10;
const NEXT_AMOUNT: u16 = 0x14;
const MATMUL: u32 = 0x0d;
const MATMUL_WITH_RDMA: u32 = 0x1d;
const DPU_ONLY: u32 = 0x18;
/// S_POINTER's settings that make tasks alternate between the sets, and that start again from the first.
const ALTERNATE: u32 = 0xe;
const RESTART: u32 = 0x30;
/// The registers of the blocks that change sets together, with their bit of the enable word: CNA and CORE, DPU, DPU_RDMA.
const BLOCKS: [(std::ops::Range<usize>, u32); 3] = [(0..0x1000, 1), (0x1000..0x1400, 8), (0x1400..0x1800, 16)];

/// Register bits that are simulated at one setting only, as (first offset, last offset, mask, value, meaning).
pub type Fixed = (u16, u16, u32, u32, &'static str);

/// One set of every block's registers. A register holds nothing known until it is written.
#[derive(Clone)]
pub struct Registers(Vec<Option<u32>>);

impl Default for Registers {
    fn default() -> Self {
        Self(vec![None; 0x6000 / 4])
    }
}

impl Registers {
    pub fn get(&self, offset: u16) -> Result<u32, String> {
        let value = self.0[usize::from(offset / 4)];
        value.ok_or_else(|| format!("register {offset:#06x} was never written in this register set"))
    }

    /// Bits `high` down to `low` of a register.
    pub fn bits(&self, offset: u16, high: u32, low: u32) -> Result<usize, String> {
        Ok((self.get(offset)? << (31 - high) >> (31 - high + low)) as usize)
    }

    pub fn check_fixed(&self, fixed: &[Fixed]) -> Result<(), String> {
        for &(first, last, mask, fixed, meaning) in fixed {
            for offset in (first..=last).step_by(4) {
                let value = self.get(offset)?;
                if value & mask != fixed {
                    return Err(format!("register {offset:#06x} = {value:#x} selects {meaning}: not simulated"));
                }
            }
        }
        Ok(())
    }

    /// Checks fields, as (offset, high bit, low bit), against what the rest of the task implies.
    pub fn check_copies(&self, copies: &[(u16, u32, u32, usize)]) -> Result<(), String> {
        copies.iter().try_for_each(|&(offset, high, low, needed)| match self.bits(offset, high, low)? {
            found if found == needed => Ok(()),
            found => Err(format!("bits {high}:{low} of {offset:#06x} are {found:#x}; the task needs {needed:#x}")),
        })
    }
}

pub struct Core {
    /// The set that each block's next task writes and runs from, and the other. They outlive jobs.
    sets: [Registers; 2],
    /// How often the DPU has changed sets.
    turns: usize,
    pub tables: Tables,
    /// The table and the entry that the next write goes to, if they are being written.
    cursor: Option<(usize, usize)>,
    /// The input precision of the last product.
    precision: Option<usize>,
}

impl Default for Core {
    fn default() -> Self {
        Self { sets: Default::default(), turns: 0, tables: [[0; TABLE_ENTRIES]; 2], cursor: None, precision: None }
    }
}

impl Core {
    /// The set that the DPU last ran from.
    pub fn last_set(&self) -> usize {
        (self.turns + 1) % 2
    }

    /// Moves the enabled blocks on to their other set.
    fn change_sets(&mut self, enable: u32) -> Result<(), String> {
        let [now, next] = &mut self.sets;
        for (index, (block, _)) in BLOCKS.into_iter().enumerate().filter(|(_, (_, bit))| enable & bit != 0) {
            match if index == 0 { ALTERNATE } else { now.get(4 * block.start as u16 + 4)? } {
                ALTERNATE => now.0[block.clone()].swap_with_slice(&mut next.0[block]),
                // Which set the next task then meets is not established.
                RESTART => [&mut *now, &mut *next].into_iter().for_each(|set| set.0[block.clone()].fill(None)),
                policy => return Err(format!("the register-set policy {policy:#x} is not simulated")),
            }
        }
        self.turns += 1;
        Ok(())
    }

    fn write(&mut self, offset: u16, value: u32, prefetched: bool) -> Result<(), String> {
        match (offset, &mut self.cursor) {
            (0x4100, cursor) => {
                *cursor = (value >> 17 == 1).then_some((value as usize >> 16 & 1, value as usize & 0x3ff))
            }
            (0x4104, Some(_)) if prefetched => return Err("a chain that loads a table stalls with ping-pong on".into()),
            (0x4104, Some((table, index))) => {
                *self.tables[*table].get_mut(*index).ok_or("a table has only 513 entries")? = value as i16;
                *index += 1;
            }
            _ => {}
        }
        self.sets[0].0[usize::from(offset / 4)] = Some(value);
        Ok(())
    }
}

/// What a driver writes to start the fetcher.
#[derive(Clone, Copy)]
pub struct Start {
    pub address: u32,
    /// The fetcher reads 2 × (amount + 1) words.
    pub amount: u32,
    pub count: usize,
    /// Whether it reads a task's words while the one before runs.
    pub ping_pong: bool,
}

/// One core's share of a job.
pub struct Running {
    pub id: u32,
    pub window: WindowId,
    pub core: usize,
    /// The task before which an injected hang strikes.
    hang_at: Option<usize>,
}

pub fn begin_job(state: &mut State, core: usize, window: WindowId, tasks: usize) -> Running {
    state.stats.jobs[core] += 1;
    Running { id: state.fresh_id(), window, core, hang_at: state.faults.hang.strikes().then_some(tasks - 1) }
}

/// Walks `start.count` linked tasks, adding each to `done`. An error is the reason why the core hangs.
pub fn run(state: &mut State, job: &Running, start: Start, done: &mut Vec<Work>) -> Result<(), String> {
    if !matches!(state.config.soc, Soc::Rk3588 | Soc::Rk3583) {
        return Err(format!("the {} has another register map, which is not simulated", state.config.soc.name()));
    }
    let mut next = (Some(start.address), start.amount);
    for _ in 0..start.count {
        if job.hang_at == Some(done.len()) {
            return Err("injected hang".into());
        }
        let address = next.0.ok_or("the task count goes on, but the task before has no link")?;
        let enable;
        (next, enable) = load(state, job, address, next.1, start.ping_pong && start.count > 1)?;

        let core = &mut state.cores[job.core];
        let registers = &core.sets[0];
        match enable {
            MATMUL if state.config.driver == Driver::Rocket => {
                return Err("on rocket, a product is reported to hang unless DPU_RDMA is enabled too".into());
            }
            MATMUL | MATMUL_WITH_RDMA | DPU_ONLY => {}
            _ => return Err(format!("enable bits {enable:#x}: only 0x0d, 0x1d and 0x18 are simulated")),
        }
        let work = if enable == DPU_ONLY {
            let dpu = Dpu::decode(registers, true, None)?;
            core.change_sets(enable)?;
            dpu.execute(state, job, None)?
        } else {
            let (conv, precision) =
                (Conv::decode(registers, enable == MATMUL_WITH_RDMA)?, registers.bits(0x100c, 6, 4)?);
            if core.precision.replace(precision).is_some_and(|last| last != precision) && state.faults.precision_change
            {
                return Err("injected hang at a change of precision".into());
            }
            core.change_sets(enable)?;
            conv.execute(state, job)?
        };
        state.stats.tasks[job.core] += 1;
        state.stats.macs += work.macs;
        state.stats.dma_bytes += work.bytes;
        done.push(work);
    }
    Ok(())
}

/// Applies one task's words, and returns its link (address and amount) and its enable bits.
fn load(
    state: &mut State,
    job: &Running,
    address: u32,
    amount: u32,
    prefetched: bool,
) -> Result<((Option<u32>, u32), u32), String> {
    if !address.is_multiple_of(16) {
        return Err(format!("the program at {address:#x} is not 16-byte aligned"));
    }
    let len = 16 * ((amount & 0xffff) as usize + 1);
    let (id, range) = state.resolve(job.window, "the program", address.into(), len)?;
    state.stats.program_bytes += len as u64;
    let core = &mut state.cores[job.core];
    let (mut link, mut marked, mut enable) = ((None, 0), false, None);
    for word in state.buffers[&id].device(range).as_chunks().0.iter().map(|&bytes| u64::from_le_bytes(bytes)) {
        let (target, value, offset) = ((word >> 48) as u16, (word >> 16) as u32, word as u16);
        match (target, offset) {
            (0, _) => {}
            _ if enable.is_some() => return Err(format!("amount {amount:#x} runs past the enable word")),
            (0x0101, NEXT_ADDRESS) => link.0 = Some(value),
            (0x0101, NEXT_AMOUNT) => link.1 = value,
            (0x0041, 0) => marked = true,
            (0x0081, 8) if marked => enable = Some(value),
            (0x0081, 8) => return Err("the enable word has no marker before it".into()),
            (0x0201, 0x1004) | (0x0801, 0x3004) => {
                return Err(format!("the program overwrites S_POINTER {offset:#06x}, which is the kernel's"));
            }
            (0x0201, 0x1000..0x2000)
            | (0x0801, 0x3000..0x4000)
            | (0x1001, 0x4000..0x5000)
            | (0x2001, 0x5000..0x6000)
                if offset.is_multiple_of(4) =>
            {
                core.write(offset, value, prefetched)?;
            }
            _ => return Err(format!("word {word:#018x} addresses no simulated register")),
        }
    }
    Ok((link, enable.ok_or_else(|| format!("amount {amount:#x} ends before an enable word, so nothing starts"))?))
}
