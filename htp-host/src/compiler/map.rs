//! Lays a region out in VTCM, for chunks of some size.
//!
//! Resident values lie at the bottom, each for as long as it is needed. Above those that live is the area of the member that is
//! running, and at the top the feed's ring.

use super::flow::Flow;
use super::graph::{Input, Value};
use super::group::{Stored, Work};
use super::place::{self, Lifetime, Many, Order};
use super::region::{Member, PackedRows, Region};
use super::tenants::{self, Heir, Loading, Tenancies, Tenant, vectors};
use crate::plan::Rates;
use crate::{DataType, Device, Finish, Op, Tensor};
use fastrpc_idl::VECTOR_BYTES;
use fastrpc_idl::matmul::features::{
    DIRECT_ACTIVATIONS, DIRECT_ADDEND, DIRECT_RESULTS, FINITE_ADD, IS_PREPARED, KEEPS_PREPARED, LOADS_ACTIVATIONS,
    MAKES_SLAB, NORMED, QUICK_GATE, ROUGH_ADD, STORES_RESULTS, TAKES_SLAB,
};
use fastrpc_idl::matmul::{
    Engine, Epilogue, HMX_TILE_ROWS, SLAB_COLUMNS, column_multiple, gate, hmx_prepared_vectors, step_columns,
};
use smallvec::smallvec;
use std::ops::Range;

/// The counts of slabs that are tried for a chain.
const SLABS: [usize; 9] = [1, 2, 3, 4, 5, 6, 8, 12, 16];
/// The shares of VTCM that attention and any other op must be left with, in sixteenths. They plan with all that is
/// free.
const ATTENTION_SIXTEENTHS: usize = 5;
const OP_SIXTEENTHS: usize = 2;
/// A region's ring has at most so many times the least that keeps its threads supplied.
const MOST_RINGS: usize = 3;
/// What takes no more than one part in so many is small, such as a norm's weight.
const SMALL_SHARE: usize = 256;

/// What is free to choose about a region.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Choice {
    /// The tokens of a chunk.
    pub chunk: usize,
    pub loading: Loading,
}

/// A tenant with its place.
pub(super) struct Placed {
    pub tenant: Tenant,
    pub vectors: Range<usize>,
    /// The members during which it has those.
    pub members: Range<usize>,
}

/// The vectors that a member needs to work in.
#[derive(Clone, Copy)]
struct Needs {
    /// Above the tenants.
    area: usize,
    /// At the end of VTCM, for its weights.
    ring: usize,
}

/// The layout of VTCM for one region.
pub(super) struct Map {
    pub choice: Choice,
    pub tenants: Vec<Placed>,
    /// For each member, the first vector above all tenants that are live while it runs.
    pub first_free: Many<usize>,
    /// For each chain, the hidden columns of a slab, which starts at the member's `first_free`. Otherwise 0.
    pub slabs: Many<usize>,
    /// The vectors of the feed.
    pub ring: usize,
}

impl Map {
    /// Lays a region out in VTCM for that `choice` of chunk and of loading, or gives `None` if it does not fit. The tenants
    /// lie at the bottom, each member works above those, and the ring is at the end.
    pub fn new(device: &Device, flow: &Flow, region: &Region, choice: Choice) -> Option<Self> {
        let vtcm = device.vtcm_vectors();
        let Tenancies { tenants, heirs } = tenants::choose(flow, region, choice, vtcm);
        // An *heir* is a result that is written over an input. It takes no room of its own, but prolongs that of the `first`
        // tenant there.
        let mut items = Many::from_iter(tenants.iter().map(|(_, lifetime)| lifetime.clone()));
        for &Heir { heir, first } in &heirs {
            items[first].live.end = items[heir].live.end;
            items[first].size = items[first].size.max(items[heir].size);
            items[heir] = Lifetime { size: 0, live: 0..0 };
        }
        // Most maps that are tried fail here, which is much quicker than placing their tenants.
        if place::peak(&items) > vtcm {
            return None;
        }

        let lay_out = |order: Order| {
            // Tenants of up to that share of VTCM go below all others, so that none is left above a large hole.
            let mut starts = place::lowest_first(&items, vtcm / SMALL_SHARE, order);
            for &Heir { heir, first } in &heirs {
                starts[heir] = starts[first];
            }

            // Each member works above the highest tenant that is live while it runs.
            let mut placed = Vec::with_capacity(tenants.len());
            let mut first_free: Many<_> = smallvec![0; region.members.len()];
            for (&(tenant, Lifetime { size, ref live }), start) in tenants.iter().zip(starts) {
                for highest in &mut first_free[live.clone()] {
                    *highest = (start + size).max(*highest);
                }
                placed.push(Placed { tenant, vectors: start..start + size, members: live.clone() });
            }
            // `fit_members` sets the slabs and the ring.
            let mut map = Self { choice, tenants: placed, slabs: smallvec![0; first_free.len()], first_free, ring: 0 };
            map.fit_members(device, flow, region).map(|()| map)
        };
        // Products that share packed rows have their results in VTCM together, and the first works in more room than the others.
        // So if they start the region, placing the earliest tenants lowest may fit where placing the longest-lived there does
        // not.
        let shares_first_rows =
            region.packed_rows.first().is_some_and(|packed| packed.users.start == 0 && packed.users.len() > 1);
        lay_out(Order::Longest).or_else(|| shares_first_rows.then(|| lay_out(Order::Earliest))?)
    }

