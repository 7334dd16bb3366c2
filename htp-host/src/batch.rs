//! Batches: the steps that go to the DSP in one request.
//!
//! [`Batch::push`] binds a group of steps to memory, and writes its descriptors for each DSP process that has a share in it.
//! A batch is sent when its tables are full, when the DSP can reach no more buffers, or on [`Batch::send`].

use crate::link::{Access, Board, Link, Memory, NextUses, Origin, Tables};
use crate::plan::{Source, Step, Subtensor};
use crate::task::Located;
use crate::tiling::Placement;
use crate::{Buffer, DataType, Error, Plan, TaskRef, Tensor};
use bytemuck::Zeroable;
use fastrpc_idl::batch::{
    MAX_BUFFERS, MAX_MAPPINGS, MAX_OPS, MAX_TENSORS, MAX_WORDS, OpDesc, Opcode, TensorDesc, VTCM_BUFFER, WORDS_BUFFER,
    flags,
};
use fastrpc_idl::fence::Membership;
use fastrpc_idl::{TileFormat, VECTOR_BYTES};
use rustc_hash::FxHashMap;
use std::sync::Arc;

/// The ops that a step may add beside itself: a barrier, and before each of the two an op that drops mappings.
const EXTRA_OPS: usize = 3;
/// The ops that end a batch: a barrier, and before it an op that drops mappings.
const LAST_OPS: usize = 2;
/// The words that name one buffer in an op that drops mappings.
const WORDS_PER_MAPPING: usize = 2;
/// The words that may be needed to drop every mapping that the DSP has as a batch starts.
const EXTRA_WORDS: usize = WORDS_PER_MAPPING * MAX_MAPPINGS;
const WORD_BYTES: usize = size_of::<u32>();

/// The kind of memory that a tensor is in.
#[derive(Clone, Copy)]
enum Place<'a> {
    Buffer(&'a Buffer),
    /// Among the batch's words.
    Constants,
    Vtcm,
}

/// A tensor that has been bound to memory.
#[derive(Clone, Copy)]
struct Bound<'a> {
    /// Its type and shape. Memory that is only bytes has none.
    tensor: Option<&'a Tensor>,
    place: Place<'a>,
    placement: Placement,
    written: bool,
}

impl<'a> Bound<'a> {
    fn bytes(len: usize, place: Place<'a>) -> Self {
        // The only buffer that is bound as bytes is the scratch.
        let written = matches!(place, Place::Buffer(_));
        Self { tensor: None, place, placement: Placement { offset: 0, extent: len, strides: [len; 3] }, written }
    }

    fn buffer(&self) -> Option<&'a Buffer> {
        if let Place::Buffer(buffer) = self.place { Some(buffer) } else { None }
    }

    /// Narrows the tensor to a part of it: another tensor that starts `skipped` bytes into this one.
    fn through(self, subtensor: &'a Subtensor) -> Self {
        let Subtensor { source, ref tensor, skipped, .. } = *subtensor;
        let is_tiled = matches!(source, Source::Weights(_)) && tensor.data_type.tiles().is_some();
        if !is_tiled {
            let placement = Placement::flat(self.placement.offset + skipped, tensor);
            // An extent of 0 lets the DSP touch none of its bytes.
            let extent = if subtensor.is_shape_only { 0 } else { placement.extent };
            return Self { tensor: Some(tensor), placement: Placement { extent, ..placement }, ..self };
        }

        // The subtensor counts untiled bytes, but tiles can be skipped only by whole stripes. The tensor's `strides[1]` is an
        // untiled row's bytes, and the placement's `strides[0]` a tiled stripe's.
        let Placement { offset, extent, strides } = self.placement;
        let untiled_stripe_bytes = (TileFormat::ROWS * tensor.strides[1]).max(1);
        let skipped = skipped / untiled_stripe_bytes * strides[0];
        let placement = Placement { offset: offset + skipped, extent: extent - skipped, strides };
        Self { tensor: Some(tensor), placement, ..self }
    }
}

/// The memory that the steps of one task are bound to.
#[derive(Clone, Copy)]
struct Binding<'a, 'b> {
    plan: &'a Plan,
    /// Its inputs, and then its outputs.
    operands: &'b [Located<'a>],
    scratch: Option<&'a Buffer>,
}

