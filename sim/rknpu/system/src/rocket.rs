//! The ioctls of mainline Linux's `rocket` driver.
//!
//! A submit only queues its jobs. They run, side by side, once one of them is waited for.

use crate::Errno;
use crate::cost::{self, Work};
use crate::fetch::{self, LastBlock, Start};
use crate::memory::map_offset;
use crate::stage::TABLE_ENTRIES;
use crate::state::State;
use crate::user::{EBUSY, EINVAL, ENOENT, ETIMEDOUT, User};
use std::time::Instant;

const CREATE_BO: u8 = 0x40;
const SUBMIT: u8 = 0x41;
const PREP_BO: u8 = 0x42;
const FINI_BO: u8 = 0x43;

// The offsets of the fields in each request's structure, and in a job and a task.
mod create_bo {
    pub const SIZE: usize = 0;
    pub const HANDLE: usize = 4;
    pub const ADDRESS: usize = 8;
    pub const MAP_OFFSET: usize = 16;
}
/// FINI_BO has the first two.
mod prep_bo {
    pub const HANDLE: usize = 0;
    pub const RESERVED: usize = 4;
    pub const DEADLINE_NS: usize = 8;
}
mod submit {
    pub const JOBS: usize = 0;
    pub const JOB_COUNT: usize = 8;
    pub const JOB_SIZE: usize = 12;
    pub const RESERVED: usize = 16;
}
mod job {
    pub const TASKS: usize = 0;
    pub const INPUTS: usize = 8;
    pub const OUTPUTS: usize = 16;
    pub const TASK_COUNT: usize = 24;
    pub const TASK_SIZE: usize = 28;
    pub const INPUT_COUNT: usize = 32;
    pub const OUTPUT_COUNT: usize = 36;
    pub const BYTES: usize = 40;
}
mod task {
    pub const PROGRAM: usize = 0;
    pub const WORDS: usize = 4;
    pub const BYTES: usize = 8;
}

/// Seconds after which the scheduler resets a core and signals its job as if it had finished.
const WATCHDOG: f64 = 0.5;

pub struct Job {
    fd: i32,
    tasks: Vec<Start>,
    /// It holds a reference to each of these buffers.
    inputs: Vec<u32>,
    outputs: Vec<u32>,
}

/// Serves a request to the `rocket` driver. A new buffer is always cached, and lies in its descriptor's own address window.
/// `PREP_BO` waits for a buffer and hands it to the CPU, and `FINI_BO` hands it back to the NPU.
pub fn ioctl(state: &mut State, fd: i32, request: u8, arg: &mut User) -> Result<(), Errno> {
    match request {
        SUBMIT => submit(state, fd, arg),
        CREATE_BO => {
            let (handle, id) = state.create(fd, fd, arg.u32(create_bo::SIZE).into(), true)?;
            arg.set_u32(create_bo::HANDLE, handle);
            arg.set_u64(create_bo::ADDRESS, state.buffer(id).address);
            arg.set_u64(create_bo::MAP_OFFSET, map_offset(id));
            Ok(())
        }
        PREP_BO | FINI_BO if arg.u32(prep_bo::RESERVED) == 0 => {
            let id = state.lookup(fd, arg.u32(prep_bo::HANDLE)).ok_or(ENOENT)?;
            if request == PREP_BO {
                wait(state, fd, id, arg.u64(prep_bo::DEADLINE_NS) as i64)?;
            }
            sync(state, id, request);
            Ok(())
        }
        _ => Err(EINVAL),
    }
}

/// Waits for the jobs that write `buffer`, which makes all queued jobs run. `deadline_ns` is an absolute time. Only the
/// jobs that listed the buffer as an output, and those before them on their descriptor, then count as waited for.
fn wait(state: &mut State, fd: i32, buffer: u32, deadline_ns: i64) -> Result<(), Errno> {
    if state.queue.iter().any(|job| job.outputs.contains(&buffer)) {
        // A deadline under a second after boot has passed: its sender took it for a duration.
        if deadline_ns < 1_000_000_000 {
            return Err(EBUSY);
        } else if state.faults.busy.strikes() {
            return Err(ETIMEDOUT);
        }
        drain(state);
    }
    let in_flight = &mut state.files.entry(fd).or_default().in_flight;
    let ended = in_flight.iter().rposition(|outputs| outputs.contains(&buffer)).map_or(0, |last| last + 1);
    in_flight.drain(..ended);
    Ok(())
}

/// Does the cache maintenance of a whole buffer: `PREP_BO` lets the CPU see the NPU's writes, and `FINI_BO` the reverse.
fn sync(state: &mut State, id: u32, request: u8) {
    let buffer = state.buffer(id);
    let len = buffer.len();
    if request == PREP_BO {
        buffer.invalidate(0..len)
    } else {
        buffer.write_back(0..len)
    }
    state.stats.synced_bytes += len as u64;
}

