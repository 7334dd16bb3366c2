//! Cuts a matrix product up to fit VTCM, choosing among the ways by a rough model of their cost.

use super::Device;
use crate::{DataType, Tensor};
use fastrpc_idl::batch::FEED_PIECES;
use fastrpc_idl::matmul::{
    Blocking, Engine, Epilogue, Layout, MAX_CHUNK_ROWS, MAX_DEPTH, QUANTISED_VECTORS, column_multiple, step_columns,
    stripe_bytes,
};
use fastrpc_idl::{Costs, FastDiv, TileFormat, VECTOR_BYTES};
use std::iter::successors;

/// The widest pass. It leaves room for four rows of 8-bit activations.
const MAX_COLUMNS: usize = QUANTISED_VECTORS / 4 * 64;

/// The most activation rows of a fed product. With more, DMA is not what takes the time.
pub(super) const FED_ROWS: usize = 32;

// In core cycles. The first is a published figure; the rest are counts from the kernels.
const DMA_ROW: f32 = 25.0;
/// Between the transfers of two jobs.
const DMA_GAP: f32 = 30.0;
/// Queueing and retiring one job's transfers.
const JOB: f32 = 900.0;
/// Two barriers, and the latency of the first transfers after each.
const CHUNK: f32 = 3000.0;
/// Locking HMX, and filling up its rows of tiles.
const HMX_START: f32 = 6000.0;

/// The size of one NPU's share of a product.
pub(super) struct Work {
    /// As if those of all targets were one tensor.
    pub weights: Tensor,
    /// The stripes of each target that has a result of its own.
    pub stripes: Vec<usize>,
    pub epilogue: Epilogue,
    /// Weight matrices that are read.
    pub matrices: usize,
    /// Activation rows for each of them.
    pub rows_each: usize,
    /// How many of those rows follow one another in memory.
    pub run: usize,
    pub is_routed: bool,
}

impl Work {
    pub fn layout(&self, engine: Engine, blocking: &Blocking) -> Layout {
        Layout::new(engine, self.weights.data_type, self.weights.shape[0], self.epilogue, blocking)
    }

    fn fits(&self, device: &Device, engine: Engine, blocking: &Blocking) -> bool {
        let layout = self.layout(engine, blocking);
        layout.total <= device.vtcm_bytes / VECTOR_BYTES
            && layout.cached <= QUANTISED_VECTORS
            && (self.epilogue != Epilogue::Gate || blocking.columns as usize >= self.weights.shape[0])
    }

    /// The sizes of job that are worth trying.
    fn jobs(&self, threads: u32) -> impl Iterator<Item = FastDiv> + use<> {
        let most = self.weights.shape[1].div_ceil(TileFormat::ROWS * threads as usize).min(32);
        halves(most.div_ceil(if self.epilogue == Epilogue::Gate { 2 } else { 1 }), 1)
            .map(|job| FastDiv::new(job as u32))
    }
}

/// The same as [`cheapest`] with the weights from the feed, which has as much VTCM as `device` leaves to the op.
pub(super) fn cheapest_fed(device: &Device, engine: Engine, work: &Work) -> Option<(Blocking, f32)> {
    let (data_type, depth, threads) = (work.weights.data_type, work.weights.shape[0], device.hvx_threads);
    let is_plain = !work.is_routed && work.matrices == 1 && work.rows_each <= FED_ROWS;
    let is_whole = data_type.tiles().is_some() && depth.is_multiple_of(step_columns(data_type)) && depth <= MAX_COLUMNS;
    if !(device.feed && is_plain && is_whole) {
        return None;
    }
    let is_one_row = engine == Engine::Hvx && work.rows_each == 1;
    let in_pairs = is_one_row && data_type.tiles().is_some_and(TileFormat::pairs_stripes);
    let jobs = (1..=work.jobs(threads).next()?.get()).rev().filter(|&job| !in_pairs || job == 1 || job % 2 == 0);
    let shapes = jobs.map(FastDiv::new).map(|job| Blocking {
        threads,
        depth: 2,
        columns: depth.next_multiple_of(column_multiple(data_type)) as u32,
        rows: work.rows_each.next_multiple_of(engine.row_multiple()) as u32,
        prepare_rows: if engine == Engine::Hmx { 2 } else { 1 },
        job,
        fed: 1,
    });
    // Each thread holds a piece, and another must be able to come meanwhile.
    let pieces = (threads as usize + 1).max(FEED_PIECES);
    let pieces_fit =
        |fed: &Blocking| fed.stripes(work.epilogue) * stripe_bytes(data_type, depth) * pieces <= device.vtcm_bytes;
    let shapes = shapes.filter(|blocking| work.fits(device, engine, blocking) && pieces_fit(blocking));
    let priced = Vec::from_iter(shapes.map(|blocking| (blocking, cycles(device, engine, work, &blocking))));
    // Larger jobs take fewer packets. For one row that is worth a longer last job, which the feed hides in a model.
    let slack = if in_pairs {
        1.03
    } else if is_one_row {
        1.01
    } else {
        1.0
    };
    let least = priced.iter().map(|priced| priced.1).min_by(f32::total_cmp)?;
    priced.into_iter().find(|priced| priced.1 <= slack * least).map(|(blocking, _)| (blocking, least))
}

