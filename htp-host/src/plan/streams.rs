//! Hyper-connections, in which a model has several residual *streams*.

use super::pointwise::{check_floats, map};
use super::view::{NONE, View};
use super::walk::{Need, Walker};
use super::{Binary, Draft, Refusal, Unary, require};
use crate::{DataType, Tensor};
use bytemuck::Zeroable;
use fastrpc_idl::pointwise::Formula;
use fastrpc_idl::walk::Kernel;

/// The streams that [`Kernel::Sinkhorn`] mixes.
const STREAMS: usize = 4;
/// Most turns of that. Models take 20.
const MAX_TURNS: usize = 1000;

/// `scale × Σ function(a) b + addend`, where the sum is over the rows.
pub(super) struct Blend {
    pub a: View,
    pub function: Option<Unary>,
    pub b: View,
    pub scale: f32,
    /// One row.
    pub addend: Option<View>,
}

/// Adds a walk that computes `scale × Σ function(a) b + addend` into the one row of `result`, where the sum is over the rows
/// of `a` and `b`.
pub(super) fn blend(
    draft: &mut Draft,
    Blend { a, function, b, scale, addend }: Blend,
    result: View,
) -> Result<(), Refusal> {
    let mut shape = result.shape();
    shape[1] = a.dim(1).size;
    require!(shape[1] > 0, "there is nothing to add up");
    let mut walker = Walker::new(Kernel::Blend, shape, [Need::Pieces, Need::Whole]);
    // A formula of zeros leaves `a` as it is.
    walker.args.formula = function.map_or(Formula::zeroed(), Unary::formula);
    walker.args.constants[0] = scale;
    let inputs = [Some(a.port()), Some(b.port()), addend.map(|addend| addend.port().own_rows())];
    walker.inputs(inputs).output(0, result.port().own_rows()).add_to(draft)
}

/// Plans [`Op::MergeStreams`](super::Op::MergeStreams): for each token, `scale` times a weighted sum of the model's several
/// residual `streams`. If it is `gated`, there is a weight for each element, which first goes through a sigmoid.
pub(super) fn merge(
    draft: &mut Draft,
    streams: Tensor,
    weights: Tensor,
    gated: bool,
    scale: f32,
    result: &Tensor,
) -> Result<(), Refusal> {
    check_floats(draft, &[])?;
    let [columns, count, tokens, rest] = streams.shape;
    require!(
        weights.shape == if gated { streams.shape } else { [count, tokens, 1, 1] }
            && result.shape == [columns, tokens, 1, 1]
            && rest == 1,
        "{streams} and {weights} do not make {result}"
    );
    // `blend` sums over the rows, which are the streams. Unless they are gated, each has one weight for all its columns.
    let weights = if gated { draft.input(1) } else { draft.input(1).pick([NONE, 0, 1]) };
    let function = gated.then_some(Unary::Sigmoid);
    blend(
        draft,
        Blend { a: weights, function, b: draft.input(0), scale, addend: None },
        draft.output().pick([0, NONE, 1]),
    )
}

/// Plans [`Op::UpdateStreams`](super::Op::UpdateStreams), for a model with several residual `streams`. Each becomes its
/// weight times `x`, plus its old value, or with `mixing`, plus a weighted sum of all the old streams.
pub(super) fn update(
    draft: &mut Draft,
    x: Tensor,
    streams: Tensor,
    weights: Tensor,
    mixing: Option<Tensor>,
    result: &Tensor,
) -> Result<(), Refusal> {
    check_floats(draft, &[])?;
    let [columns, count, tokens, _] = streams.shape;
    require!(
        [x.shape, weights.shape] == [[columns, tokens, 1, 1], [count, tokens, 1, 1]]
            && mixing.is_none_or(|mixing| mixing.shape == [count, count, tokens, 1])
            && [result.shape, streams.shape] == [[columns, count, tokens, 1]; 2],
        "{x}, {streams} and their weights do not make {result}"
    );

    // Each stream starts as its share of `x`.
    // The inputs are numbered as the arguments are, from `x` at 0 to the mixing at 3.
    let sums = draft.output();
    let weights = draft.input(2).pick([NONE, 0, 1]);
    map(draft, Binary::Multiply.formula(), draft.input(0).pick([0, NONE, 1]), Some(weights), sums.clone())?;
    if mixing.is_none() {
        return map(draft, Binary::Add.formula(), sums.clone(), Some(draft.input(1)), sums);
    }

    // Then it gets a blend of the old streams. In `[columns, from, to, tokens]`, that is a sum over the rows.
    let shares = draft.input(3).pick([NONE, 1, 0, 2]);
    let old = draft.input(1).pick([0, 1, NONE, 2]);
    let sums = sums.pick([0, NONE, 1, 2]);
    blend(draft, Blend { a: shares, function: None, b: old, scale: 1.0, addend: Some(sums.clone()) }, sums)
}

/// Plans [`Op::Sinkhorn`](super::Op::Sinkhorn), which makes each token's matrix for mixing residual streams from
/// `scale × logits + bias`. Its rows go through a softmax. Its columns and rows are then normalised in turn, with `epsilon`
/// added to each sum, until the columns have had so many `turns`.
pub(super) fn mixing(
    draft: &mut Draft,
    logits: Tensor,
    scale: Tensor,
    bias: Tensor,
    epsilon: f32,
    turns: usize,
    result: &Tensor,
) -> Result<(), Refusal> {
    // The empty list exempts no input from being floats.
    check_floats(draft, &[])?;
    let square = STREAMS * STREAMS;
    let tokens = logits.shape[1];
    require!(
        [logits.shape, scale.shape, bias.shape] == [[square, tokens, 1, 1], [1; 4], [square, 1, 1, 1]]
            && *result == Tensor::contiguous(DataType::F32, [STREAMS, STREAMS, tokens, 1]),
        "{logits}, {scale} and {bias} do not make {result} with no gaps"
    );
    require!((1..=MAX_TURNS).contains(&turns), "{turns} turns; 1 to {MAX_TURNS} are possible");

    // Scale and shift the logits into the result.
    let squares = draft.output().reshaped(&[square, tokens]);
    map(draft, Binary::Multiply.formula(), draft.input(0), Some(draft.input(1)), squares.clone())?;
    map(draft, Binary::Add.formula(), squares.clone(), Some(draft.input(2)), squares.clone())?;

    // The kernel then works there in place. It takes all squares as one row, so that they fill its vectors.
    let all = squares.reshaped(&[square * tokens]);
    let mut walker = Walker::new(Kernel::Sinkhorn, all.shape(), [Need::Pieces; 2]);
    walker.args.words[0] = turns as i32;
    walker.args.constants[0] = epsilon;
    walker.inputs([Some(all.clone().port())]).output(0, all).add_to(draft)
}
