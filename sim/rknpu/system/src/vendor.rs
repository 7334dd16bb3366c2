//! The ioctls of Rockchip's `rknpu` driver, version 0.9.8.

use crate::Errno;
use crate::cost::{self, Work};
use crate::domains;
use crate::fetch::{self, LastBlock, Start};
use crate::memory::{PAGE, map_offset};
use crate::state::State;
use crate::user::{EFAULT, EINVAL, ENOMEM, ENOSPC, ETIMEDOUT, User};

const ACTION: u8 = 0x40;
const SUBMIT: u8 = 0x41;
const MEM_CREATE: u8 = 0x42;
const MEM_MAP: u8 = 0x43;
const MEM_DESTROY: u8 = 0x44;
const MEM_SYNC: u8 = 0x45;

/// The versions that brought today's structures, and [`create::LIMIT_ALIGNMENT`].
const OLDEST_VERSION: u32 = 906;
const LIMIT_ALIGNMENT_SINCE: u32 = 907;

// For each request, the offsets of the fields in its structure, and then the values of its first word or its flags.
mod action {
    pub const KIND: usize = 0;
    pub const VALUE: usize = 4;

    pub const HARDWARE_VERSION: u32 = 0;
    pub const DRIVER_VERSION: u32 = 1;
    pub const CLOCK_HZ: u32 = 2;
    pub const MICROVOLTS: u32 = 4;
    pub const RESET: u32 = 6;
    /// Those between these clear and read the counters of traffic.
    pub const FIRST_COUNTER: u32 = 13;
    pub const LAST_COUNTER: u32 = 17;
    pub const IOMMU_ENABLED: u32 = 18;
    pub const SET_NICE: u32 = 19;
    pub const TOTAL_SRAM: u32 = 22;
    pub const FREE_SRAM: u32 = 23;
    pub const GET_DOMAIN: u32 = 24;
    pub const SET_DOMAIN: u32 = 25;
}
/// Where MEM_CREATE, MEM_MAP and MEM_DESTROY have the buffer's handle, and where MEM_MAP gives its offset.
const HANDLE: usize = 0;
const MAP_OFFSET: usize = 8;
mod create {
    pub const FLAGS: usize = 4;
    pub const SIZE: usize = 8;
    pub const OBJECT: usize = 16;
    pub const ADDRESS: usize = 24;
    pub const SRAM_SIZE: usize = 32;
    pub const DOMAIN: usize = 40;

    pub const NON_CONTIGUOUS: u32 = 0x1;
    pub const CACHED: u32 = 0x2;
    pub const KERNEL_MAPPING: u32 = 0x8;
    pub const TRY_SRAM: u32 = 0x100;
    pub const LIMIT_ALIGNMENT: u32 = 0x400;
}
mod sync {
    pub const FLAGS: usize = 0;
    pub const OBJECT: usize = 8;
    pub const OFFSET: usize = 16;
    pub const SIZE: usize = 24;

    pub const TO_DEVICE: u32 = 0x1;
    pub const FROM_DEVICE: u32 = 0x2;
}
mod submit {
    pub const FLAGS: usize = 0;
    pub const TIMEOUT_MS: usize = 4;
    pub const TASK_START: usize = 8;
    pub const TASK_NUMBER: usize = 12;
    pub const TASK_COUNTER: usize = 16;
    pub const TASK_OBJECT: usize = 24;
    pub const DOMAIN: usize = 32;
    pub const TASK_BASE: usize = 40;
    pub const ELAPSED_NS: usize = 48;
    pub const CORE_MASK: usize = 56;
    /// Five slots of a first task and a count.
    pub const SLOTS: usize = 64;
    pub const SLOT_BYTES: usize = 8;

    pub const USE_FETCHER: u32 = 0x1;
    pub const NON_BLOCKING: u32 = 0x2;
    pub const PING_PONG: u32 = 0x4;
    pub const FENCES: u32 = 0x18;
}
/// An element of the array of tasks.
mod descriptor {
    pub const INT_MASK: usize = 12;
    pub const INT_STATUS: usize = 20;
    pub const WRITES: usize = 24;
    pub const PROGRAM: usize = 32;
    pub const BYTES: usize = 40;
}

