//! Ops of recurrent models.

use super::pointwise::check_floats;
use super::view::{NONE, View};
use super::walk::{Need, Walker};
use super::{Draft, Refusal, require};
use crate::{DataType, Tensor};
use fastrpc_idl::VECTOR_BYTES;
use fastrpc_idl::walk::Kernel;

pub(super) fn convolve(draft: &mut Draft, x: Tensor, taps: Tensor, result: &Tensor) -> Result<(), Refusal> {
    check_floats(draft, &[])?;
    let ([channels, tokens, sequences, _], count) = (result.shape, taps.shape[0]);
    require!(
        count > 0 && x.shape == [count - 1 + tokens, channels, sequences, 1],
        "{x} and {taps} do not make {result}"
    );
    let mut walker = Walker::new(Kernel::Convolve, result.shape.into(), [Need::Pieces; 2]);
    walker.args.words[0] = count as i32;
    // With one token the rows would count as a broadcast, were they not the port's own.
    let window = draft.input(0).pick([1, 0, 2]).port();
    let window = if tokens == 1 { window.own_rows() } else { window.halo(count - 1) };
    let inputs = [window, draft.input(1).pick([1, 0]).port().own_rows()];
    walker.inputs(inputs.map(Some)).output(0, draft.output()).add_to(draft)
}

pub(super) fn solve(draft: &mut Draft, a: Tensor, b: Tensor, result: &Tensor) -> Result<(), Refusal> {
    check_floats(draft, &[])?;
    require!(a.shape[..2] == [b.shape[1]; 2] && result.shape == b.shape, "{a} and {b} do not make {result}");
    let inputs = [draft.input(1).port(), draft.input(0).port().own_columns()];
    let walker = Walker::new(Kernel::Solve, result.shape.into(), [Need::Pieces, Need::Whole]);
    walker.inputs(inputs.map(Some)).output(0, draft.output()).add_to(draft)
}

/// The state goes from step to step through the result. There is a step for each snapshot, and for as many of the
/// earlier tokens as fit in VTCM.
#[allow(clippy::too_many_arguments)]
pub(super) fn delta_net(
    draft: &mut Draft,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    _gate: Tensor,
    _beta: Tensor,
    state: Tensor,
    snapshots: usize,
    result: &Tensor,
) -> Result<(), Refusal> {
    check_floats(draft, &[])?;
    let [size, heads, tokens, sequences] = values.shape;
    let shared = queries.shape[3];
    require!(!values.is_empty() && snapshots > 0, "there are no tokens or no snapshots");
    require!(
        queries.shape == keys.shape && sequences.is_multiple_of(shared),
        "{queries} and {keys} do not go with {values}"
    );
    require!(draft.plan.inputs[..5].iter().all(|input| input.shape[2] == tokens), "the inputs differ in their tokens");
    require!(state.shape == [size, size, heads, sequences], "{state} is no state for {values}");
    let elements = snapshots.saturating_mul(size).saturating_add(tokens).saturating_mul(size * heads * sequences);
    let packed = result.data_type == DataType::F32 && draft.output().is_packed();
    require!(
        packed && result.shape.iter().product::<usize>() == elements,
        "{result} is not {elements} F32 with no gaps"
    );

    // Rows are tokens, and the sequences that share their keys have a dimension of their own.
    let by_sequence = |view: View| view.split(3, sequences / shared);
    let by_token = |view: View| by_sequence(view.pick([0, 2, 1, 3]));
    let outputs = by_token(draft.output().reshaped(&values.shape));
    let states = draft.output().reshaped(&[elements]).slice(0, size * heads * tokens * sequences..elements);
    let states = states.reshaped(&[size, size, heads, sequences, snapshots]);
    let snapshot = |index: usize| by_sequence(states.slice(4, index..index + 1).pick([0, 1, 2, 3]));

    let (padded, len) = (size.next_multiple_of(32), size.div_ceil(64) * 2);
    let private = padded * len + 3 * size;
    let room = draft.device.vtcm_bytes / VECTOR_BYTES / draft.device.hvx_threads as usize;
    let chunk = ((room.saturating_sub(private) / 2).saturating_sub(2 * padded * len) / (5 * len + 2)).max(16);
    let (oldest, mut from, mut first) = (snapshots.min(tokens) - 1, by_sequence(draft.input(5)), 0);
    while first < tokens {
        let end = (first + chunk).min(tokens - oldest).max(first + 1);
        let (to, part) = (snapshot((tokens - end).min(oldest)), |view: View| view.slice(1, first..end).port());
        let [q, k] = [0, 1].map(|index| part(draft.input(index).pick([0, 2, 1, NONE, 3])));
        let [v, gate, beta] = [2, 3, 4].map(|index| by_token(draft.input(index)));
        let mut walker = Walker::new(Kernel::DeltaNet, outputs.slice(1, first..end).shape(), [Need::Whole; 2]);
        (walker.private, walker.args.constants[0]) = (private, 1.0 / (size as f32).sqrt());
        let inputs = [
            q,
            k,
            part(v),
            part(gate),
            part(beta.pick([NONE, 1, 2, 3, 4])).own_columns(),
            from.port().own_rows().room_for_squares(),
        ];
        walker
            .inputs(inputs.map(Some))
            .output(0, part(outputs.clone()))
            .output(1, to.clone().port().own_rows())
            .add_to(draft)?;
        (from, first) = (to, end);
    }
    Ok(())
}
