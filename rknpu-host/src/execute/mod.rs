//! Runs a plan, phase by phase. What the rows mean is left to the caller's [`Passes`].

mod rows;

pub use rows::{InputRows, Scales, Sums};
#[cfg(test)]
pub use rows::{add_cube, add_halves};

use crate::device::{Shared, State};
use crate::driver::Buffer;
use crate::job::{self, Chain};
use crate::memory::Memory;
use crate::plan::{Phase, Piece, Place, Plan, RowBlock, Setup, Submit};
use crate::regcmd::{Addresses, rk3576};
use crate::scratch::FLOOR_BYTES;
use crate::{Banks, CORES, Result};
use rayon::prelude::*;
use std::ops::Range;
use std::sync::atomic::AtomicU64;

/// The least work, in instructions, that is worth handing to another thread.
const GRAIN: f64 = 50_000.0;

/// The host's part in a plan.
pub trait Passes: Sync {
    /// The buffer that holds a piece's resident panel, and where that starts.
    fn panel(&self, piece: &Piece) -> (&Buffer, usize);

    /// Packs the transient panel of piece number `index`.
    fn pack(&self, _index: usize, _piece: &Piece, _out: &mut [u8]) {}

    /// Takes some rows of a block `from` its sums, or `to` its input, or from one block's sums to the next one's input.
    /// It must write every one of those rows, in each of that block's encodings.
    fn pass(&self, rows: Range<usize>, from: Option<&Sums>, to: Option<&mut InputRows>);
}

/// A job for each core.
type Chains<'a> = [Option<Chain<'a>>; CORES];

impl Shared {
    /// Has `build` make a plan, and reserves the scratch buffers for it. Gives the plan with whatever else `build` has
    /// made. `build` gets the setup, and whose turn it is among the cores to take a panel.
    ///
    /// If memory is short, it halves the size of steps, for later calls too, and builds again.
    pub(crate) fn prepare<T>(
        &self,
        state: &mut State,
        mut build: impl FnMut(&Setup, &mut usize) -> (Plan, T),
    ) -> Result<(Plan, T)> {
        loop {
            let setup = Setup { model: self.model, cores: &state.memory.cores, scratch: state.scratch_bytes };
            let (plan, rest) = build(&setup, &mut state.turn);
            match state.memory.reserve_for(&plan) {
                Err(error) if error.is_no_room() && state.scratch_bytes > FLOOR_BYTES => {
                    state.scratch_bytes /= 2;
                    log::info!("NPU memory is short: jobs are now cut to {} bytes", state.scratch_bytes);
                }
                // The refused size is not known here, so the error names that of a core's first output buffer.
                Err(error) => return Err(state.memory.explain(error, 2 * FLOOR_BYTES)),
                Ok(()) => return Ok((plan, rest)),
            }
        }
    }

    /// Runs a plan from [`prepare`](Self::prepare), with `passes` for the host's part. It goes phase by phase, a phase
    /// being what the NPU and the host do at the same time. It also adds the plan's modelled cost to what has been spent,
    /// and notes the address space in which it ends.
    pub(crate) fn execute(&self, state: &mut State, plan: &Plan, passes: &dyn Passes) -> Result<()> {
        state.spent += self.model.price(plan);
        let last_submit = plan.steps.iter().flat_map(|step| &step.submits).next_back();
        state.memory.current = last_submit.map_or(state.memory.current, |submit| submit.space);
        // Each row's scales are kept here, as bits, from its encoding until its sums are drained.
        let scales = Vec::from_iter((0..plan.scales).map(|_| AtomicU64::new(0)));
        let run = Run { plan, memory: &state.memory, passes, scales: &scales };

        // The jobs of the step that the NPU runs next.
        let mut loaded = Vec::new();
        for phase in plan.phases() {
            let Some(step) = phase.run else {
                loaded = self.threads.install(|| run.on_host(&phase))?;
                continue;
            };

            // This thread waits for the NPU, while the pool does the host's part.
            let mut next = Ok(Vec::new());
            self.threads.in_place_scope(|scope| {
                if phase.drain.or(phase.load).is_some() || !phase.encode.is_empty() {
                    scope.spawn(|_| next = run.on_host(&phase));
                }
                plan.steps[step].submits.iter().zip(&loaded).try_for_each(|(submit, chains)| {
                    // SAFETY: `on_host` has flushed the step's inputs, and the host is using other steps' buffers.
                    unsafe { job::run(run.memory.open_space(submit.space), chains) }
                })
            })?;
            loaded = next?;
        }
        Ok(())
    }
}

