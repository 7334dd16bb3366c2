//! What a packet has room for, and what each class of instruction takes of it.

use std::ops::{Add, AddAssign, SubAssign};

/// Something that the instructions of a packet share.
#[derive(Clone, Copy)]
enum Resource {
    Slot,
    /// One of the slots that reach memory.
    MemorySlot,
    /// Any of HVX's units, which are the next three kinds.
    Unit,
    ShiftUnit,
    PermuteUnit,
    Multiplier,
    VectorLoad,
    VectorStore,
}

const RESOURCES: usize = Resource::VectorStore as usize + 1;

/// A count of each [`Resource`].
#[derive(Clone, Copy, Default)]
pub struct Usage(pub [u8; RESOURCES]);

impl Usage {
    /// Any instructions that stay within this can be given slots and units.
    pub const PACKET: Self = {
        use Resource::*;
        Self::of(&[
            (Slot, 4),
            (MemorySlot, 2),
            (Unit, 4),
            (ShiftUnit, 1),
            (PermuteUnit, 1),
            (Multiplier, 2),
            (VectorLoad, 1),
            (VectorStore, 1),
        ])
    };

    /// The usage with these counts, and none of any other resource.
    const fn of(mut counts: &[(Resource, u8)]) -> Self {
        let mut usage = [0; RESOURCES];
        while let [(resource, count), rest @ ..] = counts {
            usage[*resource as usize] = *count;
            counts = rest;
        }
        Self(usage)
    }

    /// How far it goes beyond a packet.
    #[inline(always)]
    pub fn excess(self) -> i32 {
        self.0.into_iter().zip(Self::PACKET.0).map(|(used, room)| used.saturating_sub(room)).sum::<u8>().into()
    }

    /// Whether a packet has room for it.
    #[inline(always)]
    pub fn fits(self) -> bool {
        self.excess() == 0
    }
}

impl Add for Usage {
    type Output = Self;

    #[inline(always)]
    fn add(self, other: Self) -> Self {
        Self(std::array::from_fn(|index| self.0[index] + other.0[index]))
    }
}

impl AddAssign for Usage {
    #[inline(always)]
    fn add_assign(&mut self, other: Self) {
        *self = *self + other;
    }
}

impl SubAssign for Usage {
    #[inline(always)]
    fn sub_assign(&mut self, other: Self) {
        self.0 = std::array::from_fn(|index| self.0[index] - other.0[index]);
    }
}

/// A kind of instruction, by what it takes. Those of HVX are from section "HVX resources" of Qualcomm's manual.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Class {
    /// It moves a pointer on.
    Scalar,
    /// It adds an offset to a pointer, or makes a constant.
    Address,
    ScalarLoad,
    Load,
    /// A load that only an instruction of its own packet reads: `.tmp` in assembly. It needs no unit.
    TmpLoad,
    Store,
    /// Any unit will do.
    Alu,
    Shift,
    Permute,
    ShiftAndPermute,
    /// It takes one of the two.
    Multiplier,
    /// It takes both.
    Multipliers,
}

impl Class {
    /// What such an instruction takes of a packet. Each HVX unit counts twice: as a `Unit`, and as its own kind if it
    /// must be that.
    pub fn usage(self) -> Usage {
        use Resource::*;
        Usage::of(match self {
            Self::Scalar | Self::Address => &[(Slot, 1)],
            Self::ScalarLoad => &[(Slot, 1), (MemorySlot, 1)],
            Self::Load => &[(Slot, 1), (MemorySlot, 1), (Unit, 1), (VectorLoad, 1)],
            Self::TmpLoad => &[(Slot, 1), (MemorySlot, 1), (VectorLoad, 1)],
            Self::Store => &[(Slot, 1), (MemorySlot, 1), (Unit, 1), (VectorStore, 1)],
            Self::Alu => &[(Slot, 1), (Unit, 1)],
            Self::Shift => &[(Slot, 1), (Unit, 1), (ShiftUnit, 1)],
            Self::Permute => &[(Slot, 1), (Unit, 1), (PermuteUnit, 1)],
            Self::ShiftAndPermute => &[(Slot, 1), (Unit, 2), (ShiftUnit, 1), (PermuteUnit, 1)],
            Self::Multiplier => &[(Slot, 1), (Unit, 1), (Multiplier, 1)],
            Self::Multipliers => &[(Slot, 1), (Unit, 2), (Multiplier, 2)],
        })
    }
}
