//! Fault injection: what goes wrong at a chosen call of the host's.

use std::str::FromStr;

use crate::Error;
use crate::machine::Machine;
use crate::thread::{Role, State, Thread, Wait};

/// What can be made to happen at a `libcdsprpc` call. See [`Simulator::inject`](crate::Simulator::inject).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Mishap {
    /// The call fails and does nothing. Those that have no result cannot.
    Refuse,
    /// The DSP processes of that NPU die.
    Crash(u32),
    /// They stop, and keep what they hold until they are killed. Any call that needs them blocks.
    Hang(u32),
    /// Only the threads that their libraries have started stop. FastRPC's own still serve calls.
    Stall(u32),
    /// What hung or stalled on that NPU goes on.
    Wake(u32),
    /// A signal with a handler comes, unless the thread blocks it. A remote call or a queue's read then fails, while the
    /// DSP works on.
    Signal,
    /// The program is stopped and continued, which no thread can block. See
    /// [`Platform::resends_calls`](crate::Platform::resends_calls).
    Suspend,
}

impl FromStr for Mishap {
    type Err = Error;

    /// Reads the name of a fault to inject, which is a variant's in lower case. Those that strike an NPU may end in its
    /// number, as in `crash1`, and otherwise mean NPU 0.
    fn from_str(text: &str) -> Result<Self, Error> {
        let name = text.trim_end_matches(|letter: char| letter.is_ascii_digit());
        let npu = if name == text { Some(0) } else { text[name.len()..].parse().ok() };
        match (text, name, npu) {
            ("refuse", ..) => Ok(Self::Refuse),
            ("signal", ..) => Ok(Self::Signal),
            ("suspend", ..) => Ok(Self::Suspend),
            (_, "crash", Some(npu)) => Ok(Self::Crash(npu)),
            (_, "hang", Some(npu)) => Ok(Self::Hang(npu)),
            (_, "stall", Some(npu)) => Ok(Self::Stall(npu)),
            (_, "wake", Some(npu)) => Ok(Self::Wake(npu)),
            _ => Err(Error::Config(format!(
                "unknown mishap {text:?}; choose refuse, crash, hang, stall, wake, signal or suspend"
            ))),
        }
    }
}

/// What the host program has not given back.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Holdings {
    /// `rpcmem` allocations.
    pub buffers: usize,
    /// Buffers that are registered with a DSP process.
    pub mappings: usize,
    /// Open libraries.
    pub handles: usize,
    /// Packet queues.
    pub queues: usize,
    /// DSP threads that a library has started.
    pub threads: usize,
    /// Reservations of VTCM or HMX.
    pub reservations: usize,
}

fn is_frozen(thread: &Thread) -> bool {
    thread.waits_for() == Some(Wait::Nothing)
}

impl Machine {
    /// Counts a call, and gives its mishap. One that concerns the DSP has happened by then.
    pub fn count_call(&mut self) -> Option<Mishap> {
        let mishap = self.mishaps.remove(&self.host_calls);
        self.host_calls += 1;
        mishap.inspect(|&mishap| self.strike(mishap))
    }

    /// Applies an injected fault to the live processes of its NPU, now. A hang freezes all their threads, a stall only
    /// those that the program made, and a wake lets them go on. A fault that concerns a call of the host's does nothing
    /// here.
    pub fn strike(&mut self, mishap: Mishap) {
        let (Mishap::Crash(npu) | Mishap::Hang(npu) | Mishap::Stall(npu) | Mishap::Wake(npu)) = mishap else { return };
        let victims = self.processes.iter().filter(|(_, process)| process.npu == npu as usize && !process.dead);
        for process in victims.map(|(process, _)| process).collect::<Vec<_>>() {
            self.record_fault(format!("{mishap:?} was injected"));
            self.processes[process].hung = mishap == Mishap::Hang(npu);
            match mishap {
                Mishap::Crash(_) => self.stop_process(process),
                Mishap::Hang(_) => self.freeze_all(|thread| thread.process == process),
                Mishap::Stall(_) => self.freeze_all(|thread| thread.process == process && thread.role == Role::User),
                _ => self.wake_all(self.now, |thread| thread.process == process && is_frozen(thread)),
            }
        }
    }

    /// Whether a mishap has stopped that process, or some of its threads.
    pub fn is_stopped(&self, process: usize) -> bool {
        self.processes[process].hung
            || self.threads.iter().any(|(_, thread)| thread.process == process && is_frozen(thread))
    }

    fn freeze_all(&mut self, chosen: impl Fn(&Thread) -> bool) {
        let is_busy = |thread: &Thread| matches!(thread.state, State::Ready | State::Waiting(_));
        let threads = self.threads.iter().filter(|(_, thread)| is_busy(thread) && chosen(thread));
        for thread in threads.map(|(thread, _)| thread).collect::<Vec<_>>() {
            self.freeze(thread);
        }
    }

    /// Stops a thread of a hung process. Its transfers run to their end.
    pub fn freeze(&mut self, thread: usize) {
        self.threads[thread].deadline = None;
        self.set_state(thread, State::Waiting(Wait::Nothing));
    }

    /// Counts what the program has taken and not given back, by which tests find leaks.
    pub fn holdings(&self) -> Holdings {
        Holdings {
            buffers: self.buffers.len(),
            mappings: self.processes.iter().map(|(_, process)| process.attachments.len()).sum(),
            handles: self.handles.len(),
            queues: self.queues.len(),
            threads: self.threads.iter().filter(|(_, thread)| thread.role == Role::User).count(),
            reservations: self.resources.len(),
        }
    }
}
