//! A rough model of a region's cycles. It only ranks the ways to cut a graph up, so an error costs speed and never a result.

use super::flow::Flow;
use super::graph::Input;
use super::map::{Map, has_tiled_slabs};
use super::region::{Member, Region};
use super::tenants::Tenant;
use super::tokens::with_tokens;
use crate::plan::Rates;
use crate::{Device, Tensor};
use fastrpc_idl::matmul::{Engine, Epilogue};
use fastrpc_idl::{TileFormat, VECTOR_BYTES};

// All cycles are as the simulator counts them.
/// The cycles to start an op on all threads, and to end it.
const OP_START: f32 = 4000.0;
/// The same for a product, during which HMX waits for its first weights and for its last results to be finished.
const PRODUCT_START: f32 = 18_000.0;

// The packets that each kind of work takes for a vector of fp32.
const PACK: f32 = 5.0;
const PACK_SLAB: f32 = 3.5;
const PACK_BYTES: f32 = 9.0;
const FINISH: f32 = 3.0;
const GATE: f32 = 10.0;
const POINTWISE: f32 = 3.0;

/// The work of the HVX threads is never hidden entirely, and costs about this share of its own time.
const VECTOR_SHARE: f32 = 0.4;
/// The share of VTCM that a product on its own has for its prepared rows.
const PREPARED_SHARE: f32 = 0.55;

/// What a step moves between memory and VTCM, beside any weights, in bytes.
#[derive(Clone, Copy, Default)]
struct Traffic {
    /// What it fetches while it packs its rows, or `None` if those are packed already.
    packing: Option<usize>,
    /// Whether those rows are a tiled slab, which is quicker to pack.
    packs_slab: bool,
    /// The results that it stores, and any addend that it fetches.
    rest: usize,
}

/// The bytes of so many tokens, or of all of a tensor that has none.
fn bytes(tensor: &Tensor, axis: Option<usize>, tokens: usize) -> usize {
    let part = with_tokens(*tensor, axis, tokens);
    part.row_bytes() * part.shape[1..].iter().product::<usize>()
}

/// Estimates the cycles of a group that runs alone. One that cannot be cut along tokens can be in no region. It counts as 0,
/// since it costs the same however the graph is cut into regions.
pub(super) fn alone(device: &Device, flow: &Flow, group: usize) -> f32 {
    let stage = &flow.groups[group];
    let rates = Rates::of(device);
    let Some(axes) = &stage.axes else { return 0.0 };
    // Outside a region, no operand is resident. A product has no `hmx`, and counts as an op, if it runs on HVX or is too deep
    // for one pass.
    if stage.hmx.is_none() {
        return op(rates, flow, group, axes.tokens, |_| false);
    }
    let rows = flow.products(group).activations;
    // A product whose prepared rows do not all fit takes them in chunks, and reads its weights again for each.
    // They count as two bytes for each element, though `HmxBytes` takes one. Their tokens are dimension 1.
    let prepared_bytes = axes.tokens * rows.shape[0] * size_of::<u16>();
    let chunks = (prepared_bytes as f32 / (PREPARED_SHARE * device.vtcm_bytes as f32)).ceil();
    let tokens = axes.tokens.div_ceil(chunks as usize);
    let traffic = Traffic {
        packing: Some(bytes(&rows, Some(1), tokens)),
        packs_slab: false,
        rest: finishing(flow, group, tokens, |_| false),
    };
    chunks * (PRODUCT_START + product(rates, flow, group, tokens, traffic))
}

/// The cycles of a region, over all its chunks.
pub(super) fn region(device: &Device, flow: &Flow, region: &Region, map: &Map) -> f32 {
    let whole_chunks = region.tokens / map.choice.chunk;
    let rest = region.tokens % map.choice.chunk;
    let of = |tokens: usize| if tokens == 0 { 0.0 } else { chunk(Rates::of(device), flow, region, map, tokens) };
    whole_chunks as f32 * of(map.choice.chunk) + of(rest)
}