    /// Where something starts, in bytes, if it is resident.
    pub fn find(&self, tenant: Tenant) -> Option<usize> {
        self.place_of(tenant).map(|placed| placed.vectors.start * VECTOR_BYTES)
    }

    /// Where a value starts, in bytes, if it is resident while the member `at` runs.
    pub fn find_value(&self, region: &Region, value: Value, at: usize) -> Option<usize> {
        let number = region.number_of(value)?;
        let holds_it = |placed: &&Placed| [Tenant::Value(number), Tenant::Reloaded(number)].contains(&placed.tenant);
        let placed = self.tenants.iter().filter(holds_it).find(|placed| placed.members.contains(&at))?;
        Some(placed.vectors.start * VECTOR_BYTES)
    }

    /// Whether a value that a member makes has to reach memory: for after the region, or since it is parked there.
    pub fn is_stored(&self, region: &Region, number: usize) -> bool {
        region.values[number].escapes || self.find(Tenant::Reloaded(number)).is_some()
    }

    /// The member that waits for a value to be loaded. The load runs beside the member before, if there is one.
    /// `placed` is that value's place, which it has from the start of the load.
    pub fn awaiting_member(&self, region: &Region, placed: &Placed, number: usize) -> usize {
        let first_user = region.values[number].users.start;
        if first_user == 0 && placed.members.start == 0 { 0 } else { placed.members.start + 1 }
    }

    /// Where something lies, if it is resident.
    pub fn place_of(&self, tenant: Tenant) -> Option<&Placed> {
        self.tenants.iter().find(|placed| placed.tenant == tenant)
    }

    /// Once the tenants have their places, chooses each chain's widest slab that fits, and the size of the ring. It gives
    /// `None` if some member has too little room to work in above the tenants.
    fn fit_members(&mut self, device: &Device, flow: &Flow, region: &Region) -> Option<()> {
        let vtcm = device.vtcm_vectors();
        let rates = Rates::of(device);

        // One ring serves all members, so it must fit above the highest of their areas. Chains come last, and take what
        // they can.
        let mut highest = 0;
        let mut least_ring = 0;
        let members = 0..region.members.len();
        let chains = members.clone().filter(|&at| region.members[at].is_chain());
        let others = members.filter(|&at| !region.members[at].is_chain());
        for at in others.chain(chains) {
            let first_free = self.first_free[at];
            let fits = |needs: Needs| highest.max(first_free + needs.area) + least_ring.max(needs.ring) <= vtcm;
            let needs = match region.members[at] {
                Member::Op { group } => {
                    // A plain op is planned later, with all that is free. Here it is only left a least share of VTCM.
                    let sixteenths = if is_attention(flow, group) { ATTENTION_SIXTEENTHS } else { OP_SIXTEENTHS };
                    Needs { area: vtcm / 16 * sixteenths, ring: 0 }
                }
                Member::Product { second: None, .. } => self.needs(rates, flow, region, at, 0),
                Member::Product { second: Some(_), .. } => {
                    let slabs = slab_sizes(flow, region, at).into_iter();
                    let mut sized = slabs.map(|slab| (slab, self.needs(rates, flow, region, at, slab)));
                    let (slab, needs) = sized.find(|&(_, needs)| fits(needs))?;
                    self.slabs[at] = slab;
                    needs
                }
            };
            if !fits(needs) {
                return None;
            }
            highest = highest.max(first_free + needs.area);
            least_ring = least_ring.max(needs.ring);
        }
        // Only products need a ring.
        if least_ring == 0 {
            return Some(());
        }

        // The ring gets what is spare, except that attention goes quicker with all the room that it can get.
        let has_attention = region.members.iter().any(|member| is_attention(flow, member.last_group()));
        let most_ring = if has_attention { least_ring } else { vtcm - highest };
        // Weights that come far ahead would hold up the first rows, without which nothing can start.
        let most_ring = most_ring.min(MOST_RINGS * least_ring);
        // Rings of the same size let weights come early from one region to the next.
        let usual_sizes = [vtcm / 2, vtcm / 4, vtcm / 8, vtcm / 16];
        self.ring = usual_sizes.into_iter().find(|ring| (least_ring..=most_ring).contains(ring)).unwrap_or(most_ring);
        Some(())
    }

