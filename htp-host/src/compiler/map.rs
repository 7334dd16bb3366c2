//! Lays a region out in VTCM, for chunks of some size.
//!
//! Resident values lie at the bottom, each for as long as it is needed. Above those that live is the area of the member whose turn
//! it is, and at the top the feed's ring.

use super::flow::Flow;
use super::group::Work;
use super::place::{self, Lifetime};
use super::region::{Local, Member, Region};
use crate::plan::Rates;
use crate::{DataType, Device, Finish, Op, Tensor};
use fastrpc_idl::VECTOR_BYTES;
use fastrpc_idl::matmul::features::{
    DIRECT_ACTIVATIONS, DIRECT_ADDEND, DIRECT_RESULTS, IS_PREPARED, KEEPS_PREPARED, NORMED,
};
use fastrpc_idl::matmul::{
    Epilogue, HMX_TILE_ROWS, HMX_TILE_VECTORS, column_multiple, hmx_prepared_vectors, step_columns,
};
use std::ops::Range;

/// The counts of slabs that are tried for a chain.
const SLABS: [usize; 9] = [1, 2, 3, 4, 5, 6, 8, 12, 16];
/// The shares of VTCM that attention and any other op must be left with, in sixteenths. They plan with all that is free.
const ATTENTION_SHARE: usize = 5;
const OP_SHARE: usize = 2;
/// No input that takes more than this share is loaded.
const LOADED_SHARE: usize = 6;

/// What is free to choose about a region.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Choice {
    /// The tokens of a chunk.
    pub chunk: usize,
    /// Whether VTCM also holds the inputs that are read more than once, and the sums of a chain that only leave the region.
    pub is_thrifty: bool,
}

/// What lies in VTCM.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Tenant {
    /// By its number in the region, as are the others.
    Local(usize),
    Pack(usize),
    /// The weight of a pack's norm.
    NormWeight(usize),
}

pub(super) struct Map {
    pub choice: Choice,
    /// Each with its vectors, and the members during which it has them.
    pub tenants: Vec<(Tenant, Range<usize>, Range<usize>)>,
    /// For each member, the vector above all that lives.
    pub tops: Vec<usize>,
    /// For each chain, the hidden columns of a slab, which lies at the member's top. Otherwise 0.
    pub slabs: Vec<usize>,
    /// The vectors of the feed.
    pub ring: usize,
}

/// Whole tiles, since HMX's operands are aligned to those.
pub(super) fn vectors(bytes: usize) -> usize {
    bytes.div_ceil(VECTOR_BYTES).next_multiple_of(HMX_TILE_VECTORS)
}

impl Map {
    /// `None` if it does not fit.
    pub fn new(device: &Device, flow: &Flow, region: &Region, choice: Choice) -> Option<Self> {
        let vtcm = device.vtcm_vectors();
        let (tenants, heirs) = tenants(flow, region, choice, vtcm);
        // A result that is written over an input continues that input's tenancy.
        let mut items = Vec::from_iter(tenants.iter().map(|(_, lifetime)| lifetime.clone()));
        for &(heir, first) in &heirs {
            items[first].turns.end = items[heir].turns.end;
            items[heir] = Lifetime { size: 0, turns: 0..0 };
        }
        let mut starts = place::by_lifetime(&items);
        heirs.iter().for_each(|&(heir, first)| starts[heir] = starts[first]);
        let placed = tenants.into_iter().zip(starts);
        let tenants =
            Vec::from_iter(placed.map(|((tenant, item), start)| (tenant, start..start + item.size, item.turns)));

        let top = |member| tenants.iter().filter(|tenant| tenant.2.contains(&member)).map(|tenant| tenant.1.end).max();
        let tops = Vec::from_iter((0..region.members.len()).map(|member| top(member).unwrap_or(0)));
        let mut map = Self { choice, tenants, slabs: vec![0; tops.len()], tops, ring: 0 };
        map.fit_members(device, flow, region)?;
        Some(map)
    }

    /// Where something starts, in bytes, if it is resident.
    pub fn find(&self, tenant: Tenant) -> Option<usize> {
        self.tenants.iter().find(|placed| placed.0 == tenant).map(|placed| placed.1.start * VECTOR_BYTES)
    }

