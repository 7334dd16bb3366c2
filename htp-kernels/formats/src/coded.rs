//! Reads coded tiles, which hold 32 rows of 256 columns as base-3 digits, or *trits*, or as indices into a code book.
//!
//! Only the small books are cheap enough to [look up](crate::books) here. The host writes out the entries of the others as trits.
//!
//! A field of an i-quant is a *level* of up to three bits, and a bit for its sign or for IQ1's offset.

use crate::compact::{BLOCKS, common_between_tiles, tile};
use crate::unpack::{either, field, moved, nibble, repeat};
use crate::{ColumnOrder, FIELDS, Format, Register, Scales, Table, books};
use crate::{IQ1_M, IQ1_S, IQ2_S, IQ2_XS, IQ2_XXS, IQ3_S, IQ3_XXS, TQ1_0};
use fastrpc_idl::VECTOR_BYTES;
use fastrpc_idl::books::shelved::SHELF;
use fastrpc_idl::books::short_iq1::{CODED_PARTS, LOW_BYTE_VECTORS, NIBBLE_VECTOR};
use fastrpc_idl::books::{TRIT_VECTORS, TRITS_IN_BYTE};

/// The bit of a field that says its sign.
const SIGN: u32 = 3;
/// That which says that a weight of IQ1 is an eighth below its whole number, and not above.
const LOWERED: u32 = 2;
/// Multiplies a nibble's mask into that of both nibbles.
const BOTH_NIBBLES: u8 = 0x11;

/// In eighths.
const IQ1_VALUES: [i8; 16] = [-7, 1, 9, 0, -9, -1, 7, 0, 0, 0, 0, 0, 0, 0, 0, 0];
const IQ2_VALUES: [i8; 16] = [8, 25, 43, 0, 0, 0, 0, 0, -8, -25, -43, 0, 0, 0, 0, 0];
const IQ3_XXS_VALUES: [i8; 16] = [4, 12, 20, 28, 36, 44, 52, 62, -4, -12, -20, -28, -36, -44, -52, -62];
const IQ3_S_VALUES: [i8; 16] = [1, 3, 5, 7, 9, 11, 13, 15, -1, -3, -5, -7, -9, -11, -13, -15];

impl Coded for TQ1_0 {}

/// GGUF's own bytes of trits, and the fp16.
impl Format for TQ1_0 {
    const ZERO: u8 = 1;

    /// Vector `index` of the eight that hold the codes of a `block` of 32 columns in `tiles`, a byte for each weight. A code
    /// is 0, 1 or 2, stored as a base-3 digit, five to a byte. A tile has eight blocks, and keeps GGUF's order of those
    /// bytes and digits.
    #[inline(always)]
    fn fields<R: Register>(tiles: &[R], block: usize, index: usize) -> R {
        // The bytes come in stretches of eight vectors, four and one. Each has its columns' first digits, then the second,
        // and so on. `number` counts a tile's 64 vectors of fields. Five digits of eight vectors make 40, five of four 20,
        // and the last has four.
        let (vector, digit) = match block % BLOCKS * FIELDS + index {
            number @ ..40 => (number % 8, number / 8),
            number @ 40..60 => (8 + number % 4, (number - 40) / 4),
            number => (12, number - 60),
        };
        trit(tile::<Self, R>(tiles, block)[vector], digit)
    }

    #[inline(always)]
    fn scales<R: Register>(tiles: &[R], block: usize, _: usize) -> Scales<R> {
        Scales::without_min(Self::common(tiles, block).widen_halves()[0])
    }
}

impl Coded for IQ1_S {
    const FACTOR_BITS: u32 = 3;

    #[inline(always)]
    fn common<R: Register>(tiles: &[R], _: usize) -> R {
        doubled_high_halves(tiles[Self::VECTORS - 1])
    }
}

