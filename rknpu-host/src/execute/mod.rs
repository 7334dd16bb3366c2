//! Runs a plan, phase by phase. What the rows mean is left to the caller's [`Passes`].

mod rows;

pub use rows::{InputRows, Scales, Sums};
#[cfg(test)]
pub use rows::{add_cube, add_halves};

use crate::device::{Shared, State};
use crate::driver::Buffer;
use crate::job::{self, Chain};
use crate::memory::Memory;
use crate::plan::{Phase, Place, Plan, RowBlock, Setup, Submit, Subproduct};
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
    /// The buffer that holds a subproduct's resident panel, and where that starts.
    fn panel(&self, subproduct: &Subproduct) -> (&Buffer, usize);

    /// Packs the transient panel of subproduct number `index`.
    fn pack(&self, _index: usize, _subproduct: &Subproduct, _out: &mut [u8]) {}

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
    /// If memory is short, it halves the size of rounds, for later calls too, and builds again.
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
        let last_submit = plan.rounds.iter().flat_map(|round| &round.submits).next_back();
        state.memory.current = last_submit.map_or(state.memory.current, |submit| submit.space);
        // Each row's scales are kept here, as bits, from its encoding until its sums are drained.
        let scales = Vec::from_iter((0..plan.scales).map(|_| AtomicU64::new(0)));
        let run = Run { plan, memory: &state.memory, passes, scales: &scales };

        // The jobs of the round that the NPU runs next.
        let mut readied = Vec::new();
        for phase in plan.phases() {
            let Some(round) = phase.run else {
                readied = self.threads.install(|| run.on_host(&phase))?;
                continue;
            };

            // This thread waits for the NPU, while the pool does the host's part.
            let mut next = Ok(Vec::new());
            self.threads.in_place_scope(|scope| {
                if phase.drain.or(phase.ready).is_some() || !phase.encode.is_empty() {
                    scope.spawn(|_| next = run.on_host(&phase));
                }
                plan.rounds[round].submits.iter().zip(&readied).try_for_each(|(submit, chains)| {
                    // SAFETY: `on_host` has flushed the round's inputs, and the host is using other rounds' buffers.
                    unsafe { job::run(run.memory.open_space(submit.space), chains) }
                })
            })?;
            readied = next?;
        }
        Ok(())
    }
}

/// A plan that is running. By its phases and slots, the host never has a buffer of the round that the NPU has.
struct Run<'a> {
    plan: &'a Plan,
    memory: &'a Memory,
    passes: &'a dyn Passes,
    /// The bits of each encoded row's [`Scales`].
    scales: &'a [AtomicU64],
}

