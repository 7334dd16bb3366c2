//! The patches of a convolution as a matrix, and the way back.

use super::copy::{copy, packed, surround};
use super::pointwise::{check_floats, fill_view, map};
use super::stencil::{Sliding, Stencil, as_volumes};
use super::view::{Dim, NONE, UNIT, View, whole_and_rest};
use super::walk::{Need, Walker};
use super::{Binary, Draft, Refusal, require};
use crate::{DataType, Tensor};
use fastrpc_idl::LANES;
use fastrpc_idl::walk::Kernel;

/// Most sums that make up an overlap-add. Each is a step.
const MAX_OVERLAPS: usize = 192;
/// Results that are woven in one tile.
const WOVEN: usize = 4096;

/// Plans [`Op::Patches`](super::Op::Patches), or im2col: each row of the result is what a convolution's window, of the size
/// `kernel`, covers at one place. Each image counts as a volume of one plane.
pub(super) fn of_images(
    draft: &mut Draft,
    _: Tensor,
    kernel: [usize; 2],
    stride: [usize; 2],
    padding: [usize; 2],
    dilation: [usize; 2],
    _: &Tensor,
) -> Result<(), Refusal> {
    // Along the planes there is one tap, no padding, and one plane of patches.
    let with = |[across, down]: [usize; 2], deep: usize| [across, down, deep];
    let sliding = Sliding { stride: with(stride, 1), padding: with(padding, 0), dilation: with(dilation, 1) };
    unfold(draft, as_volumes(&draft.input(0)), with(kernel, 1), sliding, 1)
}

/// Plans [`Op::Patches3d`](super::Op::Patches3d), or im2col for volumes: each row of the result is what a convolution's
/// window, of the size `kernel`, covers at one place. The input's last dimension has the `channels` of one volume after
/// another.
pub(super) fn of_volumes(
    draft: &mut Draft,
    volumes: Tensor,
    channels: usize,
    kernel: [usize; 3],
    sliding: Sliding,
    result: &Tensor,
) -> Result<(), Refusal> {
    require!(
        channels > 0 && volumes.shape[3] > 0 && volumes.shape[3].is_multiple_of(channels),
        "{volumes} has no {channels} channels"
    );
    let count = volumes.shape[3] / channels;
    // The result's last dimension has each volume's planes of patches, one for each place of the window along the depth.
    unfold(draft, draft.input(0).split(3, channels), kernel, sliding, result.shape[3] / count)
}

/// Writes each *patch* of `source`, what a sliding window of so many `taps` covers at one place, as a row of the result. The
/// source is `[width, height, planes, channels, volumes]`, and each volume gives `depth` planes of patches.
///
/// The taps along a line are too few to make a good transfer. So each tap is first copied out for all patches, and that is
/// transposed.
fn unfold(
    draft: &mut Draft,
    mut source: View,
    taps: [usize; 3],
    sliding: Sliding,
    depth: usize,
) -> Result<(), Refusal> {
    check_floats(draft, &[])?;
    let result = draft.plan.outputs[0];
    // A patch has a term for each tap of each channel.
    let [terms, width, height, planes] = result.shape;
    let [_, _, _, channels, count] = source.sizes();
    require!(
        taps.iter().try_fold(channels, |terms, &taps| terms.checked_mul(taps)) == Some(terms)
            && depth * count == planes,
        "{result} are no patches of {}",
        draft.plan.inputs[0]
    );
    let results = [width, height, depth];
    sliding.check(taps, &source, &results)?;
    require!(draft.output().is_packed(), "the result has gaps");

    // If any window reaches beyond the source, work on a copy with zeros around it.
    let mut padded = source.shape();
    for dim in 0..3 {
        padded[dim] = (padded[dim] + sliding.padding[dim]).max(sliding.reach(dim, taps[dim], results[dim]));
    }
    if padded != source.shape() {
        let room = draft.scratch(result.data_type, &padded)?;
        surround(draft, source, &sliding.padding, room.clone())?;
        source = room;
    }

    // Each axis becomes two dimensions: one steps from window to window, and the other from tap to tap.
    let steps = |sizes: [usize; 3], by: [usize; 3]| {
        [0, 1, 2].map(|dim| Dim { size: sizes[dim], stride: source.dim(dim).stride * by[dim] as isize })
    };
    let by_tap = [&steps(results, sliding.stride)[..], &steps(taps, sliding.dilation), &source.dims[3..]].concat();
    let by_tap = source.with(by_tap);
    let room = draft.scratch(result.data_type, &by_tap.shape())?;
    copy(draft, by_tap, room.clone())?;

    // That has a row for each tap of each channel, and the result a column.
    let places = width * height * depth;
    let patches = draft.output().reshaped(&[terms, places, count]);
    copy(draft, room.reshaped(&[places, terms, count]).pick([1, 0, 2]), patches)
}