    /// The vectors that the member `at` needs for its products: an area to work in, and a ring. If it is a chain, its slabs
    /// have `slab` columns, and the area includes one.
    fn needs(&self, rates: Rates, flow: &Flow, region: &Region, at: usize, slab: usize) -> Needs {
        let Member::Product { group, second, .. } = region.members[at] else { return Needs { area: 0, ring: 0 } };
        let of = |group: usize, depth: usize, epilogue: Epilogue, features: u32| {
            let (engine, _) = flow.groups[group].hmx.expect("it is on HMX");
            let weights = Tensor::contiguous(flow.products(group).weights[0].data_type, [depth, 1, 1, 1]);
            let [area, ring] = rates.resident_needs(engine, weights, self.choice.chunk, epilogue, features);
            Needs { area, ring }
        };
        let products = flow.products(group);
        // The first product is sized as it is for the first slab, when it may have to pack its rows.
        let mut most =
            of(group, products.activations.shape[0], products.epilogue(), self.features(flow, region, at, 0));
        let Some(second) = second else { return most };

        // The second product has up to three forms: for the first slab, for a later one, which adds to the sums so far,
        // and for the last, which may be shorter.
        let hidden = flow.products(second).activations.shape[0];
        // The columns of the last slab, from 1 to `slab`.
        let last = hidden - (hidden - 1) / slab * slab;
        // A form is a slab's number and its columns.
        let forms = [(0, slab), (1, slab), (1, last)];
        for (number, columns) in forms.into_iter().take(if slab < hidden { forms.len() } else { 1 }) {
            let epilogue = if number == 0 { flow.products(second).epilogue() } else { Epilogue::Add };
            let needs = of(second, columns, epilogue, self.second_features(flow, region, at, number, columns));
            most = Needs { area: most.area.max(needs.area), ring: most.ring.max(needs.ring) };
        }
        Needs { area: self.slab_vectors(flow, region, at, slab) + most.area, ..most }
    }

    /// The vectors that a slab of so many columns takes for the member `at`, with a row for each token of a chunk. It is rows
    /// of fp32, or else packed tiles for `HmxInteger`, the only engine that takes a tiled slab.
    pub fn slab_vectors(&self, flow: &Flow, region: &Region, at: usize, columns: usize) -> usize {
        match has_tiled_slabs(flow, region, at) {
            true => {
                hmx_prepared_vectors(Engine::HmxInteger, self.choice.chunk.next_multiple_of(HMX_TILE_ROWS), columns)
            }
            false => vectors(self.choice.chunk * columns * size_of::<f32>()),
        }
    }

    /// The value that the first member loads by itself. Nothing else could hide that load, but packing can go on beside it.
    pub fn loaded_by_first(&self, flow: &Flow, region: &Region) -> Option<usize> {
        let Member::Product { group, packed, .. } = region.members[0] else { return None };
        let PackedRows { source: input, rows, .. } = region.packed_rows[packed];
        let number = region.number_of(input.value)?;
        let is_whole = input.skipped == 0 && region.values[number].bytes == rows.row_bytes();
        (is_whole && self.packs_directly(flow, region, group, packed)).then_some(number)
    }

