//! What differs between chips.

use std::fmt;

/// A Hexagon architecture version.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[allow(missing_docs)]
pub enum Arch {
    V68 = 68,
    V69 = 69,
    V73 = 73,
    V75 = 75,
    V79 = 79,
    V81 = 81,
}

impl Arch {
    /// The one with a number such as 79.
    pub fn of_version(version: u32) -> Option<Self> {
        let all = [Self::V68, Self::V69, Self::V73, Self::V75, Self::V79, Self::V81];
        all.into_iter().find(|&arch| arch as u32 == version)
    }
}

impl fmt::Display for Arch {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "v{}", *self as u32)
    }
}

/// One thread's issue costs, in core cycles. Memory and device costs are the [`Bus`](crate::Bus)'s to charge.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Timing {
    /// A packet with no HVX instruction.
    pub scalar_packet: u32,
    /// A packet with an HVX instruction.
    pub hvx_packet: u32,
    /// Added when a multiply, shift, permute or unaligned store reads a vector that the previous packet wrote.
    pub hvx_stall: u32,
    /// Added for a taken jump, call or return. Hardware loops are free.
    pub taken_branch: u32,
    /// Added for `vextract`, a round trip to the scalar core.
    pub vector_extract: u32,
    /// Added for a gather or scatter.
    pub gather: u32,
}

impl Default for Timing {
    /// Two cycles for each packet and each stall, and nothing else.
    fn default() -> Self {
        Self { scalar_packet: 2, hvx_packet: 2, hvx_stall: 2, taken_branch: 0, vector_extract: 0, gather: 0 }
    }
}

/// The chip that a [`CodeCache`](crate::CodeCache) decodes for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Config {
    /// Decides which instructions exist, and whether qfloat has hidden bits.
    pub arch: Arch,
    /// Issue costs.
    pub timing: Timing,
}
