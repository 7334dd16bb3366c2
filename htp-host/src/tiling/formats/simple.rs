//! The recipes of simple tiles, in which the codes come first and then their scales. Wide tiles are of this kind too.

use super::compact::{factor_bits, q4_k_factor};
use crate::DataType::{self, *};
use crate::tiling::ROWS;
use crate::tiling::recipe::{Formula, Recipe};
use crate::tiling::section::{Place, Section};
use fastrpc_idl::VECTOR_BYTES;
use fastrpc_idl::blocks::{self, Array, Layout};

/// The recipe that says where each bit of a type's GGUF block goes, if the type has *simple* tiles, in which the codes come
/// first and then their scales. `docs/tiles.md` has these layouts as tables.
///
/// The number that makes a `Section` or a `Part` is an offset in the block's tiles, in bytes, and a section's `byte` picks one
/// of a row's there. An array's `at`, the first argument of the recipe's `scale` and `byte`, and the range to `keep` are bytes
/// of the GGUF block. Where a type has two arrays of codes, the first has the low bits.
///
/// An array's first `run` numbers are in the lowest bits of consecutive bytes, and the next `run` in the bits above. In a tile,
/// `Words` gives each row a word in every vector, each of whose bytes has every fourth column. `Pairs` gives it a byte for every
/// two columns, and `BytePairs` a halfword.
pub(super) fn recipe(data_type: DataType) -> Option<Recipe> {
    let mut recipe = Recipe::new(data_type);
    let tile_bytes = recipe.tiles.bytes();
    match data_type {
        Q1_0 => {
            recipe.codes(blocks::Q1_0.codes[0], Part::Words(0));
            recipe.scale(0, Section::halfwords(512).byte(0));
        }
        Q2_0 => {
            recipe.codes(blocks::Q2_0.codes[0], Part::Words(0));
            recipe.scale(0, Section::halfwords(512).byte(0));
        }
        TQ2_0 => {
            recipe.codes(blocks::TQ2_0.codes[0], Part::Words(0));
            // Each of the block's four tiles gets a copy.
            (0..4).for_each(|tile| recipe.scale(64, Section::halfwords(tile * tile_bytes + 512).byte(0)));
        }
        Q2_K => {
            recipe.codes(blocks::Q2_K.codes[0], Part::Words(0));
            for group in 0..16 {
                // A group of 16 columns has a byte with its scale and its minimum, and a tile has two groups.
                recipe.byte(group, Section::bytes(group / 2 * tile_bytes + 256 + group % 2 * ROWS).byte(0));
            }
            // Four tiles share out the rows' `d`, and the other four their `dmin`.
            let shares_from = |tile: usize| Section::halfwords(tile * tile_bytes + 320).scattered(tile_bytes).byte(0);
            recipe.scale(80, shares_from(0));
            recipe.negated_scale(82, shares_from(4));
        }
        Q4_0 | IQ4_NL => {
            recipe.codes(Array { at: 2, width: 4, run: 16 }, Part::Pairs);
            recipe.scale(0, Section::halfwords(512).byte(0));
        }
        Q4_1 => {
            recipe.codes(Array { at: 4, width: 4, run: 16 }, Part::Pairs);
            recipe.scale(0, Section::words(512).byte(0));
            recipe.scale(2, Section::words(512).byte(2));
        }
        MXFP4 => {
            recipe.codes(blocks::MXFP4.codes[0], Part::Pairs);
            recipe.byte(0, Section::bytes(512).byte(0));
        }
        NVFP4 => {
            recipe.codes(blocks::NVFP4.codes[0], Part::Words(0));
            // A row's word has the scales of the block's four groups, the even ones first.
            for (byte, group) in [0, 2, 1, 3].into_iter().enumerate() {
                recipe.byte(group, Section::words(1024).byte(byte));
            }
        }
        Q5_0 => {
            recipe.codes(Array { at: 6, width: 4, run: 16 }, Part::Words(0));
            recipe.codes(Array { at: 2, width: 1, run: 1 }, Part::Words(512));
            recipe.scale(0, Section::halfwords(640).byte(0));
        }
        Q5_1 => {
            recipe.codes(Array { at: 8, width: 4, run: 16 }, Part::Pairs);
            recipe.codes(Array { at: 4, width: 1, run: 1 }, Part::FifthBits(640));
            recipe.scale(0, Section::words(512).byte(0));
            recipe.scale(2, Section::words(512).byte(2));
        }
        Q8_0 => {
            recipe.codes(Array { at: 2, width: 8, run: 1 }, Part::BytePairs);
            recipe.scale(0, Section::halfwords(1024).byte(0));
        }
        Q3_K_WIDE => {
            let [low_bits, top_bits] = [0, 1].map(|part| blocks::Q3_K.codes[part]);
            recipe.codes(low_bits, Part::Words(0));
            // This is the tile of llama.cpp's Hexagon backend, which has the top bits inverted. The DSP flips them back.
            for column in 0..data_type.block_columns() {
                recipe.inverted_bit(top_bits.start(column), recipe.place_of(column, 1, Part::Words(256)));
            }
            // Its factors are stored plus 32.
            recipe.two_wide_scales(&blocks::Q3_K, -32, 384);
            recipe.keep(96..data_type.block_bytes());
        }
        Q4_K_WIDE => {
            recipe.codes(blocks::Q4_K.codes[0], Part::Pairs);
            recipe.wide_scale_and_min();
        }
        Q5_K_WIDE => {
            recipe.codes(blocks::Q5_K.codes[0], Part::Pairs);
            recipe.codes(blocks::Q5_K.codes[1], Part::FifthBits(640));
            recipe.wide_scale_and_min();
        }
        Q6_K_WIDE => {
            recipe.codes(blocks::Q6_K.codes[0], Part::Words(0));
            recipe.codes(blocks::Q6_K.codes[1], Part::Words(512));
            recipe.two_wide_scales(&blocks::Q6_K, 0, 768);
            recipe.keep(192..data_type.block_bytes());
        }
        _ => return None,
    }
    Some(recipe)
}

