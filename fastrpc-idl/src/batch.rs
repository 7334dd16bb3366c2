//! Batches: lists of ops that the DSP runs in order for one queue packet or call.
//!
//! The descriptors lie in a [`Control`] block in shared memory. The packets themselves are a [`Request`] and a [`Reply`].

use crate::fence::Membership;
use crate::trace::{Event, TRACK_EVENTS, TRACKS};
use crate::{LANES, VECTOR_BYTES, wire_enum};
use bytemuck::{Pod, Zeroable};
use core::mem::offset_of;
use static_assertions::const_assert_eq;

/// Shared buffers are whole pages.
pub const PAGE_BYTES: usize = 4096;
/// Most buffers that one batch can name.
pub const MAX_BUFFERS: usize = 64;
/// Most buffers that stay mapped.
pub const MAX_MAPPINGS: usize = 256;
/// Most ops in a batch.
pub const MAX_OPS: usize = 2048;
/// Most tensors of an op.
pub const MAX_OP_TENSORS: usize = 10;
/// Most tensors in a batch.
pub const MAX_TENSORS: usize = 4 * MAX_OPS;
/// Most words of parameters and constants in a batch.
pub const MAX_WORDS: usize = 1 << 16;
/// Most batches that are sent and not yet answered.
pub const MAX_IN_FLIGHT: usize = 4;
/// A [`TensorDesc::buffer`] that stands for [`Tables::words`].
pub const WORDS_BUFFER: u32 = u32::MAX;
/// One that stands for VTCM. Such a tensor is *resident*, and lies below its op's [area](OpDesc::area).
pub const VTCM_BUFFER: u32 = u32::MAX - 1;

/// A shared buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct BufferDesc {
    /// Its file descriptor in the host process.
    pub fd: u32,
    /// Its size.
    pub bytes: u32,
}

/// A tensor within a buffer. Dimension 0 is the row, and is contiguous unless the op has strides of its own.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct TensorDesc {
    /// Index into [`Tables::buffers`].
    pub buffer: u32,
    /// Its first byte in the buffer.
    pub offset: u32,
    /// Bytes from there to past its last one. The DSP touches nothing outside.
    pub extent: u32,
    /// A [`DataType`](crate::DataType). Quantised weights are in tiles.
    pub data_type: u32,
    /// Elements along each dimension.
    pub shape: [u32; 4],
    /// Bytes per index of dimensions 1 to 3. In tiles, the first is per stripe of 32 rows.
    pub strides: [u32; 3],
}

wire_enum! {
    /// What an op computes.
    Opcode {
        /// Weights times activations, with [`matmul::Params`](crate::matmul::Params).
        Product = 1,
        /// Starts to copy the rows of its first tensor to its second, one of which is resident. Later ops run meanwhile,
        /// up to one that [awaits](flags::AWAITS_MOVES) it.
        Move = 2,
        /// A [`Walk`](crate::walk::Walk).
        Walk = 3,
        /// Attention, with [`attention::Params`](crate::attention::Params).
        Attention = 4,
        /// The rows of tiled weights that I32 ids pick, or all, in fp32. Its tensors are the tiles, any ids and the
        /// result; its parameters the threads, and the columns of a job.
        TiledRows = 5,
        /// The sum of F32 rows, which replaces each of them. Its parameters are the threads, the vectors in a unit, and
        /// a bit for each row that counts.
        Total = 6,
        /// Waits for the other members of the batch's board. The start of its range is the barrier's number.
        Barrier = 7,
        /// Drops mappings. Its parameters are a [`BufferDesc`] for each unit.
        Unmap = 8,
        /// A convolution or pooling, with [`stencil::Params`](crate::stencil::Params).
        Stencil = 9,
    }
}

/// One op.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct OpDesc {
    /// An [`Opcode`].
    pub opcode: u32,
    /// The start and the end of its entries in [`Tables::tensors`]. The opcode gives their order.
    pub tensors: [u32; 2],
    /// Where its parameters start in [`Tables::words`].
    pub params: u32,
    /// The start and the end of the units that this process computes. For a product they are stripes of its results.
    pub units: [u32; 2],
    /// The start and the end of the VTCM that it works in, in vectors.
    pub area: [u32; 2],
    /// For a product, the vectors at the end of VTCM that its weights arrive in.
    pub ring: u32,
    /// As it starts, the [early](flags::EARLY) ops before this index may request their weights.
    pub ahead: u32,
    /// The sum of some [`flags`].
    pub flags: u32,
}

