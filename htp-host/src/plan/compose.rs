//! Joins plans into that of a region. Each keeps its steps, which then have subtensors for their operands.

use super::{Plan, Source, Split, Step};
use crate::{DataType, Tensor};
use fastrpc_idl::VECTOR_BYTES;
use fastrpc_idl::batch::{Opcode, flags};
use std::sync::Arc;

/// A tensor within some memory of a plan's.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Subtensor {
    pub source: Source,
    pub tensor: Tensor,
    /// The bytes before it, as the source would lie if it were flat. In tiles they must be whole stripes.
    pub skipped: usize,
    /// Set if its step only looks at its shape.
    pub is_shape_only: bool,
}

impl Subtensor {
    pub(super) fn new(source: Source, skipped: usize, tensor: Tensor) -> Self {
        Self { source, tensor, skipped, is_shape_only: false }
    }

    pub fn input(index: usize, skipped: usize, tensor: Tensor) -> Self {
        Self::new(Source::Input(index), skipped, tensor)
    }

    pub fn output(index: usize, skipped: usize, tensor: Tensor) -> Self {
        Self::new(Source::Output(index), skipped, tensor)
    }

    pub fn scratch(skipped: usize, tensor: Tensor) -> Self {
        Self::new(Source::Scratch, skipped, tensor)
    }

    pub fn resident(skipped: usize, tensor: Tensor) -> Self {
        Self::new(Source::Vtcm, skipped, tensor)
    }

    /// Whether it is in VTCM, from the start of a vector on.
    pub fn is_resident(&self) -> bool {
        self.source == Source::Vtcm && self.skipped.is_multiple_of(VECTOR_BYTES)
    }

    /// Makes a subtensor for a step that needs only a tensor's shape. It counts as lying at the start of VTCM.
    pub fn shape_only(tensor: Tensor) -> Self {
        Self { is_shape_only: true, ..Self::resident(0, tensor) }
    }
}

/// One use of a plan within a region.
pub(crate) struct Call<'a> {
    pub plan: &'a Arc<Plan>,
    pub inputs: &'a [Subtensor],
    pub outputs: &'a [Subtensor],
    /// Tensors that follow each step's own.
    pub extras: &'a [Subtensor],
    /// The vector of VTCM at which its area starts.
    pub base: usize,
    /// The vectors of the ring that its weights arrive in, if that is not of the plan's own size.
    pub ring: Option<usize>,
    /// [`flags::FALLBACK`], [`flags::AWAITS_MOVES`] or none.
    pub flags: u32,
    /// The part of the region that its time counts for.
    pub part: usize,
}

/// The plan of a region, in the making.
pub(crate) struct Composer {
    plan: Plan,
    /// The vectors of VTCM that there are.
    vtcm: usize,
    /// Where the scratch of single plans starts.
    scratch_start: usize,
    /// The plans whose constants have been taken over, and where those are.
    constants: Vec<(Arc<Plan>, usize)>,
    /// Whether the next step is the first of a group.
    opens_group: bool,
}

impl Composer {
    /// Starts the plan of a region that has `vtcm` vectors. The first `scratch_bytes` of the scratch are the caller's.
    pub fn new(name: String, [inputs, outputs]: [Vec<Tensor>; 2], scratch_bytes: usize, vtcm: usize) -> Self {
        let plan = Plan { scratch_bytes, is_region: true, ..Plan::empty(name.into(), inputs, outputs) };
        Self { plan, vtcm, scratch_start: scratch_bytes, constants: Vec::new(), opens_group: true }
    }

    /// Makes the next step the first of a group.
    pub fn open_group(&mut self) {
        self.opens_group = true;
    }

