//! Cuts a matrix product up to fit VTCM, choosing among the ways by a rough model of their cost.

use super::Device;
use crate::{DataType, Precision, Tensor};
use fastrpc_idl::matmul::{
    Blocking, Engine, Epilogue, HMX_TILE_ROWS, Layout, MAX_CHUNK_ROWS, MAX_SLOTS, PACKED_ROWS, QUANTISED_VECTORS,
    column_multiple, features, step_columns, stripe_bytes,
};
use fastrpc_idl::{Costs, FastDiv, TileFormat, VECTOR_BYTES};
use std::iter::successors;

/// The widest pass. It leaves room for four rows of 8-bit activations.
const MAX_COLUMNS: usize = QUANTISED_VECTORS / 4 * 64;

/// With at most so many activation rows, DMA is what takes the time. Such a product leaves half of VTCM to the feed if it can, so
/// that weights keep coming through the ops around it.
pub(crate) const EARLY_ROWS: usize = 32;

/// The most pieces that the ring needs on HMX if a job is one pair of stripes. A thread holds it only while it converts it.
const BRIEF_PIECES: usize = 4;

// In core cycles. The first is a published figure; the rest are counts from the kernels.
const DMA_ROW: f32 = 25.0;
/// Between the transfers of two jobs.
const DMA_GAP: f32 = 30.0;
/// Queueing and retiring one job's transfers.
const JOB: f32 = 900.0;
/// Packets to describe and retire one transfer, of which scattered rows have one each.
const DESCRIPTOR_PACKETS: f32 = 40.0;
/// Two barriers, and the latency of the first transfers after each.
const CHUNK: f32 = 3000.0;
/// Locking HMX, and filling up its rows of tiles.
const HMX_START: f32 = 6000.0;

/// The rows from which a product's ring gets all that is left of VTCM.
const MANY_ROWS: usize = 256;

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
    pub features: u32,
}

/// A way to compute a product.
pub(super) struct Cut {
    pub engine: Engine,
    pub features: u32,
    pub blocking: Blocking,
    /// The vectors of VTCM that it works in, and that the feed gets.
    pub area: usize,
    pub ring: usize,
    pub cycles: f32,
}

impl Work {
    fn layout(&self, engine: Engine, blocking: &Blocking) -> Layout {
        Layout::new(engine, self.weights.data_type, self.weights.shape[0], self.epilogue, self.features, blocking)
    }

    /// The vectors of the least ring that keeps all threads supplied with weights, if the product is cut up as `blocking`
    /// says.
    fn least_ring(&self, engine: Engine, blocking: &Blocking) -> usize {
        let stripes = blocking.stripes(self.epilogue);
        let pieces = match blocking.threads as usize {
            // One thread with one buffer is the last resort, in which nothing overlaps.
            1 if blocking.slots == 1 => 1,
            // A thread holds a single pair of stripes only while it converts that for HMX, so a few pieces serve all.
            threads if engine.is_hmx() && stripes <= 2 => BRIEF_PIECES.min(threads + 1),
            // Each thread holds a piece, and another must be able to come meanwhile.
            threads => threads + 1,
        };
        pieces * stripes * stripe_bytes(self.weights.data_type, blocking.columns as usize) / VECTOR_BYTES
    }

    /// Whether a blocking has room: in VTCM for its area and its least ring, and in cached memory for its quantised rows. A gate
    /// needs finished sums, and so must have one pass.
    fn fits(&self, device: &Device, engine: Engine, blocking: &Blocking) -> bool {
        let layout = self.layout(engine, blocking);
        layout.total + self.least_ring(engine, blocking) <= device.vtcm_vectors()
            && layout.cached <= QUANTISED_VECTORS
            && (self.epilogue != Epilogue::Gate || blocking.columns as usize >= self.weights.shape[0])
    }

    /// Whether its weights are one matrix of tiles that it reads just once, in one pass and one chunk.
    pub fn is_met_once(&self, blocking: &Blocking) -> bool {
        self.is_one_matrix_of_tiles()
            && blocking.columns as usize >= self.weights.shape[0]
            && blocking.rows as usize >= self.rows_each
    }

