//! The recipes of coded tiles, which hold base-3 digits, or *trits*, or indices into a code book.
//!
//! A *run* is the columns of one index: eight, or four in IQ3. An *octet* is the eight columns whose signs GGUF keeps together. A
//! *part* is 32 columns, which the DSP unpacks as eight vectors of *fields*.

use super::derivations::{Indices, OCTETS, Parities, Recoded, Trits};
use crate::DataType::{self, *};
use crate::tiling::recipe::Recipe;
use crate::tiling::section::{Place, Section};
use fastrpc_idl::VECTOR_BYTES;
use fastrpc_idl::books::shelved::{self, SHELF};
use fastrpc_idl::books::{self, TRIT_VECTORS, short_iq1};
use std::array::from_fn;

const PARTS: usize = 8;
const ALL_PARTS: [usize; PARTS] = [0, 1, 2, 3, 4, 5, 6, 7];

/// For each byte of a word, which of four things it has, if the DSP takes the even bytes first. It is its own inverse.
const EVEN_FIRST: [usize; 4] = [0, 2, 1, 3];

/// The recipe that says where each bit of a type's GGUF block goes, if the type has *coded* tiles. Those hold base-3
/// digits, or indices into a code book.
pub(super) fn recipe(data_type: DataType) -> Option<Recipe> {
    let describe: fn(&mut Recipe) = match data_type {
        TQ1_0 => tq1_0,
        IQ1_S => iq1_s,
        IQ1_M => iq1_m,
        IQ2_XXS => iq2_xxs,
        IQ2_XS => iq2_xs,
        IQ2_S => iq2_s,
        IQ3_XXS => iq3_xxs,
        IQ3_S => iq3_s,
        _ => return None,
    };
    let mut recipe = Recipe::new(data_type);
    describe(&mut recipe);
    Some(recipe)
}

/// Writes the recipe of TQ1_0. A block has 52 bytes of trits, and its fp16.
fn tq1_0(recipe: &mut Recipe) {
    recipe.leading_vectors(0, TRIT_VECTORS);
    recipe.last_scale(4 * TRIT_VECTORS);
}

/// Writes the recipe of IQ1_S. Each *run* of eight columns has an index into the code book, and a *part* is four runs.
///
/// A GGUF block has its fp16, the low bytes of the 32 indices, and from byte 34 on a halfword for each part, whose first
/// bit `halfword` gives. That has the top three bits of four indices, a factor of three bits, and the bit that lowers the
/// part's weights by an eighth.
///
/// A tile has five parts' entries as base-3 digits, and the others' as codes of 12 bits. `derive` puts those codes after
/// the block, in a halfword each, in the order 0, 2, 1, 3 of each part's runs, as the DSP takes the even bytes first. The
/// tile ends with a vector of factors, and the fp16.
fn iq1_s(recipe: &mut Recipe) {
    let halfword = |part: usize| 8 * 34 + 16 * part;
    let indices = Indices::new(&books::IQ1, 32, |run| (2 + run, halfword(run / 4) + run % 4 * 3));
    let last = recipe.last_vector();

    recipe.trits(indices.clone(), &short_iq1::TRIT_PARTS);

    // The other parts have a vector of their codes' low bytes, and half a vector of top nibbles.
    let runs = short_iq1::CODED_PARTS.into_iter().flat_map(|part| EVEN_FIRST.map(|run| 4 * part + run));
    let codes = recipe.derive(Recoded::new(indices, runs, 0..1 << short_iq1::BITS, short_iq1::entry));
    for (number, byte) in (0..short_iq1::CODED_PARTS.len()).flat_map(|number| (0..4).map(move |byte| (number, byte))) {
        let code = codes + 2 * (4 * number + byte);
        // The first coded part has its top nibbles in the last vector, beside the fp16. The other two share a vector.
        // The DSP spreads the first's nibbles 0, 2, 1 and 3 over a word's bytes, so here they go back into the runs' order.
        let nibble = match number {
            0 => Section::vector(last).bit(4 * EVEN_FIRST[byte]),
            _ => Section::vector(short_iq1::NIBBLE_VECTOR).byte(byte).plus(4 * (number - 1)),
        };
        recipe.byte(code, Section::vector(short_iq1::LOW_BYTE_VECTORS + number).byte(byte));
        recipe.bits(8 * (code + 1), 4, nibble);
    }

    // The factors leave the top bit of each nibble free. The parts' lowering bits take those, from the highest down,
    // since the DSP shifts a word left by a nibble for each part, and then reads its sign.
    recipe.factors(PARTS, 3, |part| halfword(part) + 12);
    (0..PARTS).for_each(|part| recipe.bit(halfword(part) + 15, Section::vector(last - 1).bit(31 - 4 * part)));
    recipe.scale(0, Section::vector(last).byte(2));
}

