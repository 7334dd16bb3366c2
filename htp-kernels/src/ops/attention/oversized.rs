//! Queries, keys and values that are beyond fp16, and finite on the CPU.
//!
//! A quantised cache holds up to 128 times more than fp16, one of F32 or BF16 more still, and the CPU gives the queries a type like
//! the keys'. Such an *oversized* row is divided by [`DIVISOR`] on its way into the tiles. Its products are made on HVX, and
//! multiplied by that again. What is beyond fp16 even then counts as infinite.

use super::guard::{Cells, NOT_FINITE, Readers, Rows};
use crate::hvx::{V, Vector, fence, half_magnitudes, strided};
use crate::math::{self, float, int};
use crate::ops::convert::blocks::Kind;
use core::ops::Range;
use fastrpc_idl::{DataType, VECTOR_BYTES};
use half::bf16;

pub const DIVISOR: f32 = 1024.0;
/// The greatest bf16 that fp16 holds. An F32 that starts with these bits may be beyond it.
const LEAST_FLOAT: u16 = bf16::from_f32_const(65_280.0).to_bits();

/// How large some cells of a cache are.
#[derive(Clone, Copy, PartialEq)]
pub enum Size {
    Usual,
    Oversized,
    /// A block's scale or minimum is not finite. Before v79 zero times NaN is zero, so its values would not show that.
    NotFinite,
}

/// Tells whether fp16 holds all of some `columns` of `count` rows of keys or values. The rows are still of `data_type`, and
/// lie `pitch` vectors apart. Floats must have zeros up to the next multiple of 64 columns. Quantised rows are judged by
/// their blocks' scales and minimums alone.
#[inline(never)]
pub fn size(data_type: DataType, rows: &[Vector], [count, pitch]: [usize; 2], columns: Range<usize>) -> Size {
    /// What doubling adds to the bits of an fp16.
    const DOUBLING: u16 = 1 << 10;
    let largest_in =
        |column: usize| strided(&rows[column..], pitch, count).map(half_magnitudes).fold(V::zero(), V::<i16>::max);
    let Some(kind) = Kind::of(data_type) else {
        // They are F32 or BF16, and are judged by their top 16 bits. One that is not finite counts as oversized. So does any
        // from `LEAST_FLOAT`, or 65,280, on: an F32 that starts with those bits may be beyond fp16.
        let vector = |column: usize| column.div_ceil(64) * data_type.block_bytes() / 2;
        let largest = (vector(columns.start)..vector(columns.end)).map(largest_in).fold(V::zero(), V::<i16>::max);
        let top_halves = int(if data_type == DataType::F32 { -1 << 16 } else { -1 });
        return if (largest & top_halves.cast()).greatest() < LEAST_FLOAT { Size::Usual } else { Size::Oversized };
    };

    // Each vector of the rows is looked at once, for all the scales and minimums that it has.
    let mut largest = V::<i16>::zero();
    let mut scales = V::<i32>::zero();
    let blocks = columns.start / 32..columns.end / 32;
    for block in blocks.clone() {
        let offset = block * kind.bytes;
        let is_its_word = V::<i32>::LANES.equals(int((offset % VECTOR_BYTES / 4) as i32));
        // `scales` masks the fp16 scale that starts each block. With a minimum after it, the two fill a word.
        scales = is_its_word.choose(int(if kind.has_min { -1 } else { 0xffff << (8 * (offset % 4)) }), scales);
        let column = offset / VECTOR_BYTES;
        if block + 1 == blocks.end || (offset + kind.bytes) / VECTOR_BYTES > column {
            largest = largest.max(largest_in(column) & scales.cast());
            scales = V::zero();
        }
    }
    // A value is at most `reach` times its block's scale or minimum, which must leave that much room in fp16.
    match largest.greatest() {
        NOT_FINITE.. => Size::NotFinite,
        bits if bits < NOT_FINITE - DOUBLING * kind.reach().ilog2() as u16 => Size::Usual,
        _ => Size::Oversized,
    }
}

/// Divides the oversized `rows` among some `queries` by `DIVISOR`, to bring them within fp16. The caller poisons any that are
/// still beyond it. The queries are fp32, and have `len` vectors each.
#[cold]
pub fn divide_queries(rows: &Rows, queries: &mut [Vector], len: usize) {
    for (_, query) in queries.chunks_mut(len).enumerate().filter(|&(row, _)| rows.contains(row)) {
        for values in query {
            *values = math::product(values.cast(), float(1.0 / DIVISOR)).cast();
            fence();
        }
    }
}

/// Multiplies a pair of rows of scores by `DIVISOR` where an oversized query or key was divided by it to fit fp16. They
/// have a vector of fp32 each for every 32 keys from `first_stripe` on.
///
/// `pair` is their number in the unit. `queries` and `keys` are those that were divided, and a score is multiplied once for
/// each.
#[cold]
pub fn restore_scores(
    (scores, first_stripe): (&mut [[Vector; 2]], usize),
    pair: usize,
    readers: &Readers,
    queries: &Rows,
    keys: &Cells,
) {
    for row in 0..2 {
        let own_head = readers.cached_head(2 * pair + row);
        for (position, _) in keys.iter().map(|cell| readers.shape.place(cell)).filter(|&(_, head)| head == own_head) {
            let Some(rows) = scores.get_mut((position / 32).wrapping_sub(first_stripe)) else { continue };
            let is_its_lane = V::<i32>::LANES.equals(int(position as i32 % 32));
            rows[row] = is_its_lane.choose(multiplied(rows[row]), rows[row]);
        }
        if queries.contains(2 * pair + row) {
            scores.iter_mut().for_each(|rows| rows[row] = multiplied(rows[row]));
        }
    }
}

/// Multiplies by `DIVISOR`. It is a call, so that no loop around it holds a qfloat.
#[inline(never)]
fn multiplied(values: Vector) -> Vector {
    math::product(values.cast(), float(DIVISOR)).cast()
}