/// How a tile holds some bits of each column's code. A number is the part's offset in the tile; the others start it.
#[derive(Clone, Copy)]
enum Part {
    /// The order that `vrmpy` takes, and so the one for a new format. Each row has a word in every vector, and each byte of that
    /// has every fourth column, from its lowest bits up.
    Words(usize),
    /// A run of bytes for every two columns, with a nibble each.
    Pairs,
    /// A run of halfwords for every two columns, with a byte each.
    BytePairs,
    /// Four runs of bytes, which line up with `Pairs` once the DSP has turned both into words.
    FifthBits(usize),
}

impl Recipe {
    /// Moves an array that has a number for each column, to the same part of each of the block's tiles.
    fn codes(&mut self, from: Array, to: Part) {
        for column in 0..self.data_type.block_columns() {
            self.bits(from.start(column), from.width, self.place_of(column, from.width, to));
        }
    }

    /// Where a block's tiles have `width` bits of the code of one `column`, in each row. `part` says how that stretch of a
    /// tile is laid out, and at which byte it starts, unless that is 0.
    fn place_of(&self, column: usize, width: usize, part: Part) -> Place {
        let tile = column / self.tiles.columns() * self.tiles.bytes();
        let column = column % self.tiles.columns();
        match part {
            Part::Words(offset) => {
                // Each byte of a row's word has every fourth column, from its lowest bits up.
                // This is the bit among a row's words, counted as if they lay end to end. They are in fact a vector apart.
                let bit = Array { at: 0, width, run: 4 }.start(column);
                Section::words(tile + offset + bit / 32 * VECTOR_BYTES).bit(bit % 32)
            }
            // Every two columns have a byte for each row, or in the next case a halfword.
            Part::Pairs => Section::bytes(tile + column / 2 * ROWS).bit(column % 2 * 4),
            Part::BytePairs => Section::halfwords(tile + column / 2 * 2 * ROWS).byte(column % 2),
            // Each row has four bytes, 32 apart. They line up with those of `Pairs` once the DSP has turned both into words.
            Part::FifthBits(offset) => {
                Section::bytes(tile + offset + column % 8 / 2 * ROWS).bit(column / 8 * 2 + column % 2)
            }
        }
    }

    /// Multiplies out the scales of Q3_K or Q6_K, whose blocks end with their fp16, into two runs at `offset` in each tile.
    ///
    /// A block has 16 groups of 16 columns, so a tile has two. `bias` is added to each stored factor.
    fn two_wide_scales(&mut self, layout: &Layout, bias: i8, offset: usize) {
        for group in 0..16 {
            let formula = Formula { sign: 1.0, common: self.data_type.block_bytes() - 2, bias };
            let run = Section::halfwords(group / 2 * self.tiles.bytes() + offset + group % 2 * 2 * ROWS);
            self.product(formula, &factor_bits(layout, group), run.byte(0));
        }
    }

    /// Has the scales and minimums of Q4_K or Q5_K multiplied out into an fp16 each. A block starts with `d` at byte 0,
    /// `dmin` at byte 2, and 12 bytes of factors. A `Formula` is its sign, times the fp16 at byte `common`, times a factor
    /// to which `bias` is added. These factors are stored as they are, and need none.
    ///
    /// Each of a block's eight tiles has a word for each row after its 512 bytes of nibbles: the scale, and the negated
    /// minimum. Those are rounded, so the block's first 16 bytes are also kept apart, for reading back.
    fn wide_scale_and_min(&mut self) {
        for tile in 0..8 {
            let words = Section::words(tile * self.tiles.bytes() + 512);
            let [scale_bits, min_bits] = [false, true].map(|is_min| q4_k_factor(tile, is_min));
            self.product(Formula { sign: 1.0, common: 0, bias: 0 }, &scale_bits, words.byte(0));
            self.product(Formula { sign: -1.0, common: 2, bias: 0 }, &min_bits, words.byte(2));
        }
        self.keep(0..16);
    }
}
