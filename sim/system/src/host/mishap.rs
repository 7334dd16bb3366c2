//! Fault injection: what goes wrong at a chosen call of the host's.

use std::str::FromStr;

use crate::Error;
use crate::machine::Machine;
use crate::thread::{State, Wait};

/// What can be made to happen at a `libcdsprpc` call. See [`Simulator::inject`](crate::Simulator::inject).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Mishap {
    /// The call fails and does nothing. Those that have no result cannot.
    Refuse,
    /// The DSP processes of that NPU die.
    Crash(u32),
    /// They stop for good, and keep what they hold until they are killed.
    Hang(u32),
}

impl FromStr for Mishap {
    type Err = Error;

    /// `refuse`, `crash` or `hang`. The last two may end in an NPU's number.
    fn from_str(text: &str) -> Result<Self, Error> {
        let name = text.trim_end_matches(|letter: char| letter.is_ascii_digit());
        let npu = if name == text { Some(0) } else { text[name.len()..].parse().ok() };
        match (name, npu) {
            ("refuse", _) if name == text => Ok(Self::Refuse),
            ("crash", Some(npu)) => Ok(Self::Crash(npu)),
            ("hang", Some(npu)) => Ok(Self::Hang(npu)),
            _ => Err(Error::Config(format!("unknown mishap {text:?}; choose refuse, crash or hang"))),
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

impl Machine {
    /// Counts a call, lets its mishap happen, and says whether it is refused.
    pub fn refuses_call(&mut self) -> bool {
        self.host_calls += 1;
        let Some(mishap) = self.mishaps.remove(&(self.host_calls - 1)) else { return false };
        let (Mishap::Crash(npu) | Mishap::Hang(npu)) = mishap else { return true };
        let victims = self.processes.iter().filter(|(_, process)| process.npu == npu as usize && !process.dead);
        for process in victims.map(|(process, _)| process).collect::<Vec<_>>() {
            self.record_fault(format!("{mishap:?} was injected"));
            if mishap == Mishap::Crash(npu) {
                self.stop_process(process);
            } else {
                self.processes[process].hung = true;
                let threads = self.threads.iter().filter(|(_, thread)| thread.process == process);
                threads
                    .map(|(thread, _)| thread)
                    .collect::<Vec<_>>()
                    .into_iter()
                    .for_each(|thread| self.freeze(thread));
            }
        }
        false
    }

    /// Stops a thread of a hung process. Its transfers run to their end.
    pub fn freeze(&mut self, thread: usize) {
        self.threads[thread].deadline = None;
        self.set_state(thread, State::Waiting(Wait::Nothing));
    }

    pub fn holdings(&self) -> Holdings {
        Holdings {
            buffers: self.buffers.len(),
            mappings: self.processes.iter().map(|(_, process)| process.attachments.len()).sum(),
            handles: self.handles.len(),
            queues: self.queues.len(),
            threads: self.threads.iter().filter(|(_, thread)| thread.role == crate::thread::Role::User).count(),
            reservations: self.resources.len(),
        }
    }
}
