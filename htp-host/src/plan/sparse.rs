//! Sparse attention: scoring the positions, masking all but the best, and attending to a list of them.

use super::blocks::as_cache;
use super::copy::copy;
use super::pointwise::{check_floats, is_float};
use super::streams::{Blend, blend};
use super::view::{Dim, NONE, UNIT, View};
use super::walk::{Need, Walker};
use super::{Attention, Draft, Op, Refusal, Unary, check_rows, require};
use crate::{DataType, Tensor};
use fastrpc_idl::walk::Kernel;

/// The indexer's products are made for some tokens at a time: so many bytes of them, but in no more rounds than this.
const PRODUCT_BYTES: usize = 16 << 20;
const MAX_ROUNDS: usize = 64;

/// The views of the plan's optional inputs, which follow its `first` others. One that is absent takes up no number.
fn optional_inputs<const N: usize>(draft: &Draft, first: usize, tensors: [Option<Tensor>; N]) -> [Option<View>; N] {
    let mut views = (first..).map(|index| draft.input(index));
    tensors.map(|tensor| tensor.and_then(|_| views.next()))
}

/// Plans [`Op::Indexer`], which scores each position of a cache for sparse attention: `Σ weight × relu(query · key)` over the
/// heads, plus the mask.
pub(super) fn score(
    draft: &mut Draft,
    queries: Tensor,
    keys: Tensor,
    weights: Tensor,
    mask: Tensor,
    result: &Tensor,
) -> Result<(), Refusal> {
    // The inputs are numbered as the arguments are. The keys, input 1, need not be floats.
    check_floats(draft, &[1])?;
    let [depth, heads, tokens, sequences] = queries.shape;
    let positions = result.shape[0];
    require!(
        [keys.shape, weights.shape] == [[depth, 1, positions, sequences], [heads, tokens, 1, sequences]]
            && mask.shape[..3] == [positions, tokens, 1]
            && result.shape == [positions, tokens, 1, sequences],
        "{queries}, {keys}, {weights} and {mask} do not make {result}"
    );

    // The keys are the weights of a product, with a row for each position. A quantised type that no cache has is expanded into
    // F32.
    let mut rows = as_cache(draft, 1)?.pick([0, 2, NONE, 3]);
    // A product takes quantised weights only in tiles, so the other quantised types become F16.
    if rows.data_type.block_columns() > 1 {
        let room = draft.scratch(DataType::F16, &rows.shape())?;
        copy(draft, rows, room.clone())?;
        rows = room;
    }

    // Each round multiplies the queries of some tokens by all keys, and then adds up their heads. It takes as many tokens as
    // `PRODUCT_BYTES` has room for, or more if there would be too many rounds.
    let token_bytes = (size_of::<f32>() * positions * sequences).saturating_mul(heads).max(1);
    let round = (PRODUCT_BYTES / token_bytes).max(tokens.div_ceil(MAX_ROUNDS)).min(tokens);
    let room = draft.scratch(DataType::F32, &[positions, heads, round, sequences])?;
    for first in (0..tokens).step_by(round) {
        let some = first..tokens.min(first + round);
        let queries = draft.input(0).slice(2, some.clone());
        let products = room.slice(2, 0..some.len());
        let product = Op::MulMat { weights: rows.tensor(), activations: queries.tensor(), precise: false };
        draft.include(&product, &[&rows, &queries], &products)?;

        // `blend` sums over the rows, which are the heads. Each has one weight for all positions, and the mask is added once.
        let weights = draft.input(2).slice(1, some.clone()).pick([NONE, 0, 1, 3]);
        let [mask, scores] =
            [draft.input(3), draft.output()].map(|view| view.slice(1, some.clone()).pick([0, NONE, 1, 3]));
        blend(
            draft,
            Blend { a: products, function: Some(Unary::Relu), b: weights, scale: 1.0, addend: Some(mask) },
            scores,
        )?;
    }
    Ok(())
}

