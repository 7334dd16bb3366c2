//! Matrix products, dense and routed by ids.
//!
//! `route` lists which activation rows meet which weight matrix, and `chunk` gathers them. For each chunk, `prepare` brings the
//! rows into the engine's form, and the feed streams the weights past them in `jobs`. `vector` multiplies those on HVX, with
//! `quantised` or `float`, and `matrix` on HMX. A weight format, in `htp-formats`, says only how its tiles unpack.

mod chunk;
mod float;
mod jobs;
mod matrix;
mod order;
mod prepare;
mod quantised;
mod route;
pub mod rows;
mod share;
mod skipped;
mod vector;

use super::Context;
use crate::dma::{FeedRequests, LookAhead, Pieces, stream};
use crate::failure::Failure;
use crate::hmx::{self, HmxQueue, Packing};
use crate::hvx::{Loops, Vector};
use crate::monitor::Probe;
use crate::pool::{Assistant, Duties, Worker};
use crate::staging::Staging;
use crate::tensor::Tensor;
use chunk::Chunk;
use core::ops::Range;
use fastrpc_idl::matmul::features::{
    DIRECT_ACTIVATIONS, DIRECT_RESULTS, IS_PREPARED, KEEPS_PREPARED, LOADS_ACTIVATIONS, MAKES_SLAB, NORMED, ROUTED,
    STORES_RESULTS,
};
use fastrpc_idl::matmul::{
    Blocking, Engine, Epilogue, HMX_TILE_ROWS, HMX_TILE_VECTORS, Layout, Params, multiplied_type, step_columns,
    stripe_bytes,
};
use fastrpc_idl::{DataType, TileFormat, VECTOR_BYTES};
use jobs::Jobs;
use matrix::{Fit, Hmx};
use share::Share;

/// The tensors of a product, by their roles.
struct Operands<'a> {
    activations: &'a Tensor<'a>,
    /// Weights and results. All weights have the type of the first.
    targets: &'a [[Tensor<'a>; 2]],
    addend: Option<&'a Tensor<'a>>,
    /// What normed activations are multiplied by.
    norm: Option<&'a Tensor<'a>>,
    /// Where the prepared rows are kept.
    prepared: Option<&'a Tensor<'a>>,
    /// Where in memory resident activations are loaded from.
    source: Option<&'a Tensor<'a>>,
    /// Where in memory resident results are stored, or the slab that they go to.
    destination: Option<&'a Tensor<'a>>,
    ids: Option<&'a Tensor<'a>>,
}

impl<'a> Operands<'a> {
    /// Tells the `tensors` apart. The activations come first. Then come the targets, each a tensor of weights that they are
    /// multiplied by and its result, and then those of the others that `params` asks for, in the order of the fields.
    /// `source` is the memory that resident activations are loaded from. `destination` is the memory that resident results
    /// are stored to, or the slab that they make; `has` asks for either feature.
    #[inline(always)]
    fn new(params: &Params, tensors: &'a [Tensor<'a>]) -> Self {
        let (targets, mut rest) = tensors[1..].split_at(2 * params.targets as usize);
        let mut next_if =
            |is_present: bool| is_present.then(|| rest.split_off_first().expect("a product lacks a tensor"));
        Self {
            activations: &tensors[0],
            targets: targets.as_chunks().0,
            addend: next_if(params.epilogue == Epilogue::Add as u32),
            norm: next_if(params.has(NORMED)),
            prepared: next_if(params.has(KEEPS_PREPARED)),
            source: next_if(params.has(LOADS_ACTIVATIONS)),
            destination: next_if(params.has(STORES_RESULTS | MAKES_SLAB)),
            ids: next_if(params.has(ROUTED)),
        }
    }
}

/// One pass of a product: some of its columns, for all of its rows.
struct Pass<'a> {
    params: &'a Params,
    operands: &'a Operands<'a>,
    activations: &'a Tensor<'a>,
    targets: &'a [[Tensor<'a>; 2]],
    /// The first target's.
    weights: &'a Tensor<'a>,
    /// The type that those have when they are multiplied.
    weight_type: DataType,
    gated: bool,
    engine: Engine,
    blocking: &'a Blocking,
    layout: Layout,
    share: Share,
    /// Of the activations.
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

/// What HVX multiplies at once: some stripes of weights by some prepared rows.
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
    /// Calls `multiply` for groups of `1 << size` rows, where `size` is the largest that fits and is at most `most`. It is
    /// given `size`, and the prepared rows and the results from the group's first on. Prepared rows are `pitch` vectors
    /// apart.
    #[inline(always)]
    fn by_row_groups(&mut self, most: usize, pitch: usize, mut multiply: impl FnMut(usize, &[Vector], &mut [Vector])) {
        let mut row = 0;
        while row < self.rows {
            let size = ((self.rows - row).ilog2() as usize).min(most);
            multiply(size, &self.prepared[(self.first_row + row) * pitch..], &mut self.results[row * self.stripes..]);
            row += 1 << size;
        }
    }
}