/// Blocks 0, 2 and 4 have the codes of [`fastrpc_idl::books::short_iq1`], and the others have trits.
impl Format for IQ1_S {
    const ZERO: u8 = 9;
    const FACTOR_FRACTION_BITS: u32 = 3;
    const ORDER: ColumnOrder = ColumnOrder::Transposed;
    // This format has so many other constants that loading the tables costs less than their registers would.
    const KEPT_TABLES: usize = 2;
    const VALUES: Option<[i8; 16]> = Some(IQ1_VALUES);

    /// Vector `index` of the eight that hold the IQ1_S fields of a `block` of 32 columns, from the tile in `tiles`. Each row has
    /// a word with four, which index `VALUES`. A field is 0, 1 or 2 for −1, 0 or 1, under a `LOWERED` bit that takes an eighth
    /// off, where otherwise one is added. A *coded* block has 12 bits for each entry of the code book, and the others have their
    /// levels as base-3 digits, or *trits*.
    #[inline(always)]
    fn fields<R: Register>(tiles: &[R], block: usize, index: usize) -> R {
        // This sets the `LOWERED` bit in both nibbles, as coded blocks need. Trits fill only the low one, but a mask of their own
        // would take a register, and dot products drop the high nibble for free.
        let lowered = |levels: R| levels | (Self::is_lowered(tiles, block) & R::splat_byte(BOTH_NIBBLES << LOWERED));
        // Blocks 0, 2 and 4 are coded. The trits of the others follow one another without gaps.
        let coded_before = block.div_ceil(2).min(CODED_PARTS.len());
        let from_trits = || nibble(lowered(Self::trits(tiles, block - coded_before, index)), 0);
        if !block.is_multiple_of(2) {
            return from_trits();
        }
        // This comes before the branch so that a block's fields share it, even where `block` is known only at run time.
        let entries = Self::entries(tiles, coded_before.min(CODED_PARTS.len() - 1));
        if coded_before == CODED_PARTS.len() {
            return from_trits();
        }
        nibble(lowered(two_of_eight_levels(entries, index)), index)
    }

    #[inline(always)]
    fn scales<R: Register>(tiles: &[R], block: usize, group: usize) -> Scales<R> {
        Self::scale(tiles, block, group)
    }
}

impl IQ1_S {
    /// A word of ones for each row whose weights in a block are [`LOWERED`].
    #[inline(always)]
    fn is_lowered<R: Register>(tiles: &[R], block: usize) -> R {
        // The factors leave the top bit of each nibble free. The blocks have those from the highest down.
        let at_top = repeat::<BLOCKS, R>(block, tiles[Self::VECTORS - 2], |words| words.shift_words_left(4));
        at_top.shift_words_right(31)
    }

    /// Decodes one of a tile's three blocks that are stored as codes of 12 bits: `number` 0, 1 or 2. Each row has four
    /// codes, one in each byte of its word, and each stands for an entry of the code book: eight levels of two bits. Gives
    /// the entries' first bytes and their second bytes.
    #[inline(always)]
    fn entries<R: Register>(tiles: &[R], number: usize) -> [R; 2] {
        const EVEN_BITS: u8 = 0x55;

        let low_bytes = tiles[LOW_BYTE_VECTORS + number];
        // The top nibbles of the codes. The first block has them beside the fp16, and the others share a vector.
        let nibbles = match number {
            0 => nibble(spread_low_nibbles(tiles[Self::VECTORS - 1]), 0),
            _ => nibble(tiles[NIBBLE_VECTOR], number - 1),
        };

        // A code stands for two bytes, and each of its eight levels is the sum of one bit of each. `short_iq1` defines them. The
        // nibble's top bit is the ninth of the index into `IQ1_SECONDS`. That is looked up first, as only the first two tables
        // that are used stay in registers. They are two of its four, and all the others are loaded at each use.
        let unflipped = books::IQ1_SECONDS.look_up(low_bytes, nibbles.shift_bytes_right(3));
        let first = low_bytes ^ nibbles.look_up_segment(&books::IQ1_FIRST_FLIPS, 0);
        let second = unflipped ^ nibbles.look_up_segment(&books::IQ1_SECOND_FLIPS, 0);

        // Alternate bits leave room for each sum's carry. An average has nine bits within, so it adds the odd ones and moves
        // them down.
        let first_even = first & R::splat_byte(EVEN_BITS);
        let second_even = second & R::splat_byte(EVEN_BITS);
        [first_even.add_bytes(second_even), (first ^ first_even).average_bytes(second ^ second_even)]
    }
}

