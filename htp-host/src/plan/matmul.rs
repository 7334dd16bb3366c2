//! Which matrix products are accepted, and which engine gets them.

use super::blocking::{Work, cheapest, cheapest_fed};
use super::pointwise::check_formula;
use super::{Binary, Device, Draft, Footprint, Plan, Refusal, Source, Split, check_rows, require};
use crate::{Buffer, DataType, Engines, Tensor, Tiling};
use bytemuck::Zeroable;
use fastrpc_idl::batch::{Opcode, unfed_vectors};
use fastrpc_idl::matmul::{
    Blocking, Engine, Epilogue, MAX_EXPERTS, MAX_SEGMENTS, MAX_TARGETS, Params, step_columns, stripe_bytes,
};
use fastrpc_idl::pointwise::Formula;
use fastrpc_idl::{TileFormat, VECTOR_BYTES};

/// Products that share their activations, which are then prepared once. See [`Device::plan_products`].
#[derive(Clone, Debug, PartialEq)]
pub struct Products {
    /// One to three, as for [`Op::MulMat`](super::Op::MulMat). They may differ only in their rows, and then only if the
    /// activations are a matrix.
    pub weights: Vec<Tensor>,
    /// The shared input.
    pub activations: Tensor,
    /// With these, the products are as for [`Op::MulMatId`](super::Op::MulMatId).
    pub ids: Option<Tensor>,
    /// What becomes of the products.
    pub finish: Finish,
    /// Asks for sums and results in fp32, which rules out HMX.
    pub precise: bool,
}

/// What becomes of [`Products`].
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Finish {
    /// Each is a result.
    Store,
    /// The one product, a matrix, is added to this F32 tensor of its shape, or to a single row.
    Add(Tensor),
    /// The one result is this function of the two products.
    Combine(Binary),
}

impl Device {
    /// Works out how to compute `products` into `results`. The plan's inputs are in the order of their fields.
    pub fn plan_products(&self, products: &Products, results: &[Tensor]) -> Result<Plan, Refusal> {
        let addend = if let Finish::Add(addend) = products.finish { Some(addend) } else { None };
        let inputs = products.weights.iter().copied().chain([products.activations]).chain(products.ids).chain(addend);
        self.draft("Products", inputs.collect(), results.to_vec(), |draft| lower(draft, products, results))
    }
}

/// Plans [`Op::MulMat`](super::Op::MulMat).
pub(super) fn dense(
    draft: &mut Draft,
    weights: Tensor,
    activations: Tensor,
    precise: bool,
    result: &Tensor,
) -> Result<(), Refusal> {
    lower(
        draft,
        &Products { weights: vec![weights], activations, ids: None, finish: Finish::Store, precise },
        &[*result],
    )
}

/// Plans [`Op::MulMatId`](super::Op::MulMatId).
pub(super) fn routed(
    draft: &mut Draft,
    weights: Tensor,
    activations: Tensor,
    ids: Tensor,
    precise: bool,
    result: &Tensor,
) -> Result<(), Refusal> {
    lower(
        draft,
        &Products { weights: vec![weights], activations, ids: Some(ids), finish: Finish::Store, precise },
        &[*result],
    )
}