impl<'a> Binding<'a, '_> {
    /// Finds the memory of one of a step's tensors. Outputs and the scratch count as written.
    fn bind(&self, source: Source) -> Bound<'a> {
        let plan = self.plan;
        let operand = |index: usize, tensor: &'a Tensor, written: bool| {
            let Located { buffer, placement, .. } = self.operands[index];
            Bound { tensor: Some(tensor), place: Place::Buffer(buffer), placement, written }
        };
        match source {
            Source::Input(index) | Source::Weights(index) => operand(index, &plan.inputs[index], false),
            Source::Output(index) => operand(plan.inputs.len() + index, &plan.outputs[index], true),
            // The scratch is absent only if the plan needs none of it. The constants then stand in as the place of no bytes.
            Source::Scratch => Bound::bytes(plan.scratch_bytes, self.scratch.map_or(Place::Constants, Place::Buffer)),
            Source::Constants => Bound::bytes(WORD_BYTES * plan.constants.len(), Place::Constants),
            // VTCM is bound as no bytes at its start. A `Source::Subtensor`, which is part of another source, then gives a
            // tensor its offset and its extent.
            Source::Vtcm => Bound::bytes(0, Place::Vtcm),
            Source::Subtensor(index) => self.bind(plan.subtensors[index].source).through(&plan.subtensors[index]),
        }
    }
}

/// A product whose weights may be fetched before it starts.
struct EarlyProduct {
    /// Its index among the ops.
    op: usize,
    /// Where the ring that receives its weights starts in VTCM.
    ring_start: usize,
}

/// A run of ops during which weights may stream into one ring.
#[derive(Clone, Copy)]
struct FeedRun {
    ring_start: usize,
    ring_bytes: u32,
    /// The index after that of the run's last product.
    end: usize,
}

/// One process's part of a batch.
#[derive(Default)]
struct Part {
    tables: Tables,
    /// Where each list of words is in the table, by its address. Tasks with one plan thus share them.
    words: FxHashMap<*const [u32], u32>,
    early_products: Vec<EarlyProduct>,
    /// The indices of the ops that [need DMA first](Step::needs_dma_first).
    urgent_ops: Vec<usize>,
}

impl Part {
    /// Reserves room for so many tasks, so that the tables are seldom copied as they grow. The sizes are only estimates.
    fn reserve(&mut self, tasks: usize) {
        const TENSORS_PER_TASK: usize = 8;
        /// A product is one op, and its fallback another.
        const OPS_PER_TASK: usize = 2;
        let ops = MAX_OPS.min(OPS_PER_TASK * tasks);
        self.tables.ops.reserve(ops);
        // This table has an entry for each op, which names the task that the op is for.
        self.tables.tasks.reserve(ops);
        self.tables.tensors.reserve(MAX_TENSORS.min(TENSORS_PER_TASK * tasks));
    }

    /// Adds a list of words unless it is in the table already, and gives the index of its first.
    fn add_words(&mut self, words: &[u32]) -> u32 {
        *self.words.entry(words).or_insert_with(|| {
            self.tables.words.extend(words);
            (self.tables.words.len() - words.len()) as u32
        })
    }

    /// Adds a buffer unless it is in the table already, and gives its index.
    fn add_buffer(&mut self, memory: &Memory) -> u32 {
        let buffers = &mut self.tables.buffers;
        if let Some(index) = buffers.iter().position(|&known| known == memory.desc) {
            return index as u32;
        }
        buffers.push(memory.desc);
        buffers.len() as u32 - 1
    }