/// Its last vector but one has two bits of each factor. The last has a halfword of third bits, and the fp16.
impl Coded for IQ1_M {
    const FACTOR_BITS: u32 = 3;

    #[inline(always)]
    fn common<R: Register>(tiles: &[R], _: usize) -> R {
        doubled_high_halves(tiles[Self::VECTORS - 1])
    }

    #[inline(always)]
    fn four_factors<R: Register>(tiles: &[R], _: usize, four: usize) -> R {
        let third_bits = spread_low_nibbles(tiles[Self::VECTORS - 1]);
        field(tiles[Self::VECTORS - 2], 2, four, 0) | moved(third_bits, four as u32, 2, 1 << 2)
    }
}

/// Trits, and a vector with a [`LOWERED`] bit for every eight columns.
impl Format for IQ1_M {
    const ZERO: u8 = 9;
    const GROUPS: usize = 2;
    const FACTOR_FRACTION_BITS: u32 = 3;
    const ORDER: ColumnOrder = ColumnOrder::Transposed;
    const VALUES: Option<[i8; 16]> = Some(IQ1_VALUES);

    /// Vector `index` of the eight that hold the IQ1_M fields of a `block` of 32 columns, from the tile in `tiles`. Each row has
    /// a word with four, which index `VALUES`. A field is 0, 1 or 2 for −1, 0 or 1, under a `LOWERED` bit that takes an eighth
    /// off, where otherwise one is added. The tile has the levels as base-3 digits, or *trits*, and then a vector with one such
    /// bit for every eight columns.
    #[inline(always)]
    fn fields<R: Register>(tiles: &[R], block: usize, index: usize) -> R {
        let levels = Self::trits(tiles, block, index);

        // A group is 16 columns, which is four vectors of fields. In `bits`, the low half of a row's word has a bit for each
        // group's first eight columns, and the high half one for the others. In a vector of fields, the same halves of the word
        // have those columns. So the exchange doubles each half's byte that has this group's bit, among those of eight groups.
        let group = 2 * block + index / 4;
        let bits = tiles[TRIT_VECTORS];
        let doubled = either(bits.exchange(bits, 1), group / 8);
        levels | moved(doubled, group as u32 % 8, LOWERED, 1 << LOWERED)
    }

    #[inline(always)]
    fn scales<R: Register>(tiles: &[R], block: usize, group: usize) -> Scales<R> {
        Self::scale(tiles, block, group)
    }
}

impl Coded for IQ2_XXS {}

/// For each block, a vector of indices and one of signs.
impl Format for IQ2_XXS {
    const ZERO: u8 = 43;
    const FACTOR_FRACTION_BITS: u32 = 3;
    const ORDER: ColumnOrder = ColumnOrder::Transposed;
    const VALUES: Option<[i8; 16]> = Some(IQ2_VALUES);

    /// A block has a vector of indices into the code book, each for eight columns, and then one of signs.
    #[inline(always)]
    fn fields<R: Register>(tiles: &[R], block: usize, index: usize) -> R {
        let entries = books::look_up(&books::IQ2_XXS, tiles[2 * block]);
        with_sign(two_of_eight_levels(entries, index), tiles[2 * block + 1], index)
    }

    #[inline(always)]
    fn scales<R: Register>(tiles: &[R], block: usize, group: usize) -> Scales<R> {
        Self::scale(tiles, block, group)
    }
}