/// The way to cut up `work` that should be quickest, with its cycles, or `None` if none fits.
pub(super) fn cheapest(device: &Device, engine: Engine, work: &Work) -> Option<(Blocking, f32)> {
    let (data_type, depth) = (work.weights.data_type, work.weights.shape[0]);
    let (multiple, row_multiple) = (column_multiple(data_type), engine.row_multiple());
    let prepare_rows = if engine == Engine::Hmx { 2 } else { 1 };
    let fits = |blocking: &Blocking| work.fits(device, engine, blocking);

    // Passes set the order of additions, so their width must not depend on the number of rows. Take the widest that
    // lets every thread double-buffer with a fair number of rows; failing that, give up threads, then the buffering.
    let widths = || halves(depth.div_ceil(depth.div_ceil(MAX_COLUMNS)), multiple);
    let crews = (1..=device.hvx_threads).rev().map(|threads| (threads, 2, 4)).chain([(1, 1, 1)]);
    let mut candidates = crews.flat_map(|(threads, depth, rows)| {
        widths().map(move |columns| Blocking {
            threads,
            depth,
            columns: columns as u32,
            rows: rows * row_multiple as u32,
            prepare_rows,
            job: FastDiv::new(1),
            fed: 0,
        })
    });
    let base = candidates.find(fits)?;

    let all_rows = work.matrices * work.rows_each.next_multiple_of(row_multiple);
    let shapes = halves(all_rows.div_ceil(all_rows.div_ceil(MAX_CHUNK_ROWS)), row_multiple)
        .flat_map(|rows| work.jobs(base.threads).map(move |job| (rows, job)))
        .map(|(rows, job)| Blocking { rows: rows as u32, job, ..base });
    let priced = shapes.filter(fits).map(|blocking| (blocking, cycles(device, engine, work, &blocking)));
    let (mut best, cycles) = priced.min_by(|a, b| a.1.total_cmp(&b.1))?;

    // Spend what VTCM is left on longer transfers of activations, then on keeping more weights in flight.
    let share = work.rows_each.min(best.rows as usize).div_ceil(2 * best.threads as usize).min(16);
    let longer = halves(share, prepare_rows as usize).map(move |rows| Blocking { prepare_rows: rows as u32, ..best });
    best = longer.into_iter().find(fits).unwrap_or(best);
    best = (best.depth..MAX_DEPTH as u32).rev().map(move |depth| Blocking { depth, ..best }).find(fits).unwrap_or(best);
    Some((best, cycles))
}

/// `size`, half of it, a quarter and so on down to `multiple`, each rounded up to a multiple of that.
fn halves(size: usize, multiple: usize) -> impl Iterator<Item = usize> {
    successors(Some(size.div_ceil(multiple)), |&units| (units > 1).then(|| units.div_ceil(2)))
        .map(move |n| n * multiple)
}