/// A plan that is running. By its phases and slots, the host never has a buffer of the step that the NPU has.
struct Run<'a> {
    plan: &'a Plan,
    memory: &'a Memory,
    passes: &'a dyn Passes,
    /// The bits of each encoded row's [`Scales`].
    scales: &'a [AtomicU64],
}

impl<'a> Run<'a> {
    /// The scratch buffer that holds a step's rows at a place.
    fn input(&self, step: usize, Place { space, owner, .. }: Place) -> &'a Buffer {
        let pool = &self.memory.open_space(space).scratch[owner].inputs[self.plan.slots(step).input];
        pool.get(self.plan.steps[step].load(space, owner).input)
    }

    /// The scratch buffer that a core writes a step's sums to.
    fn output(&self, step: usize, space: usize, core: usize) -> &'a Buffer {
        let pool = &self.memory.open_space(space).scratch[core].outputs[self.plan.slots(step).parity];
        pool.get(self.plan.steps[step].load(space, core).output)
    }

    /// Does the host's part of a phase, while the NPU runs a step. It drains an earlier step, encodes row blocks, and
    /// readies the step `phase.load` by flushing its inputs and writing its programs. Gives that step's jobs.
    fn on_host(&self, phase: &Phase) -> Result<Vec<Chains<'a>>> {
        let passes = || {
            phase.drain.map_or(Ok(()), |step| self.drain(step))?;
            phase.encode.par_iter().for_each(|&block| self.encode(block));
            phase.load.map_or(Ok(()), |step| self.sync_inputs(step))
        };
        // Programs name only addresses, and so need not wait for the rows.
        let (passed, jobs) = rayon::join(passes, || phase.load.map_or(Ok(Vec::new()), |step| self.jobs(step)));
        passed.and(jobs)
    }

    /// Fetches the sums of step number `index`, and has the host take each row block's to the caller, or into the later row
    /// block that it feeds. Of each output, the end was fetched with the job, to see that it had been written.
    fn drain(&self, index: usize) -> Result<()> {
        let step = &self.plan.steps[index];
        step.usage.iter().try_for_each(|usage| {
            let busy = usage.loads.par_iter().enumerate().filter(|(_, load)| load.output > 0);
            busy.try_for_each(|(core, load)| self.output(index, usage.space, core).fetch_rest(0..load.output))
        })?;
        step.blocks.par_iter().for_each(|&block| self.pass(Some(block), self.plan.blocks[block].feeds));
        Ok(())
    }

    /// Readies the input of row block number `index`: packs any transient weights, which lie at `piece.b` in the input
    /// buffer, and encodes its rows from the caller's.
    fn encode(&self, index: usize) {
        let block = &self.plan.blocks[index];
        block.pieces.clone().into_par_iter().for_each(|number| {
            let piece = &self.plan.pieces[number];
            let Some(start) = piece.b else { return };
            let bytes = start..start + piece.columns.len() * piece.geometry.row_bytes();
            // SAFETY: these bytes are the piece's own, and its step has not started.
            self.passes.pack(number, piece, unsafe { self.input(block.step, piece.a).bytes_mut(bytes) });
        });
        self.pass(None, Some(index));
    }

    /// Runs the host's pass that reads the sums of row block `from`, or writes the input of row block `to`, or both.
    ///
    /// The threads share the rows in bands. A band is the rows whose atoms share cache lines, so one thread takes them
    /// together.
    fn pass(&self, from: Option<usize>, to: Option<usize>) {
        let blocks = || from.into_iter().chain(to).map(|block| &self.plan.blocks[block]);
        let Some(first) = blocks().next() else { return };
        let band = blocks().flat_map(|block| &block.inputs).map(|input| input.geometry.band()).max().unwrap_or(1);
        let work = if from.is_some() { first.draining } else { first.encoding };
        let bands = first.rows.div_ceil(band);
        // The fewest bands that are worth handing to a thread.
        let least = (GRAIN * bands as f64 / work.instructions.max(1.0)) as usize;
        (0..bands).into_par_iter().with_min_len(least.max(1)).for_each(|index| {
            let rows = index * band..first.rows.min((index + 1) * band);
            // SAFETY: no other band has these rows, and that block's step has not started.
            let mut to = to.map(|block| unsafe { InputRows::new(self, block, rows.clone()) });
            match from {
                // SAFETY: the block's step has ended and been fetched, and the next one writes other buffers.
                Some(block) => unsafe {
                    Sums::with(self, block, rows.clone(), |sums| self.passes.pass(rows, Some(sums), to.as_mut()))
                },
                None => self.passes.pass(rows, None, to.as_mut()),
            }
        });
    }

    /// Makes the input buffers of step number `index` visible to the NPU. `owner` is the core that a buffer belongs to,
    /// though others may read it too.
    fn sync_inputs(&self, index: usize) -> Result<()> {
        for usage in &self.plan.steps[index].usage {
            for (owner, load) in usage.loads.iter().enumerate().filter(|(_, load)| load.input > 0) {
                self.input(index, Place { space: usage.space, owner, offset: 0 }).flush(0..load.input)?;
            }
        }
        Ok(())
    }

    /// Writes the programs of step number `index`. For each of its submits, it gives a job for each core that has tasks.
    fn jobs(&self, index: usize) -> Result<Vec<Chains<'a>>> {
        let load_submit = |submit: &Submit| {
            let mut chains = [None, None, None];
            let busy = chains.par_iter_mut().enumerate().filter(|(core, _)| submit.loads[*core].tasks > 0);
            busy.try_for_each(|(core, chain)| self.chain(index, submit, core).map(|loaded| *chain = Some(loaded)))?;
            Ok(chains)
        };
        self.plan.steps[index].submits.iter().map(load_submit).collect()
    }

    /// Writes and validates the programs of one core's part of a submit, which is of step number `index`. Its programs and
    /// its sums follow those of the step's earlier submits in the same buffers.
    fn chain(&self, index: usize, submit: &Submit, core: usize) -> Result<Chain<'a>> {
        let found = &self.memory.found;
        let step = &self.plan.steps[index];
        let scratch = &self.memory.open_space(submit.space).scratch[core];
        let stride = found.dialect().stride();
        let programs =
            scratch.programs[self.plan.slots(index).parity].get(step.load(submit.space, core).tasks * stride);
        let output = self.output(index, submit.space, core);
        let before = submit.before[core];
        let written = before.output..before.output + submit.loads[core].output;
        let mut writer = job::Writer::new(programs, before.tasks * stride, found.driver, output, written);

        // `rocket` must be told every buffer that the job reads. Weights that were uploaded since the last job are
        // synced now.
        let coefficients = scratch.coefficients.as_ref();
        let mut handles = Vec::from_iter(coefficients.into_iter().chain([programs]).map(Buffer::handle));
        for piece in submit.pieces.iter().map(|&piece| &self.plan.pieces[piece]).filter(|piece| piece.core == core) {
            let input = self.input(index, piece.a);
            // A transient B lies in the input buffer, and the caller knows where a resident one is.
            let (panel, start) = piece.b.map_or_else(|| self.passes.panel(piece), |start| (input, start));
            for buffer in [input, panel] {
                if !handles.contains(&buffer.handle()) {
                    buffer.flush_pending()?;
                    handles.push(buffer.handle());
                }
            }

            // Each task is checked to read only within these.
            let bounds = [
                input.span(0..step.load(submit.space, piece.a.owner).input),
                panel.span(start..start + piece.columns.len() * piece.geometry.row_bytes()),
                coefficients.map_or(0..0, |buffer| buffer.span(0..buffer.len())),
            ];
            for (mut task, [a, b, c]) in piece.tasks() {
                task.addresses = Addresses { a: input.address(a), b: panel.address(start + b), c: output.address(c) };

                // An RK3576 reads a bias and a multiplier for each column, and then shifts that must follow those directly.
                // One buffer serves all tasks, so a narrower task takes the last of its columns.
                let skipped = rk3576::COLUMN_BYTES * (rk3576::MAX_COLUMNS - task.n);
                task.coefficients = coefficients.map_or(0, |buffer| buffer.address(skipped));
                // SAFETY: the running step has the other buffer of programs, and one thread writes each core's.
                unsafe { writer.push(&task.task(found.dialect())?, &bounds, Banks::Enforce) }?;
            }
        }
        writer.finish(handles).map(Chain::fetch_later)
    }

    fn block(&self, index: usize) -> &'a RowBlock {
        &self.plan.blocks[index]
    }
}