impl Coded for IQ2_XS {}

/// As IQ2_XXS. After the blocks come two more bits of each index: its ninth, and the one that picks a second byte of its shelf.
impl Format for IQ2_XS {
    const ZERO: u8 = 43;
    const GROUPS: usize = 2;
    const FACTOR_FRACTION_BITS: u32 = 3;
    const ORDER: ColumnOrder = ColumnOrder::Transposed;
    const VALUES: Option<[i8; 16]> = Some(IQ2_VALUES);

    /// Vector `index` of the eight that hold the fields of a `block` of 32 columns in `tiles`, a byte for each weight. A
    /// field is a level from the code book, with its sign at bit 3. An index of nine bits gives an entry of two bytes,
    /// which are looked up apart. Each row has a word, with every fourth of the block's first 16 columns from column `index`
    /// on. Vectors 4 to 7 have the other 16 in the same way.
    ///
    /// The book is reordered so that each *shelf* of eight entries has at most two different second bytes. A tenth bit says
    /// which, so a second byte is looked up by the shelf and that bit, in a table a quarter as long.
    #[inline(always)]
    fn fields<R: Register>(tiles: &[R], block: usize, index: usize) -> R {
        /// The bits of a shelf's number that are in the index's low byte. The two more go above them.
        const SHELF_BITS: u32 = 8 - SHELF.ilog2();

        // A block has a vector of indices and then one of signs. After all blocks come the top bits: two of each byte
        // for a block, so that a vector serves four. `moved` takes the bit to move from, the bit to move to, and a mask.
        let indices = tiles[2 * block];
        let top_bits = tiles[2 * BLOCKS + block / 4];
        let ninth_bit = 2 * (block as u32 % 4);
        let shelves =
            indices.shift_bytes_right(SHELF.ilog2()) | moved(top_bits, ninth_bit, SHELF_BITS, 0b11 << SHELF_BITS);
        let first = books::IQ2_XS_FIRST.look_up(indices, moved(top_bits, ninth_bit, 0, 1));
        let second = books::in_segments(&books::IQ2_XS_SECOND, shelves);
        with_sign(two_of_eight_levels([first, second], index), tiles[2 * block + 1], index)
    }

    #[inline(always)]
    fn scales<R: Register>(tiles: &[R], block: usize, group: usize) -> Scales<R> {
        Self::scale(tiles, block, group)
    }
}

impl Coded for IQ2_S {}

/// Trits, and a vector of signs for each block.
impl Format for IQ2_S {
    const ZERO: u8 = 43;
    const GROUPS: usize = 2;
    const FACTOR_FRACTION_BITS: u32 = 3;
    const ORDER: ColumnOrder = ColumnOrder::Transposed;
    const VALUES: Option<[i8; 16]> = Some(IQ2_VALUES);

    /// The tile has all levels as base-3 digits, and then a vector of signs for each block.
    #[inline(always)]
    fn fields<R: Register>(tiles: &[R], block: usize, index: usize) -> R {
        let signs = tile::<Self, R>(tiles, block)[TRIT_VECTORS + block % BLOCKS];
        Self::trits(tiles, block, index) | nibble(two_signs(signs, index), index)
    }

    #[inline(always)]
    fn scales<R: Register>(tiles: &[R], block: usize, group: usize) -> Scales<R> {
        Self::scale(tiles, block, group)
    }
}

impl Coded for IQ3_XXS {}

/// For each block, two vectors of indices and one of signs.
impl Format for IQ3_XXS {
    const ZERO: u8 = 62;
    const FACTOR_FRACTION_BITS: u32 = 2;
    const ORDER: ColumnOrder = ColumnOrder::Transposed;
    const VALUES: Option<[i8; 16]> = Some(IQ3_XXS_VALUES);