    /// The value that the last member stores by itself, as its jobs end.
    pub fn stored_by_last(&self, flow: &Flow, region: &Region) -> Option<usize> {
        let last @ Member::Product { .. } = *region.members.last()? else { return None };
        let [Stored { value, .. }] = flow.groups[last.last_group()].group.stored[..] else { return None };
        region
            .number_of(value)
            .filter(|&number| region.values[number].escapes && self.find(Tenant::Value(number)).is_some())
    }

    /// Whether a group can pack the rows with the number `packed` from where they are. They must be resident F32, and a whole
    /// number of the columns that the kernel takes at a time.
    fn packs_directly(&self, flow: &Flow, region: &Region, group: usize, packed: usize) -> bool {
        let PackedRows { source: input, rows, .. } = region.packed_rows[packed];
        let step = step_columns(flow.products(group).weights[0].data_type);
        self.is_direct(region, input, region.packed_rows[packed].users.start)
            && rows.data_type == DataType::F32
            && rows.shape[0].is_multiple_of(step)
    }

    /// Whether a value is resident, and a view of it starts on a vector.
    fn is_direct(&self, region: &Region, input: Input, at: usize) -> bool {
        self.find_value(region, input.value, at).is_some() && input.skipped.is_multiple_of(VECTOR_BYTES)
    }

    /// The `features` that the DSP gets for the first product of the member `at`, for the slab with that number. Outside a
    /// chain, the number is 0. They say how it gets its packed rows and where its results go. `DIRECT` ones mean that an
    /// operand is used where it lies in VTCM.
    pub fn features(&self, flow: &Flow, region: &Region, at: usize, slab: usize) -> u32 {
        let Member::Product { group, packed, second } = region.members[at] else { return 0 };
        let is_direct = self.packs_directly(flow, region, group, packed);
        let packed = &region.packed_rows[packed];
        let loads = at == 0 && self.loaded_by_first(flow, region).is_some();
        // Only the first step to use the packed rows prepares them.
        let preparing = match at == packed.users.start && slab == 0 {
            true => {
                flag(DIRECT_ACTIVATIONS, is_direct)
                    | flag(NORMED, packed.norm.is_some())
                    | flag(LOADS_ACTIVATIONS, loads)
            }
            false => IS_PREPARED,
        };
        let finishing = match second {
            Some(_) => DIRECT_RESULTS | flag(MAKES_SLAB, has_tiled_slabs(flow, region, at)),
            None => self.finishing(flow, region, at) | self.storing(flow, region, at),
        };
        // The gate's quicker loop does not pass infinities on. Quantised weights times a norm's rows make none.
        let is_bounded = packed.norm.is_some() && packed.tiles.is_some();
        flag(KEEPS_PREPARED, packed.is_kept) | flag(QUICK_GATE, is_bounded) | preparing | finishing
    }

    /// The `features` that the DSP gets for the second product of the chain `at`, for the slab with that number and so many
    /// columns. `DIRECT` ones mean that an operand is used where it lies in VTCM. For the last slab, the caller adds
    /// [`storing`](Self::storing).
    pub fn second_features(&self, flow: &Flow, region: &Region, at: usize, slab: usize, columns: usize) -> u32 {
        let second = region.members[at].last_group();
        let step = step_columns(flow.products(second).weights[0].data_type);
        let finishing = match self.finishing(flow, region, at) {
            own if slab == 0 => own,
            // A later slab's addend is the result so far.
            own => flag(DIRECT_RESULTS | DIRECT_ADDEND, own & DIRECT_RESULTS != 0),
        };
        // Finite sums from integers may be added the quick way, which can be a unit off in the last place.
        let adding = flag(ROUGH_ADD | FINITE_ADD, has_finite_sums(flow, region, at));
        // A slab that is in tiles already is packed where it lies.
        let taking = flag(TAKES_SLAB | KEEPS_PREPARED, has_tiled_slabs(flow, region, at));
        flag(DIRECT_ACTIVATIONS, columns.is_multiple_of(step)) | taking | finishing | adding
    }

    /// The feature of a member that stores its own results, if it does.
    pub fn storing(&self, flow: &Flow, region: &Region, at: usize) -> u32 {
        flag(STORES_RESULTS, at + 1 == region.members.len() && self.stored_by_last(flow, region).is_some())
    }