fn lower(draft: &mut Draft, products: &Products, results: &[Tensor]) -> Result<(), Refusal> {
    let Products { ref weights, activations, ids, finish, precise } = *products;
    let (count, [_, m, a, b]) = (weights.len(), activations.shape);
    let (epilogue, gate, counts_fit) = match finish {
        Finish::Store => {
            (Epilogue::None, Formula::zeroed(), (1..=MAX_TARGETS).contains(&count) && results.len() == count)
        }
        Finish::Add(_) => (Epilogue::Add, Formula::zeroed(), count == 1 && results.len() == 1),
        Finish::Combine(operation) => (Epilogue::Gate, operation.formula(), count == 2 && results.len() == 1),
    };
    require!(counts_fit, "{count} products cannot make {} results in this way", results.len());
    check_formula(&gate)?;
    let (first, is_matrix) = (weights[0], ids.is_none() && [a, b] == [1, 1]);
    for (weights, result) in weights.iter().zip(results.iter().cycle()) {
        let rows = ids.map_or([m, a, b], |ids| [ids.shape[0], ids.shape[1], 1]);
        check(draft.device, weights, &activations, result, [weights.shape[1], rows[0], rows[1], rows[2]])?;
        let alike = weights.data_type == first.data_type && weights.shape[2..] == first.shape[2..];
        require!(alike && (is_matrix || *result == results[0]), "{weights} and {first} are not alike");
    }
    if let Finish::Add(addend) = finish {
        let fits = addend.shape == results[0].shape || addend.shape == [first.shape[1], 1, 1, 1];
        require!(is_matrix && fits && addend.data_type == DataType::F32, "{addend} cannot be added to {}", results[0]);
        check_rows("addend", &addend)?;
    }

    let [depth, _, c, d] = first.shape;
    let (matrices, rows_each, run, broadcast) = match ids {
        None => {
            require!(a.is_multiple_of(c) && b.is_multiple_of(d), "{first} does not broadcast to {activations}");
            (c * d, m * (a / c) * (b / d), m, [(a / c) as u32, (b / d) as u32])
        }
        Some(ids) => {
            let [used, tokens, ..] = ids.shape;
            check_ids(&ids)?;
            require!(ids.shape[2..] == [1, 1] && d == 1, "{first} or {ids} has too many dimensions");
            require!([a, b] == [tokens, 1] && used.is_multiple_of(m), "{activations} does not match {ids}");
            require!((1..=MAX_EXPERTS).contains(&c), "{c} experts; 1 to {MAX_EXPERTS} are possible");
            // The ids are not known yet, so assume that they spread evenly.
            let matrices = c.min(used * tokens);
            (matrices, (used * tokens).div_ceil(matrices), 1, [1, 1])
        }
    };
    let footprint =
        |result: &Tensor| Footprint { offset: 0, digits: vec![VECTOR_BYTES as isize], within: result.long_strides() };
    let units = results.iter().map(|result| result.shape[0].div_ceil(TileFormat::ROWS)).sum();
    let split = Split::new(&[units], &Vec::from_iter(results.iter().map(footprint)));
    let npus = if split.is_solo(draft.device.npus as usize) { 1 } else { draft.device.npus as usize };
    let stripes = |rows: usize| rows.div_ceil(TileFormat::ROWS * npus);
    let all_rows = weights.iter().map(|weights| stripes(weights.shape[1]) * TileFormat::ROWS).sum();
    let work = Work {
        weights: Tensor { shape: [depth, all_rows, c, d], ..first },
        stripes: results.iter().map(|result| stripes(result.shape[0])).collect(),
        epilogue,
        matrices,
        rows_each,
        run,
        is_routed: ids.is_some(),
    };
    let [hmx, hvx] = choose(draft, &work, precise)?;
    draft.plan.hmx = hmx.threads != 0;
    let rows = results[0].shape[1..].iter().product::<usize>();
    draft.plan.reads_first =
        npus == 1 && !draft.plan.hmx && hvx.columns as usize >= depth && rows <= (hvx.rows as usize).min(MAX_SEGMENTS);

    let targets = (0..count).flat_map(|index| [Source::Weights(index), Source::Output(index % results.len())]);
    let tensors = [Source::Input(count)]
        .into_iter()
        .chain(targets)
        .chain((count + 1..draft.plan.inputs.len()).map(Source::Input));
    let vtcm = work.layout(Engine::Hmx, &hmx).total.max(work.layout(Engine::Hvx, &hvx).total);
    let params = Params { hmx, hvx, broadcast, targets: count as u32, epilogue: epilogue as u32, gate };
    draft.step(if ids.is_some() { Opcode::MulMatId } else { Opcode::MulMat }, tensors.collect(), &params, split, vtcm);
    Ok(())
}

