//! A rough model of the cycles that attention takes. It only ranks the ways to cut it up.

use super::blocking::Work;
use crate::{DataType, Tensor};
use fastrpc_idl::attention::{Layout, Params, QUAD};
use fastrpc_idl::matmul::HMX_TILE_ROWS;
use fastrpc_idl::{Costs, HALF_LANES, VECTOR_BYTES};
use half::f16;

/// The least cycles for which a row holds the path to memory, whatever its length.
const ROW_CYCLES: f32 = 12.0;
/// Likewise for which it holds one thread's engine.
const ENGINE_ROW_CYCLES: f32 = 25.0;
/// Cycles for HMX to store a tile.
const HMX_STORE_CYCLES: f32 = 15.0;
/// Cycles for a worker to hand HMX a product and hear back.
const HMX_CALL_CYCLES: f32 = 600.0;
/// Waking the HMX thread, and locking the unit.
const HMX_START_CYCLES: f32 = 1500.0;
/// The share of its time that a transfer costs even if it is hidden: it slows HMX down, and takes energy.
const TRAFFIC_COST: f32 = 0.15;
/// The share of the feed's time during this op that counts as saved on the ops after it.
const FEED_SAVING: f32 = 0.75;

/// Counts of packets, from the kernels.
mod packets {
    /// For any job.
    pub const JOB: f32 = 300.0;
    /// What a job that attends takes beyond that.
    pub const ATTEND: f32 = 1000.0;
    /// To tile a vector of the cache, if that is F16 and if it had another type.
    pub const TILE_F16: f32 = 4.0;
    pub const TILE_OTHER: f32 = 11.0;
    /// For a vector of the mask.
    pub const MASK: f32 = 5.0;
    /// For 32 sums of a pair of rows.
    pub const SUMS: f32 = 6.0;
    /// For each vector of keys or values that HVX multiplies a pair of rows by.
    pub const HVX_PRODUCT: f32 = 7.0;
    /// For a vector of the queries: to tile and survey it, and in a region to copy a result.
    pub const QUERIES: f32 = 4.5;

    /// For the softmax of a pair of rows.
    pub struct Softmax {
        pub each_block: f32,
        /// For 32 of its scores.
        pub each_stripe: f32,
    }

    /// With scores in halfwords, and in words.
    pub const SHORT: Softmax = Softmax { each_block: 25.0, each_stripe: 5.8 };
    pub const LONG: Softmax = Softmax { each_block: 110.0, each_stripe: 22.0 };
}

/// The cycles of one unit at one block.
struct Attending {
    /// Of the worker, its waits for HMX included.
    worker: f32,
    /// For which HMX is taken.
    hmx: f32,
}

/// The cycles of one *visit*: a block for all units of a sweep.
struct Visit {
    /// For a worker to tile the keys and the values.
    load: f32,
    /// For a worker to take one unit through them.
    attend: f32,
    /// The load and all units.
    total: f32,
    /// For DMA to bring the key and the value of one position.
    position: f32,
}

