//! The functions that a DSP library can import from the shell. They run on the host, and charge modelled cycles.

mod compute;
mod hap;
mod libc;
mod libm;
mod printf;
mod queue;
mod qurt;

pub(crate) use compute::Resource;

use std::sync::LazyLock;

use hexagon_socs::Soc;

use crate::machine::Machine;
use crate::memory::Access;
use crate::report::{Fault, Who};
use crate::thread::{STACK_POINTER, State, Wait};
use crate::{Hazard, code};

/// Where a thread's outermost function returns to. The imports follow it, a word apart.
pub(crate) const RETURN_ADDRESS: u32 = 0x0010_0000;
const WORD_BYTES: u32 = 4;
/// Strings are read no further.
const LONGEST_STRING: usize = 1 << 20;
/// An estimate: a packet for each.
const CYCLES_PER_CHARACTER: u64 = 2;

/// How a call ends.
enum Outcome {
    /// With this in `r1:0`.
    Return(u64),
    /// The thread waits, then makes the same call again with [`Call::resumed`] set.
    Block(Wait),
    /// The thread's work is over.
    Exit(u32),
}

type Reply = Result<Outcome, Fault>;
type Import = (&'static str, fn(&mut Call) -> Reply);

/// Each import with whether it enters the kernel.
static IMPORTS: LazyLock<Vec<(Import, bool)>> = LazyLock::new(|| {
    let library = [libc::IMPORTS, libm::IMPORTS, printf::IMPORTS].concat().into_iter().map(|import| (import, false));
    let system = [qurt::IMPORTS, hap::IMPORTS, compute::IMPORTS, queue::IMPORTS].concat();
    library.chain(system.into_iter().map(|import| (import, true))).collect()
});

/// Where an import is, if that SoC's firmware has it. No code is there: a thread that comes there stops.
pub(crate) fn address_of(name: &str, soc: &Soc) -> Option<u32> {
    if soc.missing_imports.contains(&name) {
        return None;
    }
    let index = IMPORTS.iter().position(|&((known, _), _)| known == name)?;
    Some(RETURN_ADDRESS + WORD_BYTES * (1 + index as u32))
}

/// Whether it is the address of an import, or [`RETURN_ADDRESS`].
pub(crate) fn is_entry(address: u32) -> bool {
    address.wrapping_sub(RETURN_ADDRESS) / WORD_BYTES <= IMPORTS.len() as u32
}

fn returns(value: u32) -> Reply {
    Ok(Outcome::Return(value.into()))
}

/// Returns one of FastRPC's codes, in the DSP's form.
fn returns_code(host_code: i32) -> Reply {
    returns(code::on_dsp(host_code) as u32)
}

fn bad_call<T>(text: String) -> Result<T, Fault> {
    Err(Fault::new(Hazard::BadCall, text))
}

/// One call of an import.
struct Call<'a> {
    machine: &'a mut Machine,
    /// The call site. Its clock moves as cycles are charged.
    who: Who,
    /// `r0` to `r5`, which hold the first six words of the arguments.
    r: [u32; 6],
    sp: u32,
    /// Whether the thread has already blocked in this call.
    resumed: bool,
}