/// Packets for 32 × 32 weights: to bring them into the engine's form, and for each row on HVX.
fn tile_packets(engine: Engine, data_type: DataType) -> (f32, f32) {
    use TileFormat::*;
    let [expand, unpack, row] = match data_type.tiles() {
        None if data_type == DataType::BF16 => [120, 0, 70],
        None => [56, 0, 88],
        Some(Q1_0) => [27, 1, 7],
        Some(Q2_0) => [31, 2, 7],
        Some(Q4_0) => [32, 4, 6],
        Some(IQ4_NL) => [32, 10, 5],
        Some(MXFP4) => [34, 10, 9],
        Some(IQ4_XS) => [32, 6, 5],
        Some(Q2_K) => [73, 8, 10],
        Some(Q3_K) => [37, 5, 8],
        Some(Q3_K_WIDE) => [36, 5, 10],
        Some(Q4_1 | Q4_K) => [65, 2, 10],
        Some(Q5_0) => [49, 8, 6],
        Some(Q5_1) => [80, 6, 13],
        Some(Q5_K) => [84, 7, 10],
        Some(Q6_K) => [54, 4, 12],
        Some(Q6_K_WIDE) => [52, 3, 14],
        Some(Q8_0) => [47, 2, 11],
    };
    if engine == Engine::Hmx { (expand as f32, 0.0) } else { (unpack as f32, row as f32) }
}

/// DMA, the busiest HVX thread and HMX overlap, so the slowest counts. Filling and draining the pipeline comes on top.
fn cycles(device: &Device, engine: Engine, work: &Work, blocking: &Blocking) -> f32 {
    let data_type = work.weights.data_type;
    let passes = work.weights.shape[0].div_ceil(blocking.columns as usize);
    let columns = work.weights.shape[0].div_ceil(passes).next_multiple_of(data_type.block_columns().max(32));
    let (capacity, threads) = (blocking.rows as usize, blocking.threads as usize);
    let padded_each = work.rows_each.next_multiple_of(engine.row_multiple());
    let chunks = (work.matrices * padded_each).div_ceil(capacity);
    // A segment is the part of a chunk that belongs to one matrix.
    let segments = (work.matrices * padded_each.div_ceil(capacity)).div_ceil(chunks);
    let rows = work.rows_each.div_ceil(padded_each.div_ceil(capacity)) as f32;
    let job_stripes = blocking.job.get() as usize;
    let jobs_each: usize = work.stripes.iter().map(|count| count.div_ceil(job_stripes)).sum();
    let jobs = segments * jobs_each;
    let stripes = work.weights.shape[1].div_ceil(TileFormat::ROWS) as f32 / jobs_each as f32;
    let depth_tiles = columns as f32 / 32.0;

    let Costs { dma_bytes, hmx_tile, packet, .. } = device.chip().costs;
    let transfer = |rows: f32, bytes: f32| rows * (bytes / dma_bytes).max(DMA_ROW);
    let fetch = transfer(1.0, stripes * stripe_bytes(data_type, columns) as f32);
    let job_dma = DMA_GAP + fetch + transfer(rows, stripes * VECTOR_BYTES as f32) * if passes > 1 { 2.0 } else { 1.0 };
    let (per_tile, per_tile_row) = tile_packets(engine, data_type);
    // HVX takes four rows at a time, and for more goes over the stripe again.
    let again = if engine == Engine::Hvx && rows > 4.0 { 1.2 } else { 1.0 };
    let stripe_packets = depth_tiles * (per_tile + rows * per_tile_row) * again + rows * 4.0;
    let job_hvx = stripes * stripe_packets * packet + JOB + rows / work.run as f32 * DMA_ROW;
    let job_hmx = if engine == Engine::Hmx { stripes * depth_tiles * (rows / 32.0).ceil() * hmx_tile } else { 0.0 };

    let (rounds, job) = (jobs.div_ceil(threads) as f32, job_hvx + job_hmx);
    let first_fetch = fetch * if blocking.fed == 0 { threads.min(jobs) as f32 } else { 1.0 };
    let limits = [jobs as f32 * job_dma + job, first_fetch + rounds * job, first_fetch + jobs as f32 * job_hmx];
    let prepare = segments as f32 * transfer(rows, columns as f32 * 4.0);
    let start = CHUNK + if engine == Engine::Hmx { HMX_START } else { 0.0 };
    (passes * chunks) as f32 * (limits.into_iter().fold(0.0, f32::max) + prepare + start)
}