    fn is_one_matrix_of_tiles(&self) -> bool {
        self.features & features::ROUTED == 0 && self.matrices == 1 && self.weights.data_type.tiles().is_some()
    }

    /// Stripes of results in the smallest job. On HMX that is a pair of stripes of weights, where there is room.
    fn least_job(&self, engine: Engine) -> usize {
        if engine.is_hmx() && self.epilogue != Epilogue::Gate { 2 } else { 1 }
    }

    /// The most stripes of results in a job that are worth trying: those of one thread's share of the weights, up to 32 stripes
    /// of weights. A gate makes one stripe of results from two of those.
    fn most_job(&self, threads: u32) -> usize {
        let most = self.weights.shape[1].div_ceil(TileFormat::ROWS * threads as usize).min(32);
        most.div_ceil(if self.epilogue == Epilogue::Gate { 2 } else { 1 })
    }

    /// Completes a `blocking` that fits, and whose estimated `cycles` are known, with its shares of VTCM: the area that the
    /// product works in, and the ring. `fine` is `features::FINE` or 0.
    fn cut(&self, device: &Device, (engine, fine): (Engine, u32), blocking: Blocking, cycles: f32) -> Cut {
        let area = self.layout(engine, &blocking).total;
        let vtcm = device.vtcm_vectors();
        // Products whose rings have the same size follow one another without a pause. So the ring takes the largest of three
        // standard sizes that is possible.
        let is_possible = |ring: &usize| (self.least_ring(engine, &blocking)..=vtcm - area).contains(ring);
        let standard = [vtcm / 2, vtcm / 4, vtcm / 8].into_iter().find(is_possible);
        // With many rows it takes all that is left. That pause is then nothing, beside the time that DMA would stand still
        // because the ring is full.
        let ring = standard.filter(|_| self.rows_each < MANY_ROWS).unwrap_or(vtcm - area);
        Cut { engine, features: self.features | fine, blocking, area, ring, cycles }
    }

    /// The way on HMX in one pass and one chunk, with all the threads and the least ring, or `None` if that does not fit.
    /// `fine` is `features::FINE` or 0. The way is not priced, so its cycles are 0.
    pub fn whole(&self, device: &Device, engine: Engine, fine: u32) -> Option<Cut> {
        let blocking = whole_blocking(device, engine, self.weights, self.rows_each, self.least_job(engine));
        let cut =
            || Cut { ring: self.least_ring(engine, &blocking), ..self.cut(device, (engine, fine), blocking, 0.0) };
        (self.fits(device, engine, &blocking) && self.rows_each <= MAX_CHUNK_ROWS).then(cut)
    }

    /// The way to cut the product up that should be quickest on an engine, or `None` if none fits. For at most `EARLY_ROWS` rows
    /// by one matrix of tiles, it prefers one that leaves half of VTCM to the feed. `fine` is `features::FINE` or 0.
    pub fn cheapest(&self, device: &Device, engine: Engine, fine: u32) -> Option<Cut> {
        let price = |blocking: Blocking| (blocking, cycles(device, (engine, fine), self, &blocking));
        let general = self.search(device, engine, price)?;
        // The way in half of VTCM must have the same passes as the general one, since they set the order of additions. On HVX
        // that must not depend on the number of rows. On HMX it may, as the search there trades a pass's width for rows.
        let in_half = self.in_half(device, engine, price).filter(|(blocking, _)| blocking.columns == general.0.columns);
        let (blocking, cycles) = in_half.unwrap_or(general);
        Some(self.cut(device, (engine, fine), blocking, cycles))
    }

