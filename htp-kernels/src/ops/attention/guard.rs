//! Keeps what the engines multiply finite, and HMX's results within fp16.
//!
//! A weight of zero does not cancel a NaN, and what HMX makes of an overflow depends on the firmware. So a query, key or
//! value that is not finite becomes zeros, and the rows that would have met it are *poisoned*: their results are NaN.
//! Keys and values that could overflow on HMX are *outliers*. Only the rows that see one take another path, so a cell changes
//! no bit of a row for which it is masked.

use super::cache::Shape;
use super::mask::{MASKED, Masks};
use crate::hvx::V;
use crate::math::int;
use crate::ops::row_set::RowSet;
use fastrpc_idl::attention::{MAX_BLOCK, MAX_CELLS, MAX_JOINED, MAX_ROWS};
use half::f16;

/// Some rows of a unit.
pub type Rows = RowSet<{ MAX_ROWS / 32 }>;
/// Some *cells* of a block: its keys, or its values. A position has one for each joined head, and they follow one another.
pub type Cells = RowSet<{ MAX_CELLS / 32 }>;

/// A sum that is bounded by this fits fp16, whatever its rounding.
const SAFE_SUM: f32 = 60_000.0;
/// The bits of infinity, and so the least magnitude that is not finite.
pub const NOT_FINITE: u16 = f16::INFINITY.to_bits();

/// Whether the fp16 with the bits `largest` is finite, and stays a safe sum when it is multiplied by `factor`.
pub fn is_safe(largest: u16, factor: f32) -> bool {
    largest < NOT_FINITE && f16::from_bits(largest).to_f32() * factor <= SAFE_SUM
}

/// The bits of the least fp16 magnitude that is not safe with `factor`. Its 15 bits are searched for, as the core has no
/// division.
#[cold]
pub fn least_unsafe(factor: f32) -> u16 {
    let keep_if_safe = |safe: u16, bit: u32| if is_safe(safe | 1 << bit, factor) { safe | 1 << bit } else { safe };
    (0..15).rev().fold(0, keep_if_safe) + 1
}

/// Who reads a block's keys and values.
pub struct Readers<'a> {
    pub heads: usize,
    pub tokens: usize,
    pub shape: Shape,
    /// From the block's start.
    pub masks: Masks<'a>,
}

impl Readers<'_> {
    /// Each row's number, with its head and its token.
    pub fn rows(&self) -> impl Iterator<Item = (usize, (usize, usize))> {
        let tokens = self.tokens;
        (0..self.heads).flat_map(move |head| (0..tokens).map(move |token| (head, token))).enumerate()
    }

    /// Which of the joined heads of the cache a row reads.
    pub fn cached_head(&self, row: usize) -> usize {
        let rows_each = self.tokens * (self.heads >> self.shape.joined);
        (1..1 << self.shape.joined).filter(|head| row >= head * rows_each).count()
    }

    /// Adds the rows that see any of `cells`.
    #[inline(always)]
    pub fn find(&self, cells: &Cells, found: &Rows) {
        if !cells.is_empty() {
            self.search(cells, found);
        }
    }

    /// Adds to `found` the rows whose mask leaves any of `cells` visible, among those of the cache's head that the row reads.
    /// The unit has `1 << joined` such heads.
    #[cold]
    fn search(&self, cells: &Cells, found: &Rows) {
        // For each head of the cache, a 1 in the places that its cells have in a mask. That has a halfword for each position,
        // and so 64 in a vector. The cells come in rising order, so the last one sets `groups`, the count of vectors in use.
        let mut flags = [[V::<i16>::zero(); MAX_BLOCK / 64]; MAX_JOINED];
        let mut groups = 0;
        for (position, cached_head) in cells.iter().map(|cell| self.shape.place(cell)) {
            let is_its_word = V::<i32>::LANES.equals(int(position as i32 % 64 / 2));
            let flag = is_its_word.choose(int(1 << (16 * (position % 2))), V::zero());
            flags[cached_head][position / 64] = flags[cached_head][position / 64] | flag.cast();
            groups = position / 64 + 1;
        }
        // The unit's heads are divided evenly, in order, among the cache's. The XOR is zero only where the mask hides a
        // position, so the minimum keeps the flags that are seen.
        let mut cached_head = 0;
        for (row, owner @ (head, _)) in self.rows() {
            cached_head += usize::from(head == (cached_head + 1) * (self.heads >> self.shape.joined));
            let seen = flags[cached_head][..groups]
                .iter()
                .zip(self.masks.of(owner))
                .fold(V::zero(), |seen, (&flags, mask)| {
                    seen | (mask.cast() ^ V::<i16>::splat(MASKED)).min_unsigned(flags)
                });
            if seen.greatest() != 0 {
                found.insert(row);
            }
        }
    }
}
