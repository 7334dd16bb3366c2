//! The system calls on Linux and Android.

use super::{Kernel, Linux};
use std::ffi::{CString, c_void};
use std::io;
use std::ptr::NonNull;
use std::time::Duration;

/// The reading of the clock that the drivers' deadlines are on.
pub(crate) fn monotonic_time() -> Duration {
    let mut now = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `now` is a place to write; this clock always exists.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut now) };
    Duration::new(now.tv_sec as u64, now.tv_nsec as u32)
}

fn checked(status: i32) -> io::Result<i32> {
    if status < 0 { Err(io::Error::last_os_error()) } else { Ok(status) }
}

// SAFETY: `mmap` asks for a readable and writable mapping, and the kernel aligns it.
unsafe impl Kernel for Linux {
    fn open(&self, path: &str) -> io::Result<i32> {
        let path = CString::new(path)?;
        // SAFETY: the path is a C string.
        checked(unsafe { libc::open(path.as_ptr(), libc::O_RDWR | libc::O_CLOEXEC) })
    }

    fn read(&self, path: &str) -> io::Result<Vec<u8>> {
        std::fs::read(path)
    }

    unsafe fn close(&self, fd: i32) {
        // SAFETY: the caller owns the descriptor.
        unsafe { libc::close(fd) };
    }

    /// Makes the request, and repeats it if a signal interrupts it.
    unsafe fn ioctl(&self, fd: i32, request: u32, arg: *mut c_void) -> io::Result<()> {
        loop {
            // SAFETY: obligations 1 and 2 of `Kernel::ioctl`.
            match checked(unsafe { libc::ioctl(fd, request as _, arg) }) {
                // Only `rocket`'s wait is interruptible, and its deadline is absolute.
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                outcome => return outcome.map(drop),
            }
        }
    }

    fn mmap(&self, fd: i32, len: usize, offset: u64) -> io::Result<NonNull<u8>> {
        let access = libc::PROT_READ | libc::PROT_WRITE;
        let offset = offset.try_into().map_err(io::Error::other)?;
        // SAFETY: the kernel picks the address, so nothing is replaced.
        let start = unsafe { libc::mmap(std::ptr::null_mut(), len, access, libc::MAP_SHARED, fd, offset) };
        NonNull::new(start.cast()).filter(|_| start != libc::MAP_FAILED).ok_or_else(io::Error::last_os_error)
    }

    unsafe fn munmap(&self, start: NonNull<u8>, len: usize) {
        // SAFETY: the caller owns the mapping.
        unsafe { libc::munmap(start.as_ptr().cast(), len) };
    }
}
