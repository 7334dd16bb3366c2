//! Recipes: where each bit of a block goes in its tiles. `formats` writes them, and `apply` follows them in both directions.

mod apply;

use super::ROWS;
use super::section::{Place, Section};
use crate::DataType;
use fastrpc_idl::{TileFormat, VECTOR_BYTES};
use std::ops::Range;
use wide::u64x2;

/// The sign of an fp16.
const SIGN_BIT: usize = 15;

/// How 32 rows of one block become tiles. A block's bits are numbered from its start, the lowest of each byte first.
pub(super) struct Recipe {
    /// The type whose blocks it takes.
    pub data_type: DataType,
    /// The tiles that it makes. A block fills one or more.
    pub tiles: TileFormat,
    /// Each with the range of its bytes, which follow the block's own.
    derivations: Vec<(Box<dyn Derivation>, Range<usize>)>,
    /// A block's bytes, with the derived ones.
    extended_bytes: usize,
    /// The bytes of a block that are also kept apart from the tiles, as planes.
    kept: Range<usize>,
    /// The bytes by which the tiles of odd blocks are rotated.
    odd_rotation: usize,
    /// The planes in which a block's tiles are put together: those of each section, and one for each product's factor.
    planes: usize,
    /// Each with its first plane.
    sections: Vec<(Section, usize)>,
    moves: Vec<Move>,
    products: Vec<Product>,
    /// The planes that have the high bytes of fp16 scales.
    exponent_planes: Vec<usize>,
}

/// Bytes that are worked out from a block. They are put after it, and a recipe moves their bits like the block's own.
pub(super) trait Derivation: Send + Sync {
    /// How many there are.
    fn bytes(&self) -> usize;
    /// Works them out.
    fn derive(&self, block: &[u8], derived: &mut [u8]);
    /// Sets the bits of a block that the tiles have only in derived form, and that are clear. It must take any bytes.
    fn recover(&self, derived: &[u8], block: &mut [u8]);
}

/// A scale that is multiplied out into an fp16: `sign × common × (factor + bias)`.
pub(super) struct Formula {
    pub sign: f32,
    /// The byte of the block at which the common fp16 starts.
    pub common: usize,
    /// With this added, the factor is a signed byte.
    pub bias: i8,
}

/// One use of a [`Formula`].
struct Product {
    formula: Formula,
    /// The plane that moves have gathered the factor into.
    factor_plane: usize,
    /// The first of the result's two planes.
    result_plane: usize,
}

/// Moves some bits of one byte of a block to a plane of its tiles.
#[derive(Clone, Copy)]
struct Move {
    byte: usize,
    plane: usize,
    /// The bits move right by one of these and left by the other; one of them is 0.
    right: u32,
    left: u32,
    /// The bits in `byte`, repeated for every row.
    mask: u64x2,
    /// Those of them to invert.
    invert: u64x2,
}

impl Recipe {
    /// An empty recipe for a quantised type. The caller then adds where each bit of a GGUF block goes in the type's tiles.
    ///
    /// `derivations` work out further bytes that follow the block, and `extended_bytes` counts those with its own. `products`
    /// multiply out scales, and `exponent_planes` say where to check that each fp16 is finite. `odd_rotation` is the bytes by
    /// which every second block's tiles are rotated, to keep their vectors aligned.
    pub fn new(data_type: DataType) -> Self {
        Self {
            data_type,
            tiles: data_type.tiles().expect("only quantised types are tiled"),
            derivations: Vec::new(),
            extended_bytes: data_type.block_bytes(),
            kept: 0..0,
            odd_rotation: 0,
            planes: 0,
            sections: Vec::new(),
            moves: Vec::new(),
            products: Vec::new(),
            exponent_planes: Vec::new(),
        }
    }

    /// Moves one bit.
    pub fn bit(&mut self, from: usize, to: Place) {
        self.move_to_place(from, to, false);
    }

    /// Moves one bit, and inverts it.
    pub fn inverted_bit(&mut self, from: usize, to: Place) {
        self.move_to_place(from, to, true);
    }

    /// Moves consecutive bits.
    pub fn bits(&mut self, from: usize, count: usize, to: Place) {
        (0..count).for_each(|bit| self.bit(from + bit, to.plus(bit)));
    }

    /// Moves the block's byte `from`.
    pub fn byte(&mut self, from: usize, to: Place) {
        self.bits(8 * from, 8, to);
    }

    /// Moves the fp16 at byte `from`. If it is not finite, its stripe is flagged.
    pub fn scale(&mut self, from: usize, to: Place) {
        self.scattered_scale(|bit| 8 * from + bit, to);
    }