    /// For few rows, chooses a blocking that leaves half of VTCM to the feed, so that weights keep coming through the ops
    /// around it. Only the stripes of a job are free to choose. The cycles that it gives are the least `price` of any such
    /// blocking.
    ///
    /// It gives `None` if none fits, or unless the weights are one matrix of tiles whose depth takes one pass, and is a whole
    /// number of the kernel's steps.
    fn in_half(&self, device: &Device, engine: Engine, price: impl Fn(Blocking) -> Priced) -> Option<Priced> {
        let data_type = self.weights.data_type;
        let depth = self.weights.shape[0];
        let threads = device.hvx_threads;
        let is_whole = depth.is_multiple_of(step_columns(data_type)) && depth <= MAX_COLUMNS;
        if !(self.is_one_matrix_of_tiles() && self.rows_each <= EARLY_ROWS && is_whole) {
            return None;
        }
        let is_one_row = engine == Engine::Hvx && self.rows_each == 1;
        // In some formats, one row goes quicker through two stripes at once.
        let in_pairs = is_one_row && data_type.tiles().is_some_and(TileFormat::pairs_stripes);
        let least = self.least_job(engine);
        let jobs = (least..=self.most_job(threads).max(least)).rev();
        // Where stripes go in pairs, as they also do on HMX, whose `least` is 2, a job has whole pairs or a single stripe.
        let shapes = jobs.filter(|&job| !(in_pairs || least == 2) || job == 1 || job % 2 == 0).map(|job| Blocking {
            threads,
            slots: 2,
            columns: depth.next_multiple_of(column_multiple(data_type)) as u32,
            rows: self.rows_each.next_multiple_of(engine.row_multiple()) as u32,
            prepare_rows: engine.rows_in_vector() as u32,
            job: FastDiv::new(job as u32),
        });
        let half = device.vtcm_vectors() / 2;
        let fits = |blocking: &Blocking| {
            self.fits(device, engine, blocking)
                && self.layout(engine, blocking).total.max(self.least_ring(engine, blocking)) <= half
        };
        let priced = Vec::from_iter(shapes.filter(fits).map(price));
        // Larger jobs take fewer packets. For one row that is worth a longer last job, since in a whole model the feed goes
        // on to the next product's weights meanwhile. So the largest job is taken whose cycles are within this factor of the
        // least. The factors are tuned, not derived.
        let slack = match (in_pairs, is_one_row) {
            (true, _) => 1.03,
            (false, true) => 1.01,
            (false, false) => 1.0,
        };
        let least = priced.iter().map(|priced| priced.1).min_by(f32::total_cmp)?;
        priced.into_iter().find(|priced| priced.1 <= slack * least).map(|(blocking, _)| (blocking, least))
    }