/// Writes the recipe of IQ1_M. Each *run* of eight columns has an index into the code book.
///
/// A GGUF block has the low bytes of the 32 indices. From byte 32 on, each run has a nibble with its index's top three
/// bits, and the bit that lowers its weights by an eighth. From byte 48 on come four halfwords, each with four factors of
/// three bits and a nibble of the fp16. `nibble` and `halfword` give the first bit of each.
///
/// A tile has the entries as base-3 digits, a vector of the lowering bits, the factors, and the fp16 in the high half of
/// the last word.
fn iq1_m(recipe: &mut Recipe) {
    let nibble = |run: usize| 8 * 32 + 4 * run;
    let halfword = |index: usize| 8 * 48 + 16 * index;
    let last = recipe.last_vector();

    recipe.trits(Indices::new(&books::IQ1, 32, |run| (run, nibble(run))), &ALL_PARTS);
    // The lowering bits of even runs go to the low half of a row's word, and those of odd runs to the high half.
    (0..32).for_each(|run| recipe.bit(nibble(run) + 3, Section::vector(TRIT_VECTORS).bit(run % 2 * 16 + run / 2)));

    // Two bits of each factor fill a vector, and the third bits half of the last. Each `four` factors go in the order 0, 2, 1, 3,
    // since the DSP takes the even bytes first.
    for (four, byte) in (0..4).flat_map(|four| (0..4).map(move |byte| (four, byte))) {
        let factor = halfword(four) + 3 * EVEN_FIRST[byte];
        recipe.bits(factor, 2, Section::vector(last - 1).byte(byte).plus(2 * four));
        recipe.bit(factor + 2, Section::vector(last).bit(4 * EVEN_FIRST[byte] + four));
    }
    recipe.scattered_scale(|bit| halfword(bit / 4) + 12 + bit % 4, Section::vector(last).byte(2));
}

/// Writes the recipe of IQ2_XXS. Each *run*, or octet, of eight columns has an index into the code book, and a *part* is
/// four runs.
///
/// A GGUF block has its fp16, and two words for each part. The first has four indices. The second, whose first bit
/// `second_word` gives, has seven signs for each run and then a factor of four bits. The eighth sign is the parity of the
/// seven.
///
/// A tile has two vectors for each part: its indices in the order 0, 2, 1, 3, as the DSP takes the even bytes first, and all
/// its signs. Then come the factors and the fp16.
fn iq2_xxs(recipe: &mut Recipe) {
    let second_word = |part: usize| 8 * (6 + 8 * part);
    let sign_of = recipe.signs_with_parities(|octet| second_word(octet / 4) + octet % 4 * 7);
    for part in 0..PARTS {
        for (byte, run) in EVEN_FIRST.into_iter().enumerate() {
            recipe.byte(2 + 8 * part + run, Section::vector(2 * part).byte(byte));
        }
        recipe.signs(part, &sign_of, 2 * part + 1);
    }
    // These are the count of the factors, one for each part, and their bits.
    recipe.factors(PARTS, 4, |part| second_word(part) + 28);
    recipe.last_scale(0);
}

