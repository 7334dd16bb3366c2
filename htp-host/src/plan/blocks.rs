//! Flat tensors of the quantised types that no cache has. A walk's ports cannot convert those, so they have kernels of their own.

use super::copy::{copy, packed};
use super::view::View;
use super::walk::{Need, Walker};
use super::{Draft, Op, Refusal, Source, require};
use crate::DataType;
use fastrpc_idl::blocks::{Layout, PRIVATE_VECTORS};
use fastrpc_idl::walk::Kernel;

/// Whether a type is quantised, and no cache has it.
pub(crate) fn is_only_for_weights(data_type: DataType) -> bool {
    data_type.tiles().is_some() && !data_type.is_for_caches()
}

/// Whether a type is one of the quantised ones that only weights have, and the kernels here convert its flat blocks. They
/// take all such types that ggml's CPU backend can write, and so none with a code book.
pub(super) fn has_layout(data_type: DataType) -> bool {
    Layout::of(data_type).is_some()
}

/// Copies between two views of one shape, and quantises or dequantises them. One has a quantised type that ports cannot
/// convert, but [these kernels can](has_layout).
///
/// The kernels give each block a lane, so they want one long list of blocks. A side that has gaps goes by way of the scratch.
pub(super) fn convert(draft: &mut Draft, from: View, to: View) -> Result<(), Refusal> {
    let is_writing = has_layout(to.data_type);
    let [block_type, other_type] = if is_writing { [&to, &from] } else { [&from, &to] }.map(|view| view.data_type);
    require!(!is_only_for_weights(other_type), "{} does not convert to {}", from.data_type, to.data_type);
    let from = packed(draft, from.clone(), from.data_type)?;
    let room = if to.is_packed() { to.clone() } else { draft.scratch(to.data_type, &to.shape())? };

    // A row of the walk is one block. `Need::Lanes` gives a tile 32 rows, one for each lane.
    let columns = block_type.block_columns();
    let count = to.shape().iter().product::<usize>() / columns;
    let values = |view: &View| view.reshaped(&[columns, count]).port();
    let bytes =
        |view: &View| view.cast(DataType::I8).reshaped(&[block_type.block_bytes(), count]).port().raw().own_columns();
    // The side with the blocks travels as plain bytes, since a port could not convert it.
    let (kernel, input, output) = match is_writing {
        true => (Kernel::Quantise, values(&from), bytes(&room)),
        false => (Kernel::Dequantise, bytes(&from), values(&room)),
    };
    let mut walker = Walker::new(kernel, vec![columns, count], [Need::Whole, Need::Lanes]);
    walker.args.words[0] = block_type as i32;
    walker.private = PRIVATE_VECTORS;
    walker.inputs([Some(input)]).output(0, output).add_to(draft)?;
    if to.is_packed() { Ok(()) } else { copy(draft, room, to) }
}

/// Gives the plan's input of that number in a type that attention takes for keys and values. If its type is a quantised one
/// that only weights have, this adds the steps that expand it into an F32 copy in scratch.
pub(super) fn as_cache(draft: &mut Draft, input: usize) -> Result<View, Refusal> {
    let view = draft.input(input);
    if !is_only_for_weights(view.data_type) {
        return Ok(view);
    }
    // A type with a *layout* has kernels that convert its flat blocks.
    if has_layout(view.data_type) {
        return packed(draft, view, DataType::F32);
    }
    // The other types have code books, or are the wide forms of K-quants. The DSP reads those only in tiles.
    let room = draft.scratch(DataType::F32, &view.shape())?;
    draft.include(&Op::Copy { x: view.tensor() }, &[&View { source: Source::Weights(input), ..view }], &room)?;
    Ok(room)
}