/// Estimates a region's cycles for one chunk of so many tokens: those of its members, and of the *moves* that load and store
/// its resident values.
fn chunk(rates: Rates, flow: &Flow, region: &Region, map: &Map, tokens: usize) -> f32 {
    let members: f32 = (0..region.members.len()).map(|at| member(rates, flow, region, map, at, tokens)).sum();

    let moved_by_products = [map.loaded_by_first(flow, region), map.stored_by_last(flow, region)];
    let mut moves = 0.0;
    for placed in &map.tenants {
        let (Tenant::Value(number) | Tenant::Reloaded(number)) = placed.tenant else { continue };
        let info = &region.values[number];
        // A move runs beside a member, and so is hidden, unless it loads what the first member waits for or stores what the
        // last has made. A value with no maker is loaded, and one that is made and not stored does not move.
        let is_at_edge = match info.maker {
            _ if placed.tenant == Tenant::Reloaded(number) => false,
            None => map.awaiting_member(region, placed, number) == 0,
            Some(maker) if map.is_stored(region, number) => maker + 1 == region.members.len(),
            Some(_) => continue,
        };
        // A product that makes the move itself hides even that.
        let is_exposed = is_at_edge && !moved_by_products.contains(&Some(number));
        // Even a hidden move costs a share of its time, as it slows HMX down. One that is exposed costs all its time besides.
        let cycles = rates.moving(info.rows(tokens).shape.iter().product());
        moves += cycles * (rates.traffic_share() + f32::from(is_exposed));
    }
    members + moves
}

/// Estimates the cycles of the member `at` of a region for so many tokens, which are dimension 1 of a product's operands.
fn member(rates: Rates, flow: &Flow, region: &Region, map: &Map, at: usize, tokens: usize) -> f32 {
    let is_resident = |input: Input| map.find_value(region, input.value, at).is_some();
    let Member::Product { group, packed, second } = region.members[at] else {
        return op(rates, flow, region.members[at].last_group(), tokens, is_resident);
    };

    // Only the rows' first user packs them, and fetches them unless they are in VTCM by then.
    let packed = &region.packed_rows[packed];
    let is_there = is_resident(packed.source) && !(at == 0 && map.loaded_by_first(flow, region).is_some());
    let fetched = if is_there { 0 } else { bytes(&packed.rows, Some(1), tokens) };
    let packing = (at == packed.users.start).then_some(fetched);
    let Some(second) = second else {
        let traffic = Traffic { packing, packs_slab: false, rest: finishing(flow, group, tokens, is_resident) };
        return PRODUCT_START + product(rates, flow, group, tokens, traffic);
    };

    // A chain starts both its products for each slab. Every slab but the first adds to the sums so far, which go out
    // and come back unless they are resident.
    let slabs = flow.products(second).activations.shape[0].div_ceil(map.slabs[at]);
    let last = &flow.groups[second].group;
    let sums = (slabs - 1) * bytes(&last.results()[0], Some(1), tokens);
    let moved_sums = if is_resident(last.stored[0].value.into()) { 0 } else { 2 * sums };
    // The slab stays in VTCM, so the first product stores nothing, and the second packs its rows without fetching any.
    let first_traffic = Traffic { packing, packs_slab: false, rest: 0 };
    let second_traffic = Traffic {
        packing: Some(0),
        packs_slab: has_tiled_slabs(flow, region, at),
        rest: finishing(flow, second, tokens, is_resident) + moved_sums,
    };
    // The last term is HVX's time to add those sums, at `FINISH` packets for each vector. It overlaps HMX's work, and is
    // charged at `traffic_share`, as hidden DMA is. That share is a choice.
    2.0 * slabs as f32 * PRODUCT_START
        + product(rates, flow, group, tokens, first_traffic)
        + product(rates, flow, second, tokens, second_traffic)
        + rates.traffic_share() * rates.packets(FINISH * (sums / VECTOR_BYTES) as f32)
}

/// The bytes that a product moves as it finishes so many tokens: those of its results and its addend that are not resident.
/// The tokens are their rows, dimension 1.
fn finishing(flow: &Flow, group: usize, tokens: usize, is_resident: impl Fn(Input) -> bool) -> usize {
    let own = &flow.groups[group].group;
    let mut total = 0;
    for (stored, result) in own.stored.iter().zip(own.results()) {
        if !is_resident(stored.value.into()) {
            total += bytes(result, Some(1), tokens);
        }
    }
    // An addend is the last input, and counts as large as the result.
    if flow.products(group).epilogue() == Epilogue::Add && !is_resident(own.inputs[own.inputs.len() - 1]) {
        total += bytes(&own.results()[0], Some(1), tokens);
    }
    total
}

