//! Cuts attention into units, sweeps and blocks that fit VTCM. [`fastrpc_idl::attention`] explains those words.
//!
//! It lists the ways that are worth trying, fits each into VTCM, and takes the one that `cost` rates lowest.

use crate::plan::blocking::EARLY_ROWS;
use crate::plan::{Device, even_piece};
use crate::{Engines, Tensor};
use fastrpc_idl::attention::{Layout, MAX_BLOCK, MAX_CELLS, MAX_JOINED, MAX_ROWS, MAX_STATES, Params, QUAD};
use fastrpc_idl::matmul::HMX_TILE_ROWS;
use fastrpc_idl::{FastDiv, HALF_LANES, MAX_WORKERS};
use std::iter::{once, successors};

/// Heads are joined only for so few rows. With more, DMA is not what takes the time.
const JOINED_ROWS: usize = 32;
/// Threads share a block only among so many units, of so many rows. With less they would mostly wait for one another.
const SHARING_UNITS: usize = 4;
const SHARING_ROWS: usize = 32;
/// A block, and a piece of one, is a multiple of so many positions: those in a vector of the mask.
const BLOCK_STEP: usize = HALF_LANES;
/// How often a shared block may be halved into pieces.
const MOST_HALVINGS: u32 = 2;

/// The attention that is to be cut up.
pub struct Work<'a> {
    pub device: &'a Device,
    /// All parameters but the blocking.
    pub base: Params,
    pub queries: Tensor,
    /// The keys and the values.
    pub cache: [Tensor; 2],
}

/// The queries in a unit.
#[derive(Clone, Copy)]
struct Unit {
    heads: usize,
    tokens: usize,
    /// The logarithm of the cache's heads that they use.
    joined: u32,
}

/// `most`, half of it, and so on down to 1, each rounded up.
fn halves(most: usize) -> impl Iterator<Item = usize> + Clone {
    successors(Some(most), |&count| (count > 1).then(|| count.div_ceil(2)))
}

/// A count of `tokens`, and the nearest counts below and above it that fill whole quads of rows. With those, each head's rows start
/// on a quad, so the heads share one conversion of the mask. Fewer than two quads stay as they are, since units that short
/// lose more to their calls of HMX.
fn with_whole_quads(tokens: usize) -> impl Iterator<Item = usize> {
    const QUAD_ROWS: usize = 2 * QUAD;
    let below = tokens / QUAD_ROWS * QUAD_ROWS;
    let nearest = (below > QUAD_ROWS && below < tokens).then_some([below, below + QUAD_ROWS]);
    once(tokens).chain(nearest.into_iter().flatten())
}