    /// Sizes the slabs and the ring.
    fn fit_members(&mut self, device: &Device, flow: &Flow, region: &Region) -> Option<()> {
        let (vtcm, rates) = (device.vtcm_vectors(), Rates::of(device));
        // The ends of the members' areas, and the ring. Chains come last, and take what they can.
        let (mut highest, mut least_ring) = (0, 0);
        let chains = (0..region.members.len())
            .filter(|&at| matches!(region.members[at], Member::Product { second: Some(_), .. }));
        let others = (0..region.members.len()).filter(|at| !chains.clone().any(|chain| chain == *at));
        for at in others.chain(chains.clone()) {
            let fits = |&[area, ring]: &[usize; 2]| highest.max(self.tops[at] + area) + least_ring.max(ring) <= vtcm;
            let [area, ring] = match region.members[at] {
                Member::Op { group } => {
                    let is_attention = matches!(flow.groups[group].group.work, Work::Op(Op::Attention { .. }));
                    Some([vtcm / 16 * if is_attention { ATTENTION_SHARE } else { OP_SHARE }, 0]).filter(fits)?
                }
                Member::Product { second: None, .. } => Some(self.needs(rates, flow, region, at, 0)).filter(fits)?,
                Member::Product { second: Some(second), .. } => {
                    let weights = flow.products(second).weights[0];
                    let multiple = column_multiple(weights.data_type).max(weights.data_type.block_columns());
                    let slabs = SLABS
                        .map(|count| weights.shape[0].div_ceil(count).next_multiple_of(multiple).min(weights.shape[0]));
                    let sized = slabs.into_iter().map(|slab| (slab, self.needs(rates, flow, region, at, slab)));
                    let (slab, needs) = sized.into_iter().find(|(_, needs)| fits(needs))?;
                    self.slabs[at] = slab;
                    needs
                }
            };
            (highest, least_ring) = (highest.max(self.tops[at] + area), least_ring.max(ring));
        }
        // Rings of the same size let weights come early from one region to the next.
        let sizes = [vtcm / 2, vtcm / 4, vtcm / 8, vtcm / 16];
        let spare = vtcm - highest;
        self.ring = sizes.into_iter().find(|ring| (least_ring..=spare).contains(ring)).unwrap_or(spare);
        self.ring = if least_ring == 0 { 0 } else { self.ring };
        Some(())
    }

    /// The vectors that a member of products needs above its top, and for the ring.
    fn needs(&self, rates: Rates, flow: &Flow, region: &Region, at: usize, slab: usize) -> [usize; 2] {
        let Member::Product { group, second, .. } = region.members[at] else { return [0; 2] };
        let of = |group: usize, depth: usize, epilogue: Epilogue, features: u32| {
            let (engine, _) = flow.groups[group].hmx.expect("it is on HMX");
            let weights = Tensor::contiguous(flow.products(group).weights[0].data_type, [depth, 1, 1, 1]);
            rates.resident_needs(engine, weights, self.choice.chunk, epilogue, features)
        };
        let products = flow.products(group);
        let first = of(group, products.activations.shape[0], products.epilogue(), self.features(flow, region, at, 0));
        let Some(second) = second else { return first };
        let hidden = flow.products(second).activations.shape[0];
        let last = hidden - (hidden - 1) / slab * slab;
        let slabs = [(0, slab), (1, slab), (1, last)].into_iter().take(if slab < hidden { 3 } else { 1 });
        let needs = slabs.map(|(number, columns)| {
            let epilogue = if number == 0 { flow.products(second).epilogue() } else { Epilogue::Add };
            of(second, columns, epilogue, self.second_features(flow, region, second, number, columns))
        });
        let [area, ring] = needs.fold(first, |most, next| [most[0].max(next[0]), most[1].max(next[1])]);
        [vectors(self.choice.chunk * slab * size_of::<f32>()) + area, ring]
    }

    /// Whether a value is resident, and a view of it starts on a vector.
    fn is_direct(&self, region: &Region, input: super::Input) -> bool {
        let is_resident = region.local(input.value).is_some_and(|local| self.find(Tenant::Local(local)).is_some());
        is_resident && input.skipped.is_multiple_of(VECTOR_BYTES)
    }

    /// Those of a member's first product, for a slab with that number.
    pub fn features(&self, flow: &Flow, region: &Region, at: usize, slab: usize) -> u32 {
        let Member::Product { group, pack, second } = region.members[at] else { return 0 };
        let pack = &region.packs[pack];
        let (input, rows) = pack.source;
        let step = step_columns(flow.products(group).weights[0].data_type);
        let is_direct =
            self.is_direct(region, input) && rows.data_type == DataType::F32 && rows.shape[0].is_multiple_of(step);
        let preparing = match at == pack.users.start && slab == 0 {
            true => flag(DIRECT_ACTIVATIONS, is_direct) | flag(NORMED, pack.norm.is_some()),
            false => IS_PREPARED,
        };
        let finishing = if second.is_some() { DIRECT_RESULTS } else { self.finishing(flow, region, group) };
        flag(KEEPS_PREPARED, pack.is_kept) | preparing | finishing
    }

    /// Those of a chain's second product, for a slab with that number and so many columns.
    pub fn second_features(&self, flow: &Flow, region: &Region, second: usize, slab: usize, columns: usize) -> u32 {
        let step = step_columns(flow.products(second).weights[0].data_type);
        let finishing = match self.finishing(flow, region, second) {
            own if slab == 0 => own,
            own => flag(DIRECT_RESULTS | DIRECT_ADDEND, own & DIRECT_RESULTS != 0),
        };
        flag(DIRECT_ACTIVATIONS, columns.is_multiple_of(step)) | finishing
    }

