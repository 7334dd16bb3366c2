//! Chooses which of a region's values are resident in VTCM and for how long, and which results take over the room of an input.

use super::flow::Flow;
use super::group::Work;
use super::map::Choice;
use super::place::{Lifetime, Many};
use super::region::{Member, Region, ValueInfo};
use crate::{Finish, Op, Tensor};
use fastrpc_idl::VECTOR_BYTES;
use fastrpc_idl::matmul::{HMX_TILE_VECTORS, column_multiple, hmx_prepared_vectors};
use std::ops::Range;

/// No input that takes more of VTCM than this is loaded.
const LOADED_SIXTEENTHS: usize = 6;

/// Which inputs VTCM holds, beside the values between the members.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Loading {
    /// Those that are read more than once, and those that are `Late`. It also holds results that only leave the region: the sums of
    /// a chain, and the result of an op that a product follows, which is stored beside that product.
    Thrifty,
    /// Each that a `Member::Op` is the last to read, for that op alone. It is loaded beside an earlier member, where the op
    /// would wait. A value that a chain packs and such an op reads is *parked*: the chain's result takes its room, and it is
    /// loaded again.
    Late,
    /// No input at all.
    None,
}

/// Something that lies in VTCM, by its number among the region's `values` or `packed_rows`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Tenant {
    Value(usize),
    /// A parked value, when it comes back.
    Reloaded(usize),
    Packed(usize),
    /// The weight of the norm that is applied as those rows are packed.
    NormWeight(usize),
}

/// A tenant that is written over another, by their numbers among the tenants.
#[derive(Clone, Copy)]
pub(super) struct Heir {
    pub heir: usize,
    /// The first tenant that had this room.
    pub first: usize,
}

/// What is resident. A tenant is live during the members for which it needs its room.
#[derive(Default)]
pub(super) struct Tenancies {
    pub tenants: Many<(Tenant, Lifetime)>,
    pub heirs: Many<Heir>,
}

/// The vectors that so many bytes take. They are whole tiles, since HMX's operands are aligned to those.
pub(super) fn vectors(bytes: usize) -> usize {
    bytes.div_ceil(VECTOR_BYTES).next_multiple_of(HMX_TILE_VECTORS)
}

/// The live range of something that is loaded for these members. The load starts a member before.
fn loaded_for(users: Range<usize>) -> Range<usize> {
    users.start.saturating_sub(1)..users.end
}

