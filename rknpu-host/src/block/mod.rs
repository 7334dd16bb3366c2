//! Blocks: products, tables and element-wise tasks, chained so that the host sees only the two ends.
//!
//! The rows are shared among the cores, and each core takes its own through all the steps.

mod kinds;
mod recipe;
mod swiglu;
mod table;

pub use kinds::{Activation, Norm};
pub(crate) use recipe::Recipe;
pub use table::Table;

use crate::device::{Shared, State, outside_pools};
use crate::driver::Buffer;
use crate::float::FP16_BYTES;
use crate::job::{self, Chain, Writer};
use crate::memory::{Memory, OwnBuffers};
use crate::plan::{Demand, Slots};
use crate::product::Elements;
use crate::regcmd::{ATOM, Pass, Program, Sum};
use crate::{Banks, CORES, Chip, Device, Driver, Error, Matrix, Precision, Result, simd};
use half::f16;
use rayon::prelude::*;
use recipe::Value;
use std::ops::Range;
use std::sync::Arc;

/// Each job ends by taking so many known values through the table, or by copying as many zeros.
const PROBES: usize = 32;
const PROBE_BYTES: usize = FP16_BYTES * PROBES;
/// The fp16 channels of one atom.
const ATOM_CHANNELS: usize = ATOM / FP16_BYTES;

/// Takes a row of each of a recipe's inputs, of which the caller's are filled in. Gives a factor for that row's results, or
/// `None` if they might not fit fp16.
type Prepare = dyn Fn(&mut [Vec<f32>]) -> Option<f32> + Send + Sync;

/// Gives one row of any value, as the bits of fp16.
type Row<'a> = dyn Fn(Value) -> &'a [u16] + 'a;
/// Says whether a row that has been run is as precise as its block promises.
type Accepts = dyn Fn(&Row) -> bool + Send + Sync;

/// What the host does before and after a recipe.
struct HostSteps {
    /// How many matrices the caller gives, and the length of their rows.
    inputs: usize,
    depth: usize,
    prepare: Box<Prepare>,
    /// What the caller gets side by side: a value, its real columns, what they are multiplied by and what is then added.
    results: Vec<(Value, usize, [f32; 2])>,
}

impl HostSteps {
    /// Describes what the host does before and after a `Block`, a chain of tasks for one submit. The caller gives `inputs`
    /// matrices with rows of `depth`. The block's recipe lists its steps, each of which makes a numbered matrix, a value.
    ///
    /// `prepare` may change a row of each of the recipe's inputs, and fills any that the caller does not give. It gives a
    /// factor by which that row's results are multiplied, or `None` to refuse it, which fails the call with `Error::Range`.
    /// Each of `results` is the number of one of the recipe's values, its columns without padding, and the scale and the
    /// shift that the host applies to it.
    fn new(
        inputs: usize,
        depth: usize,
        prepare: impl Fn(&mut [Vec<f32>]) -> Option<f32> + Send + Sync + 'static,
        results: Vec<(Value, usize, [f32; 2])>,
    ) -> Self {
        Self { inputs, depth, prepare: Box::new(prepare), results }
    }
}

/// A chain of tasks with its weights, ready to run on any number of rows. [`Device`] has a method for each kind.
pub struct Block {
    recipe: Recipe,
    table: Option<Table>,
    host_steps: HostSteps,
    accepts: Option<Box<Accepts>>,
    /// The block runs in their address space.
    weights: OwnBuffers,
    device: Arc<Shared>,
}

impl Block {
    /// The longest row at any of its steps.
    pub const MAX_WIDTH: usize = recipe::MAX_WIDTH;

    /// Makes a block, a chain of tasks for one submit, from the steps that `recipe` lists and any look-up `table` that
    /// those use. It uploads `packed`, the weights of the recipe's products, which is empty if it has none. `host_steps` is
    /// what the host does to each row before and after. Fails on any chip but the RK3588.
    fn new(
        device: &Device,
        recipe: Recipe,
        table: Option<Table>,
        packed: &[u8],
        host_steps: HostSteps,
    ) -> Result<Self> {
        if device.info().chip != Chip::Rk3588 {
            return Err(Error::Unsupported(format!("blocks are not established on the {}", device.info().chip)));
        }
        let weights = upload(&mut device.0.state().memory, packed)?;
        // `accepts` would test each row's precision after a run. Without one, all rows pass.
        Ok(Self { recipe, table, host_steps, accepts: None, weights, device: device.0.clone() })
    }

