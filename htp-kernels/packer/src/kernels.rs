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

fn trace_as<F: Format>(work: Work) -> Graph {
    keep_tables(F::KEPT_TABLES);
    // A kernel gets all of a step's vectors. The loads of those that it leaves unread are dropped.
    let vectors = F::VECTORS * work.steps_at_once();
    let step = |stripe| Vec::from_iter((0..vectors).map(|index| load(stripe, index, vectors)));
    let totals = match work {
        Work::Dot(rows) => dot::trace::<F>(&[step(0)], rows),
        Work::TwoStripes => dot::trace::<F>(&[step(0), step(1)], 1),
        Work::Expand => expand::trace::<F>(&step(0)),
        Work::Requantise => requantise::trace::<F>(&step(0)),
        Work::Rotate => rotate::trace::<F>(&step(0)),
        Work::Survey { with_evenness, .. } => survey::trace::<F>(&step(0), with_evenness),
    };

    let step_vectors = |stream| match stream {
        Stream::Weights(_) => vectors,
        Stream::Row(_) => F::PAIRS * F::TILES.activation_bytes(),
        Stream::Output => 2 * F::PAIRS * HMX_TILE_VECTORS,
        _ => unreachable!("only sweeps move through {stream:?}"),
    };
    // Loops that expand gain nothing by brief loads.
    Graph::finish(totals, work != Work::Expand, |stream| VECTOR_BYTES * step_vectors(stream))
}