/// Writes the recipe of IQ2_XS. Each *run* of eight columns has an index into the code book, and a *part* is four runs.
///
/// A GGUF block has its fp16, and a halfword for each run with an index of nine bits and seven signs. The eighth sign is
/// their parity. From byte 66 on come 16 factors of four bits.
///
/// A tile has codes of ten bits in place of the indices. Each part has a vector of their low bytes, in the order 0, 2, 1,
/// 3, and one of signs. Then come two vectors of the codes' top two bits, the factors, and the fp16.
fn iq2_xs(recipe: &mut Recipe) {
    let halfword = |run: usize| 8 * (2 + 2 * run);
    let sign_of = recipe.signs_with_parities(|run| halfword(run) + 9);

    // The DSP's book is reordered so that each shelf of eight entries has at most two different high bytes. A code is an index
    // into that book, under a bit that is set if the entry's high byte is not that of its shelf's first.
    let book = &shelved::BOOK;
    let is_second = |index: usize| book[index] >> 8 != book[index / SHELF * SHELF] >> 8;
    let all_codes = (0..book.len()).map(|index| (index + book.len() * usize::from(is_second(index))) as u16);
    let entry_of = |code: u16| shelved::BOOK[usize::from(code) % shelved::BOOK.len()];
    let indices = Indices::new(&books::IQ2_XS, 32, |run| (2 + 2 * run, halfword(run) + 8));
    let codes = recipe.derive(Recoded::new(indices, 0..32, all_codes, entry_of));

    for part in 0..PARTS {
        for (byte, run) in EVEN_FIRST.into_iter().enumerate() {
            let code = codes + 2 * (4 * part + run);
            recipe.byte(code, Section::vector(2 * part).byte(byte));
            recipe.bits(8 * (code + 1), 2, Section::vector(2 * PARTS + part / 4).byte(byte).plus(part % 4 * 2));
        }
        recipe.signs(part, &sign_of, 2 * part + 1);
    }
    // These are the count of the factors, two for each part, and their bits.
    recipe.factors(2 * PARTS, 4, |group| 8 * 66 + 4 * group);
    recipe.last_scale(0);
}

/// Writes the recipe of IQ2_S. A block has its fp16, the low bytes of 32 indices, a sign for each column, two top bits for each
/// index, and 16 factors.
///
/// A tile has the entries as trits, a vector of signs for each part, the factors of four bits, and the fp16.
fn iq2_s(recipe: &mut Recipe) {
    recipe.trits(Indices::new(&books::IQ2_S, 32, |run| (2 + run, 8 * 66 + 2 * run)), &ALL_PARTS);
    (0..PARTS).for_each(|part| recipe.signs(part, |column| 8 * 34 + column, TRIT_VECTORS + part));
    recipe.factors(2 * PARTS, 4, |group| 8 * 74 + 4 * group);
    recipe.scale_between_tiles(0);
}

/// Writes the recipe of IQ3_XXS. Each *run* of four columns has an index into the code book, and a *part* is 32 columns.
///
/// A GGUF block has its fp16, the 64 indices, and from byte 66 on a word for each part, whose first bit `word` gives. That
/// has seven signs for each octet of columns, and then a factor of four bits. The eighth sign is the parity of the seven.
///
/// A tile has two vectors of indices and one of signs for each part, then the factors, and the fp16.
fn iq3_xxs(recipe: &mut Recipe) {
    let word = |part: usize| 8 * (66 + 4 * part);
    let sign_of = recipe.signs_with_parities(|octet| word(octet / 4) + octet % 4 * 7);
    for part in 0..PARTS {
        (0..8).for_each(|run| recipe.byte(2 + 8 * part + run, Section::vector(3 * part + run / 4).byte(run % 4)));
        recipe.signs(part, &sign_of, 3 * part + 2);
    }
    recipe.factors(PARTS, 4, |part| word(part) + 28);
    recipe.last_scale(0);
}

/// Writes the recipe of IQ3_S. Each *run* of four columns has an index into the code book, and a *part* is 32 columns.
///
/// A GGUF block has its fp16 and the low bytes of the 64 indices. Their ninth bits start at byte 66, a sign for each column
/// at byte 74, and eight factors of four bits at byte 106.
///
/// A tile has seven vectors for each two parts. Then come a vector of the odd parts' ninth bits, the factors, and the fp16.
///
/// An index costs the DSP many look-ups, and an entry that is written out takes more room. So half of the parts have each form.
/// The DSP unpacks a part as eight vectors, its *fields*, each of which has a byte for four columns of every row.
fn iq3_s(recipe: &mut Recipe) {
    /// Four of nibbles for an even part, and two of indices and one of signs for the next.
    const PAIR_VECTORS: usize = 4 + 2 + 1;
    const LEVEL_BITS: usize = 3;
    let ninth_bit = |run: usize| 8 * 66 + run;
    let sign_of = |column: usize| 8 * 74 + column;

    // The entries of the even parts are written out, so each is its own code.
    let indices = Indices::new(&books::IQ3_S, 64, |run| (2 + run, ninth_bit(run)));
    let even_runs = (0..64).filter(|run| run / 8 % 2 == 0);
    let entries = recipe.derive(Recoded::new(indices, even_runs, books::IQ3_S, |entry| entry));

    for pair in 0..PARTS / 2 {
        let first = pair * PAIR_VECTORS;
        for column in 0..32 {
            // An entry is two bytes, and has the levels of four columns. A column's nibble is its level, with its sign above.
            let entry = entries + 2 * (8 * pair + column / 4);
            let (field, byte) = field_and_byte(column);
            let nibble = Section::vector(first + field / 2).byte(byte).plus(field % 2 * 4);
            recipe.bits(8 * entry + column % 4 * LEVEL_BITS, LEVEL_BITS, nibble);
            recipe.bit(sign_of(64 * pair + column), nibble.plus(LEVEL_BITS));
        }

        // The odd part keeps GGUF's eight indices, four to a vector.
        let odd_part = 2 * pair + 1;
        for (half, byte) in (0..2).flat_map(|half| (0..4).map(move |byte| (half, byte))) {
            let run = 8 * odd_part + 4 * half + byte;
            recipe.byte(2 + run, Section::vector(first + 4 + half).byte(byte));
            recipe.bit(ninth_bit(run), Section::vector(PARTS / 2 * PAIR_VECTORS).byte(byte).plus(2 * pair + half));
        }
        recipe.signs(odd_part, sign_of, first + 6);
    }
    recipe.factors(PARTS, 4, |part| 8 * 106 + 4 * part);
    recipe.last_scale(0);
}