    /// The columns of its output.
    pub fn columns(&self) -> usize {
        self.host_steps.results.iter().map(|result| result.1).sum()
    }

    /// The bytes that its weights take on the device.
    pub fn bytes(&self) -> usize {
        // A buffer that several cores share is counted once.
        self.weights.by_core.iter().flatten().map(|buffer| buffer.len() / Arc::strong_count(buffer)).sum()
    }

    /// Gives the number of rows, if the operands suit the block. `precision` is that of the method that was called, and
    /// `output_len` counts elements.
    fn check(&self, precision: Precision, inputs: &[Matrix], output_len: usize) -> Result<usize> {
        let HostSteps { inputs: count, depth, .. } = &self.host_steps;
        let rows = inputs.first().map_or(0, |input| input.rows);
        let fits = |input: &Matrix| {
            (input.rows, input.depth, input.is_exact()) == (rows, *depth, precision == Precision::Int8)
        };
        if precision != self.recipe.precision || inputs.len() != *count || !inputs.iter().all(fits) {
            return Err(Error::Invalid(format!(
                "this block takes {count} of one shape, with rows of {depth}, in {}",
                self.recipe.precision
            )));
        } else if rows.checked_mul(self.columns()) != Some(output_len) {
            return Err(Error::Invalid(format!(
                "the output has {output_len} elements, not {rows} rows of {}",
                self.columns()
            )));
        }
        Ok(rows)
    }

    /// Takes each row of `inputs` through the block's tasks in fp16, and writes its results to `output`. That is one submit
    /// on each core, unless the rows are very many.
    ///
    /// A row that is not finite in fp16, once the host has prepared it, is [`Error::Range`]. A SwiGLU block also refuses a
    /// row whose sums might overflow, or whose results may be too imprecise. No other kind checks its results.
    pub fn run(&self, inputs: &[Matrix], output: &mut [f32]) -> Result<()> {
        let rows = self.check(Precision::Fp16, inputs, output.len())?;
        let width = self.recipe.widths[0];
        let encode = |rows: Range<usize>, memory: &mut [u8]| {
            // The rows of a second input, if the recipe has one, follow all those of the first.
            let (first, second) = memory.split_at_mut(FP16_BYTES * rows.len() * width);
            let seconds: Vec<_> = second
                .chunks_mut(FP16_BYTES * width)
                .map(Some)
                .chain(std::iter::repeat_with(|| None))
                .take(rows.len())
                .collect();
            let blank = || vec![vec![0.0; width]; self.recipe.inputs];
            let all = first.par_chunks_mut(FP16_BYTES * width).zip(seconds).zip(rows).map_init(
                blank,
                |values, ((first, second), row)| {
                    inputs.iter().zip(&mut *values).for_each(|(input, values)| input.read(row, values));
                    // `prepare` may scale the row, and gives the factor that undoes that in its results. There is none if
                    // it refuses the row, or leaves a value that is not finite in fp16.
                    let factor = (self.host_steps.prepare)(values)
                        .filter(|_| values.iter().all(|values| simd::peak(values) <= f16::MAX.to_f32()));
                    values
                        .iter()
                        .zip([Some(first), second].into_iter().flatten())
                        .for_each(|(values, out)| simd::to_fp16(values, 1.0, out));
                    factor.ok_or(Error::Range { row })
                },
            );
            all.collect()
        };
        // Each result has a fixed scale and shift in `host_steps`, which undo such things as a table's mapping of its
        // values.
        self.execute(rows, output, encode, |bytes, factor, [scale, shift], out| {
            for (out, half) in out.iter_mut().zip(bytes.as_chunks().0) {
                *out = f16::from_le_bytes(*half).to_f32() * factor * scale + shift;
            }
        })
    }

