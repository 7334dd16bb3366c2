//! Writes the descriptors of steps, for each DSP process that has a share in them, and sends them in batches.

use crate::link::{Board, Link, Memory, NextUses, Tables};
use crate::plan::{Source, Step};
use crate::tiling::Placement;
use crate::{Buffer, DataType, Error, Task, Tensor};
use fastrpc_idl::VECTOR_BYTES;
use fastrpc_idl::batch::{
    MAX_BUFFERS, MAX_MAPPINGS, MAX_OP_TENSORS, MAX_OPS, MAX_TENSORS, MAX_WORDS, OpDesc, Opcode, TensorDesc,
    WORDS_BUFFER,
};
use fastrpc_idl::fence::Seat;
use std::collections::HashMap;
use std::sync::Arc;

/// What a step may add beside itself: two barriers and an op that drops mappings, with its list.
const EXTRA_OPS: usize = 3;
const EXTRA_WORDS: usize = 2 * MAX_MAPPINGS;

/// A tensor in its place. Without a buffer, that is among the batch's words.
#[derive(Clone, Copy)]
struct Bound<'a> {
    tensor: Tensor,
    buffer: Option<&'a Buffer>,
    placement: Placement,
    written: bool,
}

impl<'a> Bound<'a> {
    fn flat(tensor: Tensor, buffer: Option<&'a Buffer>, offset: usize) -> Self {
        Self { tensor, buffer, placement: Placement::flat(offset, &tensor), written: buffer.is_some() }
    }

    fn bytes(len: usize, buffer: Option<&'a Buffer>) -> Self {
        Self::flat(Tensor::contiguous(DataType::I8, [len, 1, 1, 1]), buffer, 0)
    }
}

/// One process's part of a batch.
#[derive(Default)]
struct Part {
    tables: Tables,
    /// Where each list of words is in the table, by its address. Tasks with one plan thus share them.
    words: HashMap<*const [u32], u32>,
}

impl Part {
    fn words(&mut self, words: &[u32]) -> u32 {
        *self.words.entry(words).or_insert_with(|| {
            self.tables.words.extend(words);
            (self.tables.words.len() - words.len()) as u32
        })
    }

    fn buffer(&mut self, memory: &Memory) -> u32 {
        let buffers = &mut self.tables.buffers;
        buffers.iter().position(|&known| known == memory.desc).unwrap_or_else(|| {
            buffers.push(memory.desc);
            buffers.len() - 1
        }) as u32
    }

    /// Adds a tensor's descriptor. What lies within a buffer fits in 32 bits.
    fn tensor(&mut self, Bound { tensor, buffer, placement, .. }: Bound, constants: &[u32]) {
        let (buffer, offset) = match buffer {
            Some(buffer) => (self.buffer(&buffer.memory), placement.offset as u32),
            None => (WORDS_BUFFER, 4 * self.words(constants)),
        };
        self.tables.tensors.push(TensorDesc {
            buffer,
            offset,
            extent: placement.extent as u32,
            data_type: tensor.data_type as u32,
            shape: tensor.shape.map(|size| size as u32),
            strides: placement.strides.map(|stride| stride as u32),
        });
    }

    fn has_room(&self, words: usize) -> bool {
        let Tables { buffers, tensors, ops, words: used, .. } = &self.tables;
        ops.len() + EXTRA_OPS < MAX_OPS
            && buffers.len() + MAX_OP_TENSORS < MAX_BUFFERS
            && tensors.len() + MAX_OP_TENSORS <= MAX_TENSORS
            && used.len() + words + EXTRA_WORDS <= MAX_WORDS
    }
}

/// Steps that go to the DSP together.
pub(crate) struct Batch<'a> {
    links: &'a [Arc<Link>],
    /// Present if the links must keep in step.
    board: Option<&'a Board>,
    /// All that is being submitted, in this batch and others.
    tasks: &'a [Task<'a>],
    parts: Vec<Part>,
    buffers: Vec<&'a Buffer>,
    steps: usize,
    /// The last step's task, and whether the first process did it alone.
    last: Option<(usize, bool)>,
}

