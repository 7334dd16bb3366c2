//! Traces one iteration of a loop over stripes.

use crate::graph::{Array, Graph, keep_tables};
use crate::hvx::load;
use crate::{Work, dot, expand, requantise, rotate, survey};
use fastrpc_idl::matmul::HMX_TILE_VECTORS;
use fastrpc_idl::{TileFormat, VECTOR_BYTES};
use htp_formats::{Format, with_format};

/// The graph of one iteration.
pub fn trace(format: TileFormat, work: Work) -> Graph {
    with_format!(format, F => trace_as::<F>(work))
}

/// Records one iteration of a loop that does this `work` on the tiles of format `F`, and gives its graph.
///
/// Of the tables in which the format looks up its code book, the first `KEPT_TABLES` to be used stay in registers throughout
/// the loop. The others are loaded at each use.
fn trace_as<F: Format>(work: Work) -> Graph {
    keep_tables(F::KEPT_TABLES);
    // A kernel gets all of an iteration's vectors. The loads of those that it leaves unread are dropped.
    let vectors = F::VECTORS * work.unrolling();
    let tiles = |stripe| Vec::from_iter((0..vectors).map(|index| load(stripe, index, vectors)));
    // `tiles` takes a stripe's number. Each kernel gives the count of the accumulators that it hands from one iteration to
    // the next.
    let accumulators = match work {
        Work::Dot(rows) => dot::trace::<F>(&[tiles(0)], rows),
        // Both stripes meet a single row.
        Work::TwoStripes => dot::trace::<F>(&[tiles(0), tiles(1)], 1),
        Work::Expand => expand::trace::<F>(&tiles(0)),
        Work::Requantise => requantise::trace::<F>(&tiles(0)),
        Work::Rotate => rotate::trace::<F>(&tiles(0)),
        Work::Survey { with_evenness, .. } => survey::trace::<F>(&tiles(0), with_evenness),
    };

    // For each pair of blocks, a prepared row has a vector for each byte of an activation, and the output has two tiles' room.
    let vectors_per_iteration = |array| match array {
        Array::Weights(_) => vectors,
        Array::Row(_) => F::PAIRS * F::TILES.activation_bytes(),
        Array::Output => 2 * F::PAIRS * HMX_TILE_VECTORS,
        _ => unreachable!("only sweeps move through {array:?}"),
    };
    // Folding a load into its reader's packet saves an HVX unit, by which loops that expand weights to fp16 gain nothing.
    let folds_loads = work != Work::Expand;
    Graph::finish(accumulators, folds_loads, |array| VECTOR_BYTES * vectors_per_iteration(array))
}
