//! QuRT: threads, futexes, semaphores, HVX units and the cache.

use super::{Call, Import, Outcome, Reply, bad_call, returns};
use crate::memory::Maintenance;
use crate::thread::{Hvx, Role, State, Wait};

/// `QURT_ENOTHREAD`.
const NO_THREAD: u32 = 30;
/// `QURT_EVAL`.
const BAD_VALUE: u32 = 4;
/// The -1 of calls that have no finer code.
const FAILED: u32 = u32::MAX;
const MOST_THREADS: usize = 256;

/// The argument of `qurt_hvx_lock` for vectors of 128 bytes.
const HVX_128_BYTES: u32 = 1;
/// `qurt_hvx_get_units` counts the units of 128 bytes from this bit on, above those of 64.
const HVX_128_BYTES_SHIFT: u32 = 8;

/// Offsets in `qurt_thread_attr_t`, which starts with the name.
mod attribute {
    pub const NAME_BYTES: usize = 16;
    /// The word whose high half is the priority.
    pub const PRIORITY: u32 = 16;
    pub const STACK_BYTES: u32 = 24;
    pub const STACK: u32 = 28;
}

// The caches and the operations of `qurt_mem_cache_clean`.
const INSTRUCTION_CACHE: u32 = 0;
const DATA_CACHE: u32 = 1;
const FLUSH: u32 = 0;
const INVALIDATE: u32 = 1;
const FLUSH_AND_INVALIDATE: u32 = 2;
const FLUSH_ALL: u32 = 3;
const FLUSH_AND_INVALIDATE_ALL: u32 = 4;

pub(super) const IMPORTS: &[Import] = &[
    ("qurt_thread_create", create),
    ("qurt_thread_join", join),
    ("qurt_thread_exit", |c| Ok(Outcome::Exit(c.r[0]))),
    ("qurt_thread_get_id", |c| returns(c.thread().id)),
    ("qurt_thread_get_priority", |c| returns(find(c, c.r[0]).map_or(FAILED, |id| c.machine.threads[id].priority))),
    ("qurt_futex_wait", |c| {
        if c.resumed {
            return returns(0);
        }
        if c.word(c.r[0])? == c.r[1] { Ok(Outcome::Block(Wait::Futex(c.r[0]))) } else { returns(FAILED) }
    }),
    ("qurt_futex_wake", |c| returns(wake(c, c.r[1]))),
    ("qurt_sleep", |c| if c.timed_out(c.wide(0)) { returns(0) } else { Ok(Outcome::Block(Wait::Sleep)) }),
    // A semaphore is its count, in its first word, with a futex on that.
    ("qurt_sem_init_val", |c| c.set_word(c.r[0], c.r[1] & 0xFFFF).and_then(|()| returns(0))),
    ("qurt_sem_destroy", |_| returns(0)),
    ("qurt_sem_add", |c| {
        let count = c.word(c.r[0])?;
        c.set_word(c.r[0], count.wrapping_add(c.r[1]))?;
        wake(c, c.r[1]);
        returns(0)
    }),
    ("qurt_sem_down", |c| match c.word(c.r[0])? {
        0 => Ok(Outcome::Block(Wait::Futex(c.r[0]))),
        count => c.set_word(c.r[0], count - 1).and_then(|()| returns(0)),
    }),
    ("qurt_hvx_lock", |c| match c.r[0] {
        HVX_128_BYTES if c.machine.take_hvx(c.who.thread, Hvx::Locked) => returns(0),
        HVX_128_BYTES => Ok(Outcome::Block(Wait::HvxUnit)),
        _ => returns(BAD_VALUE),
    }),
    ("qurt_hvx_unlock", |c| {
        c.machine.release_hvx(c.who.thread);
        returns(0)
    }),
    ("qurt_hvx_get_units", |c| returns(c.machine.config.hvx_units << HVX_128_BYTES_SHIFT)),
    ("qurt_sysenv_get_max_hw_threads", |c| {
        c.set_word(c.r[0], c.machine.config.hardware_threads).and_then(|()| returns(0))
    }),
    ("qurt_mem_cache_clean", clean_cache),
    // The performance monitor is not modelled: its counters stay at zero.
    ("qurt_pmu_set", |_| returns(0)),
    ("qurt_pmu_get", |_| returns(0)),
    ("qurt_pmu_enable", |_| returns(0)),
];