/// Plans [`Op::KeepColumns`] as one walk. Each row of the result is the `mask` in the columns that its `picks` choose or its
/// `extras` list, and −∞ in the others.
///
/// With `blocks`, a pick chooses one of those lists of columns. With `scores`, it counts only if its choice has a score above
/// −∞.
pub(super) fn keep(
    draft: &mut Draft,
    mask: Tensor,
    picks: Tensor,
    scores: Option<Tensor>,
    blocks: Option<Tensor>,
    extras: Option<Tensor>,
    result: &Tensor,
) -> Result<(), Refusal> {
    require!([mask, *result].iter().chain(&scores).all(is_float), "the mask or the scores are not floats");
    require!(
        [Some(picks), blocks, extras].iter().flatten().all(|ids| ids.data_type == DataType::I32),
        "ids are not I32"
    );
    // A pick chooses a block, or without blocks a column.
    let choices =
        blocks.map(|blocks| blocks.shape[1]).or(scores.map(|scores| scores.shape[0])).unwrap_or(mask.shape[0]);
    require!(
        mask.shape[0] == result.shape[0] && scores.is_none_or(|scores| scores.shape[0] == choices),
        "the scores do not go with the blocks, or {mask} with {result}"
    );

    // The mask and the picks are inputs 0 and 1.
    let [scores, blocks, extras] = optional_inputs(draft, 2, [scores, blocks, extras]);
    require!(blocks.as_ref().is_none_or(View::is_packed), "the blocks have gaps");
    let columns = |view: &Option<View>| view.as_ref().map_or(0, |view| view.dim(0).size);
    let mut walker = Walker::new(Kernel::Keep, result.shape.into(), [Need::Pieces, Need::Any]);
    // The words count a row's picks, the choices, the columns of a block and a row's extras. What is absent counts 0.
    walker.args.words = [picks.shape[0], choices, columns(&blocks), columns(&extras), 0].map(|count| count as i32);
    let ids = |view: View| view.port().raw().own_columns();
    let inputs = [
        Some(draft.input(0).port()),
        Some(ids(draft.input(1))),
        scores.map(|scores| scores.port().own_columns()),
        blocks.map(|blocks| ids(blocks.reshaped(&[blocks.dim(0).size * choices]))),
        extras.map(ids),
    ];
    walker.inputs(inputs).output(0, draft.output()).add_to(draft)
}

/// Plans [`Op::SparseAttention`] as plain attention, after steps that prepare its operands. `rows` lists the rows of the
/// cache that each sequence attends to. `bins` pick one of each head's `biases` for each position, which is added to the
/// mask. `scores` has the scale, the soft cap and ALiBi's `max_bias`, for the plain attention.
#[allow(clippy::too_many_arguments)]
pub(super) fn attend(
    draft: &mut Draft,
    queries: Tensor,
    _keys: Tensor,
    _values: Tensor,
    _mask: Tensor,
    sinks: Option<Tensor>,
    rows: Option<Tensor>,
    biases: Option<Tensor>,
    bins: Option<Tensor>,
    scores: Attention,
    _: &Tensor,
) -> Result<(), Refusal> {
    // The queries, the keys, the values and the mask are inputs 0 to 3.
    let [sinks, rows, biases, bins] = optional_inputs(draft, 4, [sinks, rows, biases, bins]);
    // Attention cannot read the quantised types that only weights have, so those are expanded into F32. Others stay as they are.
    let mut keys = as_cache(draft, 1)?;
    let mut values = as_cache(draft, 2)?;
    let mut mask = draft.input(3);

    // Make a cache of just the listed rows, and a mask that has the biases in it.
    if let Some(rows) = rows {
        require!(
            rows.shape() == [mask.dim(0).size, queries.shape[3], 1, 1],
            "the lists of rows do not go with the mask"
        );
        keys = pick_rows(draft, &keys, &rows)?;
        values = pick_rows(draft, &values, &rows)?;
    }
    require!(biases.is_some() == bins.is_some(), "biases and bins go together");
    if let Some((biases, bins)) = biases.zip(bins) {
        mask = add_biases(draft, queries, mask, biases, bins)?;
    }

    // What is left is plain attention.
    let op = Op::Attention {
        queries,
        keys: keys.tensor(),
        values: values.tensor(),
        mask: Some(mask.tensor()),
        sinks: sinks.as_ref().map(View::tensor),
        scores,
    };
    let queries = draft.input(0);
    let inputs = Vec::from_iter([&queries, &keys, &values, &mask].into_iter().chain(&sinks));
    draft.include(&op, &inputs, &draft.output())
}