    /// Moves the fp16 at byte `from`, and changes its sign. If it is not finite, its stripe is flagged.
    pub fn negated_scale(&mut self, from: usize, to: Place) {
        self.bits(8 * from, SIGN_BIT, to);
        self.inverted_bit(8 * from + SIGN_BIT, to.plus(SIGN_BIT));
        self.watch_exponent(to);
    }

    /// Moves an fp16 whose bits are anywhere. `from` gives the block's bit for each of its own.
    pub fn scattered_scale(&mut self, from: impl Fn(usize) -> usize, to: Place) {
        (0..=SIGN_BIT).for_each(|bit| self.bit(from(bit), to.plus(bit)));
        self.watch_exponent(to);
    }

    /// Moves the fp16 at byte `from` to the last half vector of a tile that ends half way through one.
    ///
    /// Every second tile of a stripe has it first instead. It fills up the vector of the tile before, and the rest is then aligned.
    pub fn scale_between_tiles(&mut self, from: usize) {
        self.odd_rotation = VECTOR_BYTES / 2;
        self.scale(from, Section::halfwords(self.tiles.bytes() - self.odd_rotation).byte(0));
    }

    /// Multiplies out a scale whose factor has these bits of the block. That cannot be undone, so [`keep`](Self::keep) its bytes.
    pub fn product(&mut self, formula: Formula, factor_bits: &[usize], to: Place) {
        let result_plane = self.plane_of(to);
        let factor_plane = self.new_planes(1);
        factor_bits.iter().enumerate().for_each(|(to, &from)| self.move_to_plane(from, factor_plane, to, false));
        self.products.push(Product { formula, factor_plane, result_plane });
        self.watch_exponent(to);
    }

    /// Keeps bytes of the block apart from the tiles, for reading back.
    pub fn keep(&mut self, bytes: Range<usize>) {
        self.kept = bytes;
    }

    /// Bytes that are kept apart from the tiles, for 32 rows of one block.
    pub fn kept_bytes(&self) -> usize {
        ROWS * self.kept.len()
    }

    /// Puts derived bytes after each block, and gives the offset of the first from the block's start.
    pub fn derive(&mut self, derivation: impl Derivation + 'static) -> usize {
        let first = self.extended_bytes;
        self.extended_bytes += derivation.bytes();
        self.derivations.push((Box::new(derivation), first..self.extended_bytes));
        first
    }

    /// Has `pack` check that the fp16 at this place is finite.
    fn watch_exponent(&mut self, scale: Place) {
        let high_byte = self.plane_of(scale.plus(8));
        self.exponent_planes.push(high_byte);
    }

    /// Gives the first of so many planes that nothing has used.
    fn new_planes(&mut self, count: usize) -> usize {
        self.planes += count;
        self.planes - count
    }

    /// The number of the plane in which the byte at some place in the tiles is put together. A plane is a scratch array
    /// with one byte for each of the 32 rows. A `section` of the tiles has a few bytes for each row, and gets a plane for
    /// each when it is first used.
    fn plane_of(&mut self, Place { section, bit }: Place) -> usize {
        assert!(bit < 8 * section.row_bytes, "{}: a row has no bit {bit} at offset {}", self.data_type, section.offset);
        let known = self.sections.iter().find(|(known, _)| *known == section).map(|&(_, first)| first);
        let first = known.unwrap_or_else(|| {
            let first = self.new_planes(section.row_bytes);
            self.sections.push((section, first));
            first
        });
        first + bit / 8
    }

    fn move_to_place(&mut self, from: usize, to: Place, is_inverted: bool) {
        let plane = self.plane_of(to);
        self.move_to_plane(from, plane, to.bit % 8, is_inverted);
    }

    /// Moves the block's bit `from` to bit `to` of each row's byte in a plane. It joins the move that takes its neighbours
    /// there by the same shift, or starts one.
    fn move_to_plane(&mut self, from: usize, plane: usize, to: usize, is_inverted: bool) {
        let byte = from / 8;
        let right = (from % 8).saturating_sub(to) as u32;
        let left = to.saturating_sub(from % 8) as u32;
        let mask = in_each_byte(1 << (from % 8));
        let invert = if is_inverted { mask } else { u64x2::ZERO };
        let is_alike =
            |known: &&mut Move| (known.byte, known.plane, known.right, known.left) == (byte, plane, right, left);
        match self.moves.iter_mut().find(is_alike) {
            Some(known) => {
                known.mask |= mask;
                known.invert |= invert;
            }
            None => self.moves.push(Move { byte, plane, right, left, mask, invert }),
        }
    }
}

#[inline(always)]
fn in_each_byte(byte: u8) -> u64x2 {
    u64x2::splat(u64::from_le_bytes([byte; 8]))
}
