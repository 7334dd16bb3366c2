//! Parameters and VTCM layout of attention.
//!
//! A *unit* is some tokens of some heads that share their keys and values; it has a *row* for each token of each head. A *sweep*
//! is a run of units that differ only in their tokens. The cache goes past a sweep once, in *blocks* of positions.
//!
//! The threads take the blocks in turn. Each loads its block, multiplies it by every unit of the sweep, and merges the outcome
//! into that unit's *state*, which all threads share. So they divide the positions, however few the tokens are.

use crate::FastDiv;
use crate::matmul::HMX_TILE_VECTORS;
use bytemuck::{Pod, Zeroable};

/// Most rows in a unit.
pub const MAX_ROWS: usize = 256;
/// Most positions in a block.
pub const MAX_BLOCK: usize = 512;
/// Most keys in a block, those of joined heads counted apart.
pub const MAX_CELLS: usize = 1024;
/// Most heads of the cache that are joined.
pub const MAX_JOINED: usize = 4;
/// Most units whose states are in VTCM at once.
pub const MAX_STATES: usize = 64;

/// The parameters of `Opcode::Attention`. Its tensors are queries, keys, values, the result and each head's mask slope
/// in fp32; then the mask and the sinks, if there are any. Its range of units is one of sweeps.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Params {
    /// HVX threads.
    pub threads: u32,
    /// Slots in each thread's pipeline.
    pub depth: u32,
    /// 1 to multiply on HMX.
    pub hmx: u32,
    /// Tokens in a unit.
    pub tokens: u32,
    /// Heads in a unit.
    pub heads: u32,
    /// A unit has `1 << joined` neighbouring heads of the cache, which are taken for one wider head, as DMA is slow with short
    /// rows. Each query then has zeros for the other heads' columns.
    pub joined: u32,
    /// Positions in a block: a multiple of 64.
    pub block: u32,
    /// Blocks in the cache.
    pub blocks: u32,
    /// Units in a sweep.
    pub units: u32,
    /// Sweeps that are under way at once. All of them get a block before any gets the next.
    pub window: u32,
    /// The radices of a sweep's number: sweeps along the heads, then along the tokens. The rest is the sequence.
    pub radices: [FastDiv; 2],
    /// Query heads for each head of the keys, and of the values.
    pub head_shares: [FastDiv; 2],
    /// The same for sequences.
    pub sequence_shares: [FastDiv; 2],
    /// The heads and the sequences of the mask, which repeat.
    pub mask_periods: [FastDiv; 2],
    /// 1 if there is a mask.
    pub masked: u32,
    /// 1 if there are sinks.
    pub sinks: u32,
    /// 1 if every slope is 1, and there is no soft cap.
    pub plain: u32,
    /// What the queries are multiplied by. It is at most 1 where that can be, so that fp16 holds any query that the CPU takes.
    pub scale: f32,
    /// The power of two, from 1 to 32, that then takes a dot product to a score in units of ln 2.
    pub gain: f32,
    /// The soft cap in the units of such a dot product and its reciprocal, or zeros.
    pub cap: [f32; 2],
}

/// Vectors of statistics for each pair of rows: two maxima and two sums.
pub const STATISTICS: usize = 4;

/// Where things are, as lengths in vectors. VTCM holds HMX's biases, the states, and then one thread's area after another. An
/// area is the private parts and then the pipeline's slots. Parts lie in the order of their arrays.
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    /// What stays the same in a state: the tiles of the queries, and the slopes of each pair of rows.
    pub fixed: [usize; 2],
    /// What each block changes there: the sums of values, and the statistics.
    pub running: [usize; 2],
    /// Tiles of a block's keys, of its values, and of a changed copy of either. Two sets of tiles that the scores pass between.
    /// The mask as integers, the block's own statistics, and one pair of rows in fp32.
    pub private: [usize; 8],
    /// What arrives in a slot for a unit: its mask, its queries, and each head's slope and sink.
    pub operands: [usize; 3],
    /// A slot: what arrives, be it those, keys or values; and the results.
    pub slot: [usize; 2],
    /// Columns of a key and of a value, padded to 64.
    pub widths: [usize; 2],
}

impl Layout {
    /// The layout for keys and values of these widths.
    pub fn new(params: &Params, widths: [usize; 2]) -> Self {
        let widths @ [key, value] = widths.map(|width| width.next_multiple_of(64) << params.joined);
        let (tokens, heads, block) = (params.tokens as usize, params.heads as usize, params.block as usize);
        let rows = tokens * heads;
        let pairs = rows.div_ceil(2);
        let tiled_pairs = pairs.next_multiple_of(HMX_TILE_VECTORS);
        // Without a mask, one row of zeros stands in.
        let mask_rows = (params.masked as usize * if params.mask_periods[0].get() > 1 { rows } else { tokens }).max(1);
        let mask = mask_rows * (block / 64);
        let [keys, values] = widths.map(|width| block * (width / 64));
        let widest = block.max(value) / 32;
        let operands = [mask, rows * (key / 32), 2 * heads];
        Self {
            fixed: [tiled_pairs * (key / 32), pairs],
            running: [2 * pairs * (value / 32), pairs * STATISTICS],
            private: [
                keys,
                values,
                keys.max(values),
                tiled_pairs * (block / 32),
                tiled_pairs * widest,
                mask,
                pairs * STATISTICS,
                2 * widest,
            ],
            operands,
            slot: [keys.max(values).max(operands.iter().sum()), rows * (value / 32)],
            widths,
        }
    }

    /// One unit's state.
    pub fn state(&self) -> usize {
        self.fixed.iter().chain(&self.running).sum::<usize>().next_multiple_of(HMX_TILE_VECTORS)
    }

    /// One thread's whole area.
    pub fn thread(&self, params: &Params) -> usize {
        let slots = params.depth as usize * self.slot.iter().sum::<usize>();
        (self.private.iter().sum::<usize>() + slots).next_multiple_of(HMX_TILE_VECTORS)
    }

    /// All of it.
    pub fn total(&self, params: &Params) -> usize {
        let states = (params.window * params.units) as usize * self.state();
        HMX_TILE_VECTORS + states + params.threads as usize * self.thread(params)
    }
}
