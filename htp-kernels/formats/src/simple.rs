//! Reads simple tiles, in which the codes come first and then their scales. Wide tiles are of this kind too.

use crate::unpack::{HALF_VECTOR, INTERLEAVE_HALFWORDS, ReadTiles, by_rows, doubled_runs, field, nibble, widened_runs};
use crate::{ColumnOrder, Format, Register, Scales, Table};
use crate::{IQ4_NL, MXFP4, NVFP4, Q1_0, Q2_0, Q2_K, Q3_K_WIDE, Q4_0, Q4_1, Q5_0, Q5_1, Q6_K_WIDE, Q8_0};
use fastrpc_idl::{TileFormat, VECTOR_BYTES};

/// What the fields of IQ4_NL and IQ4_XS stand for.
pub const IQ4_VALUES: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];
/// Twice each E2M1 float, which makes them whole. The scales are halved to match.
pub const FP4_VALUES: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];

/// A tile has four blocks, of a vector each.
impl Format for Q1_0 {
    const ZERO: u8 = 1;

    /// A tile has a vector for each of four blocks, and bit `index` of each of its bytes is a weight.
    #[inline(always)]
    fn fields<R: Register>(tiles: &[R], block: usize, index: usize) -> R {
        // Doubled, a bit is one below `ZERO` or one above.
        field(Self::vector(tiles, block / 4, block % 4), 1, index, 1)
    }

    #[inline(always)]
    fn scales<R: Register>(tiles: &[R], block: usize, _: usize) -> Scales<R> {
        trailing_scale(tiles, block / 4)
    }
}

/// A tile has two blocks, of two vectors each.
impl Format for Q2_0 {
    const ZERO: u8 = 1;
    const LARGEST_CODE: u8 = 2;

    /// A tile has two vectors for each of two blocks. Each of their bytes has four codes of two bits.
    #[inline(always)]
    fn fields<R: Register>(tiles: &[R], block: usize, index: usize) -> R {
        field(Self::vector(tiles, block / 2, block % 2 * 2 + index / 4), 2, index, 0)
    }

    #[inline(always)]
    fn scales<R: Register>(tiles: &[R], block: usize, _: usize) -> Scales<R> {
        trailing_scale(tiles, block / 2)
    }
}

/// An iteration takes the eight tiles of one GGUF block.
impl Format for Q2_K {
    const LARGEST_CODE: u8 = 3;
    const MINS: bool = true;
    const GROUPS: usize = 2;

    /// A tile is one block, and starts with two vectors. Each of their bytes has four codes of two bits.
    #[inline(always)]
    fn fields<R: Register>(tiles: &[R], block: usize, index: usize) -> R {
        field(Self::vector(tiles, block, index / 4), 2, index, 0)
    }

    /// Q2_K's scale, as a qfloat, and its minimum, in fp32, for each of the 32 rows. They are those of tile `block` of the
    /// `tiles`, and `group` is 0 for its first 16 columns or 1 for the others. Each is a 4-bit factor times an fp16 that all
    /// eight tiles share.
    #[inline(always)]
    fn scales<R: Register>(tiles: &[R], block: usize, group: usize) -> Scales<R> {
        /// Where a tile has a byte for each group and row: the scale's factor in the low nibble, and the minimum's above.
        const FACTORS: usize = 256;
        /// Where it has its eighth of the fp16 that those multiply, which are two for each row.
        const SHARE: usize = 320;
        const SHARE_BYTES: usize = VECTOR_BYTES / 8;

        // An iteration takes eight tiles. Their shares make one vector: the scales' fp16 for all 32 rows, and then the minimums'.
        // Each share enters at the top of the vector, and pushes the earlier ones down.
        let push_share = |shares: R, tile| shares.align(Self::bytes(tiles, tile, SHARE, SHARE_BYTES), SHARE_BYTES);
        let [common_scale, common_min] = doubled_runs([0, 1, 2, 3, 4, 5, 6, 7].into_iter().fold(R::zero(), push_share));

        // Each group's byte goes to the bottom of its own half of the row's word.
        let factors = Self::bytes(tiles, block, FACTORS, 2 * TileFormat::ROWS).shuffle_bytes().shuffle_halfwords();
        let times_low_nibble = |common: R, nibbles: R| {
            (nibbles & R::splat_halfword(0xf)).halfwords_to_halves().multiply_halves(common)[group]
        };
        let scale = times_low_nibble(common_scale, factors);
        let min = times_low_nibble(common_min, factors.shift_bytes_right(4));
        Scales::with_min([scale, min])
    }
}

/// Two vectors of low bits, one of inverted top bits, and one of scales.
impl Format for Q3_K_WIDE {
    const ZERO: u8 = 4;
    const GROUPS: usize = 2;

