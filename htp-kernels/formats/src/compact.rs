//! Reads compact tiles, which hold 32 rows of a GGUF block of 256 columns in just its bytes.
//!
//! A tile has eight blocks' codes, then their small integer *factors*, then the *common* fp16 that all the factors multiply.
//! Codes and factors are packed end to end through the same byte of consecutive vectors. So nothing ever leaves its row's
//! word, and unpacking needs no shuffle.

use crate::unpack::{doubled_runs, either};
use crate::{ColumnOrder, Format, IQ4_VALUES, IQ4_XS, Q3_K, Q4_K, Q5_K, Q6_K, Register, Scales};
use fastrpc_idl::VECTOR_BYTES;

/// Blocks in a tile.
pub const BLOCKS: usize = 8;

impl Compact for Q3_K {
    const CODE_BITS: usize = 3;
    const FACTOR_ZERO: u8 = 32;
}

impl Format for Q3_K {
    const ZERO: u8 = 4;
    const GROUPS: usize = 2;

    #[inline(always)]
    fn fields<R: Register>(tiles: &[R], block: usize, index: usize) -> R {
        Self::packed_fields(tiles, block, index)
    }

    #[inline(always)]
    fn scales<R: Register>(tiles: &[R], block: usize, group: usize) -> Scales<R> {
        Scales::without_min(Self::two_scales(tiles, block)[group])
    }
}

impl Compact for Q4_K {
    const CODE_BITS: usize = 4;
}

impl Format for Q4_K {
    const LARGEST_CODE: u8 = 15;
    const MINS: bool = true;
    const ORDER: ColumnOrder = ColumnOrder::Nibbles;

    #[inline(always)]
    fn pairs<R: Register>(tiles: &[R], block: usize, index: usize) -> R {
        Self::code_vectors(tiles, block)[index]
    }

    #[inline(always)]
    fn fields<R: Register>(tiles: &[R], block: usize, index: usize) -> R {
        Self::packed_fields(tiles, block, index)
    }

    #[inline(always)]
    fn scales<R: Register>(tiles: &[R], block: usize, _: usize) -> Scales<R> {
        Self::scale_and_min(tiles, block)
    }
}

impl Compact for IQ4_XS {
    const CODE_BITS: usize = 4;
    const FACTOR_ZERO: u8 = 32;
}

impl Format for IQ4_XS {
    const ZERO: u8 = 128;
    const VALUES: Option<[i8; 16]> = Some(IQ4_VALUES);

    #[inline(always)]
    fn fields<R: Register>(tiles: &[R], block: usize, index: usize) -> R {
        Self::packed_fields(tiles, block, index)
    }

    /// IQ4_XS's scale for each of the 32 rows in one `block` of 32 columns, as a qfloat. It is the block's factor of six
    /// bits, less 32, times the fp16 that all eight blocks of the tile share.
    #[inline(always)]
    fn scales<R: Register>(tiles: &[R], block: usize, _: usize) -> Scales<R> {
        // A tile ends in two words for each row: three halfwords of factors, and the common fp16.
        // `factors` wants those halfwords at the bottom of three vectors. Its even lane, number 0, is then this block's.
        let vectors = Self::factor_vectors(tiles, block);
        let high_halves = |words: R| words.shift_words_right(16);
        let factors = Self::factors(&[vectors[0], high_halves(vectors[0]), vectors[1]], block);
        Scales::without_min(factors.multiply_halves(high_halves(vectors[1]))[0])
    }
}

impl Compact for Q5_K {
    const CODE_BITS: usize = 5;
}

impl Format for Q5_K {
    const LARGEST_CODE: u8 = 31;
    const MINS: bool = true;

    #[inline(always)]
    fn fields<R: Register>(tiles: &[R], block: usize, index: usize) -> R {
        Self::packed_fields(tiles, block, index)
    }

    #[inline(always)]
    fn scales<R: Register>(tiles: &[R], block: usize, _: usize) -> Scales<R> {
        Self::scale_and_min(tiles, block)
    }
}

impl Compact for Q6_K {
    const CODE_BITS: usize = 6;
    const FACTOR_BITS: usize = 8;
}

impl Format for Q6_K {
    const ZERO: u8 = 32;
    const GROUPS: usize = 2;

