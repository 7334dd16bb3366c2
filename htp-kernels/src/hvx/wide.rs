//! Work that takes or yields two vectors at once.

use super::{V, Vector, fence, intrinsics, unroll, v};
use core::arch::hexagon::v128::{q6_vh_vshuffo_vhvh, q6_w_vmpye_vwvuh, q6_w_vmpyoacc_wvwvh};

impl<T> V<T> {
    intrinsics! {
        /// The odd halfwords of both, alternately.
        pub fn zip_odd_halfwords(self, other: Self) -> Self = v(q6_vh_vshuffo_vhvh(other.0, self.0));
    }
}

impl V<i32> {
    intrinsics! {
        /// The low word of the 64-bit product, and the high one. `intrinsics!` makes the expression after `=` the body
        /// of an inlined function.
        pub fn wide_mul(self, other: Self) -> [Self; 2] =
            Self::halves(q6_w_vmpyoacc_wvwvh(q6_w_vmpye_vwvuh(self.0, other.0), self.0, other.0));
    }
}

/// The places of a pair of vectors in each of some rows. The first is at the start of its row.
#[derive(Clone, Copy)]
pub struct Pairs {
    /// The vectors from the first of a pair to the second, where they are read and where they are written.
    pub apart: [usize; 2],
    pub rows: usize,
    /// The vectors from one row to the next, where they are read and where they are written.
    pub pitches: [usize; 2],
}

impl Pairs {
    /// In each row, sets two vectors of `to` to a function of two of `from`: the row's first, and the one that is so
    /// many `apart` from it. `WAYS` rows go at once, to fill the packets.
    #[inline(always)]
    pub fn map<const WAYS: usize>(
        self,
        from: &[Vector],
        to: &mut [Vector],
        mut function: impl FnMut([Vector; 2]) -> [Vector; 2],
    ) {
        let Self { apart: [from_apart, to_apart], rows, pitches: [from_pitch, to_pitch] } = self;
        let last = |pitch: usize, apart: usize| rows.saturating_sub(1) as u64 * pitch as u64 + apart as u64;
        assert!(last(from_pitch, from_apart) < from.len() as u64 && last(to_pitch, to_apart) < to.len() as u64);
        let mut from = [from.as_ptr(), from.as_ptr().wrapping_add(from_apart)];
        let to = to.as_mut_ptr();
        let mut to = [to, to.wrapping_add(to_apart)];
        let mut read = || {
            // SAFETY: it is called once for each row, and the last was just checked.
            let pair = unsafe { [*from[0], *from[1]] };
            from = from.map(|pointer| pointer.wrapping_add(from_pitch));
            pair
        };
        let mut write = |[first, second]: [Vector; 2]| {
            // SAFETY: as above.
            unsafe { (*to[0], *to[1]) = (first, second) };
            to = to.map(|pointer| pointer.wrapping_add(to_pitch));
        };
        // Rows are few, so the fences also spare them the start of a pipelined loop.
        for _ in 0..rows / WAYS {
            let mut results = [[V::zero(); 2]; WAYS];
            unroll!(way < WAYS => results[way] = function(read()));
            unroll!(way < WAYS => write(results[way]));
            fence();
        }
        for _ in 0..rows % WAYS {
            write(function(read()));
            fence();
        }
    }
}
