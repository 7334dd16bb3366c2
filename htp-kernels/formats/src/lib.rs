//! How each format's tiles unpack on HVX. `docs/tiles.md` gives their bytes, and `docs/adding-a-format.md` shows how to add one.
//!
//! Each [`TileFormat`] has a type of its name here, which implements [`Format`] in the module of its family: `simple`, `compact`
//! or `coded`. It does so once, for any [`Register`]. The DSP library runs that on real vectors, and `htp-packer` on symbolic
//! ones.
//!
//! Each iteration of a kernel takes `tiles`: the vectors of some whole tiles of a stripe. A *block* is 32 rows by 32 columns
//! of those, and unpacks to eight vectors of *fields*, a byte for each weight. All arguments but `tiles` are constants once a
//! kernel is inlined, so the offsets and shifts here cost nothing at run time.
#![no_std]

mod books;
mod bytes;
mod coded;
mod compact;
pub mod conversions;
mod register;
mod simple;
mod unpack;

pub use bytes::ByteRange;
pub use fastrpc_idl::{TileFormat, with_tile_formats};
pub use register::{Register, Table};
pub use simple::{FP4_VALUES, IQ4_VALUES};

use fastrpc_idl::VECTOR_BYTES;

/// Vectors of fields in a block. Each has four of its columns.
pub const FIELDS: usize = 8;

/// The type that stands for a [`TileFormat`].
pub trait Tiled {
    /// That format.
    const TILES: TileFormat;
}

macro_rules! declare_types {
    ($($name:ident)*) => {$(
        #[doc = concat!("The tiles of ", stringify!($name), ".")]
        #[allow(non_camel_case_types)]
        pub struct $name;

        impl Tiled for $name {
            const TILES: TileFormat = TileFormat::$name;
        }

        // A new row in the table of types stops the build here, until `Format` is implemented for it.
        const _: usize = <$name as Format>::VECTORS;
    )*};
}
with_tile_formats!([declare_types]);

/// Evaluates an expression with `$F` as the [`Format`] of a [`TileFormat`].
#[macro_export]
macro_rules! with_format {
    ($tiles:expr, $F:ident => $body:expr) => {
        $crate::with_tile_formats!([$crate::with_format] @arms $tiles, $F, $body,)
    };
    (@arms $tiles:expr, $F:ident, $body:expr, $($name:ident)*) => {
        match $tiles {
            $($crate::TileFormat::$name => {
                type $F = $crate::$name;
                $body
            })*
        }
    };
}

/// How some tiles unpack. A weight is `scale × (code − ZERO) + min`, and a code is an unsigned byte.
pub trait Format: Tiled {
    /// The code of a weight of zero.
    const ZERO: u8 = 0;
    /// The greatest magnitude of a code less `ZERO`.
    const LARGEST_CODE: u8 = Self::ZERO;
    /// Whether `min` counts. `ZERO` is then 0.
    const MINS: bool = false;
    /// Scales in each row of a block: 1, or 2 for 16 columns each.
    const GROUPS: usize = 1;
    /// A scale is an fp16 times a whole number, over two to this power.
    const FACTOR_FRACTION_BITS: u32 = 0;
    /// The order in which its columns come out.
    const ORDER: ColumnOrder = ColumnOrder::Plain;
    /// How many of the tables that it [looks up by segments](Register::look_up_segment) stay in registers, in the order of their
    /// first use. The others are loaded each time, from L2, which stalls for a packet.
    const KEPT_TABLES: usize = 4;
    /// What each field stands for, if fields are not the codes themselves. A field's code is then its value plus `ZERO`.
    const VALUES: Option<[i8; 16]> = None;

    /// Pairs of blocks in an iteration's `tiles`: at most eight.
    const PAIRS: usize = Self::TILES.step_columns() / 64;
    /// Vectors in an iteration's `tiles`.
    const VECTORS: usize = Self::TILES.stripe_bytes(Self::TILES.step_columns()) / VECTOR_BYTES;

    /// Vector `index` of a block's [`FIELDS`]: a word for each row, with four columns in `ORDER`.
    fn fields<R: Register>(tiles: &[R], block: usize, index: usize) -> R;

    /// The scale and minimum of each row, for one group of a block.
    fn scales<R: Register>(tiles: &[R], block: usize, group: usize) -> Scales<R>;

    /// For formats with 12-bit activations: the bytes whose nibbles are fields `2 * index` and the next.
    #[inline(always)]
    fn pairs<R: Register>(tiles: &[R], block: usize, index: usize) -> R {
        Self::fields(tiles, block, 2 * index).add_shifted_words(Self::fields(tiles, block, 2 * index + 1), 4)
    }

    /// Vector `index` of the eight that hold a block's codes, a byte for each weight. They are its unpacked `fields`
    /// themselves, unless those are indices into the format's `VALUES`. Then a code is the value plus `ZERO`, which makes
    /// it unsigned.
    #[inline(always)]
    fn codes<R: Register>(tiles: &[R], block: usize, index: usize) -> R {
        let fields = Self::fields(tiles, block, index);
        let table =
            &const { if let Some(values) = Self::VALUES { Some(Table::new(values, Self::ZERO)) } else { None } };
        match table {
            Some(table) => fields.look_up(table),
            None => fields,
        }
    }
}

/// The order in which a format's columns come out when it is unpacked the cheapest way.
///
/// A dot product does not mind the order, so the activations are arranged to match: once, instead of every tile.
/// `htp-kernels/src/ops/matmul/order.rs` has each as a formula.
#[derive(Clone, Copy)]
pub enum ColumnOrder {
    /// Vector `g` of fields has columns `4g` to `4g + 3`.
    Plain,
    /// Eight columns at a time: the even ones, from the low nibbles, and then the odd ones.
    Nibbles,
    /// The same, but the first sixteen columns as two exchanges leave them.
    ExchangedNibbles,
    /// That, in tiles that end half way through a vector.
    StraddlingNibbles,
    /// Pairs of bytes in such tiles, as one exchange leaves them, but for the last eight columns of a pair of blocks.
    StraddlingBytes,
    /// Sixteen columns at a time: vector `g` has every fourth of them, from the `g`th on.
    Transposed,
}

/// What turns the codes of 32 rows into weights, a row to a lane.
#[derive(Clone, Copy)]
pub struct Scales<R: Register> {
    /// What the codes are multiplied by.
    pub scale: R::Qfloat,
    /// What is then added, in fp32.
    pub min: R,
}

impl<R: Register> Scales<R> {
    #[inline(always)]
    fn without_min(scale: R::Qfloat) -> Self {
        Self { scale, min: R::zero() }
    }

    #[inline(always)]
    fn with_min([scale, min]: [R::Qfloat; 2]) -> Self {
        Self { scale, min: R::from_qfloat(min) }
    }
}