    /// Adds a tensor's descriptor. What lies within a buffer fits in 32 bits.
    ///
    /// `constants` are its plan's. If the tensor lies among them, they are added to the batch's table of 32-bit words, which
    /// then serves as its buffer. Memory that has no type and shape is described as one row of I8.
    fn add_tensor(&mut self, Bound { tensor, place, placement, .. }: Bound, constants: &[u32]) {
        let (buffer, start) = match place {
            Place::Buffer(buffer) => (self.add_buffer(&buffer.memory), 0),
            Place::Constants => (WORDS_BUFFER, WORD_BYTES as u32 * self.add_words(constants)),
            Place::Vtcm => (VTCM_BUFFER, 0),
        };
        let offset = start + placement.offset as u32;
        let as_bytes = (DataType::I8, [placement.extent, 1, 1, 1]);
        let (data_type, shape) = tensor.map_or(as_bytes, |tensor| (tensor.data_type, tensor.shape));
        self.tables.tensors.push(TensorDesc {
            buffer,
            offset,
            extent: placement.extent as u32,
            data_type: data_type as u32,
            shape: shape.map(|size| size as u32),
            strides: placement.strides.map(|stride| stride as u32),
        });
    }

    /// Whether the tables can take a group of steps, at the worst.
    ///
    /// The group uses `new_buffers` buffers, and `new_words` words of parameters and constants. The worst is that none of those
    /// is in the tables yet, and that each step also needs a barrier and ops that drop mappings. `LAST_OPS` stay free for the
    /// barrier that ends the batch, and an op that drops mappings before it.
    fn has_room(&self, group: &[Step], new_buffers: usize, new_words: usize) -> bool {
        let Tables { buffers, tensors, ops, words, .. } = &self.tables;
        let new_ops = group.len() * (1 + EXTRA_OPS) + LAST_OPS;
        let new_tensors: usize = group.iter().map(|step| step.tensors.len()).sum();
        // An op that drops mappings names them in words. At most, those are all that the DSP had as the batch started, and each
        // of the group's buffers once for each step.
        let unmap_words = EXTRA_WORDS + WORDS_PER_MAPPING * new_buffers * group.len();
        ops.len() + new_ops <= MAX_OPS
            && buffers.len() + new_buffers <= MAX_BUFFERS
            && tensors.len() + new_tensors <= MAX_TENSORS
            && words.len() + new_words + unmap_words <= MAX_WORDS
    }

    /// Decides, for each op, which later products' weights the feed may start to fetch as that op starts.
    ///
    /// A product's weights can come early if all ops up to it keep out of its ring, none of them is a product that cannot be
    /// fetched early or has another ring, and none drops a mapping. Such a stretch of ops is a `FeedRun`.
    ///
    /// It sets each op's `ahead`: the weights of the products before that index may be fetched, so 0 allows none.
    fn schedule_early_fetches(&mut self) {
        // Going backwards, each op extends the run of the ops after it, starts another, or leaves none.
        let mut products = self.early_products.iter().rev().peekable();
        let mut run: Option<FeedRun> = None;
        for (index, op) in self.tables.ops.iter_mut().enumerate().rev() {
            // A fallback runs only if HMX's arithmetic would not do for its group, so it does not end a run.
            if op.flags & flags::FALLBACK != 0 {
                continue;
            }
            if let Some(&EarlyProduct { ring_start, .. }) = products.next_if(|product| product.op == index) {
                let shares_ring = run.is_some_and(|run| run.ring_start == ring_start && run.ring_bytes == op.ring);
                if !shares_ring {
                    run = Some(FeedRun { ring_start, ring_bytes: op.ring, end: index + 1 });
                }
            } else if op.opcode == Opcode::Product as u32 || op.opcode == Opcode::Unmap as u32 {
                run = None;
            } else {
                // `area` is the start and the end of the op's VTCM. A ring lies at the end of VTCM.
                let area_end = op.area[1] as usize;
                run = run.filter(|run| area_end <= run.ring_start);
            }
            op.ahead = run.map_or(0, |run| run.end as u32);
        }
        // All threads of these ops wait for the op's own first transfers, which the feed would hold up.
        self.urgent_ops.iter().for_each(|&index| self.tables.ops[index].ahead = 0);
    }
}

/// What a batch remembers of its latest step.
#[derive(Clone, Copy)]
struct LastStep {
    /// The number of its task.
    task: usize,
    /// Whether the first process did it alone.
    is_solo: bool,
}

