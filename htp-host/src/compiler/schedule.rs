//! Writes a region's steps: for each chunk its loads, members and stores, and then the plain steps that it falls back to.
//!
//! A load starts one or more members early, and a store as soon as it can. Both run beside the members. Weights are not scheduled
//! here: the batch has them requested as early as their ring is free.

use super::flow::Flow;
use super::graph::{Input, Value};
use super::group::{Stored, Work};
use super::map::{Map, Placed};
use super::place::{self, Lifetime};
use super::planner::Planner;
use super::region::{AbsorbedNorm, Member, Region, rows_of_bytes};
use super::tenants::Tenant;
use super::tokens::with_tokens;
use crate::plan::{Call, Composer, Resident, Residents, Subtensor};
use crate::{DataType, Device, Engines, Finish, Plan, Products, Refusal, Tensor};
use fastrpc_idl::VECTOR_BYTES;
use fastrpc_idl::batch::{MAX_OPS, MAX_TENSORS, MAX_WORDS, flags};
use fastrpc_idl::matmul::features::{IS_PREPARED, LOADS_ACTIVATIONS, MAKES_SLAB, NORMED, STORES_RESULTS, TAKES_SLAB};
use std::ops::Range;

/// A chunk must go in one batch, with the ops that may be added there. So it may have only one part in so many of a
/// batch's ops.
const OPS_SHARE: usize = 8;
/// The same for a batch's tensors and its words.
const TABLES_SHARE: usize = 2;

/// A region's plan, and the values that are its operands.
pub(super) struct Scheduled {
    pub plan: Plan,
    pub inputs: Vec<Input>,
    pub outputs: Vec<Value>,
}

/// Writes a region's plan, chunk by chunk. It gives `None` if a chunk would not fit a batch, and a refusal if some member
/// cannot be planned.
pub(super) fn run(
    planner: &mut Planner,
    flow: &Flow,
    region: &Region,
    map: &Map,
) -> Result<Option<Scheduled>, Refusal> {
    let operands = Operands::new(flow, region, map);
    let device = *planner.device();
    let names = Vec::from_iter(flow.groups[region.groups.clone()].iter().map(|stage| stage.group.work.name()));
    let name = format!("a region of {} for {} tokens", names.join(", "), region.tokens);
    let tensors = [
        operands.inputs.iter().map(|&(_, tensor)| tensor).collect(),
        operands.outputs.iter().map(|&(_, tensor)| tensor).collect(),
    ];
    let composer = Composer::new(name, tensors, operands.scratch_bytes, device.vtcm_vectors());
    // At first no step `awaits` a load or a store, and no parked value is `partly_reloaded`, with some of its rows sent for
    // early.
    let mut writer = Writer {
        planner,
        device,
        flow,
        region,
        map,
        operands,
        composer,
        chunk: 0..0,
        member: 0,
        awaits: false,
        partly_reloaded: None,
    };
    for first in (0..region.tokens).step_by(map.choice.chunk) {
        writer.chunk = first..region.tokens.min(first + map.choice.chunk);
        writer.write_chunk()?;
    }
    let Writer { composer, operands, .. } = writer;
    let plan = composer.finish();
    // Each chunk is one group to the DSP, and must go in one batch. It may take only a share, since ops may be added there.
    let fits_batch = plan.groups().all(|steps| {
        let words = plan.constants.len() + steps.iter().map(|step| step.params.len()).sum::<usize>();
        let tensors: usize = steps.iter().map(|step| step.tensors.len()).sum();
        steps.len() <= MAX_OPS / OPS_SHARE && tensors <= MAX_TENSORS / TABLES_SHARE && words <= MAX_WORDS / TABLES_SHARE
    });
    let inputs = operands.inputs.into_iter().map(|(input, _)| input).collect();
    let outputs = operands.outputs.into_iter().map(|(value, _)| value).collect();
    Ok(fits_batch.then_some(Scheduled { plan, inputs, outputs }))
}