impl<'a> Run<'a> {
    /// The scratch buffer that holds a round's rows at a place.
    fn input(&self, round: usize, Place { space, owner, .. }: Place) -> &'a Buffer {
        let pool = &self.memory.open_space(space).scratch[owner].inputs[self.plan.slots(round).input];
        pool.get(self.plan.rounds[round].demand(space, owner).input)
    }

    /// The scratch buffer that a core writes a round's sums to.
    fn output(&self, round: usize, space: usize, core: usize) -> &'a Buffer {
        let pool = &self.memory.open_space(space).scratch[core].outputs[self.plan.slots(round).parity];
        pool.get(self.plan.rounds[round].demand(space, core).output)
    }

    /// Does the host's part of a phase, during which the NPU runs a round or waits. It drains an earlier round, encodes row
    /// blocks, and readies the round `phase.ready` by flushing its inputs and writing its programs. Gives that round's
    /// jobs.
    fn on_host(&self, phase: &Phase) -> Result<Vec<Chains<'a>>> {
        let passes = || {
            phase.drain.map_or(Ok(()), |round| self.drain(round))?;
            phase.encode.par_iter().for_each(|&block| self.encode(block));
            phase.ready.map_or(Ok(()), |round| self.sync_inputs(round))
        };
        // Programs name only addresses, and so need not wait for the rows.
        let (passed, jobs) = rayon::join(passes, || phase.ready.map_or(Ok(Vec::new()), |round| self.jobs(round)));
        passed.and(jobs)
    }

    /// Syncs the sums of round number `index`, and has the host take each row block's to the caller, or into the later row
    /// block that it feeds. Under the vendor's driver the job has synced only enough to see that it had ended, so all the
    /// sums are synced here. `rocket` has synced the whole buffers already.
    fn drain(&self, index: usize) -> Result<()> {
        let round = &self.plan.rounds[index];
        round.usage.iter().try_for_each(|usage| {
            let busy = usage.demands.par_iter().enumerate().filter(|(_, demand)| demand.output > 0);
            busy.try_for_each(|(core, demand)| {
                self.output(index, usage.space, core).sync_rest_for_cpu(0..demand.output)
            })
        })?;
        round.blocks.par_iter().for_each(|&block| self.pass(Some(block), self.plan.blocks[block].feeds));
        Ok(())
    }

    /// Readies the input of row block number `index`: packs any transient weights, which lie at `subproduct.b` in the input
    /// buffer, and encodes its rows from the caller's.
    fn encode(&self, index: usize) {
        let block = &self.plan.blocks[index];
        block.subproducts.clone().into_par_iter().for_each(|number| {
            let subproduct = &self.plan.subproducts[number];
            let Some(start) = subproduct.b else { return };
            let bytes = start..start + subproduct.columns.len() * subproduct.geometry.row_bytes();
            // SAFETY: these bytes are the subproduct's own, and its round has not started.
            self.passes.pack(number, subproduct, unsafe { self.input(block.round, subproduct.a).bytes_mut(bytes) });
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
            // SAFETY: no other band has these rows, and that block's round has not started.
            let mut to = to.map(|block| unsafe { InputRows::new(self, block, rows.clone()) });
            match from {
                // SAFETY: the block's round has ended and been synced, and the next one writes other buffers.
                Some(block) => unsafe {
                    Sums::with(self, block, rows.clone(), |sums| self.passes.pass(rows, Some(sums), to.as_mut()))
                },
                None => self.passes.pass(rows, None, to.as_mut()),
            }
        });
    }

    /// Makes the input buffers of round number `index` visible to the NPU. `owner` is the core that a buffer belongs to,
    /// though others may read it too.
    fn sync_inputs(&self, index: usize) -> Result<()> {
        for usage in &self.plan.rounds[index].usage {
            for (owner, demand) in usage.demands.iter().enumerate().filter(|(_, demand)| demand.input > 0) {
                self.input(index, Place { space: usage.space, owner, offset: 0 }).flush(0..demand.input)?;
            }
        }
        Ok(())
    }

    /// Writes the programs of round number `index`. For each of its submits, it gives a job for each core that has tasks.
    fn jobs(&self, index: usize) -> Result<Vec<Chains<'a>>> {
        let write_submit = |submit: &Submit| {
            let mut chains = [None, None, None];
            let busy = chains.par_iter_mut().enumerate().filter(|(core, _)| submit.demands[*core].tasks > 0);
            busy.try_for_each(|(core, chain)| self.chain(index, submit, core).map(|readied| *chain = Some(readied)))?;
            Ok(chains)
        };
        self.plan.rounds[index].submits.iter().map(write_submit).collect()
    }

    /// Writes and validates the programs of one core's part of a submit, which is of round number `index`. Its programs and
    /// its sums follow those of the round's earlier submits in the same buffers.
    fn chain(&self, index: usize, submit: &Submit, core: usize) -> Result<Chain<'a>> {
        let found = &self.memory.found;
        let round = &self.plan.rounds[index];
        let scratch = &self.memory.open_space(submit.space).scratch[core];
        let stride = found.dialect().stride();
        let programs =
            scratch.programs[self.plan.slots(index).parity].get(round.demand(submit.space, core).tasks * stride);
        let output = self.output(index, submit.space, core);
        let before = submit.before[core];
        let written = before.output..before.output + submit.demands[core].output;
        let mut writer = job::Writer::new(programs, before.tasks * stride, found.driver, output, written);

        // `rocket` must be told every buffer that the job reads. Uploads leave the flush of their weights pending,
        // and it is made here. The input buffers are flushed by `sync_inputs`.
        let coefficients = scratch.coefficients.as_ref();
        let mut handles = Vec::from_iter(coefficients.into_iter().chain([programs]).map(Buffer::handle));
        for subproduct in submit
            .subproducts
            .iter()
            .map(|&subproduct| &self.plan.subproducts[subproduct])
            .filter(|subproduct| subproduct.core == core)
        {
            let input = self.input(index, subproduct.a);
            // A transient B lies in the input buffer, and the caller knows where a resident one is.
            let (panel, start) = subproduct.b.map_or_else(|| self.passes.panel(subproduct), |start| (input, start));
            for buffer in [input, panel] {
                if !handles.contains(&buffer.handle()) {
                    buffer.flush_pending()?;
                    handles.push(buffer.handle());
                }
            }

            // Each task is checked to read only within these. `Banks::Enforce` also refuses one that boards are known to
            // get wrong, such as one with too few banks of the CBUF.
            let bounds = [
                input.span(0..round.demand(submit.space, subproduct.a.owner).input),
                panel.span(start..start + subproduct.columns.len() * subproduct.geometry.row_bytes()),
                coefficients.map_or(0..0, |buffer| buffer.span(0..buffer.len())),
            ];
            for (mut task, [a, b, c]) in subproduct.tasks() {
                task.addresses = Addresses { a: input.address(a), b: panel.address(start + b), c: output.address(c) };

                // An RK3576 reads a bias and a multiplier for each column, and then shifts that must follow those directly.
                // One buffer serves all tasks, so a narrower task takes the last of its columns.
                let skipped = rk3576::COLUMN_BYTES * (rk3576::MAX_COLUMNS - task.n);
                task.coefficients = coefficients.map_or(0, |buffer| buffer.address(skipped));
                // SAFETY: the running round has the other buffer of programs, and one thread writes each core's.
                unsafe { writer.push(&task.task(found.dialect())?, &bounds, Banks::Enforce) }?;
            }
        }
        // Syncing the sums for the CPU is left to `drain`, so that the next job need not wait for it.
        writer.finish(handles).map(Chain::sync_later)
    }

    fn block(&self, index: usize) -> &'a RowBlock {
        &self.plan.blocks[index]
    }
}
