//! A unit's mask for one block.

use super::Op;
use super::guard::NOT_FINITE;
use super::jobs::Job;
use crate::hvx::{V, Vector, fill_from, half_magnitudes, strided, zero_from};
use core::ops::Range;
use half::f16;

/// −∞ in a mask.
pub const MASKED: i16 = f16::NEG_INFINITY.to_bits() as i16;

/// Rows of a vector for each *group* of 64 positions.
#[derive(Clone, Copy)]
pub struct Masks<'a> {
    pub vectors: &'a [Vector],
    /// Vectors from one head's mask to the next, and from one token's. Each is 0 if they share one.
    head_pitch: usize,
    token_pitch: usize,
    /// The rows that differ.
    count: usize,
}

impl<'a> Masks<'a> {
    /// Takes what has arrived, and masks what lies beyond the cache.
    #[inline(always)]
    pub fn new(op: &Op, job: &Job, vectors: &'a mut [Vector]) -> Self {
        let token_pitch = if op.mask.is_some() { op.params.block as usize / 64 } else { 0 };
        let head_pitch = if op.has_head_masks() { job.tokens * token_pitch } else { 0 };
        let count = match (token_pitch, head_pitch) {
            (0, _) => 1,
            (_, 0) => job.tokens,
            _ => job.tokens * op.params.heads as usize,
        };
        let positions = job.positions(op).len();
        let groups = positions.div_ceil(64);
        if op.mask.is_none() {
            zero_from(&mut vectors[..groups], 0);
        }
        for row in (0..count).filter(|_| !positions.is_multiple_of(64)) {
            fill_from(&mut vectors[row * token_pitch..][..groups], 2 * positions, V::<i16>::splat(MASKED).cast());
        }
        Self { vectors, head_pitch, token_pitch, count }
    }

    /// The row of a head and a token.
    #[inline(always)]
    pub fn of(&self, (head, token): (usize, usize)) -> &'a [Vector] {
        &self.vectors[head * self.head_pitch + token * self.token_pitch..]
    }

    /// The same from a later group on.
    pub fn from(self, group: usize) -> Self {
        Self { vectors: &self.vectors[group..], ..self }
    }

    /// Among so many groups, those from the first that any row sees to the last.
    #[inline(never)]
    pub fn live(&self, groups: usize) -> Range<usize> {
        let is_live = |&group: &usize| {
            let differences = strided(&self.vectors[group..], self.token_pitch, self.count)
                .fold(V::zero(), |bits, mask| bits | (mask.cast() ^ V::<i16>::splat(MASKED)));
            differences.min_unsigned(V::<i16>::splat(1)).greatest() != 0
        };
        let Some(first) = (0..groups).find(is_live) else { return 0..0 };
        first..1 + (first + 1..groups).rfind(is_live).unwrap_or(first)
    }

    /// The bits of the largest magnitude that is seen in the first `groups`.
    #[inline(never)]
    pub fn largest(self, groups: usize) -> u16 {
        let columns = (0..groups).map(|group| strided(&self.vectors[group..], self.token_pitch, self.count));
        columns.fold(V::<i16>::zero(), |most, column| column.map(seen_magnitudes).fold(most, V::<i16>::max)).greatest()
    }

    /// Whether a row has NaN or +∞ in its first `groups`.
    pub fn is_spoilt(&self, owner: (usize, usize), groups: usize) -> bool {
        let magnitudes = self.of(owner)[..groups].iter().copied().map(seen_magnitudes);
        magnitudes.fold(V::zero(), V::<i16>::max).greatest() >= NOT_FINITE
    }
}

/// Their bits, or 0 where it is masked.
#[inline(always)]
pub fn seen_magnitudes(mask: Vector) -> V<i16> {
    mask.cast::<i16>().equals(V::<i16>::splat(MASKED)).choose(V::zero(), half_magnitudes(mask))
}