    /// Finds the best *blocking*, the sizes in which the product is cut up, in all of VTCM. It gives that with its cycles, or
    /// `None` if none fits. It settles the threads first, then the pass, the chunk and the job by their `price`, and last the
    /// transfers of activations.
    fn search(&self, device: &Device, engine: Engine, price: impl Fn(Blocking) -> Priced) -> Option<Priced> {
        // These three are choices that bound the search, and no limits of the kernels.
        /// The rows that a chunk should have room for, in multiples of those that the engine takes at once.
        const FAIR_ROW_MULTIPLES: u32 = 4;
        /// How many widths of a pass are priced on HMX: the widest that fits, and then each about half the one before.
        const HMX_WIDTHS: usize = 4;
        /// The most rows of activations in one transfer.
        const MOST_TRANSFER_ROWS: usize = 16;
        let data_type = self.weights.data_type;
        let depth = self.weights.shape[0];
        let multiple = column_multiple(data_type);
        let row_multiple = engine.row_multiple();
        let prepare_rows = engine.rows_in_vector() as u32;
        let fits = |blocking: &Blocking| self.fits(device, engine, blocking);

        // Take the widest pass that lets every thread double-buffer with a fair number of rows; failing that, give up threads,
        // then the buffering.
        let widths = || halves(depth.div_ceil(depth.div_ceil(MAX_COLUMNS)), multiple);
        let least_job = self.least_job(engine);
        // A tuple is the threads, the slots of each, the rows of a chunk in the engine's multiples, and the stripes of a job.
        let least_sizes = (1..=device.hvx_threads)
            .rev()
            .map(|threads| (threads, 2, FAIR_ROW_MULTIPLES, least_job))
            .chain([(1, 1, 1, 1)]);
        let mut candidates = least_sizes.flat_map(|(threads, slots, rows, job)| {
            widths().map(move |columns| Blocking {
                threads,
                slots,
                columns: columns as u32,
                rows: rows * row_multiple as u32,
                prepare_rows,
                job: FastDiv::new(job as u32),
            })
        });
        let base = candidates.find(fits)?;

        // On HMX a narrower pass leaves room for more rows, so that weights are converted less often.
        let tried = if engine.is_hmx() { HMX_WIDTHS } else { 1 };
        let widths = widths().filter(|&columns| columns <= base.columns as usize).take(tried);
        let all_rows = self.matrices * self.rows_each.next_multiple_of(row_multiple);
        let least_job = base.job.get() as usize;
        let shapes = widths.flat_map(|columns| {
            let jobs = move || halves(self.most_job(base.threads), least_job).map(|job| FastDiv::new(job as u32));
            halves(all_rows.div_ceil(all_rows.div_ceil(MAX_CHUNK_ROWS)), row_multiple).flat_map(move |rows| {
                jobs().map(move |job| Blocking { columns: columns as u32, rows: rows as u32, job, ..base })
            })
        });
        let (mut best, cycles) = shapes.filter(fits).map(price).min_by(|a, b| a.1.total_cmp(&b.1))?;

        // Spend what VTCM is left on longer transfers of activations, then on keeping more of them in flight.
        // `share` is the rows of one transfer: half of a thread's part of the chunk, up to the limit.
        let share = self.rows_each.min(best.rows as usize).div_ceil(2 * best.threads as usize).min(MOST_TRANSFER_ROWS);
        // HMX's rows are scaled `PACKED_ROWS` at a time, which costs the same for fewer. So a share of more than half as many is
        // rounded up, and a smaller one stays.
        let share =
            if engine.is_hmx() && share > PACKED_ROWS / 2 { share.next_multiple_of(PACKED_ROWS) } else { share };
        let longer =
            halves(share, prepare_rows as usize).map(move |rows| Blocking { prepare_rows: rows as u32, ..best });
        // Neither may leave the feed less than twice its least ring.
        let leaves_ring = |blocking: &Blocking| {
            self.layout(engine, blocking).total + 2 * self.least_ring(engine, blocking) <= device.vtcm_vectors()
        };
        best = longer.into_iter().filter(fits).find(leaves_ring).unwrap_or(best);
        // This stops one short of `MAX_SLOTS`. That is a choice, as the pipeline could take so many.
        let more_slots = (best.slots..MAX_SLOTS as u32).rev().map(move |slots| Blocking { slots, ..best });
        Some((more_slots.filter(fits).find(leaves_ring).unwrap_or(best), cycles))
    }
}

/// With its cycles.
type Priced = (Blocking, f32);

/// The sizes for a product that takes all the depth in one pass and all `rows` in one chunk, as one in a region does. It has
/// all threads, each with two slots. A job has `job` stripes of results.
fn whole_blocking(device: &Device, engine: Engine, weights: Tensor, rows: usize, job: usize) -> Blocking {
    Blocking {
        threads: device.hvx_threads,
        slots: 2,
        columns: weights.shape[0].next_multiple_of(column_multiple(weights.data_type)) as u32,
        rows: rows.next_multiple_of(engine.row_multiple()) as u32,
        prepare_rows: PACKED_ROWS as u32,
        job: FastDiv::new(job as u32),
    }
}

/// What the compiler needs to know of a device, to weigh one way of cutting up a graph against another.
#[derive(Clone, Copy)]
pub(crate) struct Rates<'a> {
    device: &'a Device,
    costs: Costs,
}

impl<'a> Rates<'a> {
    pub fn of(device: &'a Device) -> Self {
        Self { device, costs: device.chip().costs }
    }

    /// Cycles for DMA to move so many bytes.
    pub fn moving(&self, bytes: usize) -> f32 {
        bytes as f32 / self.costs.dma_bytes
    }

    /// The share of those cycles that counts even where they are hidden. DMA slows HMX by about a fifth of its own time. In fp16, HMX
    /// takes so long that plans differ by 1% in time but by a third in traffic, which costs power. So there the leaner one is to win.
    pub fn traffic_share(&self) -> f32 {
        if self.device.precision == Precision::Fp16 { 0.6 } else { 0.2 }
    }

    /// The cycles to move bytes in lines of a given length.
    pub fn scattering(&self, bytes: usize, line_bytes: usize) -> f32 {
        /// The engines' lines overlap in part.
        const LINE: f32 = 0.6 * DMA_ROW;
        self.moving(bytes).max((bytes / line_bytes) as f32 * LINE)
    }