/// Plans [`Op::GetRows`](super::Op::GetRows) for quantised weights.
pub(super) fn tiled_rows(draft: &mut Draft, weights: Tensor, ids: Tensor, result: &Tensor) -> Result<(), Refusal> {
    check_weights(&weights)?;
    check_ids(&ids)?;
    check_rows("result", result)?;
    require!(result.data_type == DataType::F32, "{} results", result.data_type);
    let (data_type, device) = (weights.data_type, draft.device);
    let step = step_columns(data_type).max(data_type.block_columns());
    let widths = (1..=weights.shape[0].min(1024).div_ceil(step)).rev().map(|steps| steps * step);
    let threads_for = |width: usize| (device.vtcm_bytes / (2 * (stripe_bytes(data_type, width) + 4 * width))) as u32;
    let width = widths.clone().find(|&width| threads_for(width) >= device.hvx_threads).unwrap_or(step);
    let threads = threads_for(width).min(device.hvx_threads);
    if threads == 0 {
        return Err(draft.too_little_vtcm());
    }
    let digits = result.strides[1..].iter().map(|&stride| stride as isize).collect();
    let split = Split::new(&result.shape[1..], &[Footprint { offset: 0, digits, within: vec![4] }]);
    draft.step(
        Opcode::TiledRows,
        vec![Source::Weights(0), Source::Input(1), Source::Output(0)],
        &[threads, width as u32],
        split,
        device.vtcm_bytes / VECTOR_BYTES,
    );
    Ok(())
}

fn check_ids(ids: &Tensor) -> Result<(), Refusal> {
    require!(ids.data_type == DataType::I32, "{} ids", ids.data_type);
    require!(ids.strides[1].is_multiple_of(4), "id rows are not aligned");
    check_rows("id", ids)
}

fn check_weights(weights: &Tensor) -> Result<(), Refusal> {
    let tiled_bytes =
        Tiling::of(&Tensor::contiguous(weights.data_type, weights.shape)).map_or(0, |tiling| tiling.bytes());
    require!(tiled_bytes <= Buffer::MAX_BYTES, "the weights take 2 GiB or more in tiles");
    require!(!weights.is_empty(), "the weights are empty");
    check_rows("weight", weights)
}

fn check(
    device: &Device,
    weights: &Tensor,
    activations: &Tensor,
    result: &Tensor,
    result_shape: [usize; 4],
) -> Result<(), Refusal> {
    use DataType::{BF16, F16, F32};
    require!(device.engines != Engines::None, "matrix products are turned off (GGML_HEXAGON_MM_SELECT=0)");
    let data_type = weights.data_type;
    require!(data_type.tiles().is_some() || matches!(data_type, F32 | F16 | BF16), "{data_type} weights");
    require!(matches!(activations.data_type, F32 | F16), "{} activations", activations.data_type);
    require!(result.data_type == F32, "{} results", result.data_type);
    require!(weights.shape[0] == activations.shape[0], "{weights} and {activations} differ in depth");
    require!(result.shape == result_shape, "the result is {result}, not {result_shape:?}");
    check_weights(weights)?;
    check_rows("activation", activations)?;
    check_rows("result", result)
}

/// The blockings for HMX and for HVX.
fn choose(draft: &Draft, work: &Work, precise: bool) -> Result<[Blocking; 2], Refusal> {
    let device = draft.device;
    let (hvx, hvx_cycles) = cheapest(device, Engine::Hvx, work).ok_or_else(|| draft.too_little_vtcm())?;
    // F32 weights are kept for what is sensitive, such as routers. HMX would cut them to 11 bits.
    let allowed = device.hmx && device.engines != Engines::Hvx && !precise && work.weights.data_type != DataType::F32;
    let on_hmx = |hmx: Option<(Blocking, f32)>, hvx_cycles: f32| {
        hmx.filter(|&(_, cycles)| allowed && (cycles < hvx_cycles || device.engines == Engines::Hmx))
    };
    let hmx = on_hmx(cheapest(device, Engine::Hmx, work), hvx_cycles);
    let unfed = [hmx.map_or(Blocking::zeroed(), |(blocking, _)| blocking), hvx];

    // The feed is never slower, and it also fetches during the ops before.
    let half = Device { vtcm_bytes: unfed_vectors(device.vtcm_bytes / VECTOR_BYTES) * VECTOR_BYTES, ..*device };
    let fed_hvx = cheapest_fed(&half, Engine::Hvx, work).filter(|(fed, _)| fed.columns == hvx.columns);
    let fed_hmx = on_hmx(cheapest_fed(&half, Engine::Hmx, work), fed_hvx.map_or(hvx_cycles, |(_, cycles)| cycles));
    Ok(match (fed_hmx.zip(cheapest(&half, Engine::Hvx, work)), fed_hvx) {
        (Some(((hmx, _), (fallback, _))), _) => [hmx, fallback],
        (None, Some((hvx, _))) if !allowed || device.engines != Engines::Hmx => [Blocking::zeroed(), hvx],
        _ => unfed,
    })
}
