//! Which attention is accepted. `blocking` cuts it up, in the way that `cost` expects to be quickest.

mod blocking;
mod cost;

use super::blocks::{as_cache, is_only_for_weights};
use super::view::{F32_STRIDE, View};
use super::{Draft, Footprint, Op, Refusal, Source, Split, check_rows, require};
use crate::{DataType, Engines, Tensor};
use bytemuck::Zeroable;
use fastrpc_idl::FastDiv;
use fastrpc_idl::attention::{Layout, Params};
use fastrpc_idl::batch::Opcode;
use std::f32::consts::LOG2_E;

/// The greatest [`Attention::max_bias`]. The slopes are scaled into fp16, which has no room for smaller ones.
const MAX_BIAS: f32 = 16.0;
/// The greatest [`Params::gain`].
const MAX_GAIN: f32 = 32.0;

/// How attention makes its scores: `cap tanh(scale q·k / cap) + slope mask`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Attention {
    /// What the dot products are multiplied by.
    pub scale: f32,
    /// The soft cap, or 0 for none.
    pub cap: f32,
    /// ALiBi's slopes fall from head to head, to `2^−max_bias`. With 0 all are 1.
    pub max_bias: f32,
}

/// Adds ALiBi's slope for each head to the plan's constants.
///
/// With `n` the greatest power of two among the heads, head `h < n` has `2^(−max_bias (h + 1) / n)`. The heads beyond
/// take the slopes halfway between those.
pub(super) fn slopes(draft: &mut Draft, heads: usize, max_bias: f32) -> Result<View, Refusal> {
    let n = 1 << heads.ilog2();
    let steps = |head: usize| if head < n { head as f32 + 1.0 } else { (head - n) as f32 + 0.5 };
    let slope = |head: usize| (-max_bias.max(0.0) * steps(head) / n as f32).exp2();
    draft.constant((0..heads).map(|head| slope(head).to_bits()), &[heads])
}