/// Where a region's values are in memory.
struct Operands {
    /// What it reads from memory, once for each tensor that it is read as.
    inputs: Vec<(Input, Tensor)>,
    /// The results that it writes to memory.
    outputs: Vec<(Value, Tensor)>,
    /// The other results, which only the fallback stores. Each comes with where a chunk of it starts in the plan's
    /// scratch.
    spares: Vec<(Value, usize)>,
    scratch_bytes: usize,
}

impl Operands {
    /// Sorts the values of a region's groups into the inputs and the outputs of its plan, and *spares*: results that reach
    /// memory only in the fallback. Each spare gets scratch for one chunk, which it shares with those that are needed at
    /// other times.
    fn new(flow: &Flow, region: &Region, map: &Map) -> Self {
        let mut inputs = Vec::new();
        let mut outputs = Vec::new();
        let mut spares = Vec::new();
        let mut lifetimes = Vec::new();
        for at in region.groups.clone() {
            let group = &flow.groups[at].group;
            let axes = flow.groups[at].axes.as_ref().expect("it has tokens");
            for (&input, &tensor) in group.inputs.iter().zip(group.tensors()) {
                let is_made_here = flow.uses(input.value).maker.is_some_and(|maker| region.groups.contains(&maker));
                if !is_made_here && !inputs.contains(&(input, tensor)) {
                    inputs.push((input, tensor));
                }
            }
            for (&Stored { value, .. }, &result) in group.stored.iter().zip(group.results()) {
                // The result of a norm that is applied during packing, and a chain's hidden values, have no number in the
                // region. Only the fallback makes them whole, so they are spares too.
                let is_in_memory =
                    |number: usize| map.is_stored(region, number) || map.find(Tenant::Value(number)).is_none();
                if region.number_of(value).is_some_and(is_in_memory) {
                    outputs.push((value, result));
                    continue;
                }
                let size = with_tokens(result, axes.results, map.choice.chunk).extent().next_multiple_of(VECTOR_BYTES);
                let last_reader = flow.uses(value).readers.last().map_or(at, |last| last.group);
                spares.push(value);
                lifetimes.push(Lifetime { size, live: at..last_reader + 1 });
            }
        }
        // A load reads its value as rows of bytes, which is one more tensor.
        for (number, info) in region.values.iter().enumerate() {
            if info.maker.is_none() && map.find(Tenant::Value(number)).is_some() {
                inputs.push((info.value.into(), info.rows(region.tokens)));
            }
        }
        let starts = place::in_order(&lifetimes);
        let scratch_bytes = place::extent(&lifetimes, &starts);
        Self { inputs, outputs, spares: spares.into_iter().zip(starts).collect(), scratch_bytes }
    }
}

/// The state of writing a region's steps.
struct Writer<'a, 'p> {
    planner: &'a mut Planner<'p>,
    device: Device,
    flow: &'a Flow<'a>,
    region: &'a Region,
    map: &'a Map,
    operands: Operands,
    composer: Composer,
    /// The tokens of the chunk that is being written.
    chunk: Range<usize>,
    /// The member whose steps are being written.
    member: usize,
    /// Whether the next step needs what is being loaded.
    awaits: bool,
    /// A parked value that has been sent for in part, with the count of those rows.
    partly_reloaded: Option<(usize, usize)>,
}

