//! Binds plans to memory.

use crate::batch::Batch;
use crate::link::Board;
use crate::overlap::Placed;
use crate::team::Team;
use crate::tiling::Placement;
use crate::{Buffer, DataType, Error, Operand, Plan, Tensor, Tiling};
use fastrpc_idl::VECTOR_BYTES;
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

/// A [`Task`] that borrows its operands. A [`Program`](crate::Program) has hundreds, and allocating for each would be a third of the time to send it.
#[derive(Clone, Copy)]
pub struct TaskRef<'a> {
    pub(crate) plan: &'a Plan,
    pub(crate) inputs: &'a [Operand<'a>],
    pub(crate) outputs: &'a [Operand<'a>],
}

impl<'a> From<&'a Task<'a>> for TaskRef<'a> {
    fn from(Task { plan, inputs, outputs }: &'a Task<'a>) -> Self {
        Self { plan, inputs, outputs }
    }
}

const WILD_SCALES: &str = "a scale of its weights is not finite, or is beyond the fp16 that tiles keep it in";

/// A session's own buffers. They grow to fit.
#[derive(Default)]
pub(crate) struct Scratch {
    /// For what one step of a plan hands to the next.
    steps: Option<Buffer>,
    /// For weights that have to be tiled as they are used.
    tiles: Option<Buffer>,
    /// For a session on several NPUs.
    pub board: Option<Board>,
}

/// Makes `buffer` hold at least `bytes`.
fn grow(team: &Arc<Team>, buffer: &mut Option<Buffer>, bytes: usize) -> Result<(), Error> {
    if buffer.as_ref().map_or(0, Buffer::len) < bytes {
        // The old one is freed first, to make room. Its bytes are not kept.
        *buffer = None;
        *buffer = Some(Buffer::new(team, bytes)?);
    }
    Ok(())
}

/// An operand that has been checked against its plan and its buffer.
#[derive(Clone, Copy)]
pub(crate) struct Located<'a> {
    pub buffer: &'a Buffer,
    pub placement: Placement,
    /// The bytes that it takes from its offset on. In tiles those are all of its tiling's.
    stored: usize,
    /// Whether it is weights whose type has tiles, but is not whole stripes of any.
    lacks_tiles: bool,
}

/// Sends `tasks`, and does not wait for the last batches.
///
/// Quantised weights that are flat, or are a view that cuts through stripes, are tiled into `scratch` on the way. Float weights
/// are read as they lie. A task is unfit if a result overlaps another operand, or if its weights have a scale that tiles cannot
/// hold. At such a task, it sends those before it and fails with `Error::Unfit`.
pub(crate) fn submit(team: &Arc<Team>, scratch: &mut Scratch, tasks: &[TaskRef]) -> Result<(), Error> {
    // Check all tasks before any is sent, and learn what memory of its own the session needs for them.
    let mut located = Vec::with_capacity(tasks.iter().map(TaskRef::operand_count).sum());
    let mut most_scratch_bytes = 0;
    let mut most_tile_bytes = 0;
    for task in tasks {
        let first = located.len();
        task.locate(|buffer| buffer.belongs_to(team), &mut located)?;
        let tile_bytes = task.untiled(&located[first..]).map(|(_, tiling)| tile_room(tiling)).sum();
        most_scratch_bytes = most_scratch_bytes.max(task.plan.scratch_bytes);
        most_tile_bytes = most_tile_bytes.max(tile_bytes);
    }
    grow(team, &mut scratch.steps, most_scratch_bytes)?;
    grow(team, &mut scratch.tiles, most_tile_bytes)?;

    let links = team.links()?;
    let board = (links.len() > 1).then(|| Board::of(&mut scratch.board, &links)).transpose()?;
    let mut batch = Batch::new(&links, board, tasks);
    let mut rest = &mut located[..];
    for (number, task) in tasks.iter().enumerate() {
        let operands = rest.split_off_mut(..task.operand_count()).expect("each operand is located");
        if task.plan.steps.is_empty() {
            continue;
        }
        let refuse = |batch: &mut Batch, reason| {
            batch.send()?;
            Err(Error::Unfit { task: number, place: task.plan.to_string(), reason })
        };
        if task.writes_over_an_operand(operands) {
            return refuse(&mut batch, "a result overlaps another operand");
        }
        if task.inputs.iter().any(Operand::has_wild_scales) {
            return refuse(&mut batch, WILD_SCALES);
        }
        // Tile the weights that lack tiles into the scratch, one after another, and bind the task to those copies.
        let mut offset = 0;
        for (index, tiling) in Vec::from_iter(task.untiled(operands)) {
            // The CPU is about to read these weights, and to write the scratch. Those accesses wait only for tasks that have
            // been sent.
            batch.send()?;
            let buffer = scratch.tiles.as_ref().expect("it has grown");
            let placement = repack(buffer, offset, tiling, &task.plan.inputs[index], &task.inputs[index])?;
            // The operand is the whole tiled tensor, so its view starts at 0.
            if buffer.tiled(offset, tiling, 0).has_wild_scales() {
                return refuse(&mut batch, WILD_SCALES);
            }
            // The reports of a session's NPUs are joined, and this figure is taken from the first.
            links[0].note(|report| report.repacked_bytes += placement.extent);
            operands[index] = Located { buffer, placement, stored: tiling.bytes(), lacks_tiles: false };
            offset += tile_room(tiling);
        }
        task.plan.groups().try_for_each(|group| batch.push(number, group, operands, scratch.steps.as_ref()))?;
    }
    batch.send()
}

