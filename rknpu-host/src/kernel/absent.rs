//! A system that is not Linux. It has no driver for these NPUs, so only a simulated board can be opened.

use super::{Kernel, Linux};
use std::ffi::c_void;
use std::io::{self, ErrorKind};
use std::ptr::NonNull;
use std::time::{Duration, UNIX_EPOCH};

/// Any clock will do, as a simulated job has ended before anyone waits for it.
pub(crate) fn monotonic_time() -> Duration {
    UNIX_EPOCH.elapsed().unwrap_or_default()
}

// SAFETY: it maps nothing.
unsafe impl Kernel for Linux {
    fn open(&self, _: &str) -> io::Result<i32> {
        Err(ErrorKind::NotFound.into())
    }

    fn read(&self, _: &str) -> io::Result<Vec<u8>> {
        Err(ErrorKind::NotFound.into())
    }

    unsafe fn close(&self, _: i32) {}

    unsafe fn ioctl(&self, _: i32, _: u32, _: *mut c_void) -> io::Result<()> {
        Err(ErrorKind::Unsupported.into())
    }

    fn mmap(&self, _: i32, _: usize, _: u64) -> io::Result<NonNull<u8>> {
        Err(ErrorKind::Unsupported.into())
    }

    unsafe fn munmap(&self, _: NonNull<u8>, _: usize) {}
}
