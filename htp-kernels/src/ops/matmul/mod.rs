//! Matrix products, dense and routed by ids.
//!
//! `route` lists which activation rows meet which weight matrix, and `chunk` gathers them. For each chunk, `stages`
//! prepares the rows and then streams the weights past them. The arithmetic is in three engines: `quantised` and `float`
//! on HVX, and `matrix` on HMX, for what `range` admits. A weight format, in `htp-formats`, says only how its tiles unpack.

mod chunk;
mod float;
mod matrix;
mod order;
mod quantised;
mod range;
mod route;
pub mod rows;
mod share;
mod skipped;
mod stages;

use super::Context;
use crate::dma::{Order, stream};
use crate::failure::Failure;
use crate::hmx::{self, Desk};
use crate::hvx::{Loops, Vector};
use crate::monitor::Probe;
use crate::pool::{Assistant, Duties};
use crate::staging::Staging;
use crate::tensor::Tensor;
use chunk::Chunk;
use core::ops::Range;
use fastrpc_idl::matmul::{
    Blocking, Engine, Epilogue, HMX_TILE_VECTORS, Layout, MAX_TARGETS, Params, step_columns, stripe_bytes,
};
use fastrpc_idl::{TileFormat, VECTOR_BYTES};
use range::Fit;
use share::Share;
use stages::{Multiply, Prepare};

/// One pass of a product: some of its columns, for all of its rows.
struct Pass<'a> {
    params: &'a Params,
    activations: &'a Tensor<'a>,
    /// Weights and results. All weights have the type and the depth of the first.
    targets: &'a [[Tensor<'a>; 2]],
    weights: &'a Tensor<'a>,
    addend: Option<&'a Tensor<'a>>,
    gated: bool,
    engine: Engine,
    blocking: &'a Blocking,
    layout: Layout,
    share: Share,
    first_column: usize,
    /// The columns that exist.
    columns: usize,
    /// Those and the zeros that make them whole steps.
    width: usize,
    /// The weights' tiles, or `None` for plain rows of floats.
    tiles: Option<TileFormat>,
    /// The loops for those.
    loops: Option<Loops>,
    /// On HVX, vectors from one prepared row to the next.
    row_pitch: usize,
    /// In one stripe of tiles, or one row of floats: the bytes before this pass, and those in it.
    skipped_bytes: usize,
    fetched_bytes: usize,
    /// Vectors in a padded stripe.
    stripe_len: usize,
}

/// What an engine multiplies at once: some stripes of weights by some prepared rows.
struct Product<'a> {
    /// The stripes, `stripe_len` vectors each, padded with zeros.
    weights: &'a [Vector],
    stripe_len: usize,
    stripes: usize,
    /// All prepared activations of the chunk, and which rows of them count.
    prepared: &'a [Vector],
    first_row: usize,
    rows: usize,
    /// For each row, a vector of fp32 for each stripe.
    results: &'a mut [Vector],
}

impl<'a> Product<'a> {
    /// Gives `multiply` groups of `1 << size` rows, each time the largest up to `most`, with their results. Prepared rows are
    /// `pitch` apart.
    #[inline(always)]
    fn by_row_groups(&mut self, most: usize, pitch: usize, mut multiply: impl FnMut(usize, &[Vector], &mut [Vector])) {
        let mut row = 0;
        while row < self.rows {
            let size = ((self.rows - row).ilog2() as usize).min(most);
            multiply(size, &self.prepared[(self.first_row + row) * pitch..], &mut self.results[row * self.stripes..]);
            row += 1 << size;
        }
    }

    fn stripe(&self, index: usize) -> &'a [Vector] {
        &self.weights[index * self.stripe_len..][..self.stripe_len]
    }
}

/// The blocking that is tried first. Only that one can be fed.
pub fn first_blocking(params: &Params) -> &Blocking {
    if params.hmx.threads == 0 { &params.hvx } else { &params.hmx }
}

/// The weights of a fed product, with a piece for each job.
pub fn orders(params: &Params, rest: &[Tensor], stripes: &Range<usize>) -> heapless::Vec<Order, MAX_TARGETS> {
    let targets = rest[..2 * params.targets as usize].as_chunks().0;
    let (gated, stripe) = (params.epilogue == Epilogue::Gate as u32, rest[0].strides[0]);
    let share = Share::new(targets, gated, stripes, first_blocking(params).job);
    let order = |(target, stripes, jobs): (usize, Range<usize>, usize)| {
        let address = |[weights, _]: &[Tensor; 2]| {
            assert!(weights.data_type.tiles().is_some(), "only tiles can be fed");
            weights.address(stripes.start * stripe, stripes.len() as u64 * stripe as u64)
        };
        let addresses = [address(&targets[target]), if gated { address(&targets[1]) } else { 0 }];
        Order { addresses, bytes: stripes.len() * stripe, step: share.job * stripe, pieces: jobs }
    };
    share.parts().map(order).collect()
}

