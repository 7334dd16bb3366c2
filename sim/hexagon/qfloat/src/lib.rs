//! The floating point of Hexagon's vector unit (HVX), bit for bit, one function per instruction.
//!
//! `sf` and `hf` are IEEE binary32 and binary16. `qf32` and `qf16` are *qfloat*: a two's complement significand that
//! need not be normalised, above an exponent field. Arithmetic always gives qfloat, and behaves in one of two ways
//! ([`Flavour`]). In the extended flavour each 32-bit lane of a register has four [`Hidden`] bits beside its data:
//!
//! - L is the significand's last bit, below those that the lane holds.
//! - R says that rounding has added one more to that.
//! - E is a ninth bit of the exponent.
//! - Q differs from R if the result was inexact.
//!
//! `definition.rs` states the rules for one lane. `parallel.rs` is the same for several at a time, and is what runs.
//!
//! Functions carry the names that LLVM gives the instructions, without `V6_`. They take a [`Source`] where the
//! instruction reads a qfloat and a [`Vector`] where it reads anything else. A function that returns a plain
//! [`Vector`] leaves the hidden bits of its destination at [`HIDDEN_RESET`]. The multiplies by a scalar register are
//! the vector forms with that register repeated. `docs/simulator-floats.md` says how far each result can be trusted.
//!
//! ```
//! use hvx_qfloat::{Flavour, vconv_sf_qf32, vmpy_qf32_sf};
//!
//! let ones = std::array::from_fn(|byte| 1f32.to_le_bytes()[byte % 4]);
//! let square = |flavour| {
//!     let product = vconv_sf_qf32(flavour, vmpy_qf32_sf(flavour, &ones, &ones).source());
//!     f32::from_le_bytes([product[0], product[1], product[2], product[3]])
//! };
//! assert_eq!(square(Flavour::Extended), 1.0);
//! assert_eq!(square(Flavour::Legacy), 1.0000001);
//! ```

mod arithmetic;
mod compare;
mod convert;
#[cfg(test)]
mod definition;
mod format;
mod hidden;
mod lanes;
mod parallel;
mod simd;
#[cfg(test)]
mod tests;

pub use arithmetic::*;
pub use compare::*;
pub use convert::*;
pub use hidden::*;

/// The data of a vector register, in memory order.
pub type Vector = [u8; 128];

/// The hidden bits of a vector register: the low four bits of one byte for each 32-bit lane.
///
/// From high to low they are L, R, E and Q for `qf32`; for `qf16`, L and R of the odd halfword, then of the even one.
pub type Hidden = [u8; 32];

/// The hidden bits after any write that is not a qfloat result. They give a word the value it has on a legacy chip.
pub const HIDDEN_RESET: Hidden = [0xA; 32];

/// A predicate register: bit `i` belongs to byte `i` of a vector.
pub type Predicate = u128;

/// The rules that a chip's qfloat follows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flavour {
    /// Up to v75: an implied low 1, and no zero, infinity or NaN. Hidden bits are ignored and come out reset.
    Legacy,
    /// v79 and v81: hidden bits, rounding to nearest even, zeros, infinities and NaNs.
    Extended,
}

/// A register read as qfloat.
#[derive(Clone, Copy, Debug)]
pub struct Source<'a> {
    /// Its 128 bytes.
    pub data: &'a Vector,
    /// Its hidden bits.
    pub hidden: &'a Hidden,
}

impl<'a> From<&'a Vector> for Source<'a> {
    /// The register as a load leaves it.
    #[inline]
    fn from(data: &'a Vector) -> Self {
        Self { data, hidden: &HIDDEN_RESET }
    }
}

/// A qfloat result.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Qfloat {
    /// Its 128 bytes.
    pub data: Vector,
    /// Its hidden bits.
    pub hidden: Hidden,
}

impl Qfloat {
    /// This result as the operand of another instruction.
    #[inline]
    pub fn source(&self) -> Source<'_> {
        Source { data: &self.data, hidden: &self.hidden }
    }
}