    /// A block has two vectors of indices into the code book, each for four columns, and then one of signs.
    #[inline(always)]
    fn fields<R: Register>(tiles: &[R], block: usize, index: usize) -> R {
        let entries = books::look_up(&books::IQ3_XXS, tiles[3 * block + index / 4]);
        with_sign(entries[index / 2 % 2], tiles[3 * block + 2], index)
    }

    #[inline(always)]
    fn scales<R: Register>(tiles: &[R], block: usize, group: usize) -> Scales<R> {
        Self::scale(tiles, block, group)
    }
}

impl Coded for IQ3_S {}

/// A pair of blocks has four vectors of nibbles for the first, and two of indices and one of signs for the second. After all
/// pairs comes a vector of the indices' ninth bits.
impl Format for IQ3_S {
    const ZERO: u8 = 15;
    const ORDER: ColumnOrder = ColumnOrder::Transposed;
    const VALUES: Option<[i8; 16]> = Some(IQ3_S_VALUES);

    /// Vector `index` of the eight that hold the fields of a `block` of 32 columns in `tiles`, a byte for each weight. A
    /// field is a level of three bits, with its sign above it. Even blocks have theirs written out as nibbles. Odd ones
    /// have indices of nine bits into the code book, each for four columns.
    #[inline(always)]
    fn fields<R: Register>(tiles: &[R], block: usize, index: usize) -> R {
        /// Four vectors of nibbles for the first block of a pair; then two of indices, and one of signs, for the second.
        const PAIR_VECTORS: usize = 4 + 2 + 1;

        let pair = &tiles[block / 2 * PAIR_VECTORS..];
        if block.is_multiple_of(2) {
            return nibble(pair[index / 2], index);
        }
        // A vector of indices serves four of fields. Its ninth bits are one bit of each byte, in the vector after all the pairs.
        // Each odd block has two bits there, from bit `block - 1` on.
        let indices = pair[4 + index / 4];
        let ninth_bits = field(tiles[BLOCKS / 2 * PAIR_VECTORS], 1, block - 1 + index / 4, 0);
        let [first, second] = &books::IQ3_S;
        // An entry's two bytes have two levels each, in nibbles.
        let entries = [first.look_up(indices, ninth_bits), second.look_up(indices, ninth_bits)];
        with_sign(entries[index / 2 % 2], pair[6], index)
    }

    #[inline(always)]
    fn scales<R: Register>(tiles: &[R], block: usize, group: usize) -> Scales<R> {
        Self::scale(tiles, block, group)
    }
}

/// A format with coded tiles. They end in a vector of factors for each group, and then the *common* fp16 that those multiply.
trait Coded: Format {
    /// Bits in a stored factor `f`, which stands for `2f + 1`.
    const FACTOR_BITS: u32 = 4;

    /// A vector of a block's fields, from the trits that its tile starts with.
    #[inline(always)]
    fn trits<R: Register>(tiles: &[R], block: usize, index: usize) -> R {
        let number = block % BLOCKS * FIELDS + index;
        let vector = number / TRITS_IN_BYTE;
        let digit = number % TRITS_IN_BYTE;
        trit(tile::<Self, R>(tiles, block)[vector], digit)
    }

    /// The fp16 of a block's tile, in both halves of each row's word. It is the last vector, unless a tile ends half
    /// way through one. Then an iteration takes two tiles, whose fp16 share the vector between them.
    #[inline(always)]
    fn common<R: Register>(tiles: &[R], block: usize) -> R {
        match Self::TILES.bytes() % VECTOR_BYTES {
            0 => tiles[Self::VECTORS - 1],
            _ => common_between_tiles::<Self, R>(tiles, block),
        }
    }

    /// The factors of a block's tile from number `4 * four` on, in a byte each.
    #[inline(always)]
    fn four_factors<R: Register>(tiles: &[R], block: usize, four: usize) -> R {
        let last_vector = (Self::TILES.bytes() - 1) / VECTOR_BYTES;
        nibble(tile::<Self, R>(tiles, block)[last_vector - Self::GROUPS + four / 2], four)
    }

