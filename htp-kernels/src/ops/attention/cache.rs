//! A block's keys or values, as tiles.
//!
//! Keys make a stripe of each 32 positions, in which a position has a word of every vector. Values make a stripe of each 32 columns,
//! in which two positions share the words of a vector.

use super::guard::{self, Cells, NOT_FINITE};
use super::jobs::Job;
use super::{KEYS, Op, VALUES, oversized};
use crate::hvx::{V, Vector, half_magnitudes, largest_halfword, strided, strided_mut, transpose, zero_from};
use crate::math::int;
use crate::ops::convert;
use core::cell::Cell;
use core::ops::Range;
use fastrpc_idl::DataType;
use fastrpc_idl::matmul::HMX_TILE_VECTORS as TILE;
use half::f16;

/// What is known of one half of a block.
#[derive(Default)]
pub struct Cached {
    pub shape: Shape,
    /// The bits of the largest magnitude in the tiles.
    pub largest: u16,
    /// The cells that were not finite, and are zeros now.
    pub spoilt: Cells,
    /// Those that are [oversized](super::oversized).
    pub oversized: Cells,
    /// The values that are too large for HMX.
    pub outliers: Cells,
}

/// How cells lie in the tiles.
#[derive(Clone, Copy, Default)]
pub struct Shape {
    pub is_values: bool,
    /// Tiles along the columns, and along the positions.
    pub across: usize,
    pub along: usize,
    pub joined: u32,
}

impl Cached {
    /// Puts the `rows` of a piece, which have arrived, into the `tiles`.
    #[inline(never)]
    pub fn load(&mut self, op: &Op, half: usize, job: &Job, rows: &mut [Vector], tiles: &mut [Vector]) {
        let (positions, piece) = (job.positions(op).len(), job.piece_positions(op));
        if piece.is_empty() {
            return;
        }
        let (across, along) = (op.layout.widths[half] / 32, positions.next_multiple_of(64) / 32);
        if piece.start == 0 {
            self.shape = Shape { is_values: half == VALUES, across, along, joined: op.params.joined };
            self.largest = 0;
            self.spoilt.clear();
            self.outliers.clear();
            self.oversized.clear();
        }
        let pairs = piece.start / 2..piece.end.next_multiple_of(64) / 2;
        let (rows, tiles) = (&mut rows[..pairs.len() * across], &mut tiles[..self.shape.len()]);
        self.clean(op, half, piece.clone(), rows);
        let largest = match half {
            KEYS => tile_keys(rows, across, &mut tiles[pairs.start * across..]),
            _ => tile_values(rows, self.shape, pairs, tiles),
        };
        self.largest = self.largest.max(largest);
        if piece.end < positions {
            return;
        }

        if self.largest >= NOT_FINITE {
            self.shape.find(tiles, NOT_FINITE, &self.spoilt);
            self.shape.leave_out(tiles, &mut self.spoilt.iter());
            self.largest = largest_halfword(tiles);
        }
        // No weight is above 1. fp32 holds any sum on HVX, so nothing is an outlier there.
        if half == VALUES && op.desk.is_some() {
            self.find_outliers(tiles, positions as f32, &self.outliers);
        }
    }

    /// Vectors in the stripe of ones that comes before the values, which HMX alone uses.
    #[inline(always)]
    pub fn ones_len(&self, op: &Op) -> usize {
        if op.desk.is_some() { self.shape.along * TILE } else { 0 }
    }

    /// Notes the cells that are not [safe](guard::is_safe) with `factor`.
    #[inline(always)]
    pub fn find_outliers(&self, tiles: &[Vector], factor: f32, found: &Cells) {
        found.clear();
        if !guard::is_safe(self.largest, factor) {
            self.shape.find(tiles, guard::least_unsafe(factor), found);
        }
    }

    /// Leaves the rows in fp16, padded with zeros to multiples of 64 both ways.
    #[inline(always)]
    fn clean(&self, op: &Op, half: usize, positions: Range<usize>, rows: &mut [Vector]) {
        let (tensor, pitch) = (op.cache[half], self.shape.across / 2);
        let (present, absent) = rows.split_at_mut(positions.len() * pitch);
        if tensor.data_type == DataType::Q8_0 {
            let blocks = tensor.shape[0] / DataType::Q8_0.block_columns();
            oversized::find_cells(present, positions.clone(), pitch, blocks, &self.oversized);
            for (index, cell) in positions.zip(present.chunks_mut(pitch)) {
                if !self.oversized.is_empty() && self.oversized.contains(index) {
                    convert::q8_to_scaled_f16(cell, f16::from_f32_const(1.0 / oversized::DIVISOR));
                } else {
                    convert::q8_to_f16(cell);
                }
            }
        }
        if !tensor.shape[0].is_multiple_of(64) {
            present.chunks_mut(pitch).for_each(|row| zero_from(row, 2 * tensor.shape[0]));
        }
        zero_from(absent, 0);
    }
}