pub fn run(
    context: &mut Context,
    params: &Params,
    activations: &Tensor,
    rest: &[Tensor],
    ids: Option<&Tensor>,
) -> Result<(), Failure> {
    for (engine, blocking) in [(Engine::Hmx, &params.hmx), (Engine::Hvx, &params.hvx)] {
        if engine == Engine::Hmx && blocking.threads == 0 {
            continue;
        }
        let (depth, mut fits) = (activations.shape[0], true);
        for first_column in steps(depth, blocking.columns as usize) {
            let pass = Pass::new(params, activations, rest, (engine, blocking), first_column, &context.units);
            let probe = context.crew.probe();
            let mut execute = |chunk: &Chunk| {
                fits = fits && pass.execute(context, chunk)?;
                Ok(())
            };
            let mut chunk = Chunk::new(&pass);
            let add = |matrix, run| chunk.add(matrix, run, &mut execute);
            let has_gaps = match ids {
                None => route::dense(&pass, add).map(|()| false)?,
                Some(ids) => route::by_ids(&pass, ids, probe, add)?,
            };
            execute(&chunk)?;
            if let Some(ids) = ids.filter(|_| has_gaps && first_column == 0) {
                skipped::clear(context, &pass, ids)?;
            }
        }
        if fits {
            context.hmx_ops += u32::from(engine == Engine::Hmx);
            break;
        }
    }
    Ok(())
}

/// The multiples of `step` below `end`. Unlike `step_by`, it does not divide.
fn steps(end: usize, step: usize) -> impl Iterator<Item = usize> {
    assert!(step > 0, "a step cannot be empty");
    core::iter::successors(Some(0), move |start: &usize| start.checked_add(step)).take_while(move |&start| start < end)
}

impl<'a> Pass<'a> {
    fn new(
        params: &'a Params,
        activations: &'a Tensor<'a>,
        rest: &'a [Tensor<'a>],
        (engine, blocking): (Engine, &'a Blocking),
        first_column: usize,
        stripes: &Range<usize>,
    ) -> Self {
        let (targets, addend) = rest.split_at(2 * params.targets as usize);
        let (weights, epilogue) = (&targets[0], Epilogue::from_id(params.epilogue).expect("the epilogue is known"));
        let (data_type, depth) = (weights.data_type, weights.shape[0]);
        let (columns, step) = ((depth - first_column).min(blocking.columns as usize), step_columns(data_type));
        let (width, tiles) = ((columns + step - 1) & !(step - 1), data_type.tiles());
        let bytes = |columns| tiles.map_or(columns * data_type.block_bytes(), |tiles| tiles.stripe_bytes(columns));
        let (targets, gated) = (targets.as_chunks().0, epilogue == Epilogue::Gate);
        Self {
            params,
            activations,
            targets,
            weights,
            addend: addend.first(),
            gated,
            share: Share::new(targets, gated, stripes, blocking.job),
            engine,
            blocking,
            layout: Layout::new(engine, data_type, depth, epilogue, blocking),
            first_column,
            columns,
            width,
            tiles,
            loops: tiles.map(|tiles| Loops::new(tiles, width)),
            row_pitch: blocking.columns as usize / 64 * tiles.map_or(2, TileFormat::activation_bytes),
            skipped_bytes: bytes(first_column),
            fetched_bytes: bytes(columns),
            stripe_len: stripe_bytes(data_type, width) / VECTOR_BYTES,
        }
    }

    /// Prepares a chunk's rows, and multiplies them by their weights. Gives whether the results stand.
    fn execute(&self, context: &mut Context, chunk: &Chunk) -> Result<bool, Failure> {
        let (layout, threads) = (&self.layout, self.blocking.threads as usize);
        let slots = (self.blocking.depth as usize, layout.slot);
        let (shared, areas) = context.vtcm.split_at_mut(layout.shared);
        let (prepared, desk) = match self.engine {
            Engine::Hvx if layout.cached > 0 => (&mut context.cached[..layout.cached], None),
            Engine::Hvx => (shared, None),
            Engine::Hmx => {
                let unit = hmx::Unit::needed(context.hmx)?;
                let (prepared, bias) = shared.split_at_mut(layout.shared - HMX_TILE_VECTORS);
                (prepared, Some(Desk::new(unit, bias)))
            }
        };

        let pieces = (self.blocking.fed != 0).then(|| context.pieces.take().expect("a fed product is one chunk"));
        let (staging, desk) = (Staging::new(prepared, threads), desk.as_ref());
        let fit = desk.map(|_| Fit::default());
        let (fit, hmx) = (fit.as_ref(), desk.zip(fit.as_ref()));
        let serve = desk.map(|desk| |probe: Probe, duties: &mut Duties| desk.serve(probe, duties));
        let assistant = serve.as_ref().map(|serve| serve as &Assistant);
        context.crew.run(threads, areas, layout.thread, assistant, &|worker, area| {
            let thread = worker.probe.track;
            let prepared = staging.fill(worker, |worker, prepared| {
                // There are no more jobs than rows, and with one token most threads can tell so at once.
                if thread >= chunk.end() {
                    return;
                }
                let mut stage = Prepare { pass: self, chunk, prepared, fit };
                let jobs = stage.jobs().skip(thread).step_by(threads);
                stream(worker, area, slots, &mut stage, jobs);
            });
            let (private, area) = area.split_at_mut(layout.private);
            let mut stage = Multiply { pass: self, chunk, prepared, pieces, turn: thread, loan: None, private, hmx };
            let jobs = stage.jobs(thread, threads);
            stream(worker, area, slots, &mut stage, jobs);
        })?;
        Ok(fit.is_none_or(|fit| fit.holds(self, chunk)))
    }
}
