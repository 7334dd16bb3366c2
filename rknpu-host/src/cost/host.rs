//! What the host's passes take: the bytes that they move, and the instructions of their loops.

use crate::Precision;
use crate::plan::{FormKind, Geometry};
use std::iter::Sum;
use std::ops::{Add, Mul};

/// Some of the host's work.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Work {
    /// Those that are read from memory or written to it. A row that stays in a thread's cache has none.
    pub bytes: f64,
    /// Those of AArch64.
    pub instructions: f64,
}

macro_rules! loops {
    ($($(#[$doc:meta])* $name:ident = $instructions:literal,)*) => {
        /// An inner loop of the host's.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[non_exhaustive]
        pub enum Loop {
            $($(#[$doc])* $name,)*
        }

        impl Loop {
            #[cfg(test)]
            pub(super) const ALL: &[Self] = &[$(Self::$name),*];

            /// For each element, as `cargo xtask rk3588 instructions` counts them under QEMU.
            pub(super) fn instructions(self) -> f64 {
                match self {
                    $(Self::$name => $instructions,)*
                }
            }
        }
    };
}

loops! {
    /// Copies floats.
    Copy = 0.64,
    /// Finds a row's scale, and rounds it to fp16.
    EncodeFp16 = 1.82,
    /// Rotates a row, finds its scale, and rounds it to int8.
    EncodeInt8 = 6.52,
    /// The same into nibbles.
    EncodeInt4 = 6.89,
    /// Takes a row's amount of the lead out of it.
    Lead = 2.46,
    /// Puts a byte of a row in its place among other rows'.
    Scatter = 0.38,
    /// Adds one slice's partial sum.
    AddSlice = 0.74,
    /// The same for int4's two halves.
    AddHalves = 2.02,
    /// The same for their first slice.
    JoinHalves = 1.02,
    /// The same in the RK3576's cube form.
    AddCube = 1.71,
    /// Scales a sum.
    Scale = 1.29,
    /// [`row::rms_norm`](crate::row::rms_norm).
    RmsNorm = 2.82,
    /// [`row::layer_norm`](crate::row::layer_norm).
    LayerNorm = 4.68,
    /// [`row::add`](crate::row::add), and the others with one operation.
    Arithmetic = 1.13,
    /// [`row::gate`](crate::row::gate).
    Gate = 7.51,
    /// [`Turns::apply`](crate::row::Turns::apply).
    Rope = 2.10,
    /// [`row::to_halves`](crate::row::to_halves).
    ToHalves = 0.90,
    /// Turns a score of attention into its weight in fp16.
    Softmax = 10.35,
    /// Writes one task's program, reads it back and checks it.
    Task = 35_900.0,
}

impl Loop {
    /// Its work on so many elements that are in the cache.
    pub fn over(self, elements: usize) -> Work {
        Work { bytes: 0.0, instructions: self.instructions() * elements as f64 }
    }
}

impl Work {
    /// Reading or writing so many bytes of memory.
    pub fn of_bytes(bytes: usize) -> Self {
        Self { bytes: bytes as f64, instructions: 0.0 }
    }

    /// The host's work to encode one row of floats into an input buffer. Unless the NPU takes plain rows, that includes
    /// scattering its atoms. For some int4 weights it includes taking out the lead, the one direction that the host
    /// multiplies itself.
    pub(crate) fn to_encode(geometry: Geometry) -> Self {
        let encode = match geometry.precision {
            Precision::Fp16 => Loop::EncodeFp16,
            Precision::Int8 => Loop::EncodeInt8,
            Precision::Int4 => Loop::EncodeInt4,
        };
        let scattered = if geometry.form() == FormKind::Row { 0 } else { geometry.a_bytes() };
        let depth = geometry.padded_depth();
        let lead = Loop::Lead.over(if geometry.has_lead { depth } else { 0 });
        Loop::Copy.over(depth)
            + lead
            + encode.over(depth)
            + Loop::Scatter.over(scattered)
            + Self::of_bytes(geometry.a_bytes())
    }

    /// The host's work to add up one row's partial sums for so many columns, and scale them to floats. For some int4
    /// weights that includes adding the product along the lead, a direction that their rows have in common. It is taken out
    /// of both operands before they are rounded, and costs the host one multiply-add for each column.
    pub(crate) fn to_sum(geometry: Geometry, columns: usize) -> Self {
        let partials = geometry.slices().len() * columns;
        let adding = match geometry.form() {
            FormKind::Row => Loop::AddSlice.over(partials),
            // In these forms the sums are first gathered into plain rows. int4 has two halves of each, for the
            // activations' high and low nibbles, and its first slice has a quicker loop.
            FormKind::Tall => Loop::JoinHalves.over(columns) + Loop::AddHalves.over(partials - columns),
            FormKind::Cube => Loop::AddCube.over(partials) + Loop::AddSlice.over(columns),
        };
        let lead = Loop::Arithmetic.over(if geometry.has_lead { columns } else { 0 });
        adding + lead + Loop::Scale.over(columns) + Self::of_bytes(geometry.sum_bytes() * partials)
    }

    /// One column of a transient B. It is read for its channels' sizes, which costs about as much as a layer norm, and
    /// then read again and written.
    pub(crate) fn to_pack(geometry: Geometry) -> Self {
        let again = Self::of_bytes(2 * geometry.row_bytes()) + Loop::LayerNorm.over(geometry.padded_depth());
        Self::to_encode(geometry) + again + Loop::Scatter.over(geometry.row_bytes())
    }
}

impl Add for Work {
    type Output = Self;

    fn add(self, more: Self) -> Self {
        Self { bytes: self.bytes + more.bytes, instructions: self.instructions + more.instructions }
    }
}

impl Mul<usize> for Work {
    type Output = Self;

    fn mul(self, times: usize) -> Self {
        Self { bytes: self.bytes * times as f64, instructions: self.instructions * times as f64 }
    }
}

impl Sum for Work {
    fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
        all.fold(Self::default(), Add::add)
    }
}