    /// A code has two low bits, from the tile's first two vectors, and a top bit, which its third vector has inverted.
    #[inline(always)]
    fn fields<R: Register>(tiles: &[R], block: usize, index: usize) -> R {
        let top_bits = Self::vector(tiles, block, 2) ^ R::splat_byte(0xff);
        field(Self::vector(tiles, block, index / 4), 2, index, 0) | field(top_bits, 1, index, 2)
    }

    /// The tile's fourth vector has an fp16 for each row for the first 16 columns, and then the same for the others.
    #[inline(always)]
    fn scales<R: Register>(tiles: &[R], block: usize, group: usize) -> Scales<R> {
        Scales::without_min(widened_runs(Self::vector(tiles, block, 3))[group])
    }
}

/// Four vectors of nibbles, and half a vector of scales.
impl Format for Q4_0 {
    const ZERO: u8 = 8;
    const ORDER: ColumnOrder = ColumnOrder::StraddlingNibbles;

    /// A tile has four vectors of nibbles. Each is rearranged into a word for each row, and gives two vectors of fields.
    #[inline(always)]
    fn fields<R: Register>(tiles: &[R], block: usize, index: usize) -> R {
        let vectors = [0, 1, 2, 3].map(|vector| straddling(tiles, block, vector));
        nibble(exchanged_by_rows(vectors, index / 2), index)
    }

    #[inline(always)]
    fn scales<R: Register>(tiles: &[R], block: usize, _: usize) -> Scales<R> {
        trailing_scale(tiles, block)
    }
}

/// Laid out as Q4_0.
impl Format for IQ4_NL {
    const ZERO: u8 = 128;
    const ORDER: ColumnOrder = Q4_0::ORDER;
    const VALUES: Option<[i8; 16]> = Some(IQ4_VALUES);

    #[inline(always)]
    fn fields<R: Register>(tiles: &[R], block: usize, index: usize) -> R {
        Q4_0::fields(tiles, block, index)
    }

    #[inline(always)]
    fn scales<R: Register>(tiles: &[R], block: usize, _: usize) -> Scales<R> {
        trailing_scale(tiles, block)
    }
}

/// Four vectors of nibbles, and one of scales with minimums.
impl Format for Q4_1 {
    const LARGEST_CODE: u8 = 15;
    const MINS: bool = true;
    const ORDER: ColumnOrder = ColumnOrder::ExchangedNibbles;

    #[inline(always)]
    fn pairs<R: Register>(tiles: &[R], block: usize, index: usize) -> R {
        exchanged_by_rows([0, 1, 2, 3].map(|vector| Self::vector(tiles, block, vector)), index)
    }

    #[inline(always)]
    fn fields<R: Register>(tiles: &[R], block: usize, index: usize) -> R {
        nibble(Self::pairs(tiles, block, index / 2), index)
    }

    /// After its four vectors of nibbles, a tile has a word for each row: the scale and the minimum, in fp16.
    #[inline(always)]
    fn scales<R: Register>(tiles: &[R], block: usize, _: usize) -> Scales<R> {
        Scales::with_min(Self::vector(tiles, block, 4).widen_halves())
    }
}

/// Four vectors of nibbles, and a run of exponents.
impl Format for MXFP4 {
    const ZERO: u8 = 12;
    const ORDER: ColumnOrder = ColumnOrder::Nibbles;
    const VALUES: Option<[i8; 16]> = Some(FP4_VALUES);

    #[inline(always)]
    fn fields<R: Register>(tiles: &[R], block: usize, index: usize) -> R {
        nibble(by_rows(Self::vector(tiles, block, index / 2)), index)
    }

    /// MXFP4's scale for each of the 32 rows of tile `block` in `tiles`, as a qfloat. It is a power of two, stored as an
    /// E8M0 byte. It is halved here, because the format's values are doubled to make them whole numbers.
    #[inline(always)]
    fn scales<R: Register>(tiles: &[R], block: usize, _: usize) -> Scales<R> {
        const F32_FRACTION_BITS: u32 = f32::MANTISSA_DIGITS - 1;

        // An E8M0 is the exponent of an fp32. One less halves it, and the two smallest powers then come out as 0.
        // The rows' exponents follow a tile's four vectors of nibbles. Each goes to the bottom of its row's word.
        let exponent = by_rows(Self::bytes(tiles, block, 4 * VECTOR_BYTES, TileFormat::ROWS)) & R::splat_word(0xff);
        let halved = exponent.subtract_words(R::splat_word(1)).max_words(R::zero());
        // Adding zero makes it a qfloat.
        Scales::without_min(halved.shift_words_left(F32_FRACTION_BITS).add_floats(R::zero()))
    }
}

