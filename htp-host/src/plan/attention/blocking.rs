//! Cuts attention into units, sweeps and blocks that fit VTCM, choosing among the ways by a rough model of their cost.

use crate::plan::Device;
use crate::plan::blocking::EARLY_ROWS;
use crate::{DataType, Engines, Tensor};
use fastrpc_idl::attention::{Layout, MAX_BLOCK, MAX_CELLS, MAX_JOINED, MAX_ROWS, MAX_STATES, Params};
use fastrpc_idl::matmul::HMX_TILE_VECTORS;
use fastrpc_idl::{Costs, FastDiv, VECTOR_BYTES};
use std::iter::successors;

/// The least cycles for which a row holds the path to memory, whatever its length.
const ROW_CYCLES: f32 = 12.0;
/// Cycles for HMX to store a tile, and for a worker to hand it a product and hear back.
const HMX_STORE_CYCLES: f32 = 15.0;
const HMX_CALL_CYCLES: f32 = 600.0;
/// Waking the HMX thread, and locking the unit.
const HMX_START_CYCLES: f32 = 1500.0;
/// The share of its time that a transfer costs even if it is hidden: it slows HMX down, and takes energy.
const TRAFFIC_COST: f32 = 0.15;
/// Heads are joined only for so few rows. With more, DMA is not what takes the time.
const JOINED_ROWS: usize = 32;

/// Counts of packets, from the kernels.
mod packets {
    /// For any job, and what one that attends takes beyond that.
    pub const JOB: f32 = 250.0;
    pub const ATTEND: f32 = 900.0;
    /// To tile a vector of F16, and one that was Q8_0.
    pub const TILE: [f32; 2] = [3.0, 16.0];
    /// For a vector of the mask.
    pub const MASK: f32 = 3.0;
    /// For a pair of rows in each block.
    pub const PAIR: f32 = 90.0;
    /// For 32 of its scores if they are short, and if they are long.
    pub const SCORES: [f32; 2] = [12.0, 28.0];
    /// For 32 of its sums.
    pub const SUMS: f32 = 6.0;
    /// For each vector of keys or values that HVX multiplies it by.
    pub const HVX_PRODUCT: f32 = 7.0;
    /// For a vector of the queries or of the results.
    pub const ENDS: f32 = 4.0;
}

pub struct Work<'a> {
    pub device: &'a Device,
    /// All but the blocking.
    pub base: Params,
    pub queries: Tensor,
    pub cache: [Tensor; 2],
}

/// `most`, half of it, and so on down to 1, each rounded up.
fn halves(most: usize) -> impl Iterator<Item = usize> + Clone {
    successors(Some(most), |&count| (count > 1).then(|| count.div_ceil(2)))
}

