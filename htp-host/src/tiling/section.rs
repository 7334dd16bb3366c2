//! Places in the tiles of 32 rows of one block.

use super::ROWS;
use super::planes::{Plane, interleave, separate};
use fastrpc_idl::VECTOR_BYTES;

/// Rows in a quarter of a section.
const QUARTER: usize = ROWS / 4;

/// A stretch of a block's tiles in which each row has 1, 2 or 4 consecutive bytes. It may be scattered in quarters.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Section {
    /// Bytes from the start of the block's first tile.
    pub offset: usize,
    /// Bytes of each row.
    pub row_bytes: usize,
    /// Bytes from the start of one quarter to the next.
    pitch: usize,
}

/// A bit of each row's bytes in a section. As the place of something longer, it is the first of its bits.
#[derive(Clone, Copy)]
pub(super) struct Place {
    pub section: Section,
    pub bit: usize,
}

impl Place {
    /// The place so many `bits` higher.
    pub fn plus(self, bits: usize) -> Self {
        Self { bit: self.bit + bits, ..self }
    }
}

impl Section {
    /// A byte for each row, from `offset` on.
    pub fn bytes(offset: usize) -> Self {
        Self::unbroken(offset, 1)
    }

    /// A halfword for each row, from `offset` on.
    pub fn halfwords(offset: usize) -> Self {
        Self::unbroken(offset, 2)
    }

    /// A word for each row, from `offset` on.
    pub fn words(offset: usize) -> Self {
        Self::unbroken(offset, 4)
    }

    /// A word for each row, which fills the vector with this `index`.
    pub fn vector(index: usize) -> Self {
        Self::words(index * VECTOR_BYTES)
    }

    fn unbroken(offset: usize, row_bytes: usize) -> Self {
        Self { offset, row_bytes, pitch: QUARTER * row_bytes }
    }

    /// The same, with each eight rows `pitch` bytes after the last.
    pub fn scattered(self, pitch: usize) -> Self {
        Self { pitch, ..self }
    }

    /// The same, from another `offset` on.
    pub fn moved_to(self, offset: usize) -> Self {
        Self { offset, ..self }
    }

    /// The place of one of a row's bits.
    pub fn bit(self, bit: usize) -> Place {
        Place { section: self, bit }
    }

    /// The place of one of a row's bytes.
    pub fn byte(self, byte: usize) -> Place {
        self.bit(8 * byte)
    }

    /// Fills the section in `tiles`, which start with its block's. `planes` starts with the section's own, one for each byte of
    /// a row.
    #[inline(always)]
    pub fn store(&self, planes: &[Plane], tiles: &mut [u8]) {
        match self.row_bytes {
            1 => self.store_as::<1>(planes, tiles),
            2 => self.store_as::<2>(planes, tiles),
            _ => self.store_as::<4>(planes, tiles),
        }
    }

    /// Reads the section from `tiles`, which start with its block's, into the first of `planes`, one for each byte of a row.
    #[inline(always)]
    pub fn load(&self, tiles: &[u8], planes: &mut [Plane]) {
        match self.row_bytes {
            1 => self.load_as::<1>(tiles, planes),
            2 => self.load_as::<2>(tiles, planes),
            _ => self.load_as::<4>(tiles, planes),
        }
    }

    /// Writes this section of `tiles`, which has `ROW_BYTES` bytes for each of 32 rows, from `planes` that each have one
    /// byte of every row. Each quarter of the rows starts `pitch` bytes after the one before. If that leaves no gaps, one
    /// copy does.
    #[inline(always)]
    fn store_as<const ROW_BYTES: usize>(&self, planes: &[Plane], tiles: &mut [u8]) {
        let rows = interleave::<ROW_BYTES>(planes);
        if self.pitch == QUARTER * ROW_BYTES {
            return tiles[self.offset..][..ROWS * ROW_BYTES].copy_from_slice(rows.as_flattened());
        }
        for (quarter, rows) in rows.chunks_exact(QUARTER).enumerate() {
            tiles[self.offset + quarter * self.pitch..][..QUARTER * ROW_BYTES].copy_from_slice(rows.as_flattened());
        }
    }

    /// Reads this section of `tiles`, which has `ROW_BYTES` bytes for each of 32 rows, into `planes` that each get one byte
    /// of every row. Each quarter of the rows starts `pitch` bytes after the one before.
    #[inline(always)]
    fn load_as<const ROW_BYTES: usize>(&self, tiles: &[u8], planes: &mut [Plane]) {
        let mut rows = [[0; ROW_BYTES]; ROWS];
        for (quarter, rows) in rows.chunks_exact_mut(QUARTER).enumerate() {
            rows.as_flattened_mut()
                .copy_from_slice(&tiles[self.offset + quarter * self.pitch..][..QUARTER * ROW_BYTES]);
        }
        separate(&rows, planes);
    }
}