/// Steps that go to the DSP together.
pub(crate) struct Batch<'a> {
    links: &'a [Arc<Link>],
    /// Present if the links must keep in step.
    board: Option<&'a Board>,
    /// All that is being submitted, in this batch and others.
    tasks: &'a [TaskRef<'a>],
    /// One for each link.
    parts: Vec<Part>,
    /// The buffers that the steps use, each once.
    buffers: Vec<&'a Buffer>,
    /// How many groups have been added.
    groups: usize,
    last: Option<LastStep>,
    // Working room for `push_group`. It is kept, since allocating would be much of the time to send a graph.
    spare_bound: Vec<Bound<'a>>,
    spare_accesses: Vec<Access<'a>>,
}

impl<'a> Batch<'a> {
    /// An empty batch for the processes of `links`, which meet at `board` if there is one. Its steps will be those of `tasks`.
    /// `last` will describe its latest step, and the two spare lists are working room that `push_group` reuses.
    pub fn new(links: &'a [Arc<Link>], board: Option<&'a Board>, tasks: &'a [TaskRef<'a>]) -> Self {
        Self {
            links,
            board,
            tasks,
            parts: links.iter().map(|_| Part::default()).collect(),
            buffers: Vec::new(),
            groups: 0,
            last: None,
            spare_bound: Vec::new(),
            spare_accesses: Vec::new(),
        }
    }

    /// Adds a group of the steps of task `number`, after sending the batch so far if the group might not fit in its tables.
    ///
    /// `operands` are the task's inputs and then its outputs, and `scratch` is for what its steps hand to each other.
    pub fn push(
        &mut self,
        number: usize,
        group: &'a [Step],
        operands: &[Located<'a>],
        scratch: Option<&'a Buffer>,
    ) -> Result<(), Error> {
        // The batch is empty, and may get all the tasks that are left. Each of its parts is the tables for one DSP process.
        if self.last.is_none() {
            for part in &mut self.parts {
                part.reserve(self.tasks.len() - number);
            }
        }
        let binding = Binding { plan: self.tasks[number].plan, operands, scratch };
        match self.push_group(number, group, binding, |step| step.flags) {
            // There is too little IOVA space for all of a region's buffers at once. Its fallbacks need them a few at a time.
            Err(Error::Iova { .. }) if binding.plan.is_region() => self.push_fallbacks(number, group, binding),
            outcome => outcome,
        }
    }

    /// Adds the steps that a region falls back to, when the DSP cannot reach all of its buffers at once. Each needs only its own.
    fn push_fallbacks(&mut self, number: usize, region: &'a [Step], binding: Binding<'a, '_>) -> Result<(), Error> {
        // The failed attempt may have left leases, which would keep their IOVA space.
        for part in &mut self.parts {
            if part.tables.ops.is_empty() {
                *part = Part::default();
            }
        }
        // Each becomes a group of its own, and loses the flag that would have it run only when HMX's arithmetic has failed the
        // region.
        for step in region.iter().filter(|step| step.flags & flags::FALLBACK != 0) {
            self.push_group(number, std::slice::from_ref(step), binding, |_| flags::OPENS_GROUP)?;
        }
        Ok(())
    }

    /// Adds steps of task `number` that must be in one batch, each with the flags that `flags_of` gives it.
    fn push_group(
        &mut self,
        number: usize,
        group: &'a [Step],
        binding: Binding<'a, '_>,
        flags_of: impl Fn(&Step) -> u32,
    ) -> Result<(), Error> {
        // Bind the tensors of all the steps, to learn what memory the group needs. The two lists are reused, to save
        // allocations.
        let mut bound = std::mem::take(&mut self.spare_bound);
        let mut used = std::mem::take(&mut self.spare_accesses);
        let sources = group.iter().flat_map(|step| &step.tensors);
        bound.clear();
        bound.extend(sources.map(|&source| binding.bind(source)));
        self.list_accesses(&bound, &mut used);

        // Whatever can send the batch comes before the group's first descriptor, so that the group is never cut.
        let words = binding.plan.constants.len() + group.iter().map(|step| step.params.len()).sum::<usize>();
        let has_room = |part: &Part| part.has_room(group, used.len(), words);
        // The first link's limit on the groups in a batch stands for all.
        if self.groups >= self.links[0].batch_ops || !self.parts.iter().all(has_room) {
            self.send()?;
        }
        self.lease(number, &used)?;

        // The whole group's memory is leased, but a step needs only its own to be mapped.
        let mut rest = &bound[..];
        for step in group {
            let own = rest.split_off(..step.tensors.len()).expect("each tensor is bound");
            if group.len() > 1 {
                self.list_accesses(own, &mut used);
            }
            self.push_step(number, step, flags_of(step), own, &used)?;
        }

        // Note the buffers, which `send` locks against the CPU's access.
        for buffer in bound.iter().filter_map(Bound::buffer) {
            if !self.buffers.iter().any(|&known| std::ptr::eq(known, buffer)) {
                self.buffers.push(buffer);
            }
        }
        self.groups += 1;
        self.spare_bound = bound;
        self.spare_accesses = used;
        Ok(())
    }

    /// Fills `used` with the board and the memory that some tensors are in, each once.
    fn list_accesses(&self, tensors: &[Bound<'a>], used: &mut Vec<Access<'a>>) {
        used.clear();
        used.extend(self.board.map(|board| Access::write(&board.memory)));
        for tensor in tensors {
            let Some(buffer) = tensor.buffer() else { continue };
            match used.iter_mut().find(|known| std::ptr::eq(known.memory, &buffer.memory)) {
                Some(known) => known.written |= tensor.written,
                None => used.push(Access { memory: &buffer.memory, written: tensor.written }),
            }
        }
    }

    /// Writes a step's descriptors for each process that has a share in it. Its memory must be leased.
    ///
    /// `number` is its task's, `bound` has its tensors, and `used` the memory that must be mapped while it runs. A step's work
    /// is counted in *units*, such as a product's stripes, and each process gets a range of them.
    fn push_step(
        &mut self,
        number: usize,
        step: &'a Step,
        step_flags: u32,
        bound: &[Bound],
        used: &[Access],
    ) -> Result<(), Error> {
        let plan = self.tasks[number].plan;
        let members = self.links.len();
        // Two processes must not write one cache line. If a result starts within a line, the first process does all the units.
        // A step that it does alone is *solo*.
        let aligned = bound.iter().all(|bound| !bound.written || bound.placement.offset % VECTOR_BYTES == 0);
        let split = if aligned { step.split } else { step.split.unaligned() };
        let is_solo = split.is_solo(members);

        // A step may read what another process wrote in the step before, unless one process does both. A fallback needs no
        // barrier, since each process falls back for its own share alone.
        let needs_barrier = self.last.is_some_and(|last| !(last.is_solo && is_solo));
        if needs_barrier && step_flags & flags::FALLBACK == 0 {
            self.wait_for_all(number)?;
        }

        for (member, (link, part)) in self.links.iter().zip(&mut self.parts).enumerate() {
            let units = split.share(member, members);
            if units.is_empty() {
                continue;
            }
            let origin = || Origin { task: number, part: step.part, name: plan.name.clone() };

            // The DSP maps the step's buffers by itself, but must be told which others to drop for them.
            let victims = link.admit(used, || next_uses(&self.tasks[number..]));
            if !victims.is_empty() {
                part.tables.unmap(&victims, origin());
            }

            let first = part.tables.tensors.len() as u32;
            for &tensor in bound {
                part.add_tensor(tensor, &plan.constants);
            }
            // For `schedule_early_fetches`, note whether the op's weights may be fetched before it starts, and whether the feed
            // must leave DMA to it as it starts.
            if step_flags & flags::EARLY != 0 {
                part.early_products.push(EarlyProduct { op: part.tables.ops.len(), ring_start: step.ring.start });
            }
            if step.needs_dma_first {
                part.urgent_ops.push(part.tables.ops.len());
            }
            let op = OpDesc {
                opcode: step.opcode as u32,
                tensors: [first, part.tables.tensors.len() as u32],
                params: part.add_words(&step.params),
                units: [units.start as u32, units.end as u32],
                area: [step.area.start as u32, step.area.end as u32],
                ring: step.ring.len() as u32,
                // `schedule_early_fetches` sets it, once the later ops are known.
                ahead: 0,
                flags: step_flags,
            };
            part.tables.ops.push(op);
            part.tables.tasks.push(origin());
        }
        self.last = Some(LastStep { task: number, is_solo });
        Ok(())
    }

    /// Keeps `used`, the memory of the next group of task `number`, within reach of every process. If there is no IOVA space
    /// for it, the batch so far is sent first, and idle buffers are withdrawn. If that is not enough, it gives `Error::Iova`.
    fn lease(&mut self, number: usize, used: &[Access]) -> Result<(), Error> {
        let mut has_room = true;
        for (link, part) in self.links.iter().zip(&mut self.parts) {
            has_room = has_room && link.try_lease(used, &mut part.tables.leases)?;
        }
        if has_room {
            return Ok(());
        }
        // The buffers of the steps so far can give their IOVA space back only once those have run.
        self.send()?;
        let later = || next_uses(&self.tasks[number..]);
        for (link, part) in self.links.iter().zip(&mut self.parts) {
            link.lease(used, &mut part.tables.leases, later)?;
        }
        Ok(())
    }

    /// Adds a barrier, if there is a board. It counts as part of task `number`.
    pub fn wait_for_all(&mut self, number: usize) -> Result<(), Error> {
        let Some(board) = self.board else { return Ok(()) };
        // Where another op has the range of its work, a barrier has its own number.
        let units = [board.next_barrier(), 0];
        let members = self.links.len() as u32;
        let used = [Access::write(&board.memory)];
        let later = || next_uses(&self.tasks[number..]);
        for ((link, part), member) in self.links.iter().zip(&mut self.parts).zip(0..) {
            let task = Origin { task: number, part: None, name: self.tasks[number].plan.name.clone() };

            // The board is leased and mapped like any other buffer.
            link.lease(&used, &mut part.tables.leases, later)?;
            let victims = link.admit(&used, later);
            if !victims.is_empty() {
                part.tables.unmap(&victims, task.clone());
            }
            // This tells the process where the board is, and which member it is. The link fills in `patience_ms`, the longest
            // wait at a barrier, as it sends the batch.
            part.tables.membership =
                Membership { members, member, buffer: part.add_buffer(&board.memory), patience_ms: 0 };
            part.tables.board = board.downgrade();
            part.tables.ops.push(OpDesc { opcode: Opcode::Barrier as u32, units, ..OpDesc::zeroed() });
            part.tables.tasks.push(task);
        }
        Ok(())
    }

    /// Sends the steps so far, if there are any, and leaves the batch empty.
    pub fn send(&mut self) -> Result<(), Error> {
        let Some(last) = self.last else { return Ok(()) };
        // A batch that has a board ends with a barrier.
        self.wait_for_all(last.task)?;
        self.parts.iter_mut().for_each(Part::schedule_early_fetches);
        let empty = Self::new(self.links, self.board, self.tasks);
        let Self { links, board, parts, mut buffers, .. } = std::mem::replace(self, empty);

        // No bytes may be on loan to the CPU as the DSP starts. All senders lock in one order, so none can deadlock.
        buffers.sort_unstable_by_key(|&buffer| std::ptr::from_ref(buffer));
        let _access: Vec<_> = buffers.iter().map(|buffer| buffer.lock()).collect();

        // Wait for room on every link before any is sent its part. A process that has its part waits at barriers for the
        // others, so the host must not block between two of them.
        if let Some(error) = Error::root(links.iter().filter_map(|link| link.make_room().err())) {
            return Err(error);
        }
        for (link, part) in links.iter().zip(parts) {
            if let Err(error) = link.submit(part.tables) {
                // The members that have their parts would wait in vain for this one.
                if let Some(board) = board {
                    board.cancel();
                }
                return Err(error);
            }
        }
        Ok(())
    }
}

/// Finds for each buffer, by its file descriptor, the index of the first of `tasks` that uses it.
fn next_uses(tasks: &[TaskRef]) -> NextUses {
    let mut uses = NextUses::default();
    for (index, task) in tasks.iter().enumerate() {
        for operand in task.inputs.iter().chain(task.outputs) {
            uses.entry(operand.buffer.memory.desc.fd).or_insert(index);
        }
    }
    uses
}