fn find(call: &Call, id: u32) -> Option<usize> {
    let found = call.machine.threads.iter().find(|(_, thread)| thread.process == call.who.process && thread.id == id);
    found.map(|(thread, _)| thread)
}

/// `qurt_thread_create`. It starts a thread at `entry`, with the name, priority and stack that its attributes give, and
/// stores its id. The priority is the high half of its word.
fn create(call: &mut Call) -> Reply {
    let [id_out, attributes, entry, argument, ..] = call.r;
    let name = String::from_utf8_lossy(&call.string(attributes, attribute::NAME_BYTES)?).into_owned();
    let priority = call.word(attributes.wrapping_add(attribute::PRIORITY))? >> 16;
    let size = call.word(attributes.wrapping_add(attribute::STACK_BYTES))?;
    let stack = call.word(attributes.wrapping_add(attribute::STACK))?;
    if !(1..=254).contains(&priority) {
        return bad_call(format!("priority {priority} is not from 1 to 254"));
    }
    if size == 0 || !call.process().space.region(stack, size.into()).is_some_and(|region| region.writable) {
        return bad_call(format!("a stack of {size} bytes at {stack:#010x} is not writable memory"));
    }
    if call.machine.threads.len() >= MOST_THREADS {
        return returns(FAILED);
    }
    let thread = call.machine.new_thread(call.who.process, name, Role::User, priority, stack..stack + size);
    call.machine.threads[thread].enter(entry, &[argument]);
    call.machine.resume(thread, call.who.now + call.machine.timing.wake);
    call.set_word(id_out, call.machine.threads[thread].id)?;
    returns(0)
}

/// `qurt_thread_join`. It waits for the thread whose id is in `r0` to end, removes it, and stores its status through `r1`.
/// The call is made again after each wait, with `resumed` set.
fn join(call: &mut Call) -> Reply {
    let Some(thread) = find(call, call.r[0]) else { return returns(NO_THREAD) };
    let State::Ended(status) = call.machine.threads[thread].state else {
        return Ok(Outcome::Block(Wait::Join(call.r[0])));
    };
    call.who.now = call.who.now.max(call.machine.threads.remove(thread).clock);
    // A thread that had ended before the call is reported as no thread, and its status is lost.
    if !call.resumed {
        return returns(NO_THREAD);
    }
    call.set_optional(call.r[1], status)?;
    returns(0)
}

/// Wakes up to `most` of the process's threads that wait on the futex whose address is in `r0`, and gives their number.
fn wake(call: &mut Call, most: u32) -> u32 {
    let process = call.who.process;
    let wait = Some(Wait::Futex(call.r[0]));
    let mut woken = 0;
    call.machine.wake_all(call.who.now, |thread| {
        let chosen = woken < most && thread.process == process && thread.waits_for() == wait;
        woken += u32::from(chosen);
        chosen
    });
    woken
}

/// `qurt_mem_cache_clean`, which flushes or invalidates a range or a whole cache. The instruction cache is not simulated.
fn clean_cache(call: &mut Call) -> Reply {
    let [address, len, operation, cache, ..] = call.r;
    let cycles = match (cache, operation) {
        (INSTRUCTION_CACHE, FLUSH..=FLUSH_AND_INVALIDATE_ALL) => 0,
        (DATA_CACHE, FLUSH | INVALIDATE | FLUSH_AND_INVALIDATE) => {
            let what = Maintenance { clean: operation != INVALIDATE, invalidate: operation != FLUSH };
            call.machine.maintain_range(call.who.process, address, len, what)?
        }
        (DATA_CACHE, FLUSH_ALL) => call.machine.clean_all(call.who.process, false),
        (DATA_CACHE, FLUSH_AND_INVALIDATE_ALL) => call.machine.clean_all(call.who.process, true),
        _ => return returns(BAD_VALUE),
    };
    call.charge(cycles);
    returns(0)
}