    /// Runs a [requantised product](Device::requantised) on rows of int8. Each is padded with zeros to `widths[0]`, the
    /// width of the NPU's input.
    pub fn run_int8(&self, input: Matrix, output: &mut [i8]) -> Result<()> {
        let rows = self.check(Precision::Int8, &[input], output.len())?;
        let Elements::Integers(all) = input.elements else { unreachable!("it was checked") };
        let encode = |rows: Range<usize>, memory: &mut [u8]| {
            memory.fill(0);
            for (row, out) in rows.clone().zip(memory.chunks_mut(self.recipe.widths[0])) {
                out[..input.depth].copy_from_slice(bytemuck::cast_slice(&all[row * input.depth..][..input.depth]));
            }
            // Integers are copied as they are, so these factors are not used.
            Ok(vec![1.0; rows.len()])
        };
        self.execute(rows, output, encode, |bytes, _, _, out| {
            out.copy_from_slice(bytemuck::cast_slice(&bytes[..out.len()]))
        })
    }

    /// Takes `rows` rows through the block's tasks, in rounds of a job on each core, and fills `output`.
    ///
    /// `encode` writes some rows into a job's input, and gives for each row a factor for its results. `decode` converts a
    /// row of one result. It gets the bytes from that row on, the row's factor, the result's scale and shift, and the place
    /// for it.
    fn execute<T: Send>(
        &self,
        rows: usize,
        output: &mut [T],
        encode: impl Fn(Range<usize>, &mut [u8]) -> Result<Vec<f32>> + Sync,
        decode: impl Fn(&[u8], f32, [f32; 2], &mut [T]) + Sync,
    ) -> Result<()> {
        // A worker of the caller's rayon pool could deadlock, by taking up a job that wants the device while it holds that.
        outside_pools(|| {
            let state = &mut *self.device.settled_state()?;
            let cores = state.memory.cores.clone();
            let threads = &self.device.threads;
            for round in self.recipe.rounds(rows, cores.len()) {
                // Reserve each core's scratch. Both buffers end in the probes: known values that the job takes through the
                // look-up table, to show that the core still has it.
                let mut demands = [Demand::default(); CORES];
                for (&core, rows) in cores.iter().zip(&round) {
                    let demand = self.recipe.demand(rows.len());
                    demands[core] =
                        Demand { input: demand.input + PROBE_BYTES, output: demand.output + PROBE_BYTES, ..demand };
                }
                let needed = demands.iter().map(|demand| demand.input + demand.output).sum();
                let reserved = state.memory.reserve(self.weights.space, Slots::FIRST, demands);
                reserved.map_err(|error| state.memory.explain(error, needed))?;

                // Encode each core's rows, with the probes after them.
                let mut jobs = Vec::new();
                for (&core, rows) in cores.iter().zip(round) {
                    let job = CoreShare { block: self, core, rows, demand: demands[core] };
                    // The first of a core's buffers is its input.
                    let input = job.buffers(&state.memory)[0];
                    // SAFETY: the device is held, and no job is running.
                    let (values, probes) =
                        unsafe { input.bytes_mut(0..job.demand.input) }.split_at_mut(job.demand.input - PROBE_BYTES);
                    let factors = threads.install(|| encode(job.rows.clone(), values))?;
                    probes.copy_from_slice(bytemuck::cast_slice(&self.probes().map(|probe| probe.0.to_bits())));
                    input.flush(0..job.demand.input)?;
                    jobs.push((job, factors));
                }
                submit(state, &Vec::from_iter(jobs.iter().map(|job| &job.0)))?;

                // Check the rows, and decode their results side by side.
                for (job, factors) in jobs {
                    let bytes = [job.input(&state.memory), job.output(&state.memory)];
                    threads.install(|| job.check_precision(bytes))?;
                    let values = job.output(&state.memory);
                    let columns = self.columns();
                    let rows =
                        output[job.rows.start * columns..job.rows.end * columns].par_chunks_mut(columns).zip(factors);
                    threads.install(|| {
                        rows.enumerate().for_each(|(row, (mut out, factor))| {
                            for &(value, columns, restore) in &self.host_steps.results {
                                let start = self.recipe.offset(value, job.rows.len())
                                    + self.recipe.precision.bytes(row * self.recipe.widths[value]);
                                decode(
                                    &values[start..],
                                    factor,
                                    restore,
                                    out.split_off_mut(..columns).expect("they were counted"),
                                );
                            }
                        })
                    });
                }
            }
            Ok(())
        })
    }

