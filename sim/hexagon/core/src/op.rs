//! The pre-resolved form of a packet, and the register numbering that it uses.

use crate::Thread;

/// Indices into the scalar file, after r0 to r31.
pub mod reg {
    pub const SP: u8 = 29;
    pub const FP: u8 = 30;
    pub const LR: u8 = 31;
    /// c0; the other control registers follow.
    pub const CONTROL: u8 = 32;
    pub const SA0: u8 = CONTROL;
    pub const LC0: u8 = CONTROL + 1;
    pub const SA1: u8 = CONTROL + 2;
    pub const LC1: u8 = CONTROL + 3;
    /// c4, which has no storage of its own.
    pub const PREDICATES: u8 = CONTROL + 4;
    pub const M0: u8 = CONTROL + 6;
    pub const USR: u8 = CONTROL + 8;
    pub const PC: u8 = CONTROL + 9;
    pub const UGP: u8 = CONTROL + 10;
    pub const GP: u8 = CONTROL + 11;
    pub const CS0: u8 = CONTROL + 12;
    pub const UPCYCLE: u8 = CONTROL + 14;
    pub const FRAMELIMIT: u8 = CONTROL + 16;
    pub const FRAMEKEY: u8 = CONTROL + 17;
    pub const PKTCOUNT: u8 = CONTROL + 18;
    pub const UTIMER: u8 = CONTROL + 30;
    pub const P0: u8 = 64;
    /// Always 0: the register part of an immediate, and the high half of a 32-bit operand.
    pub const ZERO: u8 = 68;
    /// Takes results that are not wanted.
    pub const SINK: u8 = 69;
    /// The first of the temporaries, which live for one packet.
    pub const TEMPORARY: u8 = 70;
}

/// Indices into the vector file, after v0 to v31.
pub mod vreg {
    /// Predicates are held as vectors of 0x00 and 0xFF bytes.
    pub const Q0: u8 = 32;
    /// What a gather read, and then which bytes of that are valid.
    pub const GATHERED: u8 = 36;
    /// Stands for the result of the packet's `.tmp` load, which a histogram reads without naming it.
    pub const IMPLIED: u8 = 38;
    pub const TEMPORARY: u8 = 39;
    pub const COUNT: usize = 64;
}

/// Unsafe because it may need AVX2.
pub type Handler = unsafe fn(&mut Thread, &Op);

/// One step of a packet. It reads all its sources before it writes.
#[derive(Clone, Copy)]
pub struct Op {
    /// What to run, for [`Kind::Compute`]. Testing this, not the kind, spares most steps an indirect jump.
    pub handler: Option<Handler>,
    pub kind: Kind,
    /// The result's low and high registers, then a second result.
    pub dst: [u8; 3],
    /// Each source's low and high registers.
    pub src: [[u8; 2]; 4],
    /// Added to each scalar source, so that registers and immediates are read alike.
    pub imm: [i32; 4],
    /// Modifier bits, or what the [`Kind`] says.
    pub aux: u32,
}

/// The steps that the run loop tells apart. A scalar address is source 0 + (source 1 << `aux`), a vector address is
/// source 0 & `aux`, and stored data is source 2.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Compute,
    /// Skips `aux` steps unless bit 0 of source 0 is set.
    Guard,
    LoadByte,
    LoadUnsignedByte,
    LoadHalf,
    LoadUnsignedHalf,
    LoadWord,
    LoadDouble,
    StoreByte,
    StoreHalf,
    StoreWord,
    StoreDouble,
    LoadVector,
    StoreVector,
    /// Source 3 is the mask.
    StoreMasked,
    HostCall,
    Device(Device),
}

/// The rarer steps that need the bus. Their sources are the instruction's operands, in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Device {
    /// `aux` is the size.
    LoadLocked,
    /// `aux` is the size.
    StoreConditional,
    ZeroLine,
    Clean,
    Invalidate,
    CleanInvalidate,
    InvalidateCode,
    Prefetch,
    L2Fetch,
    L2FetchWide,
    Release,
    Barrier,
    SyncThread,
    SyncCode,
    DmaStart,
    DmaLink,
    DmaPoll,
    DmaWait,
    DmaPause,
    DmaResume,
    Pause,
    /// `aux` words, held in `imm`, with the Rs and Rt of each as sources.
    Hmx,
    /// Reads the 64-bit counter whose low half is control register `aux`.
    Counter,
    /// Checks a new SP against `FRAMELIMIT`.
    CheckStack,
    /// Checks a new `USR` for modes that are not simulated.
    CheckModes,
    /// Sources: base, last offset, offsets and mask; `aux` is the element size, plus [`WIDE_OFFSETS`].
    Gather,
    /// As a gather, with the data as the high register of the mask's source.
    Scatter,
    ScatterAdd,
}

/// In the `aux` of a gather or scatter of halfwords: the offsets are a pair of word vectors.
pub const WIDE_OFFSETS: u32 = 8;

/// Bits of [`Packet::flow`].
pub mod flow {
    pub const BRANCH: u8 = 1;
    pub const END_LOOP0: u8 = 2;
    pub const END_LOOP1: u8 = 4;
}

/// A translated packet.
#[derive(Clone, Copy, Debug, Default)]
#[repr(align(32))]
pub struct Packet {
    pub pc: u32,
    /// Where its steps start in the cache's list.
    pub first: u32,
    pub cycles: u32,
    /// The vector registers that it reads early, one bit each.
    pub early_reads: u32,
    /// The vector registers that it writes.
    pub writes: u32,
    pub macs: u16,
    pub steps: u8,
    pub bytes: u8,
    pub flow: u8,
    pub hvx: bool,
    /// Whether it does something that a wait loop would not.
    pub works: bool,
}