    /// Cycles for the HVX threads to share so many packets.
    pub fn packets(&self, packets: f32) -> f32 {
        packets * self.costs.packet / self.device.hvx_threads as f32
    }

    /// Cycles for HMX to multiply a tile of weights by so many rows, and packets to convert that tile.
    /// `hmx` is the engine, with `features::FINE` or 0.
    pub fn hmx_tile(&self, hmx: (Engine, u32), data_type: DataType, rows: usize) -> (f32, f32) {
        (rows.div_ceil(HMX_TILE_ROWS) as f32 * hmx_cycles(&self.costs, hmx), tile_packets(hmx, data_type).0)
    }

    /// The vectors of VTCM that [`Device::plan_resident`] will take for a product with so many `rows` of activations: the area
    /// that it works in, and the least ring. Of `weights`, only the type and the depth count. `features` are the bits that its
    /// step will get, which say among other things what it finds in VTCM and so needs no room for.
    pub fn resident_needs(
        &self,
        engine: Engine,
        weights: Tensor,
        rows: usize,
        epilogue: Epilogue,
        features: u32,
    ) -> [usize; 2] {
        // `stripes`, and `run`, the rows that follow one another in memory, matter only for cycles, which are not wanted here.
        let work = Work { weights, stripes: Vec::new(), epilogue, matrices: 1, rows_each: rows, run: rows, features };
        let blocking = whole_blocking(self.device, engine, weights, rows, work.least_job(engine));
        [work.layout(engine, &blocking).total, work.least_ring(engine, &blocking)]
    }

    /// The widest pass.
    pub const MAX_COLUMNS: usize = MAX_COLUMNS;
}

/// Cycles for HMX to multiply a tile of weights by 32 rows, or 0 on HVX. `fine` is the bit `features::FINE` or 0. Fine weights
/// take two bytes, and so twice the time. Activations of one byte take half.
fn hmx_cycles(costs: &Costs, (engine, fine): (Engine, u32)) -> f32 {
    match engine {
        Engine::HmxFloat => costs.hmx_tile,
        Engine::HmxInteger if fine != 0 => 2.0 * costs.hmx_integer_tile,
        Engine::HmxInteger => costs.hmx_integer_tile,
        Engine::HmxBytes => costs.hmx_integer_tile / 2.0,
        _ => 0.0,
    }
}

/// `size`, half of it, a quarter and so on down to `multiple`, each rounded up to a multiple of that.
fn halves(size: usize, multiple: usize) -> impl Iterator<Item = usize> {
    successors(Some(size.div_ceil(multiple)), |&units| (units > 1).then(|| units.div_ceil(2)))
        .map(move |n| n * multiple)
}

/// Estimates HVX's packets for 32 × 32 weights: to bring them into the engine's form, and to multiply them by each row, which
/// is 0 on HMX. `fine` is 0 unless all weights get 16 bits.
fn tile_packets((engine, fine): (Engine, u32), data_type: DataType) -> (f32, f32) {
    /// To split fp16 into two bytes.
    const SPLIT: f32 = 60.0;
    /// For the Hadamard transform that 8-bit activations need, and now and then to do a stripe again.
    const ROTATE: f32 = 14.0;
    // The estimates are: to expand the weights to fp16; to look through their scales and round them to bytes; to unpack them
    // for HVX; and to multiply them by a row there. Weights with no tiles are floats, which are never rounded to bytes.
    let [expand, requantise, unpack, row] = match data_type.tiles() {
        None if data_type == DataType::BF16 => [120, 0, 0, 70],
        None if data_type == DataType::F8_E4M3 => [116, 0, 60, 105],
        None => [56, 0, 0, 105],
        Some(tiles) => tiles.packets(),
    };
    match engine {
        Engine::HmxFloat => (expand as f32, 0.0),
        Engine::HmxInteger => (if fine == 0 { requantise as f32 } else { expand as f32 + SPLIT }, 0.0),
        Engine::HmxBytes => (requantise as f32 + ROTATE, 0.0),
        _ => (unpack as f32, row as f32),
    }
}