impl Shape {
    /// Vectors in all the tiles.
    pub fn len(self) -> usize {
        self.across * self.along * TILE
    }

    /// Cells in them.
    pub fn cells(self) -> usize {
        (32 * self.along) << self.joined
    }

    /// The position of a cell, and which of the joined heads it belongs to.
    pub fn place(self, cell: usize) -> (usize, usize) {
        (cell >> self.joined, cell & ((1 << self.joined) - 1))
    }

    /// The first vector that a cell has a part in, the step to the next, and their count.
    fn vectors_of(self, position: usize, head: usize) -> (usize, usize, usize) {
        let tiles = self.across >> self.joined;
        if self.is_values {
            (head * tiles * self.along * TILE + position / 2, self.along * TILE, tiles)
        } else {
            ((position / 32 * self.across + head * tiles) * TILE, 1, tiles * TILE)
        }
    }

    /// Adds the cells that have a magnitude with at least the bits of `least`.
    #[cold]
    fn find(self, tiles: &[Vector], least: u16, found: &Cells) {
        let neighbours = if self.is_values { 2 } else { 32 };
        for head in 0..1 << self.joined {
            for first in (0..32 * self.along).step_by(neighbours) {
                let (start, step, count) = self.vectors_of(first, head);
                let most = strided(&tiles[start..], step, count).map(half_magnitudes).fold(V::zero(), V::<i16>::max);
                // Each halfword that reaches it gets the bit of its position.
                let flags =
                    most.below(V::<i16>::splat(least as i16)).choose(V::zero(), V::<i16>::splat(1)).cast::<i32>();
                let bits = if self.is_values {
                    (flags | flags.shift_right(15)) & int(0b11)
                } else {
                    flags.min(int(1)).shift_right_by(V::zero() - V::<i32>::LANES)
                };
                let mut bits = bits.spread_or().first() as u32;
                while bits != 0 {
                    found.insert((first + bits.trailing_zeros() as usize) << self.joined | head);
                    bits &= bits - 1;
                }
            }
        }
    }

    /// Zeroes some cells.
    #[cold]
    pub fn leave_out(self, tiles: &mut [Vector], cells: &mut dyn Iterator<Item = usize>) {
        for (position, head) in cells.map(|cell| self.place(cell)) {
            let own = if self.is_values {
                int(0xffff << (16 * (position % 2)))
            } else {
                V::<i32>::LANES.equals(int(position as i32 % 32)).choose(int(-1), V::zero())
            };
            let (start, step, count) = self.vectors_of(position, head);
            strided_mut(&mut tiles[start..], step, count).for_each(|all| *all = V::zero().blend(*all, own));
        }
    }
}

/// Both give the bits of the largest magnitude.
#[inline(never)]
fn tile_keys(rows: &[Vector], across: usize, tiles: &mut [Vector]) -> u16 {
    let largest = Cell::new(V::<i16>::zero());
    let note = |words: Vector| {
        largest.set(largest.get().max(half_magnitudes(words)));
        words
    };
    for (rows, tiles) in rows.chunks(across * TILE).zip(tiles.chunks_mut(across * TILE)) {
        transpose(rows, tiles, false, note);
    }
    largest.get().greatest()
}

#[inline(never)]
fn tile_values(rows: &[Vector], shape: Shape, pairs: Range<usize>, tiles: &mut [Vector]) -> u16 {
    let (pitch, stripe) = (shape.across / 2, shape.along * TILE);
    let mut largest = V::<i16>::zero();
    for column in 0..pitch {
        let (lower, upper) = tiles[2 * column * stripe..][..2 * stripe].split_at_mut(stripe);
        let [even, odd] = [0, 1].map(|row| strided(&rows[row * pitch + column..], 2 * pitch, pairs.len()));
        let (lower, upper) = (&mut lower[pairs.clone()], &mut upper[pairs.clone()]);
        for ((lower, upper), (even, odd)) in lower.iter_mut().zip(upper).zip(even.zip(odd)) {
            [*lower, *upper] = even.zip_halfwords(odd);
            largest = largest.max(half_magnitudes(even).max(half_magnitudes(odd)));
        }
    }
    largest.greatest()
}
