//! The system calls through which the NPU is reached.

#[cfg_attr(unix, path = "linux.rs")]
#[cfg_attr(not(unix), path = "absent.rs")]
mod system;

pub(crate) use system::monotonic_time;

use std::ffi::c_void;
use std::io;
use std::ptr::NonNull;

/// Linux's error numbers, which a simulated board gives on any system.
pub(crate) mod errno {
    pub const ENOMEM: i32 = 12;
    pub const EFAULT: i32 = 14;
    pub const EINVAL: i32 = 22;
    pub const ENOSPC: i32 = 28;
    pub const ETIMEDOUT: i32 = 110;
}

/// The operating system, as far as this crate uses it. [`Linux`] is the real one.
///
/// # Safety
/// 1. A mapping must be page-aligned.
/// 2. It must be readable and writable for its length until it is unmapped.
pub unsafe trait Kernel: Send + Sync {
    /// Opens a device node for reading and writing.
    fn open(&self, path: &str) -> io::Result<i32>;

    /// Reads a file under `/proc` or `/sys`.
    fn read(&self, path: &str) -> io::Result<Vec<u8>>;

    /// Closes a descriptor.
    ///
    /// # Safety
    /// 1. `fd` must come from [`open`](Self::open).
    /// 2. It must not be used afterwards.
    unsafe fn close(&self, fd: i32);

    /// Makes a driver request.
    ///
    /// # Safety
    /// 1. `arg` must point to the structure that `request` takes.
    /// 2. The pointers and kernel objects in that must be valid.
    unsafe fn ioctl(&self, fd: i32, request: u32, arg: *mut c_void) -> io::Result<()>;

    /// Makes a shared, writable mapping.
    fn mmap(&self, fd: i32, len: usize, offset: u64) -> io::Result<NonNull<u8>>;

    /// Ends a mapping.
    ///
    /// # Safety
    /// 1. The mapping must come from [`mmap`](Self::mmap).
    /// 2. It must not be used afterwards.
    unsafe fn munmap(&self, start: NonNull<u8>, len: usize);
}

/// The running kernel, called through the C library so that `LD_PRELOAD` tools see every call.
#[derive(Clone, Copy, Debug)]
pub struct Linux;
