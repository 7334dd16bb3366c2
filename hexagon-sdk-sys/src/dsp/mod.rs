//! What a DSP library imports. The functions exist only when compiling for Hexagon; types and constants always do.
//!
//! One unresolved import fails the whole load, so whatever firmware may lack is weak: a static of type `Option<fn>`.
//! Nothing variadic is declared, because Rust's Linux target and QuRT pass such arguments differently.

use core::ffi::c_void;

#[cfg(target_arch = "hexagon")]
mod imports;
mod power;

#[cfg(target_arch = "hexagon")]
pub use imports::*;
pub use power::*;

/// `HAP_mmap` protection: readable.
pub const HAP_PROT_READ: i32 = 1;
/// `HAP_mmap` protection: writable.
pub const HAP_PROT_WRITE: i32 = 2;
/// The address that `HAP_mmap` returns on failure. Treat null likewise.
pub const MAP_FAILED: usize = usize::MAX;

/// `HAP_debug` level.
pub const HAP_LEVEL_LOW: i32 = 0;
/// `HAP_debug` level.
pub const HAP_LEVEL_MEDIUM: i32 = 1;
/// `HAP_debug` level.
pub const HAP_LEVEL_HIGH: i32 = 2;
/// `HAP_debug` level.
pub const HAP_LEVEL_ERROR: i32 = 3;
/// `HAP_debug` level.
pub const HAP_LEVEL_FATAL: i32 = 4;

/// `qurt_hvx_lock` mode for 128-byte vectors.
pub const QURT_HVX_MODE_128B: u32 = 1;
/// What `qurt_thread_join` returns for a thread that has ended already. It is no failure.
pub const QURT_ENOTHREAD: i32 = 30;

/// `qurt_mem_cache_clean` operation on a range.
pub const QURT_MEM_CACHE_FLUSH: u32 = 0;
/// `qurt_mem_cache_clean` operation on a range.
pub const QURT_MEM_CACHE_INVALIDATE: u32 = 1;
/// `qurt_mem_cache_clean` operation on a range.
pub const QURT_MEM_CACHE_FLUSH_INVALIDATE: u32 = 2;
/// `qurt_mem_cache_clean` operation on the whole cache.
pub const QURT_MEM_CACHE_FLUSH_ALL: u32 = 3;
/// `qurt_mem_cache_clean` operation on the whole cache.
pub const QURT_MEM_CACHE_FLUSH_INVALIDATE_ALL: u32 = 4;
/// `qurt_mem_cache_clean` selector of the data cache.
pub const QURT_MEM_DCACHE: u32 = 1;

/// The argument of `qurt_thread_create`, with room for fields that newer firmware may read.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct ThreadAttr {
    /// Ends in NUL.
    pub name: [u8; 16],
    /// 0.
    pub tcb_partition: u8,
    /// 0xff for any hardware thread.
    pub affinity: u8,
    /// From 1, the highest, to 254.
    pub priority: u16,
    /// 0.
    pub asid: u8,
    /// 255 for the default.
    pub bus_priority: u8,
    /// 0xfffe for the default.
    pub timetest_id: u16,
    /// Bytes of stack.
    pub stack_size: u32,
    /// The stack's lowest address, aligned to 128.
    pub stack_addr: *mut c_void,
    reserved: [u32; 24],
}

#[cfg(target_arch = "hexagon")]
const _: () = {
    use crate::RemoteArg;
    assert_layout!(RemoteArg, 8);
    assert_layout!(ThreadAttr, 128, name: 0, priority: 18, bus_priority: 21, timetest_id: 22, stack_size: 24,
        stack_addr: 28);
};

impl ThreadAttr {
    /// The attributes of a QuRT thread, on a stack that the caller owns. The name is cut to 15 bytes, to leave room for its
    /// NUL. The other numbers are defaults: an affinity of 0xff allows any hardware thread, and 255 and 0xfffe ask for the
    /// default bus priority and `timetest_id`.
    pub fn new(name: &str, priority: u16, stack_addr: *mut c_void, stack_size: u32) -> Self {
        let mut padded = [0; 16];
        padded[..15].iter_mut().zip(name.bytes()).for_each(|(slot, byte)| *slot = byte);
        Self {
            name: padded,
            tcb_partition: 0,
            affinity: 0xff,
            priority,
            asid: 0,
            bus_priority: 255,
            timetest_id: 0xfffe,
            stack_size,
            stack_addr,
            reserved: [0; 24],
        }
    }
}

/// The opaque request of `compute_resource_acquire`. Its true size is not public, so this one is generous.
#[repr(C)]
#[derive(Clone, Debug, Default)]
pub struct ComputeResAttr([u64; 32]);
assert_layout!(ComputeResAttr, 256);

/// The opaque page list that `compute_resource_query_VTCM` fills in, likewise generous.
#[repr(C)]
#[derive(Clone, Debug, Default)]
pub struct VtcmLayout([u64; 32]);
assert_layout!(VtcmLayout, 256);

/// Called with `(resource id, context)` when another client waits for the resource. It should only set a flag.
pub type ReleaseCallback = unsafe extern "C" fn(u32, *mut c_void) -> i32;