    fn probes(&self) -> [(f16, f32); PROBES] {
        self.table.as_ref().map_or([(f16::ZERO, 0.0); PROBES], Table::probes)
    }
}

/// Gives every core in use a buffer with a block's weights, if it has any. Where they can, all share one.
fn upload(memory: &mut Memory, packed: &[u8]) -> Result<OwnBuffers> {
    if packed.is_empty() {
        // Without a buffer to keep a space open, the block runs in the home space, which never closes.
        return Ok(OwnBuffers { space: memory.home, by_core: Default::default() });
    }

    // Under `rocket` the cores cannot share a buffer.
    let copies = if memory.found.driver == Driver::Rocket { memory.cores.len() } else { 1 };
    let lens = std::array::from_fn(|core| if memory.cores[..copies].contains(&core) { packed.len() } else { 0 });
    let mut weights = memory.own_buffers(lens)?;
    for buffer in weights.by_core.iter().flatten() {
        // SAFETY: the buffer is new.
        unsafe { buffer.bytes_mut(0..packed.len()) }.copy_from_slice(packed);
        buffer.flush(0..packed.len())?;
    }
    for &core in &memory.cores[copies..] {
        weights.by_core[core] = weights.by_core[memory.cores[0]].clone();
    }
    Ok(weights)
}

/// One core's share of a round.
struct CoreShare<'a> {
    block: &'a Block,
    core: usize,
    rows: Range<usize>,
    demand: Demand,
}

impl CoreShare<'_> {
    /// The scratch buffers for this core's job: its input, its output and its programs. A block's rounds do not overlap, so
    /// it uses only the first of each kind.
    fn buffers<'m>(&self, memory: &'m Memory) -> [&'m Buffer; 3] {
        let scratch = &memory.open_space(self.block.weights.space).scratch[self.core];
        let stride = memory.found.dialect().stride();
        [
            scratch.inputs[0].get(self.demand.input),
            scratch.outputs[0].get(self.demand.output),
            scratch.programs[0].get(self.demand.tasks * stride),
        ]
    }

    fn input<'m>(&self, memory: &'m Memory) -> &'m [u8] {
        // SAFETY: whoever has the memory holds the device, and the NPU only reads this buffer.
        unsafe { self.buffers(memory)[0].bytes(0..self.demand.input) }
    }

    /// Fails for the first row whose results may be too imprecise. The block's `accepts` judges that, with a function that
    /// gives the row of any of the recipe's values, from the bytes of the job's input and output. A block without that test
    /// accepts all rows.
    fn check_precision(&self, [input, output]: [&[u8]; 2]) -> Result<()> {
        let (Some(accepts), recipe, rows) = (&self.block.accepts, &self.block.recipe, self.rows.len()) else {
            return Ok(());
        };
        let is_refused = |&row: &usize| {
            !accepts(&|value| {
                let bytes = if value < recipe.inputs { input } else { output };
                let len = FP16_BYTES * recipe.widths[value];
                bytemuck::cast_slice(&bytes[recipe.offset(value, rows) + row * len..][..len])
            })
        };
        let refused = (0..rows).into_par_iter().find_first(is_refused);
        refused.map_or(Ok(()), |row| Err(Error::Range { row: self.rows.start + row }))
    }

    fn output<'m>(&self, memory: &'m Memory) -> &'m [u8] {
        // SAFETY: whoever has the memory holds the device, and jobs have ended when a submit returns.
        unsafe { self.buffers(memory)[1].bytes(0..self.demand.output) }
    }

    /// Writes this core's job: a task that loads the look-up table, if there is one and `load_table` is set, then the
    /// recipe's tasks, then the probe.
    ///
    /// The probe takes the known values at the end of the input through the table, to the end of the output. Its results
    /// show whether the core had the table.
    fn chain<'m>(&self, memory: &'m Memory, load_table: bool) -> Result<Chain<'m>> {
        let [input, output, programs] = self.buffers(memory);
        let driver = memory.found.driver;
        let table = self.block.table.as_ref();
        let weights = self.block.weights.by_core[self.core].as_deref();
        let probes = [input.address(self.demand.input - PROBE_BYTES), output.address(self.demand.output - PROBE_BYTES)];
        let stage = table.map_or(crate::regcmd::OutputStage::PLAIN, Table::stage);
        let probe = Pass {
            precision: Precision::Fp16,
            sum: Sum::Fp16,
            width: PROBES / ATOM_CHANNELS,
            channels: ATOM_CHANNELS,
            stage,
            addresses: probes,
        };

        // The programs start at byte 0 of their buffer. `Banks::Enforce` refuses any product that boards are known to get
        // wrong, such as one with too few banks of the CBUF.
        let mut writer = Writer::new(programs, 0, driver, output, 0..self.demand.output);
        let read: Vec<_> = [Some(input), weights].into_iter().flatten().collect();
        let bounds: Vec<_> = read.iter().map(|buffer| buffer.span(0..buffer.len())).collect();
        // SAFETY: the device is held, and no job is running.
        let mut push = |task| unsafe { writer.push(&task, &bounds, Banks::Enforce) };
        if let Some(table) = table.filter(|_| load_table) {
            let mut task = Program::Pass(Pass::idle(probes)).task(memory.found.dialect())?;
            task.tables = Some(table.entries.clone());
            push(task)?;
        }
        let addresses = [input.address(0), weights.map_or(0, |weights| weights.address(0)), output.address(0)];
        let mut steps =
            self.block.recipe.programs(self.rows.len(), addresses).into_iter().chain([Program::Pass(probe)]);
        steps.try_for_each(|program| push(program.task(memory.found.dialect())?))?;
        writer.finish(read.into_iter().chain([programs]).map(Buffer::handle).collect())
    }

    /// Whether the probes, the known values that the job has taken through the look-up table last, have come out right.
    /// That shows that the core had the table to the end. Without a table they must be zeros.
    fn passed(&self, memory: &Memory) -> bool {
        let results = self.output(memory)[self.demand.output - PROBE_BYTES..]
            .as_chunks()
            .0
            .iter()
            .map(|&half| f16::from_le_bytes(half).to_f32());

        // A probe may be off by four units of the table's entries, and by a part in 256 for the rounding of fp16. `count`
        // is what one such unit comes out as. A table's entries are positive, so `expected` is never negative.
        let count = self.block.table.as_ref().map_or(0.0, Table::count);
        results
            .zip(self.block.probes())
            .all(|(found, (_, expected))| (found - expected).abs() <= 4.0 * count + expected / 256.0)
    }
}

