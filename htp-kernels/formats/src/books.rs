//! Code books as tables of bytes, and how HVX looks up in those.
//!
//! It looks up 128 bytes at once, but in a *segment* of only 32. So a *page* of 256 bytes takes eight look-ups, and as an entry has
//! two bytes, each 256 entries of a book take 16.

use crate::{Register, Table};
use fastrpc_idl::VECTOR_BYTES;
use fastrpc_idl::books::shelved::{self, SHELF};
use fastrpc_idl::books::{self, short_iq1};

/// Bytes in a page.
const PAGE: usize = 256;

// Each book as the first bytes of its entries, and their second bytes.
pub static IQ2_XXS: [Page; 2] =
    [Page::new(&byte_of(&books::IQ2_XXS, 2, 0)), Page::new(&byte_of(&books::IQ2_XXS, 2, 1))];
pub static IQ3_XXS: [Page; 2] =
    [Page::new(&byte_of(&books::IQ3_XXS, 3, 0)), Page::new(&byte_of(&books::IQ3_XXS, 3, 1))];
pub static IQ3_S: [TwoPages; 2] =
    [TwoPages::new(byte_of(&books::IQ3_S, 3, 0)), TwoPages::new(byte_of(&books::IQ3_S, 3, 1))];

/// The first bytes of IQ2_XS's shelved entries.
pub static IQ2_XS_FIRST: TwoPages = TwoPages::new(byte_of(&shelved::BOOK, 2, 0));
/// The second byte of each shelf's first entry, and then of each one's last.
pub static IQ2_XS_SECOND: [Table; 1] = {
    const SHELVES: usize = shelved::BOOK.len() / SHELF;
    let of_entries = byte_of(&shelved::BOOK, 2, 1);
    let mut bytes = [0; 2 * SHELVES];
    let mut shelf = 0;
    while shelf < SHELVES {
        bytes[shelf] = of_entries[shelf * SHELF];
        bytes[SHELVES + shelf] = of_entries[(shelf + 1) * SHELF - 1];
        shelf += 1;
    }
    [Table::of_segments(bytes)]
};

// The tables of `short_iq1`.
pub static IQ1_FIRST_FLIPS: Table = Table::of_bytes(short_iq1::FIRST_FLIPS);
pub static IQ1_SECOND_FLIPS: Table = Table::of_bytes(short_iq1::SECOND_FLIPS);
pub static IQ1_SECONDS: TwoPages = TwoPages::new(short_iq1::SECONDS);

/// Makes a table with one byte for each entry of a code `book`, which has the first or the second `half` of the entry's
/// levels. A level is one column's number, of so many `bits`.
///
/// Even levels are in the low nibble and odd ones in the high nibble, so that one mask gives the levels of two neighbouring
/// columns.
const fn byte_of<const N: usize>(book: &[u16; N], bits: usize, half: usize) -> [u8; N] {
    // An entry has eight levels of two bits, or four of three. `half` is 0 or 1.
    let levels_in_byte = if bits == 2 { 4 } else { 2 };
    let mut bytes = [0; N];
    let mut place = 0;
    while place < levels_in_byte * N {
        let index = place / levels_in_byte;
        let level = place % levels_in_byte;
        let value = (book[index] >> (bits * (half * levels_in_byte + level))) as u8 % (1 << bits);
        // Levels 2 and 3, which only entries of eight have, lie two bits above levels 0 and 1.
        bytes[index] |= value << (level % 2 * 4 + level / 2 * 2);
        place += 1;
    }
    bytes
}

/// A byte for each index of eight bits.
pub struct Page([Table; PAGE / VECTOR_BYTES]);

impl Page {
    /// From the first 256 of some `bytes`.
    const fn new(bytes: &[u8]) -> Self {
        let tables = bytes.as_chunks().0;
        Self([Table::of_segments(tables[0]), Table::of_segments(tables[1])])
    }
}

/// The two bytes of the entries of a book that has 256.
#[inline(always)]
pub fn look_up<R: Register>([first, second]: &[Page; 2], indices: R) -> [R; 2] {
    [in_segments(&first.0, indices), in_segments(&second.0, indices)]
}

/// Replaces each byte of `indices` by its entry in some `tables` of 128 bytes each, taken end to end. One HVX look-up
/// reaches only a *segment* of 32 entries, and gives zero for an index outside it. So this looks in every segment, and
/// joins the results.
#[inline(always)]
pub fn in_segments<R: Register>(tables: &[Table], indices: R) -> R {
    const IN_TABLE: usize = VECTOR_BYTES / Table::SEGMENT;
    let mut found = indices.look_up_segment(&tables[0], 0);
    for segment in 1..IN_TABLE * tables.len() {
        found = found | indices.look_up_segment(&tables[segment / IN_TABLE], segment);
    }
    found
}

/// A byte for each index of nine bits.
pub struct TwoPages {
    first: Page,
    /// The bits by which the second page differs from that. Choosing a page is then a mask and an exclusive or.
    differences: Page,
}

impl TwoPages {
    /// Makes a look-up table for indices of nine bits from its 512 `bytes`, as two *pages* of 256. The second is kept as
    /// its exclusive or with the first, so that choosing between them takes only a mask and an exclusive or.
    const fn new(mut bytes: [u8; 2 * PAGE]) -> Self {
        let mut index = 0;
        while index < PAGE {
            bytes[PAGE + index] ^= bytes[index];
            index += 1;
        }
        Self { first: Page::new(&bytes), differences: Page::new(bytes.split_at(PAGE).1) }
    }

    /// Replaces each index by its byte. Each byte of `ninth_bits` is 0 or 1.
    #[inline(always)]
    pub fn look_up<R: Register>(&self, indices: R, ninth_bits: R) -> R {
        // Minus one has all bits set.
        let is_second = R::zero().subtract_bytes(ninth_bits);
        in_segments(&self.first.0, indices) ^ (in_segments(&self.differences.0, indices) & is_second)
    }
}