/// The scratch that some weights take once they are tiled, up to where the next may start.
fn tile_room(tiling: Tiling) -> usize {
    tiling.bytes().next_multiple_of(VECTOR_BYTES)
}

impl<'a> TaskRef<'a> {
    /// Whether the DSP will take its operands as they are. Otherwise it may turn out [unfit](Error::Unfit).
    pub fn is_ready(&self) -> bool {
        let mut located = Vec::new();
        self.locate(|_| true, &mut located).is_ok()
            && !self.writes_over_an_operand(&located)
            && !self.inputs.iter().any(Operand::has_wild_scales)
            && self.untiled(&located).next().is_none()
    }

    fn operand_count(&self) -> usize {
        self.inputs.len() + self.outputs.len()
    }

    /// Checks that each operand is in a buffer that `is_own`, and holds the tensor that the plan expects. Appends the inputs to
    /// `located`, and then the outputs.
    pub(crate) fn locate(&self, is_own: impl Fn(&Buffer) -> bool, located: &mut Vec<Located<'a>>) -> Result<(), Error> {
        let plan = self.plan;
        let invalid = |problem: String| Error::Invalid(format!("{plan}: {problem}"));
        let mut index = 0;
        for (role, expected, given) in [("inputs", &plan.inputs, self.inputs), ("outputs", &plan.outputs, self.outputs)]
        {
            if expected.len() != given.len() {
                return Err(invalid(format!("it takes {} {role}, not {}", expected.len(), given.len())));
            }
            for (tensor, operand) in expected.iter().zip(given) {
                if !is_own(operand.buffer) {
                    return Err(invalid(format!("{tensor} is in another session's buffer")));
                }
                located.push(Located::new(plan, index, tensor, operand).map_err(invalid)?);
                index += 1;
            }
        }
        Ok(())
    }

    /// Whether an output shares a byte with another operand, in a way that the plan does not allow.
    ///
    /// `located` has the inputs and then the outputs, and every index here counts through both. A region is not examined, since
    /// the compiler has kept its operands apart.
    fn writes_over_an_operand(&self, located: &[Located]) -> bool {
        let Self { plan, inputs, outputs } = self;
        let operand = |index: usize| inputs.get(index).unwrap_or_else(|| &outputs[index - inputs.len()]);
        let bytes = |index: usize| operand(index).offset..operand(index).offset + located[index].stored;
        let placed = |index: usize| {
            // Tiles count as one run of bytes.
            let tensor = match operand(index).tiled {
                Some(_) => Tensor::contiguous(DataType::I8, [located[index].stored, 1, 1, 1]),
                None => *plan.inputs.get(index).unwrap_or_else(|| &plan.outputs[index - inputs.len()]),
            };
            Placed { tensor, offset: operand(index).offset }
        };
        let clash = |output: usize, other: usize| {
            // Nearly all pairs are told apart by their ends alone.
            let are_near = std::ptr::eq(located[output].buffer, located[other].buffer)
                && bytes(output).start < bytes(other).end
                && bytes(other).start < bytes(output).end;
            // An output may lie over an input that has been read in full by then, or exactly on one if the op works in place.
            let is_allowed = || {
                let is_in_place = plan.works_in_place && placed(other).coincides_with(&placed(output));
                other < inputs.len() && (plan.has_read(other) || is_in_place)
            };
            are_near && !is_allowed() && placed(other).overlaps(&placed(output))
        };
        !plan.is_region() && (inputs.len()..located.len()).any(|output| (0..output).any(|other| clash(output, other)))
    }