/// The most tasks that the fetcher counts.
const TASKS_PER_START: usize = 4095;
/// A block's interrupts, one for each register set.
const DPU_DONE: u32 = 0x300;
const PPU_DONE: u32 = 0xc00;
/// `obj_addr` is a kernel pointer on a board; here it is this plus the buffer's id.
const OBJECT_BASE: u64 = 0xffff_ff80_0000_0000;

/// Serves a request to the vendor's `rknpu` driver, whose `version` is such as 908 for 0.9.8. `arg` is the request's
/// structure.
pub fn ioctl(state: &mut State, version: u32, fd: i32, request: u8, arg: &mut User) -> Result<(), Errno> {
    match request {
        ACTION => action(state, version, arg),
        _ if version < OLDEST_VERSION => {
            Err(refuse(state, "drivers before 0.9.6 lay their requests out differently".into()))
        }
        SUBMIT => submit(state, arg),
        MEM_CREATE => create(state, version, fd, arg),
        MEM_MAP => state.lookup(fd, arg.u32(HANDLE)).map(|id| arg.set_u64(MAP_OFFSET, map_offset(id))).ok_or(EINVAL),
        MEM_DESTROY => {
            let id = state.lookup(fd, arg.u32(HANDLE)).ok_or(EINVAL)?;
            enter_domain_of(state, id)?;
            state.close_handle(fd, arg.u32(HANDLE))
        }
        MEM_SYNC => sync(state, arg),
        _ => Err(EINVAL),
    }
}

fn refuse(state: &mut State, why: String) -> Errno {
    state.complain(why);
    EINVAL
}

/// Serves the driver's `ACTION` request, which reads or sets one value, or resets the NPU. Those that are not simulated,
/// such as the counters of traffic, succeed and leave the value as it was given.
fn action(state: &mut State, version: u32, arg: &mut User) -> Result<(), Errno> {
    let given = arg.u32(action::VALUE);
    let value = match arg.u32(action::KIND) {
        action::HARDWARE_VERSION => u32::from_be_bytes(*b"FIRE"),
        action::DRIVER_VERSION => version,
        action::CLOCK_HZ => state.config.clock_hz,
        action::MICROVOLTS => 850_000,
        action::RESET => {
            state.reset(0..state.cores.len());
            given
        }
        action::FIRST_COUNTER..=action::LAST_COUNTER | action::SET_NICE => given,
        action::IOMMU_ENABLED => 1,
        action::TOTAL_SRAM => state.config.sram_bytes as u32,
        action::FREE_SRAM => (state.config.sram_bytes - state.sram_in_use()) as u32,
        action::GET_DOMAIN => state.domains.live,
        action::SET_DOMAIN => domains::enter(state, given).map(|()| given)?,
        _ => return Err(EINVAL),
    };
    arg.set_u32(action::VALUE, value);
    Ok(())
}

fn enter_domain_of(state: &mut State, buffer: u32) -> Result<(), Errno> {
    let domain = state.buffer(buffer).window as u32;
    domains::enter(state, domain)
}

/// Serves `MEM_CREATE`. It allocates a buffer in the IOMMU domain that is asked for, with its start in on-chip SRAM if that
/// is wanted and free. It gives back the handle, the size, the NPU's address, and a made-up kernel pointer by which later
/// requests name it.
fn create(state: &mut State, version: u32, fd: i32, arg: &mut User) -> Result<(), Errno> {
    let flags = arg.u32(create::FLAGS);
    if version < LIMIT_ALIGNMENT_SINCE && flags & create::LIMIT_ALIGNMENT != 0 {
        return Err(refuse(state, "memory flag 0x400 came with driver 0.9.7".into()));
    }
    if flags & create::TRY_SRAM != 0 && flags & create::LIMIT_ALIGNMENT != 0 {
        return Err(refuse(state, "SRAM with a limit on alignment is reported to fail".into()));
    }

    // Given a live handle, the driver describes that buffer and creates none.
    let id = match state.lookup(fd, arg.u32(HANDLE)) {
        Some(id) => id,
        None => {
            let domain = arg.u32(create::DOMAIN);
            domains::enter(state, domain)?;
            // The driver maps scattered pages itself, and calls any failure of that a bad address.
            let no_addresses = if flags & create::NON_CONTIGUOUS != 0 { EFAULT } else { ENOMEM };
            let created = state.create(fd, domain as i32, arg.u64(create::SIZE), flags & create::CACHED != 0);
            let (handle, id) = created.map_err(|errno| if errno == ENOSPC { no_addresses } else { errno })?;
            state.buffer(id).kernel_mapped = flags & create::KERNEL_MAPPING != 0;
            if flags & create::TRY_SRAM != 0 {
                let free = state.config.sram_bytes - state.sram_in_use();
                let len = state.buffer(id).len() as u64;
                let wanted = Some(arg.u64(create::SRAM_SIZE)).filter(|&bytes| bytes > 0).unwrap_or(len);
                state.buffer(id).sram = wanted.min(len).min(free) / PAGE as u64 * PAGE as u64;
            }
            arg.set_u32(HANDLE, handle);
            id
        }
    };
    let buffer = state.buffer(id);
    for (at, value) in [
        (create::SIZE, buffer.len() as u64),
        (create::OBJECT, OBJECT_BASE + u64::from(id)),
        (create::ADDRESS, buffer.address),
        (create::SRAM_SIZE, buffer.sram),
    ] {
        arg.set_u64(at, value);
    }
    Ok(())
}