/// An iteration takes one tile: four vectors of nibbles for each of two blocks, and a vector of E4M3 scales. The even bytes
/// of that serve the first block.
impl Format for NVFP4 {
    const ZERO: u8 = 12;
    const GROUPS: usize = 2;
    const VALUES: Option<[i8; 16]> = Some(FP4_VALUES);

    #[inline(always)]
    fn fields<R: Register>(tiles: &[R], block: usize, index: usize) -> R {
        nibble(tiles[4 * block + index / 2], index)
    }

    /// NVFP4's scale for each of the 32 rows, as a qfloat. `tiles` is one tile with two blocks of 32 columns, and each
    /// `block` has two groups of 16. A scale is stored as an E4M3 byte. It is halved here, because the format's values are
    /// doubled to make them whole numbers.
    #[inline(always)]
    fn scales<R: Register>(tiles: &[R], block: usize, group: usize) -> Scales<R> {
        /// ggml takes this NaN for zero, and ignores the sign of any other byte.
        const NAN: u8 = 0x7f;
        const MAGNITUDE: u8 = 0x7f;
        static NAN_ALONE: Table = {
            let mut entries = [0; VECTOR_BYTES];
            entries[NAN as usize] = NAN;
            Table::of_segments(entries)
        };
        /// An fp16 has ten bits of fraction, and an E4M3 three.
        const EXTRA_FRACTION_BITS: u32 = 10 - 3;
        /// With biases of 15 and 7, the bits as an fp16 are a 256th of the value. Doubled `FP4_VALUES` need half of it.
        const F16_OF_128: u16 = 0x5800;

        let bytes = tiles[8]; // The scales follow both blocks' nibbles.
        // The table has the NaN as its own entry and zeros elsewhere, so the exclusive or clears just that byte.
        let without_nans = bytes ^ bytes.look_up_segment(&NAN_ALONE, NAN as usize / Table::SEGMENT);
        let magnitudes = without_nans & R::splat_byte(MAGNITUDE);
        // The even bytes are the first block's, and the odd ones the second's. Each half of a word then has one group's scale.
        let halves = magnitudes.widen_bytes()[block].shift_words_left(EXTRA_FRACTION_BITS);
        Scales::without_min(halves.multiply_halves(R::splat_halfword(F16_OF_128))[group])
    }
}

/// Four vectors of nibbles, one of fifth bits, and half a vector of scales.
impl Format for Q5_0 {
    const ZERO: u8 = 16;

    /// A code has a nibble from the tile's first four vectors, and above it one bit from the fifth.
    #[inline(always)]
    fn fields<R: Register>(tiles: &[R], block: usize, index: usize) -> R {
        let nibbles = nibble(Self::vector(tiles, block, index / 2), index);
        let fifth_bits = field(Self::vector(tiles, block, 4), 1, index, 4);
        nibbles | fifth_bits
    }

    #[inline(always)]
    fn scales<R: Register>(tiles: &[R], block: usize, _: usize) -> Scales<R> {
        trailing_scale(tiles, block)
    }
}

/// Four vectors of nibbles, one of scales with minimums, and one of fifth bits.
impl Format for Q5_1 {
    const LARGEST_CODE: u8 = 31;
    const MINS: bool = true;
    const ORDER: ColumnOrder = ColumnOrder::Nibbles;

    /// A code has a nibble from the tile's first four vectors, and above it one bit from the sixth.
    #[inline(always)]
    fn fields<R: Register>(tiles: &[R], block: usize, index: usize) -> R {
        let nibbles = nibble(by_rows(Self::vector(tiles, block, index / 2)), index);
        let fifth_bits = field(by_rows(Self::vector(tiles, block, 5)), 1, index, 4);
        nibbles | fifth_bits
    }

    /// After its four vectors of nibbles, a tile has a word for each row: the scale and the minimum, in fp16.
    #[inline(always)]
    fn scales<R: Register>(tiles: &[R], block: usize, _: usize) -> Scales<R> {
        Scales::with_min(Self::vector(tiles, block, 4).widen_halves())
    }
}

/// Four vectors of nibbles, two of top bits, and one of scales.
impl Format for Q6_K_WIDE {
    const ZERO: u8 = 32;
    const GROUPS: usize = 2;

    /// Vector `index` of the eight that hold the 6-bit codes of a `block` of 32 columns in `tiles`, a byte for each weight.
    /// A code is a nibble with two more bits above it, which the tile keeps apart.
    #[inline(always)]
    fn fields<R: Register>(tiles: &[R], block: usize, index: usize) -> R {
        let nibbles = nibble(Self::vector(tiles, block, index / 2), index);
        // After the four vectors of nibbles come two of top bits. A byte of those has two bits for each of four fields.
        let top_bits = Self::vector(tiles, block, 4 + index / 4);
        match index % 4 {
            // A byte's last two bits need no mask, and one instruction moves them up to bit 4 and adds them.
            3 => nibbles.add_shifted_words(top_bits.shift_bytes_right(6), 4),
            // The others are the two bits with that `index` in the byte, moved to bit 4.
            _ => nibbles | field(top_bits, 2, index, 4),
        }
    }