/// Serves `rocket`'s request to submit an array of jobs. They are only queued, each with a reference to its buffers, and
/// run once something waits for them.
fn submit(state: &mut State, fd: i32, arg: &User) -> Result<(), Errno> {
    state.stats.submits += 1;
    let count = arg.u32(submit::JOB_COUNT) as usize;
    let stride = arg.u32(submit::JOB_SIZE) as usize;
    if count == 0 {
        return Ok(());
    }
    if stride < job::BYTES || arg.u64(submit::RESERVED) != 0 {
        return Err(EINVAL);
    }
    let jobs = arg.follow(submit::JOBS, count * stride)?;
    for index in 0..count {
        // The driver frees a job that it rejects before it has given it a domain, and follows the null pointer.
        let read = read_job(state, fd, &jobs, index * stride);
        let job = read.map_err(|why| state.crash(format_args!("rocket rejected job {index}: {why}")))?;
        let mut listed = [&job.inputs[..], &job.outputs].concat();
        listed.sort_unstable();
        if job.tasks.is_empty() {
            state.complain(format!("rocket dropped job {index} and reported success: it has no tasks"));
        } else if listed.windows(2).any(|pair| pair[0] == pair[1]) {
            state.complain(format!("rocket dropped job {index} and reported success: it lists a handle twice"));
        } else {
            listed.iter().for_each(|&id| state.buffer(id).references += 1);
            state.files.entry(fd).or_default().in_flight.push(job.outputs.clone());
            state.queue.push(job);
        }
    }
    Ok(())
}

/// Reads the job that starts `at` an offset of the array, or says why the driver rejects it. A task's amount, which the
/// command fetcher takes for its length, is one less than its pairs of words. The driver starts each task by itself.
fn read_job(state: &State, fd: i32, jobs: &User, at: usize) -> Result<Job, &'static str> {
    let count = jobs.u32(at + job::TASK_COUNT) as usize;
    let stride = jobs.u32(at + job::TASK_SIZE) as usize;
    if count == 0 {
        return Ok(Job { fd, tasks: Vec::new(), inputs: Vec::new(), outputs: Vec::new() });
    } else if stride < task::BYTES {
        return Err("its task size is short");
    }
    let list = jobs.follow(at + job::TASKS, count * stride).map_err(|_| "its task array is null")?;
    let task = |index: usize| {
        let amount = list.u32(index * stride + task::WORDS).div_ceil(2).checked_sub(1).ok_or("a task has no words")?;
        Ok(Start { address: list.u32(index * stride + task::PROGRAM), amount, count: 1, ping_pong: true })
    };
    let buffers = |pointer: usize, count: usize| -> Result<Vec<u32>, &'static str> {
        let count = jobs.u32(at + count) as usize;
        let handle = |index: usize| state.lookup(fd, jobs.follow(at + pointer, 4 * count).ok()?.u32(4 * index));
        (0..count).map(handle).collect::<Option<_>>().ok_or("it lists an unknown handle")
    };
    let inputs = buffers(job::INPUTS, job::INPUT_COUNT)?;
    let outputs = buffers(job::OUTPUTS, job::OUTPUT_COUNT)?;
    Ok(Job { fd, tasks: (0..count).map(task).collect::<Result<_, _>>()?, inputs, outputs })
}

/// Runs the queued jobs. Each descriptor's jobs stay on one core, and descriptors are dealt to the cores in turn.
/// `has_company` says that several descriptors have jobs, which would run at once. The time is that of the slowest core, or
/// the watchdog's if a job hung.
pub fn drain(state: &mut State) {
    if state.queue.is_empty() {
        return;
    }
    let cores = state.config.soc.cores();
    let clock = state.config.clock_hz;
    let mut done = vec![Vec::new(); cores];
    let has_company = state.queue.iter().any(|job| job.fd != state.queue[0].fd);
    let mut descriptors = Vec::new();
    let mut lost = 0.0;
    for job in std::mem::take(&mut state.queue) {
        if !descriptors.contains(&job.fd) {
            descriptors.push(job.fd);
        }
        let core = descriptors.iter().position(|&fd| fd == job.fd).unwrap_or(0) % cores;
        let mut running = fetch::begin_job(state, core, job.fd, job.tasks.len());
        running.has_company = has_company;
        // Tables are reported not to last from one job to the next under this driver.
        state.cores[core].tables = [[0; TABLE_ENTRIES]; 2];

        // The driver starts each task itself. A job that hangs is reset, and then signalled like any other.
        let mut work: [Vec<Work>; 1] = Default::default();
        let outcome = job.tasks.iter().try_for_each(|&start| {
            if cost::together(&work, clock) > WATCHDOG {
                return Err("the job outlasted the 500 ms watchdog".into());
            }
            match fetch::run(state, &running, start, &mut work[0])? {
                LastBlock::Dpu => Ok(()),
                LastBlock::Ppu => {
                    Err("the pooling is done, but rocket waits for the DPU until its watchdog".to_owned())
                }
            }
        });
        if let Err(why) = outcome {
            state.complain(format!("core {core}, task {}: {why}", work[0].len()));
            state.reset(core..core + 1);
            lost = WATCHDOG;
        }
        done[core].append(&mut work[0]);
        job.inputs.iter().chain(&job.outputs).for_each(|&id| state.release(id));
    }
    state.stats.seconds += cost::SUBMIT + cost::together(&done, clock).max(lost);
    state.last_job_end = Some(Instant::now());
}
