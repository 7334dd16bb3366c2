//! Traces one step of a loop over stripes.

use crate::graph::{Graph, Stream, keep_tables};
use crate::hvx::load;
use crate::{Work, dot, expand, requantise, rotate, survey};
use fastrpc_idl::matmul::HMX_TILE_VECTORS;
use fastrpc_idl::{TileFormat, VECTOR_BYTES};
use htp_formats::{Format, with_format};

/// The graph of one step.
pub fn trace(format: TileFormat, work: Work) -> Graph {
    with_format!(format, F => trace_as::<F>(work))
}

/// Records one step of a loop that does this `work` on the tiles of format `F`, and gives its graph.
fn trace_as<F: Format>(work: Work) -> Graph {
    keep_tables(F::KEPT_TABLES);
    // A kernel gets all of a step's vectors. The loads of those that it leaves unread are dropped.
    let vectors = F::VECTORS * work.steps_at_once();
    let step = |stripe| Vec::from_iter((0..vectors).map(|index| load(stripe, index, vectors)));
    // `step` takes a stripe's number. Each kernel gives the count of the totals that it hands from step to step.
    let totals = match work {
        Work::Dot(rows) => dot::trace::<F>(&[step(0)], rows),
        // Both stripes meet a single row.
        Work::TwoStripes => dot::trace::<F>(&[step(0), step(1)], 1),
        Work::Expand => expand::trace::<F>(&step(0)),
        Work::Requantise => requantise::trace::<F>(&step(0)),
        Work::Rotate => rotate::trace::<F>(&step(0)),
        Work::Survey { with_evenness, .. } => survey::trace::<F>(&step(0), with_evenness),
    };

    // For each pair of blocks, a prepared row has a vector for each byte of an activation, and the output has two tiles' room.
    let step_vectors = |stream| match stream {
        Stream::Weights(_) => vectors,
        Stream::Row(_) => F::PAIRS * F::TILES.activation_bytes(),
        Stream::Output => 2 * F::PAIRS * HMX_TILE_VECTORS,
        _ => unreachable!("only sweeps move through {stream:?}"),
    };
    // Folding a load into its reader's packet saves an HVX unit, by which loops that expand weights to fp16 gain nothing.
    let folds_loads = work != Work::Expand;
    Graph::finish(totals, folds_loads, |stream| VECTOR_BYTES * step_vectors(stream))
}
