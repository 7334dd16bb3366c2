//! A unit's mask for one block.

use super::Op;
use super::guard::NOT_FINITE;
use super::jobs::Job;
use crate::hvx::{V, Vector, fill_from, half_magnitudes, strided, zero_from};
use core::ops::Range;
use half::f16;

/// The bits of −∞, which hides a position.
pub const MASKED: i16 = f16::NEG_INFINITY.to_bits() as i16;

/// The positions in a *group*, which are one vector of a mask.
const GROUP: usize = 64;

/// The rows of a unit's mask, with a vector for each [group](GROUP) of positions.
#[derive(Clone, Copy)]
pub struct Masks<'a> {
    pub vectors: &'a [Vector],
    /// The vectors from one head's mask to the next, or 0 if the heads share one.
    head_pitch: usize,
    /// The same for tokens. It is 0 if the op has no mask.
    token_pitch: usize,
    /// The number of rows that differ.
    count: usize,
}

impl<'a> Masks<'a> {
    /// Takes the rows of a unit's mask for one block, which have arrived in `vectors`. Each vector has a group of 64
    /// positions, as fp16 of two bytes. Positions of the last group that lie beyond the cache are masked here.
    ///
    /// A pitch is 0 where all heads, or all tokens, share their rows. `count` is the number of rows that differ.
    #[inline(always)]
    pub fn new(op: &Op, job: &Job, vectors: &'a mut [Vector]) -> Self {
        let token_pitch = if op.mask.is_some() { op.params.block as usize / GROUP } else { 0 };
        let head_pitch = if op.has_head_masks() { job.tokens * token_pitch } else { 0 };
        let count = match (token_pitch, head_pitch) {
            (0, _) => 1,
            (_, 0) => job.tokens,
            _ => job.tokens * op.params.heads as usize,
        };
        let positions = job.positions(op).len();
        let groups = positions.div_ceil(GROUP);

        // With no mask, one row of zeros serves all.
        if op.mask.is_none() {
            zero_from(&mut vectors[..groups], 0);
        }
        for row in (0..count).filter(|_| !positions.is_multiple_of(GROUP)) {
            fill_from(&mut vectors[row * token_pitch..][..groups], 2 * positions, V::<i16>::splat(MASKED).cast());
        }
        Self { vectors, head_pitch, token_pitch, count }
    }

    /// Gives the row of a head and a token, and all that follows it.
    #[inline(always)]
    pub fn of(&self, (head, token): (usize, usize)) -> &'a [Vector] {
        &self.vectors[head * self.head_pitch + token * self.token_pitch..]
    }

    /// Gives the same masks from a later group on.
    pub fn from(self, group: usize) -> Self {
        Self { vectors: &self.vectors[group..], ..self }
    }

    /// Finds the range of groups, of 64 positions each, from the first that any row sees to the last, among so many
    /// `groups`. It is empty if all are masked.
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

/// Gives the bits of a mask's magnitudes, or 0 where it hides a position.
#[inline(always)]
pub fn seen_magnitudes(mask: Vector) -> V<i16> {
    mask.cast::<i16>().equals(V::<i16>::splat(MASKED)).choose(V::zero(), half_magnitudes(mask))
}