    fn finishing(&self, flow: &Flow, region: &Region, group: usize) -> u32 {
        let own = &flow.groups[group].group;
        let has_addend = matches!(flow.products(group).finish, Finish::Add(_));
        flag(DIRECT_RESULTS, own.stored.iter().all(|stored| self.is_direct(region, stored.1.into())))
            | flag(DIRECT_ADDEND, has_addend && self.is_direct(region, own.inputs[own.inputs.len() - 1]))
    }
}

fn flag(bits: u32, is_set: bool) -> u32 {
    if is_set { bits } else { 0 }
}

/// A tenant that is written over another, and the first of their line, by their numbers.
type Heir = (usize, usize);

/// What is to be resident.
fn tenants(flow: &Flow, region: &Region, choice: Choice, vtcm: usize) -> (Vec<(Tenant, Lifetime)>, Vec<Heir>) {
    let end = region.members.len();
    let (mut tenants, mut heirs) = (Vec::<(Tenant, Lifetime)>::new(), Vec::<Heir>::new());
    // A load starts a member before it is needed, and a store may last to the end of the chunk.
    let loaded = |users: &Range<usize>| users.start.saturating_sub(1)..users.end;
    for (number, local) in region.locals.iter().enumerate().filter(|(_, local)| local.can_reside) {
        let size = vectors(choice.chunk * local.stride);
        let turns = match local.maker {
            None if choice.is_thrifty && local.reads > 1 && size <= vtcm / 16 * LOADED_SHARE => loaded(&local.users),
            Some(maker) if local.reads > 0 || (choice.is_thrifty && is_chain(region.members[maker])) => {
                local.users.start..if local.escapes { end } else { local.users.end }
            }
            _ => continue,
        };
        let earlier = local.maker.and_then(|maker| overwritten_input(flow, region, maker, local));
        if let Some(earlier) = tenants.iter().position(|tenant| Some(tenant.0) == earlier.map(Tenant::Local)) {
            let first = heirs.iter().find(|heir| heir.0 == earlier).map_or(earlier, |heir| heir.1);
            heirs.push((tenants.len(), first));
        }
        tenants.push((Tenant::Local(number), Lifetime { size, turns }));
    }
    for (number, pack) in region.packs.iter().enumerate() {
        let columns = pack.source.1.shape[0];
        if pack.norm.is_some() {
            let turns = loaded(&(pack.users.start..pack.users.start + 1));
            tenants.push((Tenant::NormWeight(number), Lifetime { size: vectors(columns * size_of::<f32>()), turns }));
        }
        if pack.is_kept {
            let Member::Product { group, .. } = region.members[pack.users.start] else { continue };
            let columns = columns.next_multiple_of(column_multiple(flow.products(group).weights[0].data_type));
            let size = hmx_prepared_vectors(choice.chunk.next_multiple_of(HMX_TILE_ROWS), columns);
            tenants.push((Tenant::Pack(number), Lifetime { size, turns: pack.users.clone() }));
        }
    }
    (tenants, heirs)
}

fn is_chain(member: Member) -> bool {
    matches!(member, Member::Product { second: Some(_), .. })
}

/// The local that a member may write its one result over: an input of the same layout that nothing needs afterwards.
fn overwritten_input(flow: &Flow, region: &Region, at: usize, made: &Local) -> Option<usize> {
    let group = &flow.groups[region.members[at].last_group()].group;
    let (inputs, &[result]) = (group.work.inputs(), &group.results[..]) else { return None };
    let is_candidate = |&number: &usize| match (&group.work, region.members[at]) {
        // The activations are packed before any result is written.
        (Work::Products(products), Member::Product { .. }) => {
            matches!(products.finish, Finish::Add(addend) if addend == result) && number == inputs.len() - 1
        }
        // A unit's results replace its own queries, which it has read first.
        (Work::Op(Op::Attention { queries, .. }), _) => {
            let ([columns, tokens, heads, sequences], [element, token, head, sequence]) =
                (queries.shape, queries.strides);
            let as_result = Tensor {
                shape: [columns, heads, tokens, sequences],
                strides: [element, head, token, sequence],
                ..*queries
            };
            number == 0
                && as_result == result
                && group.inputs[1..].iter().all(|other| other.value != group.inputs[0].value)
        }
        (Work::Op(op), _) => {
            let same_value = (0..inputs.len()).filter(|&other| group.inputs[other].value == group.inputs[number].value);
            op.works_in_place()
                && same_value.into_iter().all(|other| inputs[other] == result && group.inputs[other].skipped == 0)
        }
        _ => false,
    };
    (0..inputs.len()).filter(is_candidate).filter(|&number| group.inputs[number].skipped == 0).find_map(|number| {
        let local = region.local(group.inputs[number].value)?;
        let earlier = &region.locals[local];
        let is_free = earlier.users.end == at + 1 && !earlier.escapes && earlier.stride == made.stride;
        is_free.then_some(local)
    })
}
