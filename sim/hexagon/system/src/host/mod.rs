//! The host's side: `libcdsprpc`.
//!
//! The DSP has no thread of its own on the host. It runs inside the call of whoever waits for it, so its clock stands
//! still while the host works, and a request costs no hand-over between threads.

mod control;
pub(crate) mod entry;
mod memory;
mod mishap;
mod queue;
mod remote;
mod signal;

pub(crate) use control::Session;
pub use mishap::{Holdings, Mishap};
pub(crate) use remote::Handle;

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, Weak};
use std::time::{Duration, Instant};

use crate::code;
use crate::machine::Machine;

/// Quanta between looks at the wall clock and at other host threads.
const QUANTA_PER_LOOK: u32 = 256;
/// A call that must not block lets the DSP work for so many looks, and sleep for so many simulated microseconds.
const POLL_LOOKS: u32 = 8;
const POLL_SLEEP: u64 = 100;
/// While no call attends to it, the DSP may sleep for so many simulated microseconds at a time.
const UNATTENDED_SLEEP: u64 = 1_000_000;
/// A call without a timeout gives up on a DSP that only sleeps for this many simulated microseconds.
const LONGEST_SLEEP: u64 = 30_000_000;
/// Where another host thread may yet end the DSP's sleep, it gets this much simulated sleep for as much wall time.
const PACE: Duration = Duration::from_millis(200);
/// How long a host thread rests before it looks again at a DSP that has nothing to do.
const REST: Duration = Duration::from_millis(20);
/// How long it steps aside for another that wants the lock.
const YIELD: Duration = Duration::from_micros(100);

/// How long a host call may wait.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Timeout {
    /// It does not block, but the DSP gets a fixed amount of work done.
    Poll,
    /// Wall time.
    Microseconds(u32),
    Forever,
}

type Guard<'a> = MutexGuard<'a, Machine>;

/// A machine, shared by the host's threads.
pub(crate) struct Device {
    machine: Mutex<Machine>,
    /// Signalled when a host call may have given the DSP work, or taken an answer.
    changed: Condvar,
    /// Threads that want the lock, which its holder makes way for.
    lock_waiters: AtomicUsize,
    /// Whether the DSP has run inside a call since the unattended runner last looked.
    attended: AtomicBool,
    myself: Weak<Device>,
}

impl Device {
    /// Wraps a machine so that the host's threads can share it. The DSP runs only inside their calls, unless the settings
    /// ask for a thread that runs it while they stay away. That thread ends when the device is dropped.
    pub fn new(machine: Machine) -> Arc<Device> {
        let unattended = machine.config.run_unattended_after;
        let device = Arc::new_cyclic(|myself| Device {
            machine: Mutex::new(machine),
            changed: Condvar::new(),
            lock_waiters: AtomicUsize::new(0),
            attended: AtomicBool::new(false),
            myself: myself.clone(),
        });
        if let Some(delay) = unattended {
            let device = device.myself.clone();
            std::thread::spawn(move || {
                while device.upgrade().map(|device| device.run_unattended()).is_some() {
                    std::thread::sleep(delay);
                }
            });
        }
        device
    }

