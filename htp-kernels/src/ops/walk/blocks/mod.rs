//! Writes and reads flat blocks of the quantised types that have a [`Layout`](fastrpc_idl::blocks::Layout).
//!
//! A tile has up to 32 blocks, one to a row. They are transposed, so that each block has a lane, and each column a vector. A search,
//! a sum in the CPU's order and the packing of bits are then all plain loops, in which no lane meets another.
//!
//! `rules` says which block a type makes of some values, and `fit` has its searches. `fields` knows the bits, and `real` the arithmetic.

mod fields;
mod fit;
mod real;
mod rules;

use super::{Grid, Tile};
use crate::hvx::{V, Vector, transpose_words, zero_from};
use core::ops::Range;
use fastrpc_idl::walk::Args;
use fastrpc_idl::{DataType, LANES, VECTOR_BYTES};
use fields::Fields;
use real::{Real, real};

/// The vectors for the words of the longest block: two squares.
const WORDS: usize = 2 * LANES;

/// Transposes vector number `index` of some rows into a `square`. The lanes past the last row repeat it.
#[inline(never)]
fn read_square(grid: &Grid, rows: usize, index: usize, spare: &mut [Vector], square: &mut [Vector]) {
    for (row, vector) in spare.iter_mut().enumerate() {
        *vector = grid.vectors[row.min(rows - 1) * grid.pitch + index];
    }
    transpose_words(spare, square);
}

/// Transposes a `square` of 32 × 32 words back, by way of `spare`, into vector number `index` of some rows.
#[inline(never)]
fn write_square(square: &[Vector], spare: &mut [Vector], grid: &mut Grid, rows: usize, index: usize) {
    transpose_words(square, spare);
    for (row, vector) in spare[..rows].iter().enumerate() {
        grid.vectors[row * grid.pitch + index] = *vector;
    }
}

/// The values of a tile's blocks, by columns. One square of them is transposed at a time.
struct Values<'a> {
    grid: &'a Grid<'a>,
    rows: usize,
    /// The number of the square that it has.
    held: Option<usize>,
    square: &'a mut [Vector],
    spare: &'a mut [Vector],
    /// The greatest magnitude so far, or a NaN if there has been one.
    largest: Real,
}

impl Values<'_> {
    /// Gives a vector for each of some `columns`, with a lane for each block, and as many spare vectors that are free
    /// until the next call. The columns must be within one *square*, the 32 that are transposed together. That is done
    /// only if it is not the square that is `held`, and also updates the `largest` magnitude.
    #[inline(never)]
    fn columns(&mut self, columns: Range<usize>) -> (&[Vector], &mut [Vector]) {
        let index = columns.start / LANES;
        if self.held.replace(index) != Some(index) {
            read_square(self.grid, self.rows, index, self.spare, self.square);
            let magnitudes = self.square.iter().map(|&value| Real(value).abs().bits());
            self.largest = Real(magnitudes.fold(self.largest.bits(), V::<i32>::max).cast());
        }
        (&self.square[columns.start % LANES..][..columns.len()], &mut self.spare[..columns.len()])
    }

    #[inline(never)]
    fn column(&mut self, column: usize) -> Real {
        Real(self.columns(column..column + 1).0[0])
    }
}

fn data_type(args: &Args) -> DataType {
    DataType::from_id(args.words[0] as u32).expect("the blocks' type is known")
}

/// The vectors that have the blocks' words, 32 at a time, each set with its number.
#[inline(always)]
fn word_squares<'a>(fields: &'a mut Fields) -> impl Iterator<Item = (usize, &'a mut [Vector])> {
    fields.words.chunks_mut(LANES).take(fields.data_type.block_bytes().div_ceil(VECTOR_BYTES)).enumerate()
}

/// Computes `Kernel::Quantise`: makes a block of each of up to 32 rows, in the type that `args` names. The rows are
/// transposed, in *squares* of 32 × 32 words, so that each block has a lane. The blocks' `words` are built in that
/// form, and transposed back at the end.
#[inline(never)]
pub(super) fn quantise(Tile { inputs: [x, ..], outputs: [blocks, _], private, at, args }: Tile) {
    let (words, rest) = private.split_at_mut(WORDS);
    let (square, rest) = rest.split_at_mut(LANES);
    let (spare, room) = rest.split_at_mut(LANES);
    zero_from(words, 0);
    let mut fields = Fields::new(data_type(args), words);
    // `held` is the number of the square that has been transposed, and `largest` each block's greatest magnitude so
    // far.
    let mut values = Values { grid: x, rows: at.rows, held: None, square, spare, largest: real(0.0) };
    rules::choose(&mut fields, &mut values, room);
    for (index, words) in word_squares(&mut fields) {
        write_square(words, values.spare, blocks, at.rows, index);
    }
}

/// Computes `Kernel::Dequantise`: makes a row of fp32 of each of up to 32 blocks, with the CPU's bits. `args` names
/// their type. The blocks' words are transposed, so that each block has a lane, and each *square* of 32 columns is
/// transposed back as soon as it is whole.
#[inline(never)]
pub(super) fn dequantise(Tile { inputs: [blocks, ..], outputs: [y, _], private, at, args }: Tile) {
    let (words, rest) = private.split_at_mut(WORDS);
    let (square, rest) = rest.split_at_mut(LANES);
    let spare = &mut rest[..LANES];
    let mut fields = Fields::new(data_type(args), words);
    for (index, words) in word_squares(&mut fields) {
        read_square(blocks, at.rows, index, spare, words);
    }
    for group in 0..fields.groups {
        // A group is the columns that share a step and a minimum. The step multiplies the level that a code stands for.
        let step = fields.step(group);
        let minimum = fields.minimum(group);
        for column in fields.columns(group) {
            square[column % LANES] = (step * fields.levels.level(fields.code(column)) - minimum).0;
            if column % LANES == LANES - 1 {
                write_square(square, spare, y, at.rows, column / LANES);
            }
        }
    }
}