/// The buffer behind an `obj_addr`, which the real driver follows unchecked.
fn object(state: &mut State, pointer: u64) -> Result<u32, Errno> {
    match u32::try_from(pointer.wrapping_sub(OBJECT_BASE)) {
        Ok(id) if state.buffers.contains_key(&id) => Ok(id),
        _ if pointer == 0 => Err(EINVAL),
        _ => Err(state.crash(format_args!("obj_addr {pointer:#x} is stale"))),
    }
}

/// Serves `MEM_SYNC`, which writes back or invalidates the CPU's cache for a range of a cached buffer. The buffer's first
/// `sram` bytes are on the chip.
fn sync(state: &mut State, arg: &User) -> Result<(), Errno> {
    let id = object(state, arg.u64(sync::OBJECT))?;
    let flags = arg.u32(sync::FLAGS);
    let start = arg.u64(sync::OFFSET) as usize;
    let len = arg.u64(sync::SIZE) as usize;
    if !state.buffer(id).cached() {
        return Err(EINVAL);
    }
    enter_domain_of(state, id)?;
    let buffer = state.buffer(id);
    let range = start.min(buffer.len())..start.saturating_add(len).min(buffer.len());
    // Of the part in SRAM, the driver syncs as many bytes as were asked for, but from its start.
    let sram = buffer.sram as usize;
    let on_chip = 0..range.end.min(sram).saturating_sub(range.start);
    for part in [on_chip, range.start.max(sram)..range.end.max(sram)] {
        if flags & sync::TO_DEVICE != 0 {
            buffer.write_back(part.clone());
        }
        if flags & sync::FROM_DEVICE != 0 {
            buffer.invalidate(part);
        }
    }
    state.stats.synced_bytes += range.len() as u64;
    Ok(())
}

