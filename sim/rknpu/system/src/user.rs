//! The caller's memory, read and written by byte offset as a kernel would, and the error numbers.

use crate::Errno;

pub const ENOENT: Errno = 2;
pub const EIO: Errno = 5;
pub const EBADF: Errno = 9;
pub const ENOMEM: Errno = 12;
pub const EFAULT: Errno = 14;
pub const EBUSY: Errno = 16;
pub const EINVAL: Errno = 22;
pub const ENOTTY: Errno = 25;
pub const ENOSPC: Errno = 28;
pub const ETIMEDOUT: Errno = 110;

/// An ioctl's argument, or an array that it points to.
pub struct User {
    start: *mut u8,
    len: usize,
}

impl User {
    /// # Safety
    /// 1. `start` must be null, or valid for `len` bytes while the value lives.
    /// 2. So must each pointer in those bytes that is given to [`User::follow`].
    pub unsafe fn new(start: *mut u8, len: usize) -> Result<Self, Errno> {
        if start.is_null() { Err(EFAULT) } else { Ok(Self { start, len }) }
    }

    /// The `len` bytes behind the pointer stored at `at`.
    pub fn follow(&self, at: usize, len: usize) -> Result<Self, Errno> {
        // SAFETY: obligation 2 of `new`.
        unsafe { Self::new(std::ptr::with_exposed_provenance_mut(self.u64(at) as usize), len) }
    }

    pub fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: obligation 1 of `new`.
        unsafe { std::slice::from_raw_parts_mut(self.start, self.len) }
    }

    pub fn u32(&self, at: usize) -> u32 {
        assert!(at + 4 <= self.len);
        // SAFETY: obligation 1 of `new`, and it is inside those bytes.
        unsafe { self.start.add(at).cast::<u32>().read_unaligned() }
    }

    pub fn u64(&self, at: usize) -> u64 {
        u64::from(self.u32(at)) | u64::from(self.u32(at + 4)) << 32
    }

    pub fn set_u32(&mut self, at: usize, value: u32) {
        self.bytes()[at..at + 4].copy_from_slice(&value.to_le_bytes());
    }

    pub fn set_u64(&mut self, at: usize, value: u64) {
        self.bytes()[at..at + 8].copy_from_slice(&value.to_le_bytes());
    }
}