/// Chooses what a region keeps in a VTCM of so many vectors, and during which members. `choice` has the size of a chunk, and
/// says which inputs are loaded: `Thrifty` loads all that pays, and `Late` what a plain op is the last to read. Both load a row
/// that serves all tokens. A loaded value has its room from a member early, as `loaded_for` gives it, since its load runs
/// beside that member.
pub(super) fn choose(flow: &Flow, region: &Region, choice: Choice, vtcm: usize) -> Tenancies {
    let mut tenancies = Tenancies::default();
    let is_thrifty = choice.loading == Loading::Thrifty;
    for (number, info) in region.values.iter().enumerate().filter(|(_, info)| info.can_reside) {
        let size = vectors(info.stride * if info.is_shared { 1 } else { choice.chunk });
        // The members that use it, from its maker on if it has one.
        let users = info.users.clone();
        let last_user = users.end - 1..users.end;
        let may_load = choice.loading != Loading::None && size <= vtcm / 16 * LOADED_SIXTEENTHS;
        // Parking saves room at the price of another load. So it is left to `Late`, which is tried if `Thrifty` does not fit.
        let parked_at = parking_chain(flow, region, number).filter(|_| may_load && choice.loading == Loading::Late);
        // The members during which it has room. A value with no maker is an input of the region, and one that is skipped stays
        // in memory.
        let live = match (info.maker, parked_at) {
            (None, Some(chain)) => loaded_for(users.start..chain + 1),
            (Some(_), Some(chain)) => users.start..chain + 1,
            (None, _) if !may_load => continue,
            // One row that serves all tokens. An op would fetch it on the dispatcher's DMA engine, which the loads and stores
            // use too, and so wait behind those.
            (None, _) if info.is_shared => loaded_for(users),
            (None, _) if is_thrifty && info.reads > 1 => loaded_for(users),
            (None, _) if may_load_late(region, info) => late_load_start(region, info)..users.end,
            // No member reads it. Rather than the op waiting to store it, the product that follows hides that. It keeps its
            // room meanwhile.
            (Some(maker), _) if is_thrifty && info.reads == 0 && is_before_product(region, maker) => maker..maker + 2,
            // A chain's result is worth its room even if no member reads it, as each slab after the first adds to it.
            (Some(maker), _) if info.reads > 0 || (is_thrifty && region.members[maker].is_chain()) => {
                // A store may last to the end of the chunk.
                users.start..if info.escapes { region.members.len() } else { users.end }
            }
            _ => continue,
        };
        if let Some(maker) = info.maker {
            tenancies.inherit(flow, region, maker, info);
        }
        tenancies.tenants.push((Tenant::Value(number), Lifetime { size, live }));
        if parked_at.is_some() {
            tenancies.tenants.push((Tenant::Reloaded(number), Lifetime { size, live: loaded_for(last_user) }));
        }
    }

    // Packed rows need their norm's weight while they are made, and room of their own if they outlast that step.
    for (number, packed) in region.packed_rows.iter().enumerate() {
        let columns = packed.rows.shape[0];
        if packed.norm.is_some() {
            let size = vectors(columns * size_of::<f32>());
            let live = loaded_for(packed.users.start..packed.users.start + 1);
            tenancies.tenants.push((Tenant::NormWeight(number), Lifetime { size, live }));
        }
        if packed.is_kept {
            let Member::Product { group, .. } = region.members[packed.users.start] else { continue };
            let columns = columns.next_multiple_of(column_multiple(flow.products(group).weights[0].data_type));
            let rows = choice.chunk.next_multiple_of(packed.engine.row_multiple());
            let size = hmx_prepared_vectors(packed.engine, rows, columns);
            tenancies.tenants.push((Tenant::Packed(number), Lifetime { size, live: packed.users.clone() }));
        }
    }
    tenancies
}

impl Tenancies {
    /// Lets the tenant that is added next, the result that the member `at` has `made`, take over the room of an input that
    /// the member is done with, if there is one. It is noted as an *heir* of the first tenant that had that room.
    fn inherit(&mut self, flow: &Flow, region: &Region, at: usize, made: &ValueInfo) {
        let is_vacated = |input: usize, (tenant, lifetime): &(Tenant, Lifetime)| {
            let is_parked = self.tenants.iter().any(|(other, _)| *other == Tenant::Reloaded(input));
            // A value that is needed after the region may still be being stored from there. The store of a parked one is
            // awaited.
            [Tenant::Value(input), Tenant::Reloaded(input)].contains(tenant)
                && lifetime.live.end == at + 1
                && (is_parked || !region.values[input].escapes)
        };
        let mut inputs = input_in_place(flow, region, at, made).into_iter().chain(packed_input(flow, region, at));
        let Some(earlier) = inputs.find_map(|input| self.tenants.iter().position(|tenant| is_vacated(input, tenant)))
        else {
            return;
        };
        let first = self.heirs.iter().find(|known| known.heir == earlier).map_or(earlier, |known| known.first);
        self.heirs.push(Heir { heir: self.tenants.len(), first });
    }
}

/// Whether a member is a `Member::Op` that a product follows. Its result is better stored beside that, than by the op itself.
fn is_before_product(region: &Region, at: usize) -> bool {
    matches!(region.members[at..], [Member::Op { .. }, Member::Product { .. }, ..])
}

/// Whether [`Loading::Late`] would load or park anything.
pub(super) fn has_late_loads(flow: &Flow, region: &Region) -> bool {
    let mut values = region.values.iter().enumerate();
    values.any(|(number, info)| {
        (info.maker.is_none() && may_load_late(region, info)) || parking_chain(flow, region, number).is_some()
    })
}