impl Writer<'_, '_> {
    /// Writes one chunk's steps, which are one group to the DSP: the members, with the loads and stores that run beside them,
    /// and then the fallback. Setting `awaits` makes the next step wait for all loads and stores so far.
    fn write_chunk(&mut self) -> Result<(), Refusal> {
        self.composer.open_group();
        // What the first member needs has no earlier member to be loaded beside.
        let first_loads = Vec::from_iter(self.loads(0));
        for &tenant in &first_loads {
            self.load(tenant, 0);
        }
        self.awaits = !first_loads.is_empty();
        for (at, &member) in self.region.members.iter().enumerate() {
            self.member = at;
            // What the next member needs is loaded beside this one, once this one's has come.
            let next_loads = Vec::from_iter(self.loads(at + 1));
            for &tenant in &next_loads {
                self.load(tenant, at);
            }
            match member {
                Member::Op { group } => self.op(at, group)?,
                // Outside a chain there is no slab.
                Member::Product { group, second: None, .. } => self.first_product(at, group, None)?,
                Member::Product { group, second: Some(second), .. } => self.chain(at, group, second)?,
            }
            // A step can wait only for all moves at once. So if any stores follow, the first of those does the waiting, and
            // the next member need not wait for them.
            self.awaits = !next_loads.is_empty() || self.ends_a_store(at);
            self.store_results(at);
        }

        // The fallback computes the same chunk group by group, with its products on HVX and every value in memory. Attention
        // has its own choice of engines, and may still use HMX. `Engines::None` turns products off, and stays as it is. `part`
        // numbers the region's groups for profiles, which the fallback's steps do not use.
        let engines = if self.device.engines == Engines::None { Engines::None } else { Engines::Hvx };
        for group in self.region.groups.clone() {
            let (work, results) = self.cut(group);
            let plan = self.planner.plan_on(Device { engines, ..self.device }, &work, &results, None)?;
            let [inputs, outputs] = self.subtensors(group, Self::in_memory);
            let flags = flags::FALLBACK;
            let part = group - self.region.groups.start;
            self.composer.call(&Call {
                plan: &plan,
                inputs: &inputs,
                outputs: &outputs,
                extras: &[],
                base: 0,
                ring: None,
                flags,
                part,
            });
        }
        Ok(())
    }

    /// Whether a value that is being stored gives its room up after a member.
    fn ends_a_store(&self, at: usize) -> bool {
        let is_stored = |tenant| matches!(tenant, Tenant::Value(number) if self.region.values[number].escapes);
        self.map.tenants.iter().any(|placed| placed.members.end == at + 1 && is_stored(placed.tenant))
    }

    /// The tenants whose load from memory the member `at` is the first to wait for. They do not include the one that the
    /// first member loads by itself.
    fn loads(&self, at: usize) -> impl Iterator<Item = Tenant> {
        let region = self.region;
        let loaded_by_first = self.map.loaded_by_first(self.flow, region);
        let is_due = move |placed: &&Placed| match placed.tenant {
            Tenant::Value(number) if Some(number) == loaded_by_first => false,
            Tenant::Value(number) => {
                region.values[number].maker.is_none() && self.map.awaiting_member(region, placed, number) == at
            }
            Tenant::Reloaded(number) => region.values[number].users.end == at + 1,
            Tenant::NormWeight(packed) => region.packed_rows[packed].users.start == at,
            Tenant::Packed(_) => false,
        };
        self.map.tenants.iter().filter(is_due).map(|placed| placed.tenant)
    }

    /// Adds a step that starts to copy a tenant from memory into VTCM, to run beside the member `at`.
    fn load(&mut self, tenant: Tenant, at: usize) {
        let from = match tenant {
            Tenant::Value(number) => self.home_of(number),
            Tenant::Reloaded(number) => return self.reload(number, self.chunk.len(), at),
            Tenant::NormWeight(packed) | Tenant::Packed(packed) => {
                // Packed rows are never loaded, only the weight of a norm that is applied as they are packed. That is the
                // norm's second input, and has no tokens.
                let AbsorbedNorm { group, weight, .. } = self.region.packed_rows[packed].norm.expect("it has a weight");
                let row = self.flow.groups[group].group.tensors()[1];
                Subtensor { tensor: rows_of_bytes(row.extent(), row.extent(), 1), ..self.in_memory(weight, row, None) }
            }
        };
        let to = Subtensor::resident(self.map.find(tenant).expect("it is resident"), from.tensor);
        // The flags say whether it waits for earlier moves. `first_free` is the first vector above the member's tenants. The
        // feed must not fetch weights to below that while they are live.
        let flags = self.take_flags();
        self.composer.start_move(from, to, self.map.first_free[at], flags);
    }