    /// The inputs that have yet to be put into tiles, each as its index with the tiling for that.
    fn untiled(&self, located: &[Located]) -> impl Iterator<Item = (usize, Tiling)> {
        let inputs = self.plan.inputs.iter().zip(located).enumerate();
        inputs.filter(|(_, (_, located))| located.lacks_tiles).filter_map(|(index, (tensor, _))| {
            Some((index, Tiling::of(&Tensor::contiguous(tensor.data_type, tensor.shape))?))
        })
    }
}

impl<'a> Located<'a> {
    /// Locates a plan's operand, or says why it cannot hold its `tensor`. `index` counts the inputs and then the outputs.
    fn new(plan: &Plan, index: usize, tensor: &Tensor, operand: &Operand<'a>) -> Result<Self, String> {
        let Operand { buffer, offset, tiled } = *operand;
        let flat = Placement::flat(offset, tensor);
        let is_weights = tensor.data_type.tiles().is_some() && plan.takes_tiles(index);
        // The bytes that it takes in its buffer. For a view of tiles, those are all of its tiling's.
        let stored = match tiled {
            None => flat.extent,
            // A plan with no steps reads nothing, so its operands may be in any form.
            Some(_) if !plan.steps.is_empty() && !plan.takes_tiles(index) => {
                return Err(format!("{tensor} is in tiles, which only weights may be"));
            }
            Some((tiling, view_offset)) if tiling.holds(tensor, view_offset) => tiling.bytes(),
            Some((_, view_offset)) => return Err(format!("{tensor} at {view_offset} is no view of its tiling")),
        };
        if offset.saturating_add(stored) > buffer.len() {
            return Err(format!("{tensor} needs {stored} bytes at {offset}, but its buffer has {}", buffer.len()));
        }
        // Quantised weights that are flat, or are a view that cuts through stripes, get no place in tiles here. `submit` tiles
        // them.
        let tiles = tiled.filter(|_| is_weights).and_then(|(tiling, start)| tiling.place(offset, tensor, start));
        Ok(Self { buffer, placement: tiles.unwrap_or(flat), stored, lacks_tiles: is_weights && tiles.is_none() })
    }
}

/// Tiles an operand, which holds `tensor`, into `buffer` at `offset`. It gives the place of the new tiles.
fn repack(
    buffer: &Buffer,
    offset: usize,
    tiling: Tiling,
    tensor: &Tensor,
    operand: &Operand,
) -> Result<Placement, Error> {
    operand.buffer.read(|bytes| {
        let mut source = &bytes[operand.offset..];
        let mut untiled = Vec::new();
        // A view that cuts through another tensor's tiles is first read back into its original bytes.
        if let Some((parent, view_offset)) = operand.tiled {
            untiled.resize(tensor.extent(), 0);
            parent.read(source, view_offset, &mut untiled)?;
            source = &untiled;
        }
        buffer.write(|storage| tiling.gather(&mut storage[offset..], tensor, source));
        Ok(())
    })?;
    let packed = Tensor::contiguous(tensor.data_type, tensor.shape);
    let view_offset = 0;
    Ok(tiling.place(offset, &packed, view_offset).expect("a whole tensor is a plain view of itself"))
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
        // The oldest chips lack a queue or half of HMX.
        let library = htp_libs::LIBRARIES.iter().min_by_key(|library| library.version.abs_diff(73)).unwrap();
        let chip = format!("v{}", library.version).parse().unwrap();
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
                Arc::make_mut(&mut bad.steps[0].params)[word] = value;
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