    /// The tile's seventh vector has an fp16 for each row for the first 16 columns, and then the same for the others.
    #[inline(always)]
    fn scales<R: Register>(tiles: &[R], block: usize, group: usize) -> Scales<R> {
        Scales::without_min(widened_runs(Self::vector(tiles, block, 6))[group])
    }
}

/// Eight vectors of signed bytes, each two runs of a halfword with two columns; and half a vector of scales.
impl Format for Q8_0 {
    const ZERO: u8 = 128;
    const ORDER: ColumnOrder = ColumnOrder::StraddlingBytes;

    /// Vector `index` of the eight that hold the Q8_0 codes of a `block` of 32 columns in `tiles`, a byte for each weight.
    /// There are two tiles of one block each: eight vectors of signed bytes, and half a vector of scales. The columns
    /// come out in the format's `ORDER`, which takes the fewest shuffles.
    #[inline(always)]
    fn fields<R: Register>(tiles: &[R], block: usize, index: usize) -> R {
        // Flipping a byte's sign adds 128 to it.
        let unsigned = |bytes: R| bytes ^ R::splat_byte(Self::ZERO);
        let vector = |index| unsigned(straddling(tiles, block, index));
        match (block, index) {
            // Block 1 is the second tile. It starts mid-vector, so has seven whole vectors. The last of those has no
            // partner to be interleaved with, so its own two halves are.
            (1, 6) => vector(6).shuffle_halfwords(),
            // The two half vectors at its ends make up the eighth.
            (1, 7) => unsigned(Self::loose_ends(tiles)[1]),
            // Each half of a vector has two columns, in a halfword for each row. Interleaving two vectors gives each row a word
            // in both results.
            _ => vector(index & !1).exchange(vector(index | 1), INTERLEAVE_HALFWORDS)[index % 2],
        }
    }

    #[inline(always)]
    fn scales<R: Register>(tiles: &[R], block: usize, _: usize) -> Scales<R> {
        Scales::without_min(Self::loose_ends(tiles)[0].widen_halves()[block])
    }
}

impl Q8_0 {
    /// The scales of both tiles, alternately; and the first and last two columns of the second.
    ///
    /// The middle vector of `tiles` has the first tile's scales and then the second's first run. Its last has the second's
    /// last run and then its scales, and is rotated to match.
    #[inline(always)]
    fn loose_ends<R: Register>(tiles: &[R]) -> [R; 2] {
        tiles[8].exchange(Self::bytes(tiles, 1, 8 * VECTOR_BYTES, HALF_VECTOR), INTERLEAVE_HALFWORDS)
    }
}

/// Vector `index` of the codes of `tile` 0 or 1, of two `tiles` that each end in half a vector of scales.
///
/// The second tile starts half way through the middle vector. To save realigning it, its whole vectors are taken as
/// they lie, and its first and last half vectors of codes together make up its last. That changes the order of its columns.
#[inline(always)]
fn straddling<R: Register>(tiles: &[R], tile: usize, index: usize) -> R {
    let middle = tiles.len() / 2;
    match tile {
        0 => tiles[index],
        _ if index + 1 < middle => tiles[middle + 1 + index],
        _ => tiles[middle].align(tiles[2 * middle], HALF_VECTOR),
    }
}

/// The scales of one tile, of two `tiles` that end in half a vector of them.
#[inline(always)]
fn trailing_scale<R: Register>(tiles: &[R], tile: usize) -> Scales<R> {
    // The top of the last vector and the bottom of the middle one: the second tile's scales, and then the first's.
    let middle = tiles.len() / 2;
    let both = tiles[2 * middle].align(tiles[middle], HALF_VECTOR);
    Scales::without_min(widened_runs(both)[1 - tile])
}

/// [`by_rows`] for one of a tile's four vectors. For the first two, two exchanges do what four shuffles would, on other units.
#[inline(always)]
fn exchanged_by_rows<R: Register>(vectors: [R; 4], index: usize) -> R {
    /// Pieces of up to a run, which alternates the bytes of the two vectors within each half.
    const INTERLEAVE_BYTES_BY_HALVES: usize = HALF_VECTOR - 1;

    let [first, second] = vectors[0].exchange(vectors[1], INTERLEAVE_BYTES_BY_HALVES);
    if index < 2 { first.exchange(second, INTERLEAVE_HALFWORDS)[index] } else { by_rows(vectors[index]) }
}