    /// Adds a step that starts to bring the parked value with that `number` back into VTCM, to run beside the member
    /// `at`. It copies the chunk's rows before `end`, but for any that an earlier call has sent for.
    fn reload(&mut self, number: usize, end: usize, at: usize) {
        let first = self.partly_reloaded.take_if(|(begun, _)| *begun == number).map_or(0, |(_, rows)| rows);
        let home = self.home_of(number);
        // The tokens are its rows, dimension 1.
        let rows = with_tokens(home.tensor, Some(1), end - first);
        let skipped = first * rows.strides[1];
        let from = Subtensor { tensor: rows, skipped: home.skipped + skipped, ..home };
        let to = Subtensor::resident(self.map.find(Tenant::Reloaded(number)).expect("it is parked") + skipped, rows);
        // The flags say whether it waits for earlier moves. The member's tenants end at `first_free`, which the step notes so
        // that the feed fetches no weights over them.
        let flags = self.take_flags();
        self.composer.start_move(from, to, self.map.first_free[at], flags);
    }

    /// Starts early to load the value that the chain `at` has parked. Once the last slab has been made, the chain's packed
    /// activations are done with, so those rows of the value that go in their room can come already. It gives `None` if there
    /// are no such rows.
    fn reload_over_packed_rows(&mut self, at: usize) -> Option<()> {
        let Member::Product { packed, .. } = self.region.members[at] else { return None };
        let number = self.parked(at)?;
        let room =
            self.map.place_of(Tenant::Packed(packed)).filter(|placed| placed.members.end == at + 1)?.vectors.clone();
        // The room must pass straight from the packed rows to the value. A member in between would use it for something else.
        let reloaded =
            self.map.place_of(Tenant::Reloaded(number)).filter(|reloaded| reloaded.members.start == at + 1)?;
        let start = reloaded.vectors.start;
        let rows =
            room.contains(&start).then(|| (room.end - start) * VECTOR_BYTES / self.region.values[number].stride)?;
        // At least the last row is left to the value's own load, which is the one that its reader waits for.
        let rows = rows.min(self.chunk.len() - 1);
        (rows > 0).then(|| {
            self.reload(number, rows, at);
            self.partly_reloaded = Some((number, rows));
        })
    }

    /// Gives the flags of the next step. Only the first step after a load waits for it.
    fn take_flags(&mut self) -> u32 {
        if std::mem::take(&mut self.awaits) { flags::AWAITS_MOVES } else { 0 }
    }

    /// Adds the steps that start to copy the resident results of the member `at` to memory, if they are needed there: after
    /// the region, or because they are parked. It leaves out the one that the last member stores by itself.
    fn store_results(&mut self, at: usize) {
        let stored_by_last = self.map.stored_by_last(self.flow, self.region);
        for (number, info) in self.region.values.iter().enumerate() {
            let is_due =
                info.maker == Some(at) && self.map.is_stored(self.region, number) && Some(number) != stored_by_last;
            let Some(start) = self.map.find(Tenant::Value(number)).filter(|_| is_due) else { continue };
            let to = self.home_of(number);
            // The flags say whether it waits for earlier moves. The member's tenants end at `first_free`, which the step notes so
            // that the feed fetches no weights over them.
            let flags = self.take_flags();
            self.composer.start_move(Subtensor::resident(start, to.tensor), to, self.map.first_free[at], flags);
        }
    }

    /// The chunk's rows of a value in memory, as bytes.
    fn home_of(&self, number: usize) -> Subtensor {
        let info = &self.region.values[number];
        self.in_memory(info.value.into(), info.rows(self.region.tokens), (!info.is_shared).then_some(1))
    }

    /// The homes that a product with these features loads from and stores to.
    fn homes(&self, features: u32) -> impl Iterator<Item = Subtensor> {
        let loaded = self.map.loaded_by_first(self.flow, self.region).filter(|_| features & LOADS_ACTIVATIONS != 0);
        let stored = self.map.stored_by_last(self.flow, self.region).filter(|_| features & STORES_RESULTS != 0);
        loaded.into_iter().chain(stored).map(|number| self.home_of(number))
    }