    /// Adds a plan's steps to the region's, with their operands where `call` says that they lie, and its `extras` after each
    /// step's own. The region has a fallback of its own, so the plan's is left out.
    pub fn call(&mut self, call: &Call) {
        let Call { plan, inputs, outputs, extras, base, ring, flags: call_flags, part } = *call;
        let is_fallback = call_flags & flags::FALLBACK != 0;
        self.plan.hmx |= plan.hmx && !is_fallback;
        // The plans run one after another, so all can use the same scratch.
        self.plan.scratch_bytes = self.plan.scratch_bytes.max(self.scratch_start + plan.scratch_bytes);
        let bytes = |len: usize| Tensor::contiguous(DataType::I8, [len, 1, 1, 1]);
        for step in plan.steps.iter().filter(|step| step.flags & flags::FALLBACK == 0) {
            // Find where each of the step's tensors lies in the region's memory.
            let mut subtensors = Vec::from_iter(step.tensors.iter().map(|&source| match source {
                Source::Input(index) => inputs[index],
                Source::Weights(index) => match inputs[index].source {
                    Source::Input(outer) => Subtensor { source: Source::Weights(outer), ..inputs[index] },
                    _ => inputs[index],
                },
                Source::Output(index) => outputs[index],
                Source::Scratch => Subtensor::scratch(self.scratch_start, bytes(plan.scratch_bytes)),
                Source::Constants => Subtensor::new(
                    Source::Constants,
                    self.constants_of(plan),
                    bytes(size_of::<u32>() * plan.constants.len()),
                ),
                _ => unreachable!("no op that is cut along its tokens has {source:?}"),
            }));
            subtensors.extend(extras);

            // Its area moves up to `base`, and its ring ends where the region's VTCM does. Of its own flags it keeps only
            // `EARLY`, which lets the feed fetch its weights ahead. `part` says which of the region's groups its time counts
            // for.
            let ring = if step.ring.is_empty() { 0 } else { ring.unwrap_or(step.ring.len()) };
            let step = Step {
                tensors: Vec::new(),
                params: step.params.clone(),
                area: base..base + step.area.end,
                ring: self.vtcm - ring..self.vtcm,
                flags: call_flags | if is_fallback { 0 } else { step.flags & flags::EARLY },
                part: (!is_fallback).then_some(part),
                ..*step
            };
            self.push(step, subtensors);
        }
    }

    /// Adds a *move*: a step that starts DMA to copy some rows of bytes, and does not wait for that. VTCM is in use below the
    /// vector `first_free`. `flags` is `flags::AWAITS_MOVES` if earlier moves must end first, or else 0.
    pub fn start_move(&mut self, from: Subtensor, to: Subtensor, first_free: usize, flags: u32) {
        // It is a single unit of work, and no thread waits for its transfers as it starts. With no `part`, its time in a
        // profile counts with the step before.
        let step = Step {
            opcode: Opcode::Move,
            tensors: Vec::new(),
            params: Arc::default(),
            split: Split::lines(1),
            area: first_free..first_free,
            ring: 0..0,
            flags,
            needs_dma_first: false,
            part: None,
        };
        self.push(step, vec![from, to]);
    }

    pub fn finish(self) -> Plan {
        self.plan
    }

    /// Adds a step, whose tensors lie where these `subtensors` say. It opens a group if one is due.
    fn push(&mut self, mut step: Step, subtensors: Vec<Subtensor>) {
        step.tensors.extend(self.plan.add_subtensors(subtensors));
        if std::mem::take(&mut self.opens_group) {
            step.flags |= flags::OPENS_GROUP;
            // `part` says which of the region's groups a step's time counts for. A move has none, and counts with the step
            // before. A step that opens a group of steps may begin a batch, with none before it, so it counts for part 0.
            step.part.get_or_insert(0);
        }
        self.plan.steps.push(step);
    }

    /// The offset in bytes of a plan's constants among the region's. They are copied there the first time that it is asked.
    fn constants_of(&mut self, plan: &Arc<Plan>) -> usize {
        if let Some(&(_, start)) = self.constants.iter().find(|(known, _)| Arc::ptr_eq(known, plan)) {
            return start;
        }
        let start = self.plan.append_constants(plan);
        self.constants.push((plan.clone(), start));
        start
    }
}
