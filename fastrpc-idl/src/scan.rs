//! What a thread keeps for [`Kernel::Scan`](crate::walk::Kernel::Scan), Mamba's selective scan.
//!
//! A *channel* is a column of one head's input. It has some *states*, each of which decays and takes in the input at every token.
//! A tile is some whole heads by a *chunk* of tokens. Its channels go in *stripes* of 32, one to a lane.

use crate::matmul::{HMX_TILE_ROWS, HMX_TILE_VECTORS as TILE};
use bytemuck::{Pod, Zeroable};

/// Most tokens in a chunk. On HMX a tile has room for so many.
pub const CHUNK: usize = 64;
/// Tiles of HMX's that a chunk's tokens fill.
pub const CHUNK_TILES: usize = CHUNK / HMX_TILE_ROWS;
/// The fewest tokens that are quicker as a chunk.
pub const FEWEST_FOR_HMX: usize = 12;
/// Most states of a channel on HMX. With more, a sum over them could overflow.
pub const MAX_HMX_STATES: usize = 256;

/// The words of the kernel's arguments.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Shape {
    /// States of each channel.
    pub states: u32,
    /// Channels of a head.
    pub width: u32,
    /// Heads in a tile. They are at most 32, unless each has one channel.
    pub heads: u32,
    /// 1 if each state of each channel has a rate of decay, as in Mamba 1. Otherwise each head has one.
    pub rates_by_state: u32,
    /// 1 if chunks go through HMX.
    pub hmx: u32,
}

/// The parts of the private vectors, in their order.
#[derive(Clone, Copy, Debug)]
pub struct Parts {
    /// HMX's, which are whole tiles.
    pub hmx: usize,
    /// For each stripe, a vector for each state.
    pub state: usize,
    /// The rates in the same form, if there is one for each state.
    pub rates: usize,
    /// For each token, the steps of all heads. As many follow for their decays.
    pub steps: usize,
    /// What one token, or one stripe of a chunk, is spread out in.
    pub spare: usize,
}

/// The parts of [`Parts::hmx`], in their order. An operand that is *split* has a second set of tiles with what rounding left over.
#[derive(Clone, Copy, Debug)]
pub struct HmxParts {
    /// What reads the states, for each token: split, and then the first set again.
    pub readers: usize,
    /// What writes them, as split activations.
    pub writers_by_state: usize,
    /// How much each token reads of what each other writes, in fp32.
    pub overlaps: usize,
    /// The same with one head's decay, in tiles.
    pub decayed: usize,
    /// For each stripe, its inputs. As many follow for what they add to its results.
    pub inputs: usize,
    /// The weights of two stripes: their states twice, or their decayed inputs twice. Before that, these and the sums hold the
    /// writers as weights: the first set twice, and then the second.
    pub weights: usize,
    /// What HMX gives.
    pub sums: usize,
    /// For each stripe, the greatest of its inputs and of its states.
    pub largest: usize,
}

impl Shape {
    /// Stripes in a tile, made even.
    pub const fn stripes(&self) -> usize {
        (self.heads * self.width).div_ceil(64) as usize * 2
    }

    /// Vectors of the state for each stripe.
    pub const fn stripe_len(&self) -> usize {
        self.states.next_multiple_of(64) as usize
    }

    /// Tiles of HMX's that a channel's states fill.
    pub const fn state_tiles(&self) -> usize {
        (self.states as usize).div_ceil(HMX_TILE_ROWS)
    }

    /// The lengths of the parts of a thread's private vectors in Mamba's selective scan. A stripe is 32 channels, one to a
    /// lane. It has a vector for each of their states, and is padded to a multiple of 64 vectors. `rates` are the states'
    /// rates of decay, if each has its own. `steps` are the time steps of a chunk of tokens. Their decays follow them and
    /// take as much room, but have no field: [`Parts::total`] and the kernel count `steps` twice.
    pub const fn parts(&self) -> Parts {
        let state = self.stripes() * self.stripe_len();
        Parts {
            hmx: if self.hmx == 0 { 0 } else { self.hmx_parts().total() },
            state,
            rates: if self.rates_by_state == 0 { 0 } else { state },
            // A vector has the steps of 32 heads for one token.
            steps: CHUNK * self.heads.div_ceil(32) as usize,
            // For one token: what writes each state, what reads it, and its decay.
            spare: 3 * self.stripe_len(),
        }
    }

    /// The lengths, in vectors, of a thread's buffers for running a chunk of Mamba's selective scan as products on HMX.
    ///
    /// The *writers* and *readers* are Mamba's B and C, which take each token into the states and out of them. `overlaps`
    /// is the product of the two, and `decayed` the same with one head's decay. A stripe is 32 channels, and `TILE` the
    /// vectors of a tile.
    pub const fn hmx_parts(&self) -> HmxParts {
        // The vectors of 32 columns for all a chunk's tokens, in fp16.
        let chunk = CHUNK_TILES * TILE;
        // The tiles that a channel's states fill.
        let states = self.state_tiles();
        // A stripe of weights is as deep as the states, or as the tokens.
        let longer = if states > CHUNK_TILES { states } else { CHUNK_TILES };
        // A head that does not start a stripe reaches into one more.
        let head_stripes = self.width.div_ceil(32) as usize + 1;
        HmxParts {
            // A split operand has two sets of tiles: its fp16, and what rounding left over. The readers repeat the first, which
            // meets both sets of the writers. One product then has all terms but that of both remainders.
            readers: 3 * states * chunk,
            writers_by_state: 2 * states * chunk,
            // A row of fp32 for each token, with a column for each token.
            overlaps: CHUNK * CHUNK_TILES,
            decayed: CHUNK_TILES * chunk,
            inputs: self.stripes() * chunk,
            // Two stripes. They are not split, but each is there twice, to meet both sets of the readers or of the writers.
            weights: 2 * 2 * longer * TILE,
            // Room for two such stripes, or for a chunk of each stripe that one head reaches into.
            sums: if 2 * longer * TILE > head_stripes * chunk { 2 * longer * TILE } else { head_stripes * chunk },
            // For each stripe, a vector for the greatest of its inputs, and one for that of its states. HMX does not read them.
            // The padding only makes the total whole tiles, as each of the other parts is.
            largest: (2 * self.stripes()).next_multiple_of(TILE),
        }
    }
}

impl Parts {
    /// All of them.
    pub const fn total(&self) -> usize {
        self.hmx + self.state + self.rates + 2 * self.steps + self.spare
    }
}

impl HmxParts {
    const fn total(&self) -> usize {
        let shared = self.readers + self.writers_by_state + self.overlaps;
        shared + self.decayed + 2 * self.inputs + self.weights + self.sums + self.largest
    }
}
