//! One seeded scheduler for all sessions: the thread with the earliest clock runs for a short quantum.

use std::cmp::Reverse;

use hexagon_core::{CodeError, Stop};

use crate::Hazard;
use crate::bus::{Quantum, ThreadBus};
use crate::machine::Machine;
use crate::profile::Spent;
use crate::report::{Fault, Who};
use crate::thread::{Hvx, LINK_REGISTER, STACK_POINTER, State, Wait};

/// A quantum lasts between this many cycles and twice as many, so threads' clocks differ by no more.
const MIN_QUANTUM: u64 = 160;
/// A call returns to the packet after its own, so the word before that is within the call's.
const WORD_BYTES: u32 = 4;

/// A loop is known to be endless if its registers repeat within this many quanta.
const SPIN_STATES: usize = 16;

/// Something that happens at a set time, other than a thread's quantum.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Event {
    /// A transfer of that NPU starts or ends.
    Dma(usize),
    /// Something passes between the host and the DSP.
    Alarm,
    /// That thread's wait gives up.
    Timeout(usize),
}

fn from_core(fault: hexagon_core::Fault<Fault>) -> Fault {
    match fault {
        hexagon_core::Fault::Bus(fault) => fault,
        hexagon_core::Fault::Code(error @ CodeError::IeeeHvx { .. }) => Fault::new(Hazard::IeeeHvx, error.to_string()),
        hexagon_core::Fault::Code(error) => Fault::new(Hazard::Instruction, error.to_string()),
    }
}

impl Machine {
    /// Runs one thread's quantum, or one event (of DMA, a message's arrival or a timeout), and says whether there was one.
    /// Cycles in which the whole DSP sleeps are taken from `sleep_left`, and there is nothing more to run once that is used
    /// up. `advance` moves the clock on, and is told whether those cycles count as work.
    pub fn step(&mut self, sleep_left: &mut u64) -> bool {
        if std::mem::take(&mut self.reschedule) {
            (0..self.npus.len()).for_each(|npu| self.assign_hardware_threads(npu));
        }

        // Find the earliest event, and the running thread with the earliest clock. The chip is `working` unless every
        // running thread is in a loop that only something else can end.
        let dma = self.npus.iter().enumerate().filter_map(|(n, npu)| Some((npu.dma.next_event?, Event::Dma(n))));
        let mut event = dma.chain(self.alarms.peek().map(|alarm| (alarm.0, Event::Alarm))).min();
        let transferring = self.npus.iter().any(|npu| npu.dma.next_event.is_some());
        let mut first = None::<(u64, usize)>;
        let mut working = false;
        for (id, thread) in &self.threads {
            if thread.state == State::Ready && thread.on_hardware_thread {
                working |= !(thread.spin.endless && thread.spin.activity == self.activity);
                first = Some(first.map_or((thread.clock, id), |first| first.min((thread.clock, id))));
            } else if let Some(time) = thread.timer().filter(|&time| event.is_none_or(|event| time < event.0)) {
                event = Some((time, Event::Timeout(id)));
            }
        }

        // Whichever is earlier goes first. If no thread is working, time jumps to the event.
        if let Some((clock, thread)) = first.filter(|first| working && event.is_none_or(|event| first.0 < event.0)) {
            self.advance(clock, true);
            self.run_quantum(thread);
            return true;
        }
        let Some((time, event)) = event else {
            self.starved = true;
            return false;
        };

        // With only a timer to wait for, the DSP sleeps, and the host may give up first.
        let busy = transferring || first.is_some();
        if !working && !transferring && event != Event::Alarm {
            let sleep = time.saturating_sub(self.now);
            if sleep > *sleep_left {
                self.advance(self.now + std::mem::take(sleep_left), busy);
                self.starved = true;
                return false;
            }
            *sleep_left -= sleep;
        }
        self.advance(time, busy);
        match event {
            Event::Dma(npu) => self.dma_event(npu, time),
            Event::Timeout(thread) => {
                if self.threads[thread].waits_for() == Some(Wait::Arrival) {
                    self.threads[thread].deadline = None;
                }
                self.resume(thread, time);
            }
            Event::Alarm => {
                self.alarms.pop();
                self.notify_readers(time);
            }
        }
        true
    }

    /// Moves the machine's clock on. The cycles count as work if it was `busy`, and otherwise only as far as some
    /// thread has run.
    fn advance(&mut self, time: u64, busy: bool) {
        let worked_until = if busy { time } else { time.min(self.busy_until) };
        self.stats.cycles += worked_until.saturating_sub(self.now.max(self.quiet_until));
        self.now = self.now.max(time);
    }

    /// Gives an NPU's hardware threads to the most urgent threads that want one, which have the lowest priority numbers.
    /// Among equals, whoever has one keeps it.
    fn assign_hardware_threads(&mut self, npu: usize) {
        let wanting = self.threads.iter().filter(|(_, thread)| thread.npu == npu && thread.wants_hardware_thread());
        let mut order: Vec<_> =
            wanting.map(|(id, t)| (t.priority, Reverse(t.on_hardware_thread), t.clock, id)).collect();
        order.sort_unstable();
        for (place, &(.., id)) in order.iter().enumerate() {
            if place < self.config.hardware_threads as usize {
                self.threads[id].on_hardware_thread = true;
            } else if self.threads[id].on_hardware_thread {
                self.leave_hardware_thread(id);
            }
        }
    }

