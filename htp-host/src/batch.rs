//! Binds plans to memory, and sends them in batches.

use crate::link::{Link, Tables};
use crate::plan::{Source, Step};
use crate::tiling::Placement;
use crate::{Buffer, DataType, Error, Operand, Plan, Tensor, Tiling};
use fastrpc_idl::batch::{MAX_BUFFERS, MAX_OP_TENSORS, MAX_TENSORS, MAX_WORDS, OpDesc, TensorDesc, WORDS_BUFFER};
use std::collections::HashMap;
use std::sync::Arc;

/// A plan, with the places of its tensors.
pub struct Task<'a> {
    /// What to compute.
    pub plan: &'a Plan,
    /// In the order of the [`Op`](crate::Op)'s fields.
    pub inputs: Vec<Operand<'a>>,
    /// Where the results go. They must be flat, and apart from the inputs. But an op that works on single elements or
    /// rows may write exactly over an input of the result's layout.
    pub outputs: Vec<Operand<'a>>,
}

/// A session's own buffers. They grow to fit.
#[derive(Default)]
pub(crate) struct Scratch {
    /// For what one step of a plan hands to the next.
    steps: Option<Buffer>,
    /// For weights that have to be tiled as they are used.
    tiles: Option<Buffer>,
}

/// Makes `buffer` hold at least `bytes`.
fn grow(link: &Arc<Link>, buffer: &mut Option<Buffer>, bytes: usize) -> Result<(), Error> {
    if buffer.as_ref().map_or(0, Buffer::len) < bytes {
        *buffer = None;
        *buffer = Some(Buffer::new(link, bytes)?);
    }
    Ok(())
}

/// Sends `tasks`, and does not wait for the last batches.
pub(crate) fn submit(link: &Arc<Link>, scratch: &mut Scratch, tasks: &[Task]) -> Result<(), Error> {
    tasks.iter().try_for_each(|task| validate(link, task))?;
    let numbered = || tasks.iter().enumerate().filter(|(_, task)| !task.plan.steps.is_empty());
    let tasks = || numbered().map(|(_, task)| task);
    let tile_bytes = |task| untiled(task).map(|(_, tiling)| tiling.bytes().next_multiple_of(128)).sum();
    grow(link, &mut scratch.steps, tasks().map(|task| task.plan.scratch_bytes).max().unwrap_or(0))?;
    grow(link, &mut scratch.tiles, tasks().map(tile_bytes).max().unwrap_or(0))?;

    let mut batch = Batch::new(link);
    for (number, task) in numbered() {
        let mut inputs: Vec<_> = task
            .plan
            .inputs
            .iter()
            .zip(&task.inputs)
            .map(|(tensor, operand)| (operand.buffer, place(tensor, operand)))
            .collect();
        let mut offset = 0;
        for (index, tiling) in untiled(task) {
            // The CPU is about to read these weights, so earlier tasks must be on their way.
            batch.send()?;
            let buffer = scratch.tiles.as_ref().expect("it has grown");
            let placements = repack(buffer, offset, tiling, &task.plan.inputs[index], &task.inputs[index])?;
            link.note(|report| report.repacked_bytes += placements[0].extent);
            inputs[index] = (buffer, placements);
            offset += tiling.bytes().next_multiple_of(128);
        }
        task.plan
            .steps
            .iter()
            .try_for_each(|step| batch.push((number, task), step, &inputs, scratch.steps.as_ref()))?;
    }
    batch.send()
}

/// Checks that each operand is this session's, and holds the tensor that the plan expects.
fn validate(link: &Arc<Link>, task: &Task) -> Result<(), Error> {
    let (plan, invalid) = (task.plan, |problem: String| Err(Error::Invalid(format!("{}: {problem}", task.plan))));
    for (role, expected, given) in [("inputs", &plan.inputs, &task.inputs), ("outputs", &plan.outputs, &task.outputs)] {
        if expected.len() != given.len() {
            return invalid(format!("it takes {} {role}, not {}", expected.len(), given.len()));
        }
    }
    let pairs = plan.inputs.iter().zip(&task.inputs).chain(plan.outputs.iter().zip(&task.outputs));
    for (index, (tensor, operand)) in pairs.enumerate() {
        if !Arc::ptr_eq(&operand.buffer.link, link) {
            return invalid(format!("{tensor} is in another session's buffer"));
        }
        let stored = match operand.tiled {
            None => tensor.extent(),
            Some(_) if !plan.steps.is_empty() && !plan.takes_tiles(index) => {
                return invalid(format!("{tensor} is in tiles, which only weights may be"));
            }
            Some((tiling, view_offset)) if tiling.holds(tensor, view_offset) => tiling.bytes(),
            Some((_, view_offset)) => return invalid(format!("{tensor} at {view_offset} is no view of its tiling")),
        };
        if operand.offset.saturating_add(stored) > operand.buffer.len() {
            let (offset, len) = (operand.offset, operand.buffer.len());
            return invalid(format!("{tensor} needs {stored} bytes at {offset}, but its buffer has {len}"));
        }
    }
    Ok(())
}