/// Runs a job on each of some cores, all for one `Block`, and loads its look-up table only if need be.
///
/// A core keeps its table until it is reset or powers down, or another program loads one. Each job ends by looking up known
/// values, which `passed` checks. If they are wrong, the jobs run again with a load of the table.
fn submit(state: &mut State, jobs: &[&CoreShare]) -> Result<()> {
    let State { memory, tables, .. } = state;
    let open_space = memory.open_space(jobs[0].block.weights.space);
    let table = jobs[0].block.table.as_ref().map(|table| &table.entries);
    let chains = |load_table| {
        let mut chains = [None, None, None];
        jobs.iter()
            .try_for_each(|job| job.chain(memory, load_table).map(|chain| chains[job.core] = Some(chain)))
            .map(|()| chains)
    };
    let passed = || jobs.iter().all(|job| job.passed(memory));
    // Try without a load if every core has had this table. `rocket` picks a core for each job, so there each job loads it.
    if table.is_some()
        && memory.found.driver != Driver::Rocket
        && jobs.iter().all(|job| tables[job.core].as_ref() == table)
    {
        // SAFETY: the operands are flushed, and the device is held.
        match unsafe { job::attempt(open_space, &chains(false)?) } {
            Ok(()) if passed() => return Ok(()),
            Ok(()) => log::debug!("the NPU has lost its table, which is loaded again"),
            Err(failure) => job::recover(open_space, failure)?,
        }
    }
    jobs.iter().filter(|_| table.is_some()).for_each(|job| tables[job.core] = table.cloned());
    // SAFETY: as above.
    unsafe { job::run(open_space, &chains(true)?) }?;
    passed().then_some(()).ok_or_else(|| Error::WrongAnswer("a table that was just loaded gives wrong values".into()))
}