/// Estimates the cycles of a product that is cut up as `blocking` says. `way` is its engine, with `features::FINE` or 0.
///
/// DMA, the busiest HVX thread and HMX overlap, so the slowest counts. Filling and draining the pipeline comes on top.
fn cycles(device: &Device, way: (Engine, u32), work: &Work, blocking: &Blocking) -> f32 {
    /// The packets that a stripe is taken to cost for each row, whatever its depth.
    const ROW_PACKETS: f32 = 4.0;
    let (engine, _) = way;
    let data_type = work.weights.data_type;
    let passes = work.weights.shape[0].div_ceil(blocking.columns as usize);
    let columns = work.weights.shape[0].div_ceil(passes).next_multiple_of(data_type.block_columns().max(32));
    let capacity = blocking.rows as usize;
    let threads = blocking.threads as usize;
    let padded_each = work.rows_each.next_multiple_of(engine.row_multiple());
    let chunks = (work.matrices * padded_each).div_ceil(capacity);
    // A segment is the part of a chunk that belongs to one matrix.
    let segments = (work.matrices * padded_each.div_ceil(capacity)).div_ceil(chunks);
    // From here on, `rows` is those of a segment, `jobs` those of a chunk, and `stripes` those of weights in an average job.
    // A tile has 32 columns, and HMX takes 32 rows at once.
    let rows = work.rows_each.div_ceil(padded_each.div_ceil(capacity)) as f32;
    let job_stripes = blocking.job.get() as usize;
    let jobs_each: usize = work.stripes.iter().map(|count| count.div_ceil(job_stripes)).sum();
    let jobs = segments * jobs_each;
    let stripes = work.weights.shape[1].div_ceil(TileFormat::ROWS) as f32 / jobs_each as f32;
    let depth_tiles = columns as f32 / 32.0;

    let costs @ Costs { dma_bytes, packet, .. } = device.chip().costs;
    // The cycles for DMA to move some rows of so many bytes. A row takes a least time, however short it is.
    let transfer = |rows: f32, bytes: f32| rows * (bytes / dma_bytes).max(DMA_ROW);
    let fetch = transfer(1.0, stripes * stripe_bytes(data_type, columns) as f32);
    // A job fetches its weights, and stores a vector for each row and stripe. With several passes it also fetches the sums so
    // far.
    let job_dma =
        DMA_GAP + fetch + transfer(rows, (job_stripes * VECTOR_BYTES) as f32) * if passes > 1 { 2.0 } else { 1.0 };
    let (per_tile, per_tile_row) = tile_packets(way, data_type);
    // With more than two rows, HVX stalls on reading their activations, or goes over the stripe again. The factor is tuned.
    let again = if engine == Engine::Hvx && rows > 2.0 { 1.3 } else { 1.0 };
    let stripe_packets = depth_tiles * (per_tile + rows * per_tile_row) * again + rows * ROW_PACKETS;
    // Each `run` of rows that follow one another in memory takes a transfer, which the thread must describe.
    let job_hvx =
        stripes * stripe_packets * packet + JOB + (rows / work.run as f32).floor() * DESCRIPTOR_PACKETS * packet;
    let job_hmx = stripes * depth_tiles * (rows / 32.0).ceil() * hmx_cycles(&costs, way);

    let rounds = jobs.div_ceil(threads) as f32;
    let job = job_hvx + job_hmx;
    // The threads' first pieces share the bandwidth. On HVX only one counts: in a whole model the feed hides that wait, and
    // counting it would favour small jobs, which take more packets.
    let first_fetches = fetch * if engine.is_hmx() { threads.min(jobs) as f32 } else { 1.0 };
    // A chunk's time if DMA sets the pace, if the threads do, and if HMX does.
    let limits = [jobs as f32 * job_dma + job, first_fetches + rounds * job, fetch + job_hvx + jobs as f32 * job_hmx];
    // Before that, the chunk's activations are fetched, at four bytes each.
    let prepare = segments as f32 * transfer(rows, columns as f32 * 4.0);
    let start = CHUNK + if engine.is_hmx() { HMX_START } else { 0.0 };
    (passes * chunks) as f32 * (limits.into_iter().fold(0.0, f32::max) + prepare + start)
}