/// Requests the weights of a product that has one pass, one chunk and one matrix. So the pass starts at column 0, and the
/// matrix's indices are 0. `stripes` are this process's share.
pub fn request_early(feed_requests: &mut FeedRequests, params: &Params, tensors: &[Tensor], stripes: &Range<usize>) {
    let operands = Operands::new(params, tensors);
    let pass = Pass::new(params, &operands, 0, stripes);
    assert!(pass.tiles.is_some(), "only tiles can be requested early");
    feed_requests.begin();
    jobs::request_weights(feed_requests, &pass, [0, 0]);
}

/// Computes this process's share of a product, pass by pass and chunk by chunk. `ahead` requests later ops' weights
/// meanwhile.
///
/// If HMX's arithmetic will not do, that is no failure: it sets `context.shortfall`.
pub fn run(context: &mut Context, params: &Params, tensors: &[Tensor], ahead: &mut LookAhead) -> Result<(), Failure> {
    let operands = Operands::new(params, tensors);
    assert!(operands.prepared.is_some() || !params.has(IS_PREPARED), "the prepared rows are missing");
    for first_column in steps(operands.activations.shape[0], params.blocking.columns as usize) {
        let pass = Pass::new(params, &operands, first_column, &context.units);
        let probe = context.workers.probe();
        let mut execute = |chunk: &Chunk| pass.execute(context, chunk, ahead);
        let mut chunk = Chunk::new(&pass);
        // Routing executes each chunk that it fills, and leaves the last. A gap is an id that picks no expert, and its
        // results are zeros.
        let has_gaps = match operands.ids {
            None => route::dense(&pass, &mut chunk, &mut execute).map(|()| false)?,
            Some(ids) => route::by_ids(&pass, ids, probe, &mut chunk, &mut execute)?,
        };
        execute(&chunk)?;
        // No pass writes the results of gaps, so clearing them once is enough.
        if let Some(ids) = operands.ids.filter(|_| has_gaps && first_column == 0) {
            skipped::clear(context, &pass, ids)?;
        }
    }
    context.hmx_ops += u32::from(params.engine != Engine::Hvx as u32);
    Ok(())
}

/// The multiples of `step` below `end`. Unlike `step_by`, it does not divide.
fn steps(end: usize, step: usize) -> impl Iterator<Item = usize> {
    assert!(step > 0, "a step cannot be empty");
    core::iter::successors(Some(0), move |start: &usize| start.checked_add(step)).take_while(move |&start| start < end)
}

impl<'a> Pass<'a> {
    /// Sets up the pass that starts at the activations' `first_column`. `stripes` are this process's share, numbered on
    /// through the weights of all targets, which are the products that share these activations.
    #[inline(never)]
    fn new(params: &'a Params, operands: &'a Operands<'a>, first_column: usize, stripes: &Range<usize>) -> Self {
        let &Operands { activations, targets, .. } = operands;
        let engine = Engine::from_id(params.engine).expect("the engine is known");
        let epilogue = Epilogue::from_id(params.epilogue).expect("the epilogue is known");
        let blocking = &params.blocking;
        let weights = &targets[0][0];
        let depth = activations.shape[0];
        // Weights are multiplied in this type, but for floats of one byte, which become F16 as they arrive.
        let data_type = weights.data_type;
        let gated = epilogue == Epilogue::Gate;
        let columns = (depth - first_column).min(blocking.columns as usize);
        // The kernels take so many columns at a time, a power of two, and `width` pads the pass to that.
        let step = step_columns(data_type);
        let width = (columns + step - 1) & !(step - 1);
        let tiles = data_type.tiles();
        let bytes = |columns| tiles.map_or(columns * data_type.block_bytes(), |tiles| tiles.stripe_bytes(columns));
        Self {
            params,
            operands,
            activations,
            targets,
            weights,
            weight_type: multiplied_type(data_type),
            gated,
            share: Share::new(targets, gated, stripes, blocking.job),
            engine,
            blocking,
            layout: Layout::new(engine, data_type, depth, epilogue, params.features, blocking),
            first_column,
            columns,
            width,
            tiles,
            loops: tiles.map(|tiles| Loops::new(tiles, width)),
            // 64 activations take two vectors in fp32, and once they are quantised, a vector for each byte of their codes.
            row_pitch: blocking.columns as usize / 64 * tiles.map_or(2, TileFormat::activation_bytes),
            // `params.first_column` is the weights' column that meets the activations' first. A chain's later slabs start
            // beyond 0.
            skipped_bytes: bytes(params.first_column as usize + first_column),
            fetched_bytes: bytes(columns),
            stripe_len: stripe_bytes(data_type, width) / VECTOR_BYTES,
        }
    }

    /// Whether the activations come from memory.
    fn fetches_rows(&self) -> bool {
        !self.params.has(DIRECT_ACTIVATIONS) || self.operands.source.is_some()
    }

