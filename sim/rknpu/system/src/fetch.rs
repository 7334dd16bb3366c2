//! A core's command fetcher: it reads each task's words, and starts the blocks that they enable.

use crate::config::{Driver, Soc};
use crate::conv::Conv;
use crate::cost::Work;
use crate::dpu::Dpu;
use crate::mac::Input;
use crate::memory::WindowId;
use crate::pool::Pool;
use crate::rk3576;
use crate::state::State;

// What a word can be addressed to: the fetcher, the trailer's last two words, and the blocks.
const PC: u16 = 0x0101;
const MARKER: u16 = 0x0041;
const ENABLE: u16 = 0x0081;
const CNA: u16 = 0x0201;
const CORE: u16 = 0x0801;
const DPU: u16 = 0x1001;
const DPU_RDMA: u16 = 0x2001;
const PPU: u16 = 0x4001;
const PPU_RDMA: u16 = 0x8001;
// The fetcher's registers, and the two pointers that an RK3588's driver writes itself.
const CNA_POINTER: u16 = 0x1004;
const CORE_POINTER: u16 = 0x3004;
const OPERATION_ENABLE: u16 = 0x08;
const NEXT_ADDRESS: u16 = 0x10;
const NEXT_AMOUNT: u16 = 0x14;
// The sets of blocks that a task can enable.
const MATMUL: u32 = 0x0d;
const MATMUL_WITH_RDMA: u32 = 0x1d;
const DPU_ONLY: u32 = 0x18;
const POOL: u32 = 0x60;
/// The writes of the shortest task that is known to run in a chain: the vendor's next row of int4.
const LEAST_WRITES: usize = 12;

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

/// The block that ends a task, and raises its interrupt.
#[derive(Clone, Copy, PartialEq)]
pub enum LastBlock {
    Dpu,
    Ppu,
}

/// One core's share of a job.
pub struct Running {
    pub id: u32,
    pub window: WindowId,
    pub core: usize,
    /// Whether another core has a job meanwhile.
    pub has_company: bool,
    /// The task before which an injected hang strikes.
    hang_at: Option<usize>,
}

/// What the fetcher found in one task's words.
struct Fetched {
    next_address: Option<u32>,
    next_amount: u32,
    enable: u32,
    writes: usize,
}

/// Counts a job of so many `tasks` on one core, and gives its context. `window` is the address window of its buffers. If an
/// injected hang is due, it will strike before the last task.
pub fn begin_job(state: &mut State, core: usize, window: WindowId, tasks: usize) -> Running {
    state.stats.jobs[core] += 1;
    Running {
        id: state.fresh_id(),
        window,
        core,
        has_company: false,
        hang_at: state.faults.hang.strikes().then_some(tasks - 1),
    }
}

/// Runs a chain of `start.count` tasks as a core's command fetcher does, and adds each to `done`. A task ends with a link:
/// the address and the amount (the length) of the next. Gives the block that finishes last, whose interrupt is raised. An
/// error is the reason why the core hangs.
pub fn run(state: &mut State, job: &Running, start: Start, done: &mut Vec<Work>) -> Result<LastBlock, String> {
    match (state.config.soc, state.config.driver) {
        (Soc::Rk3588 | Soc::Rk3583, _) | (Soc::Rk3576, Driver::Rocket) => {}
        (Soc::Rk3576, _) => return Err("raw programs are established on the rk3576 only under rocket".into()),
        (soc, _) => return Err(format!("the {} has another register map, which is not simulated", soc.name())),
    }
    if state.frozen {
        return Err("an earlier task hung the NPU until it is power-cycled".into());
    }
    let mut next_address = Some(start.address);
    let mut next_amount = start.amount;
    let mut last_block = LastBlock::Dpu;
    for _ in 0..start.count {
        if job.hang_at == Some(done.len()) {
            return Err("injected hang".into());
        }
        let address = next_address.ok_or("the task count goes on, but the task before has no link")?;
        let task = load(state, job, address, next_amount, start.ping_pong && start.count > 1)?;
        let work = execute(state, job, &task)?;
        (next_address, next_amount) = (task.next_address, task.next_amount);
        last_block = if task.enable == POOL { LastBlock::Ppu } else { LastBlock::Dpu };
        state.stats.tasks[job.core] += 1;
        state.stats.macs += work.macs;
        state.stats.dma_bytes += work.bytes;
        done.push(work);
    }
    Ok(last_block)
}