/// Where an operand's tiles and kept scales are, if it is whole stripes of some.
fn tiles(tensor: &Tensor, operand: &Operand) -> Option<[Placement; 2]> {
    operand.tiled.and_then(|(tiling, view_offset)| tiling.place(operand.offset, tensor, view_offset))
}

fn place(tensor: &Tensor, operand: &Operand) -> [Placement; 2] {
    tiles(tensor, operand).unwrap_or_else(|| [Placement::flat(operand.offset, tensor); 2])
}

/// The inputs that have yet to be put into tiles, each with the tiling for that.
fn untiled<'a>(task: &'a Task) -> impl Iterator<Item = (usize, Tiling)> + 'a {
    task.plan.inputs.iter().zip(&task.inputs).enumerate().filter_map(|(index, (tensor, operand))| {
        let lacks_tiles =
            tensor.data_type.tiles().is_some() && tiles(tensor, operand).is_none() && task.plan.takes_tiles(index);
        lacks_tiles.then(|| Some((index, Tiling::of(&Tensor::contiguous(tensor.data_type, tensor.shape))?)))?
    })
}

/// Tiles an operand into `buffer` at `offset`.
fn repack(
    buffer: &Buffer,
    offset: usize,
    tiling: Tiling,
    tensor: &Tensor,
    operand: &Operand,
) -> Result<[Placement; 2], Error> {
    operand.buffer.read(|bytes| {
        let (mut source, mut untiled) = (&bytes[operand.offset..], Vec::new());
        if let Some((parent, view_offset)) = operand.tiled {
            untiled.resize(tensor.extent(), 0);
            parent.read(source, view_offset, &mut untiled)?;
            source = &untiled;
        }
        buffer.write(|storage| tiling.gather(&mut storage[offset..], tensor, source));
        Ok(())
    })?;
    let packed = Tensor::contiguous(tensor.data_type, tensor.shape);
    Ok(tiling.place(offset, &packed, 0).expect("a whole tensor is a plain view of itself"))
}

/// A tensor in its place. Without a buffer, that is among the batch's words.
#[derive(Clone, Copy)]
struct Bound<'a> {
    tensor: Tensor,
    buffer: Option<&'a Buffer>,
    placement: Placement,
}

impl<'a> Bound<'a> {
    fn flat(tensor: Tensor, buffer: Option<&'a Buffer>, offset: usize) -> Self {
        Self { tensor, buffer, placement: Placement::flat(offset, &tensor) }
    }

    fn bytes(len: usize, buffer: Option<&'a Buffer>, offset: usize) -> Self {
        Self::flat(Tensor::contiguous(DataType::I8, [len, 1, 1, 1]), buffer, offset)
    }
}

/// Steps that go to the DSP together.
struct Batch<'a> {
    link: &'a Link,
    tables: Tables,
    buffers: Vec<&'a Buffer>,
    /// Where each list of words is in the table, by its address. Tasks with one plan thus share them.
    words: HashMap<*const [u32], u32>,
}

impl<'a> Batch<'a> {
    fn new(link: &'a Link) -> Self {
        Self { link, tables: Tables::default(), buffers: Vec::new(), words: HashMap::new() }
    }

