//! Runs one task on random operands, and compares it with the CPU.

mod reference;

use crate::job::{self, Chain, Writer};
use crate::kernel::errno;
use crate::memory::{Memory, OpenSpace};
use crate::regcmd::{ATOM, Matmul, Operand, OutputStage, Pass, Program, Sum, Task, Word};
use crate::{CORES, Chip, Device, Error, Precision, Result};
use reference::Case;

/// The most bytes that an operand of a replayed task may span.
const MAX_EXTENT: usize = 256 << 20;

/// Room for a replay's three tasks, two of which may load the tables.
const PROGRAM_BYTES: usize = 32 << 10;

/// Whether a program is sent that breaks the bank rule, or another limit beyond which boards are known to fail.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Banks {
    /// It is refused.
    Enforce,
    /// It is sent, to see what the hardware does. It stays inside its buffers, but may give wrong results, or hang a
    /// board until it is power-cycled.
    Probe,
}

/// The outcome of a replay.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Replay {
    /// What the program was recognised as.
    pub program: Program,
    /// Elements of C that differ from the CPU's: at all for integers, by more than rounding for floats. Tables and
    /// scaled operands may be off by one count.
    pub mismatches: usize,
    /// The largest absolute difference.
    pub max_error: f64,
}

impl Device {
    /// Runs one task's program, with its addresses replaced, on the first core in use, and compares it with the CPU.
    ///
    /// Its operands are drawn from `seed`. One that looks values up gets a table of ours, unless it loads its own.
    pub fn replay(&self, program: &[Word], seed: u64, banks: Banks) -> Result<Replay> {
        let mut state = self.0.settled_state()?;
        // The replay may replace a block's table.
        state.tables = Default::default();
        replay(&state.memory, state.memory.cores[0], Task::read(program)?, seed, banks, job::run)
    }
}

/// Runs a small product with a known result on each core that was asked for, and gives those that the chip has. Fails if
/// one gets it wrong twice.
pub(crate) fn working_cores(memory: &Memory) -> Result<Vec<usize>> {
    const SEED: u64 = 0;
    let mut cores = Vec::new();
    for &core in &memory.cores {
        let known = match memory.found.chip {
            Chip::Rk3576 => Matmul::rk3576(4, 64, 32),
            _ => Matmul::new(Precision::Fp16, 4, 64, 32),
        };
        let task = || known.task(memory.found.dialect());
        // `Banks::Enforce` refuses a product that boards are known to get wrong. `job::attempt` submits just once, while
        // `job::run` lets the driver recover from a failure and submits again.
        let outcome = match replay(memory, core, task()?, SEED, Banks::Enforce, job::attempt) {
            // The device tree calls a chip with its third core fused off an RK3588, but the driver refuses the mask.
            Err(error) if core == CORES - 1 && error.errno() == Some(errno::EINVAL) => {
                if cores.is_empty() {
                    return Err(Error::Invalid(
                        "the core mask names only the third core, which the driver refuses; some chips have two".into(),
                    ));
                }
                log::warn!("the driver refuses the third core, so it is not used");
                continue;
            }
            Ok(first) if first.mismatches == 0 => first,
            Err(error @ Error::DomainStuck { .. }) => return Err(error),
            // A first job is reported to fail now and then, so it gets another try.
            _ => {
                memory.settle()?;
                replay(memory, core, task()?, SEED, Banks::Enforce, job::run)?
            }
        };
        if outcome.mismatches > 0 {
            return Err(Error::WrongAnswer(format!(
                "core {core} gets a known product wrong, by {}",
                outcome.max_error
            )));
        }
        cores.push(core);
    }
    Ok(cores)
}

/// [`job::run`], or [`job::attempt`] for no retry.
type Runner = unsafe fn(&OpenSpace, &[Option<Chain>; CORES]) -> Result<()>;

/// Runs a task on one core, in buffers of its own and on operands that are drawn from `seed`, and compares it with the CPU.
/// `banks` says whether known hazards are refused, and `run` whether a failure is retried.
fn replay(memory: &Memory, core: usize, task: Task, seed: u64, banks: Banks, run: Runner) -> Result<Replay> {
    let mut program = Program::of(&task)?;
    let found = &memory.found;
    if task.dialect.chip() != found.chip {
        return Err(Error::Program(format!("it is for an {}, and this is an {}", task.dialect.chip(), found.chip)));
    }
    let mut case = Case::new(program);
    let mut rng = fastrand::Rng::with_seed(seed);
    // The first atom of the inputs stays zero. A task that loads tables copies it, and so does a last task that shows
    // the job's end.
    let mut input_len = ATOM;
    let mut output_len = 0;
    let mut operands = program.operands();
    let offsets = Vec::from_iter(operands.iter().map(|&(operand, _, len)| {
        let end = if operand == Operand::C { &mut output_len } else { &mut input_len };
        std::mem::replace(end, *end + len)
    }));
    if input_len.max(output_len) > MAX_EXTENT {
        return Err(Error::Program(format!("its operands span more than the {MAX_EXTENT} bytes that a replay allows")));
    }

    // Make the operands, and point the program at them.
    let inputs = memory.alloc(core, input_len)?;
    let output = memory.alloc(core, output_len + ATOM)?;
    let programs = memory.alloc(core, PROGRAM_BYTES)?;
    // SAFETY: the buffer is new.
    let bytes = unsafe { inputs.bytes_mut(0..input_len) };
    bytes[..ATOM].fill(0);
    for ((operand, address, len), offset) in operands.iter_mut().zip(offsets) {
        **address = if *operand == Operand::C { &output } else { &inputs }.address(offset);
        if *operand != Operand::C {
            case.fill(&mut rng, *operand, &mut bytes[offset..][..*len]);
        }
    }
    inputs.flush(0..input_len)?;

    // Put the task between one that loads its tables and one that shows its end, as far as it needs those.
    let copy_to = |offset| Program::Pass(Pass::idle([inputs.address(0), output.address(offset)])).task(found.dialect());
    let mut load = copy_to(0)?;
    let idle = copy_to(output_len)?;
    case.tables = task.tables.as_deref().copied().unwrap_or(case.tables);
    load.tables = Some(Box::new(case.tables));
    // The end of a job's output gets a marker, a value that must be gone once the job has run. Only a plain product's
    // output can never look like it, and only if that output is wider than int8. Any other task is followed by a copy of
    // zeros, which takes the marker instead.
    let is_plain =
        matches!(program, Program::Product(product) if product.stage == OutputStage::PLAIN && product.sum != Sum::Int8);
    let tasks = [
        program.stage().lookup.map(|_| load),
        Some(program.like(&task, found.dialect())?),
        (!is_plain).then_some(idle),
    ];
    let mut writer = Writer::new(&programs, 0, found.driver, &output, 0..output_len + if is_plain { 0 } else { ATOM });
    // SAFETY: the buffer is new.
    tasks.iter().flatten().try_for_each(|task| unsafe { writer.push(task, &[inputs.span(0..input_len)], banks) })?;
    let mut chains = [None, None, None];
    chains[core] = Some(writer.finish(vec![programs.handle(), inputs.handle()])?);
    // SAFETY: the operands are flushed, the output is ours, and the caller holds the device.
    unsafe { run(memory.open_space(memory.home), &chains) }?;
    // SAFETY: the job has ended.
    Ok(case.compare(unsafe { output.bytes(0..output_len) }))
}