/// The bits of [`OpDesc::flags`].
///
/// A *group* is a run of ops that hand each other values in VTCM, or a single op. If one finds that HMX's arithmetic will not do
/// for its operands, the group is *spoilt*. Further ops then compute its results again, from operands that it has left alone.
pub mod flags {
    /// It is the first of a group. VTCM may change hands before it.
    pub const OPENS_GROUP: u32 = 1;
    /// It runs only if the last group was spoilt.
    pub const FALLBACK: u32 = 2;
    /// It starts once all earlier [moves](super::Opcode::Move) have ended. So does any op that opens a group or is a fallback.
    pub const AWAITS_MOVES: u32 = 4;
    /// It is a product that meets all its weights once and in order, so they can be requested before it starts.
    pub const EARLY: u32 = 8;
}

/// The descriptors of one request.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Tables {
    /// The buffers that it uses. Each is mapped when an op first needs it, and stays so.
    pub buffers: [BufferDesc; MAX_BUFFERS],
    /// The tensors of one op after another.
    pub tensors: [TensorDesc; MAX_TENSORS],
    /// The ops, in order.
    pub ops: [OpDesc; MAX_OPS],
    /// Parameters and small constant tensors. Ops that are alike share them.
    pub words: [u32; MAX_WORDS],
}
const_assert_eq!(size_of::<Tables>() % VECTOR_BYTES, 0);

/// The DSP's sign of life, which it flushes as it works.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Heartbeat {
    /// Changes whenever work advances.
    pub beats: u32,
    /// Index of the op under way.
    pub op: u32,
    rest_of_line: [u32; LANES - 2],
}

/// The memory that host and DSP share for a session. Each field starts a cache line and has one writer.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Control {
    /// From the host. A request uses the entry of its sequence number, modulo their count.
    pub tables: [Tables; MAX_IN_FLIGHT],
    /// From the DSP, at any time.
    pub heartbeat: Heartbeat,
    /// From the DSP, if [`Request::trace`] is set.
    pub events: [[Event; TRACK_EVENTS]; TRACKS],
}
const_assert_eq!(offset_of!(Control, heartbeat) % VECTOR_BYTES, 0);
const_assert_eq!(offset_of!(Control, events) % VECTOR_BYTES, 0);
const_assert_eq!(size_of::<[Event; TRACK_EVENTS]>() % VECTOR_BYTES, 0);

/// A packet from the host.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Request {
    /// Comes back in the reply.
    pub sequence: u32,
    /// Entries of [`Tables::buffers`] in use.
    pub buffers: u32,
    /// Entries of [`Tables::tensors`] in use.
    pub tensors: u32,
    /// Entries of [`Tables::ops`] in use.
    pub ops: u32,
    /// Entries of [`Tables::words`] in use.
    pub words: u32,
    /// A bit for each track that is to record events.
    pub trace: u32,
    /// Where its barriers are.
    pub membership: Membership,
}

wire_enum! {
    /// How a request ended.
    Status {
        /// All of it was done.
        Ok = 0,
        /// A descriptor or a tensor's content makes no sense.
        Invalid = 1,
        /// The firmware refused a mapping, VTCM or HMX.
        Resource = 2,
        /// The library panicked. The message names the file and line.
        Panic = 3,
        /// Another member of the board failed, or did not come.
        Peer = 4,
    }
}

/// Bytes that [`Reply::message`] can hold.
pub const MESSAGE_BYTES: usize = 192;

/// A packet from the DSP.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Reply {
    /// That of the request.
    pub sequence: u32,
    /// A [`Status`].
    pub status: u32,
    /// Ops that finished. After a failure, this is the index of the one that failed.
    pub ops_done: u32,
    /// Ops that HMX computed, in groups that were not spoilt.
    pub hmx_ops: u32,
    /// How often a group had to be computed again, as HMX's arithmetic would not do.
    pub retries: u32,
    /// Keeps the next field aligned.
    pub padding: u32,
    /// Core cycles from taking the request to replying.
    pub cycles: u64,
    /// The same time by the chip's timer.
    pub ticks: u32,
    /// Pages that had to be mapped.
    pub mapped_pages: u32,
    /// If a mapping succeeded only after others were dropped, the pages that proved too many. Else 0.
    pub refused_pages: u32,
    /// Events that each track had to record, which may be more than it had room for.
    pub events: [u32; TRACKS],
    /// Bytes of `message` in use.
    pub message_bytes: u32,
    /// The cause of a failure, in UTF-8.
    pub message: [u8; MESSAGE_BYTES],
}