    /// Runs a thread for one quantum, and deals with whatever stopped it. A quantum's length is random, so that the seed varies
    /// how threads interleave.
    fn run_quantum(&mut self, id: usize) {
        let budget = MIN_QUANTUM + self.random(MIN_QUANTUM);

        // The core needs the registers and the code while its bus borrows the machine, so both are taken out.
        let thread = &mut self.threads[id];
        let process = thread.process;
        let npu = thread.npu;
        let (Some(mut cpu), Some(mut code)) = (thread.cpu.take(), self.processes[process].code.take()) else {
            unreachable!("a thread that is ready has registers, and its process has code");
        };
        let start = thread.clock.max(self.now);
        cpu.set_now(start);
        let before = cpu.counters();
        let mut bus = ThreadBus::new(self, id);
        let stop = cpu.run(&mut code, &mut bus, budget);
        let quantum = bus.quantum;
        let after = cpu.counters();
        let pc = cpu.pc();
        let clock = cpu.now();
        let sp = cpu.reg(STACK_POINTER);
        let vector_packets = after.hvx_packets - before.hvx_packets;
        let quiet = !quantum.changed && vector_packets == 0 && matches!(stop, Stop::Budget | Stop::Yield);
        let fingerprint = quiet.then(|| cpu.fingerprint());
        self.processes[process].code = Some(code);

        // Count the quantum, and add the delays that the core cannot know of.
        let packets = after.packets - before.packets;
        let waited = after.wait_packets - before.wait_packets;
        // A wait loop's packets are known as such only once it comes round, which may be a quantum later.
        self.stats.packets = (self.stats.packets + packets).saturating_sub(waited);
        self.stats.wait_packets += waited;
        self.stats.hvx_macs += after.hvx_macs - before.hvx_macs;
        let mut contention = 0;
        if vector_packets > 0 {
            contention = self.contention(id, vector_packets) + self.in_place_delay(&quantum, clock - start);
            self.slow_hmx(id, start..clock + contention);
        }
        if self.config.profile {
            let memory = if waited == 0 { after.bus_cycles - before.bus_cycles } else { 0 };
            let stalls = after.interlock_cycles - before.interlock_cycles + memory + contention;
            let spent = Spent { cycles: clock + contention - start, packets: packets.saturating_sub(waited), stalls };
            self.profile.add(&self.processes[process], pc, spent);
        }
        let thread = &mut self.threads[id];
        thread.cpu = Some(cpu);
        thread.clock = (clock + contention).max(thread.held_until);
        thread.vector_busy = vector_packets > 0;
        let who = Who { thread: id, process, pc, now: thread.clock };
        self.note_spin(id, fingerprint, &quantum);

        // The core checks only `allocframe`, and a constant that is taken off SP. This finds a frame made in any other way.
        let limit = self.threads[id].stack.start;
        if sp < limit && !matches!(stop, Stop::Fault { .. }) {
            let text = format!("SP is {sp:#010x}, below the stack at {limit:#010x}");
            return self.crash(self.blame(who), Fault::new(Hazard::StackOverflow, text));
        }

        // A thread claims an HVX unit by using one. If none is free, it waits before it goes any further.
        if vector_packets > 0 && self.threads[id].hvx == Hvx::None && !self.take_hvx(id, Hvx::Claimed) {
            // A library call that it has reached is made once it has a unit.
            if !matches!(stop, Stop::Fault { .. }) && quantum.wait.is_none() {
                return self.set_state(id, State::Waiting(Wait::HvxUnit));
            }
        }

        // Let HMX catch up with the thread, and then act on why it stopped.
        let outcome = self.run_hmx(npu, who.now).and_then(|()| match stop {
            Stop::Budget | Stop::Yield => {
                quantum.wait.into_iter().for_each(|wait| self.set_state(id, State::Waiting(wait)));
                Ok(())
            }
            Stop::HostCall(address) => self.library_call(who, address),
            Stop::Fault { pc, fault } => Err(from_core(fault).or_by(self.blame(Who { pc, ..who }))),
        });
        self.busy_until = self.busy_until.max(self.threads[id].clock);
        if let Err(fault) = outcome {
            self.crash(who, fault);
        }
    }

    /// Chooses the place to name in a report. Outside the code, as in a library call or after a wild jump, that is the
    /// caller.
    pub fn blame(&self, who: Who) -> Who {
        let process = &self.processes[who.process];
        let caller = self.threads[who.thread].cpu.as_ref().map(|cpu| cpu.reg(LINK_REGISTER).wrapping_sub(WORD_BYTES));
        let caller = caller.filter(|&caller| process.image_at(who.pc).is_none() && process.image_at(caller).is_some());
        Who { pc: caller.unwrap_or(who.pc), ..who }
    }

