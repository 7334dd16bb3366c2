//! The element types of tensors, in the one table that lists them. `docs/adding-a-format.md` shows how to add a row.

use crate::tile::{Tiles, tile_formats};
use crate::wire_enum;
use core::fmt;

/// What every row of the table says.
struct Facts {
    name: &'static str,
    block_columns: usize,
    block_bytes: usize,
}

/// Declares [`DataType`] and [`TileFormat`] from the table. The first token must be `$`, which `tile_formats!` needs.
macro_rules! data_types {
    ($dollar:tt $(
        #[doc = $doc:literal]
        $variant:ident = $id:literal, $name:literal, block($block_columns:literal, $block_bytes:literal)
        $(, tiles_of($lender:ident))?
        $(, own_tiles($tile_columns:literal, $tile_bytes:literal) { $($field:ident: $value:expr),* })?;
    )*) => {
        wire_enum! {
            /// A tensor's element type, numbered as in GGUF files.
            ///
            /// The *wide* types are not GGUF's. Each has the blocks of a K-quant, and asks for the larger tiles of llama.cpp's
            /// Hexagon backend, in which every scale is multiplied out into an fp16.
            DataType { $(#[doc = concat!("`", $name, "`.", $doc)] $variant = $id,)* }
        }

        tile_formats! {
            $dollar $($($variant = Tiles { $($field: $value,)* ..Tiles::usual($tile_columns, $tile_bytes) };)?)*
        }

        impl DataType {
            #[inline(always)]
            const fn facts(self) -> Facts {
                match self {
                    $(Self::$variant => Facts { name: $name, block_columns: $block_columns, block_bytes: $block_bytes },)*
                }
            }

            /// The tiles in which the DSP reads weights of this type, or `None` if it reads plain rows.
            #[inline]
            pub const fn tiles(self) -> Option<TileFormat> {
                match self {
                    $($(Self::$variant => Some(TileFormat::$lender),)?)*
                    _ => TileFormat::named_after(self),
                }
            }
        }

        $(const _: () = DataType::$variant.check();)*
    };
}

// A row has the type's number in GGUF files, ggml's name for it, and `block(columns, bytes)`. A quantised type goes on with
// `tiles_of(TYPE)` if it unpacks as that one does, or else with `own_tiles(columns, bytes)` and those fields of `Tiles` in which
// it differs from `Tiles::usual`.
data_types! {
    $
    /// IEEE's single precision.
    F32 = 0, "f32", block(1, 4);
    /// IEEE's half precision.
    F16 = 1, "f16", block(1, 2);
    /// Nibbles less eight.
    Q4_0 = 2, "q4_0", block(32, 18), own_tiles(32, 576) { dot_rows: 4, pairs_stripes: true, packets: [32, 31, 4, 6] };
    /// Nibbles with a scale and a minimum.
    Q4_1 = 3, "q4_1", block(32, 20),
        own_tiles(32, 640) { activation_bits: 12, pairs_stripes: true, packets: [65, 37, 2, 11] };
    /// Five bits less sixteen.
    Q5_0 = 6, "q5_0", block(32, 22), own_tiles(32, 704) { dot_rows: 4, packets: [49, 36, 8, 6] };
    /// Five bits with a scale and a minimum.
    Q5_1 = 7, "q5_1", block(32, 24), own_tiles(32, 768) { activation_bits: 16, packets: [80, 50, 6, 13] };
    /// Signed bytes.
    Q8_0 = 8, "q8_0", block(32, 34),
        own_tiles(32, 1088) { activation_bits: 16, dot_rows: 4, pairs_stripes: true, packets: [47, 30, 2, 11] };
    /// Two bits, with a scale and a minimum for every 16 columns.
    Q2_K = 10, "q2_K", block(256, 84), own_tiles(32, 336) { packets: [73, 68, 8, 10] };
    /// Three bits, with a 6-bit factor for every 16 columns.
    Q3_K = 11, "q3_K", block(256, 110), own_tiles(256, 3520) { packets: [37, 40, 5, 8] };
    /// Nibbles, with 6-bit factors for the scale and the minimum of every 32 columns.
    Q4_K = 12, "q4_K", block(256, 144),
        own_tiles(256, 4608) { activation_bits: 12, pairs_stripes: true, packets: [65, 37, 2, 11] };
    /// Five bits, with factors as in Q4_K.
    Q5_K = 13, "q5_K", block(256, 176), own_tiles(256, 5632) { activation_bits: 16, packets: [84, 50, 7, 10] };
    /// Six bits, with an 8-bit factor for every 16 columns.
    Q6_K = 14, "q6_K", block(256, 210), own_tiles(256, 6720) { activation_bits: 16, packets: [54, 42, 4, 12] };
    /// An index of eight bits and signs for every eight columns, with a 4-bit factor for every 32.
    IQ2_XXS = 16, "iq2_xxs", block(256, 66), own_tiles(256, 2304) { packets: [42, 42, 13, 14] };
    /// An index of nine bits and signs for every eight columns, with a 4-bit factor for every 16.
    IQ2_XS = 17, "iq2_xs", block(256, 74), own_tiles(256, 2688) { packets: [56, 55, 13, 22] };
    /// An index of eight bits and signs for every four columns, with a 4-bit factor for every 32.
    IQ3_XXS = 18, "iq3_xxs", block(256, 98), own_tiles(256, 3328) { packets: [47, 47, 20, 21] };
    /// An index of 11 bits for every eight columns, with an offset and a 3-bit factor for every 32.
    IQ1_S = 19, "iq1_s", block(256, 50), own_tiles(256, 1792) { packets: [43, 41, 8, 16] };
    /// Nibbles that index a non-linear table.
    IQ4_NL = 20, "iq4_nl", block(32, 18), own_tiles(32, 576) { dot_rows: 4, packets: [32, 31, 10, 5] };
    /// An index of nine bits and signs for every four columns, with a 4-bit factor for every 32.
    IQ3_S = 21, "iq3_s", block(256, 110), own_tiles(256, 3968) { packets: [59, 57, 19, 26] };
    /// An index of ten bits and signs for every eight columns, with a 4-bit factor for every 16.
    IQ2_S = 22, "iq2_s", block(256, 82), own_tiles(256, 3008) { packets: [42, 42, 9, 15] };
    /// Nibbles that index IQ4_NL's table, with a 6-bit factor for every 32 columns.
    IQ4_XS = 23, "iq4_xs", block(256, 136), own_tiles(256, 4352) { dot_rows: 4, packets: [32, 32, 6, 5] };
    /// A signed byte.
    I8 = 24, "i8", block(1, 1);
    /// A signed halfword.
    I16 = 25, "i16", block(1, 2);
    /// A signed word.
    I32 = 26, "i32", block(1, 4);
    /// A signed doubleword.
    I64 = 27, "i64", block(1, 8);
    /// An index of 11 bits and an offset for every eight columns, with a 3-bit factor for every 16.
    IQ1_M = 29, "iq1_m", block(256, 56), own_tiles(256, 2048) { packets: [42, 42, 9, 15] };
    /// The top half of an fp32.
    BF16 = 30, "bf16", block(1, 2);
    /// Base-3 digits less one, five to a byte.
    TQ1_0 = 34, "tq1_0", block(256, 54), own_tiles(256, 1792) { packets: [32, 26, 5, 10] };
    /// Two bits less one, with one scale for 256 columns.
    TQ2_0 = 35, "tq2_0", block(256, 66), tiles_of(Q2_0);
    /// E2M1 nibbles with a power of two.
    MXFP4 = 39, "mxfp4", block(32, 17), own_tiles(32, 544) { packets: [34, 36, 10, 9] };
    /// E2M1 nibbles, with an E4M3 scale for every 16 columns.
    NVFP4 = 40, "nvfp4", block(64, 36), own_tiles(64, 1152) { packets: [34, 32, 2, 10] };
    /// One sign bit per weight.
    Q1_0 = 41, "q1_0", block(128, 18), own_tiles(128, 576) { dot_rows: 4, packets: [27, 24, 1, 7] };
    /// Two bits less one.
    Q2_0 = 42, "q2_0", block(64, 18), own_tiles(64, 576) { dot_rows: 4, packets: [31, 26, 2, 7] };
    /// A float with four bits of exponent and three of fraction.
    F8_E4M3 = 43, "f8_e4m3", block(1, 1);
    /// Q3_K, in tiles with an fp16 scale for every 16 columns.
    Q3_K_WIDE = 1011, "q3_K_wide", block(256, 110), own_tiles(32, 512) { packets: [36, 37, 5, 10] };
    /// Q4_K, in Q4_1's tiles.
    Q4_K_WIDE = 1012, "q4_K_wide", block(256, 144), tiles_of(Q4_1);
    /// Q5_K, in Q5_1's tiles.
    Q5_K_WIDE = 1013, "q5_K_wide", block(256, 176), tiles_of(Q5_1);
    /// Q6_K, in tiles with an fp16 scale for every 16 columns.
    Q6_K_WIDE = 1014, "q6_K_wide", block(256, 210),
        own_tiles(32, 896) { activation_bits: 16, pairs_stripes: true, packets: [52, 41, 3, 14] };
}

impl DataType {
    /// The name that GGUF tools print.
    pub const fn name(self) -> &'static str {
        self.facts().name
    }

    /// The GGUF type whose blocks it has. That is itself, but for the wide types, which only ask for other tiles of the
    /// same blocks.
    pub const fn in_gguf(self) -> Self {
        match self {
            Self::Q3_K_WIDE => Self::Q3_K,
            Self::Q4_K_WIDE => Self::Q4_K,
            Self::Q5_K_WIDE => Self::Q5_K,
            Self::Q6_K_WIDE => Self::Q6_K,
            other => other,
        }
    }

    /// Whether attention takes a cache of this type, and the DSP converts flat rows of it to and from fp32.
    pub const fn is_for_caches(self) -> bool {
        use DataType::*;
        matches!(self, F32 | F16 | BF16 | F8_E4M3 | Q8_0 | Q4_0 | Q4_1 | Q5_0 | Q5_1 | IQ4_NL)
    }

    /// Elements in one block. Rows are whole blocks.
    #[inline]
    pub const fn block_columns(self) -> usize {
        self.facts().block_columns
    }

    /// Bytes in one block.
    #[inline]
    pub const fn block_bytes(self) -> usize {
        self.facts().block_bytes
    }

    /// Stops the build at a row that the kernels cannot take.
    const fn check(self) {
        assert!(self.block_columns().is_power_of_two(), "a block's columns must be a power of two");
        match self.tiles() {
            Some(tiles) => tiles.check(self.block_columns()),
            None => assert!(self.block_columns() == 1, "a quantised type needs `own_tiles` or `tiles_of`"),
        }
    }
}

impl fmt::Display for DataType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