/// Estimates the cycles of a group of products on HMX for so many tokens, apart from its start. `traffic` has the bytes that
/// it moves beside its weights: `packing` is those that it fetches to pack its rows, or `None` if they are packed already,
/// and `rest` is its results and addend. `packs_slab` says that the rows are a chain's slab which is in tiles already, and so
/// is quicker to pack.
fn product(rates: Rates, flow: &Flow, group: usize, tokens: usize, traffic: Traffic) -> f32 {
    let products = flow.products(group);
    let weights = products.weights[0];
    let stripes: usize = products.weights.iter().map(|weights| weights.shape[1].div_ceil(TileFormat::ROWS)).sum();
    // A tile is 32 columns of a stripe.
    let tiles = (stripes * weights.shape[0].div_ceil(32)) as f32;
    let hmx = flow.groups[group].hmx.expect("it is on HMX");
    // HMX's cycles for each tile, and HVX's packets to convert one.
    let (multiplying, converting) = rates.hmx_tile(hmx, weights.data_type, tokens);
    // The packets to pack a vector of activations, by the engine.
    let per_vector = match hmx.0 {
        Engine::HmxBytes => PACK_BYTES,
        _ if traffic.packs_slab => PACK_SLAB,
        _ => PACK,
    };
    // The packets for each vector of sums. A gate takes two such vectors at once.
    let finishing = FINISH + if products.epilogue() == Epilogue::Gate { GATE / 2.0 } else { 0.0 };
    let on_hvx = rates.packets(tiles * converting + (stripes * tokens) as f32 * finishing);
    // A job's results are a short line of each row.
    // That is a vector for each of a pair of stripes, or one for a gate of the two.
    let line_bytes = VECTOR_BYTES * if products.epilogue() == Epilogue::Gate { 1 } else { 2 };
    let moving =
        rates.moving(stripes * TileFormat::ROWS * weights.row_bytes()) + rates.scattering(traffic.rest, line_bytes);
    // A vector has 32 activations. Packing them overlaps their fetch.
    let packing =
        |fetched: usize| rates.packets((tokens * weights.shape[0] / 32) as f32 * per_vector).max(rates.moving(fetched));
    // Packing comes first. Then HMX, HVX and DMA overlap, so the slowest counts in full, and the latter two cost a
    // share besides.
    traffic.packing.map_or(0.0, packing)
        + (tiles * multiplying).max(on_hvx).max(moving)
        + rates.traffic_share() * moving
        + VECTOR_SHARE * on_hvx
}

/// Estimates the cycles for so many tokens of a group that is no product on HMX, or is one too deep for a single pass. Its
/// arithmetic takes the same time in a region or out of one, so that counts only as a flat rate for each vector. What differs
/// is the bytes that DMA moves.
fn op(rates: Rates, flow: &Flow, group: usize, tokens: usize, is_resident: impl Fn(Input) -> bool) -> f32 {
    let own = &flow.groups[group].group;
    let axes = flow.groups[group].axes.as_ref().expect("it has tokens");
    let tensors = own.tensors();
    // The bytes of all operands, and of those that are in memory.
    let mut all = 0;
    let mut moved = 0;
    let mut count = |operand: Input, bytes: usize| {
        all += bytes;
        moved += if is_resident(operand) { 0 } else { bytes };
    };
    for ((tensor, &axis), &input) in tensors.iter().zip(&axes.inputs).zip(&own.inputs) {
        count(input, bytes(tensor, axis, tokens));
    }
    for (stored, result) in own.stored.iter().zip(own.results()) {
        let written = match axes.results {
            Some(axis) => bytes(result, Some(axis), tokens),
            // Rows that ids scatter are about as many bytes as their source, the first input.
            None => bytes(&tensors[0], Some(1), tokens),
        };
        count(stored.value.into(), written);
    }
    let moving = rates.moving(moved);
    // DMA overlaps the arithmetic. Even hidden, it is charged its `traffic_share`, which favours plans that move less.
    OP_START + rates.packets(POINTWISE * (all / VECTOR_BYTES) as f32).max(moving) + rates.traffic_share() * moving
}