/// Whether a value's last reader is a `Member::Op`, and the member before does not need it, so that it can be loaded meanwhile.
fn may_load_late(region: &Region, info: &ValueInfo) -> bool {
    let last = info.users.end - 1;
    info.can_reside
        && !info.is_shared
        && matches!(region.members[last], Member::Op { .. })
        && last > info.earlier_reader.map_or(0, |earlier| earlier + 1)
}

/// The member beside which a value is loaded for its last reader: the latest product that does not read it, since that takes
/// longer than the load does. Failing that, it is the member before.
fn late_load_start(region: &Region, info: &ValueInfo) -> usize {
    let last = info.users.end - 1;
    let mut free = info.earlier_reader.map_or(0, |earlier| earlier + 1)..last;
    free.rfind(|&at| matches!(region.members[at], Member::Product { .. })).unwrap_or(last - 1)
}

/// The member during which the value of that `number` could be parked: a chain that packs it, and whose result a later member
/// reads.
fn parking_chain(flow: &Flow, region: &Region, number: usize) -> Option<usize> {
    let info = &region.values[number];
    let at = info.earlier_reader.filter(|&at| region.members[at].is_chain())?;
    let result = region.values.iter().find(|result| result.maker == Some(at))?;
    let needs_room = result.can_reside && result.reads > 0 && input_in_place(flow, region, at, result).is_none();
    (needs_room && packed_input(flow, region, at) == Some(number) && may_load_late(region, info)).then_some(at)
}

/// The number of the value that the member `at` packs, if that is not also its addend and the member has one result. All rows
/// are packed before any of the result is written, so the result may take the value's room.
fn packed_input(flow: &Flow, region: &Region, at: usize) -> Option<usize> {
    let member @ Member::Product { packed, .. } = region.members[at] else { return None };
    let packed = &region.packed_rows[packed];
    let last = &flow.groups[member.last_group()].group;
    let has_addend = matches!(flow.products(member.last_group()).finish, Finish::Add(_));
    let is_addend = has_addend && last.inputs.last().is_some_and(|addend| addend.value == packed.source.value);
    region
        .number_of(packed.source.value)
        .filter(|_| packed.users.start == at && last.results().len() == 1 && !is_addend)
}

/// Finds a value that the member `at` can write its one result, `made`, over in place, and gives its number. The member must
/// read each element of it just where the result's goes, and nothing may need it afterwards.
fn input_in_place(flow: &Flow, region: &Region, at: usize, made: &ValueInfo) -> Option<usize> {
    let group = &flow.groups[region.members[at].last_group()].group;
    let inputs = group.tensors();
    let &[result] = group.results() else { return None };
    let is_candidate = |&number: &usize| match (&*group.work, region.members[at]) {
        (Work::Products(products), Member::Product { .. }) => {
            // A product can replace only its addend, which is its last input.
            matches!(products.finish, Finish::Add(addend) if addend == result) && number == inputs.len() - 1
        }
        // Attention reads some queries before it writes their results, which can replace them. It has the heads and the
        // tokens the other way round in its result.
        (Work::Op(Op::Attention { queries, .. }), _) => {
            let [columns, tokens, heads, sequences] = queries.shape;
            let [element, token, head, sequence] = queries.strides;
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
            // Every input that names this value must read each element just where its result goes.
            let mut same_value =
                (0..inputs.len()).filter(|&other| group.inputs[other].value == group.inputs[number].value);
            op.works_in_place() && same_value.all(|other| inputs[other] == result && group.inputs[other].skipped == 0)
        }
        _ => false,
    };
    (0..inputs.len()).filter(is_candidate).filter(|&number| group.inputs[number].skipped == 0).find_map(|number| {
        let candidate = region.number_of(group.inputs[number].value)?;
        let earlier = &region.values[candidate];
        // A *shared* value is one row that serves all tokens. `stride` is the bytes from one token to the next.
        let is_free =
            earlier.users.end == at + 1 && !earlier.escapes && !earlier.is_shared && earlier.stride == made.stride;
        is_free.then_some(candidate)
    })
}
