//! The sizes of weight tiles. `docs/tiles.md` gives their contents.

use crate::VECTOR_BYTES;

/// The byte layout of a tile: 32 rows of a quantised matrix by [`columns`](Self::columns).
///
/// Tiles that share their rows follow one another and form a *stripe*. Each layout is named after the simplest type
/// that uses it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(non_camel_case_types)]
pub enum TileFormat {
    /// One sign bit per weight.
    Q1_0,
    /// Two bits less one.
    Q2_0,
    /// Two bits, with a scale and a minimum for every 16 columns.
    Q2_K,
    /// Three bits, with a scale for every 16 columns.
    Q3_K,
    /// Nibbles less eight.
    Q4_0,
    /// Nibbles with a scale and a minimum.
    Q4_1,
    /// Nibbles that index a non-linear table.
    IQ4_NL,
    /// E2M1 nibbles with a power of two.
    MXFP4,
    /// Five bits less sixteen.
    Q5_0,
    /// Five bits with a scale and a minimum.
    Q5_1,
    /// Six bits, with a scale for every 16 columns.
    Q6_K,
    /// Signed bytes.
    Q8_0,
}

impl TileFormat {
    /// Every format.
    pub const ALL: [Self; 12] = {
        use TileFormat::*;
        [Q1_0, Q2_0, Q2_K, Q3_K, Q4_0, Q4_1, IQ4_NL, MXFP4, Q5_0, Q5_1, Q6_K, Q8_0]
    };

    /// Rows in a tile of any format.
    pub const ROWS: usize = 32;

    /// Columns in a tile.
    pub const fn columns(self) -> usize {
        match self {
            Self::Q1_0 => 128,
            Self::Q2_0 => 64,
            _ => 32,
        }
    }

    /// Bytes in a tile.
    pub const fn bytes(self) -> usize {
        match self {
            Self::Q2_K => 336,
            Self::Q3_K => 512,
            Self::MXFP4 => 544,
            Self::Q1_0 | Self::Q2_0 | Self::Q4_0 | Self::IQ4_NL => 576,
            Self::Q4_1 => 640,
            Self::Q5_0 => 704,
            Self::Q5_1 => 768,
            Self::Q6_K => 896,
            Self::Q8_0 => 1088,
        }
    }

    /// Bytes of a stripe that is `columns` wide, a multiple of the tile's width.
    pub const fn stripe_bytes(self, columns: usize) -> usize {
        (columns >> self.columns().ilog2()) * self.bytes()
    }

    /// Bits of each activation on HVX. Q8_0 and the layouts of Q4_K to Q6_K get more than eight: models keep their most
    /// sensitive matrices in those, and for one token DMA takes longer than the extra multiplications.
    pub const fn activation_bits(self) -> usize {
        match self {
            Self::Q5_1 | Self::Q6_K | Self::Q8_0 => 16,
            Self::Q4_1 => 12,
            _ => 8,
        }
    }

    /// The bytes that hold those bits.
    pub const fn activation_bytes(self) -> usize {
        self.activation_bits().div_ceil(8)
    }

    /// Whether one row of activations goes quicker through two stripes at once.
    pub const fn pairs_stripes(self) -> bool {
        matches!(self, Self::Q4_0 | Self::Q4_1 | Self::Q6_K | Self::Q8_0)
    }

    /// Columns that a kernel takes in one *step*: the fewest, from 64, whose tiles fill whole vectors.
    pub const fn step_columns(self) -> usize {
        let mut columns = 64;
        while columns < self.columns() || !self.stripe_bytes(columns).is_multiple_of(VECTOR_BYTES) {
            columns *= 2;
        }
        columns
    }
}