/// Runs a task whose registers have been written, by the blocks that its `enable` bits name: a convolution, the DPU alone,
/// or a pooling. Those blocks move on to their other set of registers. `writes` is how many registers the task wrote.
fn execute(state: &mut State, job: &Running, &Fetched { enable, writes, .. }: &Fetched) -> Result<Work, String> {
    let is_rocket = state.config.driver == Driver::Rocket;
    let core = &mut state.cores[job.core];
    match enable {
        MATMUL_WITH_RDMA if state.config.soc == Soc::Rk3576 => {
            let product = rk3576::Product::decode(core.registers())?;
            core.change_sets(enable)?;
            product.execute(state, job)
        }
        _ if state.config.soc == Soc::Rk3576 => {
            Err(format!("enable bits {enable:#x}: only 0x1d is simulated on the rk3576"))
        }
        MATMUL if is_rocket => Err("on rocket, a product is reported to hang unless DPU_RDMA is enabled too".into()),
        MATMUL | MATMUL_WITH_RDMA => {
            let conv = Conv::decode(core.registers(), enable == MATMUL_WITH_RDMA)?;
            if writes < LEAST_WRITES && !(is_rocket && conv.input == Input::Int8) {
                return Err(format!("a task of {writes} writes is established only for int8 under rocket"));
            }
            let changes_precision = core.last_input.replace(conv.input).is_some_and(|last| last != conv.input);
            if changes_precision && state.faults.precision_change {
                return Err("injected hang at a change of precision".into());
            }
            core.change_sets(enable)?;
            conv.execute(state, job)
        }
        DPU_ONLY => {
            let has_rdma = true;
            let dpu = Dpu::decode(core.registers(), has_rdma, None)?;
            core.change_sets(enable)?;
            dpu.execute(state, job, None)
        }
        POOL => {
            let pool = Pool::decode(core.registers())?;
            core.change_sets(enable)?;
            pool.execute(state, job)
        }
        _ => Err(format!("enable bits {enable:#x}: only 0x0d, 0x1d, 0x18 and 0x60 are simulated")),
    }
}

/// Applies one task's register commands, at `address`, to the core. `amount` is one less than their pairs. A command is 64
/// bits: its target, a value, and a register's offset. The last ones link the next task and, after a marker, enable the
/// blocks. `prefetched` says whether they are read while the task before runs.
fn load(state: &mut State, job: &Running, address: u32, amount: u32, prefetched: bool) -> Result<Fetched, String> {
    if !address.is_multiple_of(16) {
        return Err(format!("the program at {address:#x} is not 16-byte aligned"));
    }
    let len = 2 * size_of::<u64>() * (usize::from(amount as u16) + 1);
    let (id, range) = state.resolve(job.window, "the program", address.into(), len)?;
    state.stats.program_bytes += len as u64;
    let core = &mut state.cores[job.core];
    let mut task = Fetched { next_address: None, next_amount: 0, enable: 0, writes: 0 };
    let mut marked = false;
    let mut enabled = false;
    for word in state.buffers[&id].device(range).as_chunks().0.iter().map(|&bytes| u64::from_le_bytes(bytes)) {
        let target = (word >> 48) as u16;
        let value = (word >> 16) as u32;
        let offset = word as u16;
        match (target, offset) {
            (0, _) => {}
            _ if enabled => return Err(format!("amount {amount:#x} runs past the enable word")),
            (PC, NEXT_ADDRESS) => task.next_address = Some(value),
            (PC, NEXT_AMOUNT) => task.next_amount = value,
            (MARKER, 0) => marked = true,
            (ENABLE, OPERATION_ENABLE) if marked => (task.enable, enabled) = (value, true),
            (ENABLE, OPERATION_ENABLE) => return Err("the enable word has no marker before it".into()),
            (CNA, CNA_POINTER) | (CORE, CORE_POINTER) if state.config.soc != Soc::Rk3576 => {
                return Err(format!("the program overwrites S_POINTER {offset:#06x}, which is the kernel's"));
            }
            (CNA, 0x1000..0x2000)
            | (CORE, 0x3000..0x4000)
            | (DPU, 0x4000..0x5000)
            | (DPU_RDMA, 0x5000..0x6000)
            | (PPU, 0x6000..0x7000)
            | (PPU_RDMA, 0x7000..0x8000)
                if offset.is_multiple_of(4) =>
            {
                core.write(offset, value, prefetched)?;
                task.writes += 1;
            }
            _ => return Err(format!("word {word:#018x} addresses no simulated register")),
        }
    }
    enabled.then_some(task).ok_or_else(|| format!("amount {amount:#x} ends before an enable word, so nothing starts"))
}