/// Plans [`Op::OverlapAdd`](super::Op::OverlapAdd), which adds up `patches` of samples that start a `stride` apart in time,
/// and leaves out the first `padding` samples. Each channel counts as an image of one line.
pub(super) fn overlap_add(
    draft: &mut Draft,
    patches: Tensor,
    stride: usize,
    padding: usize,
    result: &Tensor,
) -> Result<(), Refusal> {
    // The empty list exempts no input from being floats.
    check_floats(draft, &[])?;
    let ([terms, _, 1, 1], [_, channels, 1, 1]) = (patches.shape, result.shape) else {
        return Err(Refusal(format!("{patches} or {result} is no matrix")));
    };
    require!(!patches.is_empty() && terms.is_multiple_of(channels), "{patches} has no {channels} channels");
    // From `[taps, channels, patches]` to the order that `fold` takes: `[patches, 1, taps, 1, channels, 1]`.
    let patches = draft.input(0).split(0, terms / channels).pick([2, NONE, 0, NONE, 1, NONE]);
    fold(draft, patches, [stride, 1], padding, draft.output().pick([0, NONE, 1, NONE]))
}

/// Plans [`Op::TransposedConv2d`](super::Op::TransposedConv2d), a transposed convolution. Each pixel makes a patch of the
/// kernel's size, and those are added up a `stride` apart.
pub(super) fn convolve_transposed(
    draft: &mut Draft,
    kernel: Tensor,
    images: Tensor,
    stride: [usize; 2],
    result: &Tensor,
) -> Result<(), Refusal> {
    // The empty list exempts no input from being floats.
    check_floats(draft, &[])?;
    let [across, down, outputs, inputs] = kernel.shape;
    let [width, height, channels, count] = images.shape;
    require!(
        !kernel.is_empty() && channels == inputs && result.shape[2..] == [outputs, count],
        "{kernel} and {images} do not make {result}"
    );

    // A pixel's patch is a convolution with one tap, which has an output channel for each element of the patch. The
    // kernel of that is the transpose of this one.
    let terms = across * down * outputs;
    let rows = draft.scratch(kernel.data_type, &[inputs, terms])?;
    let columns = packed(draft, draft.input(0), kernel.data_type)?.reshaped(&[terms, inputs]);
    copy(draft, columns.pick([1, 0]), rows.clone())?;

    let patches = draft.scratch(DataType::F32, &[width, height, 1, terms, count])?;
    let input = as_volumes(&draft.input(1));
    // An F32 kernel asks for precision, and so stays off HMX.
    let stencil = Stencil { input, result: patches.clone(), taps: [1; 3], sliding: Sliding::PLAIN };
    stencil.add_dense(draft, rows, kernel.data_type == DataType::F32)?;
    // No columns are skipped.
    fold(draft, patches.reshaped(&[width, height, across, down, outputs, count]), stride, 0, draft.output())
}

