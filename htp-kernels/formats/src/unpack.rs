//! The moves of bits and bytes that formats share.
//!
//! Unpacked, each row has one word of a vector. A *run* is an array with an element for each of the 32 rows.

use crate::{Format, Register};
use fastrpc_idl::VECTOR_BYTES;

/// Bytes in a run of fp16.
pub const HALF_VECTOR: usize = VECTOR_BYTES / 2;

/// For [`Register::exchange`]: pieces of every size from a halfword up, which alternates the halfwords of the two vectors.
pub const INTERLEAVE_HALFWORDS: usize = VECTOR_BYTES - 2;

/// Reads from an iteration's `tiles`, wherever they start. Unless that is at a vector's start, a read takes an instruction.
pub trait ReadTiles: Format {
    /// A vector that starts with the `len` bytes at `offset` in a tile.
    #[inline(always)]
    fn bytes<R: Register>(tiles: &[R], tile: usize, offset: usize, len: usize) -> R {
        R::window(tiles, tile * Self::TILES.bytes() + offset, len)
    }

    /// The 128 bytes at `128 * index` in a tile.
    #[inline(always)]
    fn vector<R: Register>(tiles: &[R], tile: usize, index: usize) -> R {
        Self::bytes(tiles, tile, index * VECTOR_BYTES, VECTOR_BYTES)
    }
}

impl<F: Format> ReadTiles for F {}

/// From each byte, field `index` of `width` bits, moved to bit `to`. The count goes round the byte, so nibble 2 is nibble 0.
#[inline(always)]
pub fn field<R: Register>(vector: R, width: u32, index: usize, to: u32) -> R {
    vector.field(index as u32 * width % 8, width, to)
}

/// From each byte, the low nibble if `index` is even, and else the high one, moved down.
#[inline(always)]
pub fn nibble<R: Register>(vector: R, index: usize) -> R {
    field(vector, 4, index, 0)
}

/// Moves bit `from` of each byte to bit `to`, and the others alike, and keeps those of `mask`. It leaves the permute unit to
/// look-ups, which [`field`] may not. Whole words are shifted, so the mask must drop what comes in from a neighbour.
#[inline(always)]
pub fn moved<R: Register>(bytes: R, from: u32, to: u32, mask: u8) -> R {
    let shifted = if from < to { bytes.shift_words_left(to - from) } else { bytes.shift_words_right(from - to) };
    shifted & R::splat_byte(mask)
}

/// Turns four runs of bytes into a word for each row. A shuffle alternates two halves, so two alternate four quarters.
#[inline(always)]
pub fn by_rows<R: Register>(vector: R) -> R {
    vector.shuffle_bytes().shuffle_bytes()
}

/// The two runs of fp16 in a vector, widened.
#[inline(always)]
pub fn widened_runs<R: Register>(vector: R) -> [R::Qfloat; 2] {
    vector.shuffle_halfwords().widen_halves()
}

/// The same two runs, with each fp16 in both halves of its row's word.
#[inline(always)]
pub fn doubled_runs<R: Register>(vector: R) -> [R; 2] {
    vector.exchange(vector, INTERLEAVE_HALFWORDS)
}

/// One of a pair. Indexing would put the pair on the stack wherever the index is known only at run time.
#[inline(always)]
pub fn either<R>([first, second]: [R; 2], index: usize) -> R {
    if index == 0 { first } else { second }
}

/// Applies a function so many `times`, which are below `LIMIT`. With that known, the code is short even if they are no constant.
#[inline(always)]
pub fn repeat<const LIMIT: usize, R>(times: usize, first: R, function: impl Fn(R) -> R) -> R {
    (1..LIMIT).fold(first, |value, time| if time <= times { function(value) } else { value })
}