/// Of a part's eight fields, the one that has one of its columns; and the byte there.
fn field_and_byte(column: usize) -> (usize, usize) {
    (column / 16 * 4 + column % 4, column % 16 / 4)
}

/// The place of a column's sign in the vector of its part's. Those of neighbouring fields are a nibble apart.
fn sign_place(vector: usize, column: usize) -> Place {
    let (field, byte) = field_and_byte(column);
    Section::vector(vector).byte(byte).plus(field % 2 * 4 + field / 2)
}

impl Recipe {
    /// The number of the vector in which a tile ends.
    fn last_vector(&self) -> usize {
        (self.tiles.bytes() - 1) / VECTOR_BYTES
    }

    /// Fills a tile's first `vectors` with the block's words from byte `first` on.
    fn leading_vectors(&mut self, first: usize, vectors: usize) {
        (0..4 * vectors).for_each(|byte| self.byte(first + byte, Section::vector(byte / 4).byte(byte % 4)));
    }

    /// Starts a tile with the entries of some parts, as trits.
    fn trits(&mut self, indices: Indices, parts: &'static [usize]) {
        let trits = Trits { indices, parts };
        let vectors = trits.vectors();
        let first = self.derive(trits);
        self.leading_vectors(first, vectors);
    }

    /// For a block that has seven signs of each octet, from the bit `first_sign` gives. Derives the eighth, which is their parity,
    /// and gives the bit of any column's sign.
    fn signs_with_parities<F: Fn(usize) -> usize>(&mut self, first_sign: F) -> impl Fn(usize) -> usize + use<F> {
        let parities = self.derive(Parities { first_signs: from_fn::<_, OCTETS, _>(&first_sign) });
        move |column| if column % 8 == 7 { 8 * parities + column / 8 } else { first_sign(column / 8) + column % 8 }
    }

    /// Moves a part's signs to a vector. `sign_of` gives the bit for each of the block's columns.
    fn signs(&mut self, part: usize, sign_of: impl Fn(usize) -> usize, vector: usize) {
        (0..32).for_each(|column| self.bit(sign_of(32 * part + column), sign_place(vector, column)));
    }

    /// Moves `count` of a block's scale factors, of `width` bits, to a nibble each in the vectors just before the tile's
    /// last. `start` gives each one's first bit in the GGUF block.
    fn factors(&mut self, count: usize, width: usize, start: impl Fn(usize) -> usize) {
        // A row's word has eight nibbles. Of each eight factors, the first four take the low ones of its bytes.
        // Each four go in the order 0, 2, 1, 3, since the DSP takes the even bytes first.
        let first_vector = self.last_vector() - count / 8;
        for factor in 0..count {
            let byte = Section::vector(first_vector + factor / 8).byte(EVEN_FIRST[factor % 4]);
            self.bits(start(factor), width, byte.plus(factor / 4 % 2 * 4));
        }
    }

    /// Moves the fp16 at byte `from` to both halves of the last vector's words.
    fn last_scale(&mut self, from: usize) {
        let last = Section::vector(self.last_vector());
        self.scale(from, last.byte(0));
        self.scale(from, last.byte(2));
    }
}
