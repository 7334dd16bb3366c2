//! Follows a recipe, from a stripe's rows to its tiles and back.
//!
//! Both ways go through planes, so that each move serves all 32 rows.

use super::{Move, Product, Recipe, in_each_byte};
use crate::tiling::ROWS;
use crate::tiling::planes::{EMPTY, Plane, SIDE, SPAN, interleave, join, separate, split};
use crate::tiling::section::Section;
use half::f16;
use half::slice::HalfFloatSliceExt;
use std::array::from_fn;
use std::ops::Range;
use wide::u64x2;

/// The exponent in the high byte of an fp16, and its lowest bit. One more than an exponent of all ones carries into the sign.
const EXPONENT: u8 = 0x7c;
const EXPONENT_ONE: u8 = 0x04;
const SIGN: u8 = 0x80;

impl Recipe {
    /// Turns up to 32 `rows` of GGUF blocks into one stripe's `tiles`, and gives whether any fp16 scale there is not finite.
    /// `kept` gets the original bytes that cannot be read back from the tiles.
    ///
    /// Some tiles hold bytes that are *derived* from a block, such as its code book's entries. Each block is then first
    /// copied and extended by those, so that their bits can be moved like its own.
    pub fn pack(&self, rows: &[&[u8]], tiles: &mut [u8], kept: &mut [u8]) -> bool {
        if self.derivations.is_empty() {
            return self.pack_extended(rows, tiles, kept);
        }
        let own_bytes = self.data_type.block_bytes();
        let row_bytes = rows[0].len() / own_bytes * self.extended_bytes;
        let mut extended_rows = vec![0; rows.len() * row_bytes];
        let blocks = rows.iter().flat_map(|row| row.chunks_exact(own_bytes));
        for (block, extended) in blocks.zip(extended_rows.chunks_exact_mut(self.extended_bytes)) {
            extended[..own_bytes].copy_from_slice(block);
            for (derivation, bytes) in &self.derivations {
                derivation.derive(block, &mut extended[bytes.clone()]);
            }
        }
        self.pack_extended(&Vec::from_iter(extended_rows.chunks(row_bytes)), tiles, kept)
    }

    /// Restores the original bytes of one stripe from its `tiles` and its `kept` bytes: as many rows of `row_bytes` as fit in
    /// `rows`.
    ///
    /// Some tiles hold bytes that are *derived* from a block, such as its code book's entries. Each block is then first
    /// restored with those after it, and the bits that it still lacks are recovered from them.
    pub fn unpack(&self, tiles: &[u8], kept: &[u8], rows: &mut [u8], row_bytes: usize) {
        if self.derivations.is_empty() {
            return self.unpack_extended(tiles, kept, rows, row_bytes);
        }
        let own_bytes = self.data_type.block_bytes();
        let mut extended_rows = vec![0; rows.len() / own_bytes * self.extended_bytes];
        self.unpack_extended(tiles, kept, &mut extended_rows, row_bytes / own_bytes * self.extended_bytes);
        for (block, extended) in rows.chunks_exact_mut(own_bytes).zip(extended_rows.chunks_exact(self.extended_bytes)) {
            block.copy_from_slice(&extended[..own_bytes]);
            for (derivation, bytes) in &self.derivations {
                derivation.recover(&extended[bytes.clone()], block);
            }
        }
    }

    /// Does the work of [`pack`](Self::pack), for blocks that are followed by any bytes that are derived from them. It too
    /// gives whether any fp16 scale is not finite.
    ///
    /// It takes a *span* of a few blocks at a time, and transposes it into planes, each the same byte of all 32 rows. For
    /// each block, the recipe's `moves` copy bits into the planes of its tiles, and its `products` multiply out scales.
    /// Those planes are then stored, section by section.
    fn pack_extended(&self, rows: &[&[u8]], tiles: &mut [u8], kept: &mut [u8]) -> bool {
        let tile_bytes = self.tile_bytes();
        let is_present: Plane = bytemuck::cast(from_fn::<u8, ROWS, _>(|row| if row < rows.len() { 0xff } else { 0 }));
        let mut span_planes = [[EMPTY; SIDE]; SPAN / SIDE];
        let mut planes = vec![EMPTY; self.planes];
        let mut carries = u64x2::ZERO;
        for (first, span) in self.spans(rows[0].len()) {
            split(rows, span.start, &mut span_planes[..span.len().div_ceil(SIDE)]);
            for (index, block) in (first..).zip(span_planes.as_flattened()[..span.len()].chunks(self.extended_bytes)) {
                // Put the tiles' bytes together.
                planes.fill(EMPTY);
                self.moves.iter().for_each(|one| one.forward(block, &mut planes));
                self.products.iter().for_each(|product| product.apply(block, &mut planes));

                // Absent rows were zeros, but inverting and negating have set bits in them.
                if rows.len() < ROWS {
                    planes.iter_mut().for_each(|plane| *plane = from_fn(|half| plane[half] & is_present[half]));
                }

                // Adding one to an exponent of all ones, that of an infinity or a NaN, carries into the sign's bit.
                for &bytes in self.exponent_planes.iter().flat_map(|&plane| &planes[plane]) {
                    carries |= (bytes & in_each_byte(EXPONENT)) + in_each_byte(EXPONENT_ONE);
                }

                for (section, plane) in self.sections_of(index, tile_bytes) {
                    section.store(&planes[plane..], &mut tiles[index * tile_bytes..]);
                }
                kept[self.kept_range(index)].copy_from_slice(bytemuck::cast_slice(&block[self.kept.clone()]));
            }
        }
        carries & in_each_byte(SIGN) != u64x2::ZERO
    }

