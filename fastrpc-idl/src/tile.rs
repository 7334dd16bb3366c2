//! The sizes of weight tiles, and what their kernels can do. `docs/tiles.md` gives their contents.
//!
//! [`TileFormat`] is declared by the table in `data_type.rs`: it has a variant for each row with `own_tiles`.

use crate::{TileFormat, VECTOR_BYTES};

/// The fewest columns in a step: a pair of 32 × 32 blocks.
const MIN_STEP_COLUMNS: usize = 64;
/// The most. A kernel is unrolled over its step.
const MAX_STEP_COLUMNS: usize = 512;

/// What `own_tiles` says in a row of the table. Each field is explained at the method of [`TileFormat`] that has its name.
pub(crate) struct Tiles {
    pub columns: usize,
    pub bytes: usize,
    pub activation_bits: usize,
    pub dot_rows: usize,
    pub pairs_stripes: bool,
    pub packets: [u8; 4],
}

impl Tiles {
    /// Tiles of that size, with what holds unless their row says otherwise. The packets are those of a middling format.
    #[inline(always)]
    pub const fn usual(columns: usize, bytes: usize) -> Self {
        Self { columns, bytes, activation_bits: 8, dot_rows: 2, pairs_stripes: false, packets: [40, 40, 8, 10] }
    }
}

/// Declares [`TileFormat`] from names and their [`Tiles`]. The first token must be `$`, for the macro that this one defines.
macro_rules! tile_formats {
    ($dollar:tt $($name:ident = $tiles:expr;)*) => {
        /// The byte layout of a tile: 32 rows of a quantised matrix by [`columns`](Self::columns).
        ///
        /// Tiles that share their rows follow one another and form a *stripe*. Each layout is named after the simplest type
        /// that uses it.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[allow(non_camel_case_types)]
        pub enum TileFormat {
            $(#[doc = concat!("That of [`DataType::", stringify!($name), "`].")] $name,)*
        }

        impl TileFormat {
            /// Every format.
            pub const ALL: &[Self] = &[$(Self::$name),*];

            /// The format that is named after a type.
            #[inline(always)]
            const fn named_after(data_type: DataType) -> Option<Self> {
                match data_type {
                    $(DataType::$name => Some(Self::$name),)*
                    _ => None,
                }
            }

            #[inline(always)]
            pub(crate) const fn facts(self) -> Tiles {
                match self {
                    $(Self::$name => $tiles,)*
                }
            }
        }

        /// Invokes a macro with the names of all [`TileFormat`]s after its own arguments, so that no other crate lists them.
        ///
        /// `with_tile_formats!([path::to::name] a, b;)` becomes `path::to::name! { a, b; Q4_0 Q4_1 … }`.
        #[macro_export]
        macro_rules! with_tile_formats {
            ([$dollar($dollar path:tt)*] $dollar($dollar arguments:tt)*) => {
                $dollar($dollar path)*! { $dollar($dollar arguments)* $($name)* }
            };
        }
    };
}
pub(crate) use tile_formats;

// Kernels unroll over these, so they must fold to constants. This crate is compiled without HVX, and the DSP library inlines only
// what is marked.
impl TileFormat {
    /// Rows in a tile of any format.
    pub const ROWS: usize = 32;

    /// Columns in a tile: a power of two, from 32.
    #[inline(always)]
    pub const fn columns(self) -> usize {
        self.facts().columns
    }

    /// Bytes in a tile.
    #[inline(always)]
    pub const fn bytes(self) -> usize {
        self.facts().bytes
    }

    /// Bytes of a stripe that is `columns` wide, a multiple of the tile's width.
    #[inline(always)]
    pub const fn stripe_bytes(self, columns: usize) -> usize {
        // The DSP has no division.
        (columns >> self.columns().ilog2()) * self.bytes()
    }

    /// Bits of each activation on HVX: 8, 12 or 16. Q8_0 and the layouts of Q4_K to Q6_K get more than eight: models keep their
    /// most sensitive matrices in those, and for one token DMA takes longer than the extra multiplications.
    #[inline(always)]
    pub const fn activation_bits(self) -> usize {
        self.facts().activation_bits
    }

    /// The bytes that hold those bits.
    #[inline(always)]
    pub const fn activation_bytes(self) -> usize {
        self.activation_bits().div_ceil(8)
    }

    /// The most rows of activations that one loop multiplies at once: 2, or 4 where that is quicker and the registers suffice.
    #[inline(always)]
    pub const fn dot_rows(self) -> usize {
        self.facts().dot_rows
    }

    /// Whether one row of activations goes quicker through two stripes at once.
    #[inline(always)]
    pub const fn pairs_stripes(self) -> bool {
        self.facts().pairs_stripes
    }

    /// The planner's estimates of the packets that 32 × 32 weights take. In order: to expand them to fp16; to survey their scales
    /// and round them to bytes; to unpack them for HVX; and then to multiply them by each row there.
    ///
    /// `cargo test --release -p htp-packer loops -- --nocapture` prints the loops that they are made of.
    #[inline(always)]
    pub const fn packets(self) -> [u8; 4] {
        self.facts().packets
    }

    /// Columns that a kernel takes in one *step*: the fewest, from 64, whose tiles fill whole vectors.
    #[inline(always)]
    pub const fn step_columns(self) -> usize {
        let mut columns = if self.columns() > MIN_STEP_COLUMNS { self.columns() } else { MIN_STEP_COLUMNS };
        while !self.stripe_bytes(columns).is_multiple_of(VECTOR_BYTES) {
            columns *= 2;
        }
        columns
    }

    /// Stops the build if the kernels cannot take these tiles for blocks of so many columns.
    pub(crate) const fn check(self, block_columns: usize) {
        assert!(self.columns().is_power_of_two() && self.columns() >= 32, "a tile has 32, 64, 128 or 256 columns");
        assert!(block_columns.is_multiple_of(self.columns()), "a block must fill whole tiles");
        assert!(self.step_columns() <= MAX_STEP_COLUMNS, "512 columns must fill whole vectors: pad the tile");
        assert!(matches!(self.activation_bits(), 8 | 12 | 16), "activations have 8, 12 or 16 bits");
        assert!(matches!(self.dot_rows(), 2 | 4), "the widest loop takes 2 or 4 rows");
    }
}
