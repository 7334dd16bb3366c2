//! The instructions that a format may use.

use crate::unpack::HALF_VECTOR;
use core::ops::{BitAnd, BitOr, BitXor};
use fastrpc_idl::VECTOR_BYTES;

/// An HVX register. In the DSP library each method is its instruction. In the packer it records that instruction.
pub trait Register: Copy + BitAnd<Output = Self> + BitOr<Output = Self> + BitXor<Output = Self> {
    /// What float arithmetic gives. It must be [converted](Self::from_qfloat) before it is moved.
    type Qfloat: Copy;

    /// All bits clear.
    fn zero() -> Self;
    /// A byte in every lane.
    fn splat_byte(value: u8) -> Self;
    /// A word in every lane.
    fn splat_word(value: i32) -> Self;
    /// A halfword in every lane.
    #[inline(always)]
    fn splat_halfword(value: u16) -> Self {
        Self::splat_word((u32::from(value) * 0x1_0001).cast_signed())
    }

    /// A vector that starts with the `len` bytes at `offset`.
    fn window(vectors: &[Self], offset: usize, len: usize) -> Self;
    /// The 128 bytes that start `bytes` into `self` and go on into `next`.
    fn align(self, next: Self, bytes: usize) -> Self;
    /// `vshuff`. For each power of two in `bytes`, it swaps the odd pieces of that size in `self` with the even ones in `other`.
    fn exchange(self, other: Self, bytes: usize) -> [Self; 2];
    /// Alternates the bytes of its two halves.
    fn shuffle_bytes(self) -> Self;
    /// Alternates the halfwords of its two halves.
    fn shuffle_halfwords(self) -> Self;

    /// From each byte, the `width` bits at bit `from`, moved to bit `to`.
    fn field(self, from: u32, width: u32, to: u32) -> Self;
    /// Replaces each byte, which must be below 16, by its entry.
    fn look_up(self, table: &Table) -> Self;
    /// Replaces each byte from `32 * segment` to the next multiple of 32 by its entry, and any other by zero. Segments go from 0
    /// to 7, and the entries are those of the table's `segment % 4`.
    fn look_up_segment(self, table: &Table, segment: usize) -> Self;
    /// The entries in a [table of halfwords](Table::of_halfwords) for the even bytes, and for the odd ones. All must be below 16.
    fn look_up_halfwords(self, table: &Table) -> [Self; 2];
    /// The sums of bytes, which wrap.
    fn add_bytes(self, other: Self) -> Self;
    /// The means of unsigned bytes, rounded down. Their sums do not wrap.
    fn average_bytes(self, other: Self) -> Self;
    /// Shifts each byte, and fills it with zeros.
    fn shift_bytes_right(self, bits: u32) -> Self;
    /// The differences of bytes, which wrap.
    fn subtract_bytes(self, other: Self) -> Self;
    /// Of signed bytes, the even ones and the odd ones, as halfwords.
    fn widen_bytes(self) -> [Self; 2];
    /// Turns signed halfwords into fp16.
    fn halfwords_to_halves(self) -> Self;

    /// Shifts each word, and drops the bits that leave it.
    fn shift_words_left(self, bits: u32) -> Self;
    /// Shifts each word, and keeps its sign.
    fn shift_words_right(self, bits: u32) -> Self;
    /// Adds the words of `other`, shifted left.
    fn add_shifted_words(self, other: Self, bits: u32) -> Self;
    /// The differences of words, which wrap.
    fn subtract_words(self, other: Self) -> Self;
    /// The greater of signed words.
    fn max_words(self, other: Self) -> Self;

    /// Of fp16 lanes, the products of the even ones and those of the odd ones.
    fn multiply_halves(self, other: Self) -> [Self::Qfloat; 2];
    /// Of fp16 lanes, the even ones and the odd ones.
    #[inline(always)]
    fn widen_halves(self) -> [Self::Qfloat; 2] {
        const F16_OF_ONE: u16 = 0x3c00;
        self.multiply_halves(Self::splat_halfword(F16_OF_ONE))
    }
    /// The sums of fp32 lanes.
    fn add_floats(self, other: Self) -> Self::Qfloat;
    /// Gives fp32 lanes.
    fn from_qfloat(value: Self::Qfloat) -> Self;
}

/// Entries where `vlut32` or `vlut16` looks for them.
#[repr(C, align(128))]
pub struct Table(pub [u8; VECTOR_BYTES]);

impl Table {
    /// Entries that one look-up can reach.
    pub const SEGMENT: usize = 32;

    /// A table for HVX's byte look-up, `vlut32`, with these entries for the indices 0 to 15. That instruction takes them
    /// from the even bytes of its vector.
    pub const fn of_bytes(entries: [u8; 16]) -> Self {
        let mut bytes = [0; VECTOR_BYTES];
        let mut index = 0;
        while index < entries.len() {
            bytes[2 * index] = entries[index];
            index += 1;
        }
        Self(bytes)
    }

    /// As `of_bytes`, for signed values with `offset` added to each, which makes them unsigned codes.
    pub const fn new(values: [i8; 16], offset: u8) -> Self {
        let mut entries = [0; 16];
        let mut index = 0;
        while index < values.len() {
            entries[index] = offset.wrapping_add_signed(values[index]);
            index += 1;
        }
        Self::of_bytes(entries)
    }

    /// A table of 128 entries for HVX's byte look-up, `vlut32`, which reaches one *segment* of 32 at a time. That
    /// instruction takes the first 64 entries from the even bytes of its vector, and the others from the odd ones.
    pub const fn of_segments(entries: [u8; VECTOR_BYTES]) -> Self {
        let mut bytes = [0; VECTOR_BYTES];
        let mut index = 0;
        while index < entries.len() {
            bytes[2 * (index % HALF_VECTOR) + index / HALF_VECTOR] = entries[index];
            index += 1;
        }
        Self(bytes)
    }

    /// Sixteen halfwords, each at the start of a word, where `vlut16` looks for them.
    pub const fn of_halfwords(entries: [u16; 16]) -> Self {
        let mut bytes = [0; VECTOR_BYTES];
        let mut index = 0;
        while index < entries.len() {
            [bytes[4 * index], bytes[4 * index + 1]] = entries[index].to_le_bytes();
            index += 1;
        }
        Self(bytes)
    }
}
