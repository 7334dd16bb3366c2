//! How far the workers have come in packing a chunk's activations, so that HMX can start on the first rows.

use crate::os;
use core::ops::Range;
use core::sync::atomic::{AtomicUsize, Ordering::*};
use fastrpc_idl::matmul::{HMX_TILE_ROWS, MAX_CHUNK_ROWS};

/// The workers claim the jobs of packing in their order, each when it is free, since they also convert weights meanwhile.
pub struct Packing {
    claimed: AtomicUsize,
    /// For each row of tiles, how many of its rows of activations are there.
    packed: [AtomicUsize; MAX_CHUNK_ROWS / HMX_TILE_ROWS],
    /// The logarithm of those that it has.
    row_bits: u32,
    tile_rows: usize,
}

impl Packing {
    /// Nothing is packed of so many `rows`, of which a row of tiles has `row_multiple`.
    pub fn new(rows: usize, row_multiple: usize) -> Self {
        let row_bits = row_multiple.ilog2();
        let tile_rows = (rows + row_multiple - 1) >> row_bits;
        Self { claimed: AtomicUsize::new(0), packed: Default::default(), row_bits, tile_rows }
    }

    /// Gives the number of the next job. It may be beyond the last.
    #[inline(always)]
    pub fn claim(&self) -> usize {
        self.claimed.fetch_add(1, Relaxed)
    }

    /// Tells the HMX thread that some of the chunk's `rows` are packed, or are padding. It counts them for each row of
    /// tiles, which has `1 << row_bits` of them, so each must be reported only once.
    #[inline(always)]
    pub fn report(&self, mut rows: Range<usize>) {
        os::sync();
        while !rows.is_empty() {
            let tile_row = rows.start >> self.row_bits;
            let end = rows.end.min((tile_row + 1) << self.row_bits);
            self.packed[tile_row].fetch_add(end - rows.start, Release);
            rows.start = end;
        }
    }

    /// Brings a count of the leading rows of tiles that are `whole` up to date, and says whether any are not.
    #[inline(always)]
    pub(super) fn is_under_way(&self, whole: &mut usize) -> bool {
        while *whole < self.tile_rows && self.packed[*whole].load(Acquire) == 1 << self.row_bits {
            *whole += 1;
        }
        *whole < self.tile_rows
    }
}
