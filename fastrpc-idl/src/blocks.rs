//! Where GGUF keeps the numbers of a block, for the types that the DSP reads and writes flat by [`Kernel::Quantise`] and
//! [`Kernel::Dequantise`]. The host makes their tiles from the same facts. Other types need no entry.
//!
//! A block's bits are numbered from its start, the lowest of each byte first.
//!
//! [`Kernel::Quantise`]: crate::walk::Kernel::Quantise
//! [`Kernel::Dequantise`]: crate::walk::Kernel::Dequantise

use crate::{DataType, LANES};
use core::ops::Range;

/// The private vectors that those kernels need: six squares of 32.
pub const PRIVATE_VECTORS: usize = 6 * LANES;

/// An array of numbers in a block.
///
/// The first `run` of them are in the lowest bits of consecutive bytes, the next `run` in the bits above, and so on until those
/// bytes are full. Then the next `run` bytes start. So with a `run` of 1 the numbers are simply packed end to end.
#[derive(Clone, Copy, Debug)]
pub struct Array {
    /// Its first byte.
    pub at: usize,
    /// Bits in each number: 1, 2, 4 or 8.
    pub width: usize,
    /// A power of two.
    pub run: usize,
}

impl Array {
    /// The block's bit at which a number starts.
    #[inline]
    pub fn start(self, index: usize) -> usize {
        // The bits that earlier runs take of a byte, counted on through those that are full. The DSP has no instruction
        // that divides.
        let bits_below = (index >> self.run.trailing_zeros()) * self.width;
        let byte = self.at + bits_below / 8 * self.run + (index & (self.run - 1));
        8 * byte + bits_below % 8
    }

    /// The block's bits that make up a number, lowest first.
    #[inline]
    pub fn bits(self, index: usize) -> Range<usize> {
        self.start(index)..self.start(index) + self.width
    }
}

/// The bits of a number: its low ones, and its high ones, which may be none. Each part is within a byte.
pub type Parts = [Range<usize>; 2];

/// Where the factors of a block's groups are.
#[derive(Clone, Copy, Debug)]
enum Factors {
    /// From their low bits up.
    Arrays(&'static [Array]),
    /// Bytes 4 to 7 have the scales' factors for the first four groups, and bytes 8 to 11 the minimums'. The other groups have their
    /// top two bits above those, and their low nibbles in bytes 12 to 15.
    SixBits,
}

/// The parts of a block: a *code* for each column, a *factor* for each *group* of columns, and an fp16 *scale* that all share.
/// A type with minimums has a second factor for each group, and a second scale.
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    /// The arrays that make up the codes, from their low bits up. TQ1_0 has digits in base 3 instead.
    pub codes: &'static [Array],
    /// Columns in a group: 16 or 32. It is 32 for a type with no factors.
    pub group: usize,
    factors: Factors,
    /// The byte at which the scale starts. Without one, the factors are small floats.
    pub scale: Option<usize>,
    /// The same for the scale of the minimums.
    pub min_scale: Option<usize>,
}

impl Layout {
    /// The block's bits that hold the code of a column, low part first.
    #[inline]
    pub fn code(&self, column: usize) -> Parts {
        parts(self.codes, column)
    }

    /// The ranges of a GGUF block's bits that hold the factor with this `index`, low part first. A factor is the small
    /// number by which one group of columns multiplies the block's scale. The minimums' factors are numbered after all the
    /// scales'.
    #[inline]
    pub fn factor(&self, index: usize) -> Parts {
        let Factors::Arrays(arrays) = self.factors else {
            // Q4_K and Q5_K have factors of six bits. Bytes 4 to 7 have the scales' for the first four groups, and bytes 8 to 11
            // the minimums'. The other groups have their top two bits above those, and their low nibbles in bytes 12 to 15.
            let (is_min, group) = (index / 8, index % 8);
            let shared_byte = 8 * (4 + 4 * is_min + group % 4);
            let nibble = 8 * (12 + group % 4) + 4 * is_min;
            return match group {
                ..4 => [shared_byte..shared_byte + 6, 0..0],
                _ => [nibble..nibble + 4, shared_byte + 6..shared_byte + 8],
            };
        };
        parts(arrays, index)
    }
}

#[inline]
fn parts(arrays: &[Array], index: usize) -> Parts {
    let bits = |part: usize| arrays.get(part).map_or(0..0, |array| array.bits(index));
    [bits(0), bits(1)]
}

/// Declares a constant for each type, and [`Layout::of`]. An array is written as `(at, width, run)`.
macro_rules! layouts {
    ($($name:ident: $codes:tt, $group:literal, $factors:tt, $scale:expr, $min_scale:expr;)*) => {
        $(#[doc = concat!("That of [`DataType::", stringify!($name), "`].")]
        pub const $name: Layout = Layout {
            codes: layouts!(@arrays $codes),
            group: $group,
            factors: layouts!(@factors $factors),
            scale: $scale,
            min_scale: $min_scale,
        };)*

        impl Layout {
            /// That of a type, if it has an entry.
            pub const fn of(data_type: DataType) -> Option<&'static Self> {
                match data_type {
                    $(DataType::$name => Some(&$name),)*
                    _ => None,
                }
            }
        }
    };
    (@arrays [$(($at:literal, $width:literal, $run:literal)),*]) => { &[$(Array { at: $at, width: $width, run: $run }),*] };
    (@factors SixBits) => { Factors::SixBits };
    (@factors $arrays:tt) => { Factors::Arrays(layouts!(@arrays $arrays)) };
}

layouts! {
    //      codes                       group  factors                     scale      min_scale
    Q1_0:   [(2, 1, 1)],                32,    [],                         Some(0),   None;
    Q2_0:   [(2, 2, 1)],                32,    [],                         Some(0),   None;
    TQ1_0:  [],                         32,    [],                         Some(52),  None;
    TQ2_0:  [(0, 2, 32)],               32,    [],                         Some(64),  None;
    MXFP4:  [(1, 4, 16)],               32,    [(0, 8, 1)],                None,      None;
    NVFP4:  [(4, 4, 8)],                16,    [(0, 8, 1)],                None,      None;
    Q2_K:   [(16, 2, 32)],              16,    [(0, 4, 16)],               Some(80),  Some(82);
    Q3_K:   [(32, 2, 32), (0, 1, 32)],  16,    [(96, 4, 8), (104, 2, 4)],  Some(108), None;
    Q4_K:   [(16, 4, 32)],              32,    SixBits,                    Some(0),   Some(2);
    Q5_K:   [(48, 4, 32), (16, 1, 32)], 32,    SixBits,                    Some(0),   Some(2);
    Q6_K:   [(0, 4, 64), (128, 2, 32)], 16,    [(192, 8, 1)],              Some(208), None;
    IQ4_XS: [(8, 4, 16)],               32,    [(4, 4, 1), (2, 2, 1)],     Some(0),   None;
}