    pub fn lock(&self) -> Guard<'_> {
        self.lock_waiters.fetch_add(1, Relaxed);
        let machine = self.machine.lock().unwrap_or_else(PoisonError::into_inner);
        self.lock_waiters.fetch_sub(1, Relaxed);
        machine
    }

    /// Locks once the session's process is not hung. Mapping, closing and queue management are remote calls underneath.
    fn lock_when_awake(&self, domain: i32) -> Guard<'_> {
        let mut machine = self.lock();
        while machine.process_of(domain).is_some_and(|id| machine.processes[id].hung && !machine.processes[id].dead) {
            machine = self.changed.wait_timeout(machine, REST).unwrap_or_else(PoisonError::into_inner).0;
        }
        machine
    }

    /// Runs the DSP on unanswered queue requests, unless a call of the host's has attended to it since the last time. It
    /// stops as soon as another thread wants the lock. Shared memory is compared before, and copied after, to find the
    /// host's writes.
    fn run_unattended(&self) {
        if self.attended.swap(false, Relaxed) {
            return;
        }
        let mut machine = self.lock();
        let owing = |machine: &Machine| machine.processes.iter().any(|(process, _)| machine.owes_answer(process));
        if owing(&machine) {
            machine.find_host_writes();
            let mut sleep_left = machine.timing.cycles(UNATTENDED_SLEEP);
            while self.lock_waiters.load(Relaxed) == 0 && owing(&machine) && machine.step(&mut sleep_left) {}
            machine.snapshot_for_host();
        }
    }

    /// Runs the DSP until `ready` has a result, which may be an error, or time is up. `process` is the one awaited.
    ///
    /// `ready` gives `None` to go on waiting. A look is a check of the wall clock and of other host threads, after a batch
    /// of quanta. Whenever the host may run, shared memory is copied first and compared afterwards, to find what it wrote.
    fn wait<T>(
        &self,
        mut machine: Guard<'_>,
        process: Option<usize>,
        timeout: Timeout,
        mut ready: impl FnMut(&mut Machine) -> Result<Option<T>, i32>,
    ) -> Result<T, i32> {
        self.changed.notify_all();
        if let Some(result) = ready(&mut machine)? {
            return Ok(result);
        }

        // There are two limits: the wall time of the call, and the simulated time for which the DSP may sleep.
        let deadline = match timeout {
            Timeout::Microseconds(us @ 1..) => Some(Instant::now() + Duration::from_micros(us.into())),
            _ => None,
        };
        let is_poll = deadline.is_none() && timeout != Timeout::Forever;
        // A process may be waiting for a peer, whose call a slower host thread has yet to make. Its own timeout would pass
        // in no time if it slept at the simulator's speed. So its sleep is granted bit by bit, as wall time passes.
        let is_paced = timeout == Timeout::Forever && machine.processes.len() > 1;
        let began = Instant::now();
        let mut granted_us = match timeout {
            Timeout::Poll | Timeout::Microseconds(0) => POLL_SLEEP,
            Timeout::Microseconds(us) => us.into(),
            Timeout::Forever if is_paced => PACE.as_micros() as u64,
            Timeout::Forever => LONGEST_SLEEP,
        };
        let mut sleep_left = machine.timing.cycles(granted_us.min(LONGEST_SLEEP));

        machine.find_host_writes();
        let mut looks = 0;
        let outcome = loop {
            // Run the DSP for a while, unless it answers or has nothing to do.
            self.attended.store(true, Relaxed);
            let mut is_idle = false;
            let mut outcome = None;
            for _ in 0..QUANTA_PER_LOOK {
                is_idle = !machine.step(&mut sleep_left);
                let running = |&process: &usize| machine.processes.contains(process) && !machine.is_stopped(process);
                if is_idle && let Some(process) = process.filter(running) {
                    let timers_may_wake = timeout != Timeout::Forever || granted_us < LONGEST_SLEEP;
                    machine.check_deadlock(process, timers_may_wake);
                }
                outcome = ready(&mut machine).transpose();
                if is_idle || outcome.is_some() {
                    break;
                }
            }
            if let Some(outcome) = outcome {
                break outcome;
            }

            looks += 1;
            let time_left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
            if time_left == Some(Duration::ZERO) || (is_poll && (is_idle || looks == POLL_LOOKS)) {
                break Err(if timeout == Timeout::Poll { code::WOULD_BLOCK } else { code::EXPIRED });
            }

            // Let other host threads in, if they are waiting or only they can give the DSP work.
            if is_idle || self.lock_waiters.load(Relaxed) > 0 {
                let rest = if is_idle { time_left.unwrap_or(REST).min(REST) } else { YIELD };
                machine.snapshot_for_host();
                machine = self.changed.wait_timeout(machine, rest).unwrap_or_else(PoisonError::into_inner).0;
                machine.find_host_writes();
                if is_paced {
                    let due_us = ((began.elapsed() + PACE).as_micros() as u64).min(LONGEST_SLEEP);
                    sleep_left += machine.timing.cycles(due_us - granted_us);
                    granted_us = due_us;
                }
                if let Some(outcome) = ready(&mut machine).transpose() {
                    break outcome;
                }
            }
        };
        machine.snapshot_for_host();
        self.changed.notify_all();
        outcome
    }
}

/// Stores a result through a pointer from the host program, unless it is null.
///
/// # Safety
///
/// 1. `out` is null, or valid for a write. It need not be aligned.
unsafe fn put<T>(out: *mut T, value: T) {
    if !out.is_null() {
        // SAFETY: obligation 1.
        unsafe { out.write_unaligned(value) }
    }
}