    /// Finds the chunk's part of a tensor in memory: for a load or a store, for a member's operand that is not resident, or for
    /// any operand of the fallback. It lies in an input or an output of the region's plan, or in scratch if it is a *spare*,
    /// which only the fallback stores.
    ///
    /// `axis` is the dimension that has the tokens. With `None` it gives the whole tensor.
    fn in_memory(&self, input: Input, tensor: Tensor, axis: Option<usize>) -> Subtensor {
        let Operands { inputs, outputs, spares, .. } = &self.operands;
        let part = with_tokens(tensor, axis, self.chunk.len());
        let skipped = axis.map_or(0, |axis| self.chunk.start * tensor.strides[axis]);
        if let Some((_, start)) = spares.iter().find(|&&(value, _)| value == input.value) {
            // A spare holds just the one chunk, so no earlier tokens are skipped.
            return Subtensor::scratch(start + input.skipped, part);
        }
        // `input.skipped` is the bytes from the start of the value to the tensor. A plan's input is bound with those skipped
        // already.
        match outputs.iter().position(|&(value, _)| value == input.value) {
            Some(index) => Subtensor::output(index, input.skipped + skipped, part),
            None => Subtensor::input(
                inputs.iter().position(|&known| known == (input, tensor)).expect("it is an input"),
                skipped,
                part,
            ),
        }
    }

    /// Finds the chunk's part of a tensor in VTCM if it is resident, and otherwise in memory.
    fn anywhere(&self, input: Input, tensor: Tensor, axis: Option<usize>) -> Subtensor {
        match self.map.find_value(self.region, input.value, self.member) {
            Some(start) => Subtensor::resident(start + input.skipped, with_tokens(tensor, axis, self.chunk.len())),
            None => self.in_memory(input, tensor, axis),
        }
    }

    /// Gives where the chunk's part of each of a group's inputs lies, and that of each of its results. `find` is `in_memory`
    /// or `anywhere`, and gets each operand with its tensor and the dimension that has its tokens.
    fn subtensors(
        &self,
        group: usize,
        find: fn(&Self, Input, Tensor, Option<usize>) -> Subtensor,
    ) -> [Vec<Subtensor>; 2] {
        let own = &self.flow.groups[group].group;
        let axes = self.flow.groups[group].axes.as_ref().expect("it has tokens");
        let inputs = own.inputs.iter().zip(own.tensors()).zip(&axes.inputs);
        let results = own.stored.iter().zip(own.results());
        [
            inputs.map(|((&input, &tensor), &axis)| find(self, input, tensor, axis)).collect(),
            results.map(|(stored, &result)| find(self, stored.value.into(), result, axes.results)).collect(),
        ]
    }

    /// Gives a group's work and results for the chunk's tokens.
    fn cut(&self, group: usize) -> (Work, Vec<Tensor>) {
        let stage = &self.flow.groups[group];
        stage.axes.as_ref().expect("it has tokens").cut(&stage.group, self.chunk.len())
    }

    /// Plans some work in the VTCM above the vector `base`, and adds its steps. In a profile, their time counts for `group`.
    ///
    /// `resident` is for products on HMX, and says how they use what is in VTCM. `subtensors` says where the operands lie: the
    /// inputs, the results, and any tensors that follow each step's own.
    fn call(
        &mut self,
        group: usize,
        base: usize,
        (work, resident): (&Work, Option<Resident>),
        subtensors: [&[Subtensor]; 3],
    ) -> Result<(), Refusal> {
        let [inputs, outputs, extras] = subtensors;
        // Products size a ring of their own within what they are given.
        let is_product = matches!(work, Work::Products(_));
        let free = self.device.vtcm_vectors() - base - if is_product { 0 } else { self.map.ring };
        let results = Vec::from_iter(outputs.iter().map(|output| output.tensor));
        let residents = Residents {
            inputs: inputs.iter().enumerate().map(|(index, input)| u32::from(input.is_resident()) << index).sum(),
            outputs: outputs.iter().all(Subtensor::is_resident),
        };
        let device = Device { vtcm_bytes: free * VECTOR_BYTES, residents, ..self.device };
        let plan = self.planner.plan_on(device, work, &results, resident)?;
        let flags = self.take_flags();
        let ring = resident.map(|_| self.map.ring);
        let part = group - self.region.groups.start;
        self.composer.call(&Call { plan: &plan, inputs, outputs, extras, base, ring, flags, part });
        Ok(())
    }

