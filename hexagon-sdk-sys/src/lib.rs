//! Raw FastRPC, QuRT and HAP declarations, usable without the Hexagon SDK.
//!
//! The crate root has what both processors share. [`host`] describes `libcdsprpc`, which the caller loads at run time.
//! [`dsp`] declares what a DSP library imports from the process that loads it. Nothing is linked here.
//!
//! Functions keep their C names. Unless stated, they return 0 or a code from [`error`].
//! Sources: the headers of `qualcomm/fastrpc`, `qualcomm/hexagon-hypervisor` and `strongtz/cdsp_peak`, and the calls
//! that ggml's C backend makes.
#![no_std]
#![cfg_attr(target_arch = "hexagon", feature(linkage))]

use core::ffi::c_void;

/// Asserts a type's size and field offsets at compile time.
macro_rules! assert_layout {
    ($ty:ty, $size:expr $(, $field:ident: $offset:expr)*) => {
        static_assertions::const_assert_eq!(size_of::<$ty>(), $size);
        $(static_assertions::const_assert_eq!(core::mem::offset_of!($ty, $field), $offset);)*
    };
}

pub mod dsp;
pub mod error;
pub mod host;

/// The path of this crate's build script, which a test can run on other headers.
#[cfg(feature = "sdk-check")]
pub const CHECK_SCRIPT: &str = env!("SDK_CHECK_SCRIPT");

/// A buffer argument of a remote call.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct RemoteBuf {
    /// First byte.
    pub ptr: *mut c_void,
    /// Length in bytes.
    pub len: usize,
}

/// One argument of a remote call. The driver converts between the host's width and the DSP's.
#[repr(C)]
#[derive(Clone, Copy)]
pub union RemoteArg {
    /// An input or output buffer.
    pub buf: RemoteBuf,
    /// An input or output handle, held in the element itself.
    pub handle: u64,
}

/// The word that describes a call: its method and how many arguments of each kind follow, in this order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Scalars {
    /// Method number, below 32.
    pub method: u8,
    /// Input buffers.
    pub in_bufs: u8,
    /// Output buffers.
    pub out_bufs: u8,
    /// Input handles, below 16.
    pub in_handles: u8,
    /// Output handles, below 16.
    pub out_handles: u8,
}

impl Scalars {
    // From the top, the word has 3 bits of attributes, 5 for the method, 8 for each count of buffers and 4 for each of handles.
    const METHOD_MASK: u8 = 0x1f;
    const HANDLE_BITS: u32 = 4;
    const HANDLE_MASK: u8 = (1 << Self::HANDLE_BITS) - 1;

    /// The runtime's call that opens a library: the URI's length, the URI, and the handle to fill in.
    pub const OPEN: Self = Self { method: 0, in_bufs: 2, out_bufs: 0, in_handles: 0, out_handles: 1 };
    /// The runtime's call that closes a handle.
    pub const CLOSE: Self = Self { method: 1, in_bufs: 0, out_bufs: 0, in_handles: 1, out_handles: 0 };

    /// Packs the fields, keeping the bits that fit.
    pub const fn to_bits(self) -> u32 {
        let handles = (self.in_handles << Self::HANDLE_BITS) | (self.out_handles & Self::HANDLE_MASK);
        u32::from_be_bytes([self.method & Self::METHOD_MASK, self.in_bufs, self.out_bufs, handles])
    }

    /// Unpacks the word that describes a FastRPC call. From the top it has three bits of attributes, which are ignored,
    /// five for the method, eight for each count of buffers, and four for each count of handles.
    pub const fn from_bits(bits: u32) -> Self {
        let [method, in_bufs, out_bufs, handles] = bits.to_be_bytes();
        Self {
            method: method & Self::METHOD_MASK,
            in_bufs,
            out_bufs,
            in_handles: handles >> Self::HANDLE_BITS,
            out_handles: handles & Self::HANDLE_MASK,
        }
    }
}
static_assertions::const_assert_eq!(Scalars::OPEN.to_bits(), 0x0002_0001);
static_assertions::const_assert_eq!(Scalars::CLOSE.to_bits(), 0x0100_0010);

/// An opaque packet queue between host and DSP.
pub type Queue = *mut c_void;
/// Called with `(queue, error, context)` when a packet arrives or the queue fails.
pub type QueueCallback = Option<unsafe extern "C" fn(Queue, i32, *mut c_void)>;

/// A reference to shared memory that travels with a queue packet. Both sides have the same layout.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct QueueBuffer {
    /// A descriptor that the host has mapped with `fastrpc_mmap`.
    pub fd: u32,
    /// Length in bytes. 0 means the whole buffer, and needs offset 0.
    pub size: u32,
    /// Start within the buffer.
    pub offset: u32,
    /// `DSPQUEUE_BUFFER_FLAG_*`.
    pub flags: u32,
    /// For the reader, its own address of the range, with `offset` included.
    pub address: u64,
}
assert_layout!(QueueBuffer, 24, fd: 0, size: 4, offset: 8, flags: 12, address: 16);

/// Takes a reference on the mapping.
pub const DSPQUEUE_BUFFER_FLAG_REF: u32 = 0x04;
/// Drops a reference on the mapping.
pub const DSPQUEUE_BUFFER_FLAG_DEREF: u32 = 0x08;
/// Flushes the range from the writer's caches.
pub const DSPQUEUE_BUFFER_FLAG_FLUSH_SENDER: u32 = 0x10;
/// Invalidates the range in the writer's caches.
pub const DSPQUEUE_BUFFER_FLAG_INVALIDATE_SENDER: u32 = 0x20;
/// Flushes the range from the reader's caches.
pub const DSPQUEUE_BUFFER_FLAG_FLUSH_RECIPIENT: u32 = 0x40;
/// Invalidates the range in the reader's caches.
pub const DSPQUEUE_BUFFER_FLAG_INVALIDATE_RECIPIENT: u32 = 0x80;
/// The timeout that never expires.
pub const DSPQUEUE_TIMEOUT_NONE: u32 = 0xffff_ffff;
/// Most bytes in a request or response ring.
pub const DSPQUEUE_MAX_QUEUE_SIZE: u32 = 16 << 20;
/// Most bytes in one packet's message.
pub const DSPQUEUE_MAX_MESSAGE_SIZE: u32 = 64 << 10;
/// Most buffers in one packet.
pub const DSPQUEUE_MAX_BUFFERS: u32 = 64;