/// Copies the `rows` that each sequence lists out of the keys or values in `view`, into scratch. A *cell* is one position of
/// that cache. Gives the copy, as `[depth, positions, heads, sequences]`.
fn pick_rows(draft: &mut Draft, view: &View, rows: &View) -> Result<View, Refusal> {
    let cache = view.tensor();
    let [depth, cells, heads, caches] = cache.shape;
    let [positions, sequences] = rows.sizes();
    check_rows("cache", &cache)?;
    require!(caches == 1 && cache.strides[1] > 0, "{cache} is not one cache for all sequences");
    let room = draft.scratch(cache.data_type, &[depth, heads, positions, sequences])?.pick([0, 2, 1, 3]);

    // The heads of a cell usually follow each other, and then travel as one row.
    let [joined, apart] = if cache.steps_by(2, cache.row_bytes()) { [heads, 1] } else { [1, heads] };
    let row = Dim { size: cache.row_bytes() * joined, stride: 1 };
    let bytes = |view: &View, [rows, sequences]: [Dim; 2]| {
        view.cast(DataType::I8).with([row, rows, Dim { size: apart, ..view.dim(2) }, sequences])
    };
    // The source moves only by the ids. A negative one gives a row of zeros.
    let from = bytes(view, [UNIT; 2]);
    let to = bytes(&room, [room.dim(1), room.dim(3)]);
    let mut walker = Walker::new(Kernel::Map, to.shape(), [Need::Pieces; 2]);
    walker.skips = true;
    walker
        .inputs([Some(from.port().raw().indexed(cache.strides[1] as isize))])
        .index(rows.pick([NONE, 0, NONE, 1]), cells)
        .output(0, to.port().raw())
        .add_to(draft)?;
    Ok(room)
}

/// Makes an F16 mask for each head in scratch, and gives it. It is the given mask plus a bias: `biases` has a table for each
/// head of each token, and `bins` the entry of it for each position.
fn add_biases(draft: &mut Draft, queries: Tensor, mask: View, biases: View, bins: View) -> Result<View, Refusal> {
    let [_, tokens, heads, sequences] = queries.shape;
    let positions = mask.dim(0).size;
    require!(
        biases.shape()[1..] == [heads, tokens * sequences, 1]
            && bins.shape() == [positions, tokens * sequences, 1, 1]
            && bins.data_type == DataType::I32
            && mask.dim(1).size >= tokens,
        "the biases or their bins do not go with {queries}"
    );
    let room = draft.scratch(DataType::F16, &[positions, tokens, heads, sequences])?;
    // A tile is the heads of one token, which share its bins. Each has its own table.
    let by_head = room.pick([0, 2, 1, 3]);
    let mut walker = Walker::new(Kernel::LookUp, by_head.shape(), [Need::Pieces; 2]);
    // Word 0 is the entries of a table.
    walker.args.words[0] = biases.dim(0).size as i32;
    let inputs = [
        biases.split(2, tokens).port().own_columns(),
        bins.split(1, tokens).pick([0, NONE, 1, 2]).port().raw(),
        mask.slice(1, 0..tokens).pick([0, 2, 1, 3]).port(),
    ];
    walker.inputs(inputs.map(Some)).output(0, by_head).add_to(draft)?;
    Ok(room)
}