    /// Writes a member that is planned as it would be outside a region, but in the VTCM above the tenants.
    fn op(&mut self, at: usize, group: usize) -> Result<(), Refusal> {
        let [inputs, outputs] = self.subtensors(group, Self::anywhere);
        self.call(group, self.map.first_free[at], (&self.cut(group).0, None), [&inputs, &outputs, &[]])
    }

    /// Gives the work of a group on HMX for the chunk's tokens.
    fn cut_products(&self, group: usize) -> Products {
        match self.cut(group).0 {
            Work::Products(products) => products,
            Work::Op(_) => unreachable!("only products are on HMX"),
        }
    }

    /// Writes the step for the products of `group`, with which the member `at` begins. They pack their activations, or use
    /// those that an earlier step has packed. In a chain they make a `slab`, given as its number and its hidden columns.
    fn first_product(&mut self, at: usize, group: usize, slab: Option<(usize, Range<usize>)>) -> Result<(), Refusal> {
        let Member::Product { packed: number, .. } = self.region.members[at] else { unreachable!("it is a product") };
        let packed = &self.region.packed_rows[number];
        let mut products = self.cut_products(group);
        let features = self.map.features(self.flow, self.region, at, slab.as_ref().map_or(0, |(number, _)| *number));
        let [mut inputs, mut outputs] = self.subtensors(group, Self::anywhere);

        // The activations are the source of the packed rows, with their tokens in dimension 1. `anywhere` finds them in VTCM,
        // or else in memory. Once they are packed, only their shape counts.
        products.activations = with_tokens(packed.rows, Some(1), self.chunk.len());
        inputs[products.weights.len()] = match features & IS_PREPARED {
            0 => self.anywhere(packed.source, packed.rows, Some(1)),
            _ => Subtensor::shape_only(products.activations),
        };
        // The extra operands are the weight of a norm that is applied during packing, the room of packed rows that outlast
        // the step, and the homes that the product loads from or stores to by itself.
        let tenants = [
            (features & NORMED != 0).then_some(Tenant::NormWeight(number)),
            packed.is_kept.then_some(Tenant::Packed(number)),
        ];
        let mut extras = Vec::new();
        for tenant in tenants.into_iter().flatten() {
            extras.extend(self.map.place_of(tenant).map(|placed| room(placed.vectors.clone())));
        }
        extras.extend(self.homes(features));

        // A slab's hidden columns are made by those rows of the weights.
        if let Some((_, columns)) = &slab {
            for (weights, subtensor) in products.weights.iter_mut().zip(&mut inputs) {
                weights.shape[1] = columns.len();
                *subtensor = Subtensor { tensor: *weights, skipped: columns.start * weights.strides[1], ..*subtensor };
            }
            outputs[0] = self.slab(at, columns.len(), features & MAKES_SLAB != 0, &mut extras);
        }
        let hmx = self.flow.groups[group].hmx.expect("it is on HMX");
        // It takes all the depth, from column 0 of the weights on, and works in the VTCM above the tenants and any slab.
        let how = Resident { hmx, features, first_column: 0, epsilon: packed.norm.map_or(0.0, |norm| norm.epsilon) };
        self.call(group, self.above_slab(at), (&Work::Products(products), Some(how)), [&inputs, &outputs, &extras])
    }

