//! Sorting. A long row is sorted in blocks, which then go through a network whose comparator is a merge of two blocks.

use super::copy::copy;
use super::pointwise::fill_view;
use super::view::{View, whole_and_rest};
use super::walk::{Need, Port, Walker};
use super::{Draft, Refusal, require};
use crate::{DataType, Tensor};
use fastrpc_idl::LANES;
use fastrpc_idl::walk::Kernel;

/// The most columns in a block, which a full sort of a long row has.
const LARGEST_BLOCK: usize = 4096;
/// The columns in a block when few are kept. Smaller blocks sort in fewer rounds.
const SMALL_BLOCK: usize = 512;
/// The fewest columns that the kernel sorts: two vectors.
const LEAST_COLUMNS: usize = 2 * LANES;
/// Bytes of VTCM that a merge takes for each column of a block.
const MERGE_BYTES: usize = 48;

/// Plans an argsort: each row of the result has the numbers of that row's columns in the order of their values, or the first
/// so many if it is narrower. A long row is sorted in *blocks* of columns, which are then merged. A *key* is a value as an
/// integer that sorts alike.
pub(super) fn plan(draft: &mut Draft, x: Tensor, descending: bool, result: &Tensor) -> Result<(), Refusal> {
    require!(x.data_type == DataType::F32 && result.data_type == DataType::I32, "{x} into {result}");
    let [columns, a, b, c] = x.shape;
    let kept = result.shape[0];
    require!(kept <= columns && result.shape[1..] == [a, b, c], "{result} does not match the rows of {x}");

    // A block is a power of two, no larger than a merge has room for. Adding 1, rounding up and halving gives the greatest
    // power of two that is not above a number.
    let most = (draft.device.vtcm_bytes / MERGE_BYTES + 1).next_power_of_two() / 2;
    let block = kept.next_power_of_two().clamp(SMALL_BLOCK, LARGEST_BLOCK).min(most).max(LEAST_COLUMNS);
    // A walk that sorts each row of `values`, padded to `padded` keys. It numbers the columns of row `r` from
    // `first + r × step`.
    let sort = |values: View, first: usize, step: usize, padded: usize| {
        // With a step, a row's number counts, so the rows must not be merged or swapped with another dimension.
        let rows = if step == 0 { Need::Any } else { Need::Pieces };
        let mut walker = Walker::new(Kernel::Sort, values.shape(), [Need::Whole, rows]);
        // All ones in word 0 reverse the order of the keys.
        walker.args.words = [-i32::from(descending), first as i32, step as i32, padded as i32, 0];
        // There is a key and a number for each column.
        walker.private = 2 * padded / LANES;
        walker.inputs([Some(values.port())])
    };
    let whole_rows = |view: View| view.port().raw().own_columns();
    if columns <= block {
        // One walk does it all. Every row numbers its columns from 0. Of the outputs, keys and columns, only the second is
        // wanted.
        return sort(draft.input(0), 0, 0, columns.next_power_of_two().max(LEAST_COLUMNS))
            .output(1, whole_rows(draft.output()))
            .add_to(draft);
    }

    // Sort each block into a row of keys and a row of columns. A last, short block takes a walk of its own.
    let used = columns.div_ceil(block);
    let mut count = used.next_power_of_two();
    let blocks = draft.scratch(DataType::I32, &[block, 2, count, a, b, c])?;
    for part in whole_and_rest(columns, block) {
        let range = part.start / block..part.end.div_ceil(block);
        let plane =
            |plane: usize| whole_rows(blocks.slice(1, plane..plane + 1).slice(2, range.clone()).pick([0, 2, 3, 4, 5]));
        let values = draft.input(0).slice(0, part.clone()).split(0, block);
        sort(values, part.start, block, block).output(0, plane(0)).output(1, plane(1)).add_to(draft)?;
    }
    // The blocks that make their count up to a power of two have the greatest key, and so sort last. A fill converts from fp32,
    // so they are viewed as F32 to get the bits as they are.
    fill_view(draft, i32::MAX, blocks.slice(2, used..count).cast(DataType::F32))?;

    if kept <= block {
        // A tournament: only the lower block of each merge goes on.
        while count > 1 {
            // With `false`, the upper one is not written.
            merge(draft, blocks.slice(2, 0..count / 2), blocks.slice(2, count / 2..count), false)?;
            count /= 2;
        }
    }

    // If more blocks are left, a bitonic network sorts runs of 2, then of 4, and so on. The first round of each level meets
    // the upper half in reverse.
    for level in 1..=count.ilog2() {
        for round in (1..=level).rev() {
            let runs = blocks.split(2, 1 << round);
            let half = 1 << (round - 1);
            let upper = runs.slice(2, half..2 * half);
            merge(draft, runs.slice(2, 0..half), if round == level { upper.reversed(2) } else { upper }, true)?;
        }
    }

    // Copy out the columns that are kept: the whole blocks, and then the rest.
    // They are each block's second row.
    let sorted = blocks.slice(1, 1..2);
    let whole = kept / block;
    copy(
        draft,
        sorted.slice(2, 0..whole).pick([0, 2, 3, 4, 5]),
        draft.output().slice(0, 0..whole * block).split(0, block),
    )?;
    let rest = sorted.slice(0, 0..kept % block).slice(2, whole..whole + 1).pick([0, 3, 4, 5]);
    copy(draft, rest, draft.output().slice(0, whole * block..kept))
}

/// Plans top-k: the numbers of the columns that have each row's greatest values. It sorts them, and then swaps the first two,
/// as ggml's CPU backend does. A sampler with a seed draws by that order, and so picks the same token here.
pub(super) fn top(draft: &mut Draft, x: Tensor, result: &Tensor) -> Result<(), Refusal> {
    // The greatest comes first.
    plan(draft, x, true, result)?;
    let [kept, a, b, c] = result.shape;
    if kept < 2 {
        return Ok(());
    }
    let leaders = draft.scratch(DataType::I32, &[2, a, b, c])?;
    copy(draft, draft.output().slice(0, 0..2), leaders.clone())?;
    (0..2).try_for_each(|column| {
        copy(draft, leaders.slice(0, 1 - column..2 - column), draft.output().slice(0, column..column + 1))
    })
}

/// Adds a walk that merges each sorted block of `lower` with that of `upper`, in place. The lesser half goes to `lower`, and
/// if `both`, the greater to `upper`. A block has a row of sorting keys, and a row of the columns that they came from.
fn merge(draft: &mut Draft, lower: View, upper: View, both: bool) -> Result<(), Refusal> {
    let mut walker = Walker::new(Kernel::Merge, lower.shape(), [Need::Whole; 2]);
    // It holds the keys and the columns of both blocks.
    walker.private = 4 * lower.dim(0).size / LANES;
    let [lower, upper] = [lower, upper].map(|view| Port::from(view).raw());
    let walker = walker.inputs([Some(lower.clone()), Some(upper.clone())]).output(0, lower);
    if both { walker.output(1, upper) } else { walker }.add_to(draft)
}