impl Work<'_> {
    /// Tries each way to cut attention up, on each engine that is allowed, and gives the parameters of the quickest, or
    /// `None` if none fits. Of equals it takes the first.
    pub fn cheapest(&self) -> Option<Params> {
        let vtcm = self.device.vtcm_vectors();
        let hmx_choices: &[bool] = match self.device.attention_engines {
            Engines::Fastest if self.device.hmx => &[false, true],
            Engines::Hmx if self.device.hmx => &[true],
            _ => &[false],
        };
        // With few tokens it may pay to leave half of VTCM to the feed, which runs on through this op.
        let may_be_fed = self.device.feed && self.queries.shape[1] <= EARLY_ROWS;
        let rooms: &[usize] = if may_be_fed { &[vtcm, vtcm / 2] } else { &[vtcm] };

        let mut best: Option<(Params, f32)> = None;
        for cut in self.cuts() {
            for &hmx in hmx_choices {
                let cut = Params { hmx: hmx.into(), ..cut };
                let layout = Layout::new(&cut, self.cache.map(|tensor| tensor.shape[0]));
                for &room in rooms {
                    let Some(params) = self.fit(cut, &layout, room) else { continue };
                    let cycles = self.cycles(&params, &layout, vtcm - room);
                    best = best.filter(|&(_, least)| least <= cycles).or(Some((params, cycles)));
                }
            }
        }
        best.map(|(params, _)| params)
    }

    /// The shapes of *unit* that are worth trying. A unit is the queries that are attended together: some tokens of some
    /// heads, with a row for each token of each head.
    fn units(&self) -> impl Iterator<Item = Unit> {
        let [_, all_tokens, all_heads, _] = self.queries.shape;
        // The query heads for each head of the keys, and of the values.
        let [key_share, value_share] = self.base.head_shares.map(|share| share.get() as usize);

        // Some heads that use one head of the keys and one of the values, by as many tokens as there is room for, or fewer.
        let use_one_head = move |&heads: &usize| key_share.is_multiple_of(heads) && value_share.is_multiple_of(heads);
        let single = (1..=all_heads.min(MAX_ROWS)).filter(use_one_head).flat_map(move |heads| {
            // The tokens are spread as equally as they can be over the fewest units. A unit may have an odd number.
            let most_tokens = even_piece(all_tokens, MAX_ROWS / heads);
            // Fewer rows than a tile's make sense only where VTCM is short, and then with one head.
            halves(most_tokens)
                .filter(move |&tokens| tokens == most_tokens || heads == 1 || heads * tokens >= HMX_TILE_ROWS)
                .flat_map(with_whole_quads)
                .filter(move |&tokens| tokens <= all_tokens && heads * tokens <= MAX_ROWS)
                .map(move |tokens| Unit { heads, tokens, joined: 0 })
        });

        // Or all the queries of `1 << joined` neighbouring heads of the cache, if those follow each other in whole vectors.
        // They are then fetched as one wider head, since DMA is slow with short rows.
        let lie_together =
            |tensor: &Tensor| tensor.shape[0].is_multiple_of(HALF_LANES) && tensor.strides[2] == tensor.row_bytes();
        let can_join = self.cache.iter().all(lie_together) && key_share == value_share;
        let joined = (1..=MAX_JOINED.ilog2())
            .map(move |joined| Unit { heads: key_share << joined, tokens: all_tokens, joined })
            .filter(move |unit| {
                can_join && all_heads.is_multiple_of(unit.heads) && unit.heads * unit.tokens <= JOINED_ROWS
            });
        single.chain(joined)
    }

    /// The ways to cut attention up: each shape of unit, the tokens and heads that are attended together, with each size of
    /// block, each count of units in a sweep, and each way to load the blocks.
    fn cuts(&self) -> impl Iterator<Item = Params> {
        let [_, all_tokens, all_heads, _] = self.queries.shape;
        let positions = self.cache[0].shape[1];
        self.units().flat_map(move |Unit { heads, tokens, joined }| {
            // The units that one set of heads has along the tokens. Only the last may be shorter.
            let all_units = all_tokens.div_ceil(tokens);
            let with_unit = Params {
                tokens: tokens as u32,
                last_tokens: (all_tokens - (all_units - 1) * tokens) as u32,
                heads: heads as u32,
                joined,
                ..self.base
            };
            // The longest block, in multiples of `BLOCK_STEP`. It spreads the positions evenly. If `1 << joined` heads of the
            // cache are fetched as one, there is room for fewer positions.
            let most_steps =
                even_piece(positions.div_ceil(BLOCK_STEP), MAX_BLOCK.min(MAX_CELLS >> joined) / BLOCK_STEP);
            halves(most_steps).map(|steps| BLOCK_STEP * steps).flat_map(move |block| {
                // A unit keeps its running sums, its *state*, in VTCM from block to block. With one block that does not
                // outlast its thread's job, so a sweep may have any number of units.
                let most_units = if positions <= block { all_units } else { all_units.min(MAX_STATES) };
                let sweep_lengths = (1..=most_units).filter(move |&units| all_units.is_multiple_of(units));
                sweep_lengths.flat_map(move |units| {
                    with_each_loading(Params {
                        block: block as u32,
                        blocks: positions.div_ceil(block) as u32,
                        units: units as u32,
                        // The sweeps along the heads, and along the tokens.
                        radices: [all_heads / heads, all_units / units].map(|radix| FastDiv::new(radix as u32)),
                        ..with_unit
                    })
                })
            })
        })
    }

    /// The sweeps that one NPU takes.
    pub(super) fn sweeps(&self, params: &Params) -> usize {
        let in_sequence = params.radices.iter().map(|radix| radix.get() as usize).product::<usize>();
        (in_sequence * self.queries.shape[3]).div_ceil(self.device.npus as usize)
    }

    /// Completes a `cut` of attention to fit `room` vectors of VTCM. It spends them on threads, then on a `window` of sweeps
    /// that are under way at once, then on the `slots` of each thread's pipeline. It gives `None` if not even one thread
    /// fits.
    fn fit(&self, cut: Params, layout: &Layout, room: usize) -> Option<Params> {
        let fits = |params: &Params| layout.total(params) <= room;
        let shares_blocks = cut.shares_blocks != 0;
        let sweeps = self.sweeps(&cut) as u32;
        // A *visit* is one block for one sweep. A thread takes a whole one at a time, or one of its units if it is shared.
        let visits = sweeps.saturating_mul(cut.blocks);
        let turns = if shares_blocks { visits.saturating_mul(cut.units) } else { visits };

        // The most threads that fit with the least of everything else.
        let with_threads = |threads: u32| {
            // `resident` is the blocks in VTCM at once. Shared ones must cover the units that are under way, and as many
            // again for the loads to be ahead.
            let enough = (1 + (2 * threads).div_ceil(cut.units)).min(visits).min(MAX_WORKERS as u32);
            // The least is two slots for each thread, and one sweep at a time.
            Params { threads, resident: if shares_blocks { enough } else { threads }, slots: 2, window: 1, ..cut }
        };
        let least = (1..=self.device.hvx_threads.min(turns)).rev().map(with_threads).find(fits)?;

        // More sweeps at once are of use only until every thread has work from one block.
        let useful_sweeps = if shares_blocks { least.threads.div_ceil(cut.units) } else { least.threads };
        let windows = (1..=useful_sweeps.min(sweeps)).rev().map(|window| Params { window, ..least });
        let params = windows.filter(|params| params.states() <= MAX_STATES).find(fits)?;

        // A third slot has the next keys on their way while these values wait.
        let with_third = Params { slots: 3, ..params };
        Some(if fits(&with_third) { with_third } else { params })
    }
}

/// Gives a `cut` of attention with each way to load its blocks. In the first, each thread loads its own. In the others, which
/// need enough queries to divide, the threads share each block. Only shared blocks are worth loading in parts, here called
/// pieces: whole, in halves or in quarters.
fn with_each_loading(cut: Params) -> impl Iterator<Item = Params> {
    let may_share = cut.units as usize >= SHARING_UNITS && (cut.heads * cut.tokens) as usize >= SHARING_ROWS;
    // A piece has `1 << piece_bits` positions.
    let whole_bits = cut.block.next_power_of_two().ilog2();
    let least_bits = whole_bits.saturating_sub(MOST_HALVINGS).max(BLOCK_STEP.ilog2());
    let piece_sizes = (least_bits..=whole_bits).rev().filter(move |_| may_share);
    let shared = piece_sizes.map(move |piece_bits| Params { shares_blocks: 1, piece_bits, ..cut });
    [Params { shares_blocks: 0, piece_bits: whole_bits, ..cut }].into_iter().chain(shared)
}