    /// Writes the steps of the chain that is the member `at`: for each slab, the products of `group` that make it, and then
    /// the product of `second` that uses it.
    fn chain(&mut self, at: usize, group: usize, second: usize) -> Result<(), Refusal> {
        let hidden = self.flow.products(second).activations.shape[0];
        for (number, start) in (0..hidden).step_by(self.map.slabs[at]).enumerate() {
            let columns = start..hidden.min(start + self.map.slabs[at]);
            self.first_product(at, group, Some((number, columns.clone())))?;

            // The second product's results may take the room of a parked value, so it first waits for that value's store.
            self.awaits |= number == 0 && self.parked(at).is_some();
            // The packed rows are now done with. Any of the parked value's first rows that go in their room can come early, and
            // the rest follow after the chain.
            if columns.end == hidden {
                self.reload_over_packed_rows(at);
            }
            let mut products = self.cut_products(second);
            let [mut inputs, outputs] = self.subtensors(second, Self::anywhere);
            // The operand keeps all the columns of the weights. The product takes the slab's, from `first_column` on.
            products.weights[0].shape[0] = columns.len();
            // With the last slab, a product that ends the region may store its result to memory by itself. `homes` gives where.
            let storing = if columns.end == hidden { self.map.storing(self.flow, self.region, at) } else { 0 };
            let features = self.map.second_features(self.flow, self.region, at, number, columns.len()) | storing;
            let mut extras = Vec::new();
            // The second product has one tensor of weights, so input 1 is its activations. With `TAKES_SLAB`, they lie as bf16
            // in HMX's tiles.
            inputs[1] = self.slab(at, columns.len(), features & TAKES_SLAB != 0, &mut extras);
            extras.extend(self.homes(features));
            products.activations = inputs[1].tensor;
            // Only the first slab has the product's own addend. Each later one adds to the result so far.
            if number > 0 {
                inputs.truncate(2);
                inputs.push(outputs[0]);
                products.finish = Finish::Add(outputs[0].tensor);
            }
            let hmx = self.flow.groups[second].hmx.expect("it is on HMX");
            // It applies no norm, and so has no epsilon. It works in the VTCM above the slab.
            let how = Resident { hmx, features, first_column: start, epsilon: 0.0 };
            self.call(
                second,
                self.above_slab(at),
                (&Work::Products(products), Some(how)),
                [&inputs, &outputs, &extras],
            )?;
        }
        Ok(())
    }

    /// The value that a member packs, if that is parked.
    fn parked(&self, at: usize) -> Option<usize> {
        let Member::Product { packed, .. } = self.region.members[at] else { return None };
        let number = self.region.number_of(self.region.packed_rows[packed].source.value);
        number.filter(|&number| self.map.find(Tenant::Reloaded(number)).is_some())
    }

    /// Describes a slab of the chain `at` as an operand: the chunk's rows of so many columns in fp32, just above the tenants.
    /// A slab that `is_tiled` lies as HMX's tiles instead. The operand then has only its shape, and its room is added to
    /// `extras`, the product's further tensors.
    fn slab(&self, at: usize, columns: usize, is_tiled: bool, extras: &mut Vec<Subtensor>) -> Subtensor {
        let rows = Tensor::contiguous(DataType::F32, [columns, self.chunk.len(), 1, 1]);
        if !is_tiled {
            return Subtensor::resident(self.map.first_free[at] * VECTOR_BYTES, rows);
        }
        extras.push(room(self.map.first_free[at]..self.above_slab(at)));
        Subtensor::shape_only(rows)
    }

    /// The first vector that a member may work in, above its slab if it has one.
    fn above_slab(&self, at: usize) -> usize {
        self.map.first_free[at] + self.map.slab_vectors(self.flow, self.region, at, self.map.slabs[at])
    }
}

/// Makes a subtensor of some vectors of VTCM, as plain bytes.
fn room(vectors: Range<usize>) -> Subtensor {
    Subtensor::resident(vectors.start * VECTOR_BYTES, rows_of_bytes(vectors.len() * VECTOR_BYTES, 0, 1))
}