    /// The cycles that a quantum's vector packets lose to the NPU's other busy HVX threads. Each of those adds
    /// `hvx_contention` thousandths to their time.
    fn contention(&self, id: usize, vector_packets: u64) -> u64 {
        if self.timing.hvx_contention == 0 {
            return 0;
        }
        let npu = self.threads[id].npu;
        let others = self.threads.iter().filter(|&(other, thread)| {
            other != id && thread.npu == npu && thread.vector_busy && thread.state == State::Ready
        });
        let issue_cycles = vector_packets * u64::from(self.timing.issue.hvx_packet);
        let thousandths = others.count() as u64 * self.timing.hvx_contention;
        issue_cycles * thousandths / 1000
    }

    /// The cycles that a quantum of that length loses by writing what it has just read from VTCM. The measured loop did so
    /// with every vector, so the delay is in proportion.
    fn in_place_delay(&self, quantum: &Quantum, cycles: u64) -> u64 {
        let share = f64::from(quantum.overwritten) / f64::from(quantum.vtcm_loads.max(1));
        (cycles as f64 * share * self.timing.hvx_in_place) as u64
    }

    /// Finds out whether a thread is in a loop that only something else can end: its registers repeat, while the machine's
    /// count of `activity` stands still. `fingerprint` is their hash after this quantum, or `None` if the quantum changed
    /// anything else. A loop that invalidates cache lines may be watching for a write by the host or another session.
    fn note_spin(&mut self, id: usize, fingerprint: Option<u64>, quantum: &Quantum) {
        self.activity += u64::from(fingerprint.is_none());
        let spin = &mut self.threads[id].spin;
        // Anything that has happened since may have changed what the loop sees.
        if spin.activity != self.activity {
            spin.states.clear();
            spin.activity = self.activity;
            spin.endless = false;
            spin.watches_memory = false;
        }
        spin.watches_memory |= quantum.invalidated;
        if let Some(fingerprint) = fingerprint.filter(|_| !spin.endless) {
            spin.endless = spin.states.contains(&fingerprint);
            if spin.states.len() == SPIN_STATES {
                spin.states.remove(0);
            }
            spin.states.push(fingerprint);
        }
    }

    /// Crashes a process that the host waits for, with a report of a deadlock, unless something may yet wake it. The DSP
    /// has nothing to run when this is called. `timers` says whether a thread's timeout may still come.
    pub fn check_deadlock(&mut self, process: usize, timers: bool) {
        if self.processes[process].hung {
            return;
        }

        // It is a deadlock only if an answer is owed, and neither a thread nor a queue's callback can still be woken.
        let own = || self.threads.iter().filter(|(_, thread)| thread.process == process);
        let in_call = own().any(|(_, thread)| thread.call.is_some());
        let may_wake = own().any(|(_, thread)| match thread.state {
            // A request in a queue cannot help a remote call that waits for something else.
            State::Waiting(Wait::Queue(_)) if !in_call || thread.call.is_some() => true,
            State::Ready => thread.spin.watches_memory,
            _ => timers && thread.timer().is_some(),
        });
        let idle_reader = self.queues.values().any(|queue| queue.process == Some(process) && queue.has_callback());
        let stuck: Vec<_> = own().filter(|(_, t)| matches!(t.state, State::Ready | State::Waiting(_))).collect();
        let serving = stuck.iter().any(|(_, thread)| thread.role != crate::thread::Role::User);
        if may_wake || (idle_reader && !serving) || !(in_call || self.owes_answer(process)) {
            return;
        }

        // Say what each thread waits for, and where.
        let place = |id: usize| {
            let pc = self.threads[id].cpu.as_ref().map_or(0, |cpu| cpu.pc());
            self.blame(Who { thread: id, process, pc, now: self.now })
        };
        let lines = stuck.iter().map(|&(id, thread)| {
            let what = match thread.waits_for() {
                _ if thread.engine.is_stalled() => "does not poll its DMA engine, which a TLB miss has stalled,".into(),
                None if thread.on_hardware_thread => "spins".into(),
                None => "waits for a hardware thread".into(),
                Some(Wait::Futex(address)) => format!("waits on the futex at {address:#010x}"),
                Some(Wait::Join(_)) => "waits for a thread to end".into(),
                Some(Wait::HvxUnit) => "waits for an HVX unit".into(),
                Some(Wait::Resource) => "waits for VTCM or HMX".into(),
                Some(Wait::Queue(_)) => "waits for a queue".into(),
                Some(_) => "sleeps".into(),
            };
            format!("{:?} {what} in {}", thread.name, self.processes[process].locate(place(id).pc))
        });
        let text = format!("no thread can go on: {}", lines.collect::<Vec<_>>().join("; "));
        if let Some(who) = stuck.first().map(|&(id, _)| place(id)) {
            self.crash(who, Fault::new(Hazard::Deadlock, text));
        }
    }
}
