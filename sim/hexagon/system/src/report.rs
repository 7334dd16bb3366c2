//! Faults, warnings and the log.

use std::collections::{BTreeMap, VecDeque};

use crate::machine::Machine;
use crate::thread::FRAME_POINTER;
use crate::{Hazard, Warning};

const LOG_LINES: usize = 256;
const BACKTRACE_FRAMES: usize = 6;

/// The thread and packet behind an access.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Who {
    pub thread: usize,
    pub process: usize,
    pub pc: u32,
    pub now: u64,
}

/// What stops a DSP process. Boxed, since every load and store returns a `Result` of it.
#[derive(Debug)]
pub(crate) struct Fault(Box<Details>);

#[derive(Debug)]
struct Details {
    hazard: Hazard,
    text: String,
    /// The packet to blame, if it may not be the one that was running when the fault came to light.
    blamed: Option<Who>,
}

impl Fault {
    pub fn new(hazard: Hazard, text: impl Into<String>) -> Fault {
        Fault(Box::new(Details { hazard, text: text.into(), blamed: None }))
    }

    /// Names the packet to blame, unless one is named.
    pub fn or_by(mut self, who: Who) -> Fault {
        self.0.blamed.get_or_insert(who);
        self
    }

    /// Says which library call it happened in.
    pub fn within(mut self, function: &str) -> Fault {
        self.0.text = format!("{function}: {}", self.0.text);
        self
    }
}

/// What the simulator has to tell.
#[derive(Default)]
pub(crate) struct Journal {
    pub log: VecDeque<String>,
    pub last_fault: Option<String>,
    /// By hazard and function.
    pub warnings: BTreeMap<(Hazard, u32), Warning>,
}

impl Machine {
    /// Adds a line to the simulator's log, which keeps only the latest.
    pub fn log(&mut self, line: String) {
        if self.config.echo_log {
            eprintln!("hexagon-sim: {line}");
        }
        if self.journal.log.len() == LOG_LINES {
            self.journal.log.pop_front();
        }
        self.journal.log.push_back(line);
    }

    /// Records why the host is getting an error code that does not tell the cause.
    pub fn record_fault(&mut self, text: String) {
        if self.config.echo_faults && !self.config.echo_log {
            eprintln!("hexagon-sim: {text}");
        }
        self.log(text.clone());
        self.journal.last_fault = Some(text);
    }

    /// Stops on a hazard, counts it or lets it pass, as the settings say. `text` is called only if a report is needed. A
    /// counted hazard is a warning, of which each function has one for each kind.
    pub fn hazard(&mut self, who: Who, hazard: Hazard, text: impl FnOnce(&Self) -> String) -> Result<(), Fault> {
        if hazard.always_stops() || (self.config.checks && !self.config.warn_only.contains(&hazard)) {
            return Err(Fault::new(hazard, text(self)));
        }
        if self.config.checks {
            let key = (hazard, self.processes[who.process].function_at(who.pc));
            if let Some(warning) = self.journal.warnings.get_mut(&key) {
                warning.count += 1;
            } else {
                let first = self.describe(who, hazard, &text(self));
                self.log(format!("warning: {first}"));
                self.journal.warnings.insert(key, Warning { hazard, count: 1, first });
            }
        }
        Ok(())
    }

    fn describe(&self, who: Who, hazard: Hazard, text: &str) -> String {
        let place = self.processes[who.process].locate(who.pc);
        format!("{hazard}: {text}, in {place} on thread {:?}", self.threads[who.thread].name)
    }

    /// Ends a process for a fault, and records that with a backtrace. It is laid to the packet that the fault names, or
    /// else to `who`. The host gets the codes of a dead DSP from then on.
    pub fn crash(&mut self, who: Who, fault: Fault) {
        let Details { hazard, text, blamed } = *fault.0;
        let who = blamed.unwrap_or(who);
        let mut text = self.describe(who, hazard, &text);
        let process = &self.processes[who.process];

        // A frame holds the caller's frame pointer, and then the return address. The word before that is in the call.
        let mut frame = self.threads[who.thread].cpu.as_ref().map_or(0, |cpu| cpu.reg(FRAME_POINTER));
        for _ in 0..BACKTRACE_FRAMES {
            let caller = process.space.peek_word(frame.wrapping_add(4)).filter(|&pc| process.image_at(pc).is_some());
            let Some(caller) = caller else { break };
            text += &format!("\n  called from {}", process.locate(caller - 4));
            frame = process.space.peek_word(frame).unwrap_or(0);
        }
        self.record_fault(text);
        self.stop_process(who.process);
    }
}