    /// Adds a step, after sending the others if it might not fit.
    fn push(
        &mut self,
        (number, task): (usize, &Task<'a>),
        step: &'a Step,
        inputs: &[(&'a Buffer, [Placement; 2])],
        scratch: Option<&'a Buffer>,
    ) -> Result<(), Error> {
        let plan = task.plan;
        if self.tables.ops.len() >= self.link.batch_ops
            || self.buffers.len() + MAX_OP_TENSORS > MAX_BUFFERS
            || self.tables.tensors.len() + MAX_OP_TENSORS > MAX_TENSORS
            || self.tables.words.len() + step.params.len() + plan.constants.len() > MAX_WORDS
        {
            self.send()?;
        }
        let first = self.tables.tensors.len() as u32;
        for source in &step.tensors {
            let bound = match *source {
                Source::Input(index) | Source::Weights(index) | Source::KeptScales(index) => {
                    let ((buffer, placements), kept) = (inputs[index], matches!(source, Source::KeptScales(_)));
                    Bound { tensor: plan.inputs[index], buffer: Some(buffer), placement: placements[usize::from(kept)] }
                }
                Source::Output(index) => {
                    Bound::flat(plan.outputs[index], Some(task.outputs[index].buffer), task.outputs[index].offset)
                }
                Source::Scratch => Bound::bytes(plan.scratch_bytes, scratch, 0),
                Source::Constants => {
                    Bound::bytes(4 * plan.constants.len(), None, 4 * self.words(&plan.constants) as usize)
                }
            };
            self.tensor(bound);
        }
        let (tensors, params) = ([first, self.tables.tensors.len() as u32], self.words(&step.params));
        self.tables.ops.push(OpDesc { opcode: step.opcode as u32, tensors, params });
        self.tables.tasks.push((number, plan.name.clone()));
        Ok(())
    }

    fn words(&mut self, words: &'a [u32]) -> u32 {
        *self.words.entry(words).or_insert_with(|| {
            self.tables.words.extend(words);
            (self.tables.words.len() - words.len()) as u32
        })
    }

    /// Adds a tensor's descriptor. What lies within a buffer fits in 32 bits.
    fn tensor(&mut self, Bound { tensor, buffer, placement }: Bound<'a>) {
        let buffer = buffer.map_or(WORDS_BUFFER, |buffer| {
            self.buffers.iter().position(|&known| std::ptr::eq(known, buffer)).unwrap_or_else(|| {
                self.buffers.push(buffer);
                self.tables.buffers.push(buffer.desc());
                self.buffers.len() - 1
            }) as u32
        });
        self.tables.tensors.push(TensorDesc {
            buffer,
            offset: placement.offset as u32,
            extent: placement.extent as u32,
            data_type: tensor.data_type as u32,
            shape: tensor.shape.map(|size| size as u32),
            strides: placement.strides.map(|stride| stride as u32),
        });
    }

    /// Sends what there is, and starts afresh.
    fn send(&mut self) -> Result<(), Error> {
        let Self { link, tables, buffers, .. } = std::mem::replace(self, Self::new(self.link));
        let _access: Vec<_> = buffers.iter().map(|buffer| buffer.lock()).collect();
        if tables.ops.is_empty() { Ok(()) } else { link.submit(tables) }
    }
}

#[cfg(test)]
mod tests {
    use crate::{DataType, Driver, Engines, Error, Op, Options, Session, Task, Tensor};
    use fastrpc_idl::matmul::Params;
    use hexagon_sim::{Config, Simulator};
    use std::sync::Arc;

    /// No planner makes these, so they stand for its bugs. They panic on the dispatcher and on workers, with transfers
    /// and HMX work under way and other threads waiting.
    #[test]
    fn wrong_kernel_parameters_never_kill_or_hang_the_dsp() {
        let cache = tempfile::tempdir().unwrap();
        let options = Options { library_dirs: vec![htp_libs::unpack(cache.path()).unwrap()], ..Options::default() };
        let chip = format!("v{}", htp_libs::LIBRARIES[0].version).parse().unwrap();
        // Wrong parameters may well multiply the wrong bytes. What would stop a device still stops the simulator.
        let mut config = Config::new(chip);
        config.checks = false;
        let simulator = Arc::new(Simulator::new(config).unwrap());
        let owner = simulator.clone();
        // SAFETY: the simulator's functions are those of `libcdsprpc`, and the closure keeps it alive.
        let session =
            Session::open(unsafe { Driver::from_resolver(move |name| owner.symbol(name)) }.unwrap(), &options).unwrap();

        let [weights, activations, result] =
            [(DataType::F16, 256, 200), (DataType::F32, 256, 9), (DataType::F32, 200, 9)]
                .map(|(data_type, columns, rows)| Tensor::contiguous(data_type, [columns, rows, 1, 1]));
        let buffers = [weights, activations, result].map(|tensor| session.alloc(tensor.extent()).unwrap());
        buffers[0].write(|bytes| bytemuck::cast_slice_mut(bytes).fill(half::f16::ONE));
        buffers[1].write(|bytes| bytemuck::cast_slice_mut(bytes).fill(2f32));
        let run = |plan: &crate::Plan| {
            session.run(&[Task {
                plan,
                inputs: vec![buffers[0].flat(0), buffers[1].flat(0)],
                outputs: vec![buffers[2].flat(0)],
            }])
        };

        let mut places = std::collections::BTreeSet::new();
        for engines in [Engines::Hvx, Engines::Hmx] {
            let device = crate::Device { engines, ..*session.device() };
            let good = device.plan(&Op::MulMat { weights, activations, precise: false }, &result).unwrap();
            for (word, value) in
                (0..size_of::<Params>() / 4).flat_map(|word| [0, 1, 3, 96, 5000].map(|value| (word, value)))
            {
                let mut bad = good.clone();
                bad.steps[0].params[word] = value;
                match run(&bad) {
                    Ok(_) => {}
                    Err(Error::Dsp { message, .. }) => _ = places.insert(message.split(':').next().unwrap().to_owned()),
                    Err(error) => panic!("word {word} = {value}: {error}; {:?}", simulator.last_fault()),
                }
            }
            buffers[2].write(|bytes| bytes.fill(0));
            run(&good).unwrap();
            buffers[2].read(|bytes| {
                assert!(bytemuck::cast_slice::<_, f32>(bytes).iter().all(|sum| (sum - 512.0).abs() < 0.01))
            });
        }
        assert!(
            places.iter().any(|place| place.starts_with("panic at ") && place.ends_with("pipeline.rs")),
            "{places:?}"
        );
    }
}