/// Adds up `[width, height, taps across, taps down, channels, images]` of patches, which are a `stride` apart. The
/// result lacks the first `skipped` columns.
///
/// Tap `t` of patch `p` falls on column `p × stride + t`. Columns that are a stride apart form a *phase*, and a stride
/// of taps is a *round*. That tap is thus at place `p + t / stride` of phase `t % stride`. Within a phase, neighbouring
/// patches fall on neighbours, so the sums are made there.
fn fold(draft: &mut Draft, patches: View, stride: [usize; 2], skipped: usize, result: View) -> Result<(), Refusal> {
    let [width, height, across, down, channels, count] = patches.sizes();
    let [phases, line_phases] = stride;
    let [columns, lines] = result.sizes();
    let covered = |patches: usize, stride: usize, taps: usize| (patches - 1).checked_mul(stride)?.checked_add(taps);
    require!(
        !stride.contains(&0)
            && covered(width, phases, across).is_some_and(|all| all >= skipped.saturating_add(columns))
            && covered(height, line_phases, down) == Some(lines),
        "the patches do not cover the result"
    );
    let rounds = across.div_ceil(phases);
    let line_rounds = down.div_ceil(line_phases);
    // This bounds the walks that are added below.
    let overlaps = rounds.min(width + 1) * line_rounds;
    require!(overlaps <= MAX_OVERLAPS, "{overlaps} patches overlap; {MAX_OVERLAPS} is the limit");

    // The sums are `[places, phases, lines, channels, images]` of F32. With one phase, the result itself may be just that.
    let is_direct = phases == 1 && result.data_type == DataType::F32 && columns == width + across - 1;
    let sums = match is_direct {
        true => result.pick([0, NONE, 1, 2, 3]),
        false => draft.scratch(DataType::F32, &[width + rounds - 1, phases, lines, channels, count])?,
    };
    fill_view(draft, 0, sums.clone())?;

    // One walk must not add twice to the same sum. So it takes no more than a stride of the taps down.
    let line_bytes = sums.dim(2).stride;
    for first_line in (0..down).step_by(line_phases) {
        let taps_down = first_line..down.min(first_line + line_phases);
        let by_patch = Dim { size: height, stride: line_bytes * line_phases as isize };
        let by_tap = Dim { size: taps_down.len(), stride: line_bytes };
        for taps in whole_and_rest(across, phases) {
            // This is `[patches across, patches down, phases, rounds, taps down, channels, images]`.
            let terms = patches.slice(3, taps_down.clone()).slice(2, taps.clone()).split(2, phases);
            // The patch and the round move a term alike. The longer of the two makes the columns, and the other goes
            // last, with a walk for each of its indices.
            let order = if width >= terms.dim(3).size { [0, 2, 1, 4, 5, 6, 3] } else { [3, 2, 1, 4, 5, 6, 0] };
            let terms = terms.pick(order);
            let [places, used_phases, _, _, _, _, shifts] = terms.sizes();
            for shift in 0..shifts {
                let first = taps.start / phases + shift;
                let mut to = sums.slice(0, first..first + places).slice(1, 0..used_phases).slice(2, first_line..lines);
                to.dims.splice(2..3, [by_patch, by_tap]);
                map(draft, Binary::Add.formula(), to.clone(), Some(terms.slice(6, shift..shift + 1)), to)?;
            }
        }
    }

    match (is_direct, phases) {
        (true, _) => Ok(()),
        (false, 1) => copy(draft, sums.slice(0, skipped..skipped + columns).pick([0, 2, 3, 4]), result),
        (false, _) => weave(draft, sums, skipped, result),
    }
}

/// Makes each line of the result from the sums of [`fold`]. Those have a row for each *phase*: with `n` phases, phase `p` has
/// the columns `p`, `p + n` and so on. So it takes a column from each in turn. It leaves out the first `skipped` columns.
fn weave(draft: &mut Draft, sums: View, skipped: usize, result: View) -> Result<(), Refusal> {
    let phases = sums.dim(1).size;
    // A line goes in pieces, which are whole vectors of each phase.
    let piece_places = WOVEN.div_ceil(phases).next_multiple_of(LANES);
    let piece = piece_places * phases;
    // Whole rounds of the phases are skipped by starting later. The kernel drops the rest.
    let dropped = skipped % phases;
    for range in whole_and_rest(result.dim(0).size, piece) {
        // A tile is one piece: one row of the result, from a row for each phase.
        let mut to = result.slice(0, range.clone()).split(0, piece);
        to.dims.insert(1, UNIT);
        let [columns, _, pieces] = to.sizes();
        let first = (skipped + range.start) / phases;
        let mut from = sums.slice(0, first..first + (dropped + columns).div_ceil(phases));
        from.dims.insert(2, Dim { size: pieces, stride: piece_places as isize * sums.dim(0).stride });

        // The kernel's words are the rows that it weaves, and the elements that it leaves out at the start.
        let mut walker = Walker::new(Kernel::Weave, to.shape(), [Need::Whole; 2]);
        walker.args.words[0] = phases as i32;
        walker.args.words[1] = dropped as i32;
        walker.inputs([Some(from.port().own_columns().own_rows())]).output(0, to).add_to(draft)?;
    }
    Ok(())
}