/// Serves `SUBMIT`, which runs a job to its end. `table` is the buffer with the array of tasks, and each core in the mask
/// has a slot of the request with its first task and their count. A job that hangs or outlasts its timeout is aborted,
/// which the caller finishes.
fn submit(state: &mut State, arg: &mut User) -> Result<(), Errno> {
    state.stats.submits += 1;
    let flags = arg.u32(submit::FLAGS);
    let mask = arg.u32(submit::CORE_MASK);
    let cores = state.config.soc.cores();
    if arg.u32(submit::TASK_NUMBER) == 0
        || mask >> cores != 0
        || flags & submit::USE_FETCHER == 0
        || flags & submit::FENCES != 0
    {
        return Err(EINVAL);
    }
    if flags & submit::NON_BLOCKING != 0 || arg.u64(submit::TASK_BASE) != 0 {
        return Err(refuse(state, "non-blocking jobs and a task_base_addr are not simulated".into()));
    }
    if mask == 0b101 || mask == 0b110 {
        return Err(refuse(state, format!("the driver never starts a job with core mask {mask}")));
    }
    let table = object(state, arg.u64(submit::TASK_OBJECT))?;
    // A job that cannot have its domain is aborted, and gives back a reference that it never took.
    domains::enter(state, arg.u32(submit::DOMAIN)).inspect_err(|_| state.domains.excess_releases += 1)?;
    let window = state.domains.live as i32;
    if !state.buffer(table).kernel_mapped {
        return Err(state.crash("the task array has no kernel mapping"));
    }

    // Run each core's tasks. A mask of 0 leaves the choice of one core to the driver.
    let least_loaded = (0..cores).min_by_key(|&core| state.stats.jobs[core]).unwrap_or(0);
    let mask = if mask == 0 { 1 << least_loaded } else { mask };
    let mut done = Vec::new();
    let mut hung = None;
    for core in (0..cores).filter(|core| mask >> core & 1 != 0) {
        let slot = match (cores, mask) {
            (1, _) => submit::TASK_START,
            // A job on all three cores has the last three slots.
            (_, 0b111) => submit::SLOTS + submit::SLOT_BYTES * (core + 2),
            _ => submit::SLOTS + submit::SLOT_BYTES * core,
        };
        let first = arg.u32(slot) as usize;
        let count = arg.u32(slot + 4) as usize;
        if count == 0 || (first + count) * descriptor::BYTES > state.buffer(table).len() {
            let why = format!("core {core} got {count} tasks from index {first}, so it read outside the array");
            return Err(state.crash(why));
        }
        let mut work = Vec::new();
        if let Err(why) =
            run_core(state, core, window, table, (first..first + count, flags & submit::PING_PONG != 0), &mut work)
        {
            state.complain(format!("core {core}, task {}: {why}", work.len()));
            hung = Some(work.len() as u32);
        }
        done.push(work);
    }

    // A job that hangs, or takes too long, is aborted.
    let busy = cost::together(&done, state.config.clock_hz);
    let limit = f64::from(arg.u32(submit::TIMEOUT_MS)) / 1e3;
    if hung.is_some() || busy > limit {
        state.stats.seconds += limit + cost::VENDOR_RECOVERY;
        if hung.is_none() && busy <= limit + cost::VENDOR_ABORT {
            state.complain("a job finished while it was being aborted, and so gave its domain back twice".into());
            state.domains.excess_releases += 1;
        }
        state.domains.aborting += 1;
        arg.set_u32(submit::TASK_COUNTER, hung.unwrap_or(0));
        return Err(ETIMEDOUT);
    }
    state.stats.seconds += cost::SUBMIT + busy;
    arg.set_u32(submit::TASK_COUNTER, arg.u32(submit::TASK_NUMBER));
    arg.set_u64(submit::ELAPSED_NS, (busy * 1e9) as u64);
    Ok(())
}

/// The reset that ends a job which timed out.
pub fn finish_abort(state: &mut State) {
    state.domains.aborting -= 1;
    state.reset(0..state.cores.len());
}

/// Runs some `tasks` on one core, and adds each to `work`. `table` is the buffer of their descriptors, and `window` the
/// address window. With `ping_pong`, a task is fetched while the one before runs. The core is started as often as its limit
/// on a chain's length needs. Tasks link to each other, so only the first and last descriptor of each start are read.
fn run_core(
    state: &mut State,
    core: usize,
    window: i32,
    table: u32,
    (tasks, ping_pong): (std::ops::Range<usize>, bool),
    work: &mut Vec<Work>,
) -> Result<(), String> {
    let job = fetch::begin_job(state, core, window, tasks.len());
    for first in tasks.clone().step_by(TASKS_PER_START) {
        let count = TASKS_PER_START.min(tasks.end - first);
        let mut field = |task: usize, at: usize| {
            let at = task * descriptor::BYTES + at;
            bytemuck::pod_read_unaligned::<u32>(state.buffer(table).cpu(at..at + 4))
        };
        let last = first + count - 1;
        let writes = field(first, descriptor::WRITES);
        let address = field(first, descriptor::PROGRAM);
        let awaited = field(last, descriptor::INT_MASK);

        // The fetcher takes a length as its pairs of words, less one. Four words that end the task come after its writes.
        let start = Start { address, amount: writes.saturating_add(3) / 2, count, ping_pong };
        let done = if fetch::run(state, &job, start, work)? == LastBlock::Ppu { PPU_DONE } else { DPU_DONE };
        if awaited != done {
            return Err(format!("int_mask is {awaited:#x}, and the last block to finish raises {done:#x}"));
        }

        // The driver reports the interrupt of the register set that ran last.
        let status = 1u32 << done.trailing_zeros() << state.cores[core].last_set();
        let at = last * descriptor::BYTES + descriptor::INT_STATUS;
        state.buffer(table).cpu(at..at + 4).copy_from_slice(&status.to_le_bytes());
    }
    Ok(())
}