    /// Restores `rows` from a stripe's `tiles` and `kept` bytes, with each block followed by any bytes that are derived
    /// from it. `row_bytes` counts those too.
    ///
    /// It takes a *span* of a few blocks at a time. Each block's tiles are loaded into planes, each the same byte of all 32
    /// rows. The recipe's bit moves are then run backwards, and the span's planes are transposed into the rows.
    fn unpack_extended(&self, tiles: &[u8], kept: &[u8], rows: &mut [u8], row_bytes: usize) {
        let tile_bytes = self.tile_bytes();
        let mut span_planes = [[EMPTY; SIDE]; SPAN / SIDE];
        let mut planes = vec![EMPTY; self.planes];
        for (first, span) in self.spans(row_bytes) {
            let blocks = span_planes.as_flattened_mut()[..span.len()].chunks_mut(self.extended_bytes);
            for (index, block) in (first..).zip(blocks) {
                for (section, plane) in self.sections_of(index, tile_bytes) {
                    section.load(&tiles[index * tile_bytes..], &mut planes[plane..]);
                }
                // The tiles lack the factors of scales that were multiplied out. Their planes stay zero, so their moves restore
                // nothing, and the kept bytes do that.
                block.fill(EMPTY);
                bytemuck::cast_slice_mut(&mut block[self.kept.clone()]).copy_from_slice(&kept[self.kept_range(index)]);
                self.moves.iter().for_each(|one| one.back(&planes, block));
            }
            let mut pieces: Vec<_> = rows.chunks_mut(row_bytes).map(|row| &mut row[span.clone()]).collect();
            join(&span_planes[..span.len().div_ceil(SIDE)], &mut pieces);
        }
    }

    /// The bytes of all the tiles of one block.
    fn tile_bytes(&self) -> usize {
        self.tiles.stripe_bytes(self.data_type.block_columns())
    }

    /// Where a stripe's kept bytes have those of one of its blocks.
    fn kept_range(&self, block: usize) -> Range<usize> {
        block * self.kept_bytes()..(block + 1) * self.kept_bytes()
    }

    /// The sections of one of a stripe's blocks, each with its first plane. `tile_bytes` is the size of the block's tiles.
    ///
    /// In an odd block they are moved on by the recipe's rotation, and one that thus starts past the end wraps round to the
    /// start.
    fn sections_of(&self, block: usize, tile_bytes: usize) -> impl Iterator<Item = (Section, usize)> {
        let rotation = block % 2 * self.odd_rotation;
        self.sections.iter().map(move |&(section, plane)| {
            let offset = section.offset + rotation;
            (section.moved_to(offset.checked_sub(tile_bytes).unwrap_or(offset)), plane)
        })
    }

    /// Cuts a row into stretches of whole blocks that become planes together, each with the index of its first.
    fn spans(&self, row_bytes: usize) -> impl Iterator<Item = (usize, Range<usize>)> {
        let block = self.extended_bytes;
        let span = SPAN / block * block;
        (0..row_bytes).step_by(span).map(move |start| (start / block, start..row_bytes.min(start + span)))
    }
}

impl Move {
    /// The mask comes before the shifts, so no bit reaches another row's byte.
    #[inline(always)]
    fn forward(&self, block: &[Plane], planes: &mut [Plane]) {
        for (to, &from) in planes[self.plane].iter_mut().zip(&block[self.byte]) {
            *to |= ((from ^ self.invert) & self.mask) >> self.right << self.left;
        }
    }

    /// Undoes `forward`. The mask comes after the shifts, and drops what has come from another row.
    #[inline(always)]
    fn back(&self, planes: &[Plane], block: &mut [Plane]) {
        for (to, &from) in block[self.byte].iter_mut().zip(&planes[self.plane]) {
            *to |= ((from >> self.left << self.right) ^ self.invert) & self.mask;
        }
    }
}

impl Product {
    /// Multiplies out one scale for all 32 rows: an fp16 that the whole GGUF block shares, times a small integer factor. A
    /// plane is one byte of each row. The fp16 is in two planes of `block`. The factor has been gathered into one of
    /// `planes`, and the result goes to two others as an fp16. The `sign` is −1 only for the minimums of wide Q4_K and Q5_K,
    /// which GGUF subtracts and the DSP adds.
    fn apply(&self, block: &[Plane], planes: &mut [Plane]) {
        let Self { formula, factor_plane, result_plane } = self;
        let mut halves: [f16; ROWS] = bytemuck::cast(interleave::<2>(&block[formula.common..]));
        let mut commons = [0.0; ROWS];
        halves.convert_to_f32_slice(&mut commons);

        let factors: [i8; ROWS] = bytemuck::cast(planes[*factor_plane]);
        let scales: [f32; ROWS] = from_fn(|row| formula.sign * commons[row] * f32::from(factors[row] + formula.bias));
        halves.convert_from_f32_slice(&scales);
        separate::<2>(&bytemuck::cast(halves), &mut planes[*result_plane..]);
    }
}