/// Plans [`Op::Attention`] as one step, after any that expand its keys and values. `sinks` has one more score for each head,
/// of a position with no value. `scores` has the scale, the soft cap, and ALiBi's `max_bias`, which gives each head a slope
/// that multiplies its mask.
#[allow(clippy::too_many_arguments)]
pub(super) fn plan(
    draft: &mut Draft,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Option<Tensor>,
    sinks: Option<Tensor>,
    scores: Attention,
    result: &Tensor,
) -> Result<(), Refusal> {
    use DataType::{F16, F32};
    let [depth, tokens, heads, sequences] = queries.shape;
    let positions = keys.shape[1];

    if is_only_for_weights(keys.data_type) || is_only_for_weights(values.data_type) {
        // Plan it again, with F32 copies of such keys or values. Inputs 3 and on are the mask and the sinks.
        let mut inputs = vec![draft.input(0), as_cache(draft, 1)?, as_cache(draft, 2)?];
        inputs.extend((3..draft.plan.inputs.len()).map(|index| draft.input(index)));
        let op = Op::Attention { queries, keys: inputs[1].tensor(), values: inputs[2].tensor(), mask, sinks, scores };
        return draft.include(&op, &Vec::from_iter(&inputs), &draft.output());
    }

    // Refuse what the kernel cannot take.
    require!(draft.device.attention_engines != Engines::None, "attention is turned off (GGML_HEXAGON_FA_SELECT=0)");
    require!(
        queries.data_type == F32 && result.data_type == F32,
        "{} queries or {} results",
        queries.data_type,
        result.data_type
    );
    require!(
        result.shape == [values.shape[0], heads, tokens, sequences],
        "{queries} and {values} do not make {result}"
    );
    for cache in [&keys, &values] {
        require!(cache.data_type.is_for_caches(), "a {} cache", cache.data_type);
        let shares = heads.is_multiple_of(cache.shape[2]) && sequences.is_multiple_of(cache.shape[3]);
        require!(
            shares && keys.shape[0] == depth && cache.shape[1] == positions && !cache.is_empty(),
            "{cache} does not go with {queries}"
        );
    }
    if let Some(mask) = mask {
        let covers = mask.shape[0] >= positions && mask.shape[1] >= tokens && !mask.is_empty();
        require!(mask.data_type == F16 && covers, "{mask} is no mask for {queries}");
    }
    require!(
        sinks.is_none_or(|sinks| sinks.data_type == F32 && sinks.shape[0] >= heads && !sinks.is_empty()),
        "the sinks are not an F32 for each head"
    );
    require!(scores.max_bias <= MAX_BIAS, "a greatest bias of {}; {MAX_BIAS} is the limit", scores.max_bias);
    draft.plan.inputs.iter().chain([result]).try_for_each(|tensor| check_rows("its", tensor))?;

    // The softmax works in powers of two, so its scores take a factor of log₂ e. What the whole scale has above 1 is split off
    // as a power of two, the gain. The rest goes into the queries, which thus do not grow on their way to fp16, unless the gain
    // stops at `MAX_GAIN`. That is the most that fp16 holds in the 1024ths in which the kernel applies it.
    let gain = (scores.scale.abs() * LOG2_E).log2().ceil().exp2().clamp(1.0, MAX_GAIN);
    let cap = scores.cap.abs() * LOG2_E / gain;

    // The slopes are the plan's only constants.
    slopes(draft, heads, scores.max_bias)?;
    let divisor = |size: usize| FastDiv::new(size as u32);
    let base = Params {
        // The heads, and the sequences, of the queries that share one of the cache.
        head_shares: [keys, values].map(|cache| divisor(heads / cache.shape[2])),
        sequence_shares: [keys, values].map(|cache| divisor(sequences / cache.shape[3])),
        mask_periods: [2, 3].map(|dim| divisor(mask.map_or(1, |mask| mask.shape[dim]))),
        wide_cache: [keys, values].iter().any(|cache| cache.data_type == F32).into(),
        masked: mask.is_some().into(),
        sinks: sinks.is_some().into(),
        // There is no soft cap, and no slope to apply.
        plain: (cap == 0.0 && (scores.max_bias <= 0.0 || mask.is_none())).into(),
        scale: scores.scale * LOG2_E / gain,
        gain,
        cap: if cap == 0.0 { [0.0; 2] } else { [cap, 1.0 / cap] },
        ..Params::zeroed()
    };

    // Fill in the blocking, and add the step. The mask and the sinks, which may be absent, are its last tensors.
    let work = blocking::Work { device: draft.device, base, queries, cache: [keys, values] };
    let params = work.cheapest().ok_or_else(|| draft.too_little_vtcm())?;
    draft.plan.hmx = params.hmx != 0;
    // The step's first tensors are the queries, the keys, the values, the result and the slopes.
    let tensors = [Source::Input(0), Source::Input(1), Source::Input(2), Source::Output(0), Source::Constants];
    let tensors = tensors.into_iter().chain((3..draft.plan.inputs.len()).map(Source::Input)).collect();
    let vtcm = Layout::new(&params, [depth, values.shape[0]]).total(&params);
    draft.step(Opcode::Attention, tensors, &params, split_sweeps(&params, result), vtcm);
    // If the threads share each block of the cache, all wait for the first. The feed must then not start transfers ahead of it.
    draft.plan.steps.last_mut().expect("it was just added").needs_dma_first = params.shares_blocks != 0;
    Ok(())
}

/// Finds where the sweeps may be divided among NPUs, such that no two write the same cache line of the result.
fn split_sweeps(params: &Params, result: &Tensor) -> Split {
    // A sweep's number has a digit for each of the result's outer dimensions: heads, tokens and sequences. `digits` is the
    // bytes for one step of each, and `within` the strides between the elements of one sweep.
    let radices = [params.radices[0].get() as usize, params.radices[1].get() as usize, result.shape[3]];
    let sweep_shape = [params.heads, params.tokens * params.units, 1].map(|count| count as isize);
    let strides = [1, 2, 3].map(|dim| result.strides[dim] as isize);
    let digits = (0..3).map(|dim| sweep_shape[dim] * strides[dim]).collect();
    let within = (0..3).filter(|&dim| sweep_shape[dim] > 1).map(|dim| strides[dim]).chain([F32_STRIDE]).collect();
    Split::new(&radices, &[Footprint { offset: 0, digits, within }])
}
