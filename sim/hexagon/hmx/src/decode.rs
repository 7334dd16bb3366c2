//! Opcodes. The modelled ones are the same in every version that has them.

use crate::Refusal;
use crate::layout::{Element, Kind, Layout};

/// The top eleven bits of the instructions that read memory, and of all the others.
const LOADS: u32 = 0x9200_0000;
const OTHERS: u32 = 0xA6E0_0000;
const MAJOR_OPCODE_MASK: u32 = 0xFFE0_0000;

/// Which activations a multiply reads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Reach {
    /// One tile, with every tap of a filter.
    Filter,
    /// Consecutive tiles, as further channels.
    Deep,
    /// One tile, moved up by some rows.
    Single,
}

/// What becomes of terms that a filter carries past the right edge of the tile.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Columns {
    /// They go to the other accumulator.
    Carry,
    /// They are dropped.
    Drop,
    /// They are dropped, and the other accumulator takes 32 more columns.
    Deep,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Opcode {
    Activation(Layout, Reach),
    Weight(Element, Columns),
    /// With the bytes moved: the low words, or the high words too.
    LoadBias(u32),
    StoreBias(u32),
    Clear(Kind),
    Swap(Kind),
    Convert(Kind),
    /// Writes the last convert's result, in rows (`:cm`) or interleaved.
    StoreConverted {
        rows: bool,
    },
    /// A convert and a store in one. `clamp` saturates integers, and turns negative floats into zero.
    Store {
        layout: Layout,
        retain: bool,
        clamp: bool,
    },
    /// The same for `2x1`: each two rows of integer sums are the low and high bytes of one row, which gives halfwords.
    StoreJoined {
        retain: bool,
        clamp: bool,
    },
}

/// The first version that has an instruction, or 68 for anything older. It is `None` for one that is not modelled.
///
/// The versions are those of `target/hexagon/tag_rev_info.c.inc` in qualcomm/qemu.
pub fn first_version(word: u32) -> Option<u32> {
    let is_split = matches!(decode(word).ok()?, Opcode::Convert(_) | Opcode::StoreConverted { .. });
    Some(if is_split { 73 } else { 68 })
}

/// What an HMX instruction word asks for, unless the simulator lacks it. `LOADS` is the major opcode of those that read
/// memory. The number of a bias load or store is its bytes. A store that retains leaves the accumulator as it is.
pub(crate) fn decode(word: u32) -> Result<Opcode, Refusal> {
    use {Element::*, Layout::*, Opcode::*};

    let low = word & 0xFF;
    let bytes = if low & 1 == 0 { Bytes } else { ByteRows };
    let retain = low & 8 != 0;
    // Bits 31:21, bit 13, the field that is usually Rt, and the low byte.
    Ok(match (word & MAJOR_OPCODE_MASK, word >> 13 & 1, word >> 8 & 31, low) {
        (LOADS, 0, 3, 0xFE) => LoadBias(256),
        (LOADS, 0, 3, 0xFF) => LoadBias(128),

        (LOADS, 0, _, 0xE4) => Activation(Halves, Reach::Filter),
        (LOADS, 0, _, 0xE2) => Activation(Halves, Reach::Deep),
        (LOADS, 0, _, 0xF8) => Activation(Halves, Reach::Single),
        (LOADS, 0, _, 0xEC | 0xED) => Activation(bytes, Reach::Filter),
        (LOADS, 0, _, 0xE0 | 0xE1) => Activation(bytes, Reach::Deep),
        (LOADS, 0, _, 0xF0 | 0xF1) => Activation(bytes, Reach::Single),

        (LOADS, 1, _, 0xEF) => Weight(Half, Columns::Carry),
        (LOADS, 1, _, 0xF3) => Weight(Half, Columns::Drop),
        (LOADS, 1, _, 0xF4) => Weight(Half, Columns::Deep),
        (LOADS, 1, _, 0xE0) => Weight(Byte, Columns::Carry),
        (LOADS, 1, _, 0xE7) => Weight(Byte, Columns::Drop),
        (LOADS, 1, _, 0xE8) => Weight(Byte, Columns::Deep),
        (LOADS, 1, _, 0xE1) => Weight(Nibble, Columns::Carry),
        (LOADS, 1, _, 0xEE) => Weight(Nibble, Columns::Deep),

        (OTHERS, 0, 0, 0x10) => StoreBias(128),
        (OTHERS, 0, 0, 0x16) => StoreBias(256),
        (OTHERS, 0, 0, 0x11) => Clear(Kind::Integer),
        (OTHERS, 0, 0, 0x13) => Clear(Kind::Float),
        (OTHERS, 0, 0, 0x14) => Swap(Kind::Integer),
        (OTHERS, 0, 0, 0x15) => Swap(Kind::Float),
        (OTHERS, 0, 0x17, 0x10) => Convert(Kind::Integer),
        (OTHERS, 0, 0x1A, 0x10) => Convert(Kind::Float),
        (OTHERS, 0, _, 0x18 | 0x19) => StoreConverted { rows: low & 1 != 0 },
        (OTHERS, 0, _, 0x04..=0x07 | 0x0C..=0x0F) => Store { layout: bytes, retain, clamp: low & 2 == 0 },
        (OTHERS, 1, _, 0x04 | 0x0C) => Store { layout: Halves, retain, clamp: false },
        (OTHERS, 1, _, 0x09) => Store { layout: Halves, retain: false, clamp: true },
        (OTHERS, 1, _, 0x0A | 0x0B) => StoreJoined { retain: false, clamp: low & 1 == 0 },
        (OTHERS, 1, _, 0x0E | 0x0F) => StoreJoined { retain: true, clamp: low & 1 == 0 },
        _ => return Err(Refusal::Unknown(word)),
    })
}