    /// The feature bits for the results and the addend of the member `at`. `DIRECT` ones say that they are used where they
    /// lie in VTCM. The others allow a quicker addition: a rough one may be a unit off in its last place, and a finite one
    /// need not handle infinities or NaN.
    fn finishing(&self, flow: &Flow, region: &Region, at: usize) -> u32 {
        let group = region.members[at].last_group();
        let own = &flow.groups[group].group;
        let has_addend = matches!(flow.products(group).finish, Finish::Add(_));
        // A product in integers is good to eight bits or so, beside which the last place of a sum is nothing.
        let is_integer = flow.groups[group].hmx.is_some_and(|(engine, _)| engine.is_integer_hmx());
        flag(ROUGH_ADD, has_addend && is_integer)
            | flag(FINITE_ADD, has_addend && has_finite_sums(flow, region, at))
            | flag(DIRECT_RESULTS, own.stored.iter().all(|stored| self.is_direct(region, stored.value.into(), at)))
            | flag(DIRECT_ADDEND, has_addend && self.is_direct(region, own.inputs[own.inputs.len() - 1], at))
    }
}

/// Whether the member `at` is a chain whose slabs are bf16, already in the places of the second product's tiles. They then
/// take a third of the room that fp32 and its packed copy would.
///
/// The first products must end in a gate that has a quick loop, and may be on `HmxInteger` or `HmxBytes`. The second must be on
/// `HmxInteger`, whose layout such a slab has. The kernels take slabs only in multiples of `SLAB_COLUMNS`, so its depth must be
/// one too. All weights must be coarse, for which the second field of `hmx` is 0. bf16 rounds a value by about 0.15%, which is
/// lost beside 8-bit weights, but would not be beside finer ones.
pub(super) fn has_tiled_slabs(flow: &Flow, region: &Region, at: usize) -> bool {
    let Member::Product { group, second: Some(second), .. } = region.members[at] else { return false };
    let weights = flow.products(second).weights[0];
    matches!(flow.products(group).finish, Finish::Combine(operation) if gate::is_quick(&operation.formula()))
        && flow.groups[group].hmx.is_some_and(|(engine, fine)| engine.is_integer_hmx() && fine == 0)
        && flow.groups[second].hmx == Some((Engine::HmxInteger, 0))
        && weights.shape[0].is_multiple_of(SLAB_COLUMNS.max(step_columns(weights.data_type)))
}

/// Whether the last product of the member `at` is in integers, and any addend is known to be finite. It can then add without
/// handling infinities or NaN. Packing for integers sends a chunk to the fallback unless its rows are finite, so the addend
/// must be rows that this member or an earlier one packs.
fn has_finite_sums(flow: &Flow, region: &Region, at: usize) -> bool {
    let last = region.members[at].last_group();
    let is_packed = |addend: Tensor| {
        let mut packed_rows =
            region.packed_rows.iter().filter(|packed| packed.users.start <= at && packed.engine.is_integer_hmx());
        packed_rows.any(|packed| addend == packed.rows && flow.groups[last].group.inputs.last() == Some(&packed.source))
    };
    flow.groups[last].hmx.is_some_and(|(engine, _)| engine.is_integer_hmx())
        && !matches!(flow.products(last).finish, Finish::Add(addend) if !is_packed(addend))
}

/// The columns of a chain's slab for each count in [`SLABS`], from the widest down.
fn slab_sizes(flow: &Flow, region: &Region, at: usize) -> [usize; SLABS.len()] {
    let weights = flow.products(region.members[at].last_group()).weights[0];
    let hidden = weights.shape[0];
    let multiple = column_multiple(weights.data_type).max(weights.data_type.block_columns());
    let multiple = multiple.max(if has_tiled_slabs(flow, region, at) { SLAB_COLUMNS } else { 1 });
    SLABS.map(|count| hidden.div_ceil(count).next_multiple_of(multiple).min(hidden))
}

fn is_attention(flow: &Flow, group: usize) -> bool {
    matches!(*flow.groups[group].group.work, Work::Op(Op::Attention { .. }))
}

fn flag(bits: u32, is_set: bool) -> u32 {
    if is_set { bits } else { 0 }
}