    /// [`Format::scales`]: the tile's common fp16, times what the factor of a block's group stands for.
    #[inline(always)]
    fn scale<R: Register>(tiles: &[R], block: usize, group: usize) -> Scales<R> {
        let number = block % BLOCKS * Self::GROUPS + group;
        let table = &const { odd_factors(Self::FACTOR_BITS, Self::FACTOR_FRACTION_BITS) };
        // Each widening parts even lanes from odd ones: four bytes become two and two fp16, and two of those one and one product.
        let two_factors = either(Self::four_factors(tiles, block, number / 4).look_up_halfwords(table), number / 2 % 2);
        Scales::without_min(either(two_factors.multiply_halves(Self::common(tiles, block)), number % 2))
    }
}

/// For each nibble, whose low `bits` are `f`: the fp16 of `(2f + 1) / 2^fraction_bits`.
const fn odd_factors(bits: u32, fraction_bits: u32) -> Table {
    const F16_FRACTION_BITS: u32 = 10;
    const F16_BIAS: u32 = 15;
    let mut halves = [0; 16];
    let mut nibble = 0;
    while nibble < halves.len() {
        let odd = 2 * (nibble as u32 % (1 << bits)) + 1;
        // The highest bit gives the exponent, and the bits below it go to the top of the fraction.
        let power = odd.ilog2();
        let fraction = (odd - (1 << power)) << (F16_FRACTION_BITS - power);
        halves[nibble] = ((F16_BIAS + power - fraction_bits) << F16_FRACTION_BITS | fraction) as u16;
        nibble += 1;
    }
    Table::of_halfwords(halves)
}

/// One base-3 `digit` of each byte, counted from the first.
///
/// A byte is a fraction of 256, so tripling it carries its first digit out and leaves the others.
#[inline(always)]
fn trit<R: Register>(bytes: R, digit: usize) -> R {
    let triple = |bytes: R| bytes.add_bytes(bytes).add_bytes(bytes);
    let fraction = repeat::<TRITS_IN_BYTE, R>(digit, bytes, triple);
    // The next carry would be 3x / 256, which is (x + x / 2) / 2 / 64. Averages find that without leaving the byte.
    fraction.average_bytes(fraction.average_bytes(R::zero())).shift_bytes_right(6)
}

/// The levels of field `index` and of its neighbour, in a nibble each, from the two bytes of a block's four entries of eight.
#[inline(always)]
fn two_of_eight_levels<R: Register>([first, second]: [R; 2], index: usize) -> R {
    // The entries are in the order 0, 2, 1, 3. So the exchange gives both bytes of 0 and 1, and both of 2 and 3.
    let sixteen_levels = first.exchange(second, 1)[index / 4];
    moved(sixteen_levels, index as u32 & 2, 0, 0b11 * BOTH_NIBBLES)
}

/// Field `index`, from the nibbles with its level and its neighbour's, and from the block's signs.
#[inline(always)]
fn with_sign<R: Register>(two_levels: R, signs: R, index: usize) -> R {
    nibble(two_levels | two_signs(signs, index), index)
}

/// The signs of a field and of its neighbour, each in the place that it has in their nibbles.
#[inline(always)]
fn two_signs<R: Register>(signs: R, index: usize) -> R {
    moved(signs, index as u32 / 2, SIGN, BOTH_NIBBLES << SIGN)
}

/// The high half of each word, in both its halves.
#[inline(always)]
fn doubled_high_halves<R: Register>(words: R) -> R {
    words.exchange(words, 2)[1]
}

/// Nibbles 0, 2, 1 and 3 of each word, at the bottom of its four bytes. What is above them is left over.
#[inline(always)]
fn spread_low_nibbles<R: Register>(words: R) -> R {
    words.exchange(words.shift_words_right(4), 2)[0]
}
