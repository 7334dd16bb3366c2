//! The recipes of compact tiles, which hold 32 rows of a block of 256 columns in just its bytes.
//!
//! A *part* is 32 columns. Codes and factors are packed end to end through the same byte of consecutive vectors.

use crate::DataType::{self, *};
use crate::tiling::recipe::Recipe;
use crate::tiling::section::{Place, Section};
use fastrpc_idl::VECTOR_BYTES;
use fastrpc_idl::blocks::{self, Array, Layout};

const PARTS: usize = 8;

/// The recipe that says where each bit of a type's GGUF block goes, if the type has *compact* tiles. Those hold 32 rows of
/// a block in just its bytes: the codes, then the factors of each *part* of 32 columns, and then the fp16 that the factors
/// multiply.
///
/// A bare number that is given for a scale is the byte of the GGUF block at which its fp16 starts.
pub(super) fn recipe(data_type: DataType) -> Option<Recipe> {
    let mut recipe = Recipe::new(data_type);
    // Columns take turns at the four bytes of a row's word. Each byte runs on through consecutive vectors, as a stream of
    // codes. An order gives a column's number among the codes of its stream, and then which byte that stream is.
    let in_order = |column: usize| (column / 4, column % 4);
    match data_type {
        Q3_K => {
            let next_vector = recipe.packed_codes(blocks::Q3_K.codes, in_order);
            recipe.paired_factors(next_vector, |part, half| factor_bits(&blocks::Q3_K, 2 * part + half));
            recipe.scale_between_tiles(108);
        }
        Q4_K => {
            // Neighbouring columns share a byte, as 12-bit activations need.
            let next_vector =
                recipe.packed_codes(blocks::Q4_K.codes, |column| (column / 8 * 2 + column % 2, column % 8 / 2));
            recipe.scales_and_mins(next_vector);
        }
        Q5_K => {
            let next_vector = recipe.packed_codes(blocks::Q5_K.codes, in_order);
            recipe.scales_and_mins(next_vector);
        }
        Q6_K => {
            let next_vector = recipe.packed_codes(blocks::Q6_K.codes, in_order);
            recipe.paired_factors(next_vector, |part, half| factor_bits(&blocks::Q6_K, 2 * part + half));
            recipe.scale_between_tiles(208);
        }
        IQ4_XS => {
            let next_vector = recipe.packed_codes(blocks::IQ4_XS.codes, in_order);
            // A row has four halfwords in two vectors. Factors of six bits run through the first three, in the low bytes for
            // even parts. The fourth is the block's fp16.
            let halfword = |index: usize| Section::vector(next_vector + index / 2).byte(index % 2 * 2);
            for part in 0..PARTS {
                for (to, from) in (part / 2 * 6..).zip(factor_bits(&blocks::IQ4_XS, part)) {
                    recipe.bit(from, halfword(to / 8).plus(8 * (part % 2) + to % 8));
                }
            }
            recipe.scale(0, halfword(3));
        }
        _ => return None,
    }
    Some(recipe)
}

/// The bits of a block that make up one of its [factors](Layout::factor), lowest first.
pub(super) fn factor_bits(layout: &Layout, index: usize) -> Vec<usize> {
    layout.factor(index).into_iter().flatten().collect()
}

/// The same for the factor of a part's scale, or of its minimum, in Q4_K and Q5_K.
pub(super) fn q4_k_factor(part: usize, is_min: bool) -> Vec<usize> {
    factor_bits(&blocks::Q4_K, if is_min { PARTS + part } else { part })
}

/// The place of a `bit` in the stream that runs through one `byte` of each row's word, in the vectors from `first` on.
fn in_stream(first: usize, byte: usize, bit: usize) -> Place {
    Section::vector(first + bit / 8).byte(byte).plus(bit % 8)
}

impl Recipe {
    /// Moves a block's codes to the start of its tile, and gives the number of the vector after them. `arrays` say where
    /// GGUF has each code's bits, the low ones first.
    ///
    /// Each row has a word in every vector. The same byte of that word, through consecutive vectors, is a *stream* of codes
    /// that are packed end to end. For a column, `order` gives its code's number within its stream, and which of the four
    /// bytes that is.
    fn packed_codes(&mut self, arrays: &[Array], order: impl Fn(usize) -> (usize, usize)) -> usize {
        let width: usize = arrays.iter().map(|array| array.width).sum();
        for column in 0..self.data_type.block_columns() {
            let (number, byte) = order(column);
            for (bit, from) in arrays.iter().flat_map(|array| array.bits(column)).enumerate() {
                self.bit(from, in_stream(0, byte, number * width + bit));
            }
        }
        PARTS * width
    }

    /// Moves the two scale factors of each *part* of 32 columns to the vectors from `first` on. They are packed end to end
    /// through the same byte of a row's word in consecutive vectors. Factor 0 uses the word's low half, and factor 1 its
    /// high half. In each half, even parts use the low byte and odd parts the high one.
    ///
    /// `bits_of` gives the GGUF block's bits for a part's factor 0 or 1, lowest first.
    fn paired_factors(&mut self, first: usize, bits_of: impl Fn(usize, usize) -> Vec<usize>) {
        for (part, half) in (0..PARTS).flat_map(|part| [(part, 0), (part, 1)]) {
            let bits = bits_of(part, half);
            for (bit, &from) in bits.iter().enumerate() {
                self.bit(from, in_stream(first, 2 * half + part % 2, part / 2 * bits.len() + bit));
            }
        }
    }

    /// Moves the factors of Q4_K or Q5_K to the vectors from `first` on, and `d` and `−dmin` to the last.
    fn scales_and_mins(&mut self, first: usize) {
        self.paired_factors(first, |part, half| q4_k_factor(part, half == 1));
        let last = Section::words(self.tiles.bytes() - VECTOR_BYTES);
        self.scale(0, last.byte(0));
        self.negated_scale(2, last.byte(2));
    }
}