    /// Prepares a chunk's rows, and multiplies them by their weights, on all workers. It sets `context.shortfall` if HMX's
    /// arithmetic proves not to do, and does nothing if an earlier chunk has set that. `ahead` requests later ops' weights
    /// meanwhile.
    fn execute(&self, context: &mut Context, chunk: &Chunk, ahead: &mut LookAhead) -> Result<(), Failure> {
        if context.shortfall.is_some() || chunk.segments.is_empty() {
            return Ok(());
        }
        let Context { workers, vtcm, cached, feed_requests, .. } = context;
        // An earlier op may have requested the weights already.
        if !feed_requests.is_requested() {
            feed_requests.begin();
            chunk.segments.iter().for_each(|segment| jobs::request_weights(feed_requests, self, segment.matrix));
        }

        let layout = &self.layout;
        let threads = self.blocking.threads as usize;
        let (shared, areas) = vtcm.split_at_mut(layout.shared);
        // Quantised rows for HVX are kept in cached memory, and others in VTCM. For HMX, the last tile there is kept
        // for bias sets. Only fp16 uses it, as integers have theirs with each thread's sums.
        let (prepared, bias) = match self.engine {
            Engine::Hvx if layout.cached > 0 => (&mut cached[..layout.cached], &mut [][..]),
            Engine::Hvx => (shared, &mut [][..]),
            _ => shared.split_at_mut(layout.shared - HMX_TILE_VECTORS),
        };
        let unit = || hmx::Unit::needed(context.hmx);
        // With a `packing`, HMX starts on the first rows while the workers still pack the others.
        let packing =
            self.starts_early(chunk, context.is_fine).then(|| Packing::new(chunk.end(), self.engine.row_multiple()));
        let packing = packing.as_ref();
        let hmx_queue = match self.engine {
            Engine::Hvx => None,
            Engine::HmxFloat => Some(HmxQueue::new(unit()?, bias)),
            Engine::HmxBytes => Some(HmxQueue::for_bytes(unit()?, packing)),
            _ => Some(HmxQueue::for_integers(unit()?, packing)),
        };
        // Prepared rows may be kept in a resident tensor, to outlast the op. With `IS_PREPARED`, an earlier op has filled it.
        let staging = match self.operands.prepared {
            Some(kept) => kept.staging(threads, self.params.has(IS_PREPARED)),
            None => Staging::new(prepared, threads),
        };

        // `fit` gathers what the workers find out about whether HMX's arithmetic will do.
        let fit = hmx_queue.is_some().then(Fit::default);
        let hmx = hmx_queue.as_ref().zip(fit.as_ref()).map(|(hmx_queue, fit)| Hmx {
            hmx_queue,
            fit,
            packing,
            is_fine: context.is_fine,
        });
        let serve = hmx.map(|hmx| move |probe: Probe, duties: &mut Duties| hmx.hmx_queue.serve(probe, duties));
        let assistant = serve.as_ref().map(|serve| serve as &Assistant);
        feed_requests.with_pieces(ahead, |pieces, ahead| {
            // With a `packing`, HMX can use only each thread's first piece until the rows are packed. So the feed pauses
            // after those, and leaves DMA to the rows.
            if packing.is_some() && self.fetches_rows() {
                pieces.hold_after(threads);
            }
            // Pieces that are spread over all DMA engines arrive one after another, and not all late together. Only a
            // product on HMX spreads any. With few rows it spreads the first ones, which are all that the threads wait for.
            // With many rows that come from memory and go back there, it spreads the last, as DMA is behind by then and HMX
            // would get those jobs all at once. `DIRECT_RESULTS` are written straight into a resident tensor instead.
            let one_for_each = threads.min(pieces.count());
            if hmx.is_some() && chunk.end() <= HMX_TILE_ROWS {
                pieces.spread(0..one_for_each);
            } else if hmx.is_some() && self.fetches_rows() && !self.params.has(DIRECT_RESULTS) {
                pieces.spread(pieces.count() - one_for_each..pieces.count());
            }
            let work =
                |worker: &mut Worker, area: &mut [Vector]| self.work(chunk, (&staging, pieces), hmx, worker, area);
            workers.run_and_then(threads, (areas, layout.thread), assistant, &work, Some(ahead))
        })?;
        context.shortfall = fit.and_then(|fit| fit.shortfall(self, chunk));
        Ok(())
    }

    /// One thread's part in a chunk: it prepares its share of the rows into `staging`, and then does its jobs. With no `hmx`
    /// it multiplies on HVX. `area` is its own VTCM, and `worker.probe.track` its number.
    #[inline(always)]
    fn work(
        &self,
        chunk: &Chunk,
        (staging, pieces): (&Staging, Pieces),
        hmx: Option<Hmx>,
        worker: &mut Worker,
        area: &mut [Vector],
    ) {
        // This op's pieces are needed now, so the thread fetches them whole, and not in short parts.
        pieces.make_urgent(worker);
        let (private, slots) = area.split_at_mut(self.layout.private);
        let jobs = Jobs::new(self, chunk, worker.probe.track);
        if let Some(hmx) = hmx {
            return matrix::multiply((self, chunk), (staging, pieces), hmx, jobs, worker, [private, slots]);
        }
        let prepared = staging.fill(worker, |worker, to| prepare::run(self, chunk, None, worker, slots, to));
        let pipeline = (self.blocking.slots as usize, self.layout.slot);
        stream(worker, slots, pipeline, &mut vector::Multiply { pass: self, chunk, prepared, pieces }, jobs);
    }
}