impl Call<'_> {
    /// The argument in the register pair that starts at `n`.
    fn wide(&self, n: usize) -> u64 {
        u64::from(self.r[n + 1]) << 32 | u64::from(self.r[n])
    }

    /// The `n`th word of the arguments on the stack.
    fn stacked(&mut self, n: u32) -> Result<u32, Fault> {
        self.word(self.sp.wrapping_add(4 * n))
    }

    fn charge(&mut self, cycles: u64) {
        self.who.now += cycles;
    }

    fn process(&mut self) -> &mut crate::process::Process {
        &mut self.machine.processes[self.who.process]
    }

    fn thread(&mut self) -> &mut crate::thread::Thread {
        &mut self.machine.threads[self.who.thread]
    }

    /// The bytes of the DSP program's memory that an imported function touches. The access goes through its cache, with all
    /// checks, and any stall is charged to the call.
    fn memory(&mut self, address: u32, len: u32, access: Access) -> Result<&mut [u8], Fault> {
        if len == 0 {
            return Ok(&mut []);
        }
        let (pointer, stall) = self.machine.touch_scalar(self.who, address, len, access)?;
        self.charge(stall);
        // SAFETY: the pointer is valid for `len` bytes, and nothing is unmapped while `self` is borrowed.
        Ok(unsafe { std::slice::from_raw_parts_mut(pointer, len as usize) })
    }

    fn read(&mut self, address: u32, len: u32) -> Result<Vec<u8>, Fault> {
        Ok(self.memory(address, len, Access::WIDE_LOAD)?.to_vec())
    }

    fn write(&mut self, address: u32, bytes: &[u8]) -> Result<(), Fault> {
        self.memory(address, bytes.len() as u32, Access::WIDE_STORE)?.copy_from_slice(bytes);
        Ok(())
    }

    fn word(&mut self, address: u32) -> Result<u32, Fault> {
        Ok(u32::from_le(bytemuck::pod_read_unaligned(self.memory(address, 4, Access::SCALAR_LOAD)?)))
    }

    fn set_word(&mut self, address: u32, value: u32) -> Result<(), Fault> {
        self.memory(address, 4, Access::SCALAR_STORE)?.copy_from_slice(&value.to_le_bytes());
        Ok(())
    }

    /// Stores a result unless its pointer is null.
    fn set_optional(&mut self, address: u32, value: u32) -> Result<(), Fault> {
        if address == 0 { Ok(()) } else { self.set_word(address, value) }
    }

    /// Reads the C string at `address` of the DSP program, without its NUL and up to `most` bytes, and charges the call for
    /// it.
    fn string(&mut self, address: u32, most: usize) -> Result<Vec<u8>, Fault> {
        let mut bytes = Vec::new();
        while bytes.len() < most.min(LONGEST_STRING) {
            match self.memory(address.wrapping_add(bytes.len() as u32), 1, Access::SCALAR_LOAD)?[0] {
                0 => break,
                byte => bytes.push(byte),
            }
        }
        self.charge(CYCLES_PER_CHARACTER * bytes.len() as u64);
        Ok(bytes)
    }

    fn text(&mut self, address: u32) -> Result<String, Fault> {
        Ok(String::from_utf8_lossy(&self.string(address, usize::MAX)?).into_owned())
    }

    /// Whether that many microseconds have passed since the call was first made. If not, a wait ends when they have.
    fn timed_out(&mut self, microseconds: u64) -> bool {
        let now = self.who.now;
        let span = self.machine.timing.cycles(microseconds);
        // Clocks that go on from the latest deadline must not overflow.
        let deadline = now.saturating_add(span).min(u64::MAX / 2);
        *self.thread().deadline.get_or_insert(deadline) <= now
    }
}

impl Machine {
    /// Runs the imported function (of QuRT, HAP or the C library) whose `address` a thread has reached. The imports lie a
    /// word apart after `RETURN_ADDRESS`, to which a thread's outermost function returns. A thread that blocks makes the
    /// same call again when it wakes, with `resumed` set.
    pub fn library_call(&mut self, who: Who, address: u32) -> Result<(), Fault> {
        let who = self.blame(who);
        let thread = &mut self.threads[who.thread];
        let resumed = std::mem::take(&mut thread.resumed);
        let cpu = thread.cpu.get_or_insert_default();
        let r: [u32; 6] = std::array::from_fn(|n| cpu.reg(n));
        let sp = cpu.reg(STACK_POINTER);
        let Some(index) = (((address - RETURN_ADDRESS) / WORD_BYTES) as usize).checked_sub(1) else {
            return self.thread_returned(who, r[0]);
        };

        // Make the call. Entering the kernel is charged once, however often the thread blocks in there.
        let ((name, function), kernel) = IMPORTS[index];
        let cost = if kernel && !resumed { self.timing.system_call } else { 0 };
        let mut call = Call { machine: self, who: Who { now: who.now + cost, ..who }, r, sp, resumed };
        let outcome = function(&mut call).map_err(|fault| fault.within(name).or_by(who))?;

        // The thread has the cycles that were charged, and goes on as the outcome says.
        let who = call.who;
        let thread = &mut self.threads[who.thread];
        thread.clock = who.now;
        match outcome {
            Outcome::Return(value) => {
                thread.deadline = None;
                let cpu = thread.cpu.get_or_insert_default();
                cpu.set_reg(0, value as u32);
                cpu.set_reg(1, (value >> 32) as u32);
                cpu.return_from_call();
            }
            Outcome::Block(wait) => {
                thread.resumed = true;
                self.set_state(who.thread, State::Waiting(wait));
            }
            Outcome::Exit(status) => self.thread_returned(who, status)?,
        }
        Ok(())
    }
}