    #[inline(always)]
    fn fields<R: Register>(tiles: &[R], block: usize, index: usize) -> R {
        Self::packed_fields(tiles, block, index)
    }

    #[inline(always)]
    fn scales<R: Register>(tiles: &[R], block: usize, group: usize) -> Scales<R> {
        Scales::without_min(Self::two_scales(tiles, block)[group])
    }
}

/// A format with compact tiles.
trait Compact: Format {
    /// Bits in a code, which are also the vectors of a block.
    const CODE_BITS: usize;
    /// Bits in a factor.
    const FACTOR_BITS: usize = 6;
    /// The stored value of a factor of zero. Factors of eight bits have a sign instead.
    const FACTOR_ZERO: u8 = 0;

    /// The vectors from a block's codes on.
    #[inline(always)]
    fn code_vectors<R: Register>(tiles: &[R], block: usize) -> &[R] {
        &tile::<Self, R>(tiles, block)[block % BLOCKS * Self::CODE_BITS..]
    }

    /// The vectors from the factors of a block's tile on.
    #[inline(always)]
    fn factor_vectors<R: Register>(tiles: &[R], block: usize) -> &[R] {
        &tile::<Self, R>(tiles, block)[BLOCKS * Self::CODE_BITS..]
    }

    /// [`Format::fields`].
    #[inline(always)]
    fn packed_fields<R: Register>(tiles: &[R], block: usize, index: usize) -> R {
        unpack(Self::code_vectors(tiles, block), Self::CODE_BITS, index)
    }

    /// A block's two factors as fp16, from the `vectors` that they are packed through. Even and odd bytes serve alternate blocks.
    #[inline(always)]
    fn factors<R: Register>(vectors: &[R], block: usize) -> R {
        let stored = unpack(vectors, Self::FACTOR_BITS, block % BLOCKS / 2);
        let signed =
            if Self::FACTOR_ZERO == 0 { stored } else { stored.subtract_bytes(R::splat_byte(Self::FACTOR_ZERO)) };
        signed.widen_bytes()[block % 2].halfwords_to_halves()
    }

    /// [`Format::scales`] where a block's first factor is its scale's, and the second its minimum's. The last vector has
    /// their fp16.
    #[inline(always)]
    fn scale_and_min<R: Register>(tiles: &[R], block: usize) -> Scales<R> {
        let factors = Self::factors(Self::factor_vectors(tiles, block), block);
        Scales::with_min(factors.multiply_halves(tiles[Self::VECTORS - 1]))
    }

    /// The scales of a block's groups, where each has one of its factors.
    #[inline(always)]
    fn two_scales<R: Register>(tiles: &[R], block: usize) -> [R::Qfloat; 2] {
        let common = common_between_tiles::<Self, R>(tiles, block);
        Self::factors(Self::factor_vectors(tiles, block), block).multiply_halves(common)
    }
}

/// The vectors from the start of a block's tile on.
///
/// Where an iteration takes two tiles, their fp16 share the vector between them. So the second starts with the next whole vector.
#[inline(always)]
pub fn tile<F: Format + ?Sized, R: Register>(tiles: &[R], block: usize) -> &[R] {
    &tiles[block / BLOCKS * F::TILES.bytes().div_ceil(VECTOR_BYTES)..]
}

/// With two such `tiles`, the fp16 of a block's tile, in both halves of each row's word.
#[inline(always)]
pub fn common_between_tiles<F: Format + ?Sized, R: Register>(tiles: &[R], block: usize) -> R {
    either(doubled_runs(tiles[F::VECTORS / 2]), block / BLOCKS)
}

/// Extracts number `index` from each of 128 streams of numbers that are `width` bits wide, and gives it in that stream's
/// byte. A stream is the same byte of each of the `vectors` in turn, and its numbers are packed end to end, lowest bits
/// first.
#[inline(always)]
fn unpack<R: Register>(vectors: &[R], width: usize, index: usize) -> R {
    let vectors = &vectors[index * width / 8..];
    let from = (index * width % 8) as u32;
    // What does not fit in the rest of the byte is at the bottom of the next vector's.
    let low_width = (8 - from).min(width as u32);
    match width as u32 - low_width {
        _ if width == 8 => vectors[0],
        0 => vectors[0].field(from, low_width, 0),
        high_width => vectors[0].field(from, low_width, 0) | vectors[1].field(0, high_width, low_width),
    }
}
