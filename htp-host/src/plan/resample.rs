//! Resizing and mirroring. Each goes along one dimension at a time.

use super::copy::copy;
use super::pointwise::check_floats;
use super::view::View;
use super::walk::{Need, Walker};
use super::{Draft, Refusal, require};
use crate::{DataType, Tensor};
use fastrpc_idl::walk::{Filter, Kernel, Resampling};

/// Gathers that are under way at once.
const BATCH: usize = 16;
/// Sizes stay below this, as the kernel counts places, and halves of them, in fp32.
const MAX_SIZE: usize = 1 << 23;

/// How the elements between those of an image are found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Interpolation {
    /// The one whose cell the place is in.
    Nearest,
    /// On straight lines between four.
    Bilinear,
    /// The same, but over a triangle that widens as the image shrinks.
    Antialiased,
    /// Keys' cubic through sixteen, with the slope −0.75.
    Bicubic,
}

/// How the elements along one dimension are made. Result `j` has the place `(j + offset) / scale − offset` in the source.
struct Sampling {
    filter: Filter,
    /// The most elements of the source in one result.
    taps: usize,
    /// Results for each element of the source.
    scale: f32,
    /// How far into its cell an element counts as being.
    offset: f32,
    /// How many elements of the source a triangle covers to each side.
    reach: f32,
}

/// Plans [`Op::Resize`](super::Op::Resize), which stretches `x` to the result's shape, with a walk for each dimension whose
/// size changes. `interpolation` is for the first two, and the others take the nearest element. With `aligns_corners`, the
/// centres of the corner pixels meet, and not their edges.
pub(super) fn resize(
    draft: &mut Draft,
    x: Tensor,
    interpolation: Interpolation,
    aligns_corners: bool,
    result: &Tensor,
) -> Result<(), Refusal> {
    // The empty list exempts no input from being floats.
    check_floats(draft, &[])?;
    require!(!x.is_empty(), "an empty tensor cannot be resized");
    let ratio = |dim: usize| result.shape[dim] as f32 / x.shape[dim] as f32;
    // What shrinks goes first, which leaves less for the other walks.
    let mut dims = Vec::from_iter((0..4).filter(|&dim| result.shape[dim] != x.shape[dim]));
    dims.sort_by_key(|&dim| ratio(dim) > 1.0);
    let Some(&last) = dims.last() else { return copy(draft, draft.input(0), draft.output()) };

    let mut from = draft.input(0);
    for dim in dims {
        let size = x.shape[dim];
        let results = result.shape[dim];
        require!(size.max(results) < MAX_SIZE, "a size that changes is beyond 2^23");

        // Where the centres of the corners meet, it is the gaps between elements that are stretched. That is only in the first
        // two dimensions, and only if both the source and the result have such a gap. Otherwise the scale is the sizes' ratio.
        let has_corners = aligns_corners && dim < 2 && size > 1 && results > 1;
        let scale = if has_corners { (results - 1) as f32 / (size - 1) as f32 } else { ratio(dim) };
        // Antialiasing weights the source by a triangle. That covers one element to each side, or where the image shrinks, as
        // many as make one result. `taps` is the most elements in a result.
        let reach = (1.0 / scale).max(1.0);
        let (filter, taps) = match if dim < 2 { interpolation } else { Interpolation::Nearest } {
            Interpolation::Nearest => (Filter::Nearest, 1),
            Interpolation::Bilinear => (Filter::Linear, 2),
            Interpolation::Antialiased => (Filter::Triangle, (2.0 * reach).ceil() as usize + 1),
            Interpolation::Bicubic => (Filter::Cubic, 4),
        };
        // An element counts as being at the centre of its cell, unless the corners meet or the nearest is taken.
        let offset = if aligns_corners || filter == Filter::Nearest { 0.0 } else { 0.5 };

        // All walks but the last leave their results in the scratch.
        let mut shape = from.shape();
        shape[dim] = results;
        let to = if dim == last { draft.output() } else { draft.scratch(DataType::F32, &shape)? };
        resample(draft, [from, to.clone()], dim, Sampling { filter, taps, scale, offset, reach })?;
        from = to;
    }
    Ok(())
}

/// Plans [`Op::Reflect`](super::Op::Reflect), which pads each row with its mirror image: `before` elements at its start, and
/// at its end as many as fill the result.
pub(super) fn reflect(draft: &mut Draft, x: Tensor, before: usize, result: &Tensor) -> Result<(), Refusal> {
    // This reverses a row. Each result is one element, and nothing is scaled or shifted. `reach` is only for the triangle
    // filter.
    const MIRROR: Sampling = Sampling { filter: Filter::Mirror, taps: 1, scale: 1.0, offset: 0.0, reach: 1.0 };
    // The empty list exempts no input from being floats.
    check_floats(draft, &[])?;
    let size = x.shape[0];
    let end = before.saturating_add(size);
    require!(
        result.shape[1..] == x.shape[1..] && before < size && (end..end + size).contains(&result.shape[0]),
        "{x} at {before} does not make {result}"
    );
    let after = result.shape[0] - end;
    copy(draft, draft.input(0), draft.output().slice(0, before..end))?;

    // Each margin is the elements next to that end of the row, in reverse. The end itself does not repeat.
    for (from, to) in [(1..before + 1, 0..before), (size - 1 - after..size - 1, end..end + after)] {
        let from = draft.input(0).slice(0, from);
        let to = draft.output().slice(0, to);
        // One element is its own reverse.
        if to.dim(0).size == 1 {
            copy(draft, from, to)?;
        } else {
            resample(draft, [from, to], 0, MIRROR)?;
        }
    }
    Ok(())
}

/// Adds a walk that resamples the first view into the second along the dimension `dim`. A tile has all of the source along
/// that.
///
/// Result `j` has the place `(j + offset) / scale − offset` in the source. So `scale` is the results for each element of the
/// source, and `offset` how far into its cell an element counts as being. `reach` is how many elements of the source a triangle
/// filter covers to each side.
fn resample(draft: &mut Draft, views: [View; 2], dim: usize, sampling: Sampling) -> Result<(), Refusal> {
    let Sampling { filter, taps, scale, offset, reach } = sampling;
    // The kernel goes along the columns or down the rows, so an outer dimension changes places with the rows.
    let is_vertical = dim > 0;
    let along = usize::from(is_vertical);
    let [from, to] = views.map(|mut view| {
        view.dims.swap(along, dim);
        view
    });
    let resampling = Resampling {
        filter: filter as u32,
        is_vertical: is_vertical.into(),
        size: from.dim(along).size as u32,
        taps: taps as u32,
        batch: BATCH as u32,
    };

    let from = if is_vertical { from.port().own_rows() } else { from.port().own_columns() };
    // The kernel could take some rows of the result at a time, but each such tile would fetch all rows of the source again.
    let rows = if is_vertical { Need::Whole } else { Need::Any };
    let mut walker = Walker::new(Kernel::Resample, to.shape(), [Need::Pieces, rows]);
    walker.args.words = bytemuck::cast(resampling);
    walker.args.constants = [scale, offset, reach];
    // The kernel has a vector for each gather that is under way at once.
    walker.private = BATCH;
    walker.inputs([Some(from)]).output(0, to).add_to(draft)
}