impl Work<'_> {
    pub fn cheapest(&self) -> Option<Params> {
        let vtcm = self.device.vtcm_bytes / VECTOR_BYTES;
        let may_be_fed = self.device.feed && self.queries.shape[1] <= EARLY_ROWS;
        let engines: &[bool] = match self.device.attention_engines {
            Engines::Fastest if self.device.hmx => &[false, true],
            Engines::Hmx if self.device.hmx => &[true],
            _ => &[false],
        };
        let mut best: Option<(Params, f32)> = None;
        for (cut, &hmx) in self.cuts().flat_map(|cut| engines.iter().map(move |hmx| (cut, hmx))) {
            let cut = Params { hmx: hmx.into(), ..cut };
            let layout = Layout::new(&cut, self.cache.map(|half| half.shape[0]));
            for room in [vtcm].into_iter().chain(may_be_fed.then(|| vtcm / 2)) {
                let Some(params) = self.fit(cut, &layout, room) else { continue };
                let cycles = self.cycles(&params, &layout, vtcm - room);
                best = best.filter(|&(_, least)| least <= cycles).or(Some((params, cycles)));
            }
        }
        best.map(|(params, _)| params)
    }

    /// The ways to make a unit: its heads, its tokens, and the logarithm of the cache's heads in it.
    fn units(&self) -> impl Iterator<Item = (usize, usize, u32)> {
        let [_, tokens, heads, _] = self.queries.shape;
        let shares = self.base.head_shares.map(|share| share.get() as usize);
        let groups =
            (1..=heads.min(MAX_ROWS)).filter(move |&group| shares.iter().all(|share| share.is_multiple_of(group)));
        // Fewer rows than a tile's make sense only where VTCM is short, and then with one head.
        let alone = groups.flat_map(move |group| {
            let most = tokens.div_ceil(tokens.div_ceil(MAX_ROWS / group));
            halves(most)
                .filter(move |&count| count == most || group == 1 || group * count >= 32)
                .map(move |count| (group, count, 0))
        });
        let lie_together = |half: &Tensor| {
            half.data_type == DataType::F16 && half.shape[0].is_multiple_of(64) && half.strides[2] == 2 * half.shape[0]
        };
        let can_join = self.cache.iter().all(lie_together) && shares[0] == shares[1];
        let joined = (1..=MAX_JOINED.ilog2()).map(move |joined| (shares[0] << joined, tokens, joined));
        alone.chain(
            joined.filter(move |&(group, ..)| can_join && heads.is_multiple_of(group) && group * tokens <= JOINED_ROWS),
        )
    }

    /// Each of those with each size of block and of sweep.
    fn cuts(&self) -> impl Iterator<Item = Params> {
        let [_, all_tokens, all_heads, _] = self.queries.shape;
        let positions = self.cache[0].shape[1];
        self.units().flat_map(move |(heads, tokens, joined)| {
            let most_groups = MAX_BLOCK.min(MAX_CELLS >> joined) / 64;
            let groups = positions.div_ceil(64);
            let blocks = halves(groups.div_ceil(groups.div_ceil(most_groups))).map(|groups| 64 * groups);
            let all_units = all_tokens.div_ceil(tokens);
            let sweeps = (1..=all_units.min(MAX_STATES)).filter(move |&units| all_units.is_multiple_of(units));
            sweeps.flat_map(move |units| {
                blocks.clone().map(move |block| Params {
                    tokens: tokens as u32,
                    heads: heads as u32,
                    joined,
                    block: block as u32,
                    blocks: positions.div_ceil(block) as u32,
                    units: units as u32,
                    radices: [all_heads / heads, all_units / units].map(|radix| FastDiv::new(radix as u32)),
                    ..self.base
                })
            })
        })
    }

    /// This NPU's sweeps.
    fn sweeps(&self, params: &Params) -> usize {
        let all = params.radices.iter().map(|radix| radix.get() as usize).product::<usize>() * self.queries.shape[3];
        all.div_ceil(self.device.npus as usize)
    }

    /// Spends `room` vectors on threads, then on the window, then on a deeper pipeline.
    fn fit(&self, cut: Params, layout: &Layout, room: usize) -> Option<Params> {
        let sweeps = self.sweeps(&cut);
        let sweep_len = cut.units as usize * layout.state();
        let mut params = Params { depth: 2, ..cut };
        let room = room.checked_sub(HMX_TILE_VECTORS)?;
        let most_threads = (self.device.hvx_threads as usize).min(sweeps * cut.blocks as usize);
        let threads = (room.checked_sub(sweep_len)? / layout.thread(&params)).min(most_threads);
        params.threads = Some(threads as u32).filter(|&threads| threads > 0)?;
        let window = (room - threads * layout.thread(&params)) / sweep_len;
        params.window = window.min(sweeps).min(threads).min(MAX_STATES / cut.units as usize) as u32;
        // A third slot has the next keys on their way while these values wait.
        let deeper = Params { depth: 3, ..params };
        Some(if layout.total(&deeper) <= room + HMX_TILE_VECTORS { deeper } else { params })
    }

    /// `feed_room` is the VTCM that is left to the feed meanwhile.
    fn cycles(&self, params: &Params, layout: &Layout, feed_room: usize) -> f32 {
        let Costs { dma_bytes, hmx_tile, packet, .. } = self.device.chip().costs;
        let [block, tokens, units] = [params.block, params.tokens, params.units].map(|count| count as f32);
        let rows = (params.tokens * params.heads) as usize;
        let pairs = rows.div_ceil(2) as f32;
        let [key_tiles, value_tiles] = layout.widths.map(|width| (width / 32) as f32);
        let stripes = block / 32.0;

        // What one visit takes of a worker.
        let tile = |half: usize| packets::TILE[usize::from(self.cache[half].data_type != DataType::F16)];
        let load = 2.0 * packets::JOB + block / 2.0 * (key_tiles * tile(0) + value_tiles * tile(1));
        let scores = packets::SCORES[usize::from(params.hmx & params.plain == 0)];
        let mut each_pair = packets::PAIR + stripes * scores + value_tiles * packets::SUMS;
        let mut hmx = 0.0;
        if params.hmx == 0 {
            each_pair += block / 2.0 * (key_tiles + value_tiles) * packets::HVX_PRODUCT;
        } else {
            let each_row_of_tiles =
                stripes * (key_tiles + value_tiles) * hmx_tile + (stripes + value_tiles) * HMX_STORE_CYCLES;
            hmx = rows.div_ceil(32) as f32 * each_row_of_tiles + 2.0 * HMX_CALL_CYCLES;
        }
        let ends = rows as f32 * (key_tiles + value_tiles) * packets::ENDS / params.blocks as f32;
        let mask = layout.operands[0] as f32;
        let attend = packet * (packets::JOB + packets::ATTEND + mask * packets::MASK + pairs * each_pair + ends) + hmx;
        let visit = packet * load + units * attend;

        // And of DMA.
        let row = |bytes: usize| (bytes as f32 / dma_bytes).max(ROW_CYCLES);
        let position = self.cache.iter().map(|half| row(half.row_bytes() << params.joined)).sum::<f32>();
        let transfers = block * position + units * params.masked as f32 * tokens * row(2 * params.block as usize);

        let sweeps = self.sweeps(params);
        let visits = sweeps * params.blocks as usize;
        let busy_threads = params.threads.min(params.window * params.blocks);
        // Unless each thread has a sweep of its own, they wait for one another between two windows.
        let pauses = if params.window < params.threads { sweeps.div_ceil(params.window as usize) - 1 } else { 0 };
        let computing = visits.div_ceil(busy_threads as usize) as f32 * visit + pauses as f32 * attend / 2.0;
        let moving = visits as f32 * transfers;
        let first_keys = busy_threads as f32 * block * position / 2.0;
        let all = (moving + visit / units).max(computing + first_keys).max(visits as f32 * units * hmx)
            + params.hmx as f32 * HMX_START_CYCLES;
        // What the feed fetches while this op computes is time saved on the ops after it.
        all + TRAFFIC_COST * moving - 0.75 * (all - moving).min((feed_room * VECTOR_BYTES) as f32 / dma_bytes)
    }
}
