//! Ops that tell a model where things are: in time, in a sequence, or in the windows of an image.

use super::copy::{copy, surround};
use super::pointwise::{check_floats, fill_view, map};
use super::view::{Dim, NONE, View};
use super::walk::{Need, Walker};
use super::{Binary, Draft, Refusal, Unary, require};
use crate::{DataType, Tensor};
use fastrpc_idl::walk::Kernel;

/// Plans [`Op::Ramp`](super::Op::Ramp).
pub(super) fn ramp(draft: &mut Draft, start: f32, step: f32, result: &Tensor) -> Result<(), Refusal> {
    check_floats(draft, &[])?;
    require!(result.shape[1..] == [1; 3], "{result} is not one row");
    let mut walker = Walker::new(Kernel::Ramp, result.shape.into(), [Need::Pieces; 2]);
    walker.args.constants = [start, step, 0.0];
    walker.output(0, draft.output()).add_to(draft)
}

/// Plans [`Op::TimestepEmbedding`](super::Op::TimestepEmbedding): for each time, a row of the cosines and then the sines of
/// it times some frequencies, which fall from 1 towards `1 / max_period`. With an odd width, the last column is zero.
pub(super) fn timestep_embedding(
    draft: &mut Draft,
    times: Tensor,
    max_period: f32,
    result: &Tensor,
) -> Result<(), Refusal> {
    check_floats(draft, &[])?;
    let [columns, rows, ..] = result.shape;
    let half = columns / 2;
    require!(
        result.data_type == DataType::F32 && times.shape == [rows, 1, 1, 1] && result.shape[2..] == [1, 1],
        "{times} does not make {result}"
    );
    let frequency = |column: usize| (-max_period.ln() * column as f32 / half as f32).exp().to_bits();
    let frequencies = draft.constant((0..half).map(frequency), &[half])?;
    let [cosines, sines, rest] = [0..half, half..2 * half, 2 * half..columns].map(|part| draft.output().slice(0, part));
    // The angles are kept where their cosines go, so the sines come first.
    map(draft, Binary::Multiply.formula(), frequencies, Some(draft.input(0).pick([NONE, 0])), cosines.clone())?;
    map(draft, Unary::Sin.formula(), cosines.clone(), None, sines)?;
    map(draft, Unary::Cos.formula(), cosines.clone(), None, cosines)?;
    fill_view(draft, 0, rest)
}

/// Checks that some square `windows`, `[channels, side, side, count]`, cover an `image`, `[channels, width, height]`. Gives
/// the image's shape when it is padded to whole windows, and the windows in the order of its pixels, as
/// `[channels, side, across, side, down]`.
fn cover(image: &View, windows: &View) -> Result<([usize; 4], View), Refusal> {
    let [channels, width, height, count] = image.sizes();
    let side = windows.dim(1).size.max(1);
    let across = width.div_ceil(side);
    let down = height.div_ceil(side);
    require!(
        windows.shape() == [channels, side, side, across * down] && count == 1 && across * down > 0,
        "the windows do not cover the image"
    );
    Ok(([channels, across * side, down * side, 1], windows.split(3, across).pick([0, 1, 3, 2, 4])))
}

/// An image that is a whole number of windows, in the shape that [`cover`] gives those.
fn in_windows(image: &View, side: usize) -> View {
    image.split(2, side).split(1, side)
}

/// Plans [`Op::Windows`](super::Op::Windows), which cuts an image into squares. It is a copy, from an image that is padded
/// with zeros if the squares overhang.
pub(super) fn windows(draft: &mut Draft, image: Tensor, result: &Tensor) -> Result<(), Refusal> {
    // The empty list exempts no input from being floats.
    check_floats(draft, &[])?;
    let mut from = draft.input(0);
    let (padded, to) = cover(&from, &draft.output())?;
    if padded != image.shape {
        let room = draft.scratch(result.data_type, &padded)?;
        // No zeros come before the image, only after it.
        surround(draft, from, &[], room.clone())?;
        from = room;
    }
    copy(draft, in_windows(&from, result.shape[1]), to)
}

/// Plans [`Op::JoinWindows`](super::Op::JoinWindows), which puts an image together from its squares. It is a copy, by way of
/// a padded image if they overhang.
pub(super) fn join_windows(draft: &mut Draft, windows: Tensor, result: &Tensor) -> Result<(), Refusal> {
    // The empty list exempts no input from being floats.
    check_floats(draft, &[])?;
    let (padded, from) = cover(&draft.output(), &draft.input(0))?;
    if padded == result.shape {
        return copy(draft, from, in_windows(&draft.output(), windows.shape[1]));
    }
    let room = draft.scratch(result.data_type, &padded)?;
    copy(draft, from, in_windows(&room, windows.shape[1]))?;
    copy(draft, room.slice(1, 0..result.shape[1]).slice(2, 0..result.shape[2]), draft.output())
}

/// Plans [`Op::RelativeRows`](super::Op::RelativeRows), which gives each key and query the row of a `table` for their
/// distance. Key `k` and query `q` get row `keys − 1 + q − k`.
pub(super) fn relative_rows(draft: &mut Draft, table: Tensor, result: &Tensor) -> Result<(), Refusal> {
    check_floats(draft, &[])?;
    let [columns, keys, queries, count] = result.shape;
    require!(
        table.shape == [columns, keys + queries - 1, 1, 1] && count == 1,
        "{table} does not have the distances of {result}"
    );
    let rows = draft.input(0).slice(1, keys - 1..keys + queries - 1);
    // The keys step backwards through the table. Only an outer dimension may, so they and the queries change places.
    let from = rows.with([rows.dim(0), rows.dim(1), Dim { size: keys, stride: -rows.dim(1).stride }]);
    let to = draft.output().pick([0, 2, 1]);
    Walker::new(Kernel::Map, to.shape(), [Need::Pieces; 2]).inputs([Some(from.port())]).output(0, to).add_to(draft)
}

/// Plans [`Op::AddRelative`](super::Op::AddRelative) as two sums. The keys form a square, and the queries an image. Each
/// score gets a term from `across` for its key's column, and one from `down` for its key's line.
pub(super) fn add_relative(
    draft: &mut Draft,
    scores: Tensor,
    across: Tensor,
    down: Tensor,
    result: &Tensor,
) -> Result<(), Refusal> {
    check_floats(draft, &[])?;
    let [side, width, height, heads] = across.shape;
    require!(
        down.shape == across.shape
            && scores.shape == [side * side, width * height, heads, 1]
            && result.shape == scores.shape,
        "{across} and {down} do not go with {scores}"
    );

    // The scores become `[columns of keys, lines of keys, width, height, heads]`. Each term repeats along one of the first two.
    let [from, to] = [draft.input(0), draft.output()].map(|view| view.split(1, width).split(0, side));
    // Input 2 is `down`, and input 1 is `across`.
    let by_line = draft.input(2).pick([NONE, 0, 1, 2, 3]);
    let by_column = draft.input(1).pick([0, NONE, 1, 2, 3]);
    map(draft, Binary::Add.formula(), from, Some(by_line), to.clone())?;
    map(draft, Binary::Add.formula(), to.clone(), Some(by_column), to)
}