impl<'a> Batch<'a> {
    pub fn new(links: &'a [Arc<Link>], board: Option<&'a Board>, tasks: &'a [Task<'a>]) -> Self {
        let parts = links.iter().map(|_| Part::default()).collect();
        Self { links, board, tasks, parts, buffers: Vec::new(), steps: 0, last: None }
    }

    /// Adds a step of a task, after sending the others if it might not fit.
    pub fn push(
        &mut self,
        number: usize,
        step: &'a Step,
        inputs: &[(&'a Buffer, Placement)],
        scratch: Option<&'a Buffer>,
    ) -> Result<(), Error> {
        let (Task { plan, outputs, .. }, members) = (&self.tasks[number], self.links.len());
        let words = step.params.len() + plan.constants.len();
        if self.steps >= self.links[0].batch_ops || !self.parts.iter().all(|part| part.has_room(words)) {
            self.send()?;
        }
        let bind = |source: &Source| match *source {
            Source::Input(index) | Source::Weights(index) => {
                let (buffer, placement) = inputs[index];
                Bound { tensor: plan.inputs[index], buffer: Some(buffer), placement, written: false }
            }
            Source::Output(index) => {
                Bound::flat(plan.outputs[index], Some(outputs[index].buffer), outputs[index].offset)
            }
            Source::Scratch => Bound::bytes(plan.scratch_bytes, scratch),
            Source::Constants => Bound::bytes(4 * plan.constants.len(), None),
        };
        let bound: Vec<_> = step.tensors.iter().map(bind).collect();
        let used = bound.iter().filter_map(|bound| Some((&bound.buffer?.memory, bound.written)));
        let used: Vec<_> = used.chain(self.board.map(|board| (&board.memory, true))).collect();
        self.lease(number, &used)?;

        let aligned = bound.iter().all(|bound| !bound.written || bound.placement.offset % VECTOR_BYTES == 0);
        let split = if aligned { step.split } else { step.split.unaligned() };
        let solo = split.is_solo(members);
        if self.last.is_some_and(|(_, was_solo)| !(was_solo && solo)) {
            self.wait_for_all(number)?;
        }

        for (member, (link, part)) in self.links.iter().zip(&mut self.parts).enumerate() {
            let units = split.share(member, members);
            if units.is_empty() {
                continue;
            }
            let victims = link.admit(&used, || next_uses(&self.tasks[number..]));
            if !victims.is_empty() {
                part.tables.unmap(&victims, (number, plan.name.clone()));
            }
            let first = part.tables.tensors.len() as u32;
            bound.iter().for_each(|&bound| part.tensor(bound, &plan.constants));
            let (tensors, params) = ([first, part.tables.tensors.len() as u32], part.words(&step.params));
            let units = [units.start as u32, units.end as u32];
            part.tables.ops.push(OpDesc { opcode: step.opcode as u32, tensors, params, units, vtcm: step.vtcm as u32 });
            part.tables.tasks.push((number, plan.name.clone()));
        }
        for buffer in bound.iter().filter_map(|bound| bound.buffer) {
            if !self.buffers.iter().any(|&known| std::ptr::eq(known, buffer)) {
                self.buffers.push(buffer);
            }
        }
        (self.steps, self.last) = (self.steps + 1, Some((number, solo)));
        Ok(())
    }

    /// Keeps the memory of a task's next step within reach of every process.
    fn lease(&mut self, number: usize, used: &[(&Memory, bool)]) -> Result<(), Error> {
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
        let mut members = self.links.iter().zip(&mut self.parts);
        members.try_for_each(|(link, part)| link.lease(used, &mut part.tables.leases, later))
    }

    /// Adds a barrier, if there is a board. It counts as part of that task.
    pub fn wait_for_all(&mut self, number: usize) -> Result<(), Error> {
        let Some(board) = self.board else { return Ok(()) };
        let (units, members) = ([board.next_barrier(), 0], self.links.len() as u32);
        for ((link, part), member) in self.links.iter().zip(&mut self.parts).zip(0..) {
            let task = (number, self.tasks[number].plan.name.clone());
            let (used, later) = ([(&board.memory, true)], || next_uses(&self.tasks[number..]));
            link.lease(&used, &mut part.tables.leases, later)?;
            let victims = link.admit(&used, later);
            if !victims.is_empty() {
                part.tables.unmap(&victims, task.clone());
            }
            part.tables.seat = Seat { members, member, buffer: part.buffer(&board.memory), patience_ms: 0 };
            part.tables.board = board.downgrade();
            part.tables.ops.push(OpDesc { opcode: Opcode::Barrier as u32, tensors: [0; 2], params: 0, units, vtcm: 0 });
            part.tables.tasks.push(task);
        }
        Ok(())
    }

    /// Sends what there is, and starts afresh.
    pub fn send(&mut self) -> Result<(), Error> {
        let Some((number, _)) = self.last else { return Ok(()) };
        self.wait_for_all(number)?;
        let Self { links, board, parts, mut buffers, .. } =
            std::mem::replace(self, Self::new(self.links, self.board, self.tasks));
        buffers.sort_unstable_by_key(|&buffer| std::ptr::from_ref(buffer));
        let _access: Vec<_> = buffers.iter().map(|buffer| buffer.lock()).collect();
        // Once one member has its part, it waits for the others, so nothing may then wait for it.
        Error::root(links.iter().filter_map(|link| link.make_room().err())).map_or(Ok(()), Err)?;
        let sent = links.iter().zip(parts).try_for_each(|(link, part)| link.submit(part.tables));
        sent.inspect_err(|_| board.iter().for_each(|board| board.cancel()))
    }
}

/// For each buffer, by its descriptor, the first of `tasks` that uses it.
fn next_uses(tasks: &[Task]) -> NextUses {
    let uses = tasks.iter().enumerate().rev().flat_map(|(at, task)| {
        task.inputs.iter().chain(&task.outputs).map(move |operand| (operand.buffer.memory.desc.fd, at))
    });
    uses.collect()
}