impl Work<'_> {
    /// Estimates the cost in cycles of attention that is cut up as `params` says. `feed_room` is the vectors of VTCM that it
    /// leaves to the feed. Beside the time, it charges a share for the traffic, and credits a share of what the feed fetches
    /// meanwhile.
    pub(super) fn cycles(&self, params: &Params, layout: &Layout, feed_room: usize) -> f32 {
        let units = params.units as f32;
        let visits = (self.sweeps(params) * params.blocks as usize) as f32;
        // For one unit of queries at one block: a worker's cycles, and those for which it holds HMX.
        let Attending { worker: attend, hmx } = self.attending_on_average(params, layout);
        let load = self.loading(params, layout);
        let visit =
            Visit { load, attend, total: load + units * attend, position: self.fetching_position(params, layout) };

        // DMA brings each block, and a row of the mask for each token of each unit.
        let mask_row = self.fetching_row(size_of::<f16>() * params.block as usize);
        let masks = units * params.masked as f32 * params.tokens as f32 * mask_row;
        let moving = visits * (params.block as f32 * visit.position + masks);

        // The workers queue for HMX well before it is always busy. So the two times join in a 4-norm, a softer maximum.
        let working = if params.shares_blocks != 0 {
            self.with_shared_blocks(params, &visit)
        } else {
            self.with_own_blocks(params, &visit)
        };
        let computing = (working.powi(4) + (visits * units * hmx).powi(4)).sqrt().sqrt();

        // Moving and computing overlap, but the last unit can begin only after the last transfer.
        let elapsed = (moving + visit.total / units).max(computing) + params.hmx as f32 * HMX_START_CYCLES;

        // The feed has DMA while this op does not, until its room is full.
        let feeding = (elapsed - moving).min((feed_room * VECTOR_BYTES) as f32 / self.device.chip().costs.dma_bytes);
        elapsed + TRAFFIC_COST * moving - FEED_SAVING * feeding
    }

    /// The workers' cycles from start to end, if they share each block and take its units of queries in turn. `visit` has the
    /// cycles to `load` a block into tiles, and to `attend` to it with one unit.
    fn with_shared_blocks(&self, params: &Params, visit: &Visit) -> f32 {
        let visits = self.sweeps(params) * params.blocks as usize;
        let threads = params.threads as usize;
        let pieces = params.pieces() as f32;
        let fetch = params.block as f32 * ENGINE_ROW_CYCLES;

        // Nothing hides the first block, which the threads load side by side. Any later one is fetched while they attend. A
        // block's keys go in so many `pieces`, and so do its values, and each of the two is half of the load.
        let piece = (fetch + visit.load / 2.0) / pieces;
        let first_block = (2.0 * pieces / threads as f32).ceil() * piece;
        let loading = first_block + visit.load * (visits - 1) as f32 / threads as f32;

        // There is work only for the units whose running sums, their *states*, are in VTCM at once. Several threads can take one
        // unit through different blocks together, since only the merging into its state must wait for the blocks before.
        let busy_threads = threads.min(params.states() * params.blocks as usize);
        let rounds = (visits * params.units as usize).div_ceil(busy_threads);
        loading + rounds as f32 * visit.attend
    }

    /// The workers' cycles from start to end, if each loads blocks of its own. `params.window` is the sweeps that are under
    /// way at once. `visit` has the cycles for DMA to bring one `position`, to `attend` with one unit of queries, and in
    /// `total`.
    fn with_own_blocks(&self, params: &Params, visit: &Visit) -> f32 {
        let sweeps = self.sweeps(params);
        let busy_threads = params.threads.min(params.window * params.blocks);

        // All threads fetch their first blocks at once. With one unit, tiling the keys hides most of the wait for the values.
        let exposed = if params.units > 1 { 1.0 } else { 0.5 };
        let first_blocks = busy_threads as f32 * params.block as f32 * visit.position * exposed;
        let rounds = (sweeps * params.blocks as usize).div_ceil(busy_threads as usize);
        // Unless each thread has a sweep of its own, they wait for one another between two windows, for about half a unit.
        let pauses = if params.window < params.threads { sweeps.div_ceil(params.window as usize) - 1 } else { 0 };
        first_blocks + rounds as f32 * visit.total + pauses as f32 * visit.attend / 2.0
    }

    /// The mean of [`attending`](Self::attending) over the units along the tokens, of which the last may be shorter.
    fn attending_on_average(&self, params: &Params, layout: &Layout) -> Attending {
        let whole = self.attending(params, layout, params.tokens as usize);
        if params.last_tokens == params.tokens {
            return whole;
        }
        let last = self.attending(params, layout, params.last_tokens as usize);
        let last_share = 1.0 / self.queries.shape[1].div_ceil(params.tokens as usize) as f32;
        let mean = |whole: f32, last: f32| whole + last_share * (last - whole);
        Attending { worker: mean(whole.worker, last.worker), hmx: mean(whole.hmx, last.hmx) }
    }

    /// The cycles that a unit of so many `tokens` takes at one block, once that is loaded: a worker's, and those for which HMX is
    /// taken.
    fn attending(&self, params: &Params, layout: &Layout, tokens: usize) -> Attending {
        let Costs { hmx_tile, packet, .. } = self.device.chip().costs;
        let rows = tokens * params.heads as usize;
        let [key_tiles, value_tiles] = layout.widths.map(|width| (width / HMX_TILE_ROWS) as f32);
        let block = params.block as f32;
        let stripes = block / HMX_TILE_ROWS as f32;

        // HVX takes the rows in pairs, through the softmax and the sums; and through both products, if HMX does not. A stripe
        // is 32 positions. *Short* scores are halfwords, and go through the softmax `QUAD` pairs at a time.
        let softmax = if params.has_short_scores() { packets::SHORT } else { packets::LONG };
        let mut each_pair = softmax.each_block + stripes * softmax.each_stripe + value_tiles * packets::SUMS;
        if params.hmx == 0 {
            // A vector has two positions of a tile's columns.
            each_pair += block / 2.0 * (key_tiles + value_tiles) * packets::HVX_PRODUCT;
        }
        let pairs = rows.div_ceil(2).next_multiple_of(if params.has_short_scores() { QUAD } else { 1 });
        // The queries are tiled once for all blocks.
        let queries = rows as f32 * key_tiles * packets::QUERIES / params.blocks as f32;
        let on_hvx = packet * (packets::JOB + packets::ATTEND + queries + pairs as f32 * each_pair);

        // HMX makes so many tiles of results for each *band* of 32 rows, each from `depth` tiles. The values get one more
        // tile of columns, all ones, whose product is the sum of the softmax's weights.
        let on_hmx = |tiles: f32, depth: f32| {
            let each_band = tiles * (depth * hmx_tile + HMX_STORE_CYCLES);
            if params.hmx == 0 { 0.0 } else { rows.div_ceil(HMX_TILE_ROWS) as f32 * each_band + HMX_CALL_CYCLES }
        };
        let by_keys = on_hmx(stripes, key_tiles);
        let by_values = on_hmx(value_tiles + 1.0, stripes);

        // The mask is converted while HMX multiplies by the keys.
        let mask_vectors = match params.has_short_scores() {
            // A vector is made for each pair of rows and stripe, until the mask's pattern repeats.
            true => (params.bias_quads(tokens) * QUAD) as f32 * stripes,
            // Long scores take it as it has arrived, as the second of the operands.
            false => layout.operands[1] as f32,
        };
        let mask = packet * mask_vectors * packets::MASK;
        Attending {
            worker: on_hvx + mask.max(by_keys) + by_values,
            // Half of each of the two calls is the worker's alone. `params.hmx` is 1 or 0.
            hmx: by_keys + by_values - params.hmx as f32 * HMX_CALL_CYCLES,
        }
    }

    /// Cycles for a worker to lay a block's keys and values out as tiles. The block arrives in `pieces`, each of which is one
    /// job for its keys and one for its values.
    fn loading(&self, params: &Params, layout: &Layout) -> f32 {
        let tiling = |(tensor, width): (&Tensor, usize)| {
            let each_vector = if tensor.data_type == DataType::F16 { packets::TILE_F16 } else { packets::TILE_OTHER };
            params.block as f32 * (width / HALF_LANES) as f32 * each_vector
        };
        let tilings = self.cache.iter().zip(layout.widths).map(tiling).sum::<f32>();
        self.device.chip().costs.packet * (2.0 * params.pieces() as f32 * packets::JOB + tilings)
    }

    /// Cycles for DMA to bring the key and the value of one position.
    fn fetching_position(&self, params: &Params, layout: &Layout) -> f32 {
        let fetching = |(tensor, width): (&Tensor, usize)| {
            // `1 << joined` neighbouring heads are fetched as one row.
            let bytes = tensor.row_bytes() << params.joined;
            // Rows that follow one another both in memory and in VTCM travel as one, and so have no least time.
            let has_no_gaps = bytes == tensor.strides[1] && bytes == size_of::<f16>() * width;
            if has_no_gaps { bytes as f32 / self.device.chip().costs.dma_bytes } else { self.fetching_row(bytes) }
        };
        self.cache.iter().zip(layout.widths).map(fetching).sum()
    }

    /// Cycles for DMA to bring one row of so many bytes.
    fn fetching_row(&self, bytes: usize) -> f32 {
        (bytes as f32 / self.device.chip().costs.dma_bytes).max(ROW_CYCLES)
    }
}
