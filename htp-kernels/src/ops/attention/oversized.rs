//! Queries, keys and values that are beyond fp16, and finite on the CPU.
//!
//! A Q8_0 cache holds up to 128 times more than fp16, and the CPU gives the queries the type of the keys. Such an *oversized*
//! row is divided by [`DIVISOR`] on its way into the tiles. Its products are made on HVX, and multiplied by that again.

use super::guard::{Cells, NOT_FINITE, Rows};
use crate::hvx::{V, Vector, fence, fill_from, half_magnitudes, strided};
use crate::math::{self, float, int};
use core::ops::Range;
use fastrpc_idl::{DataType, VECTOR_BYTES};
use half::f16;

pub const DIVISOR: f32 = 1024.0;
/// The least scale of a block that overflows fp16 with a code of −128.
const LEAST_SCALE: u16 = f16::from_f32_const(512.0).to_bits();
/// Two of this byte are a NaN in fp16.
const NAN_OR_LARGE_CODE: u8 = 0x7e;
const BLOCK_BYTES: usize = DataType::Q8_0.block_bytes();

/// Adds the oversized ones among the cells of some `positions`, which start with so many `blocks` of Q8_0 and lie `pitch` vectors apart. A cell with a
/// scale that is not finite gets codes other than zero, since before v79 zero times NaN is zero.
#[inline(never)]
pub fn find_cells(cells: &mut [Vector], positions: Range<usize>, pitch: usize, blocks: usize, found: &Cells) {
    // It is quicker to look at all of them, which mostly settles it.
    if largest_scale(cells, positions.len(), pitch, blocks) < LEAST_SCALE {
        return;
    }
    for (index, cell) in positions.zip(cells.chunks_mut(pitch)) {
        match largest_scale(cell, 1, pitch, blocks) {
            ..LEAST_SCALE => {}
            LEAST_SCALE..NOT_FINITE => found.insert(index),
            NOT_FINITE.. => fill_from(cell, 0, V::<u8>::splat(NAN_OR_LARGE_CODE)),
        }
    }
}

/// The bits of its magnitude.
#[inline(never)]
fn largest_scale(cells: &[Vector], count: usize, pitch: usize, blocks: usize) -> u16 {
    let (mut largest, mut scales) = (V::<i16>::zero(), V::<i32>::zero());
    for block in 0..blocks {
        let offset = block * BLOCK_BYTES;
        let is_its_word = V::<i32>::LANES.equals(int((offset % VECTOR_BYTES / 4) as i32));
        scales = is_its_word.choose(int(0xffff << (8 * (offset % 4))), scales);
        let column = offset / VECTOR_BYTES;
        let is_last_of_column = block + 1 == blocks || (offset + BLOCK_BYTES) / VECTOR_BYTES > column;
        if is_last_of_column {
            let all = strided(&cells[column..], pitch, count).map(half_magnitudes);
            largest = largest.max(all.fold(V::zero(), V::<i16>::max) & scales.cast());
            scales = V::zero();
        }
    }
    largest.greatest()
}

/// Divides some `rows` among queries in fp32, which have `len` vectors each.
#[cold]
pub fn divide_queries(rows: &Rows, queries: &mut [Vector], len: usize) {
    for (_, query) in queries.chunks_mut(len).enumerate().filter(|&(row, _)| rows.contains(row)) {
        for values in query {
            *values = math::product(values.cast(), float(1.0 / DIVISOR)).cast();
            fence();
        }
    }
}

/// Undoes the division in a pair of rows of scores, which have a vector of fp32 each for every 32 keys from `first_stripe` on.
#[cold]
pub fn restore_scores(scores: &mut [[Vector; 2]], first_stripe: usize, pair: usize, queries: &Rows, keys: &Cells) {
    for row in 0..2 {
        for position in keys.iter() {
            let Some(rows) = scores.get_mut((position / 32).wrapping_sub(first_stripe)) else { continue };
            let is_its_lane = V::<i32>::LANES.equals(int(position as i32 % 32));
            rows[row] = is_its_lane.choose(multiplied(rows[row]), rows[row]);
        }
        if queries.contains(2 * pair + row) {
            scores.iter_mut().for_each(|rows| rows[row] = multiplied(rows[row]));
        }
    }
}

/// It is a call, so that no loop around it holds a qfloat.
#[inline(never)]
fn multiplied(values: Vector) -> Vector {
    math::product(values.cast(), float(DIVISOR)).cast()
}
